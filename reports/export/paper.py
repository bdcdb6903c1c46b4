"""Every figure and table as files for a paper."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from itertools import product

from reports.details import comparisons
from reports.details.tables import Table
from reports.export import as_csv, as_latex, as_markdown, slug
from reports.figures import Chart, drawing, overlays
from reports.measures.views import SmoothingKey, View, views
from reports.part import parts
from reports.records import Run

File = tuple[str, bytes | str]
_OF_SAMPLING = {"sigma", "n", "alpha", "level", "samples", "sampling_seconds", "vote_breaking_radius"}


def export_files(runs: Sequence[Run]) -> Iterator[File]:
    """Relative paths and their contents. Of several runs, each has a folder."""
    for run in runs:
        folder = f"{slug(run.name)}/" if len(runs) > 1 else ""
        yield from _record_files(folder, run)
        own = parts(run)
        for part in own:
            view = part.view
            prefix = folder + (slug(f"{view.scope}-{view.word}-") if len(own) > 1 else "")
            for chart in (*part.charts.values(), *overlays.by_offset(view)):
                yield from _chart_files(prefix, chart, [view])
            for table in (*part.tables.values(), *part.threats.values()):
                yield from _table_files(prefix, table, [view])
            for smoothing, k, method in product(view.smoothings, view.ks, view.methods):
                yield f"{prefix}cohen/{_log_name(view, smoothing, k, method)}", cohen_log(view, smoothing, k, method)
    if len(runs) > 1:
        every = [view for run in runs for view in views(run)]
        for chart in (overlays.comparison(every), *overlays.comparisons_by_method(every), overlays.trend(every)):
            yield from _chart_files("", chart, every)
        for table in (comparisons.side_by_side(every), comparisons.differences(every)):
            yield from _table_files("", table, every)


def _record_files(folder: str, run: Run) -> Iterator[File]:
    content, idle = run.as_json(), set() if run.sampled else _OF_SAMPLING
    for name in ("queries", "certificates", "estimates", "attacks"):
        if rows := [{key: value for key, value in row.items() if key not in idle} for row in content[name]]:
            yield f"{folder}{name}.csv", as_csv(rows)


def _log_name(view: View, smoothing: SmoothingKey, k: int, method: str) -> str:
    case = f"sigma{smoothing.sigma:g}-k{k}-offset-{slug(smoothing.offset)}" if view.run.sampled else f"k{k}"
    if untried := view.defended.untried:
        case += f"-{untried}-not-tried"
    return f"{slug(method)}-{case}{'-conditional' if view.conditional(smoothing) else ''}.tsv"


def _left_out(of_views: Sequence[View]) -> dict[str, str]:
    """A file travels without its report, so it says what a time limit kept out of its figures."""
    said = dict.fromkeys(what for view in of_views if (what := view.left_out))
    return {"not tried": " or ".join(said)} if said else {}


def _chart_files(prefix: str, chart: Chart, of_views: Sequence[View]) -> Iterator[File]:
    if chart.panels:
        figure, stem = drawing.figure(chart), f"{prefix}figure-{slug(chart.name)}"
        yield from ((f"{stem}.{form}", drawing.encoded(figure, form)) for form in ("pdf", "svg", "png"))
        yield f"{stem}.csv", as_csv(record | _left_out(of_views) for record in chart.records())


def _table_files(prefix: str, table: Table, of_views: Sequence[View]) -> Iterator[File]:
    """A table travels without its report, so it carries the size of its experiment."""
    if not table.rows:
        return
    sampled = [view.run.options for view in of_views if view.run.sampled and view.methods]
    sizes = {
        "queries": dict.fromkeys(str(len(view.results)) for view in of_views),
        "n": dict.fromkeys(str(options.n) for options in sampled),
        "α": dict.fromkeys(f"{options.alpha:g}" for options in sampled),
    }
    facts = {name: " or ".join(values) for name, values in sizes.items() if values} | _left_out(of_views)
    note = ", ".join(f"{name} = {value}" for name, value in facts.items())
    stem = f"{prefix}table-{slug(table.name)}"
    yield f"{stem}.csv", as_csv({**record, **facts} for record in table.records())
    yield f"{stem}.md", f"{as_markdown(table.columns, table.rows)}\n{note}\n"
    yield f"{stem}.tex", as_latex(table.columns, table.rows, note)


def cohen_log(view: View, smoothing: SmoothingKey, k: int, method: str) -> str:
    """The log of Cohen et al.'s certify.py. Each query is a two-class problem whose label, 1, is "the target is in the
    top K"; predict is 1 where certified, 0 for a miss, and their -1 for an abstention or a failed query."""
    lines = ["idx\tlabel\tpredict\tradius\tcorrect\ttime"]
    for result, row in zip(view.defended.results, view.defended.certificates(smoothing, k, method), strict=True):
        predict = {"certified": 1, "miss": 0}.get(row.status if row else "", -1)
        radius = min(row.radius, view.stop_radius or row.radius) if row else 0.0
        time = timedelta(seconds=result.query.sampling_seconds / len(view.smoothings))
        lines.append(f"{result.query.position}\t1\t{predict}\t{radius!r}\t{int(predict == 1)}\t{time}")
    return "\n".join(lines) + "\n"
