"""The charts of a report. One with no panels is left out."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

import numpy as np

from reports.charts import Chart, Panel, Series
from reports.numbers import Share
from reports.records import noise_picture
from reports.statistics.views import SmoothingKey, View, landmarks

RADIUS = "ℓ2 radius (pixels on the 0–1 scale)"
_MOST_STEPS = 300
_PLAIN, _SMOOTHED = 4, 6  # styles
_interval = cache(Share.interval)


def _panels(view: View, series: Callable[[SmoothingKey, int], Iterable[Series]]) -> list[Panel]:
    panels = (
        Panel(f"K = {k}, {view.label(s)}", [each for each in series(s, k) if len(each.x)])
        for s, k in product(view.smoothings, view.ks)
    )
    return [panel for panel in panels if panel.series]


def _shares(
    label: str, x: Sequence[float], shares: Sequence[Share], style: int, kind: Any, band: bool = True
) -> Series:
    known = [(at, share) for at, share in zip(x, shares, strict=True) if share.total]
    bands = [_interval(share) for _, share in known] if band else []
    return Series(label, [at for at, _ in known], [share.count / share.total for _, share in known], style, kind, bands)


def _certified_curve(view: View, smoothing: SmoothingKey, k: int, method: str, label: str, style: int) -> Series:
    radii = np.sort(view.radii(smoothing, k, method))
    left = min(smoothing.sigma / 200, min(landmarks(view.run).values()) / 2)
    steps = np.unique(radii[radii > left])
    steps = steps[np.unique(np.linspace(0, len(steps) - 1, min(len(steps), _MOST_STEPS)).round().astype(int))]
    # The last point is at zero. A method that proves nothing gets a stretch of zero, so that its line can be seen.
    x = [left, *steps.tolist(), float(np.nextafter(steps[-1], np.inf)) if len(steps) else smoothing.sigma / 2]
    return _shares(label, x, [Share(int((radii >= at).sum()), len(radii)) for at in x], style, "steps")


def _attack_curves(view: View, smoothing: SmoothingKey, k: int) -> Iterable[Series]:
    for name, which, style in (("smoothed", smoothing, _SMOOTHED), ("plain", None, _PLAIN)):
        if view.attacks_ran(which, k):
            budgets = list(view.run.provenance.budgets)
            if view.run.options.attack == "minimal":
                budgets = np.geomspace(budgets[0] / 16, budgets[-1], 28).tolist()
            shares = [view.under_attack(which, k, budget) for budget in budgets]
            count = f" ({shares[0].total} queries)" * (shares[0].total < len(view.results))
            yield _shares(f"{name}, attacked{count}", budgets, shares, style, "dashed", band=False)


def _certified(view: View, methods: Sequence[str], attacks: bool) -> list[Panel]:
    def series(smoothing: SmoothingKey, k: int) -> Iterable[Series]:
        for method in methods:
            yield _certified_curve(
                view, smoothing, k, method, f"certified, {method}", view.run.provenance.methods.index(method)
            )
        yield from _attack_curves(view, smoothing, k) if attacks else ()

    return _panels(view, series) if methods and not view.stop_radius else []


def certified(view: View) -> Chart:
    caption = (
        "Solid lines are proved for the smoothed retriever, with 95% intervals over the queries. Dashed lines are what "
        "our attacks left standing, so the truth lies at or below them. The plain retriever has no proof."
    )
    panels = _certified(view, view.methods_for("mean", "served"), attacks=True)
    title = f"Certified {view.word} against radius"
    return Chart(
        "certified", title, caption, RADIUS, view.word.capitalize(), panels, "x", True, landmarks=landmarks(view.run)
    )


def voting(view: View) -> Chart:
    caption = (
        "The vote method certifies another retriever: the one that returns the items that are in the top K "
        "for more than "
        "half of the noise, which can be up to 2K − 1 items. Its radii are not comparable with the other methods'."
    )
    panels = _certified(view, view.methods_for("majority"), attacks=not view.methods_for("mean"))
    return replace(
        certified(view),
        name="vote",
        title=f"Certified {view.word} of the voting retriever",
        caption=caption,
        panels=panels,
    )


def _abstention(view: View, ratio: Callable[[SmoothingKey, int, str, int], Share]) -> list[Panel]:
    counts = view.sample_counts()

    def series(smoothing: SmoothingKey, k: int) -> Iterable[Series]:
        for method in view.methods:
            label = view.method_label(method)
            yield _shares(
                label,
                counts,
                [ratio(smoothing, k, method, n) for n in counts],
                view.run.provenance.methods.index(method),
                "line",
            )

    return [] if view.stop_radius else _panels(view, series)


def abstention(view: View) -> Chart:
    caption = (
        "Of the queries that the smoothed retriever gets right, the share for which n samples prove no radius. "
        "A line that is still falling at the right would gain from a larger n."
    )
    panels = _abstention(view, view.abstention)
    return Chart(
        "abstention", "Abstention ratio against n", caption, "Samples, n", "Abstention ratio", panels, "x", True
    )


def margin_abstention(view: View) -> Chart:
    caption = "The supplement's ratio: of all queries, those whose margin is positive while its lower bound is not."
    panels = _abstention(view, view.margin_abstention)
    return replace(abstention(view), name="abstention-by-margin", caption=caption, panels=panels)


def _points(label: str, pairs: Iterable[tuple[float, float]], style: int) -> Series:
    listed = list(pairs)
    return Series(label, [x for x, _ in listed], [y for _, y in listed], style, "points")


def margins(view: View) -> Chart:
    def series(smoothing: SmoothingKey, k: int) -> Iterable[Series]:
        for method in view.methods_for("mean") or view.methods:
            rows = [row for row in view.certificates(smoothing, k, method) if row]
            pairs = ((r.margin, r.margin_lower) for r in rows if r.margin is not None and r.margin_lower is not None)
            yield _points(method, pairs, view.run.provenance.methods.index(method))

    caption = (
        "A point is one query's margin over its K-th rival, as each method measures it. The drop below the diagonal is "
        "the allowance for sampling error, and a query is certified only where its lower bound is above zero."
    )
    return Chart(
        "margins",
        "Margins",
        caption,
        "Margin (embedding distance)",
        "Its lower bound",
        _panels(view, series),
        diagonal=True,
    )


def bounds(view: View) -> Chart:
    def series(smoothing: SmoothingKey, k: int) -> Iterable[Series]:
        for method in view.methods:
            if view.certifies(method) == "mean":
                radii = sorted((radius for radius in view.radii(smoothing, k, method) if radius > 0), reverse=True)
                yield _points(method, enumerate(radii, 1), view.run.provenance.methods.index(method))

    caption = (
        "The radii that the methods prove from the same samples, for the same retriever. Radii of zero are left out."
    )
    panels = [] if view.stop_radius else _panels(view, series)
    return Chart(
        "bounds",
        "The methods against one another",
        caption,
        "Queries, largest radius first",
        "Certified ℓ2 radius",
        panels,
        "y",
    )


def offsets(view: View) -> Chart:
    def series(smoothing: SmoothingKey, k: int) -> Iterable[Series]:
        if smoothing.offset != "none" and (without := SmoothingKey(smoothing.sigma, "none")) in view.smoothings:
            pairs = zip(view.radii(without, k, view.method), view.radii(smoothing, k, view.method), strict=True)
            yield _points(view.method, pairs, 0)

    caption = f"Each query's {view.method} radius. Above the diagonal, the offset helped."
    panels = [] if view.stop_radius else _panels(view, series)
    return Chart(
        "offsets",
        "The offsets' effect",
        caption,
        "ℓ2 radius with no offset",
        "ℓ2 radius with the offset",
        panels,
        diagonal=True,
    )


def gap(view: View) -> Chart:
    caption = (
        "Each query is proved safe below its certified radius, and was broken at its breaking radius. "
        "A point below the diagonal would contradict its certificate."
    )
    if view.run.options.attack == "pgd":
        caption += " These attacks tried only fixed budgets; --attack minimal narrows the gap."
    panels = [] if view.stop_radius else _panels(view, lambda s, k: [_points(view.method, view.brackets(s, k), 0)])
    return Chart(
        "gap",
        "Proof against attack",
        caption,
        f"Certified ℓ2 radius ({view.method})",
        "Breaking ℓ2 radius",
        panels,
        "xy",
        diagonal=True,
    )


def noise(view: View) -> Chart:
    sigmas = (0.0, *view.run.options.sigma)
    panels = [
        Panel(f"σ = {sigma:g}", picture=data) for sigma in sigmas if (data := view.run.blob(noise_picture(sigma)))
    ]
    return Chart(
        "noise", "An image at each σ", "One reference as the model sees it, clipped for display.", "", "", panels
    )


FIGURES = (certified, voting, abstention, margin_abstention, margins, bounds, offsets, gap, noise)


def charts(view: View) -> dict[str, Chart]:
    return {chart.name: chart for make in FIGURES if (chart := make(view)).panels}


def comparison(all_views: Sequence[View]) -> Chart:
    """One line for each run, σ and offset, and one panel for each K and kind of result."""
    lines: dict[str, list[Series]] = {}
    styles: dict[str, int] = {}
    for view in (view for view in all_views if not view.stop_radius):
        for smoothing, k in product(view.smoothings, view.ks):
            title = f"K = {k}, {view.word}" + f", {view.scope}" * (view.scope != "gallery")
            label = f"{view.run.name}, {view.label(smoothing)}" + f", {view.method_label(view.method)}"
            curve = _certified_curve(view, smoothing, k, view.method, label, styles.setdefault(label, len(styles)))
            lines.setdefault(title, []).append(replace(curve, band=()))
    caption = "Choose a run, σ and offset as a whole. Taking the best for each query would void the certificates."
    panels = [Panel(title, series) for title, series in sorted(lines.items(), key=lambda item: (len(item[0]), item[0]))]
    ends = [series.x[-1] for panel in panels for series in panel.series]
    log = "x" if ends and max(ends) > 50 * min(ends) else ""  # a linear axis would hide the shorter curves
    return Chart("comparison", "Certified share against radius", caption, RADIUS, "Certified", panels, log, True)
