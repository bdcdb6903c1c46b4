"""Gaussian noise in which sample i depends only on a key and on i: not on batch size, order or process."""

import hashlib
import random
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cig_core.digests import digest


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
        generator = self.generator()
        state = generator.bit_generator.state  # rewinding one generator is much cheaper than making many
        for row, index in zip(out, indices, strict=True):
            state["state"]["counter"][3] = index
            generator.bit_generator.state = state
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
