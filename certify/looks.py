"""At which sample counts a query is certified, and when its sampling may stop."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import sqrt

from certify.methods.method import Claim, Method, RadiusBound
from certify.samples import Samples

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


@dataclass(frozen=True)
class Look:
    """The bounds on one claim in one scope, at one sample count."""

    scope: str
    n: int
    claim: Claim
    bounds: dict[str, RadiusBound]  # by method


def to_budget(samples: Samples, methods: Sequence[Method], claims: Sequence[Claim], n: int) -> Iterator[Look]:
    samples.draw_to(n)
    for scope, count in product(samples.targets, checkpoints(n)):
        yield from _looks(samples, scope, count, methods, claims)


def until_decided(
    samples: Samples, methods: Sequence[Method], claims: Sequence[Claim], stop: EarlyStop, decider: Method
) -> Iterator[Look]:
    """Each claim gets looks in each scope until `decider` certifies the radius, or seems unable to."""
    undecided = list(product(samples.targets, (replace(claim, alpha=stop.alpha(claim.alpha)) for claim in claims)))
    for n in stop.looks:
        if not undecided:
            return
        samples.draw_to(n)
        for scope, claim in list(undecided):
            (look,) = _looks(samples, scope, n, methods, [claim])
            yield look
            bound = look.bounds[decider.name]
            settled = n == stop.budget or (bound.retrieved and bound.rho >= stop.rho)
            if settled or stop.hopeless(decider(samples.repeated(scope, stop.budget), claim).rho, n):
                undecided.remove((scope, claim))


def _looks(samples: Samples, scope: str, n: int, methods: Sequence[Method], claims: Sequence[Claim]) -> Iterator[Look]:
    observed = samples.observed(scope, n)  # its summaries serve every claim
    for claim in claims:
        yield Look(scope, n, claim, {method.name: method(observed, claim) for method in methods})
