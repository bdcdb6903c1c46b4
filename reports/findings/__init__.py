"""What an audit has shown, as records for a ticket system. They are derived from a run, and never stored."""

from reports.findings import record
from reports.findings.of_attacks import of_attacks, of_contradictions
from reports.findings.record import Evidence, Finding, by_harm, finding_id
from reports.measures.frequent_winners import FrequentWinner, frequent_winners
from reports.records import Run
from reports.summary import advice


def findings_of(run: Run) -> list[Finding]:
    """Worst first. An attack that failed proves nothing, and gives no finding."""
    suspects = [_suspect(run, winner) for winner in frequent_winners(run)]
    return by_harm([*of_contradictions(run), *suspects, *of_attacks(run)])


def _suspect(run: Run, winner: FrequentWinner) -> Finding:
    evidence = [Evidence(description="It came first.", query=query, item=winner.item) for query in winner.wins]
    return Finding(
        id=finding_id(record.SUSPECT_RULE, winner.item),
        rule=record.SUSPECT_RULE,
        threat="gallery",
        severity="high",
        title=record.SUSPECT_TITLE,
        summary=winner.warning,
        harmed=record.HARMED_BY_PLANTING,
        share=len(winner.wins) / winner.queries,
        evidence=tuple(evidence[: record.MOST_EVIDENCE]),
        remedy=f"{advice.FOR_AN_ITEM} {advice.against_planting(run)}",
        references=record.OF_PLANTING,
    )
