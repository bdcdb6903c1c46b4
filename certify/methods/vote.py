"""Cohen et al. (2019), on the event "the target is in the top K"."""

from math import inf

from scipy.special import ndtri

from certify.methods.method import Claim, Method, RadiusBound
from certify.observed import Ranks, lower_share
from certify.retrievers import MAJORITY


def bound(ranks: Ranks, claim: Claim) -> RadiusBound:
    if ranks.rivals is not None and ranks.rivals < claim.k:
        return RadiusBound(inf, 0.5, 0.5, retrieved=True)
    votes, n = ranks.within(claim.k), len(ranks)
    p = lower_share(votes, n, claim.alpha)
    return RadiusBound(float(ndtri(p)) if p > 0.5 else 0.0, votes / n - 0.5, p - 0.5, retrieved=2 * votes > n)


METHOD = Method("vote", MAJORITY, "ranks", bound, "Counts the noisy copies that keep the right result.")
