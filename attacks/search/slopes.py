"""Two ways to learn which way a loss falls: autograd, and finite differences for retrievers that have no gradients."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from attacks.search.budgets import steepest
from certify.sampling.noise import Stream

# (B, 3, H, W) and a step number -> (B,), negative where the attacker seems to have won. Noise depends on the step alone
Loss = Callable[[Tensor, int], Tensor]

PROBES = 16
_PROBE_SIDES = (4, 8, 16)


class Slope(Protocol):
    def __call__(self, image: Tensor, reach: float, step: int) -> tuple[float, Tensor]:
        """The loss and its gradient. `reach` is the ℓ2 size of the largest change that is allowed."""


@dataclass(frozen=True)
class Autograd:
    loss: Loss

    @torch.enable_grad()
    def __call__(self, image: Tensor, reach: float, step: int) -> tuple[float, Tensor]:
        image = image.detach().requires_grad_()
        value = self.loss(image[None], step)[0]
        if not value.requires_grad:
            return float(value), torch.zeros_like(image)
        return float(value.detach()), torch.autograd.grad(value, image, materialize_grads=True)[0]


@dataclass(frozen=True)
class Differences:
    """Antithetic random probes, as in natural evolution strategies. They are coarse pictures scaled up, since a few
    probes say little in a space with every pixel's dimension."""

    loss: Loss
    stream: Stream

    @torch.no_grad()
    def __call__(self, image: Tensor, reach: float, step: int) -> tuple[float, Tensor]:
        side = min(_PROBE_SIDES[step % len(_PROBE_SIDES)], *image.shape[-2:])
        coarse = self.stream.gaussian(range(step * PROBES, (step + 1) * PROBES), (3, side, side), image.device)
        probes = steepest(F.interpolate(coarse, image.shape[-2:], mode="bilinear"), "l2")
        tried = torch.cat([image[None], image + reach * probes, image - reach * probes]).clamp(0, 1)
        here, ahead, behind = self.loss(tried, step).split([1, PROBES, PROBES])
        return float(here), torch.tensordot((ahead - behind).float(), probes, dims=1)
