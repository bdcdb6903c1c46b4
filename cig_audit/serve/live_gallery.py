"""Follows a gallery that changes while it is served. Only what has changed is read again."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from certify.samples import WHOLE_GALLERY
from cig_audit.checks.index import spot_check
from cig_audit.pipeline.gallery import Catalogue, GalleryBuilder, plain_vectors, without_direction
from cig_audit.pipeline.inputs import GallerySource, read_gallery, read_inputs
from cig_audit.serve.audited import AuditedModels, NotAsAudited
from cig_audit.settings.run import DataSettings
from cig_core.data.pictures import Picture
from cig_core.digests import digest
from cig_core.errors import InputError, reraising
from cig_core.indexes import Index

_UNREADABLE = "unreadable: "  # with a file's path, in place of its digest
_ROWS_COMPARED = 64
_CHANGED = "The gallery has changed since the audit"
_NOT_KEPT = "This run is in bf16 and did not keep its vectors, which may round otherwise here"


class LiveGallery:
    """For one thread at a time. Its attributes are what the last `look` found."""

    catalogue: Catalogue
    digest: str
    why_stale: str  # empty where the run's certificates are about this very gallery

    def __init__(self, audited: AuditedModels) -> None:
        settings, spec = audited.settings, audited.spec
        self._run = audited.run
        self._data = settings.data
        self._models = audited.models
        self._rounds_coarsely = spec.defended_model.precision == "bf16"
        self._builder = GalleryBuilder(spec, audited.models, settings.machine.cache, strict=False)
        self._benchmark = _benchmark_gallery(settings.data) if settings.data.dataset else None
        self._digests: dict[Picture, tuple[tuple[int, ...], str]] = {}  # each with its file's size and times
        self._source: GallerySource | None = None
        self.look()

    def look(self) -> None:
        """An unchanged catalogue stays the same object. Raises InputError or RunError if it cannot be read."""
        last = self._source
        index = last.index.refreshed() if last and last.index else None
        source = replace(self._benchmark or read_gallery(self._data, index, strict=False), digest_of=self._digest_of)
        content = source.digest()  # read now, since the files may change
        same_source = last is not None and last.index is source.index and last.digest() == content
        if same_source and not self.catalogue.problems:  # a picture with a problem is tried again at each look
            return
        hashes = source.hashes()
        same_as_audited = hashes.items() <= self._run.provenance.hashes.items()
        self._require_the_same_search(source.index)
        if not same_as_audited:
            self._require_the_models_vectors(source, last.index if last else None)
        catalogue = self._builder.build(source)
        if same_source and catalogue.problems.keys() == self.catalogue.problems.keys():
            return
        if same_as_audited and not catalogue.problems:
            audited = catalogue.as_audited(self._run)
            self.why_stale = _NOT_KEPT if audited is None and self._rounds_coarsely else ""
            catalogue = audited or catalogue
        else:
            self.why_stale = _CHANGED
        self._source = source
        self._digests = {each: self._digests[each] for each in source.gallery.pictures if each in self._digests}
        self.catalogue = catalogue
        self.digest = digest(sorted(hashes.items()), sorted(catalogue.problems))

    def _digest_of(self, picture: Picture) -> str:
        with suppress(OSError, InputError):
            found = picture.path.stat()
            stamp = (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
            if picture not in self._digests or self._digests[picture][0] != stamp:
                self._digests[picture] = stamp, picture.digest()
            return self._digests[picture][1]
        return f"{_UNREADABLE}{picture.path}"

    def _require_the_same_search(self, index: Index | None) -> None:
        before = self._run.provenance.serving_index or "exact"
        now = index.searcher.description if index and index.searcher else "exact"
        if before != now:
            raise NotAsAudited(
                f"the search has changed since the audit: it was {before}, and is now {now}. "
                "Another search needs a new audit"
            )

    def _require_the_models_vectors(self, source: GallerySource, before: Index | None) -> None:
        """An index that was made anew may be another model's. Only its pictures can tell."""
        index, pictures = source.index, source.gallery.pictures
        if not (index and pictures and (index.unconfirmed or _mostly_new(index, before))):
            return
        lacking = without_direction(index)
        rows = [row for row, file in enumerate(source.files) if not (file.startswith(_UNREADABLE) or row in lacking)]
        if not rows:
            return
        ids = [index.ids[row] for row in rows]
        unconfirmed = tuple(np.flatnonzero(np.isin(rows, index.unconfirmed)).tolist())
        with_pictures = replace(index, ids=ids, vectors=index.vectors[rows], shards=(), unconfirmed=unconfirmed)
        with reraising(InputError, NotAsAudited, "the index has changed since the audit"):
            spot_check(with_pictures, [pictures[row] for row in rows], partial(plain_vectors, self._models))


def _mostly_new(index: Index, before: Index | None) -> bool:
    """Whether most of the items that both have, judged by a sample, have other vectors now."""
    if before is None:
        return True
    earlier = {name: row for row, name in enumerate(before.ids)}
    pairs = [(row, earlier[name]) for row, name in enumerate(index.ids) if name in earlier]
    pairs = pairs[:: 1 + len(pairs) // _ROWS_COMPARED]
    return 2 * sum(np.array_equal(index.vectors[new], before.vectors[old]) for new, old in pairs) <= len(pairs)


def _benchmark_gallery(data: DataSettings) -> GallerySource:
    """Its annotations define it."""
    inputs = read_inputs(data)
    scopes = (query.scopes.get(WHOLE_GALLERY) for query in inputs.task.queries)
    if any(rows is not None and len(rows) < len(inputs.source.gallery) for rows in scopes):
        raise InputError("this benchmark's queries each search a part of the gallery; audit one --category to serve")
    return inputs.source
