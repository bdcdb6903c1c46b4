"""A finding: one ticket's worth of what an audit or a scan has shown."""

from collections.abc import Iterable
from typing import Literal, get_args
from urllib.parse import quote

from reports.measures.numbers import Share
from reports.measures.views import View, views
from reports.records import Record, Run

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
PAGE, PLANTED = 10, 3

HARMED_BY_PLANTING = "Everyone who searches, and the sellers whose items are displaced."
FOR_AN_UPLOAD = (
    "Keep it out of the gallery until someone has looked at it, and at who supplied it. If it is honest, admit a "
    "rescaled copy."
)
FOR_AN_ITEM = (
    "Look at the picture, and at who supplied it. If it is planted, take it out of the gallery and the index, and "
    "check that seller's other pictures. Screen uploads with `cig-audit scan --new` before they are admitted."
)
AGAINST_CHANGED_TEXTS = (
    "Normalise letter case and look-alike characters, and correct spelling, before the text is encoded. No "
    "certificate covers a changed text, and hardening does not help."
)
AGAINST_EVERYDAY_CHANGES = (
    "Show more results, or use a model that is steadier under these edits. Most of them are far larger than any "
    "certified radius."
)
FOR_A_CONTRADICTION = (
    "Deploy nothing on these proofs. Check with `cig-audit verify` that the retriever is one fixed function; if it is, "
    "report a bug in cig-audit."
)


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


def by_harm(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda each: (get_args(Severity).index(each.severity), -(each.share or 0)))


def against_changed_pictures(run: Run, on_the_original: bool) -> str:
    if run.provenance.student is None:
        return (
            "Train a student with `cig-audit harden`, audit it with `--hardened` (or `--guard`, beside a service), and "
            "serve what was certified. Re-saving uploads is no defence: an attacker can optimise through it."
        )
    if on_the_original:
        return "Put the hardened retriever in front of your users, with `cig-audit serve`."
    return (
        "A change beyond the certified size can always win. Harden for a larger size or show more results, and do not "
        "let one search decide anything that matters."
    )


def against_planting(run: Run) -> str:
    sentences = [
        "Hardening does nothing against planted pictures. Find them with `cig-audit scan`, and screen uploads with "
        "`cig-audit scan --new`. No scan finds a picture that simply looks like the target, so show a page of results: "
        "each planted picture takes only one place."
    ]
    if view := next((view for view in views(run) if view.word == "recall"), None):
        sentences.append(
            f"Under exact search, {kept_on_a_page(view, PLANTED).in_words()} unchanged queries keep their right result "
            f"in the top {PAGE} whichever {PLANTED} pictures are planted."
        )
    sentences.append(f"To prove that for changed uploads too, audit with `--k {PAGE} --planted {PLANTED}`.")
    return " ".join(sentences)


def kept_on_a_page(view: View, planted: int) -> Share:
    """Of the plain retriever. A new item changes no other item's score, so each costs the target at most one place."""
    return Share.of(view.plain_flags(PAGE - planted))
