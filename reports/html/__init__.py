"""How every page is rendered, and what it carries inside itself: pictures, charts, and files to download."""

import base64
import re

from jinja2 import Environment, PackageLoader, StrictUndefined

from reports.details.tables import Table
from reports.export import as_csv
from reports.figures import Chart, Panel, drawing
from reports.records import EVIDENCE_FILE, Run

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


def chart_data(chart: Chart) -> str:
    return data_url("text/csv", as_csv(chart.records()))


def table_data(table: Table) -> str:
    return data_url("text/csv", as_csv(table.records()))


class RunFiles:
    """The pictures and evidence of one run."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._pictures: dict[str, str | None] = {}
        self._room = _ROOM_FOR_EVIDENCE

    def picture(self, name: str) -> str | None:
        if name not in self._pictures:
            data = self.run.blob(name)
            self._pictures[name] = data_url("image/webp", data) if data else None
        return self._pictures[name]

    def evidence(self, file: str) -> str | None:
        """Inside the page, so that it works wherever the page is sent. None once there is no room for it."""
        data = self.run.blob(file) if re.fullmatch(EVIDENCE_FILE, file) else None
        if data is None or len(data) > self._room:
            return None
        self._room -= len(data)
        return data_url("application/octet-stream", data)
