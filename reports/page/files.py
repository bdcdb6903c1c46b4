"""What a page carries inside itself: pictures, charts, and files to download."""

import base64
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import quote

from reports import drawing
from reports.formats import as_csv
from reports.records import EVIDENCE_FILE, Run
from reports.sections.charts import Chart, Panel
from reports.sections.tables import Table

_LARGEST_EVIDENCE = 2_000_000  # bytes that one file may add to the page


@dataclass(frozen=True)
class Download:
    name: str
    url: str | None  # None: it is only in the run's folder


def data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def chart_picture(chart: Chart, panel: Panel) -> str:
    """Each panel is an image of its own, so that panels wrap on a narrow screen."""
    svg = drawing.encoded(drawing.figure(chart, [panel]), "svg", outlines=False)
    return data_url("image/svg+xml", svg.replace(b"'DejaVu Sans'", b"'DejaVu Sans', Verdana"))


def chart_data(chart: Chart) -> str:
    return data_url("text/csv", as_csv(chart.records()))


def table_data(table: Table) -> str:
    return data_url("text/csv", as_csv(table.records()))


class RunFiles:
    """The pictures and evidence of one run."""

    def __init__(self, run: Run, page_folder: Path | None) -> None:
        self.run = run
        self._pictures: dict[str, str | None] = {}
        self._link: str | None = None  # from the page to the run's folder, unless that would show the author's disk
        if run.folder and page_folder and run.folder.resolve().is_relative_to(page_folder.resolve()):
            self._link = run.folder.resolve().relative_to(page_folder.resolve()).as_posix()

    def picture(self, name: str) -> str | None:
        if name not in self._pictures:
            data = self.run.blob(name)
            self._pictures[name] = data_url("image/webp", data) if data else None
        return self._pictures[name]

    def linked(self, file: str) -> Download:
        """Works while the page lies with the run's folder."""
        found = self._link is not None and re.fullmatch(EVIDENCE_FILE, file)
        return Download(file, quote(f"{self._link}/{file}") if found else None)

    def embedded(self, file: str) -> Download:
        """Works wherever the page is sent."""
        data = self.run.blob(file) if re.fullmatch(EVIDENCE_FILE, file) else None
        if data is None or len(data) > _LARGEST_EVIDENCE:
            return self.linked(file)
        return Download(PurePosixPath(file).name, data_url("application/octet-stream", data))
