"""A retriever behind HTTP, as a [service] table describes it. It ranks or embeds, by what its answers hold.

Requests keep within the table's time-out, retries, rate and cap.
"""

import base64
import copy
import json
import os
import re
import sys
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from http.cookiejar import CookieJar, DefaultCookiePolicy
from ipaddress import ip_address, ip_network
from math import ceil
from typing import Any
from urllib.parse import quote, urlsplit

import httpx
import jmespath
import torch
from httpx_retries import Retry, RetryTransport
from jmespath.exceptions import JMESPathError
from pydantic import JsonValue
from pyrate_limiter import Limiter, Rate
from torch import Tensor

from cig_core.connectors import hit_ids, path_to_hits
from cig_core.credentials import redact
from cig_core.data.pictures import as_png
from cig_core.data.preprocessing import Preprocessing, levels_of, to_image
from cig_core.digests import digest
from cig_core.errors import InputError, PictureError, QueryError
from cig_core.retriever import BoundQuery, Model, Request, phrasings
from cig_core.service_spec import PLACEHOLDER, VOTING_HEADER, ServiceSpec, placeholders

_MAX_ANSWER_BYTES = 64 * 2**20
_SHOWN_CHARACTERS = 200
_REFUSES_THE_PICTURE = (400, 413, 415, 422)
_JSON_IN_A_STRING = re.compile(r'\s*[\[{][\s\[{]*"')  # as a form's field holds options: {"query": "{text}"}

_KEYS_OF_RESULTS = jmespath.compile("results[].sort(keys(@))")
_KEYS_OF_A_GUARD = {"id", "votes", "kept", "guarded"}


class ServiceClient:
    """The limits hold for one process. No redirect is followed: it could take the token to another host.

    No cookie and no connection is kept. Either would tie every request to one replica behind a load balancer, and
    the certificate would be about that replica alone.
    """

    def __init__(self, spec: ServiceSpec) -> None:
        self.spec, self.sent, self._token = spec, 0, _token(spec)
        self._limiter = Limiter(Rate(1, ceil(1000 / spec.rate)), buffer_ms=0)
        retry = Retry(
            total=spec.retries,
            allowed_methods=["GET", "POST"],
            status_forcelist=[408, 429, 500, 502, 503, 504],
            retry_on_exceptions=[httpx.TransportError],
            backoff_factor=0.1,
            backoff_jitter=0,
            max_backoff_wait=60,
        )
        scheme = "Bearer " if spec.token_header.lower() == "authorization" else ""
        self._http = httpx.Client(
            transport=RetryTransport(_Attempts([spec.url, spec.gallery_url or spec.url], self._wait_for_turn), retry),
            headers={spec.token_header: scheme + self._token} if self._token else {},
            cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
            timeout=spec.timeout,
        )

    def request(self, method: str, url: str, **content: Any) -> httpx.Response:
        """A response of the kind 2xx. What fails was already tried again, where that could help."""
        try:
            return self._http.request(method, url, **content).raise_for_status()
        except httpx.HTTPStatusError as error:
            status = error.response.status_code
            hint = ""
            if status in (401, 403):
                hint = f"; check the token in {self.spec.token_env}" if self._token else "; no token was sent"
            failure = self.error(f"answered HTTP {status}{hint}", error.response.text)
            raise (PictureError(str(failure)) if status in _REFUSES_THE_PICTURE else failure) from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise self.error(f"did not answer ({type(error).__name__})", str(error)) from None

    def error(self, what: str, quoted: str = "") -> QueryError:
        """The service gave no usable answer. The run stores the message, and a service may echo the token."""
        quoted = quoted.replace(self._token, "[hidden]") if self._token else quoted
        shown = redact(" ".join(quoted[: 100 * _SHOWN_CHARACTERS].split())[: 10 * _SHOWN_CHARACTERS])
        return QueryError(f"{self.spec.in_words()} {what}" + (f": {shown[:_SHOWN_CHARACTERS]}" if shown else ""))

    def _wait_for_turn(self) -> None:
        if self.sent >= self.spec.max_requests:
            raise self.error(f"has had its {self.sent:,} requests; raise max-requests, or run the command again")
        self.sent += 1
        self._limiter.try_acquire()


