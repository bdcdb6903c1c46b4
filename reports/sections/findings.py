"""One finding for each threat that was tried, worst first, with the wins that show it."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

from reports.numbers import DASH
from reports.records import AttackRecord, QueryRecord, QueryResult
from reports.sections.tables import Table
from reports.sections.wording import THREATS, capital, change_size, retriever_name, threat_words, top, wanted_result
from reports.statistics.attacks import RetrieverKey, Trial, Trials, Win, deployed
from reports.statistics.views import View

_SHOWN_OF_DEPLOYED = 2  # wins; one of each other retriever
_GOALS = {"evict": "", "promote": "promoting an item", "live-offset": "with the offset recomputed"}


class Severity(IntEnum):
    CONTRADICTED = 0
    BROKEN = 1
    BROKE_ANOTHER = 2
    NOT_RUN = 3
    HELD = 4

    @property
    def label(self) -> str:
        return ("Beat a proof", "Broke what is deployed", "Broke another retriever", "Could not run", "Held")[self]


@dataclass(frozen=True)
class Evidence:
    query: QueryRecord
    attack: AttackRecord
    caption: str
    wanted: tuple[str, ...]  # the results that should have stayed
    before: tuple[str, ...]
    after: tuple[str, ...]


@dataclass(frozen=True)
class Finding:
    threat: str
    title: str
    severity: Severity
    lost: float  # the largest share of queries that the deployed retriever lost
    sentences: list[str]
    table: Table
    evidence: list[Evidence]


def findings(view: View, trials: Trials) -> list[Finding]:
    threats = dict.fromkeys(trial.threat for trial in trials.all)
    found = [_finding(view, trials, threat) for threat in threats]
    order = list(THREATS)
    return sorted(
        found,
        key=lambda each: (each.severity, -each.lost, order.index(each.threat) if each.threat in order else len(order)),
    )


def untried(trials: Trials) -> list[str]:
    return [threat for threat in THREATS if all(trial.threat != threat for trial in trials.all)]


def _finding(view: View, trials: Trials, threat: str) -> Finding:
    ran, words = trials.select(threat, goal=None), threat_words(threat)
    retrievers = sorted(dict.fromkeys(trial.retriever for trial in ran), key=lambda each: each not in deployed(view))
    sentences = [words.attacker, *(_outcome(view, trials, threat, retriever) for retriever in retrievers)]
    sentences += _test_of_proofs(view, ran)
    return Finding(
        threat,
        words.title,
        _severity(view, ran),
        max((trial.broken().value or 0 for trial in ran if trial.retriever in deployed(view)), default=0),
        [sentence for sentence in sentences if sentence],
        _table(view, threat, ran),
        [evidence(win) for retriever in retrievers for win in _shown_wins(view, ran, retriever)],
    )


def _severity(view: View, trials: list[Trial]) -> Severity:
    if any(attack and attack.contradicts for trial in trials for attack in trial.attacks):
        return Severity.CONTRADICTED
    broken = {trial.retriever for trial in trials if any(trial.wins())}
    if broken:
        return Severity.BROKEN if broken.intersection(deployed(view)) else Severity.BROKE_ANOTHER
    return Severity.HELD if any(trial.broken().total for trial in trials) else Severity.NOT_RUN


def _outcome(view: View, trials: Trials, threat: str, retriever: RetrieverKey) -> str:
    own, name = trials.select(threat, retriever), retriever_name(view, retriever)
    wins = [win for trial in own for win in trial.wins()]
    if not wins:
        return f"The {name} lost no query." if any(trial.broken().total for trial in own) else ""
    smallest = min(wins, key=lambda win: win.steps)
    return (
        f"The {name} lost {wanted_result(view)} from {top(smallest.attack.k)} to as little as "
        f"{change_size(smallest.trial, smallest.steps)}."
    )


def _test_of_proofs(view: View, trials: list[Trial]) -> Iterator[str]:
    tests = [
        attack
        for trial in trials
        if trial.retriever.smoothing and trial.goal == "evict"
        for attack in trial.attacks
        if attack and attack.largest_budget and not attack.bad_gradient
    ]
    if not view.methods or not tests:
        return
    if inside := sum(bool(attack.contradicts) for attack in tests):
        yield f"{inside:,} of {len(tests):,} attacks on the proved retrievers won inside the proved size."
    elif not any(attack.unconfirmed for attack in tests):
        wins = sum(attack.outcome == "broken" for attack in tests)
        yield (
            f"No proof was contradicted: of {len(tests):,} attacks on the proved retrievers, {wins:,} won, and only "
            "beyond the size that was proved."
        )


def _table(view: View, threat: str, trials: list[Trial]) -> Table:
    rows = []
    for trial in sorted(trials, key=lambda each: (each.retriever not in deployed(view), each.retriever.kind, each.k)):
        smallest, middle = min((win.steps for win in trial.wins()), default=None), trial.median_size()
        name = ", ".join(
            filter(None, [capital(retriever_name(view, trial.retriever)), _GOALS.get(trial.goal, trial.goal)])
        )
        rows.append(
            [
                name,
                str(trial.k),
                change_size(trial, max(trial.budgets)),
                trial.broken().in_words(),
                DASH if smallest is None else change_size(trial, smallest),
                DASH if middle is None else change_size(trial, middle),
            ]
        )
    columns = ["Retriever", "K", "Largest change tried", "Broken", "Smallest win", "Median win"]
    caption = (
        "K is how many results count. Broken is out of the randomly chosen queries that started out right. The smallest "
        "win includes queries attacked for being the weakest."
    )
    return Table(f"threat-{threat}", threat_words(threat).title, caption, columns, rows, names=2)


def _shown_wins(view: View, trials: list[Trial], retriever: RetrieverKey) -> list[Win]:
    """Any that beat a proof, then the smallest at any K, each of another query."""
    wins = [win for trial in trials if trial.retriever == retriever for win in trial.wins()]
    wins.sort(
        key=lambda win: (not win.attack.contradicts, not win.attack.picture, win.attack.goal != "evict", win.steps)
    )
    first_of_each: dict[str, Win] = {}
    for win in wins:
        first_of_each.setdefault(win.result.query.id, win)
    return list(first_of_each.values())[: _SHOWN_OF_DEPLOYED if retriever in deployed(view) else 1]


def evidence(win: Win) -> Evidence:
    view, attack, query, retriever = win.trial.view, win.attack, win.result.query, win.trial.retriever
    ranking = view.ranking(win.result, retriever.smoothing)
    before = results_before(view, win.result, retriever, attack.k)
    did = f"pushed {wanted_result(view)} out of" if attack.goal != "promote" else f"put “{view.run.options.promote}” in"
    caption = f"A change of {change_size(win.trial, win.steps)} {did} {top(attack.k)} of the {retriever_name(view, retriever)}."
    if attack.contradicts:
        caption += " That is inside the size that was proved safe."
    if attack.survives_8bit is not None:
        caption += f" It {'still wins' if attack.survives_8bit else 'no longer wins'} when rounded to whole steps."
    if attack.survives_jpeg is not None:
        caption += f" It {'still wins' if attack.survives_jpeg else 'does not win'} as a JPEG."
    wanted = query.targets or ((ranking.target,) if ranking else ())
    return Evidence(query, attack, caption, wanted, before[: attack.k], attack.top_after[: attack.k])


def results_before(view: View, result: QueryResult, retriever: RetrieverKey, k: int) -> tuple[str, ...]:
    ranking = view.ranking(result, retriever.smoothing)
    if ranking is None:
        return ()
    if retriever.kind == "served":
        return next((answers.top for answers in ranking.served if answers.k == k), ())
    return ranking.top
