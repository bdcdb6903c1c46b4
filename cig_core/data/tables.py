"""Reads a table as people and spreadsheets save it: CSV, TSV, JSON, JSON Lines or xlsx."""

import csv
import io
import json
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from cig_core.data.pictures import SUFFIXES
from cig_core.data.text import MAX_BYTES, decode, read_bytes, read_text
from cig_core.errors import InputError, refusing
from cig_core.objects import is_object, object_at

MAX_COLUMNS = 5_000
MAX_CELLS = 20_000_000

_HEADER_WITHIN = 30  # rows. The header is sought further down only if it is not among them
_DELIMITERS = ",\t;|"
_VISIBLE = re.compile(r"\S")
_FENCE = re.compile(r"^```\w*(?=\r?$)", re.MULTILINE)  # the lines around what was copied out of Markdown
_SPREADSHEET_ERRORS = frozenset("#N/A #REF! #NAME? #VALUE! #DIV/0! #NUM! #NULL! #SPILL! #CALC! #ERROR!".split())
_CELLS_OF_A_ROW = 10  # what an empty row counts as
_ESCAPE = re.compile(r"_x00([01][0-9A-F]|20|5F)_", re.IGNORECASE)  # how Excel writes a control character
_FORMAT_PART = re.compile(r'([0#])|"([^"]*)"|\\(.)|([-+ ()])')  # a digit's place, or one of three kinds of literal


@dataclass(frozen=True)
class Unreadable:
    """An error, but only in a column that is used."""

    cause: str  # reads on from the column's name


Cell = str | list[str] | Unreadable
GridCell = str | Unreadable
Grid = list[tuple[int, list[GridCell]]]  # rows, each with its number
HeaderScore = Callable[[Sequence[str]], int]  # how much a row looks like the header; 0 for not at all


@dataclass(frozen=True)
class Row:
    where: str
    cells: dict[str, Cell]


@dataclass
class TableContents:
    rows: list[Row] = field(default_factory=list)
    above_header: list[Row] = field(default_factory=list)  # titles and notes, unless the header was sorted downwards
    problems: list[str] = field(default_factory=list)  # of single rows, for the caller to list with its own

    def check_above_header(self, is_data: Callable[[Row], bool]) -> None:
        """Only the caller can tell a title from a row of data, which must not vanish."""
        if misplaced := [row for row in self.above_header if is_data(row)]:
            raise InputError(
                f"{misplaced[0].where}: {len(misplaced)} row(s) of data lie above the header, as when a table is "
                "sorted together with its header; move the header to the top"
            )


def read_table(path: Path, header_score: HeaderScore, encoding: str | None = None) -> TableContents:
    if is_object(path):  # a list of dicts
        return _from_json(path, json.dumps(object_at(path), default=str))
    data = read_bytes(path)
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{path}: is an old or password-protected Excel file; save it as .xlsx or CSV")
    if data.startswith(b"PK\x03\x04"):
        return _from_sheets(path, _sheets(path, data), header_score)
    text = decode(path, data, encoding)
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(r"\s*(\[\s*)?\{", text):
        return _from_json(path, _FENCE.sub("", text))
    return _from_sheets(path, {path.name: _delimited(path, text, header_score)}, header_score)


def read_json(path: Path) -> Any:
    with _json_decoder(path) as decoder:
        return decoder.decode(_FENCE.sub("", read_text(path)))


@contextmanager
def _json_decoder(path: Path, **parsers: Any) -> Iterator[json.JSONDecoder]:
    try:
        yield json.JSONDecoder(object_pairs_hook=partial(_without_repeats, path), **parsers)
    except RecursionError as error:
        raise InputError(f"{path}: not valid JSON (it is nested too deeply)") from error
    except json.JSONDecodeError as error:
        rest = error.doc[error.pos : error.pos + 40].partition("\n")[0].strip()
        cause = f"{error.msg}, at {rest!r}" if rest else error.msg
        if not error.doc.strip():
            cause = "the file is empty"
        elif rest.startswith(("//", "/*", "#")):
            cause = "JSON has no comments"
        elif rest.startswith(("]", "}")) and error.doc[: error.pos].rstrip().endswith(","):
            cause = f"remove the comma before {rest[0]}"
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({cause})") from error


