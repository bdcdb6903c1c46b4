"""The researchers' tables, as text that HTML, CSV, Markdown and LaTeX share. One with no rows is left out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from statistics import fmean, median

from reports.measures.attacks import Trial, brackets, select_trials
from reports.measures.estimates import projections
from reports.measures.numbers import DASH, Change, Share, ceiling, floor, in_steps, not_tried
from reports.measures.views import PLAIN, RetrieverKey, SmoothingKey, View, step_size
from reports.records import CertificateRecord
from reports.summary.scorecard import Cell, Scorecard
from reports.wording import PAGE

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
    numbers: Sequence[Mapping[str, object]] = ()  # for its CSV, where that is not to hold the cells' words

    @classmethod
    def of(cls, name: str, title: str, caption: str, records: Sequence[Mapping[str, str]], names: int) -> "Table":
        """From cells by their headings. A column that is empty in every row is left out."""
        headings = dict.fromkeys(heading for record in records for heading in record)
        columns = [heading for heading in headings if any(record.get(heading) for record in records)]
        rows = [[record.get(heading) or DASH for heading in columns] for record in records]
        return cls(name, title, caption, columns, rows, names)

    def records(self) -> Sequence[Mapping[str, object]]:
        return self.numbers or [dict(zip(self.columns, row, strict=True)) for row in self.rows]

    def row_name(self, row: Sequence[str]) -> str:
        """Those columns as one, for a narrow screen or page."""
        pairs = zip(self.columns[: self.names], row, strict=False)
        return ", ".join(f"{column} = {cell}" if len(column) == 1 else cell for column, cell in pairs)


def scorecard(card: Scorecard) -> Table:
    sized = [f"{card.size_name(size)}, {measure}" for size in card.sizes for measure in ("attacked", "certified")]
    rows = [[name, *map(str, cells)] for name, cells in card.rows.items()]
    return Table("scorecard", "Scorecard", card.caption, ["Retriever", "No attacker", *sized], rows)


def label(view: View, retriever: RetrieverKey) -> str:
    return f"{retriever.kind}, {view.label(retriever.smoothing)}" if retriever.smoothing else view.label(None)


def _measured(view: View, retriever: RetrieverKey) -> bool:
    rankings = [each for each in view.rankings(retriever.smoothing) if each]
    by_requests = view.run.pipeline(retriever.kind).takes_requests
    return any(each.served for each in rankings) if by_requests else bool(rankings)


def clean(view: View) -> Table:
    measured = [each for each in view.retrievers if _measured(view, each)]
    rows = [[label(view, each), *(view.clean_recall(each, k).with_interval() for k in view.ks)] for each in measured]
    if text_only := [share.with_interval() for k in view.ks if (share := view.text_only_recall(k))]:
        rows.append(["text only", *text_only])
    columns = ["Retriever", *(f"{view.word.capitalize()}@{k}" for k in view.ks)]
    caption = f"Of all {len(view.results):,} queries, with no attacker. Brackets hold 95% intervals."
    return Table("clean", f"Clean {view.word}", caption, columns, rows)


def _certified_at_one_step(view: View, smoothing: SmoothingKey, k: int, method: str | None) -> str:
    if method is None or view.run.discredited:
        return "nothing"
    return str(view.certified_at(smoothing, k, method, 1) or DASH)


def planted(view: View) -> Table:
    run, counts, rows = view.run, sorted({0, 1, 3, 5, view.run.options.planted}), []
    if view.measured == "recall" and run.provenance.gallery_size > PAGE:
        shares = (str(view.clean_recall(PLAIN, PAGE - count)) for count in counts)
        rows.append([f"{view.label(None)}, top {PAGE}, unchanged upload", *shares])
    for smoothing, k in product(view.smoothings if run.options.planted else (), view.ks):
        share = _certified_at_one_step(view, smoothing, k, view.served_method)
        cells = (share if count == run.options.planted else DASH for count in counts)
        rows.append([f"defended, {view.label(smoothing)}, top {k}, upload changed by 1 step", *cells])
    caption = (
        "Queries that are certified to keep their result on a page, whichever pictures are planted. Under exact search "
        "each takes only one place. --planted certifies that for changed uploads too."
    )
    columns = ["Retriever", *(f"{count} planted" for count in counts)]
    return Table("planted", "A page of results, with planted pictures", caption, columns, rows)


def _cases(view: View) -> Iterator[tuple[dict[str, str], tuple[SmoothingKey, int, str]]]:
    """Each with the cells that name its row."""
    for smoothing, k, method in product(view.smoothings, view.ks, view.methods):
        name = {"Retriever": view.label(smoothing), "K": str(k), "Method": view.method_label(method)}
        yield name, (smoothing, k, method)


def _all_sampled(view: View) -> str:
    return f"all {len(view.defended.results):,} queries{not_tried(view.defended.untried)}"


def certificates(view: View) -> Table:
    rows = [name | _certified_cells(view, *case) for name, case in _cases(view)]
    caption = f"The share of {_all_sampled(view)} that is certified up to an ℓ2 radius, with 95% intervals."
    if not view.stop_radius:
        caption += (
            " Abstention has another denominator: the queries that the method's retriever gets right. The mean radius "
            "is over all queries, and counts a miss as 0."
        )
    return Table.of("certified", f"Certified {view.word}", caption, rows, names=3)


def _certified_cells(view: View, smoothing: SmoothingKey, k: int, method: str) -> dict[str, str]:
    case, unit = (smoothing, k, method), view.radius_unit(smoothing)
    if radius := view.stop_radius:
        drawn = f"{fmean(row.n if row else 0 for row in view.defended.certificates(*case)):,.0f}"
        return {f"At radius {radius:g}": view.certified(*case, radius).with_interval(), "Mean samples": drawn}
    radii = [multiple * unit for multiple in RADIUS_MULTIPLES]
    headings = ["Above 0", *(("At σ/2", "At σ", "At 2σ") if view.run.sampled else (f"At {r:.3g}" for r in radii[1:]))]
    cells = {heading: view.certified(*case, r).with_interval() for heading, r in zip(headings, radii, strict=True)}
    abstention, mean = view.abstention(*case), fmean(view.radii(*case))
    return cells | {"Abstention": f"{abstention} ({abstention.in_words()})", "Mean radius": floor(mean)}


def certificates_in_steps(view: View) -> Table:
    rows = []
    for name, case in _cases(view) if view.covers_uploads else ():
        shares = {in_steps(steps): view.certified_at(*case, steps) for steps in STEPS}
        rows.append(name | {size: share.with_interval() if share else "not decided" for size, share in shares.items()})
    caption = (
        f"The share of {_all_sampled(view)} that is certified when no value of the upload moves further, "
        "with 95% intervals. A query whose resize is not covered counts as not certified."
    )
    return Table.of("steps", f"Certified {view.word} in steps of the upload", caption, rows, names=3)


def attacked(view: View, norm: str) -> Table:
    run = view.run
    name, symbol, headings = "attacked", "ℓ2", [f"{budget:g}" for budget in run.provenance.budgets]
    if norm == "linf":
        name, symbol, headings = "attacked-linf", "ℓ∞", [f"{level:g}/255" for level in run.options.attack_linf]
    rows = []
    for trial in select_trials(view, "pixels", norm=norm):
        cells = (str(Cell.under(trial, steps)) for steps in (0, *trial.budgets))
        rows.append([label(view, trial.retriever), str(trial.k), *cells])
    caption = f"Of the {sum(each.query.attacked for each in view.results):,} queries drawn at random for attack."
    if view.left_out:
        caption += f" The shares leave out what was not tried: {view.left_out}."
    if norm == "l2" and step_size(run) != step_size(run, smoothed=False):
        caption += " The plain retriever's input is larger, so do not compare its rows with the others."
    columns = ["Retriever", "K", "No attack", *(f"{symbol} {heading}" for heading in headings)]
    return Table(name, f"{view.word.capitalize()} under {symbol} attack", caption, columns, rows, names=2)


def gap(view: View) -> Table:
    searched = select_trials(view, "pixels", norm="l2") if view.run.options.attack == "minimal" else []
    columns = ["Broken", "Median certified", "Median breaking", "Median ratio", "Survive 8 bits", "Survive JPEG"]
    caption = (
        "ℓ2 radii. The last two columns are shares of the smallest winning changes: those that still win after "
        "rounding to 8 bits, or as a JPEG of quality 75. They were not made to survive either; a slightly larger "
        "change could be."
    )
    rows = [_gap_row(trial) for trial in searched]
    return Table("gap", "Certified and breaking radii", caption, ["Retriever", "K", *columns], rows, names=2)


def _gap_row(trial: Trial) -> list[str]:
    view, smoothing = trial.view, trial.retriever.smoothing
    broken, breaking = [win.attack for win in trial.wins()], trial.median_size()
    certified = smoothing and trial.retriever == view.certified_by(view.method, smoothing)
    pairs = brackets(view, smoothing, trial.k) if smoothing and certified else []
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
    for row, (smoothing, k, method) in () if view.stop_radius else _cases(view):
        without = SmoothingKey(smoothing.sigma, "none")
        if smoothing == without:
            continue
        before = view.certificates(without, k, method)
        after = view.certificates(smoothing, k, method)
        if pairs := [(old, new) for old, new in zip(before, after, strict=True) if old and new]:
            row |= _changes(pairs, view.word)
        norms = [each.offset_norm for each in view.rankings(smoothing) if each and each.offset_norm is not None]
        norm = f"{fmean(norms):.3g}" if norms else ""
        rows.append(row | {"Mean radius": floor(fmean(view.radii(smoothing, k, method))), "Mean ‖e‖": norm})
    caption = (
        "Each query with the offset, against itself with none: the mean change and its 95% interval. A query offset "
        "is conditional, so its radius holds only while the offset stays frozen."
    )
    return Table.of("offsets", "The offsets' effect", caption, rows, names=3)


def _changes(pairs: Sequence[tuple[CertificateRecord, CertificateRecord]], word: str) -> dict[str, str]:
    margins = [(old.margin, new.margin) for old, new in pairs if old.margin is not None and new.margin is not None]
    margin = Change.of_values([old for old, _ in margins], [new for _, new in margins])
    radius = Change.of_values([old.radius for old, _ in pairs], [new.radius for _, new in pairs])
    recall = Change.of_flags([old.status != "miss" for old, _ in pairs], [new.status != "miss" for _, new in pairs])
    return {
        "Change in margin": str(margin or ""),
        "Change in radius": str(radius or ""),
        f"Change in {word}": recall.in_points(),
    }


def estimates(view: View) -> Table:
    rows = []
    for name, case in _cases(view):
        if beyond := projections(view, *case):
            drawn = f"{view.run.options.n:,} drawn"
            abstaining = {"Queries": "abstaining", drawn: f"{view.margin_abstention(*case).count:g}"}
            certified = {"Queries": "certified", drawn: f"{view.certified(*case, 0).count:g}"}
            rows.append(name | abstaining | {f"{each.n:,} projected": str(each.abstaining()) for each in beyond})
            rows.append(name | certified | {f"{each.n:,} projected": str(each.certified()) for each in beyond})
    caption = (
        "Counts of queries, by the number of samples. A query abstains if its margin is positive and it has no "
        "radius. Projected counts are estimates from the samples that were drawn, and certify nothing; brackets "
        "hold the range that the margins' 95% intervals allow."
    )
    return Table.of("estimates", "Estimates for more samples", caption, rows, names=4)


def needed_samples(view: View) -> Table:
    rows = []
    for name, case in _cases(view):
        certified = {row.query for row in view.certificates(*case) if row and row.status != "abstain"}
        for projection in projections(view, *case)[:1]:
            for row in (row for row in projection.rows if row.query not in certified):
                likely, least, most = map(_samples, (row.needed_n, row.needed_n_low, row.needed_n_high))
                cells = {"Query": row.query, "Projected n": likely, "At least": least, "At most": most}
                rows.append(name | cells)
    caption = (
        "For each query that abstains, the n at which its margin would give a radius, and the range that the "
        "margin's 95% interval allows. No n helps a margin that is not positive."
    )
    return Table.of("needed-samples", "The samples that each abstaining query would need", caption, rows, names=4)


def _samples(n: int | None) -> str:
    return "none would do" if n is None else f"{n:,}"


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


SUMMARY = ("Retriever", "K", "Queries", "Plain", "Text only", "Clean", "Certified at 1 step", "Certified", "At radius")


def groups(view: View) -> Table:
    names = sorted({result.query.group for result in view.results})
    rows = []
    for name in names if len(names) > 1 else []:
        part = replace(view, results=[result for result in view.results if result.query.group == name])
        rows += [[name, *row] for row in summaries(part)]
    caption = "Shares are of each category's queries. Plain, text only and clean are with no attacker."
    return Table("categories", "By category", caption, ["Category", *SUMMARY], rows, names=3)


def summaries(view: View) -> Iterator[list[str]]:
    for smoothing, k in product(view.smoothings_or_plain, view.ks):
        plain, text_only = view.clean_recall(PLAIN, k), view.text_only_recall(k)
        cells = [view.label(smoothing), str(k), str(len(view.results)), str(plain), str(text_only or DASH)]
        if smoothing is None or not view.methods or view.run.discredited:
            yield [*cells, DASH, "nothing", DASH, DASH]
            continue
        case, radius = (smoothing, k, view.method), view.headline_radius(smoothing)
        at_one_step = _certified_at_one_step(view, *case)
        at_radius = view.certified(*case, radius).with_interval()
        with_no_attacker = view.clean_recall(view.certified_by(view.method, smoothing), k, view.method)
        yield [*cells, str(with_no_attacker), at_one_step, at_radius, f"{radius:.3g}"]


def tables(view: View) -> dict[str, Table]:
    made = [make(view) for make in (clean, certificates_in_steps, certificates, groups, offsets, estimates)]
    made += [needed_samples(view), attacked(view, "l2"), attacked(view, "linf")]
    made += [make(view) for make in (gap, planted, serving, index)]
    return {table.name: table for table in made if table.rows}
