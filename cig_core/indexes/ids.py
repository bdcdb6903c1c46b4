"""Files that give the ids of an index's rows."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np

from cig_core.data.tables import read_json, read_table
from cig_core.data.text import read_text
from cig_core.errors import InputError, refuse, refusing, some_of

_HEADINGS = ("id", "ids", "name", "image", "path", "filename", "file_name")
_COLUMNS = ("image_path", *_HEADINGS, "key")  # by preference; the first is clip-retrieval's


@dataclass(frozen=True)
class IdList:
    source: str  # for messages
    names: list[str]
    labels: list[int] | None = None  # where the file says which FAISS label each name has
    may_have_heading: bool = False

    def without_heading(self, expected: int | None) -> list[str]:
        """A first line such as "id" is a heading, unless the `expected` count needs it as an id."""
        return self.names[1:] if self.may_have_heading and len(self.names) != expected else self.names


def read_ids(path: Path, parquet_column: str | None = None) -> IdList:
    """One id a line, a JSON list, a JSON object from label to id, a .npy array, or a column of a table."""
    suffix = path.suffix.lower()
    if is_parquet(path):
        values = _from_parquet(path, parquet_column)
    elif suffix in (".json", ".npy"):
        values = read_json(path) if suffix == ".json" else _from_npy(path)
    else:
        return IdList(str(path), _from_table(path)) if suffix in (".xlsx", ".jsonl") else _from_text(path)
    labels = None
    if isinstance(values, dict) and all(re.fullmatch(r"0|-?[1-9][0-9]{0,18}", key) for key in values):
        labels, values = [int(key) for key in values], list(values.values())
    if not isinstance(values, list):
        raise InputError(f'{path}: should be a list of ids, or an object from row or label to id: {{"0": "a.jpg"}}')
    for number, value in enumerate(values, 1):
        if type(value) not in (str, int, UUID) or value == "":
            raise InputError(f"{path}: should be a list of ids, but entry {number} is {str(value)[:40]!r}")
    return IdList(str(path), [str(value) for value in values], labels)


def check_distinct(ids: Sequence[str], source: str) -> None:
    if not ids:
        raise InputError(f"{source} has 0 ids")
    name, count = Counter(ids).most_common(1)[0]
    if count > 1:
        raise InputError(f'{source}: the id "{name}" is there {count} times')


def _from_text(path: Path) -> IdList:
    names = [name for line in re.split(r"[\r\n]", read_text(path)) if (name := line.strip().strip('"'))]
    if names and names[0].lower() in _HEADINGS:
        return IdList(str(path), names, may_have_heading=True)
    if path.suffix.lower() in (".csv", ".tsv"):
        rows = ([cell.strip(' "') for cell in re.split(r"[,;\t|]", name)] for name in names)
        if any(map(_header_score, rows)):
            return IdList(str(path), _from_table(path))
    return IdList(str(path), names)


def _header_score(cells: Sequence[str]) -> int:
    """Alone in its line and below others, any heading but "id" is more likely to be an id."""
    known = sum(cell.strip().lower() in _COLUMNS for cell in cells)
    return known if len(cells) > 1 or (known and cells[0].lower() == "id") else 0


def _from_table(path: Path) -> list[str]:
    table = read_table(path, _header_score)
    if not table.rows:
        refuse(table.problems or [f'{path}: has no ids under a heading such as "id"'])
    column = _id_column(path, list(table.rows[0].cells))
    table.check_above_header(lambda row: len(row.cells) > 1 and all(row.cells.values()))
    ids = []
    for row in table.rows:
        if isinstance(cell := row.cells.get(column), str) and cell:
            ids.append(cell)
        else:
            table.problems.append(f'{row.where}: needs one id under "{column}"')
    refuse(table.problems)
    return ids


def _id_column(path: Path, columns: Sequence[str]) -> str:
    known = [column for wanted in _COLUMNS for column in columns if column.lower() == wanted]
    if not known and len(columns) != 1:
        remedy = "; name one with --index-id-column" if is_parquet(path) else ""
        raise InputError(f'{path}: none of its columns ({", ".join(columns)}) is named "id" or "image_path"{remedy}')
    return (known or columns)[0]


def _from_npy(path: Path) -> Any:
    with refusing(f"{path}: cannot be read"):
        array = np.load(path, allow_pickle=False)
        return (np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array).tolist()


def _from_parquet(path: Path, column: str | None) -> Any:
    with opened_parquet(path, column) as table:
        flat = [each.name for each in table.schema if not getattr(each.type, "storage_type", each.type).num_fields]
        if not flat:
            raise InputError(f"{path}: has no column of ids; give --ids")
        named = [name for name in flat if not name.startswith("__index_level_")]  # as pandas saves its index
        return table.read([column or _id_column(path, named or flat)]).column(0).to_pylist()


def is_parquet(path: Path) -> bool:
    """A file, or a folder of a table's parts."""
    return any(path.glob("*.parquet")) if path.is_dir() else path.suffix.lower() in (".parquet", ".parq", ".pq")


@contextmanager
def opened_parquet(path: Path, column: str | None) -> Iterator[Any]:
    """`column` is one that the user named, which must be there."""
    if find_spec("pyarrow") is None:
        raise InputError(f"{path}: parquet needs pyarrow; install cig-audit[parquet]")
    from pyarrow import parquet

    with refusing(f"{path}: cannot be read"):
        table = parquet.ParquetDataset(path.resolve(strict=True), partitioning=None)
        if column not in (None, *table.schema.names):
            raise InputError(f'{path}: has no column "{column}"; it has {some_of(table.schema.names, 20)}')
        yield table
