"""Charts that set several methods, offsets or runs in one panel."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, product
from typing import Any, Literal

from reports import figures
from reports.details.tables import STEPS
from reports.figures import Axis, Chart, Panel, Series, of_run
from reports.measures.attacks import in_whole_steps
from reports.measures.numbers import Share, not_tried
from reports.measures.views import PLAIN, View, step_size
from reports.wording import measure

Overlay = Literal["runs", "offsets"]
Conditions = dict[str, Any]  # all that a figure of a run depends on, but for the retriever itself

_SHORT_COMMIT = 7
_CLEAN, _ATTACKED, _CERTIFIED = "deployed, no attacker", "deployed, attacked at 1 step", "certified at 1 step"
_TREND_STYLES = {_CLEAN: 2, _ATTACKED: figures.ATTACKED, _CERTIFIED: 0, "text only": figures.TEXT_ONLY}
_SYMBOLS = {"sigma": "σ", "alpha": "α", "beta": "β"}


def combined(charts: Sequence[Chart], restyle: bool) -> Chart:
    """One chart of each method, as one with all their lines. A line that they share is drawn once.

    Overlaid charts each number their styles from 0, and so need new ones.
    """
    panels: dict[str, Panel] = {}
    styles: dict[str, int] = {}
    for panel in (panel for chart in charts for panel in chart.panels):
        lines = {series.name: series for series in (*panels.get(panel.name, panel).series, *panel.series)}
        in_order = sorted(lines.values(), key=lambda series: series.kind in ("attack", "level"))
        if restyle:
            in_order = [replace(each, style=styles.setdefault(each.label, len(styles))) for each in in_order]
        panels[panel.name] = replace(panel, series=in_order)
    return replace(charts[0], panels=[*panels.values()])


def in_one_panel(chart: Chart) -> Panel:
    """Each line is named after what tells its panel from the others."""
    if len(chart.panels) == 1:
        return chart.panels[0]
    names = [panel.name.split(", ") for panel in chart.panels]
    shared = [part for part in names[0] if all(part in name for name in names)]
    styles: dict[str, int] = {}
    lines = []
    for panel, name in zip(chart.panels, names, strict=True):
        for series in panel.series:
            label = ", ".join([*(part for part in name if part not in shared), series.label])
            lines.append(replace(series, label=label, style=styles.setdefault(label, len(styles))))
    return Panel(", ".join(shared), lines)


def overlaid(charts: Sequence[tuple[View, Chart]], by: Overlay, name_runs: bool = False) -> Chart:
    """One figure, of each of some views. `runs` leaves a panel for each K, and `offsets` one for each K and σ."""
    lines: dict[tuple[int, float, str], dict[str, Series]] = {}
    styles: dict[str, int] = {}
    for view, chart in charts:
        for panel, series in ((each, series) for each in chart.panels for series in each.series):
            names = [view.run.name] if name_runs else []
            if len(view.smoothings) > 1 and not series.of_plain:
                names.append(view.label(panel.smoothing))
            elif view.conditional(None if series.of_plain else panel.smoothing):
                names.append("conditional")
            label = ", ".join([*names, series.label])
            sigma = panel.smoothing.sigma if by == "offsets" and panel.smoothing else 0
            style = series.style if series.of_plain and not name_runs else styles.setdefault(label, len(styles))
            named = replace(series, label=label, style=style)
            lines.setdefault((panel.k, sigma, panel.aspect), {})[named.name] = named
    panels = [
        Panel(f"K = {k}, σ = {sigma:g}" if sigma else f"K = {k}", [*series.values()], k, aspect=aspect)
        for (k, sigma, aspect), series in sorted(lines.items())
    ]
    first = charts[0][1]
    one_input = all(chart.landmarks == first.landmarks for _, chart in charts)
    return replace(first, panels=panels, landmarks=first.landmarks if one_input else {})


def by_offset(view: View) -> Iterator[Chart]:
    """For each method, its curves under all the offsets."""
    for method in view.methods if len(view.run.options.offset) > 1 else ():
        own = replace(view, chosen_method=method)
        chart = overlaid([(own, of_run.certified(own))], "offsets")
        yield replace(chart, name=f"certified-by-offset-{method}")


def comparison(all_views: Sequence[View]) -> Chart:
    """One line for each run, σ and offset, and one panel for each K and kind of result."""
    drawn = [view for view in all_views if view.methods and not view.stop_radius and not view.run.discredited]
    one_input = len({step_size(view.run) for view in drawn}) == 1
    lines: dict[tuple[int, str], list[Series]] = {}
    styles: dict[str, int] = {}
    for view in drawn:
        for smoothing, k in product(view.smoothings, view.ks):
            label = f"{view.run.name}, {view.label(smoothing)}"
            if view.method not in view.methods_for("mean") or view.method != view.run.headline_method:
                label += f", {view.method_label(view.method)}"
            if one_input:
                curve = of_run.certified_curve(view, smoothing, k, view.method)
            else:
                curve = figures.survival(label, view.radii_in_steps(smoothing, k, view.method), STEPS, 0)
            label += not_tried(view.defended.untried)
            style = styles.setdefault(label, len(styles))
            lines.setdefault((k, view.measured), []).append(replace(curve, label=label, style=style))
    panels = [Panel(f"K = {k}, {of}", series, k) for (k, of), series in sorted(lines.items())]
    x = of_run.RADIUS if one_input else Axis("Radius in 8-bit steps", of_radii=True)
    caption = "Choose a run and its settings as a whole. Taking the best for each query would void the certificates."
    y = Axis("Certified, of all queries", share=True)
    return Chart("comparison", "Certified share against radius", caption, x, y, panels)


def comparisons_by_method(all_views: Sequence[View]) -> Iterator[Chart]:
    methods = dict.fromkeys(method for view in all_views for method in view.methods)
    for method in methods if len(methods) > 1 else ():
        own = [replace(view, chosen_method=method) for view in all_views if method in view.methods]
        if len({view.run.name for view in own}) > 1:
            yield replace(comparison(own), name=f"comparison-{method}")


def trend(all_views: Sequence[View]) -> Chart:
    """Of the runs that have a label, in the order in which they started."""
    labelled = [view for view in all_views if view.run.provenance.label and view.measured == all_views[0].measured]
    labelled.sort(key=lambda view: view.run.provenance.started)
    names = [_short(view.run.provenance.label) for view in labelled]
    panels = []
    for k in sorted({k for view in labelled for k in view.ks}) if len(set(names)) > 1 else ():
        points = [(place, *point) for place, view in enumerate(labelled) for point in _at_one_step(view, k)]
        lines: list[Series] = []
        for name in _TREND_STYLES:
            own = [(place, conditions, share) for place, of, conditions, share in points if of == name and share]
            lines += _like_with_like(name, own)
        if lines:
            panels.append(Panel(f"K = {k}", lines, k))
    caption = (
        "A line joins runs that asked the same queries under the same settings, whatever their retrievers. A run "
        "that is unfinished, cut short or not to be relied on, has no point."
    )
    y = Axis(measure(all_views[0]) if all_views else "", share=True)
    return Chart("trend", "From run to run", caption, Axis("", names=names), y, panels)


def _short(label: str) -> str:
    return label[:_SHORT_COMMIT] if re.fullmatch("[0-9a-f]{40}", label) else label


def _at_one_step(view: View, k: int) -> Iterator[tuple[str, Conditions, Share | None]]:
    run = view.run
    if k not in view.ks or run.discredited or run.missing or run.cut_short:
        return
    queries = {"queries": run.provenance.hashes["queries"][:_SHORT_COMMIT]}
    queries |= {key: run.applied["data"][key] for key in ("subset", "seed") if run.options.subset}
    yield "text only", queries, view.text_only_recall(k)
    for retriever in view.deployed:
        conditions: Conditions = queries | {"retriever": retriever.kind}
        if retriever != PLAIN and retriever.smoothing:
            conditions |= retriever.smoothing._asdict()
        yield _CLEAN, conditions, view.clean_recall(retriever, k)
        trial = in_whole_steps(view, retriever, k)
        if trial and trial.budget_for(1) == 1:
            yield _ATTACKED, conditions | run.applied["attacks"], trial.left(1)
    for smoothing in view.smoothings if view.methods else ():
        conditions = queries | run.applied["certificates"] | smoothing._asdict() | {"k": k, "method": view.method}
        yield _CERTIFIED, conditions, view.certified_at(smoothing, k, view.method, 1)


def _like_with_like(name: str, points: Sequence[tuple[int, Conditions, Share]]) -> Iterator[Series]:
    """One line for each set of conditions, named after those in which the sets differ."""
    keys = dict.fromkeys(key for _, conditions, _ in points for key in conditions)
    differing = [key for key in keys if len({str(conditions.get(key)) for _, conditions, _ in points}) > 1]
    lines: dict[str, dict[int, Share]] = {}
    for place, conditions, share in points:
        settings = (f"{_SYMBOLS.get(key, key)} = {conditions[key]}" for key in differing if key in conditions)
        lines.setdefault(", ".join([name, *settings]), {})[place] = share
    for number, (label, shares) in enumerate(lines.items()):
        style = _TREND_STYLES[name] + number * figures.COLOUR_COUNT
        if (line := figures.of_shares(label, [*shares], [*shares.values()], style, "line")).x:
            yield replace(line, band=())


def charts(all_views: Sequence[View], by: Overlay | None = None) -> dict[str, Chart]:
    """Every figure, by name. Of a run that has queries with and without targets, those with targets are drawn."""
    of_runs = [next(own) for _, own in groupby(all_views, key=lambda view: view.run.name)]
    if len(of_runs) > 1:  # every method of every run would be too many lines
        of_runs = [replace(view, chosen_method=view.method) for view in of_runs]
    own = [(view, of_run.charts(view)) for view in of_runs]
    found = own[0][1]
    if by or len(of_runs) > 1:
        names = dict.fromkeys(name for _, each in own for name, chart in each.items() if chart.panels[0].series)
        names.pop("summary", None)  # its panels are sets of queries, which an overlay would mix
        found = {
            name: overlaid([(view, each[name]) for view, each in own if name in each], by or "runs", len(own) > 1)
            for name in names
        }
    return found | {chart.name: chart for chart in (comparison(all_views), trend(all_views)) if chart.panels}
