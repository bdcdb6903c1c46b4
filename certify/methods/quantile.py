"""Our method: a confidence band on the scores along each rival's direction.

α/K for each band is enough, whatever the gallery's size. The K rivals with the smallest true radii are fixed before
sampling. If their K bands hold, K of the r_j are at most the K-th smallest true radius, so the K-th smallest r_j is
too.
"""

from collections.abc import Callable
from dataclasses import dataclass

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
    k = claim.k
    b = band(evidence.n, claim.alpha / k)

    def lower_margin(scores: Floats, tau: Floats) -> Floats:
        return b.lower_mean(scores, 0) - tau

    lower = _kth_smallest(lower_margin, lambda least: _Test(evidence, b, level=least), evidence, b, k)
    rho = 0.0
    if lower > 0:
        rho = _kth_smallest(b.largest_rho, lambda least: _Test(evidence, b, rho=least), evidence, b, k)
    margin = evidence.rivals.kth_smallest(evidence.mean_margins, k)
    return RadiusBound(rho, margin, lower, retrieved_by_mean(evidence, k))


@dataclass(frozen=True)
class _Test:
    """A rival passes if L(ρ) − τ > level."""

    evidence: Evidence
    band: Band
    rho: float = 0.0
    level: float = 0.0

    def by_scores(self, which: Rows, scores: Floats) -> NDArray[np.bool_]:
        return self.band.lower_mean(scores, self.rho) - self.evidence.rivals.tau[which] > self.level

    def by_moments(self, which: Rows) -> NDArray[np.bool_]:
        tau = self.evidence.rivals.tau[which]
        means = self.evidence.mean_margins[which] + tau
        return self.band.lower_mean_by_moments(means, self.evidence.deviations[which], self.rho) - tau > self.level


def _kth_smallest(
    quantity: Callable[[Floats, Floats], Floats],
    at_least: Callable[[float], _Test],
    evidence: Evidence,
    b: Band,
    k: int,
) -> float:
    """The K-th smallest `quantity` among the rivals, exactly as if every one had been computed. It is a function of a
    rival's scores and τ, and only a rival that has a value or more can pass the test `at_least` of that value.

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
            batch = evidence.screen(batch, b.ranks, at_least(kth).by_scores)
        if not len(batch):
            continue
        computed = np.append(computed, quantity(evidence.order_statistics(batch, b.ranks), rivals.tau[batch]))
        before, kth = kth, rivals.kth_smallest(computed, k)
        if kth < before:
            pending = pending[~at_least(kth).by_moments(pending)]
    return rivals.kth_smallest(computed, k)


METHOD = Method("quantile", MEAN, "embeddings", bound, "Uses how tightly the noisy scores cluster.")
