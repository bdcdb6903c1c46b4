"""What the training of every student shares: its examples, the views of them, the optimiser and the iteration."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import log
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cig_core.data.pictures import Picture
from cig_core.errors import RunError
from cig_core.students.mlp import Mlp
from cig_core.students.voting import StudentNetwork

_NEAREST, _FARTHEST = 0.55, 1.35  # a view's side over the picture's. What lies outside the picture is its reflection
_SHIFT = 0.15  # this and those below are the largest change either way: in half sides, as a logarithm or in radians
_STRETCH = 0.2
_TURN = 0.4
_LIGHT = 0.35  # brightness, contrast and saturation
_TINT = 0.1  # small, since colour is often what a query is about
_CLUTTERED = 0.4  # the share of views that get a patch of another picture
_PATCH_SIDES = (0.2, 0.55)
_MOMENTUM = 0.85
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
_ITERATIONS = 4


@dataclass(frozen=True)
class Example:
    picture: Picture
    hash: str
    thumbnail: bytes
    pixels: Tensor  # (3, 2·size, 2·size) uint8: twice the student's side, so that a crop is still sharp
    feature: Tensor  # (d,)


class Trainer(ABC):
    """A step's randomness depends only on the seed and the step, so a resumed run goes on as an unbroken one would."""

    def __init__(self, seed: int, trained: dict[str, nn.Module], optimizers: Sequence[torch.optim.Optimizer]) -> None:
        """`trained` has the modules by their names in a checkpoint."""
        self.seed = seed
        self.steps = 0
        self._trained = trained
        self._optimizers = optimizers
        self._peak_rates = [[group["lr"] for group in each.param_groups] for each in optimizers]

    @abstractmethod
    def _loss(self, share: float, rng: np.random.Generator) -> Tensor: ...

    @abstractmethod
    def _rate(self, share: float) -> float:
        """The learning rates, over their peaks."""

    @abstractmethod
    def finished(self) -> StudentNetwork | Mlp: ...

    def step(self, share: float) -> float:
        """One step, when `share` of the training is done. Returns the loss."""
        loss = self._loss(share, np.random.default_rng([self.seed, self.steps]))
        if not loss.isfinite():
            raise RunError(f"the student's loss is {loss.item()} at step {self.steps + 1}")
        loss.backward()
        for optimizer, peaks in zip(self._optimizers, self._peak_rates, strict=True):
            for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                group["lr"] = self._rate(share) * peak
            optimizer.step()
            optimizer.zero_grad()
        self.steps += 1
        return loss.item()

    def state(self) -> dict[str, Any]:
        modules = {name: module.state_dict() for name, module in self._trained.items()}
        return {"steps": self.steps, "optimizers": [each.state_dict() for each in self._optimizers], **modules}

    def restore(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
        for name, module in self._trained.items():
            module.load_state_dict(state[name])
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)


