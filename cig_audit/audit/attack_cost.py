"""The work that the attacks on one query are expected to take."""

from attacks.cost import Cost
from cig_audit.audit.job import RunContext


def attack_cost(context: RunContext) -> Cost:
    """For one attacked query. A run attacks `attack_queries` of them, and then `settings.attacks.weakest` more."""
    attacks, certificates = context.settings.attacks, context.settings.certificates
    if attacks.attack == "none":
        return Cost()
    goals = len(certificates.k) * (2 if attacks.promote else 1)
    descents = 12 if attacks.attack == "minimal" else 4
    plain = Cost(plain_forwards=descents, plain_gradients=descents * attacks.attack_steps)
    smoothed = Cost(
        smoothed_forwards=descents * min(certificates.n, 128),
        smoothed_gradients=descents * attacks.attack_steps * attacks.attack_draws / 2,
    )
    return (plain + smoothed * (len(certificates.sigma) * len(certificates.offset))) * goals
