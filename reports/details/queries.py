"""The table of queries, in its one order, and a win as a reader is shown it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from math import inf
from operator import attrgetter
from typing import NamedTuple

from reports.measures.attacks import Trial, Win, all_trials, select_trials
from reports.measures.numbers import floor, in_steps
from reports.measures.views import PLAIN, Hits, RetrieverKey, SmoothingKey, View, step_size, views
from reports.records import AttackRecord, CertificateRecord, QueryRecord, Run
from reports.summary.scorecard import Scorecard
from reports.wording import capital, change_size, deed, joined, retriever_name, steps_of, threat_words, win_in_words

# What has no size sorts after every size, in this order.
_UNCONFIRMED, _UNTRIED, _HELD, _WRONG, _NOT_ATTACKED = 1, 2, 3, 4, 5

_BY_CERTIFICATE = ("no certificate", "under 1 step", "certified", "in doubt")
_WORST_FIRST = ("contradicted", "failed", "broken", "unconfirmed", "by certificate", "held", "not tried", "wrong")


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
    view, retriever = win.trial.view, win.trial.retriever
    attack, query = win.attack, win.result.query
    wanted = view.wanted_items(win.result, retriever.smoothing)
    before = view.clean_results(win.result, retriever, attack.k)
    after = attack.top_after[: attack.k]
    if attack.goal == "evict" and not set(wanted).isdisjoint(after):
        after = ()  # they came from other samples than those that judged the win, and would seem to refute it
    picture = {"planted": "Planted", "none": "Changed"}.get(attack.norm, "Attacked")
    if retriever != PLAIN and attack.norm != "planted" and (side := view.run.provenance.smoothed_image_size):
        picture += f", at {side} px"  # so that its coarseness is not taken for the attacker's work
    return WinEvidence(query, attack, " ".join(_caption(win)), wanted, before, after, picture)


def example(card: Scorecard) -> WinEvidence | None:
    """A win that beat a certificate, or else the smallest of the table's attack, on what is deployed if that broke."""
    tabled = [card.attacked.get(retriever) for retriever in (card.deployed, PLAIN, card.defended) if retriever]
    trials = select_trials(card.view, k=card.k, goal=None)
    every = [win for trial in trials for win in trial.wins() if win.attack.picture]
    choices = [[win for win in every if win.attack.contradicts]]
    choices += [[win for win in every if win.trial == trial] for trial in (card.loss, *tabled)]
    wins = next(filter(None, choices), every)
    return evidence(min(wins, key=lambda win: (win.attack.weakest, win.size))) if wins else None


def _caption(win: Win) -> Iterator[str]:
    attack = win.attack
    yield f"{capital(win_in_words(win))} {deed(win.trial)}."
    if attack.contradicts:
        yield "That is inside the certified size."
    if attack.weakest:
        yield "This query was attacked for being weak, and is in no share."
    if attack.text is not None:
        yield f"The text became “{attack.text}”{f', by {attack.description}' if attack.description else ''}."
    if attack.share_lost is not None and (attack.judged_on or 0) > 1:
        yield f"It won {attack.share_lost:.0%} of {attack.judged_on:,} real requests."
    if attack.requests:
        yield f"The attacker sent {attack.requests:,} requests."
    if attack.survives_8bit is not None and attack.norm != "steps":
        yield _in_a_file(win, "png", "Rounded to whole steps", attack.survives_8bit)
    if attack.survives_jpeg is not None:
        yield _in_a_file(win, "jpeg", "Saved as a JPEG", attack.survives_jpeg)


def _in_a_file(win: Win, variant: str, saved: str, survives: bool) -> str:
    """One change that fails in a format says nothing of the attack that was made for that format."""
    if survives:
        return f"{saved}, it still wins."
    case = attrgetter("scope", "retriever", "sigma", "offset", "k", "goal", "outcome")
    alike = (each for each in win.result.attacks if case(each) == case(win.attack))
    if steps := [each.steps for each in alike if each.threat == "upload" and each.variant == variant and each.steps]:
        return f"{saved}, another change of {steps_of(min(steps))} wins."
    return f"{saved}, this change no longer wins."


