"""A finding: one ticket's worth of what an audit or a scan has shown."""

from typing import Literal
from urllib.parse import quote

from reports.records import Record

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
SUSPECT_RULE = "gallery/suspect"
SUSPECT_TITLE = "A gallery item may be planted"
MOST_EVIDENCE = 20
WIDE_REACH = 0.1  # the share of queries below which a finding is one level less severe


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
