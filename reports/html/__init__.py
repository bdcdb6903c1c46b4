"""How every page is rendered, and what it carries inside itself: pictures, charts, and files to download."""

import base64
import re
from collections.abc import Iterable, Mapping
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from reports.export import as_csv
from reports.figures import Chart, Panel, drawing
from reports.findings.record import Evidence
from reports.records import EVIDENCE_FILE, Run, item_picture, reference_picture

_ROOM_FOR_EVIDENCE = 12_000_000  # bytes that a run's files may add to the page


def page_environment() -> Environment:
    return Environment(
        loader=PackageLoader("reports.html"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def chart_picture(chart: Chart, panel: Panel) -> str:
    """Each panel is an image of its own, so that panels wrap on a narrow screen."""
    svg = drawing.encoded(drawing.for_page(chart, panel), "svg", outlines=False)
    return data_url("image/svg+xml", svg.replace(b"'DejaVu Sans'", b"'DejaVu Sans', Verdana"))


def csv_url(records: Iterable[Mapping[str, Any]]) -> str:
    return data_url("text/csv", as_csv(records))


class RunFiles:
    """The pictures and evidence of one run."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._pictures: dict[str, str | None] = {}
        self.carried: dict[str, str] = {}  # the evidence that the page holds, by its key
        self._room = _ROOM_FOR_EVIDENCE

    def picture(self, name: str) -> str | None:
        if name not in self._pictures:
            data = self.run.blob(name)
            self._pictures[name] = data_url("image/webp", data) if data else None
        return self._pictures[name]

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
            data = self.run.blob(file) if re.fullmatch(EVIDENCE_FILE, file) else None
            if data is None or len(data) > self._room:
                return None
            self._room -= len(data)
            self.carried[key] = data_url("application/octet-stream", data)
        return key
