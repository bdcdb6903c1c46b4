"""Chooses the pictures that a student learns from, and those that it is judged on."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cig_audit.prepare.inputs import GallerySource
from cig_core.data.gallery import scan
from cig_core.data.pictures import Picture
from cig_core.digests import digest
from cig_core.errors import InputError
from cig_core.training.student_examples import Example

_MOST_BYTES = 4 * 2**30  # of small copies, in memory
_MOST_GALLERY_VECTORS = 4096
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 200
_FEWEST = 4


@dataclass(frozen=True)
class Split:
    training: list[Example]
    held_out: list[Example]
    gallery: Tensor  # (G, d) of unit length: the gallery, or a sample of it
    gallery_only: bool  # there was no picture but the gallery's

    def digest(self) -> str:
        return digest([example.hash for example in self.training])


class StudentPictures:
    """`order` is random, and takes turns between the gallery and the others, so that any start of it is a fair one."""

    def __init__(self, source: GallerySource, folders: Sequence[Path], size: int, seed: int) -> None:
        self.index, self.seed = source.index, seed
        gallery = list(source.gallery.pictures or ())
        self.in_gallery = set(gallery)
        scanned = (scan(folder, source.gallery.background) for folder in folders)
        found = dict.fromkeys(picture for each in scanned for picture in each.pictures or ())
        others = [picture for picture in found if picture not in self.in_gallery]
        if not gallery and not (others and source.index):
            raise InputError("a student needs pictures: give --gallery, or --index with --images")
        rng = np.random.default_rng(seed)
        shuffled = ([group[row] for row in rng.permutation(len(group))] for group in (gallery, others))
        in_turns = [picture for picture in chain.from_iterable(zip_longest(*shuffled)) if picture]
        self.available = len(in_turns)
        self.order = in_turns[: _MOST_BYTES // (3 * (2 * size) ** 2)]

    def names_digest(self) -> str:
        return digest([picture.path.name for picture in self.order])

    def split(self, examples: Sequence[Example], withheld: Collection[Picture]) -> Split:
        """Holds out `withheld`, and a share of the pictures outside the gallery if there are any. Copies count once."""
        gallery = _distinct([each for each in examples if each.picture in self.in_gallery])
        distinct = _distinct([*gallery, *examples])
        if len(distinct) < _FEWEST:
            raise InputError(f"a student needs {_FEWEST} different pictures at the very least; give more with --images")
        others = distinct[len(gallery) :]
        candidates = others or gallery
        at_random = candidates[-min(_MOST_HELD_OUT, max(1, round(_HELD_OUT_SHARE * len(candidates)))) :]
        unseen = {each.hash for each in at_random} | {each.hash for each in examples if each.picture in withheld}
        held_out = [each for each in distinct if each.hash in unseen]
        training = [each for each in distinct if each.hash not in unseen]
        if torch.stack([each.feature for each in training]).std(dim=0).max() == 0:
            raise InputError("the retriever gives every picture the same embedding, so there is nothing to learn")
        shuffled = [training[row] for row in np.random.default_rng(self.seed).permutation(len(training))]
        return Split(shuffled, held_out, self._vectors(gallery, len(distinct[0].feature)), not others)

    def _vectors(self, gallery: Sequence[Example], dimension: int) -> Tensor:
        if self.index is None:
            if not gallery:
                raise InputError("no picture of the gallery could be read")
            return F.normalize(torch.stack([each.feature for each in gallery[:_MOST_GALLERY_VECTORS]]), dim=1)
        vectors = self.index.vectors
        if vectors.shape[1] != dimension:
            raise InputError(f"the index has dimension {vectors.shape[1]}, but the model gives {dimension}")
        rows = np.random.default_rng(self.seed).permutation(len(vectors))[:_MOST_GALLERY_VECTORS]
        return F.normalize(torch.from_numpy(vectors[rows]).float(), dim=1)


def _distinct(examples: Sequence[Example]) -> list[Example]:
    first: dict[str, Example] = {}
    for example in examples:
        first.setdefault(example.hash, example)
    return list(first.values())
