"""Projected gradient descent with the step schedule of APGD (Croce and Hein, 2020).

It follows autograd, or finite differences for a retriever that has no gradients.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import ceil, inf

import torch
import torch.nn.functional as F
from torch import Tensor

from attacks.budgets import Norm, project, size, steepest, widest
from certify.noise import Stream

# (B, 3, H, W) and a step number -> (B,), negative where the attacker seems to have won. Noise depends on the step alone
Loss = Callable[[Tensor, int], Tensor]

PROBES = 16
_PROBE_SIDES = (4, 8, 16)
_FIRST_STEP = 2.0  # in budgets
_FIRST_STEP_FROM_A_START = 0.5  # a longer one would throw a good start away
_NEW_MOVE = 0.75  # α: the rest of each move repeats the last one
_FALLING_SHARE = 0.75  # ρ
_GOOD_SHARE = 0.1
_NOISY_MEMORY = 0.7
_NOISY_LOSSES = 3  # in a row, before a noisy loss is believed ...
_NOISY_LEAD = 0.3  # ... and each this far below zero, as a share of the first


# An image, the ℓ2 size of the largest change that is allowed, and a step number -> the loss and its gradient
Slope = Callable[[Tensor, float, int], tuple[float, Tensor]]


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


def checkpoints(steps: int) -> set[int]:
    """The steps at which the length may halve: after 22% of them, and then ever more often."""
    found, share, gap = set(), 22, 22  # in hundredths
    while share < 100:
        found.add(ceil(share * steps / 100))
        gap = max(gap - 3, 6)
        share += gap
    return found


@dataclass
class Schedule:
    """Halves the step's length at a checkpoint if, since the last one, the loss seldom fell or found no new low."""

    length: float
    checkpoints: set[int]
    losses: list[float] = field(default_factory=list)
    _last_checkpoint: int = 0
    _halved_last_time: bool = True

    def halves_after(self, loss: float) -> bool:
        self.losses.append(loss)
        step, since = len(self.losses) - 1, self._last_checkpoint
        if step not in self.checkpoints:
            return False
        falls = sum(self.losses[i + 1] < self.losses[i] for i in range(since, step))
        no_new_low = min(self.losses) == min(self.losses[: since + 1])
        halves = falls < _FALLING_SHARE * (step - since) or (no_new_low and not self._halved_last_time)
        self._last_checkpoint, self._halved_last_time = step, halves
        if halves:
            self.length /= 2
        return halves


@dataclass
class Descent:
    """Proposes changes to `origin` by following a slope."""

    slope: Slope
    origin: Tensor
    norm: Norm
    steps: int
    stream: Stream
    noisy: bool = False  # the slope is a random estimate
    stops_early: bool = True  # the loss is the victim's own, so its sign is worth asking the referee about
    lead: float = 0.0  # an exact descent goes on until the loss is this far below zero, if it can
    blind: bool = False  # some gradient was zero or NaN, so a failure says nothing about the retriever
    moves_loss: bool = False  # some descent lowered the loss by a good share
    lowest_point: Tensor | None = None  # of the last descent; of a noisy one, where it ended
    _last_budget: float = inf
    _clock: int = 0  # numbers the steps of all descents, so that each has noise of its own

    def proposals(self, budget: float, start: Tensor | None = None) -> Iterator[Tensor]:
        """Each point on the way that seems to win, and then the last. The caller stops at the first that does.

        A larger budget goes on from where the last got to. Steps as long as a large budget do little better than noise.
        """
        if start is None and budget > self._last_budget:
            start = self.lowest_point
        self._last_budget = budget
        first_step = _FIRST_STEP if start is None else _FIRST_STEP_FROM_A_START
        schedule = Schedule(first_step * budget, checkpoints(self.steps))
        point = self._inside(self.origin if start is None else start, budget)
        return (self._averaging if self.noisy else self._exact)(point, budget, schedule)

    def _exact(self, point: Tensor, budget: float, schedule: Schedule) -> Iterator[Tensor]:
        previous, lowest, best = point, inf, (point, point)
        for step in range(self.steps):
            loss, gradient = self._slope_at(point, budget)
            if loss < lowest or step == 0:
                lowest, best, self.lowest_point = loss, (point, gradient), point
                if loss < -self.lead and self.stops_early:
                    yield point
            if schedule.halves_after(loss):
                point, gradient = best
                previous = point
            ahead = self._inside(point - schedule.length * steepest(gradient, self.norm), budget)
            if previous is not point:
                ahead = self._inside(point + _NEW_MOVE * (ahead - point) + (1 - _NEW_MOVE) * (point - previous), budget)
            previous, point = point, ahead
        self._note_progress(schedule.losses)
        if -self.lead <= lowest < 0 and self.stops_early:
            yield best[0]
        yield point

    def _averaging(self, point: Tensor, budget: float, schedule: Schedule) -> Iterator[Tensor]:
        """A noisy loss is lowest where it was lucky, so this never goes back. It averages the gradients instead."""
        average, may_stop = torch.zeros_like(point), self.stops_early
        for _ in range(self.steps):
            loss, gradient = self._slope_at(point, budget)
            schedule.halves_after(loss)
            if may_stop and _clearly_won(schedule.losses):
                may_stop = False
                yield point
            average = _NOISY_MEMORY * average + steepest(gradient, "l2")
            point = self._inside(point - schedule.length * steepest(average, self.norm), budget)
            self.lowest_point = point
        self._note_progress(schedule.losses)
        yield point

    def _note_progress(self, losses: list[float]) -> None:
        self.moves_loss |= min(losses) < losses[0] - _GOOD_SHARE * abs(losses[0])

    def _slope_at(self, point: Tensor, budget: float) -> tuple[float, Tensor]:
        self._clock += 1
        reach = budget * widest(point, "l2") / widest(point, self.norm)
        loss, gradient = self.slope(point, reach, self._clock)
        if not 0 < float(size(gradient, "linf")) < inf:
            self.blind = True
            gradient = self.stream.gaussian(range(self._clock, self._clock + 1), tuple(point.shape), point.device)[0]
        # A pixel at the edge of [0, 1] cannot follow a push outwards, which would only waste the step's length.
        stuck = ((point <= 0) & (gradient > 0)) | ((point >= 1) & (gradient < 0))
        return loss, gradient.masked_fill(stuck, 0)

    def _inside(self, point: Tensor, budget: float) -> Tensor:
        return project(point, self.origin, budget, self.norm)


def _clearly_won(losses: list[float]) -> bool:
    return len(losses) > _NOISY_LOSSES and max(losses[-_NOISY_LOSSES:]) < -_NOISY_LEAD * abs(losses[0])
