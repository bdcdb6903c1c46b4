"""POST /search, with the health, the rechecks and the metrics of what answers it."""

import asyncio
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from fastapi import HTTPException, Request, Response
from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from cig_audit.progress import say
from cig_audit.serve.guarantee import Guarantee, Reply
from cig_audit.serve.http.form import Uploads, boundary_of, read_form
from cig_audit.serve.http.workers import Workers
from cig_audit.serve.served import ServedRetriever
from cig_audit.settings.commands import RETRY_SOON, Limits
from cig_core.credentials import redact
from cig_core.data.pictures import PictureTooLarge
from cig_core.errors import InputError, QueryError, RunError, in_brief
from cig_core.service_spec import VOTING_HEADER

_PAUSE_AFTER_FAILURE = 2.0  # seconds. Clients can cause failures, so these must not start rechecks without end
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_COPIES = (0, 16, 32, 64, 128, 256, 512, 1024)  # where a vote may stop
_DOWN = "the gallery, index or model behind it is down, or has changed"


class Rechecks:
    def __init__(self, retriever: ServedRetriever, limits: Limits) -> None:
        self.problem = ""  # what the last one found
        self._retriever, self._seconds = retriever, limits.recheck_seconds
        self.worker = Workers(1, 1, limits.answer_seconds)
        self._wanted = asyncio.Event()

    def soon(self) -> None:
        """After a search has failed or met a new item, so that the health need not wait for the whole pause."""
        self._wanted.set()

    async def forever(self) -> None:
        shortest = min(self._seconds, _PAUSE_AFTER_FAILURE)
        while True:
            await asyncio.sleep(shortest)
            if not self.problem:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._wanted.wait(), self._seconds - shortest)
            self._wanted.clear()
            await self._recheck()

    async def _recheck(self) -> None:
        before = self.problem
        try:
            await self.worker.run(self._retriever.recheck)
            self.problem = ""
        except Exception as error:  # whatever it is, the rechecks must go on
            self.problem = redact(in_brief(error))
        if self.problem != before:
            say(f"Error: {self.problem}" if self.problem else "The recheck passes again.")


class Metrics(Collector):
    """Each server has a registry of its own."""

    def __init__(self, guarantee: Callable[[], Guarantee]) -> None:
        self._guarantee, self.registry = guarantee, CollectorRegistry()
        own: dict[str, Any] = {"namespace": "cig_audit", "registry": self.registry}
        self._requests = Counter("requests", "Searches, by HTTP status", ["status"], **own)
        self._seconds = Histogram("request_seconds", "From upload to answer", ["certify"], buckets=_SECONDS, **own)
        self._copies = Histogram("copies", "Noisy copies that a request's vote drew", buckets=_COPIES, **own)
        places = range(guarantee().k + 1)
        self._put_back = Histogram("put_back", "Results that the plain retriever's own K lacked", buckets=places, **own)
        self._failures = Counter("deployed_failures", "Searches that the guard answered alone", **own)
        self.registry.register(self)

    def refused(self, status: int) -> None:
        self._requests.labels(status).inc()

    def answered(self, answer: Reply, certify: bool, seconds: float) -> None:
        self._requests.labels(200).inc()
        self._seconds.labels(str(certify).lower()).observe(seconds)
        self._copies.observe(answer.copies)
        if answer.put_back is not None:
            self._put_back.observe(answer.put_back)
        if answer.deployed_problem:
            self._failures.inc()

    def collect(self) -> Iterator[Metric]:
        """A stale audit has no figures, so their gauges go."""
        guarantee = self._guarantee()
        audit = guarantee.audit
        for name, meaning, value in (
            ("gallery_items", "Items that are searched", guarantee.gallery.size),
            ("gallery_left_out", "Items whose pictures could not be embedded", guarantee.gallery.left_out),
            ("audit_stale", "1 if the gallery has changed since the audit", audit.state == "stale"),
            ("audit_put_back", "The mean of put_back for the audit's honest queries", audit.put_back),
            ("audit_copies", "The mean of copies for the audit's honest queries", audit.copies),
        ):
            if value is not None:
                yield GaugeMetricFamily(f"cig_audit_{name}", meaning, value)


class SearchRoutes:
    def __init__(self, retriever: ServedRetriever, limits: Limits) -> None:
        self.retriever, self.limits = retriever, limits
        self.uploads, self.rechecks = Uploads(limits), Rechecks(retriever, limits)
        self.workers = Workers(limits.workers, limits.max_waiting, limits.answer_seconds)
        self.metrics = Metrics(lambda: retriever.guarantee)

    async def search(self, request: Request, response: Response) -> Reply:
        """K items, best first. With `certify`, each says within how many steps it holds."""
        try:
            boundary = boundary_of(request)
            body = await self.uploads.receive(request)
            start = time.monotonic()
            answer, certify = await self.workers.run(partial(self._answer, body, boundary), request)
        except Exception as error:
            if isinstance(error, QueryError | RunError):
                self.rechecks.soon()
            refusal = _as_refusal(error)
            self.metrics.refused(refusal.status_code)
            raise refusal from None
        self.metrics.answered(answer, certify, time.monotonic() - start)
        if answer.audit != self.retriever.guarantee.audit.state:
            self.rechecks.soon()
        if answer.deployed_problem:
            say(f"The guard answered alone, since the plain retriever failed: {answer.deployed_problem}")
            answer.deployed_problem = "it failed or was late; the server's log says why"
        response.headers[VOTING_HEADER] = self.retriever.guarantee.identity
        return answer

    def _answer(self, body: bytes, boundary: bytes) -> tuple[Reply, bool]:
        form = read_form(body, boundary, self.limits)
        return self.retriever.answer(**vars(form), max_pixels=self.limits.max_pixels), form.certify

    async def health(self) -> dict[str, str]:
        """200 once it is ready. 503 while a search hangs, and where the last recheck failed."""
        if self.workers.stuck:
            raise HTTPException(503, "a search is past its deadline, and has not ended", RETRY_SOON)
        if self.rechecks.problem:
            raise HTTPException(503, _DOWN, RETRY_SOON)
        return {"status": "ok"}


def _as_refusal(error: Exception) -> HTTPException:
    """The client learns what was wrong with its request. What went wrong behind the server goes to the log alone."""
    if isinstance(error, HTTPException):
        return error
    if isinstance(error, InputError):
        return HTTPException(413 if isinstance(error, PictureTooLarge) else 422, redact(str(error)))
    if not isinstance(error, QueryError | RunError):
        say(redact("".join(traceback.format_exception(error))))
        return HTTPException(500, "the server failed; its log says why")
    say(f"Error: {redact(str(error))}")
    if isinstance(error, RunError):
        return HTTPException(503, _DOWN, RETRY_SOON)
    return HTTPException(502, "the retriever failed; the server's log says why")
