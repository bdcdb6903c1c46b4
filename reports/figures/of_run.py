"""The researchers' charts of one run. One with no panels is left out."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from reports import figures
from reports.details.tables import RADIUS_MULTIPLES, STEPS
from reports.figures import Axis, Chart, Panel, Series
from reports.measures.attacks import Trial, brackets, select_trials
from reports.measures.corruptions import Corruptions
from reports.measures.estimates import Projected, Projection, projections
from reports.measures.numbers import Share, not_tried
from reports.measures.views import PLAIN, SmoothingKey, View, landmarks, step_size
from reports.records import noise_picture
from reports.summary.scorecard import Scorecard
from reports.wording import capital, measure, retriever_name, top

RADIUS = Axis("ℓ2 radius (pixels on the 0–1 scale)", of_radii=True)
IN_STEPS = Axis("8-bit steps of the upload", of_radii=True)
_SAMPLES = Axis("Samples, n", log=True)
_LINES = (
    "Solid lines are the share of all queries that is certified, with 95% intervals. Dash-dotted lines are the share "
    "of the attacked queries left standing, so the truth for those queries lies at or below them."
)
_PROJECTED = " Dashed lines are estimates for more samples than were drawn, and certify nothing."


def _panels(view: View, series: Callable[[SmoothingKey, int], Iterable[Series]]) -> list[Panel]:
    """One for each smoothing and K. A run that stopped early has no curve to show."""
    if view.stop_radius:
        return []
    missing = not_tried(view.defended.untried)
    panels = []
    for smoothing, k in product(view.smoothings, view.ks):
        if drawn := [each for each in series(smoothing, k) if each.x]:
            panels.append(Panel(f"K = {k}, {view.label(smoothing)}{missing}", drawn, k, smoothing))
    return panels


def _explained(caption: str, panels: Sequence[Panel]) -> str:
    projected = any(series.projection for panel in panels for series in panel.series)
    return caption + _PROJECTED if projected else caption


def _style(view: View, method: str) -> int:
    return view.run.provenance.methods_and_bounds.index(method)


def certified_curve(view: View, smoothing: SmoothingKey, k: int, method: str) -> Series:
    tabled = [multiple * view.radius_unit(smoothing) for multiple in RADIUS_MULTIPLES]
    label = f"certified, {view.marked(method)}"
    return figures.survival(label, view.radii(smoothing, k, method), tabled, _style(view, method))


def _projected_curve(projection: Projection, label: str, style: int, reach: float) -> Series:
    """It steps at each estimated radius, and goes on to where its band ends."""
    radii = [radius for row in projection.rows for radius in (row.radius_low, row.radius, row.radius_high)]
    x = sorted({0.0, reach, *figures.corners(radii)})
    curve = figures.projected(label, x, [projection.certified(at) for at in x], style, "steps")
    return replace(curve, projection=f"projected at n = {projection.n:,}")


def _attack_curves(attacks: Iterable[Trial], smoothing: SmoothingKey, unit: float) -> Iterator[Series]:
    """Beside one chosen method, only the attacks on the plain retriever and on its own."""
    for trial in attacks:
        view, budgets = trial.view, trial.budgets
        if trial.retriever.smoothing not in (None, smoothing):
            continue
        if view.chosen_method and trial.retriever.kind not in (PLAIN.kind, view.run.pipeline_of(view.method).name):
            continue
        if view.run.options.attack == "minimal" and trial.norm == "l2":
            budgets = sorted({*budgets, *np.geomspace(budgets[0] / 16, budgets[-1], 24).tolist()})
        attack = "PGD" if any(row.access == "white-box" for row in trial.records()) else "black-box attack"
        yield figures.under_attack(f"{trial.retriever.kind}, {attack}", trial, budgets, unit)


def _by_radius(view: View, methods: Sequence[str], attacks: Sequence[Trial]) -> list[Panel]:
    step = step_size(view.run)

    def series(smoothing: SmoothingKey, k: int) -> list[Series]:
        found = []
        for method in methods:
            found.append(curve := certified_curve(view, smoothing, k, method))
            for largest in projections(view, smoothing, k, method)[-1:]:
                found.append(_projected_curve(largest, method, curve.style, max(curve.x, default=0)))
        found += _attack_curves((trial for trial in attacks if trial.k == k and trial.unit == step), smoothing, step)
        return figures.with_text_only(view, k, found)

    return _panels(view, series)


def summary(view: View) -> Chart:
    """The first screen's. Each panel is of one set of queries: those that faced an attack, or all that were sampled."""
    card = Scorecard(view)
    groups: dict[tuple[int, ...], list[Series]] = defaultdict(list)
    for retriever, trial in card.attacked.items():
        if retriever.smoothing in (None, card.smoothing):
            label = f"{capital(retriever_name(view, retriever))}, attacked"
            groups[tuple(trial.sample)].append(figures.under_attack(label, trial, card.budgets))
    if card.defended:
        sampled = (i for i, each in enumerate(view.results) if "certificates" not in each.query.pending)
        groups.setdefault(tuple(sampled), [])
    panels = []
    for group, attacks in groups.items():
        own = replace(view, results=[view.results[i] for i in group], untried=0)
        title = f"{len(group):,} of the queries" if len(group) < len(view.results) + view.untried else "All queries"
        if group:
            panels.append(Panel(title, [*attacks, *_without_attack(card, own)], card.k))
    unit = "steps on average (ℓ2)" if card.on_average else "steps (ℓ∞)"
    x = Axis(f"Size of the change, in {unit}", ticks=card.budgets)
    y = Axis(f"{measure(view)} at K = {card.k}", share=True)
    caption = "The lines of one panel count the same queries."
    return Chart("summary", f"{view.word.capitalize()} against steps", caption, x, y, panels)


