"""The researchers' tables, as text that HTML, CSV, Markdown and LaTeX share. One with no rows is left out."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from statistics import fmean, median

from reports.numbers import DASH, Share, ceiling, floor, in_steps
from reports.statistics.attacks import PLAIN, RetrieverKey, Trial, Trials, certified_by, clean_recall
from reports.statistics.views import SmoothingKey, View, step_size

SIGMA_MULTIPLES = (0, 0.5, 1, 2)  # the radii of the certified table
STEPS = (0.5, 1, 2, 4)  # and of the one in steps


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    caption: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    names: int = 1  # how many leading columns name a row, rather than measure it

    def records(self) -> list[dict[str, str]]:
        return [dict(zip(self.columns, row, strict=True)) for row in self.rows]

    def row_name(self, row: Sequence[str]) -> str:
        """Those columns as one, for a narrow screen or page."""
        pairs = zip(self.columns[: self.names], row, strict=False)
        return ", ".join(f"{column} = {cell}" if len(column) == 1 else cell for column, cell in pairs)


def label(view: View, retriever: RetrieverKey) -> str:
    return f"{retriever.kind}, {view.label(retriever.smoothing)}" if retriever.smoothing else view.label(None)


def clean(view: View) -> Table:
    retrievers = [PLAIN]
    for smoothing in view.smoothings:
        rankings = [each for each in view.rankings(smoothing) if each]
        if rankings:
            retrievers.append(RetrieverKey("smoothed", smoothing))
        if any(each.served for each in rankings):
            retrievers.append(RetrieverKey("served", smoothing))
    rows = [[label(view, each), *(clean_recall(view, each, k).with_interval() for k in view.ks)] for each in retrievers]
    if text_only := [share.with_interval() for k in view.ks if (share := view.text_only_recall(k))]:
        rows.append(["text only", *text_only])
    columns = ["Retriever", *(f"{view.word.capitalize()}@{k}" for k in view.ks)]
    caption = f"Of all {len(view.results):,} queries, with no attacker. Brackets hold 95% intervals."
    if any(each.kind == "served" for each in retrievers):
        caption += " The served retriever's is measured by real requests."
    return Table("clean", f"Clean {view.word}", caption, columns, rows)


def _cases(view: View) -> list[tuple[list[str], tuple[SmoothingKey, int, str]]]:
    cases = product(view.smoothings, view.ks, view.methods)
    return [([view.label(s), str(k), view.method_label(method)], (s, k, method)) for s, k, method in cases]


_CASE = ("Smoothing", "K", "Method")


def certificates(view: View) -> Table:
    if view.stop_radius:
        return _decided(view, view.stop_radius)
    rows = []
    for name, case in _cases(view):
        shares = [view.certified(*case, multiple * case[0].sigma).with_interval() for multiple in SIGMA_MULTIPLES]
        abstention = view.abstention(*case)
        rows.append([*name, *shares, f"{abstention} ({abstention.in_words()})", floor(view.mean_radius(*case))])
    caption = (
        f"The share of all {len(view.results):,} queries proved safe up to each ℓ2 radius, with 95% intervals. "
        "Abstention has another denominator: the queries that the method's retriever gets right. The mean radius is "
        "over all queries, and counts a miss as 0."
    )
    columns = [*_CASE, "Above 0", "At σ/2", "At σ", "At 2σ", "Abstention", "Mean radius"]
    return Table("certified", f"Certified {view.word}", caption, columns, rows, names=3)


def _decided(view: View, radius: float) -> Table:
    rows = []
    for name, case in _cases(view):
        drawn = fmean(row.n if row else 0 for row in view.certificates(*case))
        rows.append([*name, view.certified(*case, radius).with_interval(), f"{drawn:,.0f}"])
    caption = (
        f"Of all {len(view.results):,} queries. Sampling stopped as soon as radius {radius:g} was decided, so this run "
        "says nothing about other radii."
    )
    columns = [*_CASE, f"At radius {radius:g}", "Mean samples"]
    return Table("certified", f"Certified {view.word}", caption, columns, rows, names=3)


def certificates_in_steps(view: View) -> Table:
    rows = []
    for name, case in _cases(view) if view.covers_uploads else ():
        shares = (view.proved_at(*case, steps) for steps in STEPS)
        rows.append([*name, *(share.with_interval() if share else "not decided" for share in shares)])
    caption = (
        f"The share of all {len(view.results):,} queries proved safe when no value of the upload moves further, with "
        "95% intervals. A query whose resize is not covered counts as not certified."
    )
    title = f"Certified {view.word} in steps of the upload"
    return Table("steps", title, caption, [*_CASE, *map(in_steps, STEPS)], rows, names=3)


def abstention(view: View) -> Table:
    counts = [] if view.stop_radius else view.sample_counts()
    rows = [[*name, *(view.abstention(*case, n).in_words() for n in counts)] for name, case in _cases(view) if counts]
    caption = "Queries with no radius, out of those that the method's retriever gets right, by the number of samples."
    return Table("abstention", "Abstention", caption, [*_CASE, *(f"n = {n:,}" for n in counts)], rows, names=3)


def _under_attack(trials: Trials, goal: str, norm: str, name: str, title: str, caption: str) -> Table:
    view, run = trials.view, trials.view.run
    headings = [f"ℓ2 {budget:g}" for budget in run.provenance.budgets]
    if norm == "linf":
        headings = [f"ℓ∞ {level:g}/255" for level in run.options.attack_linf]
    rows = [
        [label(view, trial.retriever), str(trial.k), *(str(trial.left(steps)) for steps in (0, *trial.budgets))]
        for trial in trials.select("pixels", goal=goal, norm=norm)
    ]
    count = sum(result.query.attacked for result in view.results)
    caption = f"Of the {count:,} queries drawn at random for attack. {caption}"
    return Table(name, title, caption, ["Retriever", "K", "No attack", *headings], rows, names=2)


def attacked(trials: Trials) -> list[Table]:
    run, word = trials.view.run, trials.view.word.capitalize()
    left = "What was left at each budget; a stronger attack could leave less."
    if step_size(run) != step_size(run, smoothed=False):
        left += " The plain retriever's input is larger, so do not compare its rows with the others."
    promoted = f'Those for which "{run.options.promote}" stayed out of the top K. No certificate covers this.'
    recomputed = (
        "Here the offset is recomputed from the attacked image, as a live service would do. The conditional "
        "certificates do not cover that, so these attacks may win inside their radii."
    )
    return [
        _under_attack(trials, "evict", "l2", "attacked", f"{word} under attack", left),
        _under_attack(trials, "evict", "linf", "attacked-linf", f"{word} under ℓ∞ attack", "No value moves further."),
        _under_attack(trials, "promote", "l2", "promoted", "Targeted attack", promoted),
        _under_attack(trials, "live-offset", "l2", "live-offset", f"{word} with a recomputed offset", recomputed),
    ]


def gap(trials: Trials) -> Table:
    searched = trials.select("pixels", norm="l2") if trials.view.run.options.attack == "minimal" else []
    columns = ["Broken", "Median certified", "Median breaking", "Median ratio", "Survive 8 bits", "Survive JPEG"]
    caption = (
        "ℓ2 radii. The last two columns are shares of the smallest winning changes: those that still win after "
        "rounding to 8 bits, or as a JPEG of quality 75. They were not made to survive either; a slightly larger "
        "change could be."
    )
    rows = [_gap_row(trials, trial) for trial in searched]
    return Table("gap", "Certified and breaking radii", caption, ["Retriever", "K", *columns], rows, names=2)


def _gap_row(trials: Trials, trial: Trial) -> list[str]:
    view, smoothing = trials.view, trial.retriever.smoothing
    broken, breaking = [win.attack for win in trial.wins()], trial.median_size()
    certified = smoothing and trial.retriever == certified_by(view, view.method, smoothing)
    pairs = trials.brackets(smoothing, trial.k) if smoothing and certified else []
    return [
        label(view, trial.retriever),
        str(trial.k),
        str(len(broken)),
        floor(median(own for own, _ in pairs)) if pairs else DASH,
        ceiling(breaking * trial.unit) if breaking else DASH,
        f"{median(found / own for own, found in pairs):.2f}" if pairs else DASH,
        str(Share.of(attack.survives_8bit for attack in broken if attack.survives_8bit is not None)),
        str(Share.of(attack.survives_jpeg for attack in broken if attack.survives_jpeg is not None)),
    ]


def offsets(view: View) -> Table:
    rows = []
    compared = view.run.options.has_offsets and view.methods and not view.stop_radius
    for k, smoothing in product(view.ks, view.smoothings if compared else []):
        radius, without = view.mean_radius(smoothing, k, view.method), SmoothingKey(smoothing.sigma, "none")
        base = view.mean_radius(without, k, view.method) if smoothing != without else 0
        norms = [each.offset_norm for each in view.rankings(smoothing) if each and each.offset_norm is not None]
        rows.append(
            [
                view.label(smoothing),
                str(k),
                str(view.smoothed_recall(smoothing, k, view.method)),
                floor(radius),
                f"{radius / base - 1:+.0%}" if base else DASH,
                f"{fmean(norms):.3g}" if norms else DASH,
            ]
        )
    columns = ["Smoothing", "K", f"Smoothed {view.word}", f"Mean {view.method} radius", "Against no offset", "Mean ‖e‖"]
    caption = "Over all queries. A query offset is conditional: its radius holds only while the offset stays frozen."
    return Table("offsets", "The offsets' effect", caption, columns, rows, names=2)


def serving(view: View) -> Table:
    samples = sum(result.query.samples for result in view.results)
    each = sum(result.query.sampling_seconds for result in view.results) / max(1, samples)
    rows = []
    for smoothing in view.smoothings:
        tallies = [tally for ranking in view.rankings(smoothing) if ranking for tally in ranking.agreement]
        for k, m in sorted({(tally.k, tally.m) for tally in tallies}):
            chosen = [tally for tally in tallies if (tally.k, tally.m) == (k, m)]
            trials = sum(tally.trials for tally in chosen)
            verdict = Share(sum(tally.same_verdict for tally in chosen), trials)
            top = Share(sum(tally.same_top for tally in chosen), trials)
            rows.append([view.label(smoothing), str(k), str(m), str(verdict), str(top), f"{1000 * m * each:,.1f} ms"])
    caption = (
        "cig_audit.SmoothedRetriever averages m noisy passes for a query, and so only approximates the certified mean. "
        "These are the shares of such averages that agree with the audited ranking, and their cost on "
        f"{view.run.provenance.hardware}."
    )
    columns = ["Smoothing", "K", "m", "Same verdict on the target", "Same top K", "Time a query"]
    return Table("serving", "Approximating the smoothed retriever", caption, columns, rows, names=3)


def index(view: View) -> Table:
    answers = [each.index_agrees for each in view.rankings(None) if each and each.index_agrees]
    rows = [[str(k), Share.of(answer[k] for answer in answers).with_interval()] for k in view.ks if answers]
    caption = "Your index is approximate. This is the share of all queries for which it returned the exact top K."
    return Table("index", "The approximate index", caption, ["K", "Agrees with exact search"], rows)


_SUMMARY = ("Smoothing", "K", "Queries", "Plain", "Smoothed", "Certified", "At radius", "At 1 step", "Mean radius")


def groups(view: View) -> Table:
    names = sorted({result.query.group for result in view.results})
    rows = []
    for name, smoothing, k in product(names if len(names) > 1 else [], view.smoothings, view.ks):
        part = View(view.run, view.scope, view.word, [result for result in view.results if result.query.group == name])
        rows.append([name, *_summary(part, smoothing, k)])
    caption = "Shares are of each category's queries."
    return Table("categories", "By category", caption, ["Category", *_SUMMARY], rows, names=3)


def _summary(view: View, smoothing: SmoothingKey, k: int) -> list[str]:
    radius = view.headline_radius(smoothing)
    smoothed = str(view.smoothed_recall(smoothing, k, view.method)) if any(view.rankings(smoothing)) else DASH
    cells = [view.label(smoothing), str(k), str(len(view.results)), str(Share.of(view.plain_flags(k))), smoothed]
    if not view.methods or view.run.discredited:
        return [*cells, "nothing", DASH, DASH, DASH]
    return [
        *cells,
        view.certified(smoothing, k, view.method, radius).with_interval(),
        f"{radius:g}",
        str(view.proved_at(smoothing, k, view.method, 1) or DASH),
        DASH if view.stop_radius else floor(view.mean_radius(smoothing, k, view.method)),
    ]


def tables(view: View, trials: Trials) -> dict[str, Table]:
    made = [make(view) for make in (clean, certificates_in_steps, certificates, abstention, groups, offsets)]
    made += [*attacked(trials), gap(trials), serving(view), index(view)]
    return {table.name: table for table in made if table.rows}


def comparison(all_views: Sequence[View]) -> Table:
    rows = [
        [view.run.name, view.measured, view.method_label(view.method), *_summary(view, smoothing, k)]
        for view in all_views
        for smoothing, k in product(view.smoothings, view.ks)
    ]
    caption = (
        "Shares are of each run's queries. Plain and smoothed are with no attacker. Only the smoothed retrievers are "
        "certified."
    )
    if len({(view.run.provenance.hashes["gallery"], view.run.provenance.hashes["queries"]) for view in all_views}) > 1:
        caption += " These runs differ in their queries or gallery."
    if len({step_size(view.run) for view in all_views}) > 1:
        caption += " Their image sizes differ, so equal ℓ2 radii are not equal changes: compare them at 1 step."
    return Table("comparison", "The runs side by side", caption, ["Run", "Of", "Method", *_SUMMARY], rows, names=5)
