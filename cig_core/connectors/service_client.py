"""HTTP requests to a user's service, within its time-out, retries, rate and cap."""

import os
from contextlib import suppress
from math import ceil
from typing import Any
from weakref import finalize

import httpx
import tenacity
from pyrate_limiter import Limiter, Rate
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from cig_core.credentials import redact
from cig_core.errors import InputError, QueryError
from cig_core.service_spec import ServiceSpec

_WORTH_RETRYING = (408, 429, 500, 502, 503, 504)
_LONGEST_PAUSE = 60  # seconds
_BACKING_OFF = tenacity.wait_exponential(0.2, _LONGEST_PAUSE)
_SHOWN_CHARACTERS = 200


class ServiceError(QueryError):
    """The service gave no usable answer. It was already tried again, where that could help."""


class ServiceClient:
    """The limits hold for one process. No redirect is followed: it could take the token to another host."""

    def __init__(self, spec: ServiceSpec) -> None:
        self.spec, self.sent, self._token = spec, 0, _token(spec)
        scheme = "Bearer " if spec.token_header.lower() == "authorization" else ""
        headers = {spec.token_header: scheme + self._token} if self._token else {}
        self._http = httpx.Client(headers=headers, timeout=spec.timeout)
        self._limiter = Limiter(Rate(1, ceil(1000 / spec.rate)), buffer_ms=0)
        finalize(self, self._http.close)

    def request(self, method: str, url: str, **content: Any) -> httpx.Response:
        """A response of the kind 2xx."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            stop=tenacity.stop_after_attempt(1 + self.spec.retries),
            wait=_pause,
            reraise=True,
        )
        try:
            return retrying(self._once, method, url, content)
        except httpx.HTTPStatusError as error:
            status = error.response.status_code
            hint = "; check the variable that token-env names" if status in (401, 403) else ""
            raise self.error(f"answered HTTP {status}{hint}", error.response.text) from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise self.error(f"did not answer ({type(error).__name__})", str(error)) from None

    def error(self, what: str, quoted: str = "") -> ServiceError:
        """The run stores its message, and a service may echo the token."""
        quoted = redact(quoted.replace(self._token, "[hidden]") if self._token else quoted)
        shown = " ".join(quoted.split())[:_SHOWN_CHARACTERS]
        return ServiceError(f"{self.spec.in_words()} {what}" + (f": {shown}" if shown else ""))

    def _once(self, method: str, url: str, content: dict[str, Any]) -> httpx.Response:
        if self.sent >= self.spec.max_requests:
            raise self.error(f"has had its {self.sent:,} requests; raise max-requests, or run the command again")
        self.sent += 1
        self._limiter.try_acquire()
        return self._http.request(method, url, **content).raise_for_status()


def _token(spec: ServiceSpec) -> str:
    if spec.token_env is None:
        return ""
    token = os.environ.get(spec.token_env, "").strip()
    if not (token and token.isascii() and token.isprintable()):
        raise InputError(f"set the environment variable {spec.token_env} to the token of {spec.in_words()}")
    return token


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code in _WORTH_RETRYING
    return isinstance(error, httpx.TransportError)


def _pause(state: tenacity.RetryCallState) -> float:
    """As long as Retry-After asks, in seconds or by a date, and at least the usual pause."""
    error, asked = state.outcome.exception() if state.outcome else None, 0.0
    if isinstance(error, httpx.HTTPStatusError):
        with suppress(InvalidHeader):
            asked = Retry().parse_retry_after(error.response.headers.get("Retry-After", "0"))
    return max(_BACKING_OFF(state), min(asked, _LONGEST_PAUSE))
