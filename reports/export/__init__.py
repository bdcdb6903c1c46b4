"""Tables as CSV, Markdown and LaTeX. In each, users' text stays text."""

import csv
import io
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pylatexenc.latexencode import unicode_to_latex

_HEADING_LETTERS = 12  # in one line of a LaTeX table's cell
_CELL_LETTERS = 22
# After \\, a bracket or a star would be read as a part of that command.
_OWN_LATEX = {"ℓ2": r"$\ell_2$", "ℓ∞": r"$\ell_\infty$", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}


def slug(name: str) -> str:
    """For a file's name."""
    return re.sub(r"[^\w-]", "_", name)


def as_csv(records: Iterable[Mapping[str, Any]]) -> bytes:
    """With a byte-order mark, which Excel needs to read UTF-8."""
    rows = [{name: _cell(value) for name, value in record.items()} for record in records]
    file = io.StringIO()
    writer = csv.DictWriter(file, list(rows[0]) if rows else [])
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue().encode("utf-8-sig")


def _cell(value: Any) -> Any:
    value = "|".join(map(str, value)) if isinstance(value, list | tuple) else value
    # A spreadsheet would run the first kind as a formula, and drop the zeros or digits of the second.
    altered = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]|(0\d+|\d{16,}|\d+[eE]\d+)$", value)
    return f"'{value}" if altered else value


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$@#!]", r"\\\g<0>", " ".join(text.split()))


def as_markdown(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [map(markdown_text, columns), ["---"] * len(columns), *(map(markdown_text, row) for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def as_latex(columns: Sequence[str], rows: Iterable[Sequence[str]], note: str) -> str:
    """A tabular for the booktabs and graphicx packages. It shrinks if, with long cells folded, it is still too wide."""
    head = " & ".join(_folded(column, _HEADING_LETTERS) for column in columns)
    lines = [
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{'l' * len(columns)}}}",
        r"\toprule",
        rf"{head} \\",
        r"\midrule",
        *(" & ".join(_folded(cell, _CELL_LETTERS) for cell in row) + r" \\" for row in rows),
        r"\bottomrule",
        rf"\multicolumn{{{len(columns)}}}{{l}}{{{_latex_text(note)}}} \\",
        r"\end{tabular}}",
    ]
    return "\n".join(lines) + "\n"


def _folded(text: str, letters: int) -> str:
    """A line ends at each semicolon, before an interval, and where it grows too long."""
    parts = re.split(r"; | (?=\([−+\d])", text)
    lines = [_latex_text(line) for part in parts for line in textwrap.wrap(part, letters, break_long_words=False)]
    if len(lines) < 2:
        return "".join(lines)
    return r"\begin{tabular}[t]{@{}l@{}}" + r" \\ ".join(lines) + r"\end{tabular}"


def _latex_text(text: str) -> str:
    parts = re.split(f"({'|'.join(map(re.escape, _OWN_LATEX))})", text)
    return "".join(_OWN_LATEX.get(part) or unicode_to_latex(part, unknown_char_warning=False) for part in parts)
