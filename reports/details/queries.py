"""A win, as a reader is shown it: what changed, and the results before and after."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from reports.measures.attacks import PLAIN, RetrieverKey, Trial, Trials, Win, certified_by, deployed
from reports.measures.numbers import floor, in_steps
from reports.measures.views import SmoothingKey, View, step_size
from reports.records import AttackRecord, CertificateRecord, QueryRecord, QueryResult
from reports.summary.scorecard import Focus
from reports.wording import capital, change_size, retriever_name, top, win_in_words

# What has no size sorts after every size, in this order.
_UNCONFIRMED, _UNTRIED, _HELD, _WRONG, _NOT_ATTACKED = 1, 2, 3, 4, 5


@dataclass(frozen=True)
class WinEvidence:
    query: QueryRecord
    attack: AttackRecord
    caption: str
    wanted: tuple[str, ...]  # the results that should have stayed
    before: tuple[str, ...]
    after: tuple[str, ...]
    picture_caption: str


def evidence(win: Win) -> WinEvidence:
    view, attack, query, retriever = win.trial.view, win.attack, win.result.query, win.trial.retriever
    ranking = view.ranking(win.result, retriever.smoothing)
    wanted = query.targets or ((ranking.target,) if ranking else ())
    before = clean_results(view, win.result, retriever, attack.k)
    after = attack.top_after[: attack.k]
    if attack.goal == "evict" and not set(wanted).isdisjoint(after):
        after = ()  # they came from other samples than those that judged the win, and would seem to refute it
    picture = {"planted": "Planted", "none": "Changed"}.get(attack.norm, "Attacked")
    if retriever != PLAIN and attack.norm != "planted" and (side := view.run.provenance.smoothed_image_size):
        picture += f", at {side} px"  # so that its coarseness is not taken for the attacker's work
    return WinEvidence(query, attack, " ".join(_caption(win)), wanted, before, after, picture)


def clean_results(view: View, result: QueryResult, retriever: RetrieverKey, k: int) -> tuple[str, ...]:
    ranking = view.ranking(result, retriever.smoothing)
    if ranking is None:
        return ()
    if retriever != PLAIN and view.run.pipeline(retriever.kind).takes_requests:
        return next((answers.top for answers in ranking.served if answers.k == k), ())
    return ranking.top[:k]


def _caption(win: Win) -> Iterator[str]:
    view, attack = win.trial.view, win.attack
    deeds = {"promote": f"put “{view.run.options.promote}” in", "hub": "came into"}
    deed = deeds.get(attack.goal, f"pushed the {'right' if view.word == 'recall' else 'protected'} result out of")
    yield f"{capital(win_in_words(win))} {deed} {top(attack.k)} of the {retriever_name(view, win.trial.retriever)}."
    if attack.contradicts:
        yield "That is inside the size that was proved safe."
    if attack.weakest:
        yield "This query was attacked for being weak, and is in no share."
    if attack.text is not None:
        yield f"The text became “{attack.text}”{f', by {attack.description}' if attack.description else ''}."
    if attack.share_lost is not None and (attack.judged_on or 0) > 1:
        yield f"It won {attack.share_lost:.0%} of {attack.judged_on:,} real requests."
    if attack.requests:
        yield f"The attacker sent {attack.requests:,} requests."
    if attack.survives_8bit is not None and attack.norm != "steps":
        yield f"Rounded to whole steps, it {'still wins' if attack.survives_8bit else 'no longer wins'}."
    if attack.survives_jpeg is not None:
        yield f"As a JPEG, it {'still wins' if attack.survives_jpeg else 'no longer wins'}."


@dataclass(frozen=True)
class Cell:
    text: str
    group: int = 0
    value: float = 0.0


@dataclass(frozen=True)
class QueryRow:
    index: int  # of its query in the view
    status: str
    cells: list[Cell]
    radii: str
    results: dict[str, tuple[str, ...]]  # with no attacker, by the retriever's name
    wins: list[WinEvidence]


@dataclass(frozen=True)
class Sheet:
    """The rows for one K and smoothing, weakest first."""

    k: int
    smoothing: str
    columns: list[str]
    rows: list[QueryRow]


def sheets(focus: Focus) -> list[Sheet]:
    """The first is the one that the verdict is about."""
    cases = [(focus.smoothing, focus.k), *product(focus.view.smoothings_or_plain, reversed(focus.view.ks))]
    return [_sheet(focus.view, focus.trials, smoothing, k) for smoothing, k in dict.fromkeys(cases)]


def _sheet(view: View, trials: Trials, smoothing: SmoothingKey | None, k: int) -> Sheet:
    shown = [trial for trial in trials.all if trial.k == k and trial.retriever.smoothing in (None, smoothing)]
    headline = PLAIN if smoothing is None else certified_by(view, view.method, smoothing)
    retrievers = list(dict.fromkeys([PLAIN, headline, *(each.retriever for each in shown)]))
    names = {retriever: capital(retriever_name(view, retriever)) for retriever in retrievers}
    attacked = {each: sized for each in retrievers if (sized := _of_size(shown, each))}
    certificates = {method: view.certificates(smoothing, k, method) for method in view.methods if smoothing}
    rows = []
    for i, result in enumerate(view.results):
        own = certificates[view.method][i] if view.methods else None
        attacks = [(trial, attack) for trial in shown if (attack := trial.attacks[i])]
        cells = [_proved(view, own)] if view.methods else []
        cells += [min((_broken_at(trial, i) for trial in each), key=_order) for each in attacked.values()]
        wins = [Win(trial.size(a) or 0, result, a, trial) for trial, a in attacks if a.outcome == "broken"]
        rows.append(
            QueryRow(
                index=i,
                status=_status(view, i, own, shown),
                cells=cells,
                radii=", ".join(
                    f"{method} {_radius(view, row)}" for method, each in certificates.items() if (row := each[i])
                ),
                results={
                    name: found[:k] for each, name in names.items() if (found := clean_results(view, result, each, k))
                },
                wins=[evidence(win) for win in _smallest_of_each(wins)],
            )
        )
    columns = [f"{names[headline]} proved below"] if view.methods else []
    columns += [f"{names[retriever]} broken at" for retriever in attacked]
    rows.sort(key=lambda row: (row.status not in ("contradicted", "failed"), [_order(cell) for cell in row.cells]))
    return Sheet(k, view.label(smoothing), columns, rows)


def _order(cell: Cell) -> tuple[int, float]:
    return cell.group, cell.value


def _of_size(trials: list[Trial], retriever: RetrieverKey) -> list[Trial]:
    """The attacks on the picture, whose sizes are in steps. Those on the file itself say most."""
    own = [trial for trial in trials if trial.retriever == retriever and trial.goal == "evict" and trial.ran]
    return [trial for trial in own if trial.threat == "upload"] or [trial for trial in own if trial.threat == "pixels"]


def _smallest_of_each(wins: list[Win]) -> list[Win]:
    chosen: dict[tuple[RetrieverKey, str, str], Win] = {}
    for win in sorted(wins, key=lambda win: (not win.attack.picture, win.size)):
        chosen.setdefault((win.trial.retriever, win.attack.threat, win.attack.goal), win)
    return list(chosen.values())


def _status(view: View, query: int, own: CertificateRecord | None, trials: list[Trial]) -> str:
    """What is proved, unless an attack says more: on the proof, or on a deployed retriever that it is not about."""
    attacks = [attack for trial in trials for attack in trial.rows[query]]
    if view.results[query].query.error is not None:
        return "failed"
    if any(attack.contradicts for attack in attacks):
        return "contradicted"
    if any(attack.unconfirmed for attack in attacks):
        return "unconfirmed"
    on_deployed = [trial for trial in trials if trial.retriever in deployed(view)]
    standings = {trial.standing(query, trial.reach(query)) for trial in on_deployed}
    proof_is_deployed = own is not None and view.pipeline_of(own.method) == view.run.deployed
    for standing in ("broken", "unconfirmed"):
        if standing in standings and not proof_is_deployed:
            return standing
    if own:
        return _proof_status(view, own)
    if "wrong" in {trial.standing(query, 0) for trial in on_deployed if trial.goal == "evict"}:
        return "wrong"
    return "held" if "held" in standings and "not tried" not in standings else "not tried"


def _proof_status(view: View, own: CertificateRecord) -> str:
    status = {"certified": "proved", "abstain": "no proof", "miss": "wrong"}[own.status]
    if own.status == "miss" and view.pipeline_of(own.method).takes_requests:
        status = "no proof"  # its bound is one-sided: real requests may be right all the same
    if status == "proved" and view.run.discredited:
        status = "in doubt"
    steps = own.radius / step_size(view.run) if own.upload_steps is None else own.upload_steps
    if status == "proved" and steps <= 1 and not view.stop_radius:
        status = "under 1 step"  # as in the verdict, which counts only proofs that cover a whole step
    return f"{status} (conditional)" if own.conditional else status


def _proved(view: View, row: CertificateRecord | None) -> Cell:
    if row is None:
        return Cell("not audited", _NOT_ATTACKED)
    if not row.radius:
        return Cell("nothing", _WRONG if row.status == "miss" else 0)
    if view.covers_uploads and row.upload_steps is None:
        return Cell("resize not covered")
    step = step_size(view.run)
    steps = row.radius / step if row.upload_steps is None else row.upload_steps
    if view.stop_radius:
        steps = min(steps, view.stop_radius / step)
        return Cell(f"at least {in_steps(floor(steps))}", value=steps)
    return Cell(in_steps(floor(steps)), value=steps)


def _radius(view: View, row: CertificateRecord) -> str:
    return floor(min(row.radius, view.stop_radius or row.radius))


def _broken_at(trial: Trial, query: int) -> Cell:
    attack, rows = trial.attacks[query], trial.rows[query]
    if attack is None:
        return Cell("not attacked", _NOT_ATTACKED)
    if attack.outcome == "already":
        return Cell("wrong with no attack", _WRONG)
    doubted = min((size for row in rows if (size := trial.doubted_at(row)) is not None), default=None)
    if (steps := trial.size(attack)) is not None:
        remark = "" if doubted is None or doubted >= steps else f"; unconfirmed at {change_size(trial, doubted)}"
        return Cell(change_size(trial, steps) + remark, value=round(steps, 4))
    if doubted is not None:
        return Cell(f"unconfirmed at {change_size(trial, doubted)}", _UNCONFIRMED, doubted)
    steps = min(row.largest_budget for row in rows) / trial.unit
    if trial.standing(query, steps) != "held":
        return Cell("attack had no gradient" if any(row.bad_gradient for row in rows) else "not tried", _UNTRIED)
    return Cell(f"held to {in_steps(floor(float(f'{steps:.6g}')))}", _HELD, -steps)
