"""Keeps attacked images valid and inside their budget. An image is (3, H, W), and a batch has one more axis."""

from typing import Literal

import torch
from torch import Tensor

from cig_core.data.pixels import valid

Norm = Literal["l2", "linf"]

_INSIDE = 1 - 1e-5


def size(change: Tensor, norm: Norm) -> Tensor:
    """Of each image, with its axes kept."""
    return torch.linalg.vector_norm(change, 2 if norm == "l2" else torch.inf, dim=(-3, -2, -1), keepdim=True)


def distance(image: Tensor, x: Tensor, norm: Norm) -> float:
    return float(size(image.double() - x.double(), norm))


def widest(x: Tensor, norm: Norm) -> float:
    """The budget that spans all images."""
    return x.numel() ** 0.5 if norm == "l2" else 1.0


def steepest(gradient: Tensor, norm: Norm) -> Tensor:
    """The change of size 1 that best follows the gradient."""
    if norm == "linf":
        return gradient.sign()
    gradient = gradient / size(gradient, "linf").clamp(min=1e-38)  # or a tiny gradient's norm would underflow
    return gradient / size(gradient, "l2").clamp(min=1)


def project(image: Tensor, x: Tensor, budget: float, norm: Norm) -> Tensor:
    change = image.clamp(0, 1) - x
    if norm == "linf":
        return x + change.clamp(-budget, budget)
    return x + change * (budget / size(change, "l2").clamp(min=1e-20)).clamp(max=1)


def settle(image: Tensor, x: Tensor, budget: float, norm: Norm, pixels: str) -> Tensor:
    """The image as it would be sent: valid, and inside the budget as measured in float64.

    For a retriever that takes only 8-bit images it lies on that grid. Rounding would erase a change that is spread
    thinly over all pixels, so the change is scaled to the largest that fits: the pixels that matter most move a step.
    """
    change, allowed, on_grid = image - x, budget, pixels == "8bit"
    if on_grid:  # or equal changes would all cross half a step at once
        change = change * torch.linspace(1, 1.001, x.numel(), device=x.device).view_as(x)
        allowed += 1e-7 * (norm == "linf")  # float32 cannot hold k/255, so one step may measure a hair over 1/255

    def scaled(share: float) -> Tensor:
        return valid(x + share * change, "8bit" if on_grid else "clip")

    low, high = (1e-3, 1e4) if on_grid else (1e-3, _INSIDE)
    if distance(scaled(high), x, norm) <= allowed:
        return scaled(high)
    for _ in range(28):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if distance(scaled(middle), x, norm) <= allowed else (low, middle)
    return scaled(low) if distance(scaled(low), x, norm) <= allowed else x
