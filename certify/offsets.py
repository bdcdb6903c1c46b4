"""Sequential first-order noise optimisation: the supplement's Eq. 22."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from certify.noise import NoisyFront, Stream
from cig_core.errors import QueryError
from cig_core.retriever import BoundQuery, unit

POOL = 32  # gallery images behind a text offset


@dataclass(frozen=True)
class OffsetSearch:
    rate: float  # η
    steps: int
    cap: float | None = None  # on ‖e‖

    def for_query(self, query: BoundQuery, front: NoisyFront, reference: Tensor) -> Tensor:
        """The supplement's form. Certificates that use it hold only while e stays frozen."""
        return self._descend(query, front, [reference], front.stream(reference, "offset"))

    def for_text(self, query: BoundQuery, front: NoisyFront, texts: tuple[str, ...], pool: Sequence[Tensor]) -> Tensor:
        """Nothing here sees the reference image, so an attacker cannot move e."""
        return self._descend(query, front, pool, Stream.of(front.seed, texts, float(front.sigma), "offset"))

    @torch.enable_grad()
    def _descend(self, query: BoundQuery, front: NoisyFront, images: Sequence[Tensor], stream: Stream) -> Tensor:
        assert query.guide is not None
        guide, e = unit(query.guide, "the guide"), torch.zeros_like(images[0])
        for i in range(self.steps):
            image = images[i % len(images)][None].clone().requires_grad_()
            copy, generators = replace(front, offset=e).copies_of_each(image, stream, range(i, i + 1))
            loss = (query.embed(copy, generators)[0] - guide).square().sum()
            gradient = torch.autograd.grad(loss, image)[0][0]
            if not gradient.isfinite().all():
                raise QueryError("the offset's gradient is NaN or infinite")
            e = e - self.rate * gradient
            if self.cap is not None and e.norm() > self.cap:
                e = e * (self.cap / e.norm())
        return e


def text_pool(seed: int, texts: tuple[str, ...], gallery_size: int, reference_row: int | None) -> list[int]:
    """The gallery rows for a text offset. They follow from the seed and the text; the reference is only skipped."""
    rng = Stream.of(seed, texts, "offset pool").generator()
    rows = rng.choice(np.arange(gallery_size), min(POOL + 1, gallery_size), replace=False)
    return [int(row) for row in rows if row != reference_row][:POOL]
