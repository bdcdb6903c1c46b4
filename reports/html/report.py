"""The HTML report: one file, with nothing to fetch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from jinja2 import Template

from reports import findings, html, records, wording
from reports.details import comparisons, provenance, queries
from reports.details.provenance import item_name
from reports.details.queries import QueryRow, WinEvidence
from reports.export import slug
from reports.figures import overlays
from reports.html import RunFiles, page_environment
from reports.part import Part, parts
from reports.records import QueryResult, Run, change_picture, item_picture, pseudo_picture, reference_picture
from reports.summary import cautions, scorecard

_ROOM_FOR_EXTRAS = 20_000_000  # characters of pictures; beyond them, results are named and differences left out


@dataclass(frozen=True)
class Chapter:
    """A part, with its place in the page."""

    part: Part
    files: html.RunFiles
    anchor: str  # ends the ids of its sections
    name: str  # tells it from the page's other chapters, if there are any
    opens_run: bool

    @property
    def prefix(self) -> str:
        """Starts the names of its downloads."""
        return f"{slug(self.name.replace(', ', '-'))}-" if self.name else ""


def render(runs: Sequence[Run]) -> str:
    chapters = _chapters(runs)
    views = [chapter.part.view for chapter in chapters]
    compared = len(runs) > 1 and bool(views)
    return _template().render(
        runs=runs,
        chapters=chapters,
        comparison_tables=[comparisons.differences(views), comparisons.side_by_side(views)] if compared else [],
        comparison_charts=[overlays.trend(views), overlays.comparison(views)] if compared else [],
    )


@cache
def _template() -> Template:
    environment = page_environment()
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    modules = (cautions, findings, provenance, queries, records, scorecard, wording)
    environment.globals |= {module.__name__.rpartition(".")[2]: module for module in modules}
    environment.globals |= {"files": html, "QueryData": QueryData}
    return environment.get_template("report.html")


def _chapters(runs: Sequence[Run]) -> list[Chapter]:
    chapters: list[Chapter] = []
    for run in runs:
        own, run_files = parts(run), html.RunFiles(run)
        for part in own:
            names = [run.name] if len(runs) > 1 else []
            if len(own) > 1:
                names.append(part.view.measured)
            anchor = f"-{len(chapters) + 1}" if chapters else ""
            chapters.append(Chapter(part, run_files, anchor, ", ".join(names), part is own[0]))
    return chapters


class QueryData:
    def __init__(self, part: Part, files: RunFiles, prefix: str) -> None:
        self.part, self.files, self.prefix = part, files, prefix
        self.pictures: dict[str, str] = {}
        self.items: dict[str, int] = {}  # the page knows each by its number
        self._room = _ROOM_FOR_EXTRAS

    def as_json(self) -> dict[str, Any]:
        described = [self._query(result) for result in self.part.view.results]
        sheets = [vars(sheet) | {"rows": list(map(self._row, sheet.rows))} for sheet in self.part.sheets]
        return {
            "queries": described,
            "sheets": sheets,
            "pictures": self.pictures,
            "prefix": self.prefix,
            "items": list(map(item_name, self.items)),
        }

    def _query(self, result: QueryResult) -> dict[str, Any]:
        query = result.query
        notes = [query.error, query.notice]
        if query.trained_on:
            notes.append("The student was trained or tuned on this picture.")
        return {
            "id": query.id,
            "text": query.text,
            "reference": query.reference,
            "picture": self._picture(reference_picture(query.position), needed=True),
            "pseudo": self._picture(pseudo_picture(query.position)),
            "wanted": self._items(scorecard.wanted_items(self.part.view, result), needed=True),
            "explanation": [f"{name}: “{text}”" for name, text in query.explanation.items()],
            "notes": [note for note in notes if note],
        }

    def _row(self, row: QueryRow) -> dict[str, Any]:
        return {
            "query": row.index,
            "status": row.status.name,
            "cause": row.status.cause,
            "cells": row.cells,
            "radii": row.radii,
            "results": [(retriever, self._items(names)) for retriever, names in row.results.items()],
            "wins": [self._win(win) for win in row.wins],
        }

    def _win(self, win: WinEvidence) -> dict[str, Any]:
        picture = win.attack.picture
        return {
            "caption": win.caption,
            "picture": picture and self._picture(picture, needed=True),
            "pictureCaption": win.picture_caption,
            "change": picture and self._picture(change_picture(picture)),
            "before": self._items(win.before),
            "after": self._items(win.after),
            "file": win.attack.file,
            "evidence": win.attack.file and self.files.evidence(win.attack.file),
        }

    def _items(self, names: Iterable[str], needed: bool = False) -> list[int]:
        numbers = []
        for name in names:
            numbers.append(self.items.setdefault(name, len(self.items)))
            self._picture(item_picture(name), needed, key=str(numbers[-1]))
        return numbers

    def _picture(self, name: str, needed: bool = False, key: str = "") -> str | None:
        """Gives its key among the pictures. One that is not needed is left out once there is no room."""
        key = key or name
        if key not in self.pictures and (needed or self._room > 0) and (url := self.files.picture(name)):
            self.pictures[key] = url
            self._room -= 0 if needed else len(url)
        return key if key in self.pictures else None
