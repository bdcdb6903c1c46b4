"""Every figure and table as files for a paper."""

import re
from collections.abc import Iterator, Sequence
from datetime import timedelta
from itertools import product

from reports import drawing
from reports.formats import as_csv, as_latex, as_markdown
from reports.records import Run
from reports.sections import figures, tables
from reports.sections.charts import Chart
from reports.sections.part import parts
from reports.sections.tables import Table
from reports.statistics.views import SmoothingKey, View, views

File = tuple[str, bytes | str]


def export_files(runs: Sequence[Run]) -> Iterator[File]:
    """Relative paths and their contents. Of several runs, each has a folder."""
    for run in runs:
        folder = re.sub(r"[^\w-]", "_", run.name) + "/" if len(runs) > 1 else ""
        content = run.as_json()
        yield from (
            (f"{folder}{name}.csv", as_csv(content[name]))
            for name in ("queries", "certificates", "attacks")
            if content[name]
        )
        own = parts(run)
        for part in own:
            view = part.view
            prefix = folder + (re.sub(r"[^\w-]", "_", f"{view.scope}-{view.word}-") if len(own) > 1 else "")
            for chart in part.charts.values():
                yield from _chart_files(prefix, chart)
            for table in (part.same_size.table(), *(finding.table for finding in part.findings), *part.tables.values()):
                yield from _table_files(prefix, table)
            for smoothing, k, method in product(view.smoothings, view.ks, view.methods):
                name = f"{method}-sigma{smoothing.sigma:g}-k{k}-offset-{smoothing.offset}"
                if view.conditional(smoothing):
                    name += "-conditional"
                yield f"{prefix}cohen/{name}.tsv", cohen_log(view, smoothing, k, method)
    if len(runs) > 1:
        everything = [view for run in runs for view in views(run)]
        yield from _chart_files("", figures.comparison(everything))
        yield from _table_files("", tables.comparison(everything))


def _chart_files(prefix: str, chart: Chart) -> Iterator[File]:
    if chart.panels:
        figure = drawing.figure(chart)
        yield from (
            (f"{prefix}figure-{chart.name}.{form}", drawing.encoded(figure, form)) for form in ("pdf", "svg", "png")
        )
        yield (
            f"{prefix}figure-{chart.name}.csv",
            as_csv(list(chart.records()) or [{"panel": p.title} for p in chart.panels]),
        )


def _table_files(prefix: str, table: Table) -> Iterator[File]:
    yield f"{prefix}table-{table.name}.csv", as_csv(table.records())
    yield f"{prefix}table-{table.name}.md", as_markdown(table.columns, table.rows)
    yield f"{prefix}table-{table.name}.tex", as_latex(table.columns, table.rows)


def cohen_log(view: View, smoothing: SmoothingKey, k: int, method: str) -> str:
    """The log of Cohen et al.'s certify.py. Each query is a two-class problem whose label, 1, is "the target is in the
    top K"; predict is 1 where certified, 0 for a miss, and their -1 for an abstention or a failed query."""
    lines = ["idx\tlabel\tpredict\tradius\tcorrect\ttime"]
    for result, row in zip(view.results, view.certificates(smoothing, k, method), strict=True):
        predict = {"certified": 1, "miss": 0}.get(row.status if row else "", -1)
        radius = min(row.radius, view.stop_radius or row.radius) if row else 0.0
        time = timedelta(seconds=result.query.sampling_seconds / len(view.smoothings))
        lines.append(f"{result.query.position}\t1\t{predict}\t{radius!r}\t{int(predict == 1)}\t{time}")
    return "\n".join(lines) + "\n"
