"""The two bounds that count noisy copies: for the majority retriever, and for the vote that answers requests."""

from math import inf

from scipy.special import ndtri

from certify.evidence import Ranks, lower_share
from certify.methods.method import Claim, Method, RadiusBound
from certify.retrievers import MAJORITY, VOTE


def majority_bound(ranks: Ranks, claim: Claim) -> RadiusBound:
    """Cohen et al. (2019), on the event "the target is in the top K"."""
    if ranks.rivals is not None and ranks.rivals < claim.k:
        return RadiusBound(inf, 0.5, 0.5, retrieved=True)
    votes, n = ranks.within(claim.k), len(ranks)
    p = lower_share(votes, n, claim.alpha)
    return RadiusBound(float(ndtri(p)) if p > 0.5 else 0.0, votes / n - 0.5, p - 0.5, retrieved=2 * votes > n)


MAJORITY_VOTE = Method("vote", MAJORITY, "ranks", majority_bound, "Counts the noisy copies that keep the right result.")


def served_bound(ranks: Ranks, claim: Claim) -> RadiusBound:
    """r = σ (Φ⁻¹(p₀) − Φ⁻¹(p*)), where p₀ bounds from below the chance that one noisy copy votes for the target.

    By Neyman–Pearson that chance stays at p* or above within r, and then a request returns the target with probability
    at least 1 − β.
    """
    k, voting = claim.k, claim.voting
    votes, n = ranks.within(voting.counted_depth(k)), len(ranks)
    p_0, p_star = lower_share(votes, n, claim.alpha), voting.needed_share(k)
    rho = float(ndtri(p_0) - ndtri(p_star)) if p_0 > p_star else 0.0
    likely = votes * (voting.places(k) + 1) > n * voting.votes_at(k)  # its share of the votes would put it among the K
    return RadiusBound(rho, votes / n - p_star, p_0 - p_star, retrieved=rho > 0 or likely)


SERVED = Method(
    "served",
    VOTE,
    "served_ranks",
    served_bound,
    "Covers each real request to a service that takes a vote among a few noisy copies.",
    allows_for_planted=True,
)
