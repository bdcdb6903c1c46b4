"""The charts of a report. One with no panels is left out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from math import floor, log10

import numpy as np

from reports.numbers import Share
from reports.records import noise_picture
from reports.sections.charts import Chart, Panel, Series, SeriesKind
from reports.sections.tables import SIGMA_MULTIPLES, STEPS
from reports.statistics.attacks import PLAIN, RetrieverKey, Trial, Trials
from reports.statistics.views import SmoothingKey, View, landmarks, step_size

RADIUS = "ℓ2 radius (pixels on the 0–1 scale)"
_MOST_STEPS = 300
_ATTACKED_STYLES = {"plain": 5, "smoothed": 6, "served": 7}
_TEXT_ONLY_STYLE = 7
_interval = cache(Share.interval)


def _panels(view: View, series: Callable[[SmoothingKey, int], Iterable[Series]]) -> list[Panel]:
    """One for each smoothing and K. A run that stopped early has no curve to show."""
    if view.stop_radius:
        return []
    panels = (
        Panel(f"K = {k}, {view.label(smoothing)}", [each for each in series(smoothing, k) if len(each.x)])
        for smoothing, k in product(view.smoothings, view.ks)
    )
    return [panel for panel in panels if panel.series]


def _style(view: View, method: str) -> int:
    return view.run.provenance.methods.index(method)


def _shares(label: str, x: Sequence[float], shares: Sequence[Share], style: int, kind: SeriesKind) -> Series:
    known = [(at, share) for at, share in zip(x, shares, strict=True) if share.total]
    band = [_interval(share) for _, share in known] if kind in ("steps", "line") else []
    return Series(label, [at for at, _ in known], [share.count / share.total for _, share in known], style, kind, band)


def _survival(label: str, radii: Sequence[float], tabled: Sequence[float], style: int) -> Series:
    """The share of radii that are positive and at least x. It starts at 0, and passes through its table's radii."""
    positive = np.sort([radius for radius in radii if radius > 0])
    corners = np.unique(positive)
    corners = corners[np.linspace(0, len(corners) - 1, min(len(corners), _MOST_STEPS)).round().astype(int)]
    x = sorted({0.0, *tabled, *corners.tolist(), *np.nextafter(corners[-1:], np.inf).tolist()})
    counts = len(positive) - np.searchsorted(positive, x)
    return _shares(label, x, [Share(count, len(radii)) for count in counts.tolist()], style, "steps")


def _certified_curve(view: View, smoothing: SmoothingKey, k: int, method: str) -> Series:
    tabled = [multiple * smoothing.sigma for multiple in SIGMA_MULTIPLES]
    return _survival(f"certified, {method}", view.radii(smoothing, k, method), tabled, _style(view, method))


def _attack_curve(trial: Trial, unit: float) -> Series:
    """`unit` is the axis's length for one step."""
    budgets = trial.budgets
    if trial.view.run.options.attack == "minimal" and trial.norm == "l2":
        budgets = sorted({*budgets, *np.geomspace(budgets[0] / 16, budgets[-1], 24).tolist()})
    label = f"{trial.retriever.kind}, attacked"
    if len(trial.sample) < len(trial.attacks):
        label += f" ({len(trial.sample)} queries)"
    sizes = [0.0, *budgets]
    shares = [trial.left(steps) for steps in sizes]
    return _shares(label, [steps * unit for steps in sizes], shares, _ATTACKED_STYLES[trial.retriever.kind], "dashed")


def _with_text_only(view: View, k: int, series: list[Series]) -> list[Series]:
    share = view.text_only_recall(k)
    if share is None or not series:
        return series
    ends = [0.0, max(x for each in series for x in each.x)]
    return [*series, _shares("text only", ends, [share, share], _TEXT_ONLY_STYLE, "level")]


def _by_radius(trials: Trials, methods: Sequence[str], kinds: Sequence[str]) -> list[Panel]:
    view, step = trials.view, step_size(trials.view.run)

    def series(smoothing: SmoothingKey, k: int) -> list[Series]:
        found = [_certified_curve(view, smoothing, k, method) for method in methods]
        for trial in trials.select("pixels", k=k, norm="l2"):
            if trial.retriever.kind in kinds and trial.retriever.smoothing in (None, smoothing) and trial.unit == step:
                found.append(_attack_curve(trial, step))
        return _with_text_only(view, k, found)

    return _panels(view, series)


def _power_of_ten(value: float) -> float:
    return 10.0 ** floor(log10(value))