def rows_of_step(step: int, batch: int, count: int, seed: int) -> list[int]:
    """Which of `count` examples a step takes. Every one is used once before any is used again."""
    first_epoch, start = divmod(step * batch, count)
    epochs = range(first_epoch, first_epoch + (start + batch - 1) // count + 1)
    order = np.concatenate([np.random.default_rng([seed, epoch, 1]).permutation(count) for epoch in epochs])
    return order[start : start + batch].tolist()


def views(pixels: Tensor, size: int, strength: float, rng: np.random.Generator, mirrored: bool = True) -> Tensor:
    """(B, 3, S, S) uint8 -> (B, 3, size, size) in [0, 1]. At a `strength` of 0 the pictures are only mirrored."""

    def either_way(limit: float, *shape: int) -> Tensor:
        return torch.from_numpy(rng.uniform(-limit, limit, (len(pixels), *shape))).float().to(pixels.device)

    def factor(limit: float, *shape: int) -> Tensor:
        return either_way(strength * limit, *shape).exp()

    side = (_NEAREST * _FARTHEST) ** (strength / 2) * factor(log(_FARTHEST / _NEAREST) / 2)
    stretch, turn = factor(_STRETCH), either_way(strength * _TURN)
    mirror = either_way(1).sign() if mirrored else 1
    width, height = side * stretch, side / stretch
    across, down = (either_way(1) * ((1 - each).abs() + strength * _SHIFT) for each in (width, height))
    x_row = torch.stack([mirror * width * turn.cos(), -height * turn.sin(), across], dim=1)
    y_row = torch.stack([mirror * width * turn.sin(), height * turn.cos(), down], dim=1)
    grid = F.affine_grid(torch.stack([x_row, y_row], dim=1), [len(pixels), 3, size, size], align_corners=False)
    images = F.grid_sample(pixels.float(), grid, padding_mode="reflection", align_corners=False) / 255

    saturation, contrast, brightness = (factor(_LIGHT, 1, 1, 1) for _ in range(3))
    images = torch.lerp(images.mean(dim=1, keepdim=True), images, saturation)
    images = torch.lerp(images.mean(dim=(1, 2, 3), keepdim=True), images, contrast)
    return _cluttered((images * brightness * factor(_TINT, 3, 1, 1)).clamp(0, 1), strength * _CLUTTERED, rng)


def variation_among(pixels: Tensor) -> tuple[float, bool]:
    """A strength of views that suits these (N, 3, S, S) pictures, and whether to mirror them.

    A catalogue's pictures are framed alike, so their mean picture has a shape, and is lopsided if they face one way.
    The mean of snapshots is flat. A small student cannot afford to learn changes that its uploads never show.
    """
    small = F.adaptive_avg_pool2d(pixels.float(), 16)
    mean, variance = small.mean(dim=0), small.var(dim=(0, 2, 3)).mean() + 1e-6
    shape, lopsidedness = mean.var(dim=(1, 2)).mean() / variance, (mean - mean.flip(-1)).square().mean() / variance
    return float(np.interp(float(shape), (0.05, 0.3), (0.7, 0.2))), float(lopsidedness) < 0.05


def _cluttered(images: Tensor, share: float, rng: np.random.Generator) -> Tensor:
    """A `share` of the images get a patch of the one before, so that no one detail can stand for a whole scene."""
    size, result = images.shape[-1], images.clone()
    for row in np.flatnonzero(rng.random(len(images)) < share):
        height, width = (size * rng.uniform(*_PATCH_SIDES, 2)).astype(int)
        top, left = rng.integers(size - height + 1), rng.integers(size - width + 1)
        patch = np.s_[:, top : top + height, left : left + width]
        result[row][patch] = images[row - 1][patch]
    return result


class Muon(torch.optim.Optimizer):
    """Steps along the orthogonalised momentum. A `relative` rate is the step's norm over the weight's first norm,
    since batch norm leaves each published layer at a scale of its own."""

    def __init__(self, weights: Iterable[Tensor], rate: float, dtype: torch.dtype, relative: bool = True) -> None:
        groups = [
            {"params": [weight], "scale": weight.norm().item() / len(weight) ** 0.5 if relative else 1.0}
            for weight in weights
        ]
        super().__init__(groups, {"lr": rate})
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            (weight,) = group["params"]
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            momentum.lerp_(weight.grad, 1 - _MOMENTUM)
            ahead = weight.grad.lerp(momentum, _MOMENTUM).movedim(1, -1)  # as channels_last lies in memory
            update = orthogonalised(ahead.flatten(1).to(self.dtype)).reshape(ahead.shape).movedim(-1, 1)
            weight.add_(update, alpha=-group["lr"] * group["scale"])


def orthogonalised(matrix: Tensor) -> Tensor:
    """The same singular vectors, with singular values near 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    a, b, c = _NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = a * matrix + (b * gram + c * gram @ gram) @ matrix
    return matrix