class _Attempts(httpx.BaseTransport):
    """Lies under the retries, so that each attempt is counted, and an answer that breaks off is asked for again."""

    def __init__(self, urls: list[str], before_each: Callable[[], None]) -> None:
        self._before_each = before_each
        self._by_host = {httpx.URL(url).netloc: _transport_to(url) for url in dict.fromkeys(urls)}

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        self._before_each()
        response, body = self._by_host[request.url.netloc].handle_request(request), bytearray()
        try:
            for part in response.iter_bytes():
                body += part
                if len(body) > _MAX_ANSWER_BYTES:
                    raise httpx.DecodingError(f"its answer is larger than {_MAX_ANSWER_BYTES >> 20} MB")
        finally:
            response.close()
        response.headers.pop("Content-Encoding", None)  # it is unpacked by now
        return httpx.Response(response.status_code, headers=response.headers, content=bytes(body))


def _transport_to(url: str) -> httpx.HTTPTransport:
    """Through the proxy that the environment names. httpx fails on IPv6 in NO_PROXY, and knows no ranges."""
    parts, proxies = urlsplit(url), urllib.request.getproxies()
    kind = parts.scheme if parts.scheme in proxies else "all"
    proxy = None if urllib.request.proxy_bypass(parts.netloc) else proxies.get(kind)
    for entry in proxies.get("no", "").split(","):
        with suppress(ValueError):
            if ip_address(parts.hostname or "") in ip_network(entry.strip(" []"), strict=False):
                proxy = None
    try:
        return httpx.HTTPTransport(
            proxy=f"http://{proxy}" if proxy and "://" not in proxy else proxy,
            limits=httpx.Limits(max_keepalive_connections=0),
        )
    except (ValueError, ImportError, httpx.InvalidURL) as error:
        raise InputError(
            f"the proxy in {kind.upper()}_PROXY cannot be used; give an http:// one, install httpx[socks] for "
            f"socks5://, or add {parts.hostname} to NO_PROXY"
        ) from error
    except OSError as error:
        raise InputError(f"the certificates in SSL_CERT_FILE or SSL_CERT_DIR cannot be read ({error})") from error


def _token(spec: ServiceSpec) -> str:
    if spec.token_env is None:
        return ""
    token = os.environ.get(spec.token_env, "").strip()
    if not (token and token.isascii() and token.isprintable()):
        raise InputError(f"set the environment variable {spec.token_env} to the token of {spec.in_words()}")
    return token


@dataclass(frozen=True)
class ServiceRequest:
    pictures: list[bytes]  # PNG files
    text: str = ""
    k: int = 1

    def address(self, url: str) -> str:
        """Dots are escaped too, since a text of ".." would lead to another path."""
        return PLACEHOLDER.sub(lambda found: quote(str(self._value(found[1])), safe="").replace(".", "%2E"), url)

    def content(self, format: str, fields: dict[str, JsonValue]) -> dict[str, Any]:
        """As keywords for httpx."""
        if format == "json":
            return {"json": self._filled(fields)}
        files, data = [], {}
        for name, template in fields.items():
            if template in ("{image}", "{images}"):
                files += [(name, ("picture.png", picture, "image/png")) for picture in self.pictures]
            else:
                value = self._filled(template)
                data[name] = value if isinstance(value, str) else json.dumps(value)
        return {"files": files, "data": data}

    def _filled(self, template: JsonValue) -> Any:
        if isinstance(template, dict):
            filled = {}
            for name, value in template.items():
                # Where the text is a name, it is left out if empty, and never takes another entry's place.
                if (key := str(self._filled(name))) == name or (key and key not in template):
                    filled[key] = self._filled(value)
            return filled
        if isinstance(template, list):
            return [self._filled(value) for value in template]
        if not isinstance(template, str):
            return template
        if whole := PLACEHOLDER.fullmatch(template):
            return self._value(whole[1])
        escaped = _as_in_json if _JSON_IN_A_STRING.match(template) else str
        return PLACEHOLDER.sub(lambda found: escaped(self._value(found[1])), template)  # one pass: the text stays text

    def _value(self, name: str) -> Any:
        if name in ("text", "k"):
            return self.text if name == "text" else self.k
        encoded = [base64.b64encode(picture).decode() for picture in self.pictures]
        return encoded if name == "images" else encoded[0]


def _as_in_json(value: object) -> str:
    return json.dumps(str(value))[1:-1]


def votes(response: httpx.Response) -> bool:
    """Whether this is an answer of `cig-audit serve`. A proxy may have dropped its header, so its exact shape counts
    too. A shop's results, which may have votes among their other keys, do not."""
    if VOTING_HEADER in response.headers:
        return True
    try:
        keys = _KEYS_OF_RESULTS.search(response.json())
    except (ValueError, RecursionError):  # not JSON, or results that are not objects
        return False
    return bool(keys) and all(each == ["id", "votes"] or set(each) >= _KEYS_OF_A_GUARD for each in keys)