def _radius_chart(view: View, name: str, title: str, caption: str, panels: list[Panel]) -> Chart:
    linear_below = _power_of_ten(min(view.run.options.sigma) / 10)
    label = view.word.capitalize()
    return Chart(name, title, caption, RADIUS, label, panels, "", linear_below, True, landmarks=landmarks(view.run))


def certified(trials: Trials) -> Chart:
    view = trials.view
    caption = (
        "Solid lines are the share of all queries that is proved, with 95% intervals. Dashed lines are the share of "
        "the attacked queries that our attacks left standing, so the truth lies at or below them."
    )
    methods = view.methods_for("mean", "served")
    panels = _by_radius(trials, methods, ("plain", "smoothed", "served")) if methods or not view.methods else []
    title = f"Certified {view.word} against radius" if view.methods else f"{view.word.capitalize()} against radius"
    return _radius_chart(view, "certified", title, caption, panels)


def majority(trials: Trials) -> Chart:
    view = trials.view
    caption = (
        "This certifies another retriever: the one that returns the items that are in the top K for more than half of "
        "the noise, which can be up to 2K − 1 items. Its radii are not comparable with the other methods'."
    )
    methods = view.methods_for("majority")
    panels = _by_radius(trials, methods, () if view.methods_for("mean") else ("plain",)) if methods else []
    return _radius_chart(view, "vote", f"Certified {view.word} of the majority retriever", caption, panels)


def in_steps(trials: Trials) -> Chart:
    view = trials.view

    def series(smoothing: SmoothingKey, k: int) -> list[Series]:
        found = []
        for method in view.methods:
            # Just under each radius, since a change of exactly that size is outside it.
            radii = [float(np.nextafter(steps or 0.0, 0)) for steps in view.steps(smoothing, k, method)]
            found.append(_survival(f"certified, {method}", radii, STEPS, _style(view, method)))
        retrievers = (PLAIN, RetrieverKey("smoothed", smoothing), RetrieverKey("served", smoothing))
        attacks = (trials.in_whole_steps(retriever, k) for retriever in retrievers)
        found += [_attack_curve(trial, 1) for trial in attacks if trial and trial.norm != "l2"]
        return _with_text_only(view, k, found)

    caption = (
        "Solid lines are the share of all queries that is proved, each for its method's own retriever. Dashed lines "
        "are the share of the attacked queries left standing. A proof is worth only what it adds to the text alone."
    )
    title, label = f"Certified {view.word} against steps", view.word.capitalize()
    panels = _panels(view, series) if view.covers_uploads else []
    return Chart("steps", title, caption, "8-bit steps of the upload", label, panels, linear_below=1, shares=True)


def _abstention(view: View, ratio: Callable[[SmoothingKey, int, str, int], Share]) -> list[Panel]:
    counts = view.sample_counts()

    def series(smoothing: SmoothingKey, k: int) -> Iterator[Series]:
        for method in view.methods:
            shares = [ratio(smoothing, k, method, n) for n in counts]
            yield _shares(view.method_label(method), counts, shares, _style(view, method), "line")

    return _panels(view, series)


def abstention(trials: Trials) -> Chart:
    caption = (
        "Of the queries that the method's retriever gets right, the share for which n samples prove no radius. A line "
        "that is still falling at the right would gain from a larger n."
    )
    panels, label = _abstention(trials.view, trials.view.abstention), "Abstention, of those that are right"
    return Chart("abstention", "Abstention ratio against n", caption, "Samples, n", label, panels, "x", shares=True)


def margin_abstention(trials: Trials) -> Chart:
    caption = "The supplement's ratio: of all queries, those whose margin is positive while its lower bound is not."
    panels, label = _abstention(trials.view, trials.view.margin_abstention), "Abstention, of all queries"
    title = "Abstention ratio against n"
    return Chart("abstention-by-margin", title, caption, "Samples, n", label, panels, "x", shares=True)


def _points(label: str, pairs: Iterable[tuple[float, float]], style: int) -> Series:
    listed = list(pairs)
    return Series(label, [x for x, _ in listed], [y for _, y in listed], style, "points")


def margins(trials: Trials) -> Chart:
    view = trials.view

    def series(smoothing: SmoothingKey, k: int) -> Iterator[Series]:
        for method in view.methods_for("mean") or view.methods:
            rows = [row for row in view.certificates(smoothing, k, method) if row]
            pairs = ((r.margin, r.margin_lower) for r in rows if r.margin is not None and r.margin_lower is not None)
            yield _points(method, pairs, _style(view, method))

    caption = (
        "A point is one query's margin over its K-th rival, as each method measures it. The drop below the diagonal is "
        "the allowance for sampling error, and a query is certified only where its lower bound is above zero."
    )
    return Chart("margins", "Margins", caption, "Margin", "Its lower bound", _panels(view, series), diagonal=True)


