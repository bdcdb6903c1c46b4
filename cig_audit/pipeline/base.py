"""What a pipeline is, and what it is made of: a spec, its models, and one state of the gallery.

A pipeline is a defended retriever. Given a question it makes a search, which answers uploads, certifies its answers,
and can be attacked.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from attacks.victims import AttackSetup, Intake, Victim
from certify.methods.method import Claim, Method
from certify.noise import SharedStage, Stream
from certify.offsets import OffsetSearch
from certify.rankers import QueryRanker, Scope, ServiceRanker, Texts, VectorRanker
from certify.retrievers import MEAN
from certify.rivals import Vectors
from certify.samples import WHOLE_GALLERY, Samples
from certify.voting import Voting
from cig_audit.pipeline.gallery import Catalogue
from cig_audit.pipeline.models import Models
from cig_audit.settings.run import CertificateSettings, Settings
from cig_audit.settings.spec import PipelineSpec
from cig_core.data.queries import Query, Rows
from cig_core.errors import InputError, did_you_mean
from cig_core.indexes import SearchIndex
from cig_core.retriever import BoundQuery, Model, Request
from cig_core.students.teacher import GalleryLooks
from reports.records import PipelineRecord

_REMEMBERED_TEXTS = 256
_FEWEST_SHOWN, _MOST_SHOWN = 5, 10
_MOST_REQUESTS = 8
_SAMPLES_FOR_EACH_REQUESTED = 16  # so that measuring clean recall adds little to a run

Rankers = Mapping[str, QueryRanker]  # one question's, for each of the query's scopes


class TextReader:
    """Binds the models to texts, each once.

    A server's has no upload, since a certificate needs that nothing but the input depends on that. An audit's has one,
    for the pseudo-target that its report shows, and for conditional certificates.
    """

    def __init__(
        self, models: Models, upload: Image.Image | None = None, pseudo_target: Image.Image | None = None
    ) -> None:
        self.models, self._upload, self._pseudo_target = models, upload, pseudo_target
        self._bound = lru_cache(_REMEMBERED_TEXTS)(self._bind)

    def plain(self, texts: Texts) -> BoundQuery:
        return self._bound(self.models.plain, texts, self.models.plain_input)

    def smoothed(self, texts: Texts) -> BoundQuery:
        models = self.models
        if models.student is not None and models.adds_text:  # the text's vector is the teacher's, and is made once
            taught = self.plain(texts) if models.defended is models.plain else self._bound(models.defended, texts, None)
            return models.student.weighed(taught)
        if models.smoothed is models.plain and models.linear_resize is None:
            return self.plain(texts)
        return self._bound(models.smoothed, texts, models.smoothed_input)

    @torch.no_grad()
    def _bind(self, model: Model, texts: Texts, read: Callable[[Image.Image], Tensor] | None) -> BoundQuery:
        if self._upload is None or read is None:
            blank = torch.full((3, model.image_size, model.image_size), 0.5, device=model.device)
            request = Request(texts, blank, pseudo_target=blank)
        else:
            supplied = self.models.plain_input(self._pseudo_target) if self._pseudo_target else None
            request = Request(texts, read(self._upload), supplied)
        with self.models.turn_of(self.models.defended if model is self.models.smoothed else model):
            return model.bind(request)


@dataclass(frozen=True)
class Question:
    """A request without its picture."""

    texts: Texts
    reader: TextReader
    excluded: Collection[int] = ()
    among: Rows | None = None  # a benchmark's part of the gallery
    targets: tuple[int, ...] = ()  # the right results, where an audit knows them

    @classmethod
    def of(cls, query: Query, reader: TextReader, scope: str = WHOLE_GALLERY) -> "Question":
        return cls(query.texts, reader, query.excluded, query.scopes[scope], query.targets)


@dataclass(frozen=True)
class Parts:
    spec: PipelineSpec
    models: Models
    catalogue: Catalogue
    seed: int = 0  # of an audit's noise. A request brings noise of its own
    # Starts a guarded request's plain side, and gives the way to wait for it. A server adds a thread and a deadline.
    start_plain: Callable[[Callable[[], Any]], Callable[[], Any]] = lambda work: work

    @cached_property
    def vectors(self) -> Vectors | None:
        return self._on_device(self.catalogue.vectors, self.models.plain)

    @cached_property
    def defended_vectors(self) -> Vectors | None:
        catalogue = self.catalogue
        vectors = self._on_device(catalogue.defended_vectors, self.models.defended) if self.spec.guard else self.vectors
        if vectors is None or catalogue.looks is None:
            return vectors
        return vectors.with_looks(GalleryLooks.columns(torch.as_tensor(catalogue.looks, device=vectors.raw.device)))

    @cached_property
    def surrogate_vectors(self) -> Vectors | None:
        model, vectors = self.models.surrogate, self.catalogue.surrogate_vectors
        return None if model is None or vectors is None else Vectors(torch.as_tensor(vectors, device=model.device))

    @property
    def defended_index(self) -> SearchIndex | None:
        """The user's index holds the plain model's vectors, so a guard with its own has no use for it."""
        return self.catalogue.index if self.spec.guard is None else None

    def plain_ranker(self, question: Question) -> QueryRanker:
        catalogue, model = self.catalogue, self.models.plain
        scope = self._scope(question, catalogue.lacking if catalogue.index is None else ())
        if self.vectors is None:
            return ServiceRanker(question.texts, scope, self.spec.depth, model, catalogue.gallery, catalogue.images)
        index = catalogue.index if question.among is None else None
        return VectorRanker(question.texts, scope, self.spec.depth, question.reader.plain, self.vectors, index)

    def defended_ranker(self, question: Question, index: SearchIndex | None) -> QueryRanker:
        def bind(texts: Texts) -> BoundQuery:
            query, audited = question.reader.smoothed(texts), self.catalogue.text_vectors.get(texts)
            return query if audited is None or query.w is None else replace(query, w=query.w.new_tensor(audited))

        catalogue, model = self.catalogue, self.models.smoothed
        scope = self._scope(question, catalogue.defended_lacking)
        if self.defended_vectors is None:
            return ServiceRanker(question.texts, scope, self.spec.depth, model, catalogue.gallery, catalogue.images)
        index = index if question.among is None else None
        return VectorRanker(question.texts, scope, self.spec.depth, bind, self.defended_vectors, index)

    def _scope(self, question: Question, lacking: Collection[int]) -> Scope:
        rows = np.arange(len(self.catalogue.gallery)) if question.among is None else question.among
        excluded = {*lacking, *question.excluded}
        return Scope(rows[~np.isin(rows, list(excluded))], question.targets, excluded)

    def _on_device(self, vectors: np.ndarray | None, model: Model) -> Vectors | None:
        if vectors is None:
            return None
        return Vectors(torch.as_tensor(vectors, device=model.device), self.catalogue.images)


def voting_of(spec: PipelineSpec) -> Voting:
    own = spec.smoothing
    return Voting(own.serve_samples, own.serve_votes, own.beta, own.planted, spec.retriever.keep, spec.early)


def claims_of(spec: PipelineSpec, alpha: float) -> list[Claim]:
    return [Claim(k, alpha, voting_of(spec)) for k in spec.smoothing.k]


def offset_search(spec: PipelineSpec) -> OffsetSearch:
    return OffsetSearch(spec.smoothing.offset_rate, spec.smoothing.offset_steps, spec.smoothing.offset_cap)


def shown_results(k: int) -> int:
    """How many results are kept for the report."""
    return max(_FEWEST_SHOWN, min(k, _MOST_SHOWN))


def clean_requests(settings: CertificateSettings, pipeline: PipelineRecord) -> int:
    """The real requests that measure the served retriever's clean recall, for each query and K."""
    if not pipeline.votes:
        return 1
    affordable = settings.n // (_SAMPLES_FOR_EACH_REQUESTED * settings.serve_samples * len(settings.k))
    return settings.serve_requests or (1 if pipeline.keeps is not None else max(1, min(_MOST_REQUESTS, affordable)))


