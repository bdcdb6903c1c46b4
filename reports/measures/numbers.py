"""Shares with their intervals, paired comparisons, and how numbers are printed."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from math import sqrt
from statistics import NormalDist, fmean, stdev

DASH = "–"


@dataclass(frozen=True)
class Share:
    count: float  # a query that is right in only some of its requests counts in part
    total: int
    untried: int = 0  # further queries, which a time limit left out. They are no result, and no part of `total`

    @classmethod
    def of(cls, kept: Iterable[float], untried: int = 0) -> "Share":
        values = list(kept)
        return cls(sum(values), len(values), untried)

    @property
    def value(self) -> float | None:
        return self.count / self.total if self.total else None

    def interval(self, confidence: float = 0.95) -> tuple[float, float]:
        """Clopper–Pearson, two-sided. It is about which queries were asked, not about the noise."""
        from statsmodels.stats.proportion import proportion_confint

        if not self.total:
            return 0.0, 1.0
        low, high = proportion_confint(self.count, self.total, 1 - confidence, method="beta")
        return float(low), float(high)

    def __str__(self) -> str:
        """Rounded down, so that 100% means all."""
        return f"{1000 * self.count // self.total / 10:g}%" if self.total else DASH

    def with_interval(self) -> str:
        low, high = self.interval()
        figure = f"{self} ({100 * low:.0f}–{100 * high:.0f})" if self.total else DASH
        return figure + not_tried(self.untried)

    def in_words(self) -> str:
        return f"{10 * self.count // 1 / 10:,.10g} of {self.total:,}{not_tried(self.untried)}"


def reaching(sizes: Iterable[float], size: float) -> list[bool]:
    """Which certified sizes cover this one. A size of 0 is no certificate, so it covers nothing."""
    return [own > 0 and own >= size for own in sizes]


def not_tried(count: int) -> str:
    """To follow a figure or a label."""
    return f" ({count:,} not tried)" if count else ""


def floor(radius: float) -> str:
    """A certified radius: three significant digits, never rounded up."""
    return _rounded(radius, ROUND_FLOOR)


def ceiling(radius: float) -> str:
    """A breaking radius, never rounded down."""
    return _rounded(radius, ROUND_CEILING)


def _rounded(value: float, rounding: str) -> str:
    return format(Context(3, rounding).create_decimal(Decimal(repr(float(value)))).normalize(), "f")


def in_steps(steps: float | str) -> str:
    """Text is a figure that has been rounded already."""
    text = steps if isinstance(steps, str) else f"{steps:g}"
    return "1 step" if text == "1" else f"{text} steps"


def counted(count: int, one: str, several: str = "") -> str:
    return f"1 {one}" if count == 1 else f"{count:,} {several or one + 's'}"


def listed(names: Sequence[str], most: int = 30) -> str:
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


@dataclass(frozen=True)
class Change:
    """The mean of each query's change from one condition to another, with a 95% interval."""

    mean: float
    low: float
    high: float
    rose: int
    fell: int

    @classmethod
    def of_values(cls, before: Sequence[float], after: Sequence[float]) -> "Change | None":
        """With the paired t interval, which takes two queries."""
        from scipy.special import stdtrit

        changes = [new - old for old, new in zip(before, after, strict=True)]
        if len(changes) < 2:
            return None
        mean = fmean(changes)
        reach = float(stdtrit(len(changes) - 1, 0.975)) * stdev(changes) / sqrt(len(changes))
        return cls(mean, mean - reach, mean + reach, sum(c > 0 for c in changes), sum(c < 0 for c in changes))

    @classmethod
    def of_flags(cls, before: Sequence[float], after: Sequence[float]) -> "Change":
        """Of a share, in which a query may count in part. Agresti and Min's interval adds half a query to each of the
        four outcomes, so it has a width even where no query changed."""
        changes = [new - old for old, new in zip(before, after, strict=True)]
        total = len(changes) + 2
        centre = sum(changes) / total
        reach = NormalDist().inv_cdf(0.975) * sqrt(sum(c * c for c in changes) + 1 - total * centre**2) / total
        mean = sum(changes) / max(1, len(changes))
        low, high = max(-1.0, centre - reach), min(1.0, centre + reach)
        return cls(mean, low, high, sum(c > 0 for c in changes), sum(c < 0 for c in changes))

    @property
    def direction(self) -> int:
        """1 or −1 where more queries rose, or fell, than chance explains by the exact sign test at 5%. Otherwise 0."""
        if self.low > 0 and _p(self.rose, self.fell) <= 0.025:
            return 1
        return -1 if self.high < 0 and _p(self.fell, self.rose) <= 0.025 else 0

    def in_points(self) -> str:
        """For a share."""
        mean, low, high = (_signed(round(100 * each, 1)) for each in (self.mean, self.low, self.high))
        return f"{mean} points ({low} to {high}); {self.rose} rose, {self.fell} fell"

    def __str__(self) -> str:
        mean, low, high = (_signed(float(f"{each:.2g}")) for each in (self.mean, self.low, self.high))
        return f"{mean} ({low} to {high}); {self.rose} rose, {self.fell} fell"


def _signed(value: float) -> str:
    return f"{Decimal(repr(value)).normalize():+f}".replace("-", "−") if value else "0"


class Paired:
    """McNemar's test of whether more queries got worse than better."""

    def __init__(self, before: Mapping[str, bool], after: Mapping[str, bool], significance: float) -> None:
        self.worse = tuple(name for name in before if before[name] and not after[name])
        self.better = sum(after[name] and not before[name] for name in before)
        self.at_stake = sum(before.values())  # the queries that were certified before, and so could get worse
        self.significance = significance
        self.p = _p(len(self.worse), self.better)

    @property
    def detectable(self) -> int | None:
        """The smallest net loss of queries that would have failed; None if no loss could."""
        possible = range(self.better + 1, self.at_stake + 1)
        return next((count - self.better for count in possible if _p(count, self.better) <= self.significance), None)

    @property
    def could_detect_a_pure_loss(self) -> bool:
        return _p(self.at_stake, 0) <= self.significance


def _p(worse: int, better: int) -> float:
    """The exact test is the binomial one on the queries that changed. statsmodels' `mcnemar` is only two-sided."""
    from statsmodels.stats.proportion import binom_test

    return float(binom_test(worse, worse + better, 0.5, alternative="larger"))
