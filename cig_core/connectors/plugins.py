"""Fits a user's retriever to the audit."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from cig_core.connectors import hit_ids
from cig_core.data.preprocessing import Preprocessing
from cig_core.digests import digest
from cig_core.errors import InputError, QueryError, reraising
from cig_core.factories import holdings, holdings_digest, make, require_eval_mode, users_code
from cig_core.retriever import BoundQuery, Model, Request, Staged, Teacher, phrasings, unit

_PROBE_TEXTS = ("is red", "has long sleeves and no collar", "a photo of two dogs")
_LARGEST_ROUNDING = 1e-3


def load_plugin(spec: str, device: torch.device) -> Model:
    own, source_digest = make(spec)
    kind = RankingPlugin if hasattr(own, "search") and not hasattr(own, "embed_query") else EmbeddingPlugin
    return kind(spec, own, source_digest, device)


class Plugin(Model):
    """What a user's Retriever and RankingService share: the checks on the object, and the way that it is called."""

    needed: tuple[str, ...]  # members
    uses_text = False  # it may; only its maker knows, so a missing text column is no error

    def __init__(self, spec: str, own: Any, source_digest: str, device: torch.device) -> None:
        self.spec, self.own, self.device = spec, own, device
        self._takes: dict[str, torch.device] = {}  # by method: where it wants its images, once that is known
        if missing := [name for name in self.needed if not hasattr(self.own, name)]:
            raise InputError(f"{spec} made a {type(self.own).__name__}, which lacks {', '.join(missing)}")
        self.image_size, self.pixels = self.own.image_size, getattr(self.own, "pixels", "float")
        if not isinstance(self.image_size, int) or self.image_size < 1:
            raise InputError(f"{spec}: image_size must be one whole number, not {self.image_size!r}")
        if self.pixels not in ("float", "clip", "8bit"):
            raise InputError(f'{spec}: pixels must be "float", "clip" or "8bit", not {self.pixels!r}')
        self.preprocessing = None if hasattr(own, "preprocess") else Preprocessing(self.image_size)
        require_eval_mode(self.own, spec)
        for item in holdings(self.own):
            if isinstance(item, nn.Module):
                item.to(device)
        self._digest = digest(source_digest, holdings_digest(self.own), getattr(self.own, "fingerprint", None))

    def weights_digest(self) -> str:
        return self._digest

    def preprocess(self, image: Image.Image) -> Tensor:
        if self.preprocessing is not None:
            return self.preprocessing(image)
        pixels = self._tensor("preprocess", self._call("preprocess", image.copy())).float().cpu()
        if pixels.shape != (3, self.image_size, self.image_size):
            size = self.image_size
            raise InputError(f"preprocess returned shape {tuple(pixels.shape)}, and should return (3, {size}, {size})")
        if not (pixels.min() >= 0 and pixels.max() <= 1):
            raise InputError("preprocess must return values in [0, 1]; apply mean and std inside the embed methods")
        return pixels

    def _on_images(self, method: str, images: Tensor, *rest: Any) -> Any:
        """A method that fails on its first images from a GPU, and works on the CPU, gets them there from then on."""

        def call(device: torch.device) -> Any:
            # A copy, since a method that normalises in place would otherwise change the image under audit.
            value = self._call(method, images.to(device, copy=True), *rest)
            self._takes[method] = device
            return value

        try:
            return call(self._takes.get(method, self.device))
        except QueryError as error:
            if method in self._takes or self.device.type == "cpu":
                raise
            with suppress(QueryError):
                return call(torch.device("cpu"))
            raise QueryError(f"{error}. If only a part of it moves to the GPU, say --device cpu") from error

    def _tensor(self, method: str, value: Any) -> Tensor:
        try:
            tensor = (value if isinstance(value, Tensor) else torch.tensor(np.asarray(value))).to(self.device)
        except (TypeError, ValueError) as error:
            raise QueryError(f"{method} returned a {type(value).__name__}, not a tensor or an array") from error
        # A copy, since a wrapper of TensorRT, for one, writes each answer into the same buffer.
        return tensor.to(torch.float64 if tensor.dtype == torch.float64 else torch.float32, copy=True)

    def _call(self, method: str, *arguments: Any) -> Any:
        with users_code("the retriever", self.spec):
            return getattr(self.own, method)(*arguments)


class EmbeddingPlugin(Plugin):
    needed = ("image_size", "embed_gallery", "embed_query")
    adds = True  # or else `teacher` refuses it
    _width = 0  # of the first gallery embeddings

    def embed_gallery(self, images: Tensor) -> Tensor:
        embeddings = self._embeddings("embed_gallery", images)
        self._width = self._width or embeddings.shape[1]
        if embeddings.shape[1] != self._width:
            raise QueryError(f"embed_gallery returned dimension {embeddings.shape[1]}, and before that {self._width}")
        return embeddings

    def bind(self, request: Request) -> BoundQuery:
        text = phrasings(request.texts)[0]
        w, guide = self._vector("text_vector", text), self._vector("guide", text)
        guide = w if guide is None and w is not None and w.any() else guide
        if request.image_tower is not None:
            return BoundQuery(Staged(request.image_tower), w, guide)
        return BoundQuery(lambda images, _: self._embeddings("embed_query", images, text), w, guide)

    @torch.no_grad()
    def teacher(self) -> Teacher:
        def features(images: Tensor, text: str = _PROBE_TEXTS[0]) -> Tensor:
            return self._embeddings("embed_query", images, text)

        shape = (2, 3, self.image_size, self.image_size)
        probe = torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(self.device)
        with reraising(QueryError, InputError, f"{self.spec} cannot be hardened"):
            first, *others = (unit(features(probe, text)) for text in _PROBE_TEXTS)
        if any((other - first).norm(dim=1).max() > _LARGEST_ROUNDING for other in others):
            raise InputError(
                f"{self.spec} cannot be hardened: its embed_query depends on the text, or is random, and a student "
                "sees only the picture. Return the image's embedding from embed_query, and the text's from text_vector"
            )
        has_text = hasattr(self.own, "text_vector")
        return Teacher(features, self.weights_digest(), Preprocessing(self.image_size), has_text)

    def _embeddings(self, method: str, images: Tensor, *rest: str) -> Tensor:
        embeddings = self._tensor(method, self._on_images(method, images, *rest))
        if embeddings.ndim != 2 or len(embeddings) != len(images):
            raise QueryError(f"{method} returned shape {tuple(embeddings.shape)} for {len(images)} images, not (B, d)")
        return embeddings

    def _vector(self, method: str, text: str) -> Tensor | None:
        if not hasattr(self.own, method):
            return None
        vector = self._tensor(method, self._call(method, text)).detach()
        if vector.ndim != 1:
            raise QueryError(f"{method} returned shape {tuple(vector.shape)}, not (d,)")
        if not vector.isfinite().all():
            raise QueryError(f"{method} returned NaN or infinity")
        return vector


class RankingPlugin(Plugin):
    embeds = False
    needed = ("image_size", "search")

    def search(self, images: Tensor, texts: tuple[str, ...], depth: int) -> list[list[str]]:
        lists = self._on_images("search", images, phrasings(texts)[0], depth)
        if not (hasattr(lists, "__len__") and len(lists) == len(images)):
            raise QueryError(f"search must return one list of ids for each of the {len(images)} images")
        if any(isinstance(ids, str | bytes | set | frozenset) or not isinstance(ids, Iterable) for ids in lists):
            raise QueryError("search must return a list of ids for each image, best first, not a single id or a set")
        return [hit_ids(ids.tolist() if isinstance(ids, Tensor) else ids) for ids in lists]
