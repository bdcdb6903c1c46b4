"""What the margin methods would certify with more samples. No certificate, count or gate reads this module."""

from collections.abc import Callable
from dataclasses import dataclass

from reports.measures.numbers import reaching
from reports.measures.views import SmoothingKey, View
from reports.records import EstimateRecord


@dataclass(frozen=True)
class Projected:
    """A count of queries, and its range if each margin may lie anywhere in its own 95% interval."""

    count: int
    low: int
    high: int
    total: int

    def __str__(self) -> str:
        return f"{self.count} ({self.low}–{self.high})"


@dataclass(frozen=True)
class Projection:
    """The estimates of one method at one n."""

    n: int
    rows: list[EstimateRecord]
    total: int  # queries. One that failed has no row

    def certified(self, radius: float = 0) -> Projected:
        likely = sum(reaching((row.radius for row in self.rows), radius))
        low = sum(reaching((row.radius_low for row in self.rows), radius))
        high = sum(reaching((row.radius_high for row in self.rows), radius))
        return Projected(likely, low, high, self.total)

    def abstaining(self) -> Projected:
        """As `View.margin_abstention` counts them: a positive margin, and no radius."""

        def count(abstains: Callable[[EstimateRecord], bool]) -> int:
            return self.total - len(self.rows) + sum(map(abstains, self.rows))

        likely = count(lambda row: (row.margin or 0) > 0 and not row.radius)
        certain = count(lambda row: (row.margin_low or 0) > 0 and not row.radius_high)
        possible = count(lambda row: (row.margin_high or 0) > 0 and not row.radius_low)
        return Projected(likely, certain, possible, self.total)


def projections(view: View, smoothing: SmoothingKey, k: int, method: str) -> list[Projection]:
    """By rising n. An n counts only if every query that was sampled has an estimate there."""
    case = (view.scope, smoothing.sigma, smoothing.offset, k, method)
    by_n: dict[int, list[EstimateRecord]] = {}
    for result in view.results:
        for row in result.estimates:
            if (row.scope, row.sigma, row.offset, row.k, row.method) == case:
                by_n.setdefault(row.n, []).append(row)
    sampled = sum(row is not None for row in view.certificates(smoothing, k, method))
    total = len(view.defended.results)
    return [Projection(n, rows, total) for n, rows in sorted(by_n.items()) if len(rows) == sampled]
