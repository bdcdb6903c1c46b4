"""Shares with their intervals, paired comparisons, and how numbers are printed."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal

DASH = "–"


@dataclass(frozen=True)
class Share:
    count: float  # a query that is right in only some of its requests counts in part
    total: int

    @classmethod
    def of(cls, flags: Iterable[bool]) -> "Share":
        values = list(flags)
        return cls(sum(values), len(values))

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
        return f"{self} ({100 * low:.0f}–{100 * high:.0f})" if self.total else DASH

    def in_words(self) -> str:
        return f"{10 * self.count // 1 / 10:,.10g} of {self.total:,}"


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
class Paired:
    worse: tuple[str, ...]
    better: int
    at_stake: int  # the queries that were certified before, and so could get worse
    significance: float

    @classmethod
    def of(cls, before: Mapping[str, bool], after: Mapping[str, bool], significance: float) -> "Paired":
        worse = tuple(name for name in before if before[name] and not after[name])
        better = sum(after[name] and not before[name] for name in before)
        return cls(worse, better, sum(before.values()), significance)

    @property
    def p(self) -> float:
        return _p(len(self.worse), self.better)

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
