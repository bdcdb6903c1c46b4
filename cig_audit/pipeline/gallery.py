"""One state of the gallery as the pipelines search it, and the builder that makes it for an audit and for a server."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, takewhile

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.numpy import load, save
from torch import Tensor

from certify.rankers import Texts
from cig_audit.checks import TOLERANCE
from cig_audit.checks.index import check_compressed, spot_check
from cig_audit.pipeline.inputs import GallerySource
from cig_audit.pipeline.models import Models
from cig_audit.progress import Progress
from cig_audit.settings.spec import PipelineSpec
from cig_core.batches import Batches
from cig_core.connectors.service import Service
from cig_core.data.gallery import Gallery
from cig_core.data.pictures import Picture
from cig_core.embeddings import Cache, Embedded, embed
from cig_core.errors import InputError, QueryError, refuse, refusing, reraising
from cig_core.indexes import Index, SearchIndex, lengths
from reports.records import Run

Problems = Mapping[int, str]  # why each of these rows has no vector

_GALLERY_PART = "gallery {} {}"  # the names of a run's blobs: here by what they hold, and the part's number
_TEXT_VECTOR = "text vector {}"
_PART_BYTES = 2**28  # SQLite limits a blob's size


@dataclass(frozen=True, eq=False)
class Catalogue:
    """It never changes, and can be sent to a worker. Vectors are None for a model that returns only ids."""

    gallery: Gallery
    vectors: NDArray[np.float32] | None  # the plain model's
    defended_vectors: NDArray[np.float32] | None  # the same, unless a guard has a model of its own
    images: Sequence[str] | None  # equal where two items have the same picture
    index: SearchIndex | None = None  # the user's own search of `vectors`, where that is what serves
    in_database: bool = False  # that search may then see another state of the gallery
    # Only in a server. The vectors of these rows only hold the place, and are not searched.
    lacking: Problems = field(default_factory=dict)
    defended_lacking: Problems = field(default_factory=dict)
    looks: NDArray[np.float32] | None = None  # of each item's picture, where the student's weighing counts them
    text_vectors: Mapping[Texts, NDArray[np.floating]] = field(default_factory=dict)  # the audit's; see `as_audited`
    surrogate_vectors: NDArray[np.float32] | None = None  # the attacker's, by --transfer-from

    @property
    def problems(self) -> Problems:
        return {**self.lacking, **self.defended_lacking}

    def as_audited(self, run: Run) -> "Catalogue | None":
        """The run's own gallery, with the very vectors that its certificates are about. None if it did not keep them.

        Another processor or batch size rounds otherwise, and in bf16 by enough to lose a certified target.
        """
        if not run.blob(_GALLERY_PART.format("vectors", 0)):
            return None
        with refusing(f"the vectors that {run.name} keeps are damaged"):
            kept, looks = _kept(run, "vectors", self.defended_vectors), _kept(run, "looks", self.looks)
            texts = filter(None, (run.blob(_TEXT_VECTOR.format(result.query.position)) for result in run.results))
            known = {tuple(json.loads(key)): vector for blob in texts for key, vector in load(blob).items()}
        vectors = kept if self.vectors is self.defended_vectors else self.vectors
        return replace(self, vectors=vectors, defended_vectors=kept, looks=looks, text_vectors=known)

    @classmethod
    def of(cls, spec: PipelineSpec, models: Models, source: GallerySource, cache: bool) -> "Catalogue":
        """The whole gallery, with the user's index checked against the model."""
        index, pictures = source.index, source.gallery.pictures
        with reraising(QueryError, InputError, "the gallery could not be embedded"):
            if index and pictures and models.plain.embeds:
                spot_check(index, pictures, partial(plain_vectors, models))
            catalogue = GalleryBuilder(spec, models, cache).build(source)
            if index and pictures and index.lossy and catalogue.vectors is not None:
                check_compressed(index, pictures, torch.from_numpy(catalogue.vectors), partial(plain_vectors, models))
        return catalogue


