"""The researchers' tables, as text that HTML, CSV, Markdown and LaTeX share. One with no rows is left out."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from statistics import fmean, median

from reports.findings.record import PAGE, kept_on_a_page
from reports.measures.attacks import PLAIN, RetrieverKey, Trial, Trials, certified_by, clean_recall, retrievers
from reports.measures.numbers import DASH, Share, ceiling, floor, in_steps
from reports.measures.views import SmoothingKey, View, guard_keeps, step_size
from reports.wording import doubts

RADIUS_MULTIPLES = (0, 0.5, 1, 2)  # the radii of the certified table, in σ or in steps
STEPS = (0.5, 1, 2, 4)  # and of the one in steps


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    caption: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    names: int = 1  # how many leading columns name a row, rather than measure it

    @classmethod
    def of(cls, name: str, title: str, caption: str, records: Sequence[Mapping[str, str]], names: int) -> "Table":
        """From cells by their headings. A column that is empty in every row is left out."""
        headings = dict.fromkeys(heading for record in records for heading in record)
        columns = [heading for heading in headings if any(record.get(heading) for record in records)]
        rows = [[record.get(heading) or DASH for heading in columns] for record in records]
        return cls(name, title, caption, columns, rows, names)

    def records(self) -> list[dict[str, str]]:
        return [dict(zip(self.columns, row, strict=True)) for row in self.rows]

    def row_name(self, row: Sequence[str]) -> str:
        """Those columns as one, for a narrow screen or page."""
        pairs = zip(self.columns[: self.names], row, strict=False)
        return ", ".join(f"{column} = {cell}" if len(column) == 1 else cell for column, cell in pairs)


def label(view: View, retriever: RetrieverKey) -> str:
    return f"{retriever.kind}, {view.label(retriever.smoothing)}" if retriever.smoothing else view.label(None)


def _measured(view: View, retriever: RetrieverKey) -> bool:
    rankings = [each for each in view.rankings(retriever.smoothing) if each]
    by_requests = retriever != PLAIN and view.run.pipeline(retriever.kind).takes_requests
    return any(each.served for each in rankings) if by_requests else bool(rankings)


def clean(view: View) -> Table:
    measured = [each for each in retrievers(view) if _measured(view, each)]
    rows = [[label(view, each), *(clean_recall(view, each, k).with_interval() for k in view.ks)] for each in measured]
    if text_only := [share.with_interval() for k in view.ks if (share := view.text_only_recall(k))]:
        rows.append(["text only", *text_only])
    columns = ["Retriever", *(f"{view.word.capitalize()}@{k}" for k in view.ks)]
    caption = f"Of all {len(view.results):,} queries, with no attacker. Brackets hold 95% intervals."
    return Table("clean", f"Clean {view.word}", caption, columns, rows)


def first_results_kept(view: View, smoothing: SmoothingKey, k: int, keeps: int) -> Share:
    """The queries for which a real request to the guard began as the plain retriever's results do."""
    pairs = zip(view.served_answers(smoothing, k), view.rankings(None), strict=True)
    lists = ((own.top[:keeps], plain.top) if own and plain else ((), ()) for own, plain in pairs)
    return Share.of(bool(first) and first[: len(plain)] == plain[: len(first)] for first, plain in lists)


def honest_users(view: View) -> Table:
    """Of a guard, or of a vote that may stop early."""
    keeps, rows = guard_keeps(view.run), []
    for smoothing, k in product(view.smoothings, view.ks):
        answers = [each for each in view.served_answers(smoothing, k) if each]
        row = {
            "Retriever": view.label(smoothing),
            "K": str(k),
            "Plain": str(Share.of(view.plain_flags(k))),
            "Served": str(view.served_recall(smoothing, k)),
            f"First {keeps} unchanged": first_results_kept(view, smoothing, k, keeps).in_words() if keeps else "",
            "Results put back": _mean(each.put_back for each in answers),
            "Copies drawn": _mean(each.copies for each in answers),
            "Proved at 1 step": _proved_at_one_step(view, smoothing, k, view.served_method),
        }
        if keeps is not None or (row["Copies drawn"] and view.method == view.served_method):
            rows.append(row)
    caption = f"{view.word.capitalize()} with no attacker, by real requests. Counts are a request's mean."
    return Table.of("honest-users", "What honest users see", caption, rows, names=2)


