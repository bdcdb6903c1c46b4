"""The smoothed retriever for deployment, and the offset that a request's text gets under `--offset text`."""

import io
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from certify.noise import Stream, seeded
from certify.offsets import text_pool
from cig_audit.audit.job import offset_name
from cig_audit.pipeline.base import TextReader, offset_search
from cig_audit.pipeline.inputs import read_gallery, read_inputs
from cig_audit.serve.audited import AuditedModels, require_sound, smoothing_of
from cig_audit.store import read_run
from cig_core.data.gallery import Gallery
from cig_core.data.pictures import read_picture
from cig_core.data.text import prepared
from cig_core.errors import InputError
from cig_core.loading import usual_torch_modes
from cig_core.retriever import BoundQuery, unit

_REMEMBERED_TEXTS = 64


class TextOffsets:
    """An offset follows from the text and its pool of gallery images. Where an audited query had the same, its stored
    offset is used; otherwise one is found in the same way. For one thread at a time."""

    def __init__(self, audited: AuditedModels, gallery: Gallery, sigma: float) -> None:
        assert audited.spec.offset_seed is not None
        self.run, self.spec, self.models = audited.run, audited.spec, audited.models
        self.gallery, self.sigma, self.seed = gallery, sigma, audited.spec.offset_seed
        self.found: LRUCache[tuple[object, ...], Tensor] = LRUCache(_REMEMBERED_TEXTS)

    def get(self, query: BoundQuery, texts: tuple[str, ...], gallery_id: str | None) -> Tensor:
        row = None if gallery_id is None else self.gallery.find(gallery_id)
        if gallery_id is not None and row is None:
            raise InputError(f'"{gallery_id}" is not in the gallery')
        pool = self._pool(texts, row)
        if (key := (texts, *pool)) not in self.found:
            stored = self._stored(texts, pool)
            offset = self._new(query, texts, pool) if stored is None else stored
            self.found[key] = offset.to(self.models.smoothed.device)
        return self.found[key]

    def _pool(self, texts: tuple[str, ...], row: int | None) -> list[int]:
        return text_pool(self.seed, texts, len(self.gallery), row)

    def _stored(self, texts: tuple[str, ...], pool: list[int]) -> Tensor | None:
        for seen in (result.query for result in self.run.results if result.query.text == " | ".join(texts)):
            same_pool = self._pool(texts, self.gallery.rows.get(seen.reference)) == pool
            if same_pool and (data := self.run.blob(offset_name(seen.position, self.sigma, "text"))):
                return torch.from_numpy(np.load(io.BytesIO(data)))
        return None

    def _new(self, query: BoundQuery, texts: tuple[str, ...], pool: list[int]) -> Tensor:
        pictures, seed = self.gallery.pictures, self.seed
        images = [self.models.smoothed_input(pictures[row].load()) for row in pool]
        search, front = offset_search(self.spec), self.models.front(self.sigma, seed)
        with seeded(Stream.of(seed, texts, self.sigma, "text")):
            return search.for_text(query, front, texts, images)


class SmoothedRetriever:
    """The retriever that a run certified: its model, σ, precision, denoiser, rounding and offset.

    `sigma` and `offset` are needed where the run has several. Further keywords are as for `ServedRetriever`.
    """

    @usual_torch_modes()
    def __init__(
        self, run: str | os.PathLike[str], *, sigma: float | None = None, offset: str | None = None, **moved: Any
    ) -> None:
        stored = read_run(Path(run))
        require_sound(stored)
        if not any(method.certifies == "mean" for method in stored.provenance.method_properties):
            raise InputError("this run certifies no mean, so it has no query vector; use ServedRetriever")
        self._sigma, offset = smoothing_of(stored, sigma, offset)
        audited = AuditedModels(stored, moved)
        self._models = audited.models
        self._background = audited.spec.background
        self._reader = TextReader(self._models)
        self._offsets = None
        if offset == "text":
            data = audited.settings.data
            source = read_inputs(data).source if data.dataset else read_gallery(data)
            self._offsets = TextOffsets(audited, source.gallery, self._sigma)

    @usual_torch_modes()
    @torch.no_grad()
    def query_vector(
        self,
        image: Image.Image | str | os.PathLike[str],
        text: str | Sequence[str] = "",
        *,
        samples: int = 32,
        gallery_id: str | None = None,
    ) -> NDArray[np.float32]:
        """The unit vector to put to a cosine index, from `samples` noisy passes.

        The noise comes from the system's entropy, since an attacker who knew it could aim at it. Under a text offset,
        give the `gallery_id` of an image that is in the gallery: the offset leaves that item out, as the audit's did.
        """
        texts = tuple(map(prepared, (text,) if isinstance(text, str) else text))
        if samples < 1:
            raise InputError("samples must be at least 1")
        front, query = self._models.front(self._sigma), self._reader.smoothed(texts)
        x = self._models.smoothed_input(read_picture(image, background=self._background))
        e = self._offsets.get(query, texts, gallery_id) if self._offsets and query.h else None
        with self._models.turn_of(self._models.smoothed):
            g = replace(front, offset=e).sample(query, x, Stream.unpredictable(), range(samples)).mean(dim=0)
        return unit(g if query.w is None else g + query.w).float().cpu().numpy()