class Cell(NamedTuple):
    """It sorts by its group, and then by its size."""

    group: int
    size: float
    text: str


@dataclass(frozen=True)
class Status:
    name: str
    cause: str = ""
    weakness: tuple[float, ...] = ()  # orders the queries of one status

    @property
    def order(self) -> tuple[float, ...]:
        return _WORST_FIRST.index("by certificate" if self.name in _BY_CERTIFICATE else self.name), *self.weakness


@dataclass(frozen=True)
class QueryRow:
    index: int  # of its query in the view
    status: Status
    cells: list[Cell]
    radii: str
    results: dict[str, tuple[str, ...]]  # with no attacker, by the retriever's name
    wins: list[WinEvidence]


@dataclass(frozen=True)
class Sheet:
    """The rows for one K and smoothing, worst first."""

    k: int
    smoothing: str
    columns: list[str]
    rows: list[QueryRow]


def sheets(card: Scorecard) -> list[Sheet]:
    """The first is the one that the scorecard is about."""
    cases = [(card.smoothing, card.k), *product(card.view.smoothings_or_plain, reversed(card.view.ks))]
    return [_sheet(card.view, smoothing, k) for smoothing, k in dict.fromkeys(cases)]


def weakest(run: Run) -> list[int]:
    """The positions of the queries outside the attacks' sample that an attacker could spoil, in the table's order.

    Their own attacks play no part, so a run that resumes chooses the same ones."""
    results = [each if each.query.attacked else each.model_copy(update={"attacks": ()}) for each in run.results]
    found = []
    for view in views(replace(run, results=results)):
        card = Scorecard(view)
        for row in _sheet(view, card.smoothing, card.k).rows:
            query = view.results[row.index].query
            if row.status.name in _BY_CERTIFICATE and not query.attacked:
                found.append((row.status.order, query.position))
    return list(dict.fromkeys(position for _, position in sorted(found)))


def _sheet(view: View, smoothing: SmoothingKey | None, k: int) -> Sheet:
    shown = [trial for trial in all_trials(view) if trial.k == k and trial.retriever.smoothing in (None, smoothing)]
    defended = PLAIN if smoothing is None else view.certified_by(view.method, smoothing)
    judged = [each for each in (*view.deployed, defended) if each.smoothing in (None, smoothing)]
    clean = {retriever: view.clean_hits(retriever, k) for retriever in judged}
    retrievers = list(dict.fromkeys([PLAIN, defended, *(each.retriever for each in shown)]))
    names = {retriever: capital(retriever_name(view, retriever)) for retriever in retrievers}
    attacked = {each: sized for each in retrievers if (sized := _of_size(shown, each))}
    certificates = {method: view.certificates(smoothing, k, method) for method in view.methods if smoothing}
    rows = []
    for i, result in enumerate(view.results):
        own = certificates[view.method][i] if view.methods else None
        cells = [_certified(view, own)] if view.methods else []
        cells += [min(_broken_at(trial, i) for trial in each) for each in attacked.values()]
        status = _status(view, i, own, shown, clean)
        radii = ", ".join(
            f"{view.marked(method)} {floor(min(row.radius, view.stop_radius or inf))}"
            for method, each in certificates.items()
            if (row := each[i])
        )
        results = {name: found for each, name in names.items() if (found := view.clean_results(result, each, k))}
        wins = [evidence(win) for trial in shown if (win := trial.win(i))]
        rows.append(QueryRow(i, status, cells, radii, results, wins))
    columns = [f"{names[defended]} certified below"] if view.methods else []
    columns += [f"{names[retriever]} broken at" for retriever in attacked]
    rows.sort(key=lambda row: (row.status.order, view.results[row.index].query.position))
    return Sheet(k, view.label(smoothing), columns, rows)


