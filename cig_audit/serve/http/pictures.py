"""The pictures that the page shows: thumbnails, and audited queries to try."""

from collections.abc import Callable
from functools import lru_cache, partial

from fastapi import HTTPException, Request, Response

from cig_audit import thumbnails
from cig_audit.serve.examples import Example
from cig_audit.serve.http.workers import Workers
from cig_audit.serve.served import ServedRetriever
from cig_audit.settings.commands import Limits
from cig_core.data.pictures import Picture, as_png
from cig_core.errors import InputError

NOT_STORED = {"Cache-Control": "no-store"}  # or Back shows an old audit, and shows it without the token
_REMEMBERED_THUMBNAILS = 1024
_WAITING_PICTURES = 256


class PictureRoutes:
    """They have a worker of their own, so they take no search's place."""

    def __init__(self, retriever: ServedRetriever, limits: Limits, shows_queries: bool) -> None:
        """The audit's photos may be customers', so a server that is open to anyone does not show them."""
        self.retriever, self.shows_queries = retriever, shows_queries
        self.worker = Workers(1, _WAITING_PICTURES, limits.answer_seconds)
        self._thumbnail = lru_cache(_REMEMBERED_THUMBNAILS)(self._encoded)  # by the gallery's digest too
        self._queries = lru_cache(1)(lambda gallery: retriever.audited_queries())

    async def thumbnail(self, request: Request, id: str) -> Response:
        """A small picture of a gallery item."""
        work = partial(self._thumbnail, id, self.retriever.guarantee.gallery.digest)
        return Response(await self._read(work, request), 200, NOT_STORED, "image/webp")

    async def examples(self, request: Request) -> list[Example]:
        """A few audited queries, to try."""
        return [example for example, _ in (await self._offered(request)).values()]

    async def example(self, request: Request, id: str) -> Response:
        """The picture of one of them."""
        if (query := (await self._offered(request)).get(id)) is None:
            raise HTTPException(404, "there is no example with this id")
        _, picture = query
        return Response(await self._read(lambda: as_png(picture.load()), request), 200, NOT_STORED, "image/png")

    async def _offered(self, request: Request) -> dict[str, tuple[Example, Picture]]:
        if not self.shows_queries:
            return {}
        return await self.worker.run(partial(self._queries, self.retriever.guarantee.gallery.digest), request)

    def _encoded(self, name: str, gallery: str) -> bytes:
        if (picture := self.retriever.picture(name)) is None:
            raise HTTPException(404, "there is no picture for this id")
        return thumbnails.encode(picture.load())

    async def _read(self, work: Callable[[], bytes], request: Request) -> bytes:
        try:
            return await self.worker.run(work, request)
        except InputError as error:  # it names a file of the server's
            raise HTTPException(404, "the picture for this id cannot be read") from error
