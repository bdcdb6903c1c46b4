"""From the certificates' settings to the objects of `certify`."""

from certify.methods import METHODS
from certify.methods.method import Claim
from certify.retrievers import SERVED
from certify.sampling.offsets import OffsetSearch
from certify.voting import Voting
from cig_audit.config.settings import CertificateSettings, Settings
from cig_core.errors import InputError, did_you_mean

SHOWN = 5  # results kept for the report, at the least

_MOST_REQUESTS = 8
_SAMPLES_FOR_EACH_REQUESTED = 16  # so that measuring clean recall adds little to a run


def voting_of(settings: CertificateSettings) -> Voting:
    return Voting(settings.serve_samples, settings.serve_votes, settings.beta, settings.planted)


def claims_of(settings: CertificateSettings) -> list[Claim]:
    return [Claim(k, settings.alpha, voting_of(settings)) for k in settings.k]


def offset_search(settings: CertificateSettings) -> OffsetSearch:
    return OffsetSearch(settings.offset_rate, settings.offset_steps, settings.offset_cap)


def search_depth(settings: CertificateSettings) -> int:
    """How many results each noisy copy asks for. An approximate index answers by it, so audit and server share it."""
    return max(SHOWN, *settings.k) + 1


def clean_requests(settings: CertificateSettings) -> int:
    """The real requests that measure the served retriever's clean recall, for each query."""
    affordable = settings.n // (_SAMPLES_FOR_EACH_REQUESTED * settings.serve_samples)
    return settings.serve_requests or max(1, min(_MOST_REQUESTS, affordable))


def methods_for(has_embeddings: bool) -> tuple[str, ...]:
    return tuple(name for name, method in METHODS.items() if has_embeddings or not method.needs_embeddings)


def default_method(settings: Settings, methods: tuple[str, ...]) -> str:
    """The one that the report and the gate use unless told otherwise."""
    if settings.retriever.hardened or settings.retriever.deployed == "served":
        return next((name for name in methods if METHODS[name].retriever is SERVED), methods[0])
    return methods[0]


def check_stop_method(settings: CertificateSettings, methods: tuple[str, ...]) -> None:
    if (chosen := settings.stop_method) is not None and chosen not in methods:
        raise InputError(
            f'--stop-method "{chosen}"{did_you_mean(chosen, methods)}: this retriever has {", ".join(methods)}'
        )
