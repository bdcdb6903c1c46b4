"""What every pipeline is made of: a spec, its models, and one state of the gallery."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from certify.methods.method import Claim, Method
from certify.offsets import OffsetSearch
from certify.rankers import QueryRanker, Scope, ServiceRanker, Texts, VectorRanker
from certify.rivals import Vectors
from certify.samples import WHOLE_GALLERY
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
            taught = self.plain(texts) if models.proved is models.plain else self._bound(models.proved, texts, None)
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
        with self.models.turn_of(self.models.proved if model is self.models.smoothed else model):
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
    # Starts a guarded request's deployed side, and gives the way to wait for it. A server adds a thread and a deadline.
    start_deployed: Callable[[Callable[[], Any]], Callable[[], Any]] = lambda work: work

    @cached_property
    def vectors(self) -> Vectors | None:
        return self._on_device(self.catalogue.vectors, self.models.plain)

    @cached_property
    def proved_vectors(self) -> Vectors | None:
        catalogue = self.catalogue
        vectors = self._on_device(catalogue.proved_vectors, self.models.proved) if self.spec.guard else self.vectors
        if vectors is None or catalogue.looks is None:
            return vectors
        return vectors.with_looks(GalleryLooks.columns(torch.as_tensor(catalogue.looks, device=vectors.raw.device)))

    @property
    def proved_index(self) -> SearchIndex | None:
        """The user's index holds the plain model's vectors, so a guard with its own has no use for it."""
        return self.catalogue.index if self.spec.guard is None else None

    def plain_ranker(self, question: Question) -> QueryRanker:
        if (index := self.catalogue.index) is None:
            question = replace(question, excluded={*self.catalogue.lacking, *question.excluded})
        return self._ranker(question, self.models.plain, question.reader.plain, self.vectors, index)

    def proved_ranker(self, question: Question, index: SearchIndex | None) -> QueryRanker:
        question = replace(question, excluded={*self.catalogue.proved_lacking, *question.excluded})

        def bind(texts: Texts) -> BoundQuery:
            query, audited = question.reader.smoothed(texts), self.catalogue.text_vectors.get(texts)
            return query if audited is None or query.w is None else replace(query, w=query.w.new_tensor(audited))

        return self._ranker(question, self.models.smoothed, bind, self.proved_vectors, index)

    def _ranker(
        self,
        question: Question,
        model: Model,
        bind: Callable[[Texts], BoundQuery],
        vectors: Vectors | None,
        index: SearchIndex | None,
    ) -> QueryRanker:
        catalogue, depth = self.catalogue, self.spec.depth
        rows = np.arange(len(catalogue.gallery)) if question.among is None else question.among
        scope = Scope(rows[~np.isin(rows, list(question.excluded))], question.targets, question.excluded)
        if not model.embeds:
            return ServiceRanker(question.texts, scope, depth, model, catalogue.gallery, catalogue.images)
        assert vectors is not None
        return VectorRanker(question.texts, scope, depth, bind, vectors, index if question.among is None else None)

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
