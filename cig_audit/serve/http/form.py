"""Receives a search request's body and reads its form, in memory only. Whatever it would pass over, it refuses."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastapi import HTTPException, Request
from python_multipart import FormParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, parse_options_header
from starlette.requests import ClientDisconnect

from cig_audit.settings.commands import RETRY_SOON, Limits
from cig_core.errors import did_you_mean

_MOST_FIELDS = 100
_LONGEST_ID = 4096
_FIELDS = {
    "image": {"type": "string", "format": "binary", "description": "The picture, as a file"},
    "text": {"type": "string", "default": "", "description": "How the wanted item differs from the picture"},
    "exclude": {"type": "array", "items": {"type": "string"}, "description": "Ids to leave out of every list"},
    "gallery_id": {"type": "string", "description": "For a text offset: the picture's id, if it is a gallery item"},
    "certify": {"type": "boolean", "default": False, "description": "Prove within how many steps each result holds"},
}
REQUEST_BODY = {  # for OpenAPI
    "required": True,
    "content": {"multipart/form-data": {"schema": {"type": "object", "required": ["image"], "properties": _FIELDS}}},
}


class Uploads:
    """An upload holds no worker's place, only the bytes that have arrived. Where those of all pass the limit, the
    largest is dropped, so that uploads which stall cannot keep out a new one. Only the event loop's thread uses it."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._room = (limits.workers + limits.max_waiting) * limits.max_bytes
        self._arriving: dict[asyncio.Timeout, int] = {}  # the bytes so far, under each upload's deadline

    async def receive(self, request: Request) -> bytes:
        self._check_size(int(request.headers.get("content-length", 0)))
        body, deadline = bytearray(), asyncio.timeout(self._limits.upload_seconds)
        try:
            async with deadline:
                self._arriving[deadline] = 0
                async for chunk in request.stream():
                    body += chunk
                    self._check_size(len(body))
                    self._count(deadline, len(chunk))
        except TimeoutError as error:
            if deadline in self._arriving:
                raise HTTPException(408, f"the upload took more than {self._limits.upload_seconds:g} s") from error
            raise HTTPException(503, "too many uploads are under way; try again", RETRY_SOON) from error
        except ClientDisconnect as error:
            raise HTTPException(400, "the upload was cut short") from error
        finally:
            self._room += self._arriving.pop(deadline, 0)
        return bytes(body)

    def _check_size(self, size: int) -> None:
        if size > (most := self._limits.max_bytes):
            raise HTTPException(413, f"the request has more than {most:,} bytes; scale the picture down")

    def _count(self, deadline: asyncio.Timeout, size: int) -> None:
        if deadline not in self._arriving:  # it was dropped as this chunk came
            raise TimeoutError
        self._arriving[deadline] += size
        self._room -= size
        if self._room < 0:
            largest = max(self._arriving, key=self._arriving.__getitem__)
            self._room += self._arriving.pop(largest)
            if not largest.expired():
                largest.reschedule(0)


@dataclass(frozen=True)
class SearchForm:
    """Each field is the argument of that name to `ServedRetriever.answer`."""

    image: bytes
    text: list[str]
    exclude: list[str]
    gallery_id: str | None
    certify: bool


def boundary_of(request: Request) -> bytes:
    """It refuses what can be refused before the body is read."""
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind.lower() != b"multipart/form-data" or request.headers.get("content-encoding", "identity") != "identity":
        raise HTTPException(415, "send multipart/form-data, not compressed, with the fields image and text")
    if request.query_params:
        raise HTTPException(422, "give every field in the form, and none in the address")
    if not options.get(b"boundary"):
        raise HTTPException(400, "the form is broken: its Content-Type names no boundary")
    return options[b"boundary"]


def read_form(body: bytes, boundary: bytes, limits: Limits) -> SearchForm:
    fields, files = _parts(body, boundary)
    for name in {*map(_name, fields), *map(_name, files)} - _FIELDS.keys():  # a misspelt `exclude` is not none
        raise HTTPException(422, f'unknown field "{name[:50]}"{did_you_mean(name[:50], _FIELDS)}')
    if [_name(file) for file in files] != ["image"] or _values(fields, "image"):
        raise HTTPException(422, "give one file as the field image")
    texts, exclude, own = (_values(fields, name) for name in ("text", "exclude", "gallery_id"))
    if sum(map(len, texts)) > limits.max_text:
        raise HTTPException(413, f"the text has more than {limits.max_text:,} characters")
    if any(len(name) > _LONGEST_ID for name in (*exclude, *own)) or len(own) > 1:
        raise HTTPException(422, f"an id has at most {_LONGEST_ID:,} characters, and gallery_id is one id")
    if (certify := [value.lower() for value in _values(fields, "certify")]) not in ([], ["true"], ["false"]):
        raise HTTPException(422, "certify is true or false")
    image = files[0].file_object
    image.seek(0)
    excluded, gallery_id = [name for name in exclude if name], next(filter(None, own), None)
    return SearchForm(image.read(), texts, excluded, gallery_id, certify == ["true"])


def _parts(body: bytes, boundary: bytes) -> tuple[list[Field], list[File]]:
    """The parser itself passes over all that stands outside the boundaries, and drops a last part that has no end."""
    _, closed, after = body.partition(b"\r\n--" + boundary + b"--")
    if not closed or after.strip() or not body.lstrip().startswith(b"--" + boundary):
        raise HTTPException(400, "the form is broken or cut short: it must begin and end with its boundary")
    fields: list[Field] = []
    files: list[File] = []

    def keep(parts: list[Any], most: int, part: Field | File) -> None:
        if len(parts) == most:
            raise FormParserError(f"it may have one file, and {_MOST_FIELDS} other fields")
        parts.append(part)

    try:
        FormParser(
            "multipart/form-data",
            on_field=partial(keep, fields, _MOST_FIELDS),
            on_file=partial(keep, files, 1),
            boundary=boundary,
            config={"MAX_MEMORY_FILE_SIZE": len(body), "UPLOAD_ERROR_ON_BAD_CTE": True},
        ).write(body)
    except FormParserError as error:
        raise HTTPException(400, f"the form is broken: {str(error)[:200]}") from error
    return fields, files


def _name(part: Field | File) -> str:
    return (part.field_name or b"").decode(errors="replace")


def _values(fields: list[Field], name: str) -> list[str]:
    with suppress(UnicodeDecodeError):
        values = [(field.value or b"").decode() for field in fields if _name(field) == name]
        if not any("\0" in value for value in values):  # as UTF-16 has
            return values
    raise HTTPException(422, f"the field {name} is not text in UTF-8")
