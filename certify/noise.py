"""Gaussian noise, and the noisy front: all that stands between the resize and the retriever, where there is noise.

    x → + offset → + noise → denoiser → clipping or rounding → the retriever

The audit, the attacks, training and the server all draw their noisy copies here. Sample i depends only on a key and on
i: not on batch size, order or process.
"""

import hashlib
import random
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from cig_core.batches import Batches, joined
from cig_core.data.preprocessing import valid
from cig_core.digests import digest, tensor_digest
from cig_core.retriever import BoundQuery, Generators


@dataclass(frozen=True)
class Stream:
    key: int  # 128 bits

    @classmethod
    def of(cls, *parts: object) -> "Stream":
        """Streams whose parts differ in any way are independent."""
        return cls(int(digest(*parts)[:32], 16))

    @classmethod
    def unpredictable(cls) -> "Stream":
        return cls(secrets.randbits(128))

    def child(self, *parts: object) -> "Stream":
        return Stream.of(self.key, *parts)

    def generator(self, index: int = 0) -> np.random.Generator:
        # Philox counts up from the lowest word, so the highest gives every sample a range of its own.
        return np.random.Generator(np.random.Philox(key=self.key, counter=[0, 0, 0, index]))

    def generators(self, indices: range) -> Iterator[np.random.Generator]:
        return map(self.generator, indices)

    def gaussian(self, indices: range, shape: tuple[int, ...], device: torch.device) -> Tensor:
        """(len(indices), *shape) standard normal values in float32."""
        if device.type != "cpu":
            return self.gaussian_by_torch(indices, shape, device)
        out = np.empty((len(indices), *shape), dtype=np.float32)
        for row, generator in zip(out, self.generators(indices), strict=True):
            generator.standard_normal(out=row, dtype=np.float32)
        return torch.from_numpy(out)

    def gaussian_by_torch(self, indices: range, shape: tuple[int, ...], device: torch.device) -> Tensor:
        """For CUDA, whose generator is Philox too and keeps all 64 bits of a seed."""
        out = torch.empty((len(indices), *shape), device=device)
        generator = torch.Generator(device)
        for row, index in enumerate(indices):
            generator.manual_seed(int.from_bytes(hashlib.sha256(f"{self.key}/{index}".encode()).digest()[:8]))
            out[row].normal_(generator=generator)
        return out


@contextmanager
def seeded(stream: Stream) -> Iterator[None]:
    """Seeds the global generators, from which a user's random retriever draws, and puts them back afterwards."""
    states, seed = (random.getstate(), np.random.get_state()), stream.key % 2**32  # noqa: NPY002
    with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
        torch.default_generator.manual_seed(seed)  # torch.manual_seed takes milliseconds over absent devices
        if torch.cuda.is_available():
            torch.cuda.manual_seed_all(seed)
        random.seed(stream.key)
        np.random.seed(seed)  # noqa: NPY002
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])  # noqa: NPY002


@dataclass(frozen=True)
class NoisyFront:
    sigma: float
    seed: int
    batches: Batches
    offset: Tensor | None = None  # e
    denoiser: Callable[[Tensor, float], Tensor] | None = None
    pixels: str = "float"
    answered: deque[Tensor] = field(default_factory=lambda: deque(maxlen=1))  # the last copy that got an answer

    def stream(self, x: Tensor, purpose: str) -> Stream:
        """Each purpose has noise of its own, so samples that chose something never enter a bound."""
        return Stream.of(self.seed, tensor_digest(x), float(self.sigma), purpose)

    def copies(self, x: Tensor, stream: Stream, indices: range) -> tuple[Tensor, Generators]:
        """Noisy copies of one image (3, S, S) as they reach the retriever, and the generators for a random h."""
        noisy = self._noise(x, stream, indices).add_(self._shifted(x))
        return self.after_noise(noisy), stream.child("latent").generators(indices)

    def copies_of_each(self, images: Tensor, stream: Stream, indices: range) -> tuple[Tensor, Generators]:
        """(B, 3, S, S) -> (B · len(indices), 3, S, S). Every image gets the same noise, and gradients pass."""
        noisy = self._shifted(images)[:, None] + self._noise(images[0], stream, indices)
        generators = chain.from_iterable(stream.child("latent").generators(indices) for _ in range(len(images)))
        return self.after_noise(noisy.flatten(0, 1)), generators

    def one_copy_each(self, images: Tensor, stream: Stream) -> Tensor:
        """(B, 3, S, S) -> the same shape, each image under a noise of its own."""
        return self.after_noise(self._shifted(images) + self._noise(images[0], stream, range(len(images))))

    def after_noise(self, noisy: Tensor) -> Tensor:
        return valid(noisy if self.denoiser is None else self.denoiser(noisy, self.sigma), self.pixels)

    @torch.no_grad()
    def map(self, work: Callable[[Tensor, Generators], Tensor], x: Tensor, stream: Stream, indices: range) -> Tensor:
        """`work` on noisy copies, a batch at a time, so that memory never holds them all."""
        parts = self.batches.map_in_lanes(lambda part: work(*self.copies(x, stream, part)), indices)
        return joined(parts, len(indices))

    def sample(self, query: BoundQuery, x: Tensor, stream: Stream, indices: range) -> Tensor:
        """(len(indices), d) unit vectors."""
        return self.map(query.embed, x, stream, indices)

    def _noise(self, like: Tensor, stream: Stream, indices: range) -> Tensor:
        return stream.gaussian(indices, tuple(like.shape), like.device).mul_(self.sigma)

    def _shifted(self, images: Tensor) -> Tensor:
        return images if self.offset is None else images + self.offset


@dataclass
class SharedStage:
    """The first stage's outputs for one model. When they outgrow `most_bytes`, the oldest go."""

    most_bytes: int = 2**29
    seconds_saved: float = 0.0
    _kept: dict[tuple[Stream, range], tuple[Tensor, float]] = field(default_factory=dict)

    @staticmethod
    def suits(query: BoundQuery, front: NoisyFront) -> bool:
        """An offset depends on the text, and a user's denoiser may be random."""
        return query.staged is not None and front.offset is None and front.denoiser is None

    @torch.no_grad()
    def sample(self, query: BoundQuery, front: NoisyFront, x: Tensor, purpose: str, indices: range) -> Tensor:
        """What `front.sample` gives. The stream stands for the seed, x, σ and the purpose."""
        h, stream = query.staged, front.stream(x, purpose)
        assert h is not None
        if (stream, indices) in self._kept:
            first, seconds = self._kept[stream, indices]
            self.seconds_saved += seconds
        else:
            start = time.perf_counter()
            first = front.map(lambda images, _: h.first(images), x, stream, indices)
            self._kept[stream, indices] = first, time.perf_counter() - start
            while sum(kept.nbytes for kept, _ in self._kept.values()) > self.most_bytes:
                del self._kept[next(iter(self._kept))]
        rest = replace(query, h=lambda rows, _: h.rest(rows))
        parts = front.batches.map_in_lanes(
            lambda part: rest.embed(first[part.start : part.stop], ()), range(len(first))
        )
        return joined(parts, len(first))
