"""Reads the user's files and finds what is wrong with them, before any model loads."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from cig_audit.settings.run import DataSettings, GallerySettings
from cig_core.data.benchmarks import BENCHMARKS, read_split
from cig_core.data.benchmarks.base import Entry, to_task
from cig_core.data.gallery import Gallery, rows_by, scan, scan_for
from cig_core.data.pictures import Picture, unreadable
from cig_core.data.queries import Query, Task, read_queries
from cig_core.digests import digest, tensor_digest
from cig_core.errors import InputError, refuse, reraising, some_of
from cig_core.indexes import Index, TableChoice
from cig_core.indexes.files import read_id_files, read_index


@dataclass(frozen=True)
class GallerySource:
    """The gallery as it lies on disk."""

    gallery: Gallery
    index: Index | None = None
    in_database: bool = False
    digest_of: Callable[[Picture], str] = Picture.digest  # a server remembers them

    @cached_property
    def files(self) -> list[str]:
        """A digest of each picture; none without pictures."""
        return list(map(self.digest_of, self.gallery.pictures))

    def pictures_to_embed(self) -> Sequence[Picture]:
        """Where no index gives the vectors."""
        if not self.gallery.pictures:
            cause = "this index keeps only compressed vectors" if self.index else "--ids alone has no vectors"
            raise InputError(f"{cause}; give --gallery too, or the original vectors as --index")
        return self.gallery.pictures

    def digest(self) -> str:
        return digest(self.gallery.ids, self.files)

    def hashes(self) -> dict[str, str]:
        """As a run records them. A database is read again for this."""
        index = self.index
        hashes = {"gallery": digest(self.digest(), tensor_digest(torch.from_numpy(index.vectors)) if index else None)}
        if index and index.searcher:
            hashes["index"] = index.searcher.digest()
        return hashes


@dataclass(frozen=True)
class Inputs:
    source: GallerySource
    task: Task
    order: list[int]  # positions in task.queries, in the seeded random order in which they are audited
    pseudo_targets: dict[str, Picture]  # by query id
    entries: list[Entry]  # a benchmark's annotations

    @cached_property
    def shared_references(self) -> set[Picture]:
        uses = Counter(self.task.queries[position].reference for position in self.order)
        return {picture for picture, count in uses.items() if count > 1}

    def digest(self) -> str:
        def describe(query: Query) -> object:
            scopes = {name: None if rows is None else digest(rows.tolist()) for name, rows in query.scopes.items()}
            supplied = self.pseudo_targets[query.id].digest() if self.pseudo_targets else None
            asked = query.id, query.reference.digest(), query.texts, query.targets, query.excluded
            return *asked, scopes, supplied, *query.paraphrases

        return digest([describe(self.task.queries[position]) for position in self.order])


def read_gallery(settings: GallerySettings, index: Index | None = None, strict: bool = True) -> GallerySource:
    """`index` is the settings' own, where it has been read already. `strict` is as for `scan`."""
    index = index or _read_index(settings)
    if index is None and not settings.ids:
        if settings.gallery is None:
            raise InputError("give --gallery, a folder of images")
        return GallerySource(scan(settings.gallery, settings.background, strict))
    ids = index.ids if index else read_id_files(settings.ids)
    if settings.gallery:
        gallery = scan_for(ids, settings.gallery, settings.background, strict)
        return GallerySource(gallery, index, bool(settings.database))
    if index and index.unconfirmed:
        raise InputError(
            "the index has labels of its own, and a plain list does not say which id belongs to which; give --ids as "
            'JSON from label to id, such as {"7": "a.jpg"}, or give --gallery to have the order checked'
        )
    return GallerySource(Gallery(ids, (), settings.background), index, bool(settings.database))


def _read_index(settings: GallerySettings) -> Index | None:
    if not settings.index:
        return None
    choice = TableChoice(
        settings.index_table, settings.index_id_column, settings.index_vector_column, settings.index_distance
    )
    if settings.database is None:
        return read_index([Path(path) for path in settings.index], settings.ids, settings.search_parameters, choice)
    with reraising(ImportError, InputError, "an index in PostgreSQL needs cig-audit[pgvector]"):
        from cig_core.indexes.postgres import read_postgres
    return read_postgres(settings.database, choice, settings.search_parameters)


def read_inputs(settings: DataSettings, pseudo_targets: Path | None = None) -> Inputs:
    if settings.dataset:
        assert settings.data_root is not None
        benchmark = BENCHMARKS[settings.dataset]
        entries, pictures = read_split(settings.dataset, settings.data_root, settings.split, settings.category)
        task = to_task(entries, pictures, benchmark.keeps_reference, settings.skip_missing, settings.background)
        source, problems = GallerySource(task.gallery), []
    else:
        assert settings.queries is not None
        source, entries = read_gallery(settings), []
        problems = unreadable(source.gallery.pictures)
        try:
            task = read_queries(settings.queries, source.gallery, settings.keep_reference, settings.encoding)
        except InputError as error:
            raise InputError("\n  ".join([str(error), *problems[:100]])) from error
    order = np.random.default_rng(settings.seed).permutation(len(task.queries))[: settings.subset].tolist()
    chosen = [task.queries[position] for position in order]
    supplied = {}
    if pseudo_targets:
        folder = scan(pseudo_targets, settings.background)
        rows = {query.id: folder.find(query.id) for query in chosen}
        supplied = {name: folder.pictures[row] for name, row in rows.items() if row is not None}
        problems += [f'{pseudo_targets} has no image for query "{name}"' for name in rows if name not in supplied]
    refuse(problems + unreadable(supplied.values()))
    notices = (
        *task.notices,
        *_duplicates(source, chosen),
        *transparent_references(source, {query.reference: query.reference_name for query in chosen}),
        *(source.index.notices if source.index else ()),
    )
    return Inputs(source, replace(task, notices=notices), order, supplied, entries)


def _duplicates(source: GallerySource, queries: list[Query]) -> list[str]:
    targets = {row for query in queries for row in query.targets}
    groups = sorted((group for group in rows_by(source.files).values() if len(group) > 1), key=targets.isdisjoint)
    if not groups:
        return []
    named = some_of([" = ".join(source.gallery.ids[row] for row in group[:4]) for group in groups])
    return [
        f"The gallery has {len(groups)} set(s) of duplicate images: {named}. "
        "A duplicate ties with a target, and ties count against it."
    ]


def transparent_references(source: GallerySource, names: Mapping[Picture, str]) -> list[str]:
    """An index does not say which background it was made with, and only a sample of the gallery is checked."""
    if source.index is None:
        return []
    transparent = []
    for picture, name in names.items():
        with suppress(InputError):  # a damaged picture is named when its query is audited
            if picture.is_transparent():
                transparent.append(name)
    if not transparent:
        return []
    return [
        f"{len(transparent):,} reference(s) are transparent, such as {transparent[0]}, and are read with --background "
        f'{source.gallery.background}. If the index was made otherwise, give its colour, or "none" for dropped alpha.'
    ]
