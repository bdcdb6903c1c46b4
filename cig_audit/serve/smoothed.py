"""The smoothed retriever, for deployment."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from certify.sampling.noise import Stream
from cig_audit.config.reading import of_stored_run
from cig_audit.prepare.inputs import read_gallery, read_inputs
from cig_audit.serve.audited import unchanged_retriever
from cig_audit.serve.choice import CONDITIONAL
from cig_audit.serve.offsets import TextOffsets
from cig_audit.storage.store import read_run
from cig_core.data.pictures import read_picture
from cig_core.errors import InputError
from cig_core.retriever import Ranker, Request, unit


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
            raise InputError(CONDITIONAL)
        self._retriever = unchanged_retriever(self._run, settings)
        if isinstance(self._retriever.plain, Ranker):
            raise InputError("this retriever returns only ranked ids, so it has no query vector")
        self._offsets = None
        if self._mode == "text":
            source = read_inputs(settings.data).source if settings.data.dataset else read_gallery(settings.data)
            self._offsets = TextOffsets(self._run, settings, self._retriever, source.gallery, self._sigma)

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
