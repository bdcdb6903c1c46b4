"""The text-guided margin: Theorem 1 and Lemma 2 of the supplement."""

from math import log, sqrt

import numpy as np

from certify.evidence import Evidence
from certify.methods.margins import from_margins
from certify.methods.method import Claim, Method, RadiusBound
from certify.retrievers import MEAN


def bound(evidence: Evidence, claim: Claim) -> RadiusBound:
    rivals, n = evidence.rivals, evidence.n
    d_w = 2 * rivals.leads
    # The text's true share is d_w / 2(‖g − v_j‖ + ‖g − v_t‖), and that sum lies between ‖v_t − v_j‖ and 4.
    # The supplement's 8 is the safe end only while the text favours the target.
    c = np.where(d_w >= 0, 8, 2 * rivals.gaps)
    # ‖ĝ − g‖ ≤ κ with probability 1 − α. docs/certificates.md shows why, though ‖h − g‖ can exceed 1.
    beta = log(claim.alpha / (2 * (evidence.d + 1)))
    kappa = (-beta + sqrt(beta**2 - 18 * n * beta)) / (3 * n)
    return from_margins(evidence, claim.k, rivals.half_differences(evidence.mean) + d_w / c, kappa)


METHOD = Method("text-margin", MEAN, "embeddings", bound, "Uses the mean embedding's margin, with the text's.")
