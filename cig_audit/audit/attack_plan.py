"""From the attacks' settings to the objects of `attacks`: which threats meet which retrievers, and how."""

from attacks.threats import THREATS
from attacks.threats.threat import AttackOptions, Threat
from attacks.victims import VictimName
from cig_audit.audit.job import RunContext
from cig_audit.config.settings import Settings
from cig_core.errors import InputError, did_you_mean

_QUICK_SAMPLES = 256
_MOST_QUERIES_WITH_INPUTS_KEPT = 100  # at 224 pixels, each winning input is a file of 0.6 MB


def threats_of(settings: Settings) -> list[type[Threat]]:
    attacks = settings.attacks
    for name in attacks.threat:
        if name not in THREATS:
            raise InputError(f'--threat "{name}"{did_you_mean(name, THREATS)}: choose from {", ".join(THREATS)}')
    return [threat for name, threat in THREATS.items() if name in attacks.threat and attacks.attack != "none"]


def victims_of(threat: type[Threat], context: RunContext) -> tuple[VictimName, ...]:
    settings = context.settings
    if settings.attacks.attack_retriever:
        return settings.attacks.attack_retriever
    if not settings.draws_noise:
        return ("plain",)
    has_mean = context.vectors is not None
    in_use = settings.retriever.hardened or settings.retriever.deployed == "served"
    if threat.tests_served_through_mean and has_mean and not in_use:
        return "plain", "smoothed"
    return "plain", "smoothed", "served"


def attack_options(context: RunContext) -> AttackOptions:
    attacks, certificates = context.settings.attacks, context.settings.certificates
    minimal = attacks.attack == "minimal"
    attacked = min(context.planned, attacks.attack_queries or context.planned)
    return AttackOptions(
        minimal=minimal,
        l2_budgets=context.settings.budgets,
        linf_budgets=tuple(steps / 255 for steps in attacks.attack_linf),
        upload_steps=attacks.attack_upload_steps,
        edits=attacks.attack_edits,
        planted=attacks.attack_planted or certificates.planted or None,
        steps=attacks.attack_steps,
        draws=attacks.attack_draws,
        samples=attacks.attack_samples or (certificates.n if minimal else min(certificates.n, _QUICK_SAMPLES)),
        promoted=context.promoted,
        ranks_only=attacks.ranks_only,
        transfer=attacks.transfer_from is not None,
        requests=attacks.attack_requests,
        keeps_inputs=minimal or attacked <= _MOST_QUERIES_WITH_INPUTS_KEPT,
    )