def _without_attack(card: Scorecard, view: View) -> Iterator[Series]:
    end = max(card.budgets)
    if card.defended and card.smoothing and view.defended is view:
        label = f"{capital(retriever_name(view, card.defended))}, certified"
        sizes = card.certified_sizes(view, card.smoothing)
        yield figures.survival(label, sizes, [*card.budgets, *card.sizes], 0, min(end, card.decided_up_to))
    blind = card.blind.share(view)
    yield figures.of_shares(capital(card.blind.name), [0, end], [blind, blind], figures.TEXT_ONLY, "level")


def certified(view: View) -> Chart:
    methods = [each for each in view.methods if view.chosen_method or each not in view.methods_for("majority")]
    panels = _by_radius(view, methods, select_trials(view, "pixels", norm="l2")) if methods or not view.methods else []
    title = f"Certified {view.word} against radius" if view.methods else f"{view.word.capitalize()} against radius"
    y = Axis(measure(view), share=True)
    return Chart("certified", title, _explained(_LINES, panels), RADIUS, y, panels, landmarks=landmarks(view.run))


def majority(view: View) -> Chart:
    caption = (
        "This certifies another retriever: the one that returns the items that are in the top K for more than half of "
        "the noise, which can be up to 2K − 1 items. Its radii are not comparable with the other methods'."
    )
    methods = view.methods_for("majority")
    attacks = [] if view.methods_for("mean") else select_trials(view, "pixels", PLAIN, norm="l2")
    panels = _by_radius(view, methods, attacks) if methods else []
    title, y = f"Certified {view.word} of the majority retriever", Axis(measure(view), share=True)
    return Chart("vote", title, caption, RADIUS, y, panels, landmarks=landmarks(view.run))


