"""Two ways to learn which way a loss falls: autograd, and finite differences for black boxes."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from attacks.search.budgets import steepest
from certify.sampling.noise import Stream
from cig_core.batches import Batches

Loss = Callable[[Tensor, int], Tensor]  # (B, 3, S, S) and a step number -> (B,). Noise depends on the step alone
Slope = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]  # images, their ℓ2 budgets, step -> loss, gradient

PROBES = 16
_PROBE_SIDES = (4, 8, 16)


def by_autograd(loss: Loss, batches: Batches, cost: int = 1) -> Slope:
    """`cost` is how many forward passes one image's loss takes."""

    @torch.enable_grad()
    def slope(images: Tensor, _: Tensor, step: int) -> tuple[Tensor, Tensor]:
        def part(rows: range) -> tuple[Tensor, Tensor]:
            inputs = images[rows.start : rows.stop].detach().requires_grad_()
            values = loss(inputs, step)
            if not values.requires_grad:
                return values, torch.zeros_like(inputs)
            return values.detach(), torch.autograd.grad(values.sum(), inputs, materialize_grads=True)[0]

        values, gradients = zip(*batches.map(part, range(len(images)), 2 * cost), strict=True)
        return torch.cat(values), torch.cat(gradients)

    return slope


def by_differences(loss: Loss, batches: Batches, stream: Stream, cost: int = 1) -> Slope:
    """Antithetic random probes, as in natural evolution strategies. They are coarse pictures scaled up, since a few
    probes say little in a space with every pixel's dimension."""

    @torch.no_grad()
    def slope(images: Tensor, budgets: Tensor, step: int) -> tuple[Tensor, Tensor]:
        side = min(_PROBE_SIDES[step % len(_PROBE_SIDES)], images.shape[-1])
        coarse = stream.gaussian(range(step * PROBES, (step + 1) * PROBES), (3, side, side), images.device)
        probes = steepest(F.interpolate(coarse, images.shape[-2:], mode="bilinear"), "l2")
        values, gradients = [], []
        for image, budget in zip(images, budgets, strict=True):
            tried = torch.cat([image[None], image + budget * probes, image - budget * probes]).clamp(0, 1)
            parts = batches.map(lambda rows: loss(tried[rows.start : rows.stop], step), range(len(tried)), cost)  # noqa: B023
            seen = torch.cat(list(parts))
            values.append(seen[0])
            gradients.append(torch.tensordot((seen[1 : PROBES + 1] - seen[PROBES + 1 :]).float(), probes, dims=1))
        return torch.stack(values), torch.stack(gradients)

    return slope
