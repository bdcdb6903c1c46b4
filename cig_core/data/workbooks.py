"""A table's cells, and how an Excel workbook's are read."""

import io
import re
import warnings
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cig_core.data.pictures import SUFFIXES
from cig_core.data.text import MAX_BYTES
from cig_core.errors import InputError

MAX_COLUMNS = 5_000
MAX_CELLS = 20_000_000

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


def grid_cell(text: str) -> GridCell:
    """A spreadsheet's error value survives in the CSV that it exports, where it would pass for a text."""
    text = text.strip()
    return spreadsheet_error(text) if text in _SPREADSHEET_ERRORS else text


def spreadsheet_error(code: str) -> Unreadable:
    return Unreadable(f"holds the spreadsheet error {code}; mend its formula")


def as_text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else str(value).encode(errors="replace").decode().strip()


def read_sheets(path: Path, data: bytes) -> dict[str, Grid]:
    import openpyxl

    try:
        if sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).infolist()) > MAX_BYTES:
            raise ValueError(f"it unpacks to more than {MAX_BYTES >> 20} MB")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of styles and extensions that openpyxl would not save again
            values = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            formulas = openpyxl.load_workbook(io.BytesIO(data), read_only=True)
            pairs = zip(values.worksheets, formulas.worksheets, strict=True)
            return {sheet.title: _grid(sheet, source) for sheet, source in pairs}
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise InputError(f"{path}: not a readable xlsx workbook ({error})") from error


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
        return spreadsheet_error(value)
    if isinstance(value, str):
        is_file_name = Path(value).suffix.lower() in SUFFIXES  # as tile_x0001_y0002.png is
        return grid_cell(as_text(value if is_file_name else _ESCAPE.sub(lambda code: chr(int(code[1], 16)), value)))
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
