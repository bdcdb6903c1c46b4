"""Follows a gallery that changes while it is served. Only what has changed is read again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from cig_audit.checks.index import spot_check
from cig_audit.pipeline.gallery import Catalogue
from cig_audit.pipeline.inputs import GallerySource, read_index_of
from cig_audit.pipeline.models import Models
from cig_audit.progress import Progress
from cig_audit.serve.audited import NotAsAudited, benchmark_gallery
from cig_audit.settings.run import DataSettings
from cig_audit.settings.spec import PipelineSpec
from cig_core.data.gallery import Gallery, scan, scan_for
from cig_core.data.pictures import Picture
from cig_core.embeddings import Cache, embed
from cig_core.errors import InputError, QueryError
from cig_core.indexes import Index
from cig_core.indexes.files import read_id_files
from cig_core.retriever import Embedder
from reports.records import Provenance

_UNREADABLE = "unreadable: "  # with a file's path, in place of its digest
_ROWS_COMPARED = 64


@dataclass(frozen=True)
class _File:
    picture: Picture
    stamp: tuple[int, ...]  # it changes whenever the content does

    @classmethod
    def of(cls, picture: Picture) -> "_File":
        try:
            found = picture.path.stat()
        except OSError:
            return cls(picture, ())
        return cls(picture, (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns))

    def digest(self) -> str:
        try:
            return self.picture.digest()
        except InputError:
            return f"{_UNREADABLE}{self.picture.path}"


@dataclass(frozen=True)
class _DigestedSource(GallerySource):
    digests: Sequence[str] = ()

    @cached_property
    def files(self) -> list[str]:
        return list(self.digests)


@dataclass(frozen=True, eq=False)
class GalleryState:
    catalogue: Catalogue
    hashes: dict[str, str]  # as a run records them
    index: Index | None
    files: list[str]  # the pictures' digests
    problems: dict[int, str]  # why a row's picture could not be embedded. It is tried again at each look


class LiveGallery:
    """For one thread at a time."""

    def __init__(
        self, data: DataSettings, spec: PipelineSpec, models: Models, cache: bool, audited: Provenance
    ) -> None:
        self._data, self._models, self._audited = data, models, audited
        self._benchmark = benchmark_gallery(data) if data.dataset else None
        self._index = index = read_index_of(data)
        self._plain = self._guards = None  # for each model whose vectors are made here
        if isinstance(models.plain, Embedder) and (index is None or index.lossy):
            self._plain = PictureVectors(models, spec.retriever.precision, cache)
        if spec.guard is not None and isinstance(models.proved, Embedder):
            self._guards = PictureVectors(models.proved_side(), spec.guard.precision, cache)
        if (self._plain or self._guards) and not (data.gallery or data.dataset):
            raise InputError("the gallery's pictures are needed for their vectors; give --gallery")
        self._digests: dict[_File, str] = {}
        self._last: GalleryState | None = None

    def now(self) -> GalleryState:
        """The very same object, if nothing has changed. Raises InputError or RunError if it cannot be read."""
        index = self._index = self._index and self._index.refreshed()
        gallery, last = self._gallery(index), self._last
        found = [_File.of(picture) for picture in gallery.pictures or ()]
        self._digests = {file: self._digests.get(file) or file.digest() for file in found}
        files = [self._digests[file] for file in found]
        of_plain, of_guard = (
            side.learn(gallery.pictures or (), files) if side else {} for side in (self._plain, self._guards)
        )
        problems = of_plain | of_guard
        content = (gallery.ids, files, problems.keys())
        if last and last.index is index and (last.catalogue.gallery.ids, last.files, last.problems.keys()) == content:
            return last

        self._require_the_same_search(index)
        source = _DigestedSource(gallery, index, bool(self._data.database), files)
        hashes = source.hashes()
        is_audited = hashes.items() <= self._audited.hashes.items()
        if index and not is_audited and (index.unconfirmed or _mostly_new(index, last.index if last else None)):
            self._require_the_models_vectors(index, gallery, files)
        vectors, images = self._plain.of(files) if self._plain else (index.vectors if index else None, files or None)
        proved = vectors
        if self._guards:
            proved, images = self._guards.of(files)
        catalogue = Catalogue(
            gallery,
            vectors,
            proved if isinstance(self._models.proved, Embedder) else None,
            images,
            index.searcher if index else None,
            source.in_database,
            lacking=frozenset(of_plain),
            proved_lacking=frozenset(of_guard if self._guards else of_plain),
        )
        self._last = GalleryState(catalogue, hashes, index, files, problems)
        return self._last

    def _gallery(self, index: Index | None) -> Gallery:
        data = self._data
        if self._benchmark is not None:
            return self._benchmark
        if index is None and not data.ids:
            if data.gallery is None:
                raise InputError("give --gallery, a folder of images")
            return scan(data.gallery, data.background, strict=False)
        ids = index.ids if index else read_id_files(data.ids)
        if data.gallery is None:
            return Gallery(ids, None, data.background)
        return scan_for(ids, data.gallery, data.background, strict=False)

    def _require_the_same_search(self, index: Index | None) -> None:
        before, now = self._audited.serving_index, index.searcher.description if index and index.searcher else ""
        if before != now:
            raise NotAsAudited(
                f"the search has changed since the audit: it was {before or 'exact'}, and is now {now or 'exact'}. "
                "Another search needs a new audit"
            )

    def _require_the_models_vectors(self, index: Index, gallery: Gallery, files: Sequence[str]) -> None:
        """An index that was made anew may be another model's. Only its pictures can tell."""
        models, pictures = self._models, gallery.pictures
        rows = [row for row, file in enumerate(files) if not file.startswith(_UNREADABLE)]
        if not (rows and pictures):
            if index.unconfirmed:
                raise InputError("the index has labels of its own; give --gallery, to have the order of --ids checked")
            return

        def embed_some(some: Sequence[Picture]) -> Tensor:
            assert isinstance(models.plain, Embedder)
            with models.turn_of(models.plain):
                return embed(models.plain, some, [], models.batches).vectors.cpu()

        ids = [index.ids[row] for row in rows]
        unconfirmed = tuple(np.flatnonzero(np.isin(rows, index.unconfirmed)).tolist())
        with_pictures = replace(index, ids=ids, vectors=index.vectors[rows], shards=(), unconfirmed=unconfirmed)
        try:
            spot_check(with_pictures, Gallery(ids, [pictures[row] for row in rows], gallery.background), embed_some)
        except InputError as error:
            raise NotAsAudited(f"the index has changed since the audit: {error}") from error