def _without_repeats(path: Path, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values and values[key] != value:
            raise InputError(f'{path}: an object repeats a key: "{key[:200]}"')
        values[key] = value
    return values


def _delimited(path: Path, text: str, header_score: HeaderScore) -> Grid:
    def reader(delimiter: str, strict: bool) -> Any:
        lines = io.StringIO(text, newline="")
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)

    def fit(delimiter: str, within: int | None) -> int:
        try:
            return max(map(header_score, islice(reader(delimiter, False), within)), default=0)
        except csv.Error:
            return 0

    within = _HEADER_WITHIN if any(fit(each, _HEADER_WITHIN) for each in _DELIMITERS) else None
    delimiter = max(_DELIMITERS, key=lambda each: fit(each, within))
    grid, line = [], 1
    rows = reader(delimiter, strict=True)  # a lenient reader lets one stray quote swallow the rows below it
    try:
        for cells in rows:
            grid.append((line, [_grid_cell(cell) for cell in cells]))
            line = rows.line_num + 1
    except csv.Error as error:
        remedy = 'put the cell in quotes and double the quotes inside it ("")'
        cause = "a cell is too long, or a quote is never closed" if "limit" in str(error) else f"bad quoting; {remedy}"
        raise InputError(f"{path}, row {line}: {cause}") from error
    return grid


def _find_header(path: Path, sheets: Mapping[str, Grid], header_score: HeaderScore) -> tuple[Grid, int]:
    """The rows of the one sheet that has a header, and the header's place among them. No rows if none has one."""
    for within in (_HEADER_WITHIN, None):
        found = {}
        for name, sheet in sheets.items():
            grid = [(line, cells) for line, cells in sheet if any(cells) and not _is_fence(cells)]
            scores = [header_score(_headings(cells)) for _, cells in grid[:within]]
            if any(scores):
                found[name] = grid, scores.index(max(scores))
        if len(found) > 1:
            raise InputError(f"{path}: the sheets {', '.join(found)} each have such a table; keep one")
        if found:
            return found.popitem()[1]
    return [], 0


def _headings(cells: Sequence[GridCell]) -> list[str]:
    return [cell if isinstance(cell, str) else "" for cell in cells]


def _is_fence(cells: Sequence[GridCell]) -> bool:
    return len(cells) == 1 and _FENCE.fullmatch(str(cells[0])) is not None


def _from_sheets(path: Path, sheets: Mapping[str, Grid], header_score: HeaderScore) -> TableContents:
    table = TableContents()
    grid, start = _find_header(path, sheets, header_score)
    if not grid:
        return table
    header = _headings(grid[start][1])
    if len(header) > MAX_COLUMNS or len(header) * len(grid) > MAX_CELLS:
        raise InputError(f"{path}: has more than {MAX_COLUMNS:,} columns or {MAX_CELLS:,} cells; remove unused columns")
    if twice := next((name for name, count in Counter(header).items() if name and count > 1), None):
        raise InputError(f'{path}, row {grid[start][0]}: two columns are named "{twice}"')
    for place, (line, cells) in enumerate(grid):
        padded = [*cells, *[""] * (len(header) - len(cells))]
        row = Row(f"{path.name}, row {line}", {name: cell for name, cell in zip(header, padded, strict=False) if name})
        texts = _headings(padded)
        stray = [text for i, text in enumerate(texts) if text and i and (i >= len(header) or not header[i])]
        if place < start:
            table.above_header.append(row)
        elif stray:
            table.problems.append(
                f'{row.where}: "{stray[0][:40]}" is under no heading; quote cells that hold the separator'
            )
        elif texts != header:  # files that were joined repeat their header
            table.rows.append(row)
    return table


