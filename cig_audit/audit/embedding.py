"""The audit of one query, for a retriever that gives embeddings."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import product
from threading import Lock

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attacks.files import as_npy
from attacks.searchers import EmbeddingSearcher, Texts
from certify.agreement import agreement
from certify.rivals import Rivals, Vectors
from certify.samples import WHOLE_GALLERY, EmbeddingSamples
from certify.sampling.front import NoisyFront
from certify.sampling.noise import Stream
from certify.sampling.seeding import seeded
from certify.sampling.sharing import SharedStage
from certify.search import IndexSearch
from cig_audit.audit import thumbnails
from cig_audit.audit.attacker import Attacker
from cig_audit.audit.job import offset_name
from cig_audit.audit.recorder import Recorder, Smoothing
from cig_audit.prepare.certifying import offset_search, search_depth
from cig_audit.prepare.retriever import AuditedRetriever
from cig_core.data.preprocessing import to_image
from cig_core.retriever import BoundQuery, Embedder, Request
from reports.records import Agreement, pseudo_picture

Bind = Callable[[Texts], BoundQuery]

_READING_TEXT = Lock()  # queries may be audited side by side, and a tokenizer serves one thread at a time


class EmbeddingAudit:
    def __init__(
        self, retriever: AuditedRetriever, gallery: Vectors, shared: SharedStage, recorder: Recorder, attacker: Attacker
    ) -> None:
        self.retriever, self.gallery, self.shared = retriever, gallery, shared
        self.recorder, self.attacker, self.job, self.context = recorder, attacker, recorder.job, recorder.context
        self.settings, self.seed = self.context.settings.certificates, self.context.settings.seed
        self.scopes = self.job.scopes(len(gallery))

    def run(self) -> NDArray[np.float32]:
        """Returns the plain retriever's query vector."""
        model, job = self.retriever.plain, self.job
        assert isinstance(model, Embedder)
        request, smoothed_request = job.request.to(model.device), job.smoothed_request.to(model.device)
        bind = self._binding(model.bind, request)
        query = bind(request.texts)
        self.recorder.notice = query.notice
        if query.pseudo_target is not None:
            self.recorder.blobs[pseudo_picture(job.position)] = thumbnails.encode(to_image(query.pseudo_target))
        vector = self._plain(bind, request.reference)
        if self.retriever.linear_resize is not None:
            bind = self._binding(self.retriever.bind_smoothed, smoothed_request)
        if self.context.settings.draws_noise:
            for sigma, offset in product(self.settings.sigma, self.settings.offset):
                smoothing = Smoothing(sigma, offset, conditional=bind(request.texts).conditional or offset == "query")
                self._smoothed(bind, smoothed_request.reference, smoothing)
        return vector.float().cpu().numpy()

    def _binding(self, bind: Callable[[Request], BoundQuery], request: Request) -> Bind:
        """Binds the query's picture to any words, each once."""

        @cache
        def bound(texts: Texts) -> BoundQuery:
            with _READING_TEXT:
                return bind(replace(request, texts=texts)).for_gallery_of(self.gallery.raw.shape[1])

        return bound

    def _searcher(self, bind: Bind, scope: str, index: IndexSearch | None = None) -> EmbeddingSearcher:
        query, depth = bind(self.job.query.texts), search_depth(self.settings)
        return EmbeddingSearcher(query, self.gallery, self.scopes[scope], depth, bind, index)

    def _plain(self, bind: Bind, x: Tensor) -> Tensor:
        query = self.retriever.behind_plain_front(bind(self.job.query.texts))
        vector = query.vectors(x[None])[0].double()
        g = vector if query.w is None else vector - query.w
        for name, scope in self.scopes.items():
            top = self.gallery.best(vector, scope.candidates, self.recorder.shown).tolist()
            each = [Rivals(self.gallery, row, scope.rivals_of(row), query.w) for row in scope.targets or top[:1]]
            rank, target = min((rivals.rank(g), rivals.target) for rivals in each)
            baseline = self._text_only_rank(query, name)
            clean = self.recorder.ranking(
                name, None, target, rank, top, conditional=query.conditional, text_only_rank=baseline
            )
            self.attacker.plain(clean, self._searcher(bind, name), tuple(rivals.target for rivals in each))
        return vector

    def _text_only_rank(self, query: BoundQuery, scope: str) -> int | None:
        """Ignoring the picture is infinitely robust, so a certificate is worth only what it proves beyond this."""
        reads_text = self.retriever.plain.uses_text or query.w is not None
        targets = self.scopes[scope].targets
        if not (reads_text and targets and "".join(self.job.query.texts).strip()) or query.guide is None:
            return None
        nothing = torch.zeros_like(query.guide)
        return min(
            Rivals(self.gallery, row, self.scopes[scope].rivals_of(row), query.guide).rank(nothing) for row in targets
        )

    def _smoothed(self, bind: Bind, x: Tensor, smoothing: Smoothing) -> None:
        query = bind(self.job.query.texts)
        recorder, front = self.recorder, self._front(query, x, smoothing)
        shared = self.shared if self.job.shares_reference else None
        saved = self.shared.seconds_saved
        with seeded(front.stream(x, "bound")):  # so that attacks, which draw too, cannot change a certificate
            samples = EmbeddingSamples(query, front, x, self.gallery, self.scopes, shared, self._index())
            recorder.certify(samples, smoothing)
            served = {name: recorder.served_answers(samples, name) for name in self.scopes}
        # The report gives this as the cost of serving, where nothing is shared.
        recorder.sampling_seconds += self.shared.seconds_saved - saved
        for name, scope in self.scopes.items():
            rivals, vector = samples.rivals[name], samples.vector
            tallies = agreement(samples.h, rivals, scope.candidates, self.settings.k)
            clean = recorder.ranking(
                name,
                smoothing,
                rivals.target,
                rivals.rank(vector - rivals.w),
                self.gallery.best(vector, scope.candidates, recorder.shown).tolist(),
                agreement=tuple(Agreement(**tally._asdict()) for tally in tallies),
                offset_norm=None if front.offset is None else float(front.offset.norm()),
                served=served[name],
            )
            searcher = self._searcher(bind, name, self._index() if name == WHOLE_GALLERY else None)
            self.attacker.smoothed(clean, searcher, samples, recorder.certificates)

    def _front(self, query: BoundQuery, x: Tensor, smoothing: Smoothing) -> NoisyFront:
        front, texts = self.retriever.front(smoothing.sigma, self.seed), self.job.query.texts
        if smoothing.offset == "none" or query.h is None:
            return front
        search = offset_search(self.settings)
        with seeded(Stream.of(self.seed, texts, smoothing.sigma, smoothing.offset)):  # nothing of the reference
            if smoothing.offset == "query":
                e = search.for_query(query, front, x)
            else:
                e = search.for_text(query, front, texts, [each.to(x) for each in self.job.pool])
        self.recorder.blobs[offset_name(self.job.position, smoothing.sigma, smoothing.offset)] = as_npy(e)
        return replace(front, offset=e)

    def _index(self) -> IndexSearch | None:
        index = self.context.index
        return None if index is None else IndexSearch(index, self.job.query.excluded, search_depth(self.settings))
