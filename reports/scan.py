"""What a scan for planted pictures found: scan.json's records, its findings, and its page."""

from collections.abc import Callable

from reports.findings import record
from reports.findings.record import OF_PLANTING, Evidence, Finding, finding_id
from reports.html import data_url, page_environment
from reports.records import Record
from reports.summary import advice

Thumbnail = Callable[[str], bytes | None]  # WebP, by id

_MOST_ITEMS, _MOST_QUERIES = 100, 8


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


class Scan(Record):
    uploads: bool  # the items are uploads that were judged against the gallery
    gallery_size: int
    probes: int
    false_alarms: float
    threshold: float
    strict_threshold: float
    signals: dict[str, str]  # the titles of those that were used
    notices: tuple[str, ...]
    items: list[ScannedItem]  # worst first

    @property
    def flagged(self) -> list[ScannedItem]:
        return [item for item in self.items if item.flagged]

    @property
    def failing(self) -> list[ScannedItem]:
        """Some of an honest gallery is always flagged, so only the strict threshold fails one."""
        return [item for item in self.flagged if self.uploads or item.beyond_strict]

    @property
    def verdict(self) -> str:
        strict = sum(item.beyond_strict for item in self.flagged)
        things = "uploads" if self.uploads else "gallery items"
        return (
            f"Flagged: {len(self.flagged):,} of {len(self.items):,} {things}, at {100 * self.false_alarms:g}% of false "
            f"alarms. Beyond the strict threshold: {strict:,}."
        )

    def findings(self) -> list[Finding]:
        return [self._finding(item) for item in self.failing]

    def _finding(self, item: ScannedItem) -> Finding:
        shown = [
            Evidence(description=f"It is in place {each.place}.", query=each.query, item=item.id)
            for each in item.captures
        ]
        reasons = [Evidence(description=reason, item=item.id) for reason in item.reasons]
        kind = "upload" if self.uploads else "gallery item"
        return Finding(
            id=finding_id(record.SUSPECT_RULE, item.id),
            rule=record.SUSPECT_RULE,
            threat="gallery",
            severity="high" if item.beyond_strict else "medium",
            title=record.SUSPECT_TITLE,
            summary=f'The {kind} "{item.id}" may be planted. {" ".join(item.reasons)}',
            harmed=record.HARMED_BY_PLANTING,
            share=len(item.captures) / self.probes if self.probes else None,
            evidence=(*reasons, *shown[: record.MOST_EVIDENCE]),
            remedy=advice.FOR_AN_UPLOAD if self.uploads else advice.FOR_AN_ITEM,
            references=OF_PLANTING,
        )


def render(scan: Scan, of_item: Thumbnail, of_query: Thumbnail) -> str:
    template = page_environment().get_template("scan.html")
    return template.render(
        scan=scan,
        shown=scan.flagged[:_MOST_ITEMS],
        most_queries=_MOST_QUERIES,
        of_item=of_item,
        of_query=of_query,
        data_url=data_url,
    )
