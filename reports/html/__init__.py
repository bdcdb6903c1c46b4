"""The HTML report: one file, with nothing to fetch. The scan's page is rendered in the same way."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from reports import findings, records, wording
from reports.details import comparisons, provenance, queries
from reports.details.provenance import item_name
from reports.details.queries import QueryRow, Sheet, WinEvidence
from reports.export import as_csv, slug
from reports.figures import drawing, overlays
from reports.findings import Evidence
from reports.measures import views
from reports.measures.numbers import listed
from reports.part import Part, parts
from reports.records import QueryResult, Run, change_picture, item_picture, pseudo_picture, reference_picture
from reports.summary import cautions

_ROOM_FOR_EVIDENCE = 12_000_000  # bytes that a run's files may add to the page

_ROOM_FOR_EXTRAS = 20_000_000  # characters of pictures; beyond them, results are named and differences left out


@cache
def template(name: str) -> Template:
    loader = PackageLoader("reports.html")
    pages = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    pages.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    modules = (cautions, drawing, findings, provenance, queries, records, views, wording)
    pages.globals |= {module.__name__.rpartition(".")[2]: module for module in modules}
    pages.globals |= {"csv_url": csv_url, "data_url": data_url, "listed": listed, "QueryData": QueryData}
    return pages.get_template(name)


def data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def csv_url(records: Iterable[Mapping[str, Any]]) -> str:
    return data_url("text/csv", as_csv(records))


class RunFiles:
    """The pictures and evidence of one run."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._blob = cache(run.blob)
        self.carried: dict[str, str] = {}  # the evidence that the page holds, by its key
        self._room = _ROOM_FOR_EVIDENCE

    def picture(self, name: str) -> str | None:
        data = self._blob(name)
        return data_url("image/webp", data) if data else None

    def pictures_of(self, evidence: Evidence) -> list[str]:
        """Its query's reference, and its item."""
        queries = (result.query for result in self.run.results)
        names = [reference_picture(query.position) for query in queries if query.id == evidence.query]
        if evidence.item:
            names.append(item_picture(evidence.item))
        return [url for name in names if (url := self.picture(name))]

    def evidence(self, file: str) -> str | None:
        """Takes it into the page, so that it goes wherever that is sent. Gives its key, or None if there is no room."""
        key = f"{self.run.name}/{file}"
        if key not in self.carried:
            data = self.run.evidence(file)
            if data is None or len(data) > self._room:
                return None
            self._room -= len(data)
            self.carried[key] = data_url("application/octet-stream", data)
        return key


@dataclass(frozen=True)
class Chapter:
    """A part, with its place in the page."""

    part: Part
    sheets: list[Sheet]
    files: RunFiles
    anchor: str  # ends the ids of its sections
    name: str  # tells it from the page's other chapters, if there are any
    opens_run: bool

    @property
    def prefix(self) -> str:
        """Starts the names of its downloads."""
        return f"{slug(self.name.replace(', ', '-'))}-" if self.name else ""


def render(runs: Sequence[Run]) -> str:
    chapters = _chapters(runs)
    compared = [chapter.part.view for chapter in chapters] if len(runs) > 1 else []
    return template("report.html").render(
        runs=runs,
        chapters=chapters,
        comparison_tables=[comparisons.differences(compared), comparisons.side_by_side(compared)] if compared else [],
        comparison_charts=[overlays.trend(compared), overlays.comparison(compared)] if compared else [],
    )


def _chapters(runs: Sequence[Run]) -> list[Chapter]:
    chapters: list[Chapter] = []
    for run in runs:
        own, run_files = parts(run), RunFiles(run)
        for part in own:
            names = [run.name] if len(runs) > 1 else []
            if len(own) > 1:
                names.append(part.view.measured)
            anchor = f"-{len(chapters) + 1}" if chapters else ""
            sheets = queries.sheets(part.card)
            chapters.append(Chapter(part, sheets, run_files, anchor, ", ".join(names), part is own[0]))
    return chapters


class QueryData:
    def __init__(self, chapter: Chapter) -> None:
        self.chapter = chapter
        self.pictures: dict[str, str] = {}
        self.items: dict[str, int] = {}  # the page knows each by its number
        self._room = _ROOM_FOR_EXTRAS

    def as_json(self) -> dict[str, Any]:
        described = [self._query(result) for result in self.chapter.part.view.results]
        sheets = [vars(sheet) | {"rows": list(map(self._row, sheet.rows))} for sheet in self.chapter.sheets]
        return {
            "queries": described,
            "sheets": sheets,
            "pictures": self.pictures,
            "prefix": self.chapter.prefix,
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
            "wanted": self._items(self.chapter.part.view.wanted_items(result), needed=True),
            "explanation": [f"{name}: “{text}”" for name, text in query.explanation.items()],
            "notes": [note for note in notes if note],
        }

    def _row(self, row: QueryRow) -> dict[str, Any]:
        return vars(row) | {
            "status": row.status.name,
            "cause": row.status.cause,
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
            "evidence": win.attack.file and self.chapter.files.evidence(win.attack.file),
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
        if key not in self.pictures and (needed or self._room > 0) and (url := self.chapter.files.picture(name)):
            self.pictures[key] = url
            self._room -= 0 if needed else len(url)
        return key if key in self.pictures else None
