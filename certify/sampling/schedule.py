"""At which sample counts a query is certified, and when sampling may stop."""

from dataclasses import dataclass
from math import sqrt

_FIRST_LOOK = 64
_DOUBT = 1.0  # standard errors by which a forecast must fall short before a query is given up


def checkpoints(n: int) -> list[int]:
    """10, 20, 50, 100, … below n, then n. Only n is the result; the rest draw the abstention curve."""
    steps = (digit * 10**power for power in range(1, len(str(n))) for digit in (1, 2, 5))
    return [*(step for step in steps if step < n), n]


@dataclass(frozen=True)
class EarlyStop:
    """Decides only "is the radius at least ρσ?". α is shared among the looks in advance, so the bounds at all looks
    hold together, and any rule for stopping is sound. Giving up can only lose certificates."""

    rho: float
    budget: int

    @property
    def looks(self) -> list[int]:
        doubling = (_FIRST_LOOK << i for i in range(self.budget.bit_length()))
        return [*(n for n in doubling if n < self.budget), self.budget]

    def alpha(self, total: float) -> float:
        return total / len(self.looks)

    def hopeless(self, forecast: float, n: int) -> bool:
        """`forecast` is the ρ that the whole budget would give if it only repeated the n samples so far."""
        return forecast + _DOUBT / sqrt(n) < self.rho
