"""Projected gradient descent, on several budgets at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import cos, pi

import torch
from torch import Tensor

from attacks.search.budgets import Norm, distance, project, settle, size, steepest
from attacks.search.slopes import Slope
from certify.sampling.noise import Stream


@dataclass(frozen=True)
class Victim:
    slope: Slope
    judge: Callable[[Tensor], bool]  # has the attack won at this image? Always asked of the true pipeline
    noisy: bool = False  # the slope is a random estimate
    pixels: str = "float"


@dataclass(frozen=True)
class Trial:
    budget: float
    image: Tensor
    l2: float
    linf: float
    won: bool


@dataclass
class Attack:
    """One attacker at one query. It keeps every trial that it had judged."""

    victim: Victim
    x: Tensor
    norm: Norm
    steps: int
    stream: Stream
    trials: list[Trial] = field(default_factory=list)
    blind: bool = False  # some gradient was zero or NaN, so a failure says nothing about the retriever
    clock: int = 0

    @property
    def best(self) -> Trial | None:
        return min((trial for trial in self.trials if trial.won), key=lambda t: getattr(t, self.norm), default=None)

    def try_budgets(self, budgets: Sequence[float], starts: Tensor | None = None, judge_all: bool = False) -> None:
        """Descends within each budget, then judges from the smallest up to the first that wins."""
        images = self.descend(budgets, starts)
        for budget, image in sorted(zip(budgets, images, strict=True), key=lambda pair: pair[0]):
            image = settle(image, self.x, budget, self.norm, self.victim.pixels)
            l2, linf = distance(image, self.x, "l2"), distance(image, self.x, "linf")
            self.trials.append(Trial(budget, image, l2, linf, self.victim.judge(image)))
            if self.trials[-1].won and not judge_all:
                return

    def random_changes(self, count: int) -> Tensor:
        self.clock += count
        noise = self.stream.gaussian(range(self.clock - count, self.clock), tuple(self.x.shape), self.x.device)
        return steepest(noise, self.norm)

    def descend(self, limits: Sequence[float], starts: Tensor | None = None) -> Tensor:
        # Under rounding, small steps do not show in the loss, so it cannot tell a good step from a bad one either.
        x, norm, noisy = self.x, self.norm, self.victim.noisy or self.victim.pixels == "8bit"
        budgets = x.new_tensor(limits).view(-1, 1, 1, 1)
        reach = budgets if norm == "l2" else budgets * x.numel() ** 0.5
        images = project(x.expand(len(limits), *x.shape) if starts is None else starts, x, budgets, norm)
        best, lowest = images, torch.full_like(budgets, torch.inf)
        momentum, rates = torch.zeros_like(images), torch.ones_like(budgets)
        for step in range(self.steps):
            self.clock += 1
            loss, gradient = self.victim.slope(images, reach, self.clock)
            if not noisy:  # a row whose loss did not fall takes smaller steps
                fell = loss.view_as(budgets) < lowest
                best, lowest = torch.where(fell, images, best), torch.where(fell, loss.view_as(budgets), lowest)
                rates = torch.where(fell, (1.2 * rates).clamp(max=2), 0.6 * rates)
            usable = (largest := size(gradient, "linf")).isfinite() & (largest > 0)
            if not usable.all():
                self.blind = True
                gradient = torch.where(usable, gradient, self.random_changes(len(images)))
            # A pixel at the edge of [0, 1] cannot follow a push outwards, which would only waste the step's length.
            gradient = gradient * ~(((images <= 0) & (gradient > 0)) | ((images >= 1) & (gradient < 0)))
            momentum = (0.7 if noisy else 0.3) * momentum + steepest(gradient, "l2")
            length = budgets * rates * (0.05 + 0.95 * (1 + cos(pi * step / self.steps)) / 2)
            images = project(images - length * steepest(momentum, norm), x, budgets, norm)
        return images if noisy or self.steps == 1 else best
