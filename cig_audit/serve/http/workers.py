"""The threads that answer requests, and the bounded queue in front of them."""

import asyncio
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar

from fastapi import HTTPException, Request

from cig_audit.settings.commands import RETRY_SOON

T = TypeVar("T")


class Workers:
    """A request may wait for `seconds`, and then be worked on for as long. Only the event loop's thread uses it."""

    def __init__(self, count: int, max_waiting: int, seconds: float) -> None:
        self._max_waiting, self._seconds = max_waiting, seconds
        self._idle = asyncio.Semaphore(count)
        self._threads = ThreadPool(count)  # of daemon threads, so one that hangs does not keep the process from ending
        self._waiting: dict[asyncio.Timeout, str] = {}  # the client's address under each request's deadline, in order
        self._overdue: set[asyncio.Future[Any]] = set()

    @property
    def stuck(self) -> bool:
        """Whether some work is past its deadline. A thread cannot be stopped, so it keeps its place until it ends."""
        return bool(self._overdue)

    async def run(self, work: Callable[[], T], request: Request | None = None) -> T:
        await self._wait_for_a_worker(request.client.host if request and request.client else "")
        if request and await request.is_disconnected():
            self._idle.release()
            raise HTTPException(408, "the client left while it waited")
        outcome: Future[T] = Future()
        self._threads.apply_async(work, callback=outcome.set_result, error_callback=outcome.set_exception)
        job = asyncio.wrap_future(outcome)
        job.add_done_callback(self._finished)
        await asyncio.wait([job], timeout=self._seconds)
        if not job.done():
            self._overdue.add(job)
            raise HTTPException(504, f"the retriever gave no answer in {self._seconds:g} s")
        return job.result()

    def close(self) -> None:
        self._threads.close()

    def _finished(self, job: asyncio.Future[Any]) -> None:
        self._overdue.discard(job)
        self._idle.release()

    async def _wait_for_a_worker(self, client: str) -> None:
        deadline = asyncio.timeout(self._seconds)
        try:
            async with deadline:
                if self._idle.locked():
                    self._waiting[deadline] = client
                    self._shorten_queue()
                await self._idle.acquire()
        except TimeoutError as error:
            raise HTTPException(503, "too many requests are waiting; try again", RETRY_SOON) from error
        finally:
            self._waiting.pop(deadline, None)

    def _shorten_queue(self) -> None:
        """The client with the most requests loses its latest, so that no one client can keep the others out."""
        if len(self._waiting) > self._max_waiting:
            requests = Counter(self._waiting.values())
            latest = max(reversed(self._waiting), key=lambda deadline: requests[self._waiting[deadline]])
            del self._waiting[latest]
            if not latest.expired():
                latest.reschedule(0)
