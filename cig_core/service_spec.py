"""The [service] table of audit.toml: how to ask a remote service, and where its answer has the result."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self
from urllib.parse import parse_qsl, urlsplit

import jmespath
from pydantic import AfterValidator, ConfigDict, Field, JsonValue, model_validator

from cig_core.options import Options

PLACEHOLDER = re.compile(r"\{(image|images|text|k)\}")
VOTING_HEADER = "Cig-Audit-Served"  # on each answer of `cig-audit serve`: the identity of the retriever that voted

_LIKE_A_PLACEHOLDER = re.compile(r"\{\{ *(?i:images?|text|k) *\}\}|\{(?i:images?|text|k)\}|\A\{ *\w+ *\}\Z|\{[a-z_]+\}")
# Of a field's whole name, as in "auth.key". Further down, "key" is what a filter calls a column.
_SECRET_NAME = re.compile(r"(token|secret|password|api[-_]?key|signature|(^|(auth|credential)\w*\.)(key|sig))$", re.I)
_STORED = "the run stores this table, so a credential belongs in the environment variable that token-env names"


def _http_without_credentials(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or not url.isprintable():
        raise ValueError("should begin with http:// or https://, and name a host")
    if "@" in parts.netloc or any(_SECRET_NAME.search(name) for name, _ in parse_qsl(parts.query)):
        raise ValueError(_STORED)
    _check_placeholders(url)
    _refuse_placeholders(parts.netloc + parts.fragment, "a URL's host or fragment")
    if pictures := placeholders(url) & {"image", "images"}:
        raise ValueError(f"{{{pictures.pop()}}} is not filled in where it stands, in a URL; make it a field")
    return url


def _jmespath(path: str) -> str:
    _refuse_placeholders(path, "a JMESPath")
    jmespath.compile(path)  # its errors are ValueErrors
    return path


def _a_variables_name(name: str) -> str:
    if not name.isidentifier():
        raise ValueError("should be the name of an environment variable, not the token itself")
    return name


_Url = Annotated[str, AfterValidator(_http_without_credentials)]
_JmesPath = Annotated[str, AfterValidator(_jmespath)]


class ServiceSpec(Options):
    """The defaults fit `cig-audit serve`."""

    model_config = ConfigDict(alias_generator=lambda name: name.replace("_", "-"), validate_by_name=True)

    url: _Url
    format: Literal["multipart", "json"] = "multipart"
    fields: dict[str, JsonValue] = Field({"image": "{image}", "text": "{text}"})
    ids: _JmesPath | None = None
    embedding: _JmesPath | None = None  # in place of `ids`
    gallery_url: _Url | None = None  # where gallery pictures are embedded. Default: `url`, with an empty text
    gallery_fields: dict[str, JsonValue] | None = None
    image_size: int = Field(224, gt=0, le=4096)
    batch: int = Field(32, gt=0)  # pictures in a request that has {images}
    version: str = ""  # the user's name for what is deployed

    token_env: Annotated[str, AfterValidator(_a_variables_name)] | None = None
    token_header: str = Field("Authorization", pattern=r"^[A-Za-z0-9-]+$")
    timeout: float = Field(30.0, gt=0)
    retries: int = Field(3, ge=0)
    rate: float = Field(10.0, gt=0)
    max_requests: int = Field(20_000, gt=0)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.ids and self.embedding:
            raise ValueError("give ids or embedding, not both")
        if (self.gallery_url or self.gallery_fields) and not self.embedding:
            raise ValueError("gallery-url and gallery-fields go with embedding")
        for fields in (self.fields, self.fields if self.gallery_fields is None else self.gallery_fields):
            _check_fields(fields, self.format)
        return self

    @property
    def path(self) -> str:
        return self.embedding or self.ids or "results[].id"

    def in_words(self) -> str:
        parts = urlsplit(self.url)
        return f"the service at {parts.netloc}{parts.path}"


def placeholders(template: JsonValue) -> set[str]:
    return set(PLACEHOLDER.findall(json.dumps(template)))


def _check_fields(fields: dict[str, JsonValue], format: str) -> None:
    if len(placeholders(fields) & {"image", "images"}) != 1:
        raise ValueError('the fields need "{image}" for one picture in each request, or else "{images}" for several')
    for name in fields:
        _refuse_placeholders(name, "the name of a field at the top")
    for name, text in _texts("", fields):
        _check_placeholders(text)
        _check_placeholders(name)
        if "{images}" in name:
            raise ValueError('{images} is a list, and cannot be part of a name; use "{image}"')
        if _SECRET_NAME.search(name) and PLACEHOLDER.sub("", text):
            raise ValueError(f'the field "{name}" looks like a credential; {_STORED}')
        alone = ("{image}", "{images}") if format == "multipart" else ("{images}",)
        if any(each in text and each != text for each in alone):
            raise ValueError(f'{" and ".join(alone)} must be a whole value here, unlike in "{name}"')
    if format == "multipart" and any(isinstance(value, dict | list) for value in fields.values()):
        raise ValueError('a form has no nested fields; use format = "json"')


def _check_placeholders(text: str) -> None:
    for found in _LIKE_A_PLACEHOLDER.findall(text):
        if not PLACEHOLDER.fullmatch(found):
            raise ValueError(f"{found} is not one of {{image}}, {{images}}, {{text}} and {{k}}")


def _refuse_placeholders(text: str, place: str) -> None:
    if found := PLACEHOLDER.search(text):
        raise ValueError(f"{found[0]} is not filled in where it stands, in {place}")


def _texts(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """Each value in a template, with its field's whole name. What is not a string counts as an empty one."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _texts(f"{name}.{key}" if name else key, item)
    elif isinstance(value, list):
        for item in value:
            yield from _texts(name, item)
    else:
        yield name, value if isinstance(value, str) else ""
