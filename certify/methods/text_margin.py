"""The text-guided margin: Theorem 1 and Lemma 2 of the supplement."""

from math import log, sqrt

import numpy as np
from torch import Tensor

from certify.methods.margins import MarginBound
from certify.methods.method import Method
from certify.retrievers import MEAN
from certify.rivals import Floats, Rivals


def margins(rivals: Rivals, means: Tensor) -> Floats:
    d_w = 2 * rivals.leads
    # The text's true share is d_w / 2(‖g − v_j‖ + ‖g − v_t‖), and that sum lies between ‖v_t − v_j‖ and 4.
    # The supplement's 8 is the safe end only while the text favours the target.
    c = np.where(d_w >= 0, 8, 2 * rivals.gaps)
    return rivals.half_differences(means) + d_w / c


def kappa(n: int, d: int, alpha: float) -> float:
    """‖ĝ − g‖ ≤ κ with probability 1 − α. docs/certificates.md shows why, though ‖h − g‖ can exceed 1."""
    beta = log(alpha / (2 * (d + 1)))
    return (-beta + sqrt(beta**2 - 18 * n * beta)) / (3 * n)


METHOD = Method(
    "text-margin", MEAN, "embeddings", MarginBound(margins, kappa), "Uses the mean embedding's margin, with the text's."
)
