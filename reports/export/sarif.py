"""Findings as a SARIF 2.1.0 log, which ticket systems and code-scanning services import."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

from reports.details.provenance import without_folders
from reports.findings import findings_of
from reports.findings.record import REFERENCES, Evidence, Finding
from reports.records import Run
from reports.summary.cautions import why_void

SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"

_LEVELS = {"critical": "error", "high": "error", "medium": "warning", "low": "note"}
_SCORES = {"critical": "9.5", "high": "8.0", "medium": "5.5", "low": "2.0"}  # within GitHub's band of the same name


@dataclass(frozen=True)
class Source:
    """One audit or scan. A ticket system closes what a later log lacks, so it must know of one that did not finish."""

    name: str
    findings: Sequence[Finding]
    file: str  # that holds the findings, in the same folder as their evidence
    problem: str | None = None


def source_of(run: Run) -> Source:
    problem = why_void(run) or (f"{len(run.failed):,} of the queries failed." if run.failed else None)
    return Source(run.name, findings_of(run), "results.json", problem and without_folders(problem))


def as_sarif(sources: Sequence[Source]) -> str:
    log = {"$schema": SCHEMA, "version": "2.1.0", "runs": [_run(source) for source in sources]}
    return json.dumps(log, indent=1, ensure_ascii=False, allow_nan=False)


def _run(source: Source) -> dict[str, Any]:
    worst_of_rule: dict[str, Finding] = {}
    for finding in source.findings:
        worst_of_rule.setdefault(finding.rule, finding)
    rules = [_rule(finding) for finding in worst_of_rule.values()]
    invocation: dict[str, Any] = {"executionSuccessful": source.problem is None}
    if source.problem:
        invocation["toolExecutionNotifications"] = [{"level": "error", "message": _message(source.problem)}]
    return {
        "tool": {"driver": {"name": "cig-audit", "version": version("cig-audit"), "rules": rules}},
        "automationDetails": {"id": f"cig-audit/{quote(source.name, safe='')}/"},
        "invocations": [invocation],
        "results": [_result(finding, source.file) for finding in source.findings],
    }


def _rule(finding: Finding) -> dict[str, Any]:
    named = "".join(f"\n{name}: {REFERENCES[name]}" for name in finding.references)
    return {
        "id": finding.rule,
        "shortDescription": {"text": finding.title},
        "fullDescription": {"text": f"{finding.title}. Who is harmed: {finding.harmed}"},
        "help": {"text": finding.remedy + named},
        "properties": {"tags": ["security", *finding.references], "security-severity": _SCORES[finding.severity]},
    }


def _result(finding: Finding, fallback: str) -> dict[str, Any]:
    file = next((each.file for each in finding.evidence if each.file), fallback)
    return {
        "ruleId": finding.rule,
        "level": _LEVELS[finding.severity],
        "message": _message(f"{finding.summary} {finding.remedy}"),
        "locations": [_location(file)],
        "relatedLocations": [_related(number, each, fallback) for number, each in enumerate(finding.evidence)],
        "fingerprints": {"findingId/v1": finding.id},
        "partialFingerprints": {"findingId/v1": finding.id},
        "properties": finding.model_dump(mode="json", include={"id", "threat", "severity", "harmed", "references"}),
    }


def _related(number: int, evidence: Evidence, fallback: str) -> dict[str, Any]:
    text = evidence.description if evidence.query is None else f'Query "{evidence.query}". {evidence.description}'
    return {"id": number, **_location(evidence.file or fallback), "message": _message(text)}


def _location(file: str) -> dict[str, Any]:
    return {"physicalLocation": {"artifactLocation": {"uri": quote(file)}}}


def _message(text: str) -> dict[str, str]:
    """In a message, square brackets make a link and braces a placeholder, and users' names may hold either."""
    return {"text": text.translate(str.maketrans({"[": r"\[", "]": r"\]", "{": "{{", "}": "}}"}))}
