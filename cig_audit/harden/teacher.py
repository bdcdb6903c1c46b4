"""What a student learns from and is judged on: the pictures, the teacher's features for them, and its gallery."""

import re
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, zip_longest
from math import inf
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cig_audit.harden.measure import Trial
from cig_audit.pipeline.gallery import Catalogue
from cig_audit.pipeline.inputs import GallerySource
from cig_audit.pipeline.models import Models
from cig_audit.progress import Progress, say
from cig_audit.settings.commands import HardenSettings
from cig_audit.settings.run import RetrieverSettings, SmoothingSettings
from cig_audit.settings.spec import PipelineSpec
from cig_core.data.gallery import rows_by, scan
from cig_core.data.pictures import Picture
from cig_core.data.preprocessing import LinearResize
from cig_core.digests import digest, tensor_digest
from cig_core.embeddings import Cache, embed, entry_of, probe_images
from cig_core.errors import InputError, NoDirectionError
from cig_core.students import Thumbnails, picture_hash, thumbnail
from cig_core.students.examples import Example

_MOST_BYTES = 4 * 2**30  # of small copies, in memory
_HELD_OUT_SHARE, MOST_HELD_OUT = 0.05, 200
_FEWEST = 4
_MOST_GALLERY_VECTORS = 4096
_FEWEST_IN_A_HURRY = 16


@dataclass(frozen=True)
class Split:
    training: list[Example]
    held_out: list[Example]  # at random
    withheld: list[Example]  # as the references of queries, or copies of those
    gallery: list[Example]  # those of any kind that are gallery items
    gallery_only: bool  # there was no picture but the gallery's

    def digest(self) -> str:
        return digest([example.hash for example in self.training])


