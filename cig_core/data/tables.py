"""Reads a table as people and spreadsheets save it: CSV, TSV, JSON, JSON Lines or xlsx."""

import codecs
import csv
import io
import json
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from cig_core.errors import InputError

MAX_BYTES = 256 * 2**20
_HEADER_WITHIN = 30  # rows of titles and notes that may stand above the header

Cell = str | list[str]
HeaderScore = Callable[[Sequence[str]], int]  # how much a row looks like the header; 0 for not at all


@dataclass(frozen=True)
class Row:
    where: str
    cells: dict[str, Cell]


@dataclass
class Table:
    rows: list[Row]
    problems: list[str]  # rows that could not be read, so that the caller can list them with its own
    notices: list[str]


def read_table(path: Path, header_score: HeaderScore, encoding: str | None = None) -> Table:
    table = Table([], [], [])
    data = read_bytes(path)
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{path}: is an old or password-protected Excel file; save it as .xlsx or CSV")
    if data.startswith(b"PK\x03\x04"):
        _add_grid(table, path, _sheet(path, data, header_score), header_score)
        return table
    text = decode(path, data, encoding, table.notices)
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(r"\s*(\[\s*)?\{", text):
        _add_json(table, path, text)
    else:
        _add_grid(table, path, _delimited(path, text, header_score), header_score)
    return table


def read_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path}: is larger than {MAX_BYTES >> 20} MB; split it")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror})") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(decode(path, read_bytes(path), None, []))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON ({error})") from error


def decode(path: Path, data: bytes, encoding: str | None, notices: list[str]) -> str:
    if encoding is None:
        encoding = "utf-8"
        if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
            encoding = "utf-32"
        elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            encoding = "utf-16"
        elif b"\0" in data[:2]:
            encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
        elif (western := _as_western(data)) is not None:
            word = re.findall(r"\w*[^\0-\x7f]\w*", western)[0]
            notices.append(
                f'{path.name} is not UTF-8 and was read as Windows-1252 ("{word}"); --encoding changes that.'
            )
            return western
    try:
        return data.decode(encoding).lstrip("\ufeff").rstrip("\x1a")
    except LookupError as error:
        raise InputError(f'unknown encoding "{encoding}"') from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not {encoding} text; save it as UTF-8, or give --encoding") from error


def _as_western(data: bytes) -> str | None:
    """Text that is not UTF-8 and reads plausibly as Windows-1252: no runs of accents, no signs inside words."""
    try:
        data.decode()
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
        if not re.search(r"\ufffd|[^\0-\x7f]{3}|[ÂÃ][^\0-\x7f]|[a-z][ŽŠŒŸƒ†‡ˆ‰˜‚„‹›§¿¹³±]", text):
            return text
    return None


def _delimited(path: Path, text: str, header_score: HeaderScore) -> list[tuple[int, list[str]]]:
    def reader(delimiter: str, strict: bool) -> Any:
        lines = io.StringIO(text, newline="")
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)

    def fit(delimiter: str) -> int:
        try:
            return max(map(header_score, islice(reader(delimiter, False), _HEADER_WITHIN)), default=0)
        except csv.Error:
            return 0

    delimiter = max(",\t;|", key=fit)
    grid, line = [], 1
    rows = reader(delimiter, strict=True)  # a lenient reader lets one stray quote swallow the rows below it
    try:
        for cells in rows:
            grid.append((line, cells))
            line = rows.line_num + 1
    except csv.Error as error:
        remedy = 'put the cell in quotes and double the quotes inside it ("")'
        cause = "a cell is too long, or a quote is never closed" if "limit" in str(error) else f"bad quoting; {remedy}"
        raise InputError(f"{path}, row {line}: {cause}") from error
    return grid


