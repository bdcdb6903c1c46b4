"""What goes to a worker, and what comes back."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from PIL import Image
from torch import Tensor

from attacks.threats.threat import AttackOptions
from cig_audit.pipeline.gallery import Catalogue
from cig_audit.settings.run import Settings
from cig_audit.settings.spec import PipelineSpec
from cig_core.credentials import published
from cig_core.data.queries import Query
from cig_core.factories import UsersFunction
from reports.records import QueryRecord, QueryResult, Work


@dataclass(frozen=True)
class RunContext:
    """What all the jobs of a run share."""

    settings: Settings
    spec: PipelineSpec
    catalogue: Catalogue
    default_method: str
    planned: int
    differentiable: dict[str, bool]  # by retriever: plain, smoothed
    attack_options: AttackOptions
    users_bounds: tuple[UsersFunction, ...] = ()

    @property
    def ids(self) -> Sequence[str]:
        return self.catalogue.gallery.ids

    @property
    def keeps_vectors(self) -> bool:
        """Whether the run stores the defended retriever's vectors, for a server and for its own resumption."""
        return self.settings.serves or self.spec.defended_model.precision == "bf16"

    def with_effort(self, **changes: Any) -> "RunContext":
        """The same pipelines, with more or less work on them."""
        return replace(self, settings=self.settings.changed(**changes))

    def cheapest(self, n: int) -> "RunContext":
        """For a rough look at the rankings: n samples, no offset, and requests of one copy."""
        settings = self.settings.changed(
            certify=True,
            n=n,
            alpha=0.5,
            stop_at_radius=None,
            stop_method=None,
            offset=("none",),
            serve_samples=1,
            serve_requests=1,
        )
        return replace(self, settings=settings, spec=PipelineSpec.of(settings), users_bounds=())


@dataclass(frozen=True)
class Job:
    position: int
    query: Query
    upload: Image.Image  # the reference as decoded, at its own size
    pseudo_target: Image.Image | None = None  # from --pseudo-targets
    pool: Sequence[Tensor] = ()  # gallery images for the text offset
    attacked: bool = False  # it is in the random sample
    shares_reference: bool = False  # with another query of the run
    work: frozenset[Work] = frozenset({"certificates"})
    earlier: QueryResult | None = None  # what has been done for it so far
    deadline: float | None = None  # by time.time()


def query_record(query: Query, position: int, attacked: bool, ids: Sequence[str]) -> QueryRecord:
    return QueryRecord(
        id=query.id,
        position=position,
        reference=published(query.reference_name),
        text=" | ".join(query.texts),
        targets=tuple(ids[row] for row in query.targets),
        scopes=tuple(query.scopes),
        excluded=tuple(ids[row] for row in query.excluded),
        candidates={scope: len(query.candidates(scope, len(ids))) for scope in query.scopes},
        group=query.group,
        attacked=attacked,
    )


def failed(query: QueryRecord, error: Exception) -> QueryResult:
    """A query that cannot be audited has its error, and no results at all."""
    return QueryResult(query=query.model_copy(update={"error": published(str(error))}))


@dataclass
class Done:
    result: QueryResult
    blobs: dict[str, bytes] = field(default_factory=dict)


def offset_name(position: int, sigma: float, mode: str) -> str:
    return f"offset/{position}/{sigma!r}/{mode}"
