"""Findings as a SARIF 2.1.0 log, which ticket systems and code-scanning services import.

GitHub reads an alert's severity from its rule, and follows an alert from run to run by its rule, its file and
`primaryLocationLineHash`. So each finding has a rule of its own, and all three depend on the finding's id alone.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

from reports.details.provenance import without_folders
from reports.findings import REFERENCES, Evidence, Finding, findings_of
from reports.records import Run
from reports.summary.cautions import why_void

SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"

_LEVELS = {"critical": "error", "high": "error", "medium": "warning", "low": "note"}
_SCORES = {"critical": "9.5", "high": "8.0", "medium": "5.5", "low": "2.0"}  # within GitHub's band of the same name
_MOST_RESULTS = 25_000  # GitHub refuses a log with more
_LONGEST_NAME = 255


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
    findings = source.findings[:_MOST_RESULTS]
    problem = source.problem
    if len(findings) < len(source.findings):
        problem = problem or f"Only the worst {_MOST_RESULTS:,} findings are here. {source.file} has them all."
    invocation: dict[str, Any] = {"executionSuccessful": problem is None}
    if problem:
        invocation["toolExecutionNotifications"] = [{"level": "error", "message": _message(problem)}]
    return {
        "tool": {"driver": {"name": "cig-audit", "version": version("cig-audit"), "rules": list(map(_rule, findings))}},
        "automationDetails": {"id": f"cig-audit/{quote(source.name, safe='')}/"},
        "invocations": [invocation],
        "results": [_result(finding, source.file) for finding in findings],
    }


def _fingerprint(finding: Finding) -> str:
    return sha256(finding.id.encode()).hexdigest()[:16]


def _rule_id(finding: Finding) -> str:
    return finding.id if len(finding.id) <= _LONGEST_NAME else f"{finding.rule}/{_fingerprint(finding)}"


def _rule(finding: Finding) -> dict[str, Any]:
    named = "".join(f"\n{name}: {REFERENCES[name]}" for name in finding.references)
    return {
        "id": _rule_id(finding),
        "name": finding.rule,
        "shortDescription": {"text": finding.title},
        "fullDescription": {"text": f"{finding.title}. Who is harmed: {finding.harmed}"},
        "help": {"text": finding.remedy + named},
        "properties": {"tags": ["security", *finding.references], "security-severity": _SCORES[finding.severity]},
    }


def _result(finding: Finding, file: str) -> dict[str, Any]:
    return {
        "ruleId": _rule_id(finding),
        "level": _LEVELS[finding.severity],
        "message": _message(f"{finding.summary} {finding.remedy}"),
        "locations": [_location(file)],
        "relatedLocations": [_related(number, each, file) for number, each in enumerate(finding.evidence)],
        "fingerprints": {"findingId/v1": finding.id},
        "partialFingerprints": {"findingId/v1": finding.id, "primaryLocationLineHash": f"{_fingerprint(finding)}:1"},
        "properties": finding.model_dump(mode="json", include={"id", "threat", "severity", "harmed", "references"}),
    }


def _related(number: int, evidence: Evidence, fallback: str) -> dict[str, Any]:
    text = evidence.description if evidence.query is None else f'Query "{evidence.query}". {evidence.description}'
    return {"id": number, **_location(evidence.file or fallback), "message": _message(text)}


def _location(file: str) -> dict[str, Any]:
    """GitHub requires a region, though a finding is about the whole file."""
    start = {"startLine": 1, "startColumn": 1, "endLine": 1, "endColumn": 2}
    return {"physicalLocation": {"artifactLocation": {"uri": quote(file)}, "region": start}}


def _message(text: str) -> dict[str, str]:
    """In a message, square brackets make a link and braces a placeholder, and users' names may hold either."""
    return {"text": text.translate(str.maketrans({"[": r"\[", "]": r"\]", "{": "{{", "}": "}}"}))}