class StudentPictures:
    """`order` is random, and takes turns between the gallery and the others, so that any start of it is a fair one."""

    def __init__(
        self, source: GallerySource, folders: Sequence[Path], withheld: Collection[Picture], size: int, seed: int
    ) -> None:
        self.index = source.index
        self.seed = seed
        self.withheld = sorted(thumbnails_of(withheld))
        gallery = list(source.gallery.pictures)
        self.in_gallery = set(gallery)
        found = dict.fromkeys(chain.from_iterable(_pictures_in(each, source.gallery.background) for each in folders))
        others = [picture for picture in found if picture not in self.in_gallery]
        if not gallery and not (others and source.index):
            raise InputError("a student needs pictures: give --gallery, or --index with --images")
        rng = np.random.default_rng(seed)
        shuffled = ([group[row] for row in rng.permutation(len(group))] for group in (gallery, others))
        in_turns = [picture for picture in chain.from_iterable(zip_longest(*shuffled)) if picture]
        self.available = len(in_turns)
        self.order = in_turns[: _MOST_BYTES // (3 * (2 * size) ** 2)]

    def digest(self) -> str:
        """Of everything here that shapes a student: the files' content, what is withheld, and the index."""
        files = [(_content(picture), picture in self.in_gallery) for picture in self.order]
        index = tensor_digest(torch.from_numpy(self.index.vectors)) if self.index else None
        return digest(files, [each.hex() for each in self.withheld], index)

    def split(self, examples: Sequence[Example]) -> Split:
        """Holds out what is withheld, and a share of the pictures outside the gallery if there are any."""
        gallery = _distinct([each for each in examples if each.picture in self.in_gallery])
        distinct = _distinct([*gallery, *examples])
        references = Thumbnails(self.withheld)
        withheld = {each.hash for each in distinct if references.has_copy_of(each.thumbnail)}
        if len(distinct) - len(withheld) < _FEWEST:
            raise InputError(
                f"a student needs {_FEWEST} different pictures at the very least, beside the queries' references; give "
                "more with --images"
            )
        others = [each for each in distinct[len(gallery) :] if each.hash not in withheld]
        candidates = others or [each for each in gallery if each.hash not in withheld]
        at_random = candidates[-min(MOST_HELD_OUT, max(1, round(_HELD_OUT_SHARE * len(candidates)))) :]
        unseen = withheld | {each.hash for each in at_random}
        training = [each for each in distinct if each.hash not in unseen]
        if torch.stack([each.feature for each in training]).std(dim=0).max() == 0:
            raise InputError("the retriever gives every picture the same embedding, so there is nothing to learn")
        shuffled = [training[row] for row in np.random.default_rng(self.seed).permutation(len(training))]
        return Split(shuffled, at_random, [each for each in distinct if each.hash in withheld], gallery, not others)


def _pictures_in(folder: Path, background: str) -> Sequence[Picture]:
    found = scan(folder, background, strict=False)
    for notice in found.notices:
        say(notice)
    return found.pictures


def thumbnails_of(pictures: Collection[Picture]) -> Iterator[bytes]:
    for picture in pictures:
        with suppress(InputError):  # the audit names a reference that cannot be read
            yield thumbnail(picture.load())


def _content(picture: Picture) -> str | None:
    try:
        return picture.digest()
    except InputError:  # it is named when it is left out
        return None


def _distinct(examples: Sequence[Example]) -> list[Example]:
    return [examples[first] for first, *_ in rows_by(example.hash for example in examples).values()]


@dataclass(frozen=True)
class GallerySample:
    """The gallery, or a random part of a large one."""

    vectors: Tensor  # (G, d), of unit length
    rows: list[int]  # of the whole gallery

    def trial(
        self, x: Tensor, feature: Tensor, w: Tensor | None, excluded: Sequence[int], targets: Sequence[int] = ()
    ) -> Trial:
        """With no `targets`, it must keep the plain retriever's first result. `feature` is the teacher's."""
        candidates = np.flatnonzero(~np.isin(self.rows, excluded) | (len(self.rows) == 1))
        wanted = np.flatnonzero(np.isin(self.rows, targets)).tolist()
        if not wanted:
            plain = F.normalize(feature, dim=0).to(self.vectors) + (0 if w is None else w)
            wanted = [int(candidates[int((self.vectors[candidates] @ plain).argmax())])]
        return Trial(x, w, wanted, np.setdiff1d(candidates, wanted))


class Teaching:
    """Raises QueryError where the user's model fails."""

    def __init__(self, own: RetrieverSettings, settings: HardenSettings, bounded: bool) -> None:
        machine, background = settings.machine, settings.data.background
        # Not validated again: the teacher may keep flags of the composer that it stands in for.
        self.spec = PipelineSpec.model_construct(retriever=own, smoothing=SmoothingSettings(), background=background)
        self.models = Models.load(self.spec, machine.batch_size)
        self.model = model = self.models.plain
        self.teacher = model.teacher()
        self.bounded = bounded
        self.name = re.split(r"[/\\]", own.retriever or own.model)[-1]
        with torch.no_grad():
            probe = self.teacher.features(probe_images(model)).clone()
            self.has_one_tower = not model.may_change or torch.equal(probe, model.embed_gallery(probe_images(model)))
        # No digest sees all of a plug-in, whose answers may depend on a helper file or a service.
        self.answers: list[float] = probe.flatten().tolist() if model.may_change else []
        self.gallery_cache = self.cache = Cache(model, own.precision) if machine.cache else None
        if self.gallery_cache and not self.has_one_tower:
            self.cache = self.gallery_cache.apart("a teacher's features", tensor_digest(probe))

    def digest(self) -> str:
        return digest(self.teacher.fingerprint, self.teacher.framing, type(self.model).__name__)

    def check_index(self, source: GallerySource) -> None:
        """As `run` and `search` check it. A compressed one can be checked only against the pictures."""
        if source.index and (source.gallery.pictures or not source.index.lossy):
            Catalogue.of(self.spec, self.models, source, cache=self.cache is not None)

    def examples(self, pictures: Sequence[Picture], size: int, deadline: float = inf) -> tuple[int, list[Example]]:
        """How many of `pictures` were read before the deadline, and their examples for a student of this size."""
        examples = []
        with Progress("Teacher", len(pictures), "pictures") as progress:
            parts = self.models.batches.map(
                lambda part: (part, self._examples([pictures[i] for i in part], size)), range(len(pictures))
            )
            for part, batch in parts:
                examples += batch
                progress.advance(len(part))
                if time.monotonic() > deadline and progress.done >= _FEWEST_IN_A_HURRY:
                    break
        return progress.done, examples

    @torch.no_grad()
    def _examples(self, pictures: list[Picture], size: int) -> list[Example]:
        resize = LinearResize(self.teacher.framing, 2 * size)
        read, inputs, entries = [], {}, {}
        for picture in pictures:
            try:
                held = picture.in_memory()  # so that what is decoded is what is hashed
                file, image = held.digest(), held.load()
            except InputError as error:
                say(f"Left out {error}")
                continue
            pixels = (255 * resize(image)).round().byte()
            read.append((file, picture, partial(Example, picture, picture_hash(image), thumbnail(image), pixels)))
            if known := dict(self.cache.get([file]) if self.cache else ()):
                entries[file] = known[0]
            else:
                inputs[file] = self.model.preprocess(image)
        features = self.teacher.features(torch.stack(list(inputs.values())).to(self.model.device)) if inputs else ()
        for (file, pixels), feature in zip(inputs.items(), features, strict=True):
            with suppress(NoDirectionError):
                entries[file] = entry_of(pixels, feature)
        if self.cache and inputs:
            self.cache.put({file: entries[file] for file in inputs if file in entries})
        examples = []
        for file, picture, example_with in read:
            if entry := entries.get(file):  # a voting student learns the length too
                examples.append(example_with(torch.tensor(entry.direction) * (1 if self.bounded else entry.length)))
            else:
                say(f"Left out {picture.path}: its embedding is zero, NaN or infinite")
        return examples

    def gallery(
        self, source: GallerySource, items: Sequence[Example], needed: Sequence[int], dimension: int, seed: int
    ) -> GallerySample:
        """`items` are the examples that are in the gallery, in random order. The sample has all the `needed` rows."""
        pictures = source.gallery.pictures
        if source.index is not None:
            rows = _with(needed, np.random.default_rng(seed).permutation(len(source.index.vectors)).tolist())
            vectors = torch.from_numpy(source.index.vectors[rows]).float()
        elif not items:
            raise InputError("no picture of the gallery could be read")
        else:
            row_of = {picture: row for row, picture in enumerate(pictures)}
            rows = _with(needed, [row_of[each.picture] for each in items])
            known = {row_of[each.picture]: each.feature for each in items if self.has_one_tower}
            if others := [row for row in rows if row not in known]:
                unknown = [pictures[row] for row in others]
                as_items = embed(self.model, unknown, [], self.models.batches, self.gallery_cache)
                known |= zip(others, as_items.vectors.cpu(), strict=True)
            vectors = torch.stack([known[row] for row in rows])
        if vectors.shape[1] != dimension:
            what = "index" if source.index else "gallery"
            raise InputError(f"the {what} has dimension {vectors.shape[1]}, but the model gives {dimension}")
        return GallerySample(F.normalize(vectors, dim=1).to(self.model.device), rows)


def _with(needed: Sequence[int], in_random_order: list[int]) -> list[int]:
    return list(dict.fromkeys([*in_random_order[:_MOST_GALLERY_VECTORS], *needed]))
