"""A search that needs only ranked ids.

A list says nothing until the order changes, so the search lives at the size where it does. It enlarges a pattern of
signs until that wins. From then on it shrinks the pattern after every win, and repaints squares of it, at random,
until it wins again.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from attacks.apgd import Loss
from attacks.budgets import Norm, distance, project, size, steepest, widest
from certify.noise import Stream

_SHRINK = 0.97
_FIRST_SIZE = 1 / 64  # of the budget that spans all images
_SQUARES = (1 / 2, 1 / 4, 1 / 8, 1 / 16)  # their sides, as shares of the picture's


@dataclass
class RandomSearch:
    loss: Loss  # only its sign and its order are used
    origin: Tensor
    norm: Norm
    calls: int  # of the loss, in all
    stream: Stream
    blind: bool = False  # there is no gradient to fail

    def proposals(self, budget: float, start: Tensor | None = None) -> Iterator[Tensor]:
        """The smallest win that was found, if it fits the budget; and its pattern at the full budget."""
        pattern, winner = self._found
        if winner is not None and distance(winner, self.origin, self.norm) <= budget:
            yield winner
        yield project(self.origin + budget * steepest(pattern, self.norm), self.origin, budget, self.norm)

    @cached_property
    def _found(self) -> tuple[Tensor, Tensor | None]:
        rng, whole = self.stream.generator(), widest(self.origin, self.norm)
        signs = self._first_signs(rng)
        # Unequal sizes, or under 8-bit rounding all values would cross half a step at once.
        weights = self.origin.new_tensor(rng.uniform(0.8, 1, tuple(self.origin.shape)))
        weights /= size(weights, self.norm)
        length, lowest, winner, tried = _FIRST_SIZE * whole, np.inf, None, signs
        for _ in range(self.calls):
            point = (self.origin + length * tried * weights).clamp(0, 1)
            loss = float(self.loss(point[None], 0)[0])  # always the same noise, so that two losses can be compared
            if loss < 0:
                signs, winner, lowest, length = tried, point, np.inf, _SHRINK * length
            elif winner is None and length < whole / 2:
                length *= 2
            else:
                if loss < lowest or (loss == lowest and winner is None):
                    signs, lowest = tried, loss
                tried = _repainted(signs, rng)
        return signs, winner

    def _first_signs(self, rng: np.random.Generator) -> Tensor:
        height, width = self.origin.shape[-2:]
        coarse = self.origin.new_tensor(rng.choice([-1.0, 1.0], (1, 3, min(32, height), min(32, width))))
        return torch.nn.functional.interpolate(coarse, (height, width))[0]


def _repainted(signs: Tensor, rng: np.random.Generator) -> Tensor:
    """With one square's signs flipped, in one colour or in all."""
    height, width = signs.shape[-2:]
    side = max(1, round(min(height, width) * float(rng.choice(_SQUARES))))
    top, left = int(rng.integers(height - side + 1)), int(rng.integers(width - side + 1))
    colour = int(rng.integers(4))
    changed = signs.clone()
    changed[slice(None) if colour == 3 else colour, top : top + side, left : left + side] *= -1
    return changed
