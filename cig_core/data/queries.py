"""Turns a user's file or folder of queries into queries over a gallery, or into a list of all that is wrong with it."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cig_core.data.gallery import Gallery, scan
from cig_core.data.pictures import SUFFIXES, Picture, file_named, unreadable
from cig_core.data.tables import Row, Unreadable, read_table
from cig_core.data.text import prepared
from cig_core.errors import InputError, did_you_mean, refuse, some_of
from cig_core.objects import is_object, object_at

Rows = NDArray[np.intp]
MAX_TEXT = 5_000
_SUGGESTIONS = 10  # each costs a pass over the gallery's ids
_NAMES = {
    "id": "id query_id pair_id qid",
    "reference": "reference ref reference_image reference_img reference_id reference_img_id reference_path ref_image "
    "image image_path query_image source source_image candidate",
    "text": "text caption captions relative_caption modification modification_text instruction query_text prompt",
    "target": "target targets target_image target_images target_img target_id target_ids target_img_id target_path "
    "target_hard ground_truth",
    "exclude": "exclude excluded excludes exclude_ids",
    "paraphrase": "paraphrase paraphrases",
}
_LISTED_ROWS = 20
_FIELDS = {name.replace("_", ""): field for field, names in _NAMES.items() for name in names.split()}

Readable = str | list[str]


@dataclass(frozen=True)
class Query:
    """Gallery items are named by row."""

    id: str
    reference: Picture
    reference_name: str
    texts: tuple[str, ...]  # FashionIQ has two
    targets: tuple[int, ...] = ()  # none: audit the stability of the top result
    excluded: tuple[int, ...] = ()  # includes the reference, unless it is kept
    reference_row: int | None = None
    # Each scope is ranked and certified on its own. None means the whole gallery.
    scopes: Mapping[str, Rows | None] = field(default_factory=lambda: {"gallery": None})
    group: str = ""  # a benchmark's category
    paraphrases: tuple[str, ...] = ()  # other ways to ask the same, for --threat everyday

    def candidates(self, scope: str, gallery_size: int) -> Rows:
        rows = self.scopes[scope]
        rows = np.arange(gallery_size) if rows is None else rows
        return rows[~np.isin(rows, self.excluded)]


@dataclass(frozen=True)
class Task:
    gallery: Gallery
    queries: list[Query]
    keeps_reference: bool
    has_text: bool = True
    notices: tuple[str, ...] = ()  # what the user should know about how the files were read


def _key(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


def _header_score(cells: Sequence[str]) -> int:
    fields = {_FIELDS.get(_key(cell)) for cell in cells} - {None}
    return len(fields) if "reference" in fields or len(fields) > 1 else 0


def read_queries(
    path: Path, gallery: Gallery, keep_reference: bool = False, encoding: str | None = None, strict: bool = True
) -> Task:
    """With `strict=False`, it gives the queries whose pictures are still there, whatever else is wrong with them."""
    if path.is_dir():
        return read_query_folder(path, gallery, keep_reference, strict)
    table = read_table(path, _header_score, encoding)
    reader = _RowReader(path.parent, gallery, keep_reference, table.problems)
    table.check_above_header(reader.names_a_picture)
    if not table.rows and not table.problems:
        raise InputError(
            f'{path}: no queries found; it needs the heading "reference" (and "text", "target") over its rows'
        )
    headings = list(dict.fromkeys(heading for row in table.rows for heading in row.cells))
    fields = {_FIELDS.get(_key(heading)) for heading in headings}
    unknown = [heading for heading in headings if _key(heading) not in _FIELDS]
    for heading in unknown:  # a misspelt "target" would silently turn recall into stability
        if hint := did_you_mean(_key(heading), _NAMES.keys() - fields):
            table.problems.append(f'{path.name}: unknown column "{heading}"{hint}')
    notices = []
    if unknown:
        columns = "column" if len(unknown) == 1 else "columns"
        notices.append(f"{path.name}: ignored the {columns} {', '.join(unknown)}.")
    if "target" not in fields:
        notices.append(f'{path.name} has no "target" column, so the audit is of the top result\'s stability.')

    queries = [query for number, row in enumerate(table.rows, 1) if (query := reader.read(row, number))]
    if not strict:
        return Task(gallery, queries, keep_reference)
    refuse(list(dict.fromkeys(table.problems)))
    if full := [row for row in table.above_header if len(row.cells) > 1 and all(row.cells.values())]:
        notices.append(f"{path.name}: passed over {_listed(full)}, above the header.")
    if "target" in fields:
        notices += _empty_targets(path, table.rows, queries)
    return Task(gallery, queries, keep_reference, "text" in fields, (*gallery.notices, *notices))


def _empty_targets(path: Path, rows: Sequence[Row], queries: Sequence[Query]) -> list[str]:
    empty = [row for row, query in zip(rows, queries, strict=True) if not query.targets]
    if not empty:
        return []
    return [
        f"{path.name}: {len(empty):,} of {len(rows):,} queries have an empty target ({_listed(empty)}), as merged "
        "cells give. They do not count towards recall; only the stability of their top result is audited."
    ]


def _listed(rows: Sequence[Row]) -> str:
    return some_of([row.where.rpartition(", ")[2] for row in rows], _LISTED_ROWS)


class _RowReader:
    def __init__(self, folder: Path, gallery: Gallery, keep_reference: bool, problems: list[str]) -> None:
        self.folder, self.gallery, self.keep_reference, self.problems = folder, gallery, keep_reference, problems
        self.first_use: dict[str, str] = {}

    def read(self, row: Row, number: int) -> Query | None:
        try:
            cells = _by_field(row)
        except InputError as error:
            self.problems.append(f"{row.where}: {error}")
            return None
        found: list[str] = []
        query_id = " ".join(_parts(cells.get("id", ""))) or str(number)
        if self.first_use.setdefault(query_id, row.where) != row.where:
            found.append(f'the id "{query_id}" is already used in {self.first_use[query_id]}')
        texts = tuple(prepared(text) for text in _parts(cells.get("text", ""))) or ("",)
        cell = cells.get("paraphrase", "")
        paraphrases = tuple(map(prepared, _parts(cell if isinstance(cell, list) else cell.split("|"))))
        if max(sum(map(len, texts)), len(query_id), *map(len, paraphrases)) > MAX_TEXT:
            found.append(f"the text or id has more than {MAX_TEXT:,} characters")
        targets = self._rows(cells, "target", found)
        excluded = self._rows(cells, "exclude", found)
        found += [f'"{self.gallery.ids[r]}" is both a target and excluded' for r in set(targets) & set(excluded)]
        query = None
        try:
            name, picture, own_row = self._reference(_parts(cells.get("reference", "")))
            if own_row is not None and not self.keep_reference:
                if own_row in targets:
                    raise InputError(
                        "the target is the reference, which is left out of its ranking; see --keep-reference"
                    )
                excluded = tuple(dict.fromkeys((*excluded, own_row)))
            if len(excluded) == len(self.gallery):
                raise InputError("every gallery item is excluded")
            query = Query(query_id, picture, name, texts, targets, excluded, own_row, paraphrases=paraphrases)
        except InputError as error:
            found.append(str(error))
        self.problems += [f"{row.where}: {problem}" for problem in found]
        return query

    def names_a_picture(self, row: Row) -> bool:
        """Whether its reference or a target is a gallery item or a picture's file, as no title's would be."""
        for heading, cell in row.cells.items():
            if _FIELDS.get(_key(heading)) in ("reference", "target") and isinstance(cell, str):
                for name in _parts([cell, *cell.split("|")]):
                    if os.path.splitext(name)[1].lower() in SUFFIXES or self._locate(name) != (None, None):
                        return True
        return False

    def _picture(self, file: Path) -> Picture:
        return Picture.of(object_at(file) if is_object(file) else file, str(file), self.gallery.background)

    def _reference(self, names: list[str]) -> tuple[str, Picture, int | None]:
        if len(names) != 1:
            raise InputError(f"needs one reference, and has {len(names) or 'none'}")
        row, file = self._locate(names[0])
        if row is not None and self.gallery.pictures:
            return self.gallery.ids[row], self.gallery.pictures[row], row
        if file is None and row is not None:
            raise InputError(f'reference "{names[0]}" is in the index, but its image is needed; give --gallery too')
        if file is None:
            raise InputError(f'reference "{names[0]}" is neither in the gallery nor a file{self._hint(names[0])}')
        if problem := self._picture(file).problem():
            raise InputError(problem)
        return names[0].replace("\\", "/"), self._picture(file), row

    def _rows(self, cells: dict[str, Readable], field: str, found: list[str]) -> tuple[int, ...]:
        cell = cells.get(field, "")
        rows = []
        for name in _parts(cell if isinstance(cell, list) or cell in self.gallery.rows else cell.split("|")):
            try:
                row, _ = self._locate(name)
                if row is None:
                    raise InputError(f'{field} "{name[:200]}" is not in the gallery{self._hint(name)}')
                rows.append(row)
            except InputError as error:
                found.append(str(error))
        return tuple(dict.fromkeys(rows))

    def _locate(self, name: str) -> tuple[int | None, Path | None]:
        """The gallery row and the file beside the queries that `name` means; either may be missing."""
        row = self.gallery.find(name)
        file = file_named(self.folder, name)
        if row is None and is_object(name):
            return None, Path(name)
        in_memory = row is not None and self.gallery.pictures and self.gallery.pictures[row].content
        if in_memory or not os.path.isfile(file):
            return row, None
        if not self.gallery.pictures:
            return row, file
        if row is not None and self._picture(file).digest() != self.gallery.pictures[row].digest():
            raise InputError(f'"{name}" names both a gallery item and another image, {file}; rename one')
        return (self.gallery.row_of_file(file) if row is None else row), file

    def _hint(self, name: str) -> str:
        if re.fullmatch(r"\d[.,]?\d*[eE]\+\d+", name):
            return " (a spreadsheet seems to have rounded it; format the column as text)"
        if re.search(r"[,;]", name):
            return ' (join several with "|")'
        return did_you_mean(name[:200], self.gallery.ids) if len(self.problems) < _SUGGESTIONS else ""


def _by_field(row: Row) -> dict[str, Readable]:
    headings: dict[str, str] = {}
    cells = {}
    for heading, cell in row.cells.items():
        if (field := _FIELDS.get(_key(heading))) is None:
            continue
        if headings.setdefault(field, heading) != heading:
            raise InputError(f'"{headings[field]}" and "{heading}" could both be the {field}; rename one')
        if isinstance(cell, Unreadable):
            raise InputError(f'"{heading}" {cell.cause}')
        cells[field] = cell
    return cells


def _parts(cell: Readable) -> list[str]:
    return [part.strip() for part in ([cell] if isinstance(cell, str) else cell) if part.strip()]


def read_query_folder(folder: Path, gallery: Gallery, keep_reference: bool = False, strict: bool = True) -> Task:
    photos = scan(folder, gallery.background, strict)
    refuse(unreadable(photos.pictures) if strict else [])
    queries = []
    for name, picture in zip(photos.ids, photos.pictures, strict=True):
        row = gallery.row_of_file(picture.path)
        excluded = () if row is None or keep_reference else (row,)
        if len(excluded) == len(gallery):
            raise InputError(f"{picture.path}: it is the gallery's only item, so there is nothing to rank")
        queries.append(Query(name, picture, name if row is None else gallery.ids[row], ("",), (), excluded, row))
    notice = (
        f"The queries are the photos in {folder.name}, with an empty text and no target. The result to keep is "
        "therefore the plain retriever's first."
    )
    notices = dict.fromkeys((*gallery.notices, *photos.notices, notice))
    return Task(gallery, queries, keep_reference, notices=tuple(notices))
