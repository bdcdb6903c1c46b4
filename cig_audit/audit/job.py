"""What goes to a worker, and what comes back."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from attacks.threats.threat import Hub
from certify.samples import Scope
from cig_audit.config.settings import Settings
from cig_core.data.task import Query
from cig_core.indexes.search import SearchIndex
from cig_core.retriever import Request
from reports.records import QueryRecord, QueryResult


@dataclass(frozen=True)
class RunContext:
    """What all the jobs of a run share."""

    settings: Settings
    methods: tuple[str, ...]
    default_method: str
    ids: Sequence[str]
    vectors: NDArray[np.float32] | None  # None for a ranking service
    images: Sequence[str] | None  # equal where two items have the same image
    planned: int
    differentiable: dict[str, bool]  # by what reads a picture: plain, smoothed and, where one is planted, gallery
    promoted: int | None
    index: SearchIndex | None = None  # the user's own search, where that is what serves
    surrogate_vectors: NDArray[np.float32] | None = None  # the gallery's, by --transfer-from
    hub: Hub | None = None

    @property
    def headline_method(self) -> str:
        """The one that decides when to stop early."""
        return self.settings.certificates.stop_method or self.default_method


@dataclass(frozen=True)
class Job:
    position: int
    query: Query
    upload: Image.Image  # the reference as decoded, at its own size
    request: Request  # for the plain retriever
    smoothed_request: Request  # the same, unless the smoothed side has its own resize
    pool: Sequence[Tensor] = ()  # gallery images for the text offset
    attacked: bool = False
    shares_reference: bool = False  # with another query of the run
    earlier: QueryResult | None = None  # its audit, if it has one and is now attacked for being weak

    def scopes(self, gallery_size: int) -> dict[str, Scope]:
        query = self.query
        return {name: Scope(query.candidates(name, gallery_size), query.targets) for name in query.scopes}


def query_record(query: Query, position: int, attacked: bool, ids: Sequence[str]) -> QueryRecord:
    return QueryRecord(
        id=query.id,
        position=position,
        reference=query.reference_name,
        text=" | ".join(query.texts),
        targets=tuple(ids[row] for row in query.targets),
        scopes=tuple(query.scopes),
        excluded=tuple(ids[row] for row in query.excluded),
        candidates={scope: len(query.candidates(scope, len(ids))) for scope in query.scopes},
        group=query.group,
        attacked=attacked,
    )


@dataclass
class Done:
    result: QueryResult
    blobs: dict[str, bytes] = field(default_factory=dict)
    plain_vector: NDArray[np.float32] | None = None  # for the driver to put to an approximate index


def offset_name(position: int, sigma: float, mode: str) -> str:
    return f"offset/{position}/{sigma!r}/{mode}"
