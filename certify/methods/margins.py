"""What the margin methods share: the step from a distance between embeddings to one between images."""

import numpy as np
from scipy.special import ndtri

from certify.evidence import Evidence
from certify.methods.method import RadiusBound
from certify.rivals import Floats


def shift(margin: float) -> float:
    """In units of σ, how far x must move before g can move by `margin`.

    It inverts the tight bound ‖g(x) − g(y)‖ ≤ 2(2Φ(‖x − y‖/2σ) − 1).
    """
    return float(2 * ndtri(0.5 + np.clip(margin, 0, 2) / 4))


def retrieved_by_mean(evidence: Evidence, k: int) -> bool:
    return evidence.rivals.kth_smallest(evidence.mean_margins, k) > 0


def from_margins(evidence: Evidence, k: int, margins: Floats, error: float) -> RadiusBound:
    """For margins that are 1-Lipschitz in g, where ‖ĝ − g‖ ≤ `error`. shift() is monotone, so the K-th smallest
    margin gives the K-th smallest radius."""
    margin = evidence.rivals.kth_smallest(margins, k)
    return RadiusBound(shift(margin - error), margin, margin - error, retrieved_by_mean(evidence, k))
