"""What answers a request. The audit, the attacks, `verify`, `search`, `evaluate` and the server all get it here."""

from cig_audit.pipeline.base import Parts, Pipeline
from cig_audit.pipeline.bounded import Bounded
from cig_audit.pipeline.guarded import Guarded
from cig_audit.pipeline.voted import Voted

__all__ = ["KINDS", "Parts", "Pipeline", "served_pipeline"]

# The ways to prove something. A run takes the first that suits it, so a new kind is one file and one line here.
KINDS: list[type[Pipeline]] = [Bounded, Voted]


def served_pipeline(parts: Parts) -> Pipeline:
    """The retriever that a run certifies, and that `serve` runs."""
    defended = next(kind for kind in KINDS if kind.suits(parts))(parts)
    return Guarded(parts, defended) if parts.spec.guarded else defended