def _mean(values: Iterable[float | None]) -> str:
    known = [value for value in values if value is not None]
    return f"{fmean(known):.3g}" if known else ""


def _proved_at_one_step(view: View, smoothing: SmoothingKey, k: int, method: str | None) -> str:
    if method is None or view.run.discredited:
        return "nothing"
    return str(view.proved_at(smoothing, k, method, 1) or DASH)


def planted(view: View) -> Table:
    run, counts, rows = view.run, sorted({0, 1, 3, 5, view.run.options.planted}), []
    if view.measured == "recall" and run.provenance.gallery_size > PAGE:
        shares = (str(kept_on_a_page(view, count)) for count in counts)
        rows.append([f"{view.label(None)}, top {PAGE}, unchanged upload", *shares])
    for smoothing, k in product(view.smoothings if run.options.planted else (), view.ks):
        share = _proved_at_one_step(view, smoothing, k, view.served_method)
        cells = (share if count == run.options.planted else DASH for count in counts)
        rows.append([f"served, {view.label(smoothing)}, top {k}, upload changed by 1 step", *cells])
    caption = (
        "Queries that are proved to keep their result on a page, whichever pictures are planted. Under exact search "
        "each takes only one place. --planted proves that for changed uploads too."
    )
    columns = ["Retriever", *(f"{count} planted" for count in counts)]
    return Table("planted", "A page of results, with planted pictures", caption, columns, rows)


def _cases(view: View) -> list[tuple[list[str], tuple[SmoothingKey, int, str]]]:
    cases = product(view.smoothings, view.ks, view.methods)
    return [([view.label(s), str(k), view.method_label(method)], (s, k, method)) for s, k, method in cases]


_CASE = ("Retriever", "K", "Method")


def certificates(view: View) -> Table:
    rows = [dict(zip(_CASE, name, strict=True)) | _certified_cells(view, *case) for name, case in _cases(view)]
    caption = f"The share of all {len(view.results):,} queries proved safe up to an ℓ2 radius, with 95% intervals."
    if not view.stop_radius:
        caption += (
            " Abstention has another denominator: the queries that the method's retriever gets right. The mean radius "
            "is over all queries, and counts a miss as 0."
        )
    return Table.of("certified", f"Certified {view.word}", caption, rows, names=3)


def _certified_cells(view: View, smoothing: SmoothingKey, k: int, method: str) -> dict[str, str]:
    case, unit = (smoothing, k, method), view.radius_unit(smoothing)
    if radius := view.stop_radius:
        drawn = f"{fmean(row.n if row else 0 for row in view.certificates(*case)):,.0f}"
        return {f"At radius {radius:g}": view.certified(*case, radius).with_interval(), "Mean samples": drawn}
    radii = [multiple * unit for multiple in RADIUS_MULTIPLES]
    headings = ["Above 0", *(("At σ/2", "At σ", "At 2σ") if view.sampled else (f"At {r:.3g}" for r in radii[1:]))]
    cells = {heading: view.certified(*case, r).with_interval() for heading, r in zip(headings, radii, strict=True)}
    abstention, mean = view.abstention(*case), view.mean_radius(*case)
    return cells | {"Abstention": f"{abstention} ({abstention.in_words()})", "Mean radius": floor(mean)}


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


