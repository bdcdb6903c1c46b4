"""A retriever behind HTTP, as a [service] table describes it. It ranks or embeds, by what its answers hold."""

import copy
import io
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import httpx
import jmespath
import torch
from jmespath.exceptions import JMESPathError
from PIL import Image
from pydantic import JsonValue
from torch import Tensor

from cig_core.connectors import hit_ids, path_to_hits
from cig_core.connectors.service_client import ServiceClient, ServiceRequest
from cig_core.data.preprocessing import Preprocessing, levels_of, to_image
from cig_core.digests import digest
from cig_core.errors import InputError
from cig_core.retriever import BoundQuery, Model, Request, phrasings
from cig_core.service_spec import VOTING_HEADER, ServiceSpec, placeholders

_KEYS_OF_RESULTS = jmespath.compile("results[].sort(keys(@))")
_KEYS_OF_A_GUARD = {"id", "votes", "kept", "guarded"}


def load_service(spec: ServiceSpec, device: torch.device) -> Model:
    return (EmbeddingService if spec.embedding else SearchService)(spec, device)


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


def as_png(picture: Image.Image) -> bytes:
    """A lossy format would be another retriever than the user's."""
    file = io.BytesIO()
    picture.save(file, "PNG", compress_level=1)
    return file.getvalue()


def _out_of_a_string(embedding: Any) -> Any:
    """Some services, such as immich's, give the list as JSON inside a string."""
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(embedding)
    return embedding


def _is_number_or_null(value: Any) -> bool:
    return value is None or type(value) is float or (type(value) is int and abs(value) <= sys.float_info.max)


class Service(Model):
    pixels = "8bit"  # noisy copies travel clipped and rounded, and the certificate covers that
    preprocessing: Preprocessing

    def __init__(self, spec: ServiceSpec, device: torch.device) -> None:
        self.spec, self.device, self.client = spec, device, ServiceClient(spec)
        self.image_size, self.preprocessing = spec.image_size, Preprocessing(spec.image_size)
        self.uses_text = False  # a missing text column is no error: an empty text is sent
        self._path = jmespath.compile(spec.path) if spec.embedding else path_to_hits(spec.path)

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
            if self.spec.embedding and isinstance(each, list):
                each = list(map(_out_of_a_string, each))
            if not (isinstance(each, list) and len(each) == len(part) and all(map(self._is_result, each))):
                wanted = "a list of numbers" if self.spec.embedding else "a list of ids"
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
        if self.spec.embedding:  # JSON has no NaN, and writes null for it
            return bool(value) and all(map(_is_number_or_null, value))
        return all(item is None or type(item) in (str, int) for item in value)


class SearchService(Service):
    embeds = False

    def search(self, images: Tensor, texts: tuple[str, ...], depth: int) -> list[list[str]]:
        lists = self._ask(self.spec.url, self.spec.fields, images, phrasings(texts)[0], depth)
        return [list(dict.fromkeys(hit_ids(ids)))[:depth] for ids in lists]


class EmbeddingService(Service):
    _width = 0  # of the first embedding

    def embed_gallery(self, images: Tensor) -> Tensor:
        spec = self.spec
        return self._stacked(self._ask(spec.gallery_url or spec.url, spec.gallery_fields or spec.fields, images, ""))

    def for_whole_pictures(self) -> "EmbeddingService":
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
