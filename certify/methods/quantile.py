"""Our method: a confidence band on the scores along each rival's direction.

α/K for each band is enough, whatever the gallery's size. The K rivals with the smallest true radii are fixed before
sampling. If their K bands hold, K of the r_j are at most the K-th smallest true radius, so the K-th smallest r_j is
too.
"""

from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from certify.band import Band, band
from certify.evidence import Evidence
from certify.methods.margins import retrieved_by_mean
from certify.methods.method import Claim, Method, RadiusBound
from certify.retrievers import MEAN
from certify.rivals import Floats
from cig_core.data.queries import Rows

_FIRST_BATCH_BEYOND_K = 7


def bound(evidence: Evidence, claim: Claim) -> RadiusBound:
    k, b = claim.k, band(evidence.n, claim.alpha / claim.k)
    margin = evidence.rivals.kth_smallest(evidence.mean_margins, k)
    lower = _kth_smallest(_LowerMargin(b), evidence, b, k)
    rho = _kth_smallest(_Radius(b), evidence, b, k) if lower > 0 else 0.0
    return RadiusBound(rho, margin, lower, retrieved_by_mean(evidence, k))


@dataclass(frozen=True)
class _Test:
    """A rival passes if L(ρ) − τ > level."""

    rho: float
    level: float


class _Quantity(Protocol):
    """Something that each rival has, and that grows with its scores."""

    def of(self, scores: Floats, tau: Floats) -> Floats: ...

    def at_least(self, value: float) -> _Test:
        """A test that only rivals with this much or more can pass."""


@dataclass(frozen=True)
class _LowerMargin:
    band: Band

    def of(self, scores: Floats, tau: Floats) -> Floats:
        return self.band.lower_mean(scores, 0) - tau

    def at_least(self, value: float) -> _Test:
        return _Test(rho=0, level=value)


@dataclass(frozen=True)
class _Radius:
    band: Band

    def of(self, scores: Floats, tau: Floats) -> Floats:
        return self.band.largest_rho(scores, tau)

    def at_least(self, value: float) -> _Test:
        return _Test(rho=value, level=0)


def _kth_smallest(quantity: _Quantity, evidence: Evidence, b: Band, k: int) -> float:
    """The K-th smallest `quantity` among the rivals, exactly as if every one had been computed.

    Rivals proved to be at or above the K-th smallest so far cannot change the result, and are dropped: most by their
    mean and deviation alone, the next by float32 scores. Only the rest are sorted in float64.
    """
    rivals = evidence.rivals
    pending = np.argsort(evidence.mean_margins)  # likely ones first, to bring the K-th smallest down early
    computed, kth = np.empty(0), np.inf
    size = min(k + _FIRST_BATCH_BEYOND_K, evidence.step)
    while len(pending):
        batch, pending, size = pending[:size], pending[size:], evidence.step
        if np.isfinite(kth):
            batch = evidence.screen(batch, b.ranks, partial(_pass_by_scores, quantity.at_least(kth), evidence, b))
        if not len(batch):
            continue
        computed = np.append(computed, quantity.of(evidence.order_statistics(batch, b.ranks), rivals.tau[batch]))
        before, kth = kth, rivals.kth_smallest(computed, k)
        if kth < before:
            pending = pending[~_pass_by_moments(quantity.at_least(kth), evidence, b, pending)]
    return rivals.kth_smallest(computed, k)


def _pass_by_scores(test: _Test, evidence: Evidence, b: Band, which: Rows, scores: Floats) -> NDArray[np.bool_]:
    return b.lower_mean(scores, test.rho) - evidence.rivals.tau[which] > test.level


def _pass_by_moments(test: _Test, evidence: Evidence, b: Band, which: Rows) -> NDArray[np.bool_]:
    tau = evidence.rivals.tau[which]
    means, deviations = evidence.mean_margins[which] + tau, evidence.deviations[which]
    return b.lower_mean_by_moments(means, deviations, test.rho) - tau > test.level


METHOD = Method("quantile", MEAN, "embeddings", bound, "Uses how tightly the noisy scores cluster.")
