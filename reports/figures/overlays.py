"""Charts that set several runs, or several offsets, in one panel."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, product
from typing import Literal

from reports import figures as curves
from reports.details.tables import STEPS
from reports.figures import Axis, Chart, Panel, Series, of_run
from reports.measures.attacks import Trials, clean_recall, deployed
from reports.measures.numbers import Share
from reports.measures.views import View, step_size
from reports.part import Part
from reports.wording import measure

Overlay = Literal["runs", "offsets"]

_SHORT_COMMIT = 7
_CLEAN, _ATTACKED, _PROVED = "deployed, no attacker", "deployed, attacked at 1 step", "proved at 1 step"
_TREND_STYLES = {_CLEAN: 2, _ATTACKED: curves.ATTACKED, _PROVED: 0, "text only": curves.TEXT_ONLY}


def overlaid(charts: Sequence[tuple[View, Chart]], by: Overlay, name_runs: bool = False) -> Chart:
    """One figure, of each of some views. `runs` leaves a panel for each K, and `offsets` one for each K and σ."""
    lines: dict[tuple[int, float], dict[str, Series]] = {}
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
            lines.setdefault((panel.k, sigma), {})[label] = replace(series, label=label, style=style)
    panels = [
        Panel(f"K = {k}, σ = {sigma:g}" if sigma else f"K = {k}", [*series.values()], k)
        for (k, sigma), series in sorted(lines.items())
    ]
    first = charts[0][1]
    one_input = all(chart.landmarks == first.landmarks for _, chart in charts)
    return replace(first, panels=panels, landmarks=first.landmarks if one_input else {})


def by_offset(view: View) -> Iterator[Chart]:
    """For each method, its curves under all the offsets."""
    for method in view.methods if len(view.run.options.offset) > 1 else ():
        own = replace(view, chosen_method=method)
        chart = overlaid([(own, of_run.certified(Trials(own)))], "offsets")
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
            if view.method not in view.methods_for("mean"):
                label += f", {view.method_label(view.method)}"
            if one_input:
                curve = of_run.certified_curve(view, smoothing, k, view.method)
            else:
                curve = curves.survival(label, view.radii_in_steps(smoothing, k, view.method), STEPS, 0)
            style = styles.setdefault(label, len(styles))
            lines.setdefault((k, view.measured), []).append(replace(curve, label=label, style=style))
    panels = [Panel(f"K = {k}, {of}", series, k) for (k, of), series in sorted(lines.items())]
    x = of_run.radius_axis(drawn[0]) if one_input else Axis("Radius in 8-bit steps", linear_below=0.1)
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
        points = [_at_one_step(view, k) for view in labelled]
        series = [
            curves.of_shares(
                name, range(len(points)), [each.get(name) or Share(0, 0) for each in points], style, "line"
            )
            for name, style in _TREND_STYLES.items()
        ]
        if drawn := [replace(each, band=()) for each in series if each.x]:
            panels.append(Panel(f"K = {k}", drawn, k))
    caption = "Each run's first noise and offset. A run that is unfinished, or not to be relied on, has no point."
    y = Axis(measure(all_views[0]) if all_views else "", share=True)
    return Chart("trend", "From run to run", caption, Axis("Run's label", names=names), y, panels)


def _short(label: str) -> str:
    return label[:_SHORT_COMMIT] if re.fullmatch("[0-9a-f]{40}", label) else label


def _at_one_step(view: View, k: int) -> dict[str, Share | None]:
    if k not in view.ks or view.run.discredited or view.run.missing:
        return {}
    retriever = deployed(view)[0]
    trial = Trials(view).in_whole_steps(retriever, k)
    return {
        _CLEAN: clean_recall(view, retriever, k),
        _ATTACKED: trial.left(1) if trial and trial.budget_for(1) == 1 else None,
        _PROVED: view.proved_at(view.smoothings[0], k, view.method, 1) if view.methods else None,
        "text only": view.text_only_recall(k),
    }


def charts(all_views: Sequence[View], by: Overlay | None = None) -> dict[str, Chart]:
    """Every figure, by name. Of a run that has queries with and without targets, those with targets are drawn."""
    of_runs = [next(own) for _, own in groupby(all_views, key=lambda view: view.run.name)]
    found = Part(of_runs[0]).charts
    if len(of_runs) > 1:  # every method of every run would be too many lines
        of_runs = [replace(view, chosen_method=view.method) for view in of_runs]
    if by or len(of_runs) > 1:
        own = [(view, of_run.charts(Trials(view))) for view in of_runs]
        names = dict.fromkeys(name for _, each in own for name, chart in each.items() if chart.panels[0].series)
        found = {
            name: overlaid([(view, each[name]) for view, each in own if name in each], by or "runs", len(own) > 1)
            for name in names
        }
    return found | {chart.name: chart for chart in (comparison(all_views), trend(all_views)) if chart.panels}
