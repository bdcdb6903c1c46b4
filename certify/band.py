"""A confidence band on a score's distribution, and what it implies for the score's mean under attack.

This is the distribution bound of Kumar et al. (2020), for a score s in [−1, 1].
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.special import betaincinv, ndtr, ndtri

from certify.rivals import Floats
from cig_core.data.queries import Rows

_LEVELS = 128
_LARGEST_RHO = 32.0
_BISECTIONS = 40


@dataclass(frozen=True)
class Band:
    """With probability 1 − α, P(s ≥ s_(i_l)) ≥ p_l for every l. `scores` below is (rivals, m): the s_(i_l)."""

    n: int
    ranks: Rows  # i_l, from 1
    z: Floats  # Φ⁻¹(p_l)

    def lower_mean(self, scores: Floats, rho: float | Floats) -> Floats:
        """L(ρ): by Neyman–Pearson, E s is at least this wherever ‖δ‖ ≤ ρσ."""
        steps = np.diff(scores, axis=1, prepend=-1.0)
        return -1 + (steps * ndtr(self.z - np.reshape(rho, (-1, 1)))).sum(axis=1)

    def largest_rho(self, scores: Floats, tau: Floats) -> Floats:
        """sup{ρ ≥ 0 : L(ρ) > τ}, from below. It is 0 where there is no such ρ."""
        low, width = np.zeros(len(scores)), _LARGEST_RHO
        for _ in range(_BISECTIONS):
            width /= 2
            low += width * (self.lower_mean(scores, low + width) > tau)
        return np.where(tau < -1, np.inf, low)

    def lower_mean_by_moments(self, means: Floats, deviations: Floats, rho: float) -> Floats:
        """A lower bound on L(ρ) that needs no sorting.

        L is −(1 − q_1) + Σ (q_l − q_(l+1)) s_(i_l), with q_l = Φ(z_l − ρ). Spreading each weight evenly over the ranks
        just below i_l can only lower it, and Cauchy–Schwarz bounds any weighted sum by the mean and the deviation.
        """
        q = ndtr(self.z - rho)
        weights, widths = q - np.append(q[1:], 0), np.diff(self.ranks, prepend=0)
        spread = np.sqrt(max(0.0, self.n * (weights**2 / widths).sum() - q[0] ** 2))
        rounding = 1e-7 * (1 + spread)  # a deviation is the root of a float64 sum
        return -(1 - q[0]) + q[0] * means - spread * deviations - rounding


@lru_cache(maxsize=256)
def band(n: int, alpha: float) -> Band:
    edge = ndtri(1 / (n + 1))
    ranks = np.unique(np.rint((n + 1) * ndtr(np.linspace(edge, -edge, _LEVELS))).clip(1, n).astype(np.intp))
    return Band(n, ranks, ndtri(betaincinv(n - ranks + 1, ranks, alpha / len(ranks))))