def attacked(trials: Trials, norm: str) -> Table:
    view, run = trials.view, trials.view.run
    name, symbol, headings = "attacked", "ℓ2", [f"{budget:g}" for budget in run.provenance.budgets]
    if norm == "linf":
        name, symbol, headings = "attacked-linf", "ℓ∞", [f"{level:g}/255" for level in run.options.attack_linf]
    rows = []
    for trial in trials.select("pixels", norm=norm):
        cells = (f"{trial.left(steps)}{doubts(trial, steps)}" for steps in (0, *trial.budgets))
        rows.append([label(view, trial.retriever), str(trial.k), *cells])
    caption = f"Of the {sum(each.query.attacked for each in view.results):,} queries drawn at random for attack."
    if norm == "l2" and step_size(run) != step_size(run, smoothed=False):
        caption += " The plain retriever's input is larger, so do not compare its rows with the others."
    columns = ["Retriever", "K", "No attack", *(f"{symbol} {heading}" for heading in headings)]
    return Table(name, f"{view.word.capitalize()} under {symbol} attack", caption, columns, rows, names=2)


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
    for name, (smoothing, k, method) in _cases(view) if view.run.options.has_offsets and not view.stop_radius else ():
        radius, without = view.mean_radius(smoothing, k, method), SmoothingKey(smoothing.sigma, "none")
        base = view.mean_radius(without, k, method) if smoothing != without else 0
        change = f"{radius / base - 1:+.0%}" if base else DASH
        norm = _mean(each.offset_norm for each in view.rankings(smoothing) if each) or DASH
        rows.append([*name, str(view.smoothed_recall(smoothing, k, method)), floor(radius), change, norm])
    columns = [*_CASE, f"Clean {view.word}", "Mean radius", "Against no offset", "Mean ‖e‖"]
    caption = "Over all queries. A query offset is conditional: its radius holds only while the offset stays frozen."
    return Table("offsets", "The offsets' effect", caption, columns, rows, names=3)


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
    columns = ["Retriever", "K", "m", "Same verdict on the target", "Same top K", "Time a query"]
    return Table("serving", "Approximating the smoothed retriever", caption, columns, rows, names=3)


def index(view: View) -> Table:
    answers = [each.index_agrees for each in view.rankings(None) if each and each.index_agrees]
    rows = [[str(k), Share.of(answer[k] for answer in answers).with_interval()] for k in view.ks if answers]
    caption = "Your index is approximate. This is the share of all queries for which it returned the exact top K."
    return Table("index", "The approximate index", caption, ["K", "Agrees with exact search"], rows)


_SUMMARY = ("Retriever", "K", "Queries", "Plain", "Text only", "Clean", "Proved at 1 step", "Certified", "At radius")


def groups(view: View) -> Table:
    names = sorted({result.query.group for result in view.results})
    rows = []
    for name in names if len(names) > 1 else []:
        part = replace(view, results=[result for result in view.results if result.query.group == name])
        rows += [[name, *row] for row in _summaries(part)]
    caption = "Shares are of each category's queries. Plain, text only and clean are with no attacker."
    return Table("categories", "By category", caption, ["Category", *_SUMMARY], rows, names=3)


def _summaries(view: View) -> Iterator[list[str]]:
    for smoothing, k in product(view.smoothings_or_plain, view.ks):
        plain, text_only = Share.of(view.plain_flags(k)), view.text_only_recall(k)
        cells = [view.label(smoothing), str(k), str(len(view.results)), str(plain), str(text_only or DASH)]
        if smoothing is None or not view.methods or view.run.discredited:
            yield [*cells, DASH, "nothing", DASH, DASH]
            continue
        case, radius = (smoothing, k, view.method), view.headline_radius(smoothing)
        proved = [_proved_at_one_step(view, *case), view.certified(*case, radius).with_interval(), f"{radius:.3g}"]
        yield [*cells, str(view.smoothed_recall(*case)), *proved]


def tables(view: View, trials: Trials) -> dict[str, Table]:
    made = [make(view) for make in (clean, honest_users, certificates_in_steps, certificates, groups, offsets)]
    made += [attacked(trials, "l2"), attacked(trials, "linf"), gap(trials), planted(view), serving(view), index(view)]
    return {table.name: table for table in made if table.rows}


def comparison(all_views: Sequence[View]) -> Table:
    rows = [
        [view.run.name, view.measured, view.method_label(view.method) if view.methods else "no proof", *row]
        for view in all_views
        for row in _summaries(view)
    ]
    caption = "Shares are of each run's queries. Plain, text only and clean are with no attacker."
    if len({(view.run.provenance.hashes["gallery"], view.run.provenance.hashes["queries"]) for view in all_views}) > 1:
        caption += " These runs differ in their queries or gallery."
    if len({step_size(view.run) for view in all_views}) > 1:
        caption += " Their image sizes differ, so equal ℓ2 radii are not equal changes: compare them at 1 step."
    return Table("comparison", "The runs side by side", caption, ["Run", "Of", "Method", *_SUMMARY], rows, names=5)