def in_steps(view: View) -> Chart:
    def series(smoothing: SmoothingKey, k: int) -> list[Series]:
        found = []
        for method in view.methods:
            steps = view.radii_in_steps(smoothing, k, method)
            found.append(figures.survival(f"certified, {view.marked(method)}", steps, STEPS, _style(view, method)))
        attacks = select_trials(view, k=k, norm="steps") or select_trials(view, k=k, norm="linf")
        found += _attack_curves(attacks, smoothing, 1)
        return figures.with_text_only(view, k, found)

    y = Axis(measure(view), share=True)
    panels = _panels(view, series) if view.covers_uploads else []
    return Chart("steps", f"Certified {view.word} against steps", _LINES, IN_STEPS, y, panels)


def _against_n(
    view: View,
    measured: Callable[[SmoothingKey, int, str, int], Share],
    estimated: Callable[[Projection, Share], Projected],
) -> list[Panel]:
    """`estimated` also gets the share that was measured at the run's own n."""
    counts = view.sample_counts()

    def series(smoothing: SmoothingKey, k: int) -> Iterator[Series]:
        for method in view.methods if counts else ():
            label, style = view.method_label(method), _style(view, method)
            shares = [measured(smoothing, k, method, n) for n in counts]
            yield figures.of_shares(label, counts, shares, style, "line")
            beyond = projections(view, smoothing, k, method) if shares[-1].total else []
            estimates = [estimated(each, shares[-1]) for each in beyond]
            yield figures.projected(label, [each.n for each in beyond], estimates, style, "line")

    return _panels(view, series)


def abstention(view: View) -> Chart:
    def of_the_right(projection: Projection, measured: Share) -> Projected:
        certified, right = projection.certified(), measured.total
        likely, least, most = (max(0, right - each) for each in (certified.count, certified.high, certified.low))
        return Projected(likely, least, most, right)

    caption = (
        "Of the queries that the method's retriever gets right, the share for which n samples certify no radius. A "
        "line that is still falling at the right would gain from a larger n."
    )
    panels = _against_n(view, view.abstention, of_the_right)
    y = Axis("Abstention, of those that are right", share=True)
    return Chart("abstention", "Abstention ratio against n", _explained(caption, panels), _SAMPLES, y, panels)


def margin_abstention(view: View) -> Chart:
    def with_a_radius(smoothing: SmoothingKey, k: int, method: str, n: int) -> Share:
        return Share.of(bool(row and row.radius) for row in view.defended.certificates(smoothing, k, method, n))

    abstaining = _against_n(view, view.margin_abstention, lambda projection, _: projection.abstaining())
    certified = _against_n(view, with_a_radius, lambda projection, _: projection.certified())
    panels = []
    for left, right in zip(abstaining, certified, strict=True):
        panels.append(replace(left, measure="Abstaining, of all queries"))
        total = len(view.defended.results)
        panels.append(replace(right, aspect="certified", measure=f"Queries certified, of {total:,}", total=total))
    caption = (
        "A query abstains here if its margin is positive while the margin's lower bound is not. A method whose "
        "margins are seldom positive abstains little and certifies little, so the certified queries stand beside it."
    )
    y = Axis("Share of all queries", share=True)
    title = "Abstention and certified queries against n"
    return Chart("abstention-by-margin", title, _explained(caption, panels), _SAMPLES, y, panels)


def margins(view: View) -> Chart:
    def series(smoothing: SmoothingKey, k: int) -> Iterator[Series]:
        for method in view.methods_for("mean") or view.methods:
            rows = [row for row in view.certificates(smoothing, k, method) if row]
            pairs = ((r.margin, r.margin_lower) for r in rows if r.margin is not None and r.margin_lower is not None)
            yield figures.of_points(method, pairs, _style(view, method))

    caption = (
        "A point is one query's margin over its K-th rival, as each method measures it. The drop below the diagonal is "
        "the allowance for sampling error, and a query is certified only where its lower bound is above zero."
    )
    x, y = Axis("Margin (on each method's own scale)"), Axis("The margin's lower bound")
    return Chart("margins", "Margins", caption, x, y, _panels(view, series) if view.run.sampled else [], diagonal=True)


