"""Samples of h(x + e + ε)."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from certify.sampling.noise import Stream
from cig_core.batches import Batches
from cig_core.digests import tensor_digest
from cig_core.retriever import BoundQuery, Generators

T = TypeVar("T")


@dataclass(frozen=True)
class Smoothing:
    sigma: float
    seed: int
    batches: Batches
    offset: Tensor | None = None  # e

    def stream(self, x: Tensor, purpose: str) -> Stream:
        """Each purpose has noise of its own, so samples that chose something never enter a bound."""
        return Stream.of(self.seed, tensor_digest(x), float(self.sigma), purpose)

    def perturb(self, x: Tensor, stream: Stream, indices: range) -> tuple[Tensor, Generators]:
        """Noisy copies of one image (3, S, S), not clipped, and the generators for a random h."""
        noise = stream.gaussian(indices, tuple(x.shape), x.device).mul_(self.sigma)
        centre = x if self.offset is None else x + self.offset
        return noise.add_(centre), stream.child("latent").generators(indices)

    def map(self, work: Callable[[Tensor, Generators], T], x: Tensor, stream: Stream, indices: range) -> Iterator[T]:
        """`work` on noisy copies, a batch at a time, so that memory never holds them all."""
        return self.batches.map_in_lanes(lambda part: work(*self.perturb(x, stream, part)), indices)

    @torch.no_grad()
    def sample(self, query: BoundQuery, x: Tensor, stream: Stream, indices: range) -> Tensor:
        """(len(indices), d) unit vectors."""
        return joined(self.map(query.embed, x, stream, indices), len(indices))


def joined(parts: Iterable[Tensor], count: int) -> Tensor:
    """Fills one block as the parts come. A list of small survivors among large temporaries would fragment the heap."""
    rows, filled = None, 0
    for part in parts:
        rows = part.new_empty(count, part.shape[1]) if rows is None else rows
        rows[filled : filled + len(part)] = part
        filled += len(part)
    assert rows is not None
    return rows
