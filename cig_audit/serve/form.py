"""Reads a search request within the limits, and in memory only."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from fastapi import HTTPException, Request
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from cig_audit.serve.limits import Limits
from cig_core.errors import did_you_mean

_MOST_FIELDS = 100
_LONGEST_ID = 4096
_FIELDS = {
    "image": {"type": "string", "format": "binary", "description": "The picture, as a file"},
    "text": {"type": "string", "default": "", "description": "How the wanted item differs from the picture"},
    "exclude": {"type": "array", "items": {"type": "string"}, "description": "Ids to leave out of every list"},
    "gallery_id": {"type": "string", "description": "For a text offset: the picture's id, if it is a gallery item"},
}
REQUEST_BODY = {  # for OpenAPI
    "required": True,
    "content": {"multipart/form-data": {"schema": {"type": "object", "required": ["image"], "properties": _FIELDS}}},
}


@dataclass(frozen=True)
class SearchForm:
    image: bytes
    texts: list[str]
    exclude: list[str]
    gallery_id: str | None


async def read_form(request: Request, limits: Limits) -> SearchForm:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise HTTPException(415, "send multipart/form-data, with the fields image and text")
    parser = MultiPartParser(request.headers, _body(request, limits.max_bytes), max_files=1, max_fields=_MOST_FIELDS)
    parser.spool_max_size = parser.max_part_size = limits.max_bytes  # FastAPI's own would put a large file on disk
    try:
        async with asyncio.timeout(limits.upload_seconds):
            form = await parser.parse()
    except TimeoutError as error:
        raise HTTPException(408, f"the upload took more than {limits.upload_seconds:g} s") from error
    except (MultiPartException, ClientDisconnect) as error:
        raise HTTPException(400, f"the form is broken or cut short. {error}".strip()) from error
    try:
        return await _checked(form, limits)
    finally:
        await form.close()


async def _body(request: Request, max_bytes: int) -> AsyncGenerator[bytes, None]:
    too_large = HTTPException(413, f"the request has more than {max_bytes:,} bytes; scale the picture down")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    received = 0
    async for chunk in request.stream():
        received += len(chunk)
        if received > max_bytes:
            raise too_large
        yield chunk


async def _checked(form: FormData, limits: Limits) -> SearchForm:
    for name in form.keys() - _FIELDS.keys():  # a misspelt `exclude` must not pass for none
        raise HTTPException(422, f'unknown field "{name[:50]}"{did_you_mean(name[:50], _FIELDS)}')
    images = form.getlist("image")
    if len(images) != 1 or not isinstance(images[0], UploadFile):
        raise HTTPException(422, "give one file as the field image")
    texts, exclude, own = ([str(value) for value in form.getlist(name)] for name in ("text", "exclude", "gallery_id"))
    if sum(map(len, texts)) > limits.max_text:
        raise HTTPException(413, f"the text has more than {limits.max_text:,} characters")
    if any(len(name) > _LONGEST_ID for name in (*exclude, *own)) or len(own) > 1:
        raise HTTPException(422, f"an id has at most {_LONGEST_ID:,} characters, and gallery_id is one id")
    return SearchForm(await images[0].read(), texts, [name for name in exclude if name], next(filter(None, own), None))
