"""What an audit or a scan has shown, as records for a ticket system. A run's are derived from it, and never stored.

A run has one for each threat, goal and kind of retriever against which some attack won."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, get_args
from urllib.parse import quote

from reports.measures.attacks import Trial, Win, all_trials
from reports.measures.frequent_winners import FrequentWinner, frequent_winners
from reports.measures.numbers import counted
from reports.measures.views import views
from reports.records import AttackRecord, Record, Run
from reports.summary import advice
from reports.wording import THREATS, capital, change_size, loss_in_words, threat_words

Severity = Literal["critical", "high", "medium", "low"]

# Of MITRE ATLAS, and of OWASP's Top 10 for LLM Applications.
REFERENCES = {
    "AML.T0015": "MITRE ATLAS: Evade AI Model",
    "AML.T0043": "MITRE ATLAS: Craft Adversarial Data",
    "AML.T0043.000": "MITRE ATLAS: Craft Adversarial Data, White-Box Optimization",
    "AML.T0043.001": "MITRE ATLAS: Craft Adversarial Data, Black-Box Optimization",
    "AML.T0043.002": "MITRE ATLAS: Craft Adversarial Data, Black-Box Transfer",
    "AML.T0070": "MITRE ATLAS: RAG Poisoning",
    "LLM09:2026": "OWASP Top 10 for LLM Applications 2026: Vector and Embedding Weaknesses",
    "LLM08:2025": "OWASP Top 10 for LLM Applications 2025: Vector and Embedding Weaknesses",
}
OF_PLANTING = ("AML.T0070", "LLM09:2026", "LLM08:2025")
MOST_EVIDENCE = 20
WIDE_REACH = 0.1  # the share of queries below which a finding is one level less severe

_SEVERITIES: tuple[Severity, ...] = get_args(Severity)
_OF_CHANGED_QUERIES = ("AML.T0015", "AML.T0043")
_BY_ACCESS = {"white-box": "AML.T0043.000", "ranks": "AML.T0043.001", "transfer": "AML.T0043.002"}
_AT_WORST: dict[str, Severity] = {"gallery": "high", "text": "low"}  # by threat; any other is medium
_EFFECTS = {
    "evict": "push the wanted result out",
    "promote": "bring a chosen item in",
    "live-offset": "push the wanted result out where the offset is recomputed",
    "hub": "come into the results",
}


class Evidence(Record):
    description: str
    query: str | None = None
    item: str | None = None  # of the gallery
    file: str | None = None  # in the run's folder


class Finding(Record):
    id: str  # made only of what it is about, so that a later run gives the same
    rule: str  # the kind of finding, with which its id starts
    threat: str
    severity: Severity
    title: str  # of the kind
    summary: str
    harmed: str  # who
    share: float | None  # of the queries that were tried, those that it affects
    evidence: tuple[Evidence, ...]
    remedy: str
    references: tuple[str, ...]


def finding_id(rule: str, subject: str) -> str:
    return f"{rule}/{quote(subject)}"


def suspect(item: str, **found: Any) -> Finding:
    """A gallery item or an upload that may be planted, whether an audit or a scan came upon it."""
    rule, title = "gallery/suspect", "A gallery item may be planted"
    found |= {"threat": "gallery", "harmed": THREATS["gallery"].harmed, "references": OF_PLANTING}
    return Finding(id=finding_id(rule, item), rule=rule, title=title, **found)


class Shown(NamedTuple):
    """A finding, and the wins whose pictures show it."""

    finding: Finding
    wins: Sequence[Win] = ()


def findings_of(run: Run) -> list[Finding]:
    """Worst first. An attack that failed says nothing, and gives no finding."""
    return [each.finding for each in with_their_wins(run)]


def with_their_wins(run: Run) -> list[Shown]:
    won = [trial for view in views(run) for trial in all_trials(view) if any(trial.wins())]
    groups: dict[tuple[str, str, str], list[Trial]] = defaultdict(list)
    for trial in won:
        groups[trial.threat, trial.goal, trial.retriever.kind].append(trial)
    found = [*_of_contradictions(run, won), *(Shown(_of_a_suspect(each)) for each in frequent_winners(run))]
    found += [_of_a_users_bound(name, attacks, won) for name, attacks in run.contradicted_bounds.items()]
    found += [_of_attacks(trials) for _, trials in sorted(groups.items())]
    return sorted(found, key=lambda each: (_SEVERITIES.index(each.finding.severity), -(each.finding.share or 0)))


def _as_wins(attacks: Sequence[AttackRecord], trials: Sequence[Trial]) -> list[Win]:
    return [
        Win(trial.size(attack) or 0.0, result, attack, trial)
        for trial in trials
        for result, rows in zip(trial.view.results, trial.rows, strict=True)
        for attack in rows
        if attack in attacks
    ]


def _of_contradictions(run: Run, trials: Sequence[Trial]) -> Iterator[Shown]:
    for threat in sorted({attack.threat for attack in run.contradictions}):
        attacks = [attack for attack in run.contradictions if attack.threat == threat]
        evidence = [
            Evidence(description=f"It beat {', '.join(each.contradicts)}.", query=each.query, file=each.file)
            for each in attacks
        ]
        finding = Finding(
            id=finding_id("certificate/contradicted", threat),
            rule="certificate/contradicted",
            threat=threat,
            severity="critical",
            title="An attack won inside a certified size",
            summary=f"{counted(len(attacks), 'attack')} won inside a certified size, so no certificate here holds.",
            harmed="Everyone who relies on this run's certificates.",
            share=1.0,
            evidence=tuple(evidence[:MOST_EVIDENCE]),
            remedy=advice.FOR_A_CONTRADICTION,
            references=_references(threat, attacks),
        )
        yield Shown(finding, _as_wins(attacks, trials))


def _of_a_users_bound(name: str, attacks: Sequence[AttackRecord], trials: Sequence[Trial]) -> Shown:
    wins = _as_wins(attacks, trials)
    finding = Finding(
        id=finding_id("bound/contradicted", name),
        rule="bound/contradicted",
        threat="pixels",
        severity="low",  # it says nothing against the retriever
        title=f"Your bound {name} claims too much",
        summary=f"{counted(len(attacks), 'attack')} won inside its radius. The other certificates do not rest on it.",
        harmed="Whoever relies on that bound.",
        share=None,
        evidence=tuple(map(_evidence, wins[:MOST_EVIDENCE])),
        remedy="Each picture below lies inside the radius that the bound gave, and loses the target. Check its proof.",
        references=(),
    )
    return Shown(finding, wins)


def _of_a_suspect(winner: FrequentWinner) -> Finding:
    evidence = [Evidence(description="It came first.", query=query, item=winner.item) for query in winner.wins]
    return suspect(
        winner.item,
        severity="critical" if len(winner.wins) >= WIDE_REACH * winner.queries else "high",
        summary=winner.warning,
        share=len(winner.wins) / winner.queries,
        evidence=tuple(evidence[:MOST_EVIDENCE]),
        remedy=f"{advice.FOR_AN_ITEM} {advice.REMEDIES['gallery']}",
    )


def _of_attacks(trials: Sequence[Trial]) -> Shown:
    """It speaks of the longest list that was broken, which is the most that was shown."""
    worst = max(trials, key=lambda trial: (trial.lost().count > 0, trial.k, trial.lost().value or 0))
    words = threat_words(worst.threat)
    rule = f"{worst.threat}/{worst.goal}"
    wins = sorted(worst.wins(), key=lambda win: (win.size, not win.attack.held_out, win.attack.change_radius or 0))
    broken = [attack for trial in trials for attack in trial.records() if attack.outcome == "broken"]
    finding = Finding(
        id=finding_id(rule, worst.retriever.kind),
        rule=rule,
        threat=worst.threat,
        severity=_severity(worst),
        title=f"{capital(words.changes)} {_EFFECTS[worst.goal]}",
        summary=" ".join(_summary(worst, wins)),
        harmed=words.harmed,
        share=worst.lost().value,
        evidence=tuple(map(_evidence, wins[:MOST_EVIDENCE])),
        remedy=advice.remedy(worst),
        references=_references(worst.threat, broken),
    )
    return Shown(finding, wins)


def _severity(trial: Trial) -> Severity:
    at_worst = "critical" if trial.goal == "hub" else _AT_WORST.get(trial.threat, "medium")
    share = trial.lost().value
    if not share or trial.retriever not in trial.view.deployed or at_worst == "low":
        return "low"
    return at_worst if share >= WIDE_REACH else _SEVERITIES[_SEVERITIES.index(at_worst) + 1]


def _summary(trial: Trial, wins: Sequence[Win]) -> Iterator[str]:
    yield loss_in_words(trial)
    least = trial.budget_of(min((win.size for win in wins if win.result.query.attacked), default=0))
    if trial.goal != "hub" and 0 < (at_least := trial.broken(least)).count < trial.lost().count:
        yield f"With {change_size(trial, least)}, it did so for {at_least.in_words()}."
    if trial.retriever not in trial.view.deployed:
        yield "That retriever is not the one deployed."


def _evidence(win: Win) -> Evidence:
    attack = win.attack
    parts = [] if attack.norm == "none" else [change_size(win.trial, win.size)]
    if attack.description:
        parts.append(attack.description)
    if attack.text is not None:
        parts.append(f"the text became “{attack.text}”")
    return Evidence(description=f"At K = {attack.k}: {'; '.join(parts)}.", query=attack.query, file=attack.file)


def _references(threat: str, wins: Sequence[AttackRecord]) -> tuple[str, ...]:
    if threat == "gallery":
        return OF_PLANTING
    ways = sorted({_BY_ACCESS[attack.access] for attack in wins if attack.access in _BY_ACCESS})
    return (*_OF_CHANGED_QUERIES, *ways) if ways else ()
