"""The work that the attacks on one query are expected to take."""

from collections.abc import Mapping
from itertools import product

from attacks.cost import Cost
from attacks.threats.threat import VictimProfile
from attacks.victims import VictimName
from cig_audit.audit.attack_plan import attack_options, threats_of, victims_of
from cig_audit.audit.job import RunContext

USUAL_SHARE_RIGHT = 0.8

SharesRight = Mapping[tuple[str, int], float]  # of the queries, by side (plain or smoothed) and K


def attack_cost(context: RunContext, shares_right: SharesRight | None = None) -> Cost:
    """For one attacked query. A run attacks `attack_queries` of them, and then `settings.weakest` more."""
    options, certificates, total = attack_options(context), context.settings.certificates, Cost()
    for threat, k in product(threats_of(context.settings), certificates.k):
        for name in victims_of(threat, context):
            if name == "plain":
                total += threat.cost(options, _profile(context, name, k, shares_right or {}))
            elif name == "served" or context.vectors is not None:
                each = threat.cost(options, _profile(context, name, k, shares_right or {}))
                total += each * (len(certificates.sigma) * len(certificates.offset))
    return total


def _profile(context: RunContext, name: VictimName, k: int, shares_right: SharesRight) -> VictimProfile:
    certificates, side = context.settings.certificates, "plain" if name == "plain" else "smoothed"
    share = shares_right.get((side, k), USUAL_SHARE_RIGHT)
    radii = {"plain": 0, "smoothed": 2.5, "served": 1}[name]  # of a query that is right, on average
    recomputes = name == "smoothed" and "query" in certificates.offset
    return VictimProfile(
        name=name,
        has_scores=context.vectors is not None,
        differentiable=context.differentiable[side],
        k=k,
        share_right=share,
        certificates=radii * share if certificates.certify else 0,
        request_samples=certificates.serve_samples,
        shares_image_stage=context.settings.retriever.retriever is None,
        live_offset_steps=certificates.offset_steps if recomputes else 0,
    )