def bounds(view: View) -> Chart:
    def series(smoothing: SmoothingKey, k: int) -> Iterator[Series]:
        for method in view.methods if view.chosen_method else view.methods_for("mean"):
            radii = sorted(view.radii(smoothing, k, method), reverse=True)
            yield figures.of_points(view.marked(method), enumerate(radii, 1), _style(view, method))

    panels = _panels(view, series)
    y = Axis("Certified ℓ2 radius (0–1 pixels)")
    caption = "The radii that the methods prove from the same samples, for the same retriever. Zero proves nothing."
    return Chart("bounds", "The methods against one another", caption, Axis("Queries, largest radius first"), y, panels)


def offsets(view: View) -> Chart:
    def series(smoothing: SmoothingKey, k: int) -> Iterator[Series]:
        without = SmoothingKey(smoothing.sigma, "none")
        for method in view.methods if smoothing != without and without in view.smoothings else ():
            pairs = zip(view.radii(without, k, method), view.radii(smoothing, k, method), strict=True)
            yield figures.of_points(view.marked(method), pairs, _style(view, method))

    caption = "Each query's radius by each method. Above the diagonal, the offset helped."
    x, y = Axis("ℓ2 radius with no offset (0–1 pixels)"), Axis("ℓ2 radius with the offset")
    return Chart("offsets", "The offsets' effect", caption, x, y, _panels(view, series), diagonal=True)


def gap(view: View) -> Chart:
    caption = (
        "Each query is safe below its certified radius, and was broken at its breaking radius. A point below "
        "the diagonal would contradict its certificate."
    )
    if view.run.options.attack == "pgd":
        caption += " These attacks tried only fixed budgets; --attack minimal narrows the gap."
    panels = _panels(view, lambda smoothing, k: [figures.of_points(view.method, brackets(view, smoothing, k), 0)])
    x, y = Axis("Certified ℓ2 radius (0–1 pixels)"), Axis("Breaking ℓ2 radius")
    return Chart("gap", "Certificates against attacks", caption, x, y, panels, diagonal=True)


def noise(view: View) -> Chart:
    run = view.run
    pictures = {sigma: run.blob(noise_picture(sigma)) for sigma in (0.0, *run.options.sigma) if run.sampled}
    panels = [Panel(f"σ = {sigma:g}", picture=data) for sigma, data in pictures.items() if data]
    caption = "One reference as the model sees it, clipped for display."
    return Chart("noise", "An image at each σ", caption, Axis(""), Axis(""), panels)


def corruptions(view: View) -> Chart:
    tables = [Corruptions(trial) for trial in select_trials(view, norm="none")]
    names = list(dict.fromkeys(row.name for table in tables for row in table.kinds))
    panels = []
    for table in tables:
        points = defaultdict(list)
        for row in table.kinds:
            for severity, recall in (row.severities or {0: row.recall}).items():
                if recall.change:
                    points[severity].append((names.index(row.name), 100 * recall.change.mean))
        series = [figures.of_points(f"severity {i}" if i else "no severities", own, i) for i, own in points.items()]
        clean = Series("clean", [0, len(names) - 1], [0, 0], figures.TEXT_ONLY, "level")
        title = f"{capital(retriever_name(view, table.trial.retriever))}, {top(table.trial.k)}"
        panels += [Panel(title, [*series, clean], table.trial.k, table.trial.retriever.smoothing)] if series else []
    caption = "What each everyday change costs. The table has the paired intervals."
    y = Axis(f"{measure(view)} less clean (points)")
    return Chart("corruptions", "Common corruptions", caption, Axis("Change", names=names), y, panels)


def charts(view: View) -> dict[str, Chart]:
    made = [make(view) for make in (summary, in_steps, certified, majority, abstention, margin_abstention)]
    made += [make(view) for make in (margins, bounds, offsets, gap, noise, corruptions)]
    return {chart.name: chart for chart in made if chart.panels}
