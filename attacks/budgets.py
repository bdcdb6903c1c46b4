"""Budgets: keeps attacked images inside one, and searches them for the smallest change that wins.

An image is (3, H, W), and a batch has one more axis.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Literal, Protocol

import torch
from torch import Tensor

from cig_core.data.preprocessing import valid

Norm = Literal["l2", "linf"]

_INSIDE = 1 - 1e-5
_WIDENINGS = 12
_HALVINGS = 8
_CLOSE_ENOUGH = 1.02
_RETRIES = 4
_RETRY_AT = 0.97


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


class Proposer(Protocol):
    blind: bool  # its failures say nothing about the retriever

    def proposals(self, budget: float, start: Tensor | None = None) -> Iterator[Tensor]: ...


@dataclass
class BudgetSearch:
    """Has a proposer's changes judged, budget by budget, and keeps the smallest that won."""

    proposer: Proposer
    origin: Tensor
    judge: Callable[[Tensor, float], float]  # a proposal and its budget -> the size of the change, or inf if it lost
    may_go_on: Callable[[], bool] = lambda: True
    smallest: float = inf  # of the changes that won
    largest: float = 0.0  # of the budgets that were tried
    _failed: list[float] = field(default_factory=list)
    _best_point: Tensor | None = None

    def wins_within(self, budget: float, start: Tensor | None = None) -> bool:
        for point in self.proposer.proposals(budget, start):
            if not self.may_go_on():
                return False
            winning_size = self.judge(point, budget)
            self.largest = max(self.largest, budget)
            if winning_size < self.smallest:
                self.smallest, self._best_point = winning_size, point
            if winning_size < inf:
                return True
        self._failed.append(budget)
        return False

    def best_within(self, budget: float) -> Iterator[Tensor]:
        if self._best_point is not None and self.smallest <= budget:
            yield self._best_point

    def change_proposer(self, proposer: Proposer) -> None:
        """What the earlier one failed at says nothing of this one."""
        self.proposer, self._failed = proposer, []

    def bisect(self, budgets: Sequence[float]) -> None:
        """Finds the first of these rising budgets that wins. One that fails stands for all below it."""
        while budgets := [budget for budget in budgets if budget < self.smallest]:
            middle = (len(budgets) - 1) // 2
            won = self.wins_within(budgets[middle], self._best_scaled_to(budgets[middle]))
            budgets = budgets[:middle] if won else budgets[middle + 1 :]

    def narrow(self, widest: float) -> None:
        """Goes on from some first budgets: doubles the budget until one wins, then closes in on it from below."""
        for _ in range(_WIDENINGS):
            if self.smallest == inf and 0 < self.largest < widest:
                self.wins_within(min(widest, 2 * self.largest))
        if not 0 < self.smallest < inf:
            return
        for _ in range(_HALVINGS):
            high = self.smallest
            low = max((budget for budget in self._failed if budget < high), default=high / 16)
            if high <= _CLOSE_ENOUGH * low:
                break
            self.wins_within(middle := (low * high) ** 0.5, self._best_scaled_to(middle))
        # A budget that failed early may win from the better start that there is now.
        for _ in range(_RETRIES):
            budget = _RETRY_AT * self.smallest
            if not self.wins_within(budget, self._best_scaled_to(budget)):
                break

    def _best_scaled_to(self, budget: float) -> Tensor | None:
        if self._best_point is None or self.smallest == 0:
            return None
        return self.origin + (self._best_point - self.origin) * (budget / self.smallest)