def gallery_blobs(catalogue: Catalogue, index: Index | None) -> dict[str, bytes]:
    """For a run to keep. An empty part stands for the vectors of the user's index, which its digest covers."""
    blobs = {}
    for name, vectors in (("vectors", catalogue.defended_vectors), ("looks", catalogue.looks)):
        if vectors is None or (index and vectors is index.vectors):
            vectors = np.empty((0, 0), np.float32)
        for number, part in enumerate(np.array_split(vectors, 1 + vectors.nbytes // _PART_BYTES)):
            blobs[_GALLERY_PART.format(name, number)] = save({"vectors": part})
    return blobs


def _kept(run: Run, name: str, own: NDArray[np.float32] | None) -> NDArray[np.float32] | None:
    """What the run has of `own`, which was made again here; or else `own` itself."""
    blobs = takewhile(bool, (run.blob(_GALLERY_PART.format(name, number)) for number in count()))
    parts = [load(blob)["vectors"] for blob in filter(None, blobs)]
    if own is None or not any(map(len, parts)):
        return own
    same_shape = sum(map(len, parts)) == len(own) and all(part.shape[1:] == own.shape[1:] for part in parts)
    if not (same_shape and np.abs((kept := np.concatenate(parts)) - own).max() <= TOLERANCE["bf16"]):
        raise InputError(f"the model gives the gallery other vectors than it did for {run.name}; audit it again")
    return kept


def text_blob(position: int, texts: Texts, w: Tensor) -> dict[str, bytes]:
    return {_TEXT_VECTOR.format(position): save({json.dumps(texts): w.contiguous().cpu().numpy()})}


def plain_vectors(models: Models, pictures: Sequence[Picture]) -> Tensor:
    """To compare with the user's index."""
    return _embedded(models, pictures, [], models.batches).vectors.cpu()


def _embedded(
    models: Models, pictures: Sequence[Picture], files: Sequence[str], batches: Batches, cache: Cache | None = None
) -> Embedded:
    model = models.plain
    if isinstance(model, Service) and model is not models.defended:  # behind a guard, it gets them whole
        model = model.for_whole_pictures()
        batches = replace(batches, size=1)
        cache = cache and cache.apart("whole pictures")
    with models.turn_of(models.plain):
        return embed(model, pictures, files, batches, cache)


def without_direction(index: Index) -> Problems:
    found = lengths(index.vectors)
    rows = np.flatnonzero(~(np.isfinite(found) & (found > 0))).tolist()
    return {row: f'the vector of "{index.ids[row]}" is zero, NaN or infinite' for row in rows}


class GalleryBuilder:
    """It embeds only the pictures that the last gallery lacked. For one thread at a time.

    An item that is left out is one rival fewer, so a `strict` builder refuses what a server's leaves out and counts.
    """

    def __init__(self, spec: PipelineSpec, models: Models, cache: bool, strict: bool = True) -> None:
        self._models = models
        self._strict = strict
        vectors_by = partial(_PictureVectors, uses_cache=cache, strict=strict)
        self._plain = vectors_by(models, spec.retriever.precision)
        self._guard = vectors_by(models.defended_side(), spec.guard.precision) if spec.guard else None
        self._looks = vectors_by(replace(models, plain=models.looks), "float32") if models.looks else None

    def build(self, source: GallerySource) -> Catalogue:
        if not source.gallery.pictures and self._looks:
            raise InputError("this student compares how pictures look, so it needs the gallery's; give --gallery")
        if not source.gallery.pictures and self._guard:
            raise InputError("a guard embeds the gallery's pictures with its own model; give --gallery")
        catalogue = self._of_plain_model(source)
        if self._guard and self._models.defended.embeds:
            vectors, images, lacking = self._guard.of(source)
            catalogue = replace(catalogue, defended_vectors=vectors, images=images, defended_lacking=lacking)
        elif self._guard:
            catalogue = replace(catalogue, defended_vectors=None, images=source.files, defended_lacking={})
        if self._looks:
            looks, _, lacking = self._looks.of(source)
            catalogue = replace(catalogue, looks=looks, defended_lacking={**lacking, **catalogue.defended_lacking})
        return catalogue

    def _of_plain_model(self, source: GallerySource) -> Catalogue:
        index, images = source.index, source.files or None
        vectors = None
        lacking: Problems = {}
        if self._models.plain.embeds:
            if index and not index.lossy:
                vectors, lacking = self._of_index(index)
            else:
                vectors, images, lacking = self._plain.of(source)
        searcher = index.searcher if index else None
        return Catalogue(source.gallery, vectors, vectors, images, searcher, source.in_database, lacking, lacking)

    def _of_index(self, index: Index) -> tuple[NDArray[np.float32], Problems]:
        if not (lacking := without_direction(index)):
            return index.vectors, {}
        if self._strict or len(lacking) == len(index.ids):
            refuse([f"{problem}; remove it from the index, or embed it again" for problem in lacking.values()])
        vectors = index.vectors.copy()
        vectors[list(lacking)] = 1
        return vectors, lacking


class _PictureVectors:
    """What `models.plain` makes of the gallery's pictures."""

    def __init__(self, models: Models, precision: str, uses_cache: bool, strict: bool) -> None:
        self._models = models
        self._precision = precision
        self._uses_cache = uses_cache
        self._strict = strict
        self._known: dict[str, tuple[str, NDArray[np.float32]]] = {}  # the pixels' digest and the vector, by file

    def of(self, source: GallerySource) -> tuple[NDArray[np.float32], list[str], Problems]:
        """The vectors, and digests of the pixels. A row with a problem gets another's vector, to hold its place."""
        files = source.files
        problems = self._learn(source.pictures_to_embed(), files)
        if len(problems) == len(files):
            raise InputError(f"no picture of the gallery can be embedded: {problems[0]}")
        stand_in = next(self._known[file][1] for file in files if file in self._known)
        entries = [self._known.get(file, (file, stand_in)) for file in files]
        images = [image for image, _ in entries]
        vectors = np.stack([vector for _, vector in entries])
        self._known = {file: (images[row], vectors[row]) for row, file in enumerate(files) if file in self._known}
        return vectors, images, problems

    def _learn(self, pictures: Sequence[Picture], files: Sequence[str]) -> Problems:
        models, model = self._models, self._models.plain
        # The cache serves the first gallery alone. Later, files are being written as they are read.
        cache = Cache(model, self._precision) if self._uses_cache and not self._known else None
        new = [row for row, file in enumerate(files) if file not in self._known]
        problems = {}

        def attempt(rows: list[int], batches: Batches) -> None:
            try:
                found = _embedded(models, [pictures[row] for row in rows], [files[row] for row in rows], batches, cache)
            except (InputError, QueryError) as error:
                if self._strict:
                    raise
                if len(rows) == 1:
                    problems[rows[0]] = str(error)
                else:
                    for row in rows:
                        attempt([row], models.batches)
                return
            for row, image, vector in zip(rows, found.images, found.vectors.cpu().numpy(), strict=True):
                self._known[files[row]] = image, vector

        at_once = len(files) if self._strict else models.batches.size  # a server's requests get their turns in between
        with Progress("Gallery", len(new), "images") as progress:
            for start in range(0, len(new), at_once):
                attempt(new[start : start + at_once], replace(models.batches, progress=progress.advance))
        return problems
