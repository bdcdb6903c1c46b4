"""The tables of a report, as text that HTML, Markdown and LaTeX share. One with no rows is left out."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from statistics import fmean, median

from reports.numbers import DASH, Share, ceiling, floor
from reports.statistics.views import SmoothingKey, View


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    caption: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]


def _retriever(view: View, smoothing: SmoothingKey | None) -> str:
    return f"smoothed, {view.label(smoothing)}" if smoothing else view.label(None)


def clean(view: View) -> Table:
    rows = [[_retriever(view, None), *(Share.of(view.plain_flags(k)).with_interval() for k in view.ks)]]
    rows += [
        [_retriever(view, s), *(view.smoothed_recall(s, k, view.method).with_interval() for k in view.ks)]
        for s in view.smoothings
    ]
    columns = ["Retriever", *(f"{view.word.capitalize()}@{k}" for k in view.ks)]
    return Table("clean", f"Clean {view.word}", "With no attacker. Brackets hold 95% intervals.", columns, rows)


def certificates(view: View) -> Table:
    title, lead = f"Certified {view.word}", ["Smoothing", "K", "Method"]
    cases = [(s, k, m) for s, k, m in product(view.smoothings, view.ks, view.methods)]
    if radius := view.stop_radius:
        rows = []
        for s, k, m in cases:
            drawn = fmean(row.n if row else 0 for row in view.certificates(s, k, m))
            rows.append(
                [
                    view.label(s),
                    str(k),
                    view.method_label(m),
                    view.certified(s, k, m, radius).with_interval(),
                    f"{drawn:,.0f}",
                ]
            )
        caption = (
            f"Sampling stopped as soon as radius {radius:g} was decided, so this run says nothing about other radii."
        )
        return Table("certified", title, caption, [*lead, f"At radius {radius:g}", "Mean samples"], rows)
    rows = [
        [view.label(s), str(k), view.method_label(m)]
        + [view.certified(s, k, m, multiple * s.sigma).with_interval() for multiple in (0, 0.5, 1, 2)]
        + [str(view.abstention(s, k, m)), floor(view.mean_radius(s, k, m))]
        for s, k, m in cases
    ]
    caption = (
        "The share of all queries proved safe up to each ℓ2 radius, with 95% intervals. The mean counts a miss as 0."
    )
    return Table(
        "certified", title, caption, [*lead, "Above 0", "At σ/2", "At σ", "At 2σ", "Abstention", "Mean radius"], rows
    )


def _attacked(view: View, budgets: Sequence[float], norm: str, goal: str) -> list[list[str]]:
    return [
        [_retriever(view, s), str(k), *(str(view.under_attack(s, k, budget, norm, goal)) for budget in (0, *budgets))]
        for s, k in product([None, *view.smoothings], view.ks)
        if view.attacks_ran(s, k, norm, goal)
    ]


def _l2_table(view: View, goal: str, name: str, title: str, caption: str) -> Table:
    budgets = view.run.provenance.budgets
    columns = ["Retriever", "K", "No attack", *(f"ℓ2 {budget:g}" for budget in budgets)]
    return Table(name, title, caption, columns, _attacked(view, budgets, "l2", goal))


def attacked(view: View) -> Table:
    count = sum(result.query.attacked for result in view.results)
    caption = f"What was left of the {count:,} attacked queries at each budget. A stronger attack could leave less."
    return _l2_table(view, "evict", "attacked", f"{view.word.capitalize()} under attack", caption)


def attacked_linf(view: View) -> Table:
    levels = view.run.options.attack_linf
    columns = ["Retriever", "K", "No attack", *(f"ℓ∞ {level:g}/255" for level in levels)]
    rows = _attacked(view, [level / 255 for level in levels], "linf", "evict")
    return Table(
        "attacked-linf",
        f"{view.word.capitalize()} under ℓ∞ attack",
        "No pixel changes by more than the budget.",
        columns,
        rows,
    )


def promoted(view: View) -> Table:
    caption = (
        f'The share of queries for which "{view.run.options.promote}" stayed out of the top K. No certificate '
        "covers this."
    )
    return _l2_table(view, "promote", "promoted", "Targeted attack", caption)


def live_offset(view: View) -> Table:
    caption = (
        "Here the offset is recomputed from the attacked image, as a live service would do. "
        "The conditional certificates do not cover that, so these attacks may win inside their radii."
    )
    return _l2_table(view, "live-offset", "live-offset", f"{view.word.capitalize()} with a recomputed offset", caption)


def gap(view: View) -> Table:
    rows = []
    for s, k in product([None, *view.smoothings], view.ks):
        if view.attacks_ran(s, k) and view.run.options.attack == "minimal":
            broken = [attack for attack in view.attacks(s, k) if attack and attack.outcome == "broken"]
            pairs = view.brackets(s, k) if s and not view.stop_radius else []
            breaking = view.median_breaking(s, k)
            rows.append(
                [
                    _retriever(view, s),
                    str(k),
                    str(len(broken)),
                    floor(median(own for own, _ in pairs)) if pairs else DASH,
                    ceiling(breaking) if breaking else DASH,
                    f"{median(found / own for own, found in pairs):.2f}" if pairs else DASH,
                    str(Share.of(bool(attack.survives_8bit) for attack in broken)),
                    str(Share.of(bool(attack.survives_jpeg) for attack in broken)),
                ]
            )
    columns = [
        "Retriever",
        "K",
        "Broken",
        "Median certified",
        "Median breaking",
        "Median ratio",
        "Survive 8 bits",
        "Survive JPEG",
    ]
    caption = (
        "ℓ2 radii. The last two columns say how many of the smallest winning changes still win after "
        "rounding to 8 bits, "
        "or as a JPEG of quality 75. They were not made to survive either; a slightly larger change could be."
    )
    return Table("gap", "Certified and breaking radii", caption, columns, rows)


def offsets(view: View) -> Table:
    rows = []
    for k, s in product(view.ks, view.smoothings if view.run.options.has_offsets and not view.stop_radius else []):
        radius, without = view.mean_radius(s, k, view.method), SmoothingKey(s.sigma, "none")
        base = view.mean_radius(without, k, view.method) if without in view.smoothings and s != without else 0
        norms = [each.offset_norm for each in view.rankings(s) if each and each.offset_norm is not None]
        rows.append(
            [
                view.label(s),
                str(k),
                str(view.smoothed_recall(s, k, view.method)),
                floor(radius),
                f"{radius / base - 1:+.0%}" if base else DASH,
                f"{fmean(norms):.3g}" if norms else DASH,
            ]
        )
    columns = ["Smoothing", "K", f"Smoothed {view.word}", f"Mean {view.method} radius", "Against no offset", "Mean ‖e‖"]
    caption = "A query offset is conditional: its radius holds only while the offset stays frozen."
    return Table("offsets", "The offsets' effect", caption, columns, rows)


def serving(view: View) -> Table:
    samples = sum(result.query.samples for result in view.results)
    each = sum(result.query.sampling_seconds for result in view.results) / max(1, samples)
    rows = []
    for s in view.smoothings:
        tallies = [tally for ranking in view.rankings(s) if ranking for tally in ranking.agreement]
        for k, m in sorted({(tally.k, tally.m) for tally in tallies}):
            chosen = [tally for tally in tallies if (tally.k, tally.m) == (k, m)]
            trials = sum(tally.trials for tally in chosen)
            verdict, top = (
                Share(sum(getattr(t, name) for t in chosen), trials) for name in ("same_verdict", "same_top")
            )
            rows.append([view.label(s), str(k), str(m), str(verdict), str(top), f"{1000 * m * each:,.1f} ms"])
    caption = (
        "cig_audit.SmoothedRetriever averages m noisy passes for a query, and so only approximates the certified "
        "retriever. This is how often it agrees with the audited ranking, and its cost on "
        f"{view.run.provenance.hardware}."
    )
    columns = ["Smoothing", "K", "m", "Same verdict on the target", "Same top K", "Time a query"]
    return Table("serving", "Deploying the smoothed retriever", caption, columns, rows)


def index(view: View) -> Table:
    answers = [each.index_agrees for each in view.rankings(None) if each and each.index_agrees]
    rows = [[str(k), Share.of(answer[k] for answer in answers).with_interval()] for k in view.ks if answers]
    caption = (
        "Certificates assume exact search. Your index is approximate; this is how often it returned the exact top K."
    )
    return Table("index", "The approximate index", caption, ["K", "Agrees with exact search"], rows)


def groups(view: View) -> Table:
    names = sorted({result.query.group for result in view.results})
    rows = []
    for name, s, k in product(names if len(names) > 1 else [], view.smoothings, view.ks):
        part = View(view.run, view.scope, view.word, [result for result in view.results if result.query.group == name])
        rows.append([name, *_summary(part, s, k)])
    return Table("categories", "By category", "", ["Category", *_SUMMARY], rows)


TABLES = (clean, certificates, groups, attacked, attacked_linf, promoted, live_offset, gap, offsets, serving, index)
_SUMMARY = ("Smoothing", "K", "Queries", "Plain", "Smoothed", "Certified", "At radius", "Mean radius")


def tables(view: View) -> dict[str, Table]:
    return {table.name: table for make in TABLES if (table := make(view)).rows}


def _summary(view: View, s: SmoothingKey, k: int) -> list[str]:
    radius = view.headline_radius(s)
    return [
        view.label(s),
        str(k),
        str(len(view.results)),
        str(Share.of(view.plain_flags(k))),
        str(view.smoothed_recall(s, k, view.method)),
        view.certified(s, k, view.method, radius).with_interval(),
        f"{radius:g}",
        DASH if view.stop_radius else floor(view.mean_radius(s, k, view.method)),
    ]


def comparison(all_views: Sequence[View]) -> Table:
    rows = [
        [
            view.run.name,
            view.word + f", {view.scope}" * (view.scope != "gallery"),
            view.method_label(view.method),
            *_summary(view, s, k),
        ]
        for view in all_views
        for s, k in product(view.smoothings, view.ks)
    ]
    caption = "Plain and smoothed are with no attacker. Only the smoothed retrievers are certified."
    if len({(view.run.provenance.hashes["gallery"], view.run.provenance.hashes["queries"]) for view in all_views}) > 1:
        caption += " These runs differ in their queries or gallery."
    if len({view.run.provenance.image_size for view in all_views}) > 1:
        caption += " Their image sizes differ, so equal ℓ2 radii are not equal changes."
    return Table("comparison", "The runs side by side", caption, ["Run", "Of", "Method", *_SUMMARY], rows)