def _mostly_new(index: Index, before: Index | None) -> bool:
    """Whether most of the items that both have, judged by a sample, have other vectors now."""
    if before is None:
        return True
    earlier = {name: row for row, name in enumerate(before.ids)}
    pairs = [(row, earlier[name]) for row, name in enumerate(index.ids) if name in earlier]
    pairs = pairs[:: 1 + len(pairs) // _ROWS_COMPARED]
    return 2 * sum(np.array_equal(index.vectors[new], before.vectors[old]) for new, old in pairs) <= len(pairs)


class PictureVectors:
    def __init__(self, models: Models, precision: str, cache: bool) -> None:
        """Of the plain model. The cache on disk serves the first gallery alone: later, files are being written as
        they are read, and one picture's vector could be kept for good under another's digest."""
        assert isinstance(models.plain, Embedder)
        self._models, self._model = models, models.plain
        self._cache = Cache(self._model, precision) if cache else None
        self._known: dict[str, tuple[str, NDArray[np.float32]]] = {}  # the pixels' digest and the vector, by file

    def learn(self, pictures: Sequence[Picture], files: Sequence[str]) -> dict[int, str]:
        """Embeds the pictures that are new. Gives what is wrong with those that it cannot embed, by row."""
        new, problems = [row for row, file in enumerate(files) if file not in self._known], {}

        def attempt(rows: list[int]) -> None:
            try:
                self._embed([pictures[row] for row in rows], [files[row] for row in rows])
            except (InputError, QueryError) as error:
                if len(rows) == 1:
                    problems[rows[0]] = str(error)
                    return
                for row in rows:
                    attempt([row])

        size = self._models.batches.size  # a plug-in's requests get their turns between the batches
        with Progress("Gallery", len(new), "images") as progress:
            for start in range(0, len(new), size):
                attempt(rows := new[start : start + size])
                progress.advance(len(rows))
        self._cache = None
        if len(problems) == len(files):
            raise InputError(f"no picture of the gallery can be embedded: {problems[0]}")
        return problems

    def of(self, files: Sequence[str]) -> tuple[NDArray[np.float32], list[str]]:
        """The vectors, and digests of the pixels. A file that was not learnt gets another's vector, to hold its place.
        All other files are forgotten."""
        stand_in = next(self._known[file][1] for file in files if file in self._known)
        entries = [self._known.get(file, (file, stand_in)) for file in files]
        images, vectors = [image for image, _ in entries], np.stack([vector for _, vector in entries])
        self._known = {file: (images[row], vectors[row]) for row, file in enumerate(files) if file in self._known}
        return vectors, images

    def _embed(self, pictures: Sequence[Picture], files: Sequence[str]) -> None:
        with self._models.turn_of(self._model):
            embedded = embed(self._model, pictures, files, self._models.batches, self._cache)
        assert embedded.images is not None
        self._known.update(zip(files, zip(embedded.images, embedded.vectors.cpu().numpy(), strict=True), strict=True))
