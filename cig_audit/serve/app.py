"""The HTTP interface of a served retriever."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import lru_cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import FileResponse, JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from cig_audit.audit import thumbnails
from cig_audit.progress import say
from cig_audit.serve.answer import Answer, Found
from cig_audit.serve.form import REQUEST_BODY, read_form
from cig_audit.serve.guarantee import Guarantee
from cig_audit.serve.limits import Limits
from cig_audit.serve.served import ServedRetriever
from cig_audit.serve.workers import RETRY_SOON, Workers
from cig_core.credentials import redact
from cig_core.data.pictures import PictureTooLarge
from cig_core.errors import InputError, QueryError, RunError
from cig_core.service_spec import VOTING_HEADER

_PAGE = Path(__file__).with_name("page")
_PAGE_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src blob: data:; frame-ancestors 'none'"}
_REMEMBERED_THUMBNAILS = 1024
_THUMBNAIL_LIMITS = Limits(workers=1, max_waiting=256)
_REFUSALS: dict[int | str, dict[str, Any]] = {
    400: {"description": "The form is broken"},
    401: {"description": "The bearer token is missing or wrong"},
    408: {"description": "The upload was too slow"},
    413: {"description": "Too many bytes, pixels or characters"},
    415: {"description": "The body is not multipart/form-data"},
    422: {"description": "The picture cannot be read, or a field is wrong"},
    502: {"description": "The retriever failed"},
    503: {"description": "Too many requests wait, or the index is down or has changed"},
}


class Rechecks:
    """A database or a remote service can change, or go down, while we serve."""

    def __init__(self, retriever: ServedRetriever) -> None:
        self.retriever, self.problem = retriever, ""

    async def every(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds)
            before = self.problem
            try:
                await asyncio.to_thread(self.retriever.recheck)
                self.problem = ""
            except RunError as error:
                self.problem = redact(str(error))
            if self.problem != before:
                say(f"Error: {self.problem}" if self.problem else "All is as it was audited again.")


def create_app(retriever: ServedRetriever, limits: Limits, token: str | None = None) -> FastAPI:
    workers, thumbnailers, watch = Workers(limits), Workers(_THUMBNAIL_LIMITS), Rechecks(retriever)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        watching = asyncio.create_task(watch.every(limits.recheck_seconds))
        yield
        watching.cancel()
        workers.close()
        thumbnailers.close()

    # FastAPI's pages for OpenAPI would load scripts from another host.
    app = FastAPI(
        title="cig-audit serve", version=version("cig-audit"), lifespan=lifespan, docs_url=None, redoc_url=None
    )
    guarded = APIRouter(dependencies=[] if token is None else [_bearer(token)])

    @guarded.post("/search", responses=_REFUSALS, openapi_extra={"requestBody": REQUEST_BODY})
    async def search(request: Request, response: Response) -> Answer:
        """The K items with the most votes, best first. The noise is fresh, so the votes differ each time."""
        with workers.place():
            form = await read_form(request, limits)
            vote = partial(
                retriever.vote, exclude=form.exclude, gallery_id=form.gallery_id, max_pixels=limits.max_pixels
            )
            matches = await workers.run(request, partial(vote, form.image, form.texts))
        response.headers.update({VOTING_HEADER: retriever.guarantee.identity, "Cache-Control": "no-store"})
        return Answer(results=[Found(id=match.id, votes=match.votes) for match in matches])

    @guarded.get("/guarantee")
    async def guarantee() -> Guarantee:
        """What is promised, what is not, and the audit behind it."""
        return retriever.guarantee

    @lru_cache(_REMEMBERED_THUMBNAILS)
    def encoded(name: str) -> bytes:
        if (picture := retriever.picture(name)) is None:
            raise HTTPException(404, "there is no picture for this id")
        return thumbnails.encode(picture)

    @guarded.get("/thumbnail", response_class=Response, responses={200: {"content": {"image/webp": {}}}})
    async def thumbnail(request: Request, id: str) -> Response:
        """A small picture of a gallery item."""
        try:
            with thumbnailers.place():
                return Response(await thumbnailers.run(request, partial(encoded, id)), media_type="image/webp")
        except InputError as error:  # it names a file of the server's
            raise HTTPException(404, "the picture for this id cannot be read") from error

    @app.get("/health")
    async def health() -> dict[str, str]:
        """200 once it is ready, and 503 where the last check found its index or service down or changed."""
        if watch.problem:
            raise HTTPException(503, "the index or service behind it is down, or has changed", RETRY_SOON)
        return {"status": "ok"}

    for route, file in (("/", "index.html"), ("/page.css", "page.css"), ("/page.js", "page.js")):
        app.add_route(route, partial(_page_file, file), include_in_schema=False)
    app.include_router(guarded)
    for kind in (InputError, QueryError, RunError):
        app.add_exception_handler(kind, _as_response)
    return app


def _bearer(token: str) -> Any:
    async def require(given: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> None:
        if not secrets.compare_digest(given.credentials.encode(), token.encode()):
            raise HTTPException(401, "the bearer token is wrong", {"WWW-Authenticate": "Bearer"})

    return Depends(require)


async def _page_file(name: str, _: Request) -> Response:
    return FileResponse(_PAGE / name, headers=_PAGE_HEADERS)


async def _as_response(_: Request, error: Exception) -> Response:
    """The client learns what was wrong with its request. What went wrong behind the server goes to the log alone."""
    if isinstance(error, InputError):
        return JSONResponse({"detail": redact(str(error))}, 413 if isinstance(error, PictureTooLarge) else 422)
    say(f"Error: {redact(str(error))}")
    if isinstance(error, RunError):
        return JSONResponse({"detail": "the index or service behind it is down, or has changed"}, 503, RETRY_SOON)
    return JSONResponse({"detail": "the retriever failed; the server's log says why"}, 502)
