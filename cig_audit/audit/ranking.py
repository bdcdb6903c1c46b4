"""The audit of one query, for a retriever that gives only ranked ids."""

from collections.abc import Collection

import numpy as np

from attacks.searchers import ServiceSearcher
from certify.samples import WHOLE_GALLERY, RankSamples, Twins
from certify.sampling.seeding import seeded
from certify.search import ServiceSearch, places
from cig_audit.audit.attacker import Attacker
from cig_audit.audit.recorder import Recorder, Smoothing
from cig_audit.prepare.certifying import search_depth
from cig_audit.prepare.retriever import AuditedRetriever
from cig_core.data.gallery import Gallery
from cig_core.errors import QueryError
from cig_core.retriever import Ranker


class RankingAudit:
    def __init__(
        self, retriever: AuditedRetriever, gallery: Gallery, twins: Twins, recorder: Recorder, attacker: Attacker
    ) -> None:
        self.retriever, self.gallery, self._all_twins = retriever, gallery, twins
        self.recorder, self.attacker, self.job = recorder, attacker, recorder.job
        self.settings, self.seed = recorder.settings, recorder.context.settings.seed

    def run(self) -> None:
        self._plain()
        if self.recorder.context.settings.draws_noise:
            for sigma in self.settings.sigma:
                self._smoothed(Smoothing(sigma))

    def _plain(self) -> None:
        x, depth = self.job.request.reference.to(self.retriever.plain.device), search_depth(self.settings)
        top = self._search(depth)(self.retriever.as_plain_input(x[None]))[0]
        targets = self.job.query.targets or tuple(row for row in top[:1] if row >= 0)
        if not targets:
            raise QueryError("the service's top result is not in the gallery")
        rank, target = min((int(places([top], row, self._twins(row))[0]), row) for row in targets)
        clean = self.recorder.ranking(WHOLE_GALLERY, None, target, rank, top)
        self.attacker.plain(clean, ServiceSearcher(self._search(depth), self._twins), targets)

    def _smoothed(self, smoothing: Smoothing) -> None:
        x = self.job.smoothed_request.reference.to(self.retriever.smoothed.device)
        front, search = self.retriever.front(smoothing.sigma, self.seed), self._search(search_depth(self.settings))
        with seeded(front.stream(x, "bound")):
            samples = RankSamples(search, front, x, self.job.query.targets, self._twins)
            self.recorder.certify(samples, smoothing)
            served = self.recorder.served_answers(samples, WHOLE_GALLERY)
        median = int(np.sort(samples.ranks)[samples.count // 2])
        top = [row for row, _ in samples.points.most_common()]
        clean = self.recorder.ranking(WHOLE_GALLERY, smoothing, samples.target, median, top, served=served)
        self.attacker.smoothed(clean, ServiceSearcher(search, self._twins), samples, self.recorder.certificates)

    def _search(self, depth: int) -> ServiceSearch:
        service, query = self.retriever.plain, self.job.query
        assert isinstance(service, Ranker)
        return ServiceSearch(service, query.texts, self.gallery, query.excluded, depth)

    def _twins(self, row: int) -> Collection[int]:
        return set(self._all_twins(row)).difference(self.job.query.excluded)
