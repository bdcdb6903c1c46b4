"""Our method: a confidence band on the scores along each rival's direction.

α/K for each band is enough, whatever the gallery's size. The K rivals with the smallest true radii are fixed before
sampling. If their K bands hold, K of the r_j are at most the K-th smallest true radius, so the K-th smallest r_j is
too.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from certify.evidence import Evidence
from certify.methods.band import Band, band
from certify.methods.bound import Bound, retrieved_by_mean
from certify.rivals import Floats
from cig_core.data.task import Rows


def bound(evidence: Evidence, k: int, alpha: float) -> Bound:
    b = band(evidence.n, alpha / k)
    margin = evidence.rivals.kth_smallest(evidence.mean_margins, k)
    lower = _kth_smallest(evidence, b, k, lambda s, tau: b.lower_mean(s, 0) - tau, lambda bar: (0, bar))
    rho = _kth_smallest(evidence, b, k, b.largest_rho, lambda bar: (bar, 0)) if lower > 0 else 0.0
    return Bound(rho, margin, lower, retrieved_by_mean(evidence, k))


def _kth_smallest(
    evidence: Evidence,
    b: Band,
    k: int,
    value: Callable[[Floats, Floats], Floats],
    test: Callable[[float], tuple[float, float]],
) -> float:
    """The K-th smallest `value(scores, τ)` among the rivals, exactly as if every one had been computed.

    `test(bar)` gives a (ρ, level) such that L(ρ) − τ > level proves a value of at least `bar`. Rivals proved to be
    at or above the K-th smallest value so far cannot change the result, and are dropped: most by their mean and
    deviation alone, the next by float32 scores. Only the rest are sorted in float64.
    """
    rivals, tau = evidence.rivals, evidence.rivals.tau
    pending = np.argsort(evidence.mean_margins)  # likely ones first, to bring the bar down early
    values, bar, size = np.empty(0), np.inf, min(k + 7, evidence.step)

    def clears(which: Rows, scores: Floats) -> NDArray[np.bool_]:
        rho, level = test(bar)
        return b.lower_mean(scores, rho) - tau[which] > level

    while len(pending):
        which, pending = pending[:size], pending[size:]
        which = evidence.screen(which, b.ranks, clears) if np.isfinite(bar) else which
        size = evidence.step
        if not len(which):
            continue
        values = np.append(values, value(evidence.order_statistics(which, b.ranks), tau[which]))
        previous, bar = bar, rivals.kth_smallest(values, k)
        if bar < previous:
            rho, level = test(bar)
            means, deviations = evidence.mean_margins[pending] + tau[pending], evidence.deviations[pending]
            pending = pending[~(b.lower_mean_by_moments(means, deviations, rho) - tau[pending] > level)]
    return rivals.kth_smallest(values, k)
