"""The retriever under audit, with all that stands in front of it."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from certify.sampling.noise import Stream
from cig_audit.config.settings import SearchSettings
from cig_core.batches import Batches
from cig_core.data.pixels import valid
from cig_core.loading import load_model
from cig_core.models.denoisers import Denoiser, load_denoiser
from cig_core.retriever import BoundQuery, Model, Staged


@dataclass(frozen=True)
class Subject:
    model: Model
    denoiser: Denoiser | None
    batches: Batches

    @classmethod
    def load(cls, settings: SearchSettings, denoiser: str | None = None) -> "Subject":
        with seeded(Stream.of("load")):  # a factory that makes random weights makes the same ones every time
            model = load_model(settings)
            cleaner = load_denoiser(denoiser, model.device) if denoiser else None
        size = settings.batch_size or Batches.size_for(model.image_size, model.device)
        return cls(model, cleaner, Batches(size, model.thread_safe and not denoiser and model.device.type == "cpu"))

    def front(self, images: Tensor, sigma: float | None) -> Tensor:
        """What reaches the retriever. `sigma` is None for the plain one, which has no denoiser."""
        if sigma is not None and self.denoiser is not None:
            images = self.denoiser(images, sigma)
        return valid(images, self.model.pixels)

    def behind_front(self, query: BoundQuery, sigma: float | None) -> BoundQuery:
        if (h := query.h) is None:
            return query
        if isinstance(h, Staged) and self.denoiser is None:  # a user's denoiser may be random
            return replace(query, h=replace(h, first=lambda images: h.first(self.front(images, sigma))))
        return replace(query, h=lambda images, generators: h(self.front(images, sigma), generators))


@contextmanager
def seeded(stream: Stream) -> Iterator[None]:
    """Seeds the global generators, from which a user's random retriever draws, and puts them back afterwards."""
    states, seed = (random.getstate(), np.random.get_state()), stream.key % 2**32  # noqa: NPY002
    with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
        torch.manual_seed(seed)
        random.seed(stream.key)
        np.random.seed(seed)  # noqa: NPY002
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])  # noqa: NPY002