def default_method(settings: Settings, methods: Sequence[Method]) -> str:
    """The one that the report and the gate use unless told otherwise."""
    names = [method.name for method in methods]
    if (chosen := settings.certificates.stop_method) is not None and chosen not in names:
        raise InputError(
            f'--stop-method "{chosen}"{did_you_mean(chosen, names)}: this retriever has {", ".join(names)}'
        )
    of_served = [method.name for method in methods if method.covers_requests]
    return of_served[0] if settings.serves and of_served else names[0]


@dataclass(frozen=True)
class Result:
    row: int  # of the gallery; negative for an id that it lacks
    votes: int | None = None
    guarded: bool = False  # the defended retriever insists on it
    kept: bool = False  # one of the plain retriever's first results


@dataclass(frozen=True)
class Answer:
    results: tuple[Result, ...]
    copies: int = 0  # noisy ones, drawn
    put_back: int | None = None  # under a guard: the results that the plain retriever's own K lacked
    plain_rows: Sequence[int] | None = None  # and that list itself
    plain_error: Exception | None = None  # why a guard answered alone

    @property
    def rows(self) -> list[int]:
        return [result.row for result in self.results]


@dataclass(frozen=True, eq=False)
class DefendedSearch(ABC):
    """A pipeline with one question filled in."""

    parts: Parts
    ranker: QueryRanker

    @abstractmethod
    def answer(self, upload: Image.Image, k: int, noise: Stream | None = None) -> Answer:
        """One real request. Without `noise`, any that it needs comes from the system's entropy."""

    @abstractmethod
    def victim(self, setup: AttackSetup) -> Victim:
        """Its verdicts come from `answer`."""

    @abstractmethod
    def observe(self, x: Tensor, rankers: Rankers, shared: SharedStage | None, for_votes: bool) -> Samples:
        """The evidence for an audit's certificates. `shared` is with other queries of the same picture. `for_votes`
        makes a failed copy cost its vote, and not the query."""

    @abstractmethod
    def steps(self, upload: Image.Image, rows: Sequence[int], k: int, alpha: float) -> list[float] | None:
        """One request's proof. For each row, an s such that every upload within s steps returns it among the K.

        0 where nothing is certified, and None where this upload's resize or the search is not covered.
        """

    def intake(self, setup: AttackSetup) -> Intake:
        models = self.parts.models
        framing = models.linear_resize.framing if models.linear_resize else models.defended.preprocessing
        x, differentiable = models.smoothed_input(setup.upload), setup.differentiable["smoothed"]
        return Intake(x, models.smoothed_input, framing, models.smoothed_batches, differentiable)


class Pipeline(ABC):
    """It never changes, so threads may share it. A gallery that has changed gets a new one."""

    parts: Parts
    record: PipelineRecord  # its properties, which a run stores for the report and the gate
    methods: tuple[Method, ...]  # what its evidence serves. The first is a run's default, unless this one is in use

    @property
    def has_smoothed(self) -> bool:
        """Whether its samples also certify their mean or majority, which answers no request."""
        return any(not method.covers_requests for method in self.methods)

    @property
    def has_mean(self) -> bool:
        return any(method.retriever is MEAN for method in self.methods)

    @abstractmethod
    def bind(self, question: Question, sigma: float, offset: Tensor | None = None) -> DefendedSearch:
        """σ is 0 where nothing is sampled."""
