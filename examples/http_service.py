"""Audits a retriever behind HTTP. Copy this file, and change `encode` and the three requests to fit your service.
Most services need no code: see docs/services.md.

    export RETRIEVER_URL=https://search.example.com RETRIEVER_TOKEN=...
    cig-audit run --retriever examples/http_service.py:embeddings ...   # it returns vectors
    cig-audit run --retriever examples/http_service.py:ranked ...       # it returns only ids

Take credentials from the environment, as here. They are then never stored, and are hidden in error messages.
"""

import base64
import io
import json
import os
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass, field
from email.utils import mktime_tz, parsedate_tz
from http.client import HTTPException
from typing import Any

import torch
from PIL import Image
from torch import Tensor

IMAGES_A_REQUEST = 32
WORTH_RETRYING = (408, 429, 500, 502, 503, 504)


class NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would take the token to another host."""

    def redirect_request(self, *_: Any) -> None:
        return None


def seconds_asked(retry_after: str) -> float:
    """The header holds a number of seconds, or a date."""
    if retry_after.strip().isdecimal():
        return int(retry_after)
    date = parsedate_tz(retry_after)
    return mktime_tz(date) - time.time() if date else 0


def setting(name: str, default: float) -> Any:
    return field(default_factory=lambda: float(os.environ.get(f"RETRIEVER_{name}", default)))


@dataclass
class Client:
    """The limits hold for one process; each Ray worker has its own."""

    timeout: float = setting("TIMEOUT", 30)  # seconds
    retries: float = setting("RETRIES", 3)
    rate: float = setting("RATE", 10)  # requests a second
    cap: float = setting("MAX_REQUESTS", 20_000)  # retries count too
    sent: int = 0
    next_time: float = 0.0

    def post(self, path: str, body: dict[str, Any]) -> Any:
        headers = {"Content-Type": "application/json"}
        if token := os.environ.get("RETRIEVER_TOKEN"):
            headers["Authorization"] = f"Bearer {token}"
        request = urllib.request.Request(os.environ["RETRIEVER_URL"] + path, json.dumps(body).encode(), headers)
        for attempt in range(int(self.retries) + 1):
            self.wait_for_turn()
            pause = 0.2 * 2**attempt
            try:
                with urllib.request.build_opener(NoRedirects).open(request, timeout=self.timeout) as response:
                    return json.load(response)
            except urllib.error.HTTPError as error:
                problem = f"HTTP {error.code} from {path}"
                if error.code not in WORTH_RETRYING:
                    break
                pause = max(pause, min(60, seconds_asked(error.headers.get("Retry-After", ""))))
            except (OSError, HTTPException) as error:
                problem = f"{path}: {error}"
            self.next_time = max(self.next_time, time.monotonic() + pause)
        raise ConnectionError(problem)

    def wait_for_turn(self) -> None:
        if self.sent >= self.cap:
            raise ConnectionError(f"the cap of {self.cap:.0f} requests is reached; raise RETRIEVER_MAX_REQUESTS")
        time.sleep(max(0.0, self.next_time - time.monotonic()))
        self.sent, self.next_time = self.sent + 1, time.monotonic() + 1 / self.rate


def encode(images: Tensor) -> Iterator[list[str]]:
    """PNG in base64, a request's worth at a time. A lossy format would be a different retriever from yours."""
    for part in images.split(IMAGES_A_REQUEST):
        files = [io.BytesIO() for _ in part]
        for pixels, file in zip((255 * part).round().byte().permute(0, 2, 3, 1).cpu().numpy(), files, strict=True):
            Image.fromarray(pixels).save(file, "PNG", compress_level=1)
        yield [base64.b64encode(file.getvalue()).decode() for file in files]


class Service:
    pixels = "8bit"  # noisy images arrive here clipped and rounded, and the certificate covers that

    def __init__(self) -> None:
        if "RETRIEVER_URL" not in os.environ:
            raise ValueError("set RETRIEVER_URL")
        # Use the size of the service's own input, so that it does not resize the noise.
        self.image_size = int(os.environ.get("RETRIEVER_IMAGE_SIZE", 224))
        self.client = Client()

    def ask(self, path: str, images: Tensor, answer: str, **body: Any) -> list[Any]:
        return [row for part in encode(images) for row in self.client.post(path, {"images": part, **body})[answer]]


class Embeddings(Service):
    def embed_gallery(self, images: Tensor) -> Tensor:
        return torch.tensor(self.ask("/embed-gallery", images, "embeddings"))

    def embed_query(self, images: Tensor, text: str) -> Tensor:
        return torch.tensor(self.ask("/embed-query", images, "embeddings", text=text))


class Ranked(Service):
    def search(self, images: Tensor, text: str, k: int) -> list[list[str]]:
        return self.ask("/search", images, "ids", text=text, k=k)


def embeddings() -> Embeddings:
    return Embeddings()


def ranked() -> Ranked:
    return Ranked()
