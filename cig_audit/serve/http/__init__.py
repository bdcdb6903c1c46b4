"""The HTTP interface of a served retriever."""

import asyncio
import ipaddress
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import FileResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from cig_audit.serve.guarantee import Guarantee
from cig_audit.serve.http.form import REQUEST_BODY
from cig_audit.serve.http.pictures import NOT_STORED, PictureRoutes
from cig_audit.serve.http.searches import SearchRoutes
from cig_audit.serve.served import ServedRetriever
from cig_audit.settings.commands import TOKEN_VARIABLE, Limits

_PAGE = Path(__file__).with_name("page")
_PAGE_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src blob: data:; frame-ancestors 'none'"}
_REFUSALS: dict[int | str, dict[str, Any]] = {
    400: {"description": "The form is broken"},
    401: {"description": "The bearer token is missing or wrong"},
    403: {"description": "There is no token, and the request comes from another site"},
    408: {"description": "The upload was too slow"},
    413: {"description": "Too many bytes, pixels or characters"},
    415: {"description": "The body is not multipart/form-data"},
    422: {"description": "The picture cannot be read, or a field is wrong"},
    502: {"description": "The retriever failed"},
    503: {"description": "Too many requests wait, the index is down, or the model has changed"},
    504: {"description": "The retriever gave no answer in time"},
}


def create_app(
    retriever: ServedRetriever, limits: Limits, token: str | None = None, on_loopback: bool = True
) -> FastAPI:
    searches = SearchRoutes(retriever, limits)
    pictures = PictureRoutes(retriever, limits, shows_queries=on_loopback or token is not None)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        rechecking = asyncio.create_task(searches.rechecks.forever())
        yield
        rechecking.cancel()
        for workers in (searches.workers, searches.rechecks.worker, pictures.worker):
            workers.close()

    async def guarantee() -> Guarantee:
        """What is promised, what is not, and the audit behind it."""
        return retriever.guarantee

    async def metrics() -> Response:
        """For Prometheus."""
        return Response(generate_latest(searches.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def not_stored(response: Response) -> None:
        response.headers.update(NOT_STORED)

    private = APIRouter(dependencies=[*access_rules(token, on_loopback), Depends(not_stored)])
    private.post(
        "/search", responses=_REFUSALS, openapi_extra={"requestBody": REQUEST_BODY}, response_model_exclude_unset=True
    )(searches.search)
    _get(private, "/guarantee", guarantee)
    _get(private, "/metrics", metrics, response_class=Response)
    _get(private, "/thumbnail", pictures.thumbnail, response_class=Response)
    _get(private, "/examples", pictures.examples)
    _get(private, "/example", pictures.example, response_class=Response)

    # FastAPI's pages for OpenAPI would load scripts from another host.
    app = FastAPI(
        title="cig-audit serve", version=version("cig-audit"), lifespan=lifespan, docs_url=None, redoc_url=None
    )
    app.include_router(private)
    _get(app.router, "/health", searches.health)
    for route, file in (("/", "index.html"), ("/page.css", "page.css"), ("/page.js", "page.js")):
        app.add_route(route, partial(_page_file, file), include_in_schema=False)
    return app


def _get(router: APIRouter, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
    """A route for GET and for HEAD, which load balancers send."""
    router.add_api_route(path, endpoint, methods=["GET"], **options)
    router.add_api_route(path, endpoint, methods=["HEAD"], include_in_schema=False, **options)


async def _page_file(name: str, _: Request) -> Response:
    return FileResponse(_PAGE / name, headers=_PAGE_HEADERS)


def access_rules(token: str | None, on_loopback: bool) -> list[Any]:
    """FastAPI's dependencies for every route that shows the gallery or the audit."""
    if token is None:
        return [Depends(_own_origin), Depends(_loopback_host)] if on_loopback else [Depends(_own_origin)]

    async def bearer(given: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> None:
        if not secrets.compare_digest(given.credentials.encode(), token.encode()):
            raise HTTPException(401, "the bearer token is wrong", {"WWW-Authenticate": "Bearer"})

    return [Depends(bearer)]


async def _own_origin(request: Request) -> None:
    """Browsers say where a request comes from, in one header or both. Other clients send neither."""
    headers = request.headers
    if site := headers.get("sec-fetch-site"):
        foreign = site not in ("same-origin", "none")
    else:
        foreign = "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")
    if foreign:
        raise HTTPException(403, "a page of another site may not use this server")


async def _loopback_host(request: Request) -> None:
    """A site can point its own name at 127.0.0.1 (DNS rebinding), and its page then has the server's origin."""
    try:
        name = urlsplit("//" + request.headers.get("host", "localhost")).hostname or ""
        local = name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        local = False
    if not local:
        raise HTTPException(403, f"with no {TOKEN_VARIABLE}, this server answers only to localhost or 127.0.0.1")
