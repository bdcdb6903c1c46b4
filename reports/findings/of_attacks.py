"""A finding for each threat, goal and kind of retriever against which some attack won."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from reports.findings import record
from reports.findings.record import MOST_EVIDENCE, OF_PLANTING, Evidence, Finding, Severity, finding_id
from reports.measures.attacks import Trial, Trials, Win, deployed
from reports.measures.numbers import Share, ceiling, counted
from reports.measures.views import views
from reports.records import AttackRecord, Run
from reports.summary import advice

_WIDE_REACH = 0.1  # the share of queries from which one planted picture is critical
_OF_CHANGED_QUERIES = ("AML.T0015", "AML.T0043")
_BY_ACCESS = {"white-box": "AML.T0043.000", "ranks": "AML.T0043.001", "transfer": "AML.T0043.002"}
_UNITS = {"edits": "edit", "planted": "planted picture"}

_THE_SENDER = "Whoever relies on the answer to one query, such as a moderator or a filter for copies."


@dataclass(frozen=True)
class _Harm:
    cause: str  # the subject of a sentence
    harmed: str
    severity: Severity  # to a deployed retriever


_HARMS = {
    "gallery": _Harm("A planted picture", record.HARMED_BY_PLANTING, "high"),
    "upload": _Harm("A changed upload", _THE_SENDER, "medium"),
    "pixels": _Harm("A change to the model's input", _THE_SENDER, "medium"),
    "everyday": _Harm("An everyday edit", "Honest users, with no attacker at all.", "medium"),
    "text": _Harm("A changed text", "Users who mistype, and whoever relies on the answer to one query.", "low"),
}
_EFFECTS = {
    "evict": "pushes the wanted result out",
    "promote": "brings a chosen item in",
    "live-offset": "pushes the wanted result out where the offset is recomputed",
    "hub": "is shown for many queries",
}


def of_attacks(run: Run) -> Iterator[Finding]:
    groups: dict[tuple[str, str, str], list[Trial]] = defaultdict(list)
    for view in views(run):
        for trial in Trials(view).all:
            if any(trial.wins()):
                groups[trial.threat, trial.goal, trial.retriever.kind].append(trial)
    for _, trials in sorted(groups.items()):
        yield _finding(run, trials)


def of_contradictions(run: Run) -> Iterator[Finding]:
    for threat in sorted({attack.threat for attack in run.contradictions}):
        attacks = [attack for attack in run.contradictions if attack.threat == threat]
        evidence = [
            Evidence(description=f"It beat {', '.join(each.contradicts)}.", query=each.query, file=each.file)
            for each in attacks
        ]
        yield Finding(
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


def _finding(run: Run, trials: Sequence[Trial]) -> Finding:
    """It speaks of the longest list that was broken, which is the most that was shown."""
    worst = max(trials, key=lambda trial: (_lost(trial).count > 0, trial.k, _lost(trial).value or 0))
    threat, lost, kind = worst.threat, _lost(worst), worst.retriever.kind
    harm = _HARMS.get(threat) or _Harm(f"The threat “{threat}”", _THE_SENDER, "medium")
    title, rule = f"{harm.cause} {_EFFECTS[worst.goal]}", f"{threat}/{worst.goal}"
    is_deployed = worst.retriever in deployed(worst.view)
    severity = harm.severity if is_deployed else "low"
    if is_deployed and worst.goal == "hub" and (lost.value or 0) >= _WIDE_REACH:
        severity = "critical"
    wins = sorted(worst.wins(), key=lambda win: (win.size, not win.attack.held_out))
    summary = (
        f"{title}: {lost.in_words()} queries{' that it was not made for' if worst.goal == 'hub' else ''} at K = "
        f"{worst.k}, on the {kind} retriever{'' if is_deployed else ', which is not the one deployed'}."
    )
    if not lost.count:
        summary += f" It won only on {counted(len(wins), 'other query', 'other queries')}."
    return Finding(
        id=finding_id(rule, kind),
        rule=rule,
        threat=threat,
        severity=severity,
        title=title,
        summary=summary,
        harmed=harm.harmed,
        share=lost.value,
        evidence=tuple(map(_evidence, wins[:MOST_EVIDENCE])),
        remedy=advice.remedy(worst),
        references=_references(threat, [a for trial in trials for a in trial.records() if a.outcome == "broken"]),
    )


def _lost(trial: Trial) -> Share:
    if trial.goal != "hub":
        return trial.broken()
    return Share.of(attack.outcome == "broken" for attack in trial.records() if attack.held_out and not attack.weakest)


def _evidence(win: Win) -> Evidence:
    attack, size = win.attack, ceiling(float(f"{win.size:.4g}"))  # float32 adds a little to a budget
    unit = _UNITS.get(attack.norm, "step") + ("" if size == "1" else "s")
    parts = [] if attack.norm == "none" else [f"{size} {unit}{' on average' if attack.norm == 'l2' else ''}"]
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
