"""What answers a request. The audit, the attacks, `verify`, `search`, `evaluate` and the server all get it here."""

from cig_audit.pipeline.base import Parts, Pipeline
from cig_audit.pipeline.bounded import Bounded
from cig_audit.pipeline.guarded import Guarded
from cig_audit.pipeline.voted import Voted


def served_pipeline(parts: Parts) -> Pipeline:
    """The retriever that a run certifies, and that `serve` runs."""
    student = parts.models.student
    defended = Bounded(parts) if student is not None and student.bounded else Voted(parts)
    return Guarded(parts, defended) if parts.spec.guarded else defended
