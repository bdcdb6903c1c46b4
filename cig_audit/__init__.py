"""Certified and attacked robustness audits for composed image retrieval.

The names in `__all__` and the command line are the public interface. They load on first use, so that reading a run
does not import torch.
"""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from certify.certificate import Certificate, certify_ranks, certify_samples
    from cig_audit.api import assert_gate, evaluate, figure, figure_data, results, run, verify
    from cig_audit.scan.scanner import Scanner
    from cig_audit.serve.served import ServedRetriever
    from cig_audit.serve.smoothed import SmoothedRetriever
    from cig_core.retriever import RankingService, Retriever

__all__ = [
    "Certificate",
    "RankingService",
    "Retriever",
    "Scanner",
    "ServedRetriever",
    "SmoothedRetriever",
    "assert_gate",
    "certify_ranks",
    "certify_samples",
    "evaluate",
    "figure",
    "figure_data",
    "results",
    "run",
    "verify",
]

_HOMES = {
    "certify.certificate": ("Certificate", "certify_ranks", "certify_samples"),
    "cig_core.retriever": ("Retriever", "RankingService"),
    "cig_audit.scan.scanner": ("Scanner",),
    "cig_audit.serve.served": ("ServedRetriever",),
    "cig_audit.serve.smoothed": ("SmoothedRetriever",),
    "cig_audit.api": ("assert_gate", "evaluate", "figure", "figure_data", "results", "run", "verify"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


def _refuse_shadows() -> None:
    """Three of our packages have names that a user's own file could have."""
    home = Path(__file__).resolve().parent.parent
    for name in ("attacks", "certify", "reports"):
        try:
            spec = find_spec(name)
        except ValueError:  # a module made by hand
            continue
        if spec and spec.origin and Path(spec.origin).resolve().parent != home / name:
            raise ImportError(
                f'{spec.origin} hides cig-audit\'s package "{name}"; rename it, or run from another folder'
            )


_refuse_shadows()
