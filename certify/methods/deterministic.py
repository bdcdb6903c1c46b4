"""The certificate of a student that is shallow enough to be bounded outright. Nothing is sampled."""

from certify.evidence import TargetProofs
from certify.methods.method import Claim, Method, RadiusBound
from certify.retrievers import EXACT


def bound(proved: TargetProofs, claim: Claim) -> RadiusBound:
    """Some target stays among the K. Choosing the best one costs nothing, and each planted item costs one place."""
    proofs, targets = proved.proofs, proved.targets
    places = claim.voting.places(claim.k) - claim.voting.planted
    radius = max(proofs.radius(target, places, ignored=targets) for target in targets)
    steps = max(proofs.steps(target, places, ignored=targets) for target in targets)
    retrieved = min(proofs.rank(target, ignored=targets) for target in targets) <= claim.voting.places(claim.k)
    return RadiusBound(radius, margin=None, margin_lower=None, retrieved=retrieved, steps=steps)


METHOD = Method(
    "deterministic",
    EXACT,
    "proofs",
    bound,
    "Bounds a small student outright, for every changed picture at once.",
    allows_for_planted=True,
)
