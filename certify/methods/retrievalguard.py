"""The baseline: RetrievalGuard (Wu, Zhang and Huang, 2022), with a fixed gallery."""

from math import log, sqrt

from certify.evidence import Evidence
from certify.methods.margins import from_margins
from certify.methods.method import Claim, Method, RadiusBound
from certify.retrievers import MEAN


def bound(evidence: Evidence, claim: Claim) -> RadiusBound:
    margins = evidence.rivals.half_differences(evidence.mean + evidence.rivals.w)
    error = sqrt(8 * log(4 * (evidence.d + 1) / claim.alpha) / (3 * evidence.n))
    return from_margins(evidence, claim.k, margins, error)


METHOD = Method("retrievalguard", MEAN, "embeddings", bound, "The baseline. Uses the mean embedding's margin.")
