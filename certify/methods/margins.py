"""What the margin methods share: a margin of the mean embedding, less an allowance that has a closed form in n."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri
from torch import Tensor

from certify.evidence import Evidence
from certify.methods.method import Claim, RadiusBound
from certify.rivals import Floats, Rivals


def shift(margin: float) -> float:
    """In units of σ, how far x must move before g can move by `margin`.

    It inverts the tight bound ‖g(x) − g(y)‖ ≤ 2(2Φ(‖x − y‖/2σ) − 1).
    """
    return float(2 * ndtri(0.5 + np.clip(margin, 0, 2) / 4))


def retrieved_by_mean(evidence: Evidence, k: int) -> bool:
    return evidence.rivals.kth_smallest(evidence.mean_margins, k) > 0


@dataclass(frozen=True)
class MarginBound:
    """It sees the samples only through their mean ĝ, so it can be estimated at an n that was never drawn."""

    margins: Callable[[Rivals, Tensor], Floats]  # (B, d) means -> (B, rivals). Each is 1-Lipschitz in the mean
    allowance: Callable[[int, int, float], float]  # n, d, α -> a bound on ‖ĝ − g‖ that holds with probability 1 − α

    def __call__(self, evidence: Evidence, claim: Claim) -> RadiusBound:
        """shift() is monotone, so the K-th smallest margin gives the K-th smallest radius."""
        margin = evidence.rivals.kth_smallest(self.margins(evidence.rivals, evidence.mean[None])[0], claim.k)
        lower = margin - self.allowance(evidence.n, evidence.d, claim.alpha)
        return RadiusBound(shift(lower), margin, lower, retrieved_by_mean(evidence, claim.k))
