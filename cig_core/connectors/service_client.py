"""HTTP requests to a user's service, within its time-out, retries, rate and cap."""

import base64
import json
import os
import re
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from http.cookiejar import CookieJar, DefaultCookiePolicy
from ipaddress import ip_address, ip_network
from math import ceil
from typing import Any
from urllib.parse import quote, urlsplit

import httpx
from httpx_retries import Retry, RetryTransport
from pydantic import JsonValue
from pyrate_limiter import Limiter, Rate

from cig_core.credentials import redact
from cig_core.errors import InputError, PictureError, QueryError
from cig_core.service_spec import PLACEHOLDER, ServiceSpec

_MAX_ANSWER_BYTES = 64 * 2**20
_SHOWN_CHARACTERS = 200
_REFUSES_THE_PICTURE = (400, 413, 415, 422)
_JSON_IN_A_STRING = re.compile(r'\s*[\[{][\s\[{]*"')  # as a form's field holds options: {"query": "{text}"}


class ServiceError(QueryError):
    """The service gave no usable answer. It was already tried again, where that could help."""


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
        """A response of the kind 2xx."""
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

    def error(self, what: str, quoted: str = "") -> ServiceError:
        """The run stores its message, and a service may echo the token."""
        quoted = quoted.replace(self._token, "[hidden]") if self._token else quoted
        shown = redact(" ".join(quoted[: 100 * _SHOWN_CHARACTERS].split())[: 10 * _SHOWN_CHARACTERS])
        return ServiceError(f"{self.spec.in_words()} {what}" + (f": {shown[:_SHOWN_CHARACTERS]}" if shown else ""))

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