def _from_json(path: Path, text: str) -> TableContents:
    table = TableContents()
    values: list[Any] = []
    position = 0
    # Numbers stay as they were written, since they are ids here.
    with _json_decoder(path, parse_int=str, parse_float=str, parse_constant=lambda _: None) as decoder:
        while start := _VISIBLE.search(text, position):
            value, position = decoder.raw_decode(text, start.start())
            values.append(value)
    if len(values) == 1 and isinstance(values[0], dict):  # perhaps {"queries": [...]}
        lists = [v for v in values[0].values() if isinstance(v, list) and v and isinstance(v[0], dict)]
        values = lists if len(lists) == 1 else values
    for number, item in enumerate(values[0] if len(values) == 1 and isinstance(values[0], list) else values, 1):
        where = f"{path.name}, entry {number}"
        if not isinstance(item, dict):
            table.problems.append(f"{where}: should be an object with named fields")
        elif item:
            table.rows.append(Row(where, {key.strip(): _cell(value) for key, value in item.items()}))
    return table


def _cell(value: Any) -> Cell:
    if isinstance(value, list) and not any(isinstance(part, list | dict) for part in value):
        return [as_text(part) for part in value]
    if isinstance(value, list | dict):
        return Unreadable("is nested too deeply; use text or a list of texts")
    return as_text(value)


def _grid_cell(text: str, is_error: bool = False) -> GridCell:
    """A spreadsheet's error value survives in the CSV that it exports, where it would pass for a text."""
    text = text.strip()
    if is_error or text in _SPREADSHEET_ERRORS:
        return Unreadable(f"holds the spreadsheet error {text}; mend its formula")
    return text


def as_text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else str(value).encode(errors="replace").decode().strip()


def _sheets(path: Path, data: bytes) -> dict[str, Grid]:
    import openpyxl

    # Its warnings are of styles and extensions that it would not save again.
    with refusing(f"{path}: not a readable xlsx workbook"), warnings.catch_warnings(action="ignore"):
        if sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).infolist()) > MAX_BYTES:
            raise ValueError(f"it unpacks to more than {MAX_BYTES >> 20} MB")
        values = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
        formulas = openpyxl.load_workbook(io.BytesIO(data), read_only=True)
        pairs = zip(values.worksheets, formulas.worksheets, strict=True)
        return {sheet.title: _grid(sheet, source) for sheet, source in pairs}


def _grid(sheet: Any, source: Any) -> Grid:
    """openpyxl fills in the empty cells before each one that is saved, so a small file can have very many."""
    sheet.reset_dimensions()  # some writers record a wrong size
    source.reset_dimensions()
    grid, cells = [], 0
    for number, (row, written_row) in enumerate(zip(sheet.rows, source.rows, strict=True), 1):
        cells += max(len(row), _CELLS_OF_A_ROW)
        if cells > MAX_CELLS or any(cell.value is not None for cell in row[MAX_COLUMNS:]):
            raise ValueError(f"by row {number} it has more than {MAX_COLUMNS:,} columns or {MAX_CELLS:,} cells")
        pairs = zip(row[:MAX_COLUMNS], written_row, strict=False)
        shown = [_shown(cell, written.data_type == "f") for cell, written in pairs]
        if any(shown):
            grid.append((number, shown))
    return grid


def _shown(cell: Any, is_formula: bool) -> GridCell:
    value = cell.value
    if value is None:
        if is_formula and cell.data_type != "str":  # a formula that gave "" is saved as an empty string
            return Unreadable("has a formula with no saved value; open and save the workbook")
        return ""
    if cell.data_type == "e":
        return _grid_cell(value, is_error=True)
    if isinstance(value, str):
        is_file_name = Path(value).suffix.lower() in SUFFIXES  # as tile_x0001_y0002.png is
        return _grid_cell(as_text(value if is_file_name else _ESCAPE.sub(lambda code: chr(int(code[1], 16)), value)))
    text = as_text(value)
    return _in_format(text, cell.number_format) if text.isdigit() else text


def _in_format(digits: str, number_format: str) -> str:
    """A whole number under a format that spells an id, such as 000000 or "SKU-"00-00. Other formats change nothing."""
    positive = number_format.partition(";")[0]
    parts = _FORMAT_PART.findall(positive)
    places = sum(bool(place) for place, *_ in parts)
    if _FORMAT_PART.sub("", positive) or not places:
        return digits
    shown = ""
    for place, *literal in reversed(parts):
        if place:
            places -= 1
            taken, digits = (digits[-1:], digits[:-1]) if places else (digits, "")
            shown = (taken or place.replace("#", "")) + shown
        else:
            shown = "".join(literal) + shown
    return shown.strip()
