"""Audits one query: its clean rankings, its certificates, and the attacks on them."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import product
from math import isfinite

import numpy as np
import torch
from torch import Tensor

from certify.agreement import agreement
from certify.certificate import Certificate
from certify.rivals import Rivals, Vectors
from certify.samples import EmbeddingSamples, RankSamples, Samples
from certify.sampling.noise import Stream
from certify.sampling.offsets import OffsetSearch
from certify.sampling.sharing import SharedStage
from certify.sampling.smoothing import Smoothing
from certify.schedule import EarlyStop, Look, to_budget, until_decided
from cig_audit.audit import thumbnails
from cig_audit.audit.attacker import Attacker
from cig_audit.audit.campaign import Campaign
from cig_audit.audit.job import SHOWN, Context, Done, Job, as_npy, offset_name, query_record
from cig_audit.audit.service import ABSENT, Service
from cig_audit.prepare.subject import Subject, seeded
from cig_core.data.gallery import Gallery
from cig_core.data.preprocessing import to_image
from cig_core.errors import QueryError
from cig_core.retriever import BoundQuery
from reports.records import Agreement, CertificateRecord, QueryResult, RankingRecord, pseudo_picture

_SERVICE_ATTACK_DEPTH = 50  # a longer list gives the gradient-free attack more to go by


class Auditor:
    def __init__(self, subject: Subject, context: Context) -> None:
        self.subject, self.context = subject, context
        self.gallery = Gallery(context.ids, None)
        raw = None if context.vectors is None else torch.as_tensor(context.vectors, device=subject.model.device)
        self.vectors = None if raw is None else Vectors(raw, context.images)
        self.twins = cache(self._twins)
        self.shared = SharedStage()

    def audit(self, job: Job) -> Done:
        """A query that cannot be audited comes back with its error, and with no results at all."""
        start = time.perf_counter()
        record = query_record(job.query, job.position, job.attacked, self.context.ids)
        work = _QueryAudit(self, job)
        try:
            with torch.no_grad(), seeded(Stream.of(self.context.settings.seed, job.query.id)):
                work.run()
        except (QueryError, FloatingPointError) as error:
            return Done(QueryResult(query=record.model_copy(update={"error": str(error)})))
        costs = {
            "samples": work.drawn,
            "sampling_seconds": work.sampling_seconds,
            "seconds": time.perf_counter() - start,
        }
        result = QueryResult(
            query=record.model_copy(update={"notice": work.notice, **costs}),
            rankings=tuple(work.rankings),
            certificates=tuple(work.certificates),
            attacks=tuple(work.attacker.campaign.records),
        )
        return Done(result, work.blobs | work.attacker.campaign.blobs, work.plain_vector)

    def _twins(self, row: int) -> frozenset[int]:
        images = self.context.images or ()
        return frozenset(other for other, image in enumerate(images) if image == images[row] and other != row)


class _QueryAudit:
    def __init__(self, auditor: Auditor, job: Job) -> None:
        self.auditor, self.subject, self.job = auditor, auditor.subject, job
        self.settings, self.ids = auditor.context.settings, auditor.context.ids
        self.request = job.request.to(self.subject.model.device)
        self.x, self.contests = self.request.reference, job.contests(len(self.ids))
        self.shown = max(SHOWN, min(max(self.settings.k), 10))
        self.attacker = Attacker(Campaign(auditor.context, job, self.x, self.subject))
        self.rankings: list[RankingRecord] = []
        self.certificates: list[CertificateRecord] = []
        self.blobs: dict[str, bytes] = {}
        self.plain_vector: np.ndarray | None = None
        self.notice, self.drawn, self.sampling_seconds = "", 0, 0.0

    def run(self) -> None:
        if self.auditor.vectors is None:
            return self._of_service()
        bound = self.subject.model.bind(self.request)
        self.notice = bound.notice
        if bound.pseudo_target is not None:
            self.blobs[pseudo_picture(self.job.position)] = thumbnails.encode(to_image(bound.pseudo_target))
        self._plain(self.subject.behind_front(bound, None), self.auditor.vectors)
        for sigma, mode in product(self.settings.sigma, self.settings.offset):
            self._smoothed(self.subject.behind_front(bound, sigma), self.auditor.vectors, sigma, mode)

    def _plain(self, query: BoundQuery, gallery: Vectors) -> None:
        vector = query.vectors(self.x[None])[0].double()
        g = vector if query.w is None else vector - query.w
        self.plain_vector = vector.float().cpu().numpy()
        for scope, contest in self.contests.items():
            top = gallery.best(vector, contest.candidates, self.shown).tolist()
            each = [
                Rivals(gallery, target, contest.rivals_of(target), query.w) for target in contest.targets or top[:1]
            ]
            rank, target = min((rivals.rank(g), rivals.target) for rivals in each)
            self._rank(scope, None, None, query.conditional, target, rank, top)
            self.attacker.plain(scope, query, each, contest)

    def _smoothed(self, query: BoundQuery, gallery: Vectors, sigma: float, mode: str) -> None:
        settings = self.settings
        smoothing = Smoothing(sigma, settings.seed, self.subject.batches)
        search = OffsetSearch(settings.offset_rate, settings.offset_steps, settings.offset_cap)
        e: Tensor | None = None
        if mode != "none" and query.h is not None:
            with seeded(Stream.of(settings.seed, self.request.texts, sigma, mode)):  # nothing of the reference
                if mode == "query":
                    e = search.for_query(query, smoothing, self.x)
                else:
                    e = search.for_text(
                        query, smoothing, self.request.texts, [each.to(self.x) for each in self.job.pool]
                    )
            self.blobs[offset_name(self.job.position, sigma, mode)] = as_npy(e)
        smoothing, conditional = replace(smoothing, offset=e), query.conditional or mode == "query"
        with seeded(smoothing.stream(self.x, "bound")):  # so that attacks, which draw too, cannot change a certificate
            shared = self.auditor.shared if self.job.shares_reference else None
            samples = EmbeddingSamples(query, smoothing, self.x, gallery, self.contests, shared)
            radii = self._certify(samples, sigma, mode, conditional)
        for scope, contest in self.contests.items():
            rivals, vector = samples.rivals[scope], samples.vector
            tallies = agreement(samples.h, rivals, contest.candidates, settings.k)
            extra = {
                "agreement": tuple(Agreement(**tally._asdict()) for tally in tallies),
                "offset_norm": None if e is None else float(e.norm()),
            }
            top = gallery.best(vector, contest.candidates, self.shown).tolist()
            self._rank(scope, sigma, mode, conditional, rivals.target, rivals.rank(vector - rivals.w), top, **extra)
            self.attacker.smoothed(self.rankings[-1], samples, contest, radii[scope], search)

    def _of_service(self) -> None:
        subject, query = self.subject, self.job.query
        bound = subject.model.bind_search(self.request)

        def service(
            sigma: float | None, depth: int = max(self.shown, *self.settings.k) + len(query.targets)
        ) -> Service:
            front = partial(subject.front, sigma=sigma)
            return Service(bound, front, self.auditor.gallery, query.excluded, depth, self.auditor.twins)

        plain = service(None)
        top = plain.lists(self.x[None])[0]
        targets = query.targets or tuple(row for row in top[:1] if row >= 0)
        if not targets:
            raise QueryError("the service's top result is not in the gallery")
        rank, target = min((plain.rank(top, target), target) for target in targets)
        self._rank("gallery", None, None, False, target, rank, top)
        self.attacker.service(service(None, plain.depth + _SERVICE_ATTACK_DEPTH), targets, top)
        for sigma in self.settings.sigma:
            smoothing = Smoothing(sigma, self.settings.seed, subject.batches)
            with seeded(smoothing.stream(self.x, "bound")):
                samples = RankSamples(service(sigma), smoothing, self.x, query.targets)
                self._certify(samples, sigma, "none", False)
            median = int(np.sort(samples.ranks)[samples.count // 2])
            top = [row for row, _ in samples.points.most_common()]
            self._rank("gallery", sigma, "none", False, samples.targets["gallery"], median, top)

    def _rank(
        self,
        scope: str,
        sigma: float | None,
        mode: str | None,
        conditional: bool,
        target: int,
        rank: int,
        top: Iterable[int],
        **extra: object,
    ) -> None:
        fields = {
            "query": self.job.query.id,
            "scope": scope,
            "retriever": "plain" if sigma is None else "smoothed",
            "sigma": sigma,
            "offset": mode,
            "conditional": conditional,
            "target": self.ids[target],
            "rank": None if rank == ABSENT else rank,
            "top": [self.ids[row] for row in top if row >= 0][: self.shown],
        }
        self.rankings.append(RankingRecord.model_validate(fields | extra))

    def _certify(
        self, samples: Samples, sigma: float, mode: str, conditional: bool
    ) -> dict[str, dict[int, dict[str, float]]]:
        """Stores a row for every look, and returns the last radii by scope, K and method."""
        radii: dict[str, dict[int, dict[str, float]]] = {
            scope: {k: {} for k in self.settings.k} for scope in self.contests
        }
        start, saved = time.perf_counter(), self.auditor.shared.seconds_saved
        for look in self._looks(samples, sigma):
            for (method, k), bound in look.bounds.items():
                certificate = Certificate.of(bound, sigma)
                radius = radii[look.scope][k][method] = min(certificate.radius, self.x.numel() ** 0.5)
                record = CertificateRecord(
                    query=self.job.query.id,
                    scope=look.scope,
                    sigma=sigma,
                    k=k,
                    method=method,
                    offset=mode,
                    n=look.n,
                    status=certificate.status,
                    radius=radius,
                    conditional=conditional,
                    target=self.ids[samples.targets[look.scope]],
                    alpha=look.alpha,
                    margin=certificate.margin if isfinite(certificate.margin) else None,
                    margin_lower=certificate.margin_lower if isfinite(certificate.margin_lower) else None,
                )
                self.certificates.append(record)
        self.drawn += samples.count
        # The report gives this as the cost of serving, where nothing is shared.
        self.sampling_seconds += time.perf_counter() - start + self.auditor.shared.seconds_saved - saved
        return radii

    def _looks(self, samples: Samples, sigma: float) -> Iterator[Look]:
        settings = self.settings
        if settings.stop_at_radius is None:
            return to_budget(samples, settings.k, settings.n, settings.alpha)
        stop = EarlyStop(settings.stop_at_radius / sigma, settings.n)
        return until_decided(samples, settings.k, stop, settings.stop_method or samples.methods[0], settings.alpha)
