"""An attack that a user wrote. It only proposes: the budget is checked here, and the referee judges what is left."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from attacks.apgd import Loss
from attacks.budgets import Norm, distance
from certify.noise import Stream, seeded
from cig_core.errors import InputError
from cig_core.factories import UsersFunction

_ROUNDING = 1.001  # by which float32 may overshoot a budget. The surface takes that back before anything is judged


@dataclass
class UsersAttack:
    function: UsersFunction
    loss: Loss
    origin: Tensor
    norm: Norm
    stream: Stream
    blind: bool = False
    overspent: bool = False  # some proposal was thrown away
    _calls: int = 0  # of the loss, so that each has noise of its own

    def proposals(self, budget: float, start: Tensor | None = None) -> Iterator[Tensor]:
        x = self.origin[None].clone()
        with torch.enable_grad(), seeded(self.stream.child(budget)):
            changed = self.function(self._loss, x, budget=budget, norm=self.norm)
        if not isinstance(changed, Tensor) or changed.shape != x.shape:
            found = f"shape {tuple(changed.shape)}" if isinstance(changed, Tensor) else f"a {type(changed).__name__}"
            raise InputError(f"your attack {self.function.name} returned {found}, not a tensor of x's shape")
        point = changed[0].detach().to(self.origin).clamp(0, 1)
        if distance(point, self.origin, self.norm) <= budget * _ROUNDING:
            yield point
        else:
            self.overspent = True

    def _loss(self, images: Tensor) -> Tensor:
        if images.shape[1:] != self.origin.shape:
            raise ValueError(f"loss takes a batch of images shaped like x, not {tuple(images.shape)}")
        self._calls += 1
        return self.loss(images.to(self.origin), self._calls).to(images)
