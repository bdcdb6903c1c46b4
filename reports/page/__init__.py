"""The HTML report: one file, with nothing to fetch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from reports import records
from reports.page import files
from reports.page.query_data import QueryData
from reports.records import Run
from reports.sections import cautions, figures, findings, limits, provenance, summary, tables, wording
from reports.sections.part import Part, parts


@dataclass(frozen=True)
class Chapter:
    """A part, with its place in the page."""

    part: Part
    files: files.RunFiles
    anchor: str  # ends the ids of its sections
    name: str  # tells it from the page's other chapters, if there are any
    opens_run: bool


def render(runs: Sequence[Run], folder: Path | None = None) -> str:
    """`folder` is where the page will lie. Evidence that is not inside the page is linked from there."""
    chapters = _chapters(runs, folder)
    views = [chapter.part.view for chapter in chapters]
    compared = len(runs) > 1 and bool(views)
    return _template().render(
        runs=runs,
        chapters=chapters,
        comparison_table=tables.comparison(views) if compared else None,
        comparison_chart=figures.comparison(views) if compared else None,
    )


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader("reports.page"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters["capital"] = wording.capital
    modules = (cautions, files, findings, limits, provenance, records, summary, wording)
    environment.globals |= {module.__name__.rpartition(".")[2]: module for module in modules}
    environment.globals["QueryData"] = QueryData
    return environment.get_template("report.html")


def _chapters(runs: Sequence[Run], folder: Path | None) -> list[Chapter]:
    chapters: list[Chapter] = []
    for run in runs:
        own, run_files = parts(run), files.RunFiles(run, folder)
        for part in own:
            names = [run.name] if len(runs) > 1 else []
            if len(own) > 1:
                names.append(part.view.measured)
            anchor = f"-{len(chapters) + 1}" if chapters else ""
            chapters.append(Chapter(part, run_files, anchor, ", ".join(names), part is own[0]))
    return chapters
