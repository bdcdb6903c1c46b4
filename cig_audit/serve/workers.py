"""The threads that answer requests, and the bounded queue in front of them."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from fastapi import HTTPException, Request

from cig_audit.serve.limits import Limits

T = TypeVar("T")

RETRY_SOON = {"Retry-After": "1"}


class Workers:
    """Only the event loop's thread uses it."""

    def __init__(self, limits: Limits) -> None:
        self._threads = ThreadPoolExecutor(limits.workers, thread_name_prefix="search")
        self._idle = asyncio.Semaphore(limits.workers)
        self._places = limits.workers + limits.max_waiting

    @contextmanager
    def place(self) -> Iterator[None]:
        """Taken before the upload is read, so that the places bound the memory too."""
        if self._places == 0:
            raise HTTPException(503, "too many requests are waiting; try again", RETRY_SOON)
        self._places -= 1
        try:
            yield
        finally:
            self._places += 1

    async def run(self, request: Request, work: Callable[[], T]) -> T:
        async with self._idle:
            if await request.is_disconnected():
                raise HTTPException(408, "the client left while it waited")
            return await asyncio.wrap_future(self._threads.submit(work))

    def close(self) -> None:
        self._threads.shutdown()