def _out_of_a_string(embedding: Any) -> Any:
    """Some services, such as immich's, give the list as JSON inside a string."""
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(embedding)
    return embedding


def _is_number_or_null(value: Any) -> bool:
    return value is None or type(value) is float or (type(value) is int and abs(value) <= sys.float_info.max)


class Service(Model):
    pixels = "8bit"  # noisy copies travel clipped and rounded, and the certificate covers that
    uses_text = False  # a missing text column is no error: an empty text is sent
    _width = 0  # of the first embedding

    def __init__(self, spec: ServiceSpec, device: torch.device) -> None:
        self.spec, self.device, self.client = spec, device, ServiceClient(spec)
        self.image_size, self.preprocessing = spec.image_size, Preprocessing(spec.image_size)
        self.embeds = bool(spec.embedding)
        self._path = jmespath.compile(spec.path) if self.embeds else path_to_hits(spec.path)

    def weights_digest(self) -> str:
        """Not of its address, which may move. The run's fingerprint tells whether it still answers alike."""
        fixed = {"fields", "gallery_fields", "image_size", "batch", "version"}
        return digest(self.spec.model_dump_json(include=fixed), self.spec.path)

    def _ask(self, url: str, fields: dict[str, JsonValue], images: Tensor, text: str, k: int = 1) -> Iterator[Any]:
        """What the JMESPath finds for each picture."""
        several = "images" in placeholders(fields)
        for part in images.split(self.spec.batch if several else 1):
            request = ServiceRequest([as_png(to_image(pixels)) for pixels in part], text, k)
            response = self.client.request("POST", request.address(url), **request.content(self.spec.format, fields))
            found = self._found_in(response)
            each = found if several else [found]
            if self.embeds and isinstance(each, list):
                each = list(map(_out_of_a_string, each))
            if not (isinstance(each, list) and len(each) == len(part) and all(map(self._is_result, each))):
                wanted = "a list of numbers" if self.embeds else "a list of ids"
                wanted += f" for each of {len(part)} pictures" if several else ""
                raise self.client.error(f'gave an answer in which "{self.spec.path}" is not {wanted}', response.text)
            yield from each

    def _found_in(self, response: httpx.Response) -> Any:
        if votes(response):
            raise InputError(
                f"{self.spec.in_words()} already votes on noisy copies, so an audit would add a second layer of noise "
                "and certify another retriever. Check it with `cig-audit verify RUN --server URL`"
            )
        try:
            return self._path.search(response.json())
        except (JMESPathError, TypeError, OverflowError) as error:
            raise self.client.error(f'gave an answer that "{self.spec.path}" does not fit', str(error)) from None
        except (ValueError, RecursionError):
            raise self.client.error("gave an answer that is not JSON", response.text) from None

    def _is_result(self, value: Any) -> bool:
        if not isinstance(value, list):
            return False
        if self.embeds:  # JSON has no NaN, and writes null for it
            return bool(value) and all(map(_is_number_or_null, value))
        return all(item is None or type(item) in (str, int) for item in value)

    def search(self, images: Tensor, texts: tuple[str, ...], depth: int) -> list[list[str]]:
        lists = self._ask(self.spec.url, self.spec.fields, images, phrasings(texts)[0], depth)
        return [list(dict.fromkeys(hit_ids(ids)))[:depth] for ids in lists]

    def embed_gallery(self, images: Tensor) -> Tensor:
        spec = self.spec
        return self._stacked(self._ask(spec.gallery_url or spec.url, spec.gallery_fields or spec.fields, images, ""))

    def for_whole_pictures(self) -> "Service":
        """The same service, sent each picture at its own size, as its owner sends it."""
        whole = copy.copy(self)
        whole.preprocessing = levels_of  # type: ignore[assignment]
        return whole

    def bind(self, request: Request) -> BoundQuery:
        spec, text = self.spec, phrasings(request.texts)[0]
        return BoundQuery(lambda images, _: self._stacked(self._ask(spec.url, spec.fields, images, text)))

    def _stacked(self, embeddings: Iterator[list[float | None]]) -> Tensor:
        rows = [[torch.nan if value is None else float(value) for value in row] for row in embeddings]
        self._width = self._width or len(rows[0])
        if widths := {len(row) for row in rows} - {self._width}:
            raise self.client.error(f"gave an embedding of dimension {widths.pop()}, and before that {self._width}")
        return torch.tensor(rows, dtype=torch.float32, device=self.device)
