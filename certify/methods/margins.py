"""The two bounds that rest on the mean embedding's margin: the supplement's text-guided one, and RetrievalGuard's."""

from collections.abc import Callable
from dataclasses import dataclass
from math import log, sqrt

import numpy as np
from scipy.special import ndtri
from torch import Tensor

from certify.evidence import Evidence
from certify.methods.method import Claim, Method, RadiusBound
from certify.retrievers import MEAN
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


def text_margins(rivals: Rivals, means: Tensor) -> Floats:
    """Theorem 1 of the supplement."""
    d_w = 2 * rivals.leads
    # The text's true share is d_w / 2(‖g − v_j‖ + ‖g − v_t‖), and that sum lies between ‖v_t − v_j‖ and 4.
    # The supplement's 8 is the safe end only while the text favours the target.
    c = np.where(d_w >= 0, 8, 2 * rivals.gaps)
    return rivals.half_differences(means) + d_w / c


def kappa(n: int, d: int, alpha: float) -> float:
    """Lemma 2: ‖ĝ − g‖ ≤ κ with probability 1 − α. docs/certificates.md shows why, though ‖h − g‖ can exceed 1."""
    beta = log(alpha / (2 * (d + 1)))
    return (-beta + sqrt(beta**2 - 18 * n * beta)) / (3 * n)


TEXT_MARGIN = Method(
    "text-margin",
    MEAN,
    "embeddings",
    MarginBound(text_margins, kappa),
    "Uses the mean embedding's margin, with the text's.",
)


def guard_margins(rivals: Rivals, means: Tensor) -> Floats:
    """RetrievalGuard (Wu, Zhang and Huang, 2022), with a fixed gallery."""
    return rivals.half_differences(means + rivals.w)


def guard_allowance(n: int, d: int, alpha: float) -> float:
    return sqrt(8 * log(4 * (d + 1) / alpha) / (3 * n))


RETRIEVALGUARD = Method(
    "retrievalguard",
    MEAN,
    "embeddings",
    MarginBound(guard_margins, guard_allowance),
    "The baseline. Uses the mean embedding's margin.",
)
