"""The noisy front: all that stands between an upload and the retriever, on the smoothed side.

    upload → resize → x → + offset → + noise → denoiser → clipping or rounding → the retriever

The audit, the attacks, training and the server all draw their noisy copies here.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import TypeVar

import torch
from PIL import Image
from torch import Tensor

from certify.noise import Stream
from cig_core.batches import Batches
from cig_core.data.preprocessing import to_tensor, valid
from cig_core.digests import tensor_digest
from cig_core.retriever import BoundQuery, Generators

T = TypeVar("T")


@dataclass(frozen=True)
class NoisyFront:
    sigma: float
    seed: int
    batches: Batches
    offset: Tensor | None = None  # e
    resize: Callable[[Image.Image], Tensor] = to_tensor
    denoiser: Callable[[Tensor, float], Tensor] | None = None
    pixels: str = "float"
    answered: deque[Tensor] = field(
        default_factory=lambda: deque(maxlen=1)
    )  # the last noisy copy that the retriever answered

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

    def map(self, work: Callable[[Tensor, Generators], T], x: Tensor, stream: Stream, indices: range) -> Iterator[T]:
        """`work` on noisy copies, a batch at a time, so that memory never holds them all."""
        return self.batches.map_in_lanes(lambda part: work(*self.copies(x, stream, part)), indices)

    @torch.no_grad()
    def sample(self, query: BoundQuery, x: Tensor, stream: Stream, indices: range) -> Tensor:
        """(len(indices), d) unit vectors."""
        return joined(self.map(query.embed, x, stream, indices), len(indices))

    def _noise(self, like: Tensor, stream: Stream, indices: range) -> Tensor:
        return stream.gaussian(indices, tuple(like.shape), like.device).mul_(self.sigma)

    def _shifted(self, images: Tensor) -> Tensor:
        return images if self.offset is None else images + self.offset


def joined(parts: Iterable[Tensor], count: int) -> Tensor:
    """Fills one block as the parts come. A list of small survivors among large temporaries would fragment the heap."""
    rows, filled = None, 0
    for part in parts:
        rows = part.new_empty(count, part.shape[1]) if rows is None else rows
        rows[filled : filled + len(part)] = part
        filled += len(part)
    assert rows is not None
    return rows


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
            first = joined(front.map(lambda images, _: h.first(images), x, stream, indices), len(indices))
            self._kept[stream, indices] = first, time.perf_counter() - start
            while sum(kept.nbytes for kept, _ in self._kept.values()) > self.most_bytes:
                del self._kept[next(iter(self._kept))]
        rest = replace(query, h=lambda rows, _: h.rest(rows))
        parts = front.batches.map_in_lanes(
            lambda part: rest.embed(first[part.start : part.stop], ()), range(len(first))
        )
        return joined(parts, len(first))
