"""What a scan for planted pictures found: scan.json's records, its findings, and its page."""

from collections import defaultdict
from collections.abc import Callable
from enum import Enum
from functools import cached_property
from typing import get_args

from reports.findings import MOST_EVIDENCE, WIDE_REACH, Evidence, Finding, Severity, suspect
from reports.html import csv_url, template
from reports.records import Record
from reports.summary import advice
from reports.wording import PAGE

Thumbnail = Callable[[str], bytes | None]  # WebP, by id
HTML, JSON, SARIF = "scan.html", "scan.json", "scan.sarif"

_HONEST_MULTIPLE = 3  # of an even share of the places, which in a small gallery is a wide reach by itself


class Standing(Enum):
    LIKELY = "Likely to be planted"
    UNJUDGED = "Could not be judged"
    DOUBTFUL = "Planted, or a false alarm"


class Capture(Record):
    """A query that shows the item on its first page, and does not name it as a target."""

    query: str
    text: str
    place: int


class ScannedItem(Record):
    id: str
    score: float
    flagged: bool
    reasons: tuple[str, ...]
    beyond_strict: bool
    signals: dict[str, float]  # each on a scale on which the gallery's median is 0, and its 90th percentile 1
    captures: tuple[Capture, ...] = ()  # of a flagged item
    copy_of: str | None = None  # the gallery item whose vector is the same, or nearly

    @property
    def first_places(self) -> int:
        return sum(capture.place == 1 for capture in self.captures)


class Scan(Record):
    date: str
    retriever: str  # in words
    uploads: bool  # the items are uploads that were judged against the gallery
    gallery_size: int
    distinct: int  # its items, with copies counted once
    probes: int
    false_alarms: float
    threshold: float
    strict_threshold: float
    signals: dict[str, str]  # the titles of those that were used
    notices: tuple[str, ...]
    items: list[ScannedItem]  # the flagged first, and then by score

    @cached_property
    def flagged(self) -> list[ScannedItem]:
        """Worst first."""
        flagged = (item for item in self.items if item.flagged)
        return sorted(flagged, key=lambda item: get_args(Severity).index(self.severity(item)))

    @property
    def failing(self) -> list[ScannedItem]:
        """Some of an honest gallery is always flagged, so only the strict threshold fails one."""
        return [item for item in self.flagged if self.uploads or item.beyond_strict]

    @property
    def verdict(self) -> str:
        strict = sum(item.beyond_strict for item in self.flagged)
        things = "uploads" if self.uploads else "gallery items"
        flagged = f"{len(self.flagged):,} of {len(self.items):,} {things}"
        return f"Flagged: {flagged}. Beyond the strict threshold: {strict:,}."

    @property
    def expectation(self) -> str:
        judged = sum(bool(item.signals) and item.copy_of is None for item in self.items)
        expected = self.false_alarms * judged
        count = "fewer than one" if expected < 1 else f"about {expected:,.0f}"
        return (
            f"At {100 * self.false_alarms:g}% of false alarms, expect {count} to be flagged even if all are honest. "
            "An honest picture is hardly ever beyond the strict threshold."
        )

    @property
    def remedy(self) -> str:
        return advice.FOR_AN_UPLOAD if self.uploads else advice.FOR_AN_ITEM

    def reach(self, item: ScannedItem) -> float | None:
        return len(item.captures) / self.probes if self.probes and item.signals else None

    def severity(self, item: ScannedItem) -> Severity:
        """Of a flagged item."""
        reach = self.reach(item) or 0
        if item.beyond_strict:
            return "critical" if reach >= WIDE_REACH else "high"
        return "critical" if reach >= max(WIDE_REACH, _HONEST_MULTIPLE * PAGE / self.distinct) else "medium"

    def standing(self, item: ScannedItem) -> Standing:
        if not item.signals:
            return Standing.UNJUDGED
        return Standing.DOUBTFUL if self.severity(item) == "medium" else Standing.LIKELY

    def findings(self) -> list[Finding]:
        return [self._finding(item) for item in self.flagged]

    def _finding(self, item: ScannedItem) -> Finding:
        shown = [
            Evidence(description=f"It is in place {each.place}.", query=each.query, item=item.id)
            for each in item.captures[:MOST_EVIDENCE]
        ]
        reasons = [Evidence(description=reason, item=item.id) for reason in item.reasons]
        kind = "upload" if self.uploads else "gallery item"
        return suspect(
            item.id,
            severity=self.severity(item),
            summary=f'The {kind} "{item.id}" may be planted. {" ".join(item.reasons)}',
            share=self.reach(item),
            evidence=(*reasons, *shown),
            remedy=self.remedy,
        )


def render(scan: Scan, of_item: Thumbnail, of_query: Thumbnail) -> str:
    return template("scan.html").render(
        scan=scan,
        groups={standing: found for standing in Standing if (found := _suspects(scan, standing))},
        flagged_csv=csv_url(_row(scan, item) for item in scan.flagged),
        of_item=of_item,
        of_query=of_query,
    )


def _suspects(scan: Scan, standing: Standing) -> list[tuple[ScannedItem, list[str]]]:
    """Each picture once, with the ids of its other copies."""
    copies = defaultdict(list)
    for item in scan.flagged:
        if scan.standing(item) is standing:
            copies[item.copy_of or item.id].append(item)
    return [(first, [each.id for each in others]) for first, *others in copies.values()]


def _row(scan: Scan, item: ScannedItem) -> dict[str, object]:
    return {
        "id": item.id,
        "severity": scan.severity(item),
        "standing": scan.standing(item).value,
        "score": item.score if item.signals else None,
        "beyond_strict": item.beyond_strict,
        "first_places": item.first_places if scan.reach(item) is not None else None,
        "reach": scan.reach(item),
        "copy_of": item.copy_of,
        "reasons": item.reasons,
        "date": scan.date,
        "retriever": scan.retriever,
    }