def bounds(trials: Trials) -> Chart:
    view = trials.view

    def series(smoothing: SmoothingKey, k: int) -> Iterator[Series]:
        for method in view.methods_for("mean"):
            radii = sorted((radius for radius in view.radii(smoothing, k, method) if radius > 0), reverse=True)
            yield _points(method, enumerate(radii, 1), _style(view, method))

    caption = "The radii that the methods prove from the same samples, for the same retriever. Zeros are left out."
    title, x_label = "The methods against one another", "Queries, largest radius first"
    return Chart("bounds", title, caption, x_label, "Certified ℓ2 radius", _panels(view, series), "y")


def offsets(trials: Trials) -> Chart:
    view = trials.view

    def series(smoothing: SmoothingKey, k: int) -> Iterator[Series]:
        without = SmoothingKey(smoothing.sigma, "none")
        if view.methods and smoothing != without and without in view.smoothings:
            pairs = zip(view.radii(without, k, view.method), view.radii(smoothing, k, view.method), strict=True)
            yield _points(view.method, pairs, 0)

    caption = f"Each query's {view.method} radius. Above the diagonal, the offset helped."
    labels = ("ℓ2 radius with no offset", "ℓ2 radius with the offset")
    return Chart("offsets", "The offsets' effect", caption, *labels, _panels(view, series), diagonal=True)


def gap(trials: Trials) -> Chart:
    view = trials.view
    caption = (
        "Each query is proved safe below its certified radius, and was broken at its breaking radius. A point below "
        "the diagonal would contradict its certificate."
    )
    if view.run.options.attack == "pgd":
        caption += " These attacks tried only fixed budgets; --attack minimal narrows the gap."
    panels = _panels(view, lambda smoothing, k: [_points(view.method, trials.brackets(smoothing, k), 0)])
    labels = (f"Certified ℓ2 radius ({view.method})", "Breaking ℓ2 radius")
    return Chart("gap", "Proof against attack", caption, *labels, panels, "xy", diagonal=True)


def noise(trials: Trials) -> Chart:
    run = trials.view.run
    pictures = {sigma: run.blob(noise_picture(sigma)) for sigma in (0.0, *run.options.sigma)}
    panels = [Panel(f"σ = {sigma:g}", picture=data) for sigma, data in pictures.items() if data]
    caption = "One reference as the model sees it, clipped for display."
    return Chart("noise", "An image at each σ", caption, "", "", panels)


FIGURES = (in_steps, certified, majority, abstention, margin_abstention, margins, bounds, offsets, gap, noise)


def charts(trials: Trials) -> dict[str, Chart]:
    return {chart.name: chart for make in FIGURES if (chart := make(trials)).panels}


def comparison(all_views: Sequence[View]) -> Chart:
    """One line for each run, σ and offset, and one panel for each K and kind of result."""
    drawn = [view for view in all_views if view.methods and not view.stop_radius and not view.run.discredited]
    one_input = len({step_size(view.run) for view in drawn}) <= 1
    lines: dict[str, list[Series]] = {}
    styles: dict[str, int] = {}
    for view in drawn:
        unit = 1 if one_input else step_size(view.run)
        for smoothing, k in product(view.smoothings, view.ks):
            label = f"{view.run.name}, {view.label(smoothing)}"
            if view.certifies(view.method) != "mean":
                label += f", {view.method_label(view.method)}"
            curve = _certified_curve(view, smoothing, k, view.method)
            style, x = styles.setdefault(label, len(styles)), [radius / unit for radius in curve.x]
            lines.setdefault(f"K = {k}, {view.measured}", []).append(
                replace(curve, label=label, x=x, style=style, band=())
            )
    caption = "Choose a run, σ and offset as a whole. Taking the best for each query would void the certificates."
    panels = [Panel(title, series) for title, series in sorted(lines.items(), key=lambda item: (len(item[0]), item[0]))]
    linear_below = _power_of_ten(min((min(view.run.options.sigma) for view in drawn), default=1) / 10)
    x_label = RADIUS if one_input else "Radius in 8-bit steps of each model's input"
    title = "Certified share against radius"
    return Chart("comparison", title, caption, x_label, "Certified, of all queries", panels, "", linear_below, True)
