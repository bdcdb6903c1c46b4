"""The smoothed retriever, for deployment."""

import io
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from certify.sampling.noise import Stream
from certify.sampling.offsets import text_pool
from cig_audit.audit.job import offset_name
from cig_audit.config.reading import of_stored_run
from cig_audit.config.settings import Settings
from cig_audit.prepare.certifying import offset_search
from cig_audit.prepare.inputs import read_gallery, read_inputs
from cig_audit.prepare.retriever import AuditedRetriever
from cig_audit.prepare.unchanged import answers_as_before
from cig_audit.storage.store import read_run
from cig_core.data.pictures import read_picture
from cig_core.errors import InputError
from cig_core.retriever import BoundQuery, Ranker, Request, unit
from reports.records import Run

_REMEMBERED_TEXTS = 64


class SmoothedRetriever:
    """The retriever that a run certified: its model, σ, precision, denoiser, rounding and offset.

    It loads the model that the run's settings name, a plug-in's code included, so use only runs that you trust.
    `sigma` and `offset` are needed where the run has several.
    """

    def __init__(self, run: str | os.PathLike[str], *, sigma: float | None = None, offset: str | None = None) -> None:
        self._run = read_run(Path(run))
        self._settings = settings = of_stored_run(self._run.settings, {}, device="auto")
        sigmas = [each for each in settings.certificates.sigma if sigma in (None, each)]
        modes = [each for each in settings.certificates.offset if offset in (None, each)]
        if len(sigmas) != 1 or len(modes) != 1:
            raise InputError(
                f"choose one sigma of {list(settings.certificates.sigma)} "
                f"and one offset of {list(settings.certificates.offset)}"
            )
        self._sigma, self._mode = sigmas[0], modes[0]
        if self._mode == "query" or settings.retriever.composer == "cig-frozen":
            raise InputError(
                "these certificates are conditional on a part computed from the clean image, which a service never has"
            )
        self._retriever = AuditedRetriever.load(settings.retriever, settings.machine.batch_size)
        if isinstance(self._retriever.plain, Ranker):
            raise InputError("this retriever returns only ranked ids, so it has no query vector")
        audited = self._run.provenance
        same_weights = self._retriever.weights_digest() == audited.hashes["weights"]
        if not (same_weights and answers_as_before(self._retriever, settings, audited)):
            raise InputError("the retriever has changed since the audit, so the certificates are not about it")
        self._offsets = (
            _TextOffsets(self._run, settings, self._retriever, self._sigma) if self._mode == "text" else None
        )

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
        texts = (text,) if isinstance(text, str) else tuple(text)
        if samples < 1:
            raise InputError("samples must be at least 1")
        model, front = self._retriever.smoothed, self._retriever.front(self._sigma)
        picture = read_picture(image, background=self._settings.data.background)
        request = Request(texts, front.resize(picture)).to(model.device)
        query = self._retriever.bind_smoothed(request)
        vector = query.w
        if query.h is not None:
            e = self._offsets.get(query, texts, gallery_id) if self._offsets else None
            front = replace(front, offset=e)
            g = front.sample(query, request.reference, Stream.unpredictable(), range(samples)).mean(dim=0)
            vector = g if query.w is None else g + query.w
        assert vector is not None
        return unit(vector).float().cpu().numpy()


class _TextOffsets:
    """An offset follows from the text and its pool of gallery images. Where an audited query had the same, its stored
    offset is used; otherwise one is found in the same way."""

    def __init__(self, run: Run, settings: Settings, retriever: AuditedRetriever, sigma: float) -> None:
        self.run, self.settings, self.retriever, self.sigma = run, settings, retriever, sigma
        self.gallery = (
            read_inputs(settings.data).source if settings.data.dataset else read_gallery(settings.data)
        ).gallery
        self.found: dict[tuple[object, ...], Tensor] = {}

    def get(self, query: BoundQuery, texts: tuple[str, ...], gallery_id: str | None) -> Tensor:
        row = None if gallery_id is None else self.gallery.find(gallery_id)
        if gallery_id is not None and row is None:
            raise InputError(f'"{gallery_id}" is not in the gallery')
        pool = self._pool(texts, row)
        if (key := (texts, *pool)) not in self.found:
            if len(self.found) == _REMEMBERED_TEXTS:
                del self.found[next(iter(self.found))]
            self.found[key] = self._stored_or_new(query, texts, pool).to(self.retriever.smoothed.device)
        return self.found[key]

    def _pool(self, texts: tuple[str, ...], row: int | None) -> list[int]:
        return text_pool(self.settings.seed, texts, len(self.gallery), row)

    def _stored_or_new(self, query: BoundQuery, texts: tuple[str, ...], pool: list[int]) -> Tensor:
        model, settings = self.retriever.smoothed, self.settings
        for seen in (result.query for result in self.run.results if result.query.text == " | ".join(texts)):
            same_pool = self._pool(texts, self.gallery.rows.get(seen.reference)) == pool
            if same_pool and (data := self.run.blob(offset_name(seen.position, self.sigma, "text"))):
                return torch.from_numpy(np.load(io.BytesIO(data)))
        assert self.gallery.pictures is not None
        images = [self.retriever.smoothed_input(self.gallery.pictures[row].load()).to(model.device) for row in pool]
        search = offset_search(settings.certificates)
        return search.for_text(query, self.retriever.front(self.sigma, settings.seed), texts, images)