def _of_size(trials: list[Trial], retriever: RetrieverKey) -> list[Trial]:
    """The attacks on the picture, whose sizes are in steps. Those on the file itself say most."""
    own = [trial for trial in trials if trial.retriever == retriever and trial.goal == "evict" and trial.ran]
    return [trial for trial in own if trial.threat == "upload"] or [trial for trial in own if trial.threat == "pixels"]


def _status(
    view: View, query: int, own: CertificateRecord | None, trials: list[Trial], judged: dict[RetrieverKey, Hits]
) -> Status:
    """The worst that is known of a query, under the deployed retriever and then the defended one."""
    result = view.results[query]
    if result.query.error is not None:
        return Status("failed")
    if beaten := [trial for trial in trials if any(attack.contradicts for attack in trial.rows[query])]:
        return Status("contradicted", _cause(beaten))
    on_judged = [trial for trial in trials if trial.retriever in judged]
    standings = [(trial, trial.standing(query, trial.reach(query))) for trial in on_judged]
    for name, (place, retriever) in product(("broken", "unconfirmed"), enumerate(judged)):
        if lost := [trial for trial, standing in standings if standing == name and trial.retriever == retriever]:
            sizes = (round(win.size, 4) for trial in lost if trial.in_steps and (win := trial.win(query)))
            return Status(name, _cause(lost), (place, min(sizes, default=inf)))
    for retriever, hits in judged.items():
        own_trials = (trial for trial in on_judged if trial.retriever == retriever and trial.goal == "evict")
        if hits.get(result.query.id) == 0 or any(trial.standing(query, 0) == "wrong" for trial in own_trials):
            return Status("wrong", f"{retriever_name(view, retriever)}, with no attacker")
    if own:
        return _of_certificate(view, own)
    seen = {standing for _, standing in standings}
    return Status("held" if "held" in seen and "not tried" not in seen and not view.methods else "not tried")


def _cause(trials: list[Trial]) -> str:
    threats = dict.fromkeys(threat_words(trial.threat).changes for trial in trials)
    return f"{retriever_name(trials[0].view, trials[0].retriever)}, by {joined(list(threats))}"


def _of_certificate(view: View, own: CertificateRecord) -> Status:
    if not (steps := view.certified_steps(own)):
        return Status("no certificate", "right with no attacker", (0,))
    name = "certified" if steps >= 1 or view.stop_radius else "under 1 step"
    return Status("in doubt" if view.run.discredited else name, "conditional" if own.conditional else "", (steps,))


def _certified(view: View, row: CertificateRecord | None) -> Cell:
    if row is None:
        return Cell(_NOT_ATTACKED, 0, "not tried")
    if not (steps := view.certified_steps(row)):
        return Cell(0, 0, "resize not covered" if row.radius else "nothing")
    if view.stop_radius:
        steps = min(steps, view.stop_radius / step_size(view.run))
    return Cell(0, steps, f"{'at least ' if view.stop_radius else ''}{in_steps(floor(steps))}")


def _broken_at(trial: Trial, query: int) -> Cell:
    attack, rows = trial.attacks[query], trial.rows[query]
    if attack is None:
        return Cell(_NOT_ATTACKED, 0, "not attacked")
    if attack.outcome == "already":
        return Cell(_WRONG, 0, "wrong with no attacker")
    doubted = min((size for row in rows if (size := trial.doubted_at(row)) is not None), default=inf)
    if win := trial.win(query):
        remark = f"; unconfirmed at {change_size(trial, doubted)}" if doubted < win.size else ""
        return Cell(0, round(win.size, 4), change_size(trial, win.size) + remark)
    if doubted < inf:
        return Cell(_UNCONFIRMED, doubted, f"unconfirmed at {change_size(trial, doubted)}")
    steps = min(row.largest_budget for row in rows) / trial.unit
    if trial.standing(query, steps) != "held":
        return Cell(_UNTRIED, 0, "attack had no gradient" if any(row.bad_gradient for row in rows) else "not tried")
    return Cell(_HELD, -steps, f"held to {in_steps(floor(float(f'{steps:.6g}')))}")
