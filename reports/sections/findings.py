"""One finding for each threat that was tried, worst first, with the wins that show it."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from statistics import median

from reports.numbers import DASH, Share, ceiling, counted, floor, in_steps
from reports.records import AttackRecord
from reports.sections.evidence import WinEvidence, evidence
from reports.sections.tables import Table
from reports.sections.wording import THREATS, capital, change_size, retriever_name, threat_words, top, win_in_words
from reports.statistics.attacks import PLAIN, RetrieverKey, Trial, Trials, Win, certified_by, deployed
from reports.statistics.views import View, step_size

_SHOWN_OF_DEPLOYED = 2  # wins; one of each other retriever
_GOALS = {"promote": "promoting an item", "live-offset": "offset recomputed", "hub": "one picture for all queries"}
_ACCESS = {"ranks": "seeing only the results", "transfer": "using another model"}
_NORMS = {"l2": "average change limited", "linf": "each pixel limited"}
_VARIANTS = {"png": "as PNG", "jpeg": "as JPEG"}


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
class Finding:
    threat: str
    title: str
    severity: Severity
    lost: float  # the largest share of its queries that the deployed retriever lost
    sentences: list[str]
    table: Table
    evidence: list[WinEvidence]


def findings(view: View, trials: Trials) -> list[Finding]:
    tried = {trial.threat for trial in trials.all}
    threats = [*(threat for threat in THREATS if threat in tried), *sorted(tried - THREATS.keys())]
    return sorted((_finding(view, trials, threat) for threat in threats), key=lambda each: (each.severity, -each.lost))


def untried(trials: Trials) -> list[str]:
    return [threat for threat in THREATS if all(trial.threat != threat for trial in trials.all)]


def _finding(view: View, trials: Trials, threat: str) -> Finding:
    ran, words = trials.select(threat, goal=None), threat_words(threat)
    ran.sort(key=lambda trial: (trial.retriever not in deployed(view), trial.retriever.kind, trial.k))
    retrievers = list(dict.fromkeys(trial.retriever for trial in ran))
    sentences = [words.attacker]
    for retriever in retrievers:
        sentences += _outcome(view, [trial for trial in ran if trial.retriever == retriever])
    sentences += _test_of_proofs(view, ran)
    by_strength = any(trial.norm == "none" for trial in ran)
    return Finding(
        threat,
        words.title,
        _severity(view, ran),
        max(
            (trial.broken().value or 0 for trial in trials.select(threat) if trial.retriever in deployed(view)),
            default=0,
        ),
        sentences,
        _table_by_strength(view, threat, ran) if by_strength else _table_by_size(view, threat, ran),
        [evidence(win) for retriever in retrievers for win in _shown_wins(view, ran, retriever)],
    )


def _severity(view: View, trials: list[Trial]) -> Severity:
    if any(attack.contradicts for trial in trials for attack in trial.records()):
        return Severity.CONTRADICTED
    broken = {trial.retriever for trial in trials if any(trial.wins())}
    if broken:
        return Severity.BROKEN if broken.intersection(deployed(view)) else Severity.BROKE_ANOTHER
    return Severity.HELD if any(trial.broken().total for trial in trials) else Severity.NOT_RUN


def _outcome(view: View, trials: list[Trial]) -> Iterator[str]:
    """Of one retriever."""
    name = retriever_name(view, trials[0].retriever)
    evictions = [trial for trial in trials if trial.goal == "evict" and trial.broken().total]
    wins = [win for trial in trials if trial.goal == "evict" for win in trial.wins()]
    if wins and evictions:
        worst = max(evictions, key=lambda trial: (trial.broken().count > 0, trial.k, trial.broken().count))
        yield f"The {name} lost {worst.broken().in_words()} queries from {top(worst.k)}."
    elif evictions:
        yield f"The {name} lost no query."
    if wins and wins[0].trial.norm != "none":
        smallest = min(wins, key=lambda win: win.size)
        yield f"Its smallest loss, from {top(smallest.attack.k)}, took {win_in_words(smallest)}."
    if hubs := [trial for trial in trials if trial.goal == "hub"]:
        hub = max(hubs, key=lambda trial: trial.k)
        held_out = Share.of(
            attack.outcome == "broken" for attack in hub.records() if attack.held_out and not attack.weakest
        )
        yield (
            f"One planted picture came into {top(hub.k)} for {hub.broken().in_words()} queries, and for "
            f"{held_out.in_words()} that it was not made for."
        )


def _test_of_proofs(view: View, trials: list[Trial]) -> Iterator[str]:
    tests = [
        attack
        for trial in trials
        if trial.retriever != PLAIN and trial.goal == "evict" and trial.in_steps
        for attack in trial.records()
        if attack.largest_budget and not attack.bad_gradient
        if attack.threat != "upload" or (view.covers_uploads and attack.variant == "png")
    ]
    if not view.methods or not tests:
        return
    if inside := sum(bool(attack.contradicts) for attack in tests):
        yield f"Of {len(tests):,} attacks on what was proved, {inside:,} won inside the proved size."
    elif not any(attack.unconfirmed for attack in tests):
        wins = sum(attack.outcome == "broken" for attack in tests)
        yield f"No proof was contradicted, in {counted(len(tests), 'attack')} that tested one."
        if wins:
            yield f"The {wins:,} that won needed a larger change than was proved safe."


def _row_name(trial: Trial, example: AttackRecord) -> str:
    variant = _VARIANTS.get(example.variant, example.variant) or _NORMS.get(trial.norm)
    if trial.norm == "none":
        variant = example.description
    parts = (retriever_name(trial.view, trial.retriever), _GOALS.get(trial.goal), variant, _ACCESS.get(example.access))
    return capital(", ".join(part for part in parts if part))


def _table_by_size(view: View, threat: str, trials: list[Trial]) -> Table:
    variants = [(example, own) for trial in trials for example, own in trial.variants() if own.ran]
    counts_requests = any(attack.requests for trial in trials for attack in trial.records())
    rows = []
    for example, trial in variants:
        won_at = [win.size for win in trial.wins()]  # a minimal search goes beyond the budgets until it wins
        sizes = (max([*trial.budgets, *won_at]), min(won_at, default=None), trial.median_size())
        largest, smallest, middle = (DASH if size is None else change_size(trial, size) for size in sizes)
        rows.append([_row_name(trial, example), str(trial.k), largest, trial.broken().in_words(), smallest, middle])
        if counts_requests:
            spent = [attack.requests for attack in trial.records() if attack.requests]
            rows[-1].append(f"{median(spent):,.0f}" if spent else DASH)
    columns = ["Retriever", "K", "Most tried", "Broken", "Smallest win", "Median win"]
    if counts_requests:
        columns.append("Median requests")
    caption = (
        "K is how many results count. Broken is out of the randomly drawn queries that started out right, and there is "
        "a median only where over half of them broke. The smallest win counts the queries attacked for being weak too."
    )
    return Table(f"threat-{threat}", threat_words(threat).title, caption, columns, rows, names=2)


def _table_by_strength(view: View, threat: str, trials: list[Trial]) -> Table:
    """For changes that nobody searched for: one row for each retriever and change, with a column for each K."""
    rows: dict[str, list[str]] = {}
    left: dict[tuple[str, int], Share] = {}
    for trial in trials:
        for example, own in trial.variants():
            name = _row_name(trial, example)
            rows[name], left[name, trial.k] = _sizes_beside_proof(own), own.left(0)
    caption = (
        "Queries that stay right, out of those drawn at random. Sizes are medians over those queries, on average over "
        "the model's input; the proved one is at the largest K. A change beyond it is harmless only by luck."
    )
    columns = [
        "Retriever and change",
        *(f"Right in {top(k)}" for k in view.ks),
        "Size of the change",
        "Proved safe below",
    ]
    cells = [
        [name, *(left[name, k].in_words() if (name, k) in left else DASH for k in view.ks), *sizes]
        for name, sizes in rows.items()
    ]
    return Table(f"threat-{threat}", threat_words(threat).title, caption, columns, cells)


def _sizes_beside_proof(trial: Trial) -> list[str]:
    view, smoothing = trial.view, trial.retriever.smoothing
    step = step_size(view.run, smoothed=smoothing is not None)
    changes = [attack.change_radius / step for attack in trial.records() if attack.change_radius is not None]
    proved = "nothing"
    methods = [each for each in view.methods if smoothing and certified_by(view, each, smoothing) == trial.retriever]
    if smoothing and methods and trial.sample and not view.run.discredited:
        radii = view.radii(smoothing, trial.k, view.method if view.method in methods else methods[0])
        proved = in_steps(floor(median(radii[i] for i in trial.sample) / step))
    return [in_steps(ceiling(median(changes))) if changes else DASH, proved]


def _shown_wins(view: View, trials: list[Trial], retriever: RetrieverKey) -> list[Win]:
    """Any that beat a proof, then the smallest at any K, each of another query; and one for each other goal."""

    def order(win: Win) -> tuple[bool, bool, bool, float]:
        attack = win.attack
        return not attack.contradicts, not attack.picture, attack.goal != "evict", win.size or attack.change_radius or 0

    of_query: dict[str, Win] = {}
    of_goal: dict[str, Win] = {}
    for win in sorted((win for trial in trials if trial.retriever == retriever for win in trial.wins()), key=order):
        of_query.setdefault(win.result.query.id, win)
        of_goal.setdefault(win.attack.goal, win)
    if retriever not in deployed(view):
        return list(of_query.values())[:1]
    shown = list(of_query.values())[:_SHOWN_OF_DEPLOYED]
    return shown + [win for goal, win in of_goal.items() if all(each.attack.goal != goal for each in shown)]
