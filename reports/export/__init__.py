"""Tables as CSV, Markdown and LaTeX. In each, users' text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after \\, a bracket would open an optional argument
    "σ": r"$\sigma$",
    "ℓ2": r"$\ell_2$",
    "ℓ∞": r"$\ell_\infty$",
    "‖e‖": r"$\|e\|$",
    "–": "--",
    "\n": " ",
}


def slug(name: str) -> str:
    """For a file's name."""
    return re.sub(r"[^\w-]", "_", name)


def as_csv(records: Iterable[Mapping[str, Any]]) -> bytes:
    """With a byte-order mark, which Excel needs to read UTF-8."""
    file, writer = io.StringIO(), None
    for record in records:
        if writer is None:
            writer = csv.DictWriter(file, list(record))
            writer.writeheader()
        writer.writerow({name: _cell(value) for name, value in record.items()})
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


def as_latex(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A tabular for the booktabs package."""
    special = re.compile("|".join(map(re.escape, _LATEX)))
    head, *body = (
        " & ".join(special.sub(lambda m: _LATEX[m[0]], cell) for cell in row) + r" \\" for row in (columns, *rows)
    )
    lines = [
        rf"\begin{{tabular}}{{{'l' * len(columns)}}}",
        r"\toprule",
        head,
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"