def _sheet(path: Path, data: bytes, header_score: HeaderScore) -> list[tuple[int, list[str]]]:
    import openpyxl

    def grids() -> Iterator[tuple[str, list[list[str]]]]:
        if sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).infolist()) > MAX_BYTES:
            raise ValueError(f"it unpacks to more than {MAX_BYTES >> 20} MB")
        values, formulas = (openpyxl.load_workbook(io.BytesIO(data), True, data_only=only) for only in (True, False))
        for sheet, source in zip(values.worksheets, formulas.worksheets, strict=True):
            sheet.reset_dimensions()  # some writers record a wrong size
            source.reset_dimensions()
            grid = []
            for number, (row, raw) in enumerate(zip(sheet.values, source.values, strict=True), 1):
                if any(value is None and str(cell).startswith("=") for value, cell in zip(row, raw, strict=True)):
                    raise ValueError(f"row {number} has a formula with no saved value; open and save the workbook")
                grid.append([_text(value) for value in row])
            yield sheet.title, grid

    try:
        sheets = {name: grid for name, grid in grids() if any(map(header_score, grid[:_HEADER_WITHIN]))}
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise InputError(f"{path}: not a readable xlsx workbook ({error})") from error
    if len(sheets) > 1:
        raise InputError(f"{path}: the sheets {', '.join(sheets)} each have such a table; keep one")
    return list(enumerate(next(iter(sheets.values()), []), 1))


def _add_grid(table: Table, path: Path, grid: list[tuple[int, list[str]]], header_score: HeaderScore) -> None:
    grid = [(line, [cell.strip() for cell in cells]) for line, cells in grid if any(map(str.strip, cells))]
    scores = [header_score(cells) for _, cells in grid[:_HEADER_WITHIN]]
    if not any(scores):
        return
    start = scores.index(max(scores))
    header = grid[start][1]
    if twice := next((name for name in header if name and header.count(name) > 1), None):
        raise InputError(f'{path}, row {grid[start][0]}: two columns are named "{twice}"')
    for line, cells in grid[start + 1 :]:
        where = f"{path.name}, row {line}"
        stray = [cell for i, cell in enumerate(cells) if cell and i and (i >= len(header) or not header[i])]
        if stray:
            table.problems.append(
                f'{where}: "{stray[0][:40]}" is under no heading; quote cells that hold the separator'
            )
        elif cells != header:  # files that were joined repeat their header
            cells += [""] * (len(header) - len(cells))
            table.rows.append(Row(where, {name: cell for name, cell in zip(header, cells, strict=False) if name}))


def _add_json(table: Table, path: Path, text: str) -> None:
    def no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(dict(pairs)) < len(pairs):
            raise InputError(f"{path}: an object repeats a key: {', '.join(key for key, _ in pairs)[:200]}")
        return dict(pairs)

    # Numbers stay as they were written, since they are ids here.
    decoder = json.JSONDecoder(
        parse_int=str, parse_float=str, parse_constant=lambda _: None, object_pairs_hook=no_repeats
    )
    values: list[Any] = []
    position, visible = 0, re.compile(r"\S")
    try:
        while start := visible.search(text, position):
            value, position = decoder.raw_decode(text, start.start())
            values.append(value)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from error
    except RecursionError as error:
        raise InputError(f"{path}: nested too deeply; it should be a list of flat objects") from error
    if len(values) == 1 and isinstance(values[0], dict):  # perhaps {"queries": [...]}
        lists = [v for v in values[0].values() if isinstance(v, list) and v and isinstance(v[0], dict)]
        values = lists if len(lists) == 1 else values
    for number, item in enumerate(values[0] if len(values) == 1 and isinstance(values[0], list) else values, 1):
        where = f"{path.name}, entry {number}"
        if not isinstance(item, dict):
            table.problems.append(f"{where}: should be an object with named fields")
        elif item:
            table.rows.append(Row(where, {key.strip(): _cell(value) for key, value in item.items()}))


NESTED = "\0nested"  # stands for a JSON value deeper than a list of scalars; an error only in a column that is used


def _cell(value: Any) -> Cell:
    if isinstance(value, list) and not any(isinstance(part, list | dict) for part in value):
        return [_text(part) for part in value]
    return NESTED if isinstance(value, list | dict) else _text(value)


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else str(value).encode(errors="replace").decode().strip()
