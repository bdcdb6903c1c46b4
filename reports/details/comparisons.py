"""The tables that set several runs against one another."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from reports.details.provenance import applied_settings
from reports.details.tables import SUMMARY, Table, summaries
from reports.measures.numbers import Change, Share, in_steps, reaching
from reports.measures.views import PLAIN, View, step_size
from reports.records import QueryResult, Run


def side_by_side(all_views: Sequence[View]) -> Table:
    rows = [
        [view.run.name, view.measured, view.method_label(view.method) if view.methods else "no certificates", *row]
        for view in all_views
        for row in summaries(view)
    ]
    caption = "Shares are of each run's queries. Plain, text only and clean are with no attacker."
    if len({(view.run.provenance.hashes["gallery"], view.run.provenance.hashes["queries"]) for view in all_views}) > 1:
        caption += " These runs differ in their queries or gallery."
    if len({step_size(view.run) for view in all_views}) > 1:
        caption += " Their image sizes differ, so equal ℓ2 radii are not equal changes: compare them at 1 step."
    return Table("comparison", "The runs side by side", caption, ["Run", "Of", "Method", *SUMMARY], rows, names=5)


def differences(all_views: Sequence[View]) -> Table:
    """Each run against the first, on the queries that they share."""
    sound = [view for view in all_views if not view.run.discredited]
    firsts = [view for view in sound if view.run.name == sound[0].run.name]
    rows = []
    for first, other in product(firsts, sound[len(firsts) :]):
        first, other = _on_shared_queries(first, other)
        if first.measured != other.measured or not first.results:
            continue
        for k in sorted({*first.ks} & {*other.ks}):
            for words, before, after in _paired_measures(first, other, k):
                change = Change.of_flags(before, after)
                better = {1: other.run.name, -1: first.run.name, 0: "too close to tell"}[change.direction]
                row = {"Run": other.run.name, "K": str(k), "Measure": words, "Better": better}
                row |= {"First run": Share.of(before).in_words(), "This run": Share.of(after).in_words()}
                rows.append(row | {"Change": change.in_points(), "What differs": _what_differs(first.run, other.run)})
    caption = (
        f"Each run against {sound[0].run.name if sound else 'the first'}, on the queries that both finished, with the "
        "95% interval of the change. One is called better where the exact sign test agrees at 5%, for that row alone."
    )
    return Table.of("differences", "Which run is better", caption, rows, names=3)


def _on_shared_queries(first: View, other: View) -> tuple[View, View]:
    def asked(result: QueryResult) -> tuple[object, ...]:
        query = result.query
        return query.id, query.text, query.targets, query.reference_digest

    others = {asked(result): result for result in other.defended.results}
    shared = [result for result in first.defended.results if asked(result) in others]
    return replace(first, results=shared), replace(other, results=[others[asked(result)] for result in shared])


def _paired_measures(first: View, other: View, k: int) -> Iterator[tuple[str, Sequence[float], Sequence[float]]]:
    """Radii are paired at equal sizes in steps, since the runs' images may differ in size."""
    remark = " (conditional)" if first.conditional(None) or other.conditional(None) else ""
    plain_before, plain_after = (list(view.clean_hits(PLAIN, k).values()) for view in (first, other))
    yield f"plain {first.measured}{remark}", plain_before, plain_after
    if not (first.methods and other.methods):
        return
    for smoothing in other.smoothings:
        against = smoothing if smoothing in first.smoothings else first.smoothings[0]
        names = dict.fromkeys([other.label(smoothing), first.label(against)])
        sides = ((first, against), (other, smoothing))
        headline = min(view.headline_radius(own) / step_size(view.run) for view, own in sides)
        stopped = any(view.stop_radius for view, _ in sides)
        for steps in [headline] if stopped else sorted({0, headline, 1}):
            before, after = (reaching(view.radii_in_steps(own, k, view.method), steps) for view, own in sides)
            size = f"at {in_steps(f'{steps:.3g}')}" if steps else "above 0"
            yield f"certified {size}, {' against '.join(names)}", before, after


def _what_differs(first: Run, other: Run) -> str:
    before, after = applied_settings(first), applied_settings(other)
    found = [f"{flag} {before[flag]} → {value}" for flag, value in after.items() if before.get(flag, value) != value]
    found += [f"{flag} only in one" for flag in sorted(before.keys() ^ after.keys())]
    hashes = first.provenance.hashes
    found += [f"the {name}" for name, value in other.provenance.hashes.items() if hashes.get(name) != value]
    return "; ".join(found) or "nothing"
