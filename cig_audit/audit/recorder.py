"""Certifies one query's samples, and keeps its rankings and certificates as records."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import isfinite
from typing import Any

from certify.certificate import Certificate
from certify.looks import Look, to_budget, until_decided
from certify.methods import METHODS
from certify.retrievers import SERVED
from certify.samples import Samples
from certify.sampling.schedule import EarlyStop
from certify.search import ABSENT
from cig_audit.audit.job import Job, RunContext
from cig_audit.prepare.certifying import SHOWN, claims_of, clean_requests, search_depth, voting_of
from reports.records import CertificateRecord, RankingRecord, ServedAnswers

_MOST_SHOWN = 10
UNCERTIFIED_SAMPLES = 64  # under --no-certify: enough to see what the smoothed retriever returns


@dataclass(frozen=True)
class Smoothing:
    """Which of a run's smoothed retrievers."""

    sigma: float
    offset: str = "none"
    conditional: bool = False


class Recorder:
    def __init__(self, context: RunContext, job: Job, resize_covered: bool) -> None:
        self.context, self.job, self.resize_covered = context, job, resize_covered
        self.settings = context.settings.certificates
        self.shown = max(SHOWN, min(max(self.settings.k), _MOST_SHOWN))
        self.rankings: list[RankingRecord] = []
        self.certificates: list[CertificateRecord] = []
        self.blobs: dict[str, bytes] = {}
        self.notice, self.drawn, self.sampling_seconds = "", 0, 0.0

    def ranking(
        self, scope: str, smoothing: Smoothing | None, target: int, rank: int, top: Iterable[int], **more: Any
    ) -> RankingRecord:
        """`smoothing` is None for the plain retriever."""
        if smoothing is not None:
            more |= {"sigma": smoothing.sigma, "offset": smoothing.offset, "conditional": smoothing.conditional}
        record = RankingRecord(
            query=self.job.query.id,
            scope=scope,
            retriever="plain" if smoothing is None else "smoothed",
            target=self.context.ids[target],
            rank=None if rank == ABSENT else rank,
            top=self._names(top)[: self.shown],
            **more,
        )
        self.rankings.append(record)
        return record

    def certify(self, samples: Samples, smoothing: Smoothing) -> None:
        """Keeps a row for every look."""
        start = time.perf_counter()
        for look in self._looks(samples, smoothing.sigma):
            self.certificates += [self._certificate(samples, smoothing, look, method) for method in look.bounds]
        self.drawn += samples.count
        self.sampling_seconds += time.perf_counter() - start

    def served_answers(self, samples: Samples, scope: str) -> tuple[ServedAnswers, ...]:
        """Real requests for the clean picture. The bound is one-sided, so only they tell the clean recall."""
        if not any(METHODS[name].retriever is SERVED for name in self.context.methods):
            return ()
        voting, front, x = voting_of(self.settings), samples.front, samples.x
        search, right = samples.search(scope, search_depth(self.settings)), self.job.query.targets
        streams = (front.stream(x, "request").child(number) for number in range(clean_requests(self.settings)))
        requests = [voting.lists(front, search, x, stream) for stream in streams]
        answers = []
        for k in self.settings.k:
            results = [[result.row for result in voting.tally(lists, k)] for lists in requests]
            hits = sum(not set(rows).isdisjoint(right or [samples.targets[scope]]) for rows in results)
            answers.append(ServedAnswers(k=k, requests=len(results), hits=hits, top=self._names(results[0])))
        return tuple(answers)

    def _looks(self, samples: Samples, sigma: float) -> Iterator[Look]:
        settings, methods = self.settings, [METHODS[name] for name in self.context.methods]
        if not settings.certify or self.job.earlier is not None:
            samples.draw_to(min(settings.n, UNCERTIFIED_SAMPLES))
            return iter(())
        if settings.stop_at_radius is None:
            return to_budget(samples, methods, claims_of(settings), settings.n)
        stop = EarlyStop(settings.stop_at_radius / sigma, settings.n)
        return until_decided(samples, methods, claims_of(settings), stop, METHODS[self.context.headline_method])

    def _certificate(self, samples: Samples, smoothing: Smoothing, look: Look, method: str) -> CertificateRecord:
        certificate = Certificate.of(look.bounds[method], smoothing.sigma)
        whole = samples.x.numel() ** 0.5  # √D, which spans all pictures
        radius = min(certificate.radius, whole)
        return CertificateRecord(
            query=self.job.query.id,
            scope=look.scope,
            sigma=smoothing.sigma,
            k=look.claim.k,
            method=method,
            offset=smoothing.offset,
            n=look.n,
            status=certificate.status,
            radius=radius,
            upload_steps=255 * radius / whole if self.resize_covered else None,
            conditional=smoothing.conditional,
            target=self.context.ids[samples.targets[look.scope]],
            alpha=look.claim.alpha,
            margin=certificate.margin if isfinite(certificate.margin) else None,
            margin_lower=certificate.margin_lower if isfinite(certificate.margin_lower) else None,
        )

    def _names(self, rows: Iterable[int]) -> tuple[str, ...]:
        return tuple(self.context.ids[row] for row in rows if row >= 0)
