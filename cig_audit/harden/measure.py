"""Chooses a student's weighing for certified recall, and measures the student under it.

Both use trials: tuning queries, or else held-out pictures with no text. Nothing here is a certificate. The audit makes
those, on other queries.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import sqrt

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import ndtri
from torch import Tensor

from certify.deterministic import Prover
from certify.deterministic.bounds import Box, Tangent, Weights
from certify.evidence import lower_share
from certify.noise import NoisyFront
from certify.rivals import Floats, Vectors
from certify.voting import Voting
from cig_core.batches import Batches
from cig_core.data.queries import Rows
from cig_core.students import Student
from cig_core.students.mlp import Mlp
from cig_core.students.weighing import Looks, Weighing, item_columns

_GRID: dict[str, tuple[float, ...]] = {
    "student": (1, 0.5, 0.25, 0),
    "mean": (1, 0.5, 0),
    "thumbnail": (0, 0.05, 0.1, 0.2, 0.4, 0.8),
    "edges": (0, 0.05, 0.15, 0.4),
}
_LOOKS = ("thumbnail", "edges")
FEWEST_TO_CHOOSE_BY = 24
_FEWEST_IN_A_HURRY = 8
_NEAREST = 100  # rivals that are bounded for each weighing. The choice takes the others to be cleared
_LEAST_SPREAD = 1e-3  # below it the gallery's pictures all look alike by that measure, as flat ones do by their edges
_VOTING = Voting(samples=512, early=True)  # as a hardened run votes by default
_SAMPLES, _SAMPLES_AT_ONCE, _ALPHA = 500, 25, 0.001


@dataclass(frozen=True)
class Trial:
    """A query, in the rows of a sample of the gallery."""

    x: Tensor  # the student's input
    w: Tensor | None
    targets: list[int]
    rivals: Rows


@dataclass(frozen=True)
class Trials:
    all: Sequence[Trial]
    kind: str  # in words
    vectors: Tensor  # (G, d), of unit length
    pictures: Tensor  # (G, 3, S, S), as the student would read them; all black where their looks cannot count
    mean: Tensor  # the teacher's mean embedding
    places: int
    steps: float
    deadline: float

    def choose(self, student: Student, weighs_student: bool) -> Weighing:
        """The most trials certified, and then the fewest parts. Unless `weighs_student`, only the looks are weighed."""
        unit = self._unit_weighing()
        weighings = [each for each in self._grid(unit, weighs_student) if student.bounded or each.student]
        trials = self._in_time(FEWEST_TO_CHOOSE_BY)
        if isinstance(student.network, Mlp):
            parts = _Parts(self, student.network, unit)
            weights = torch.tensor([_weights(each) for each in weighings]).to(student.network.centre)
            ranks = np.array([parts.certified_ranks(trial, weights) for trial in trials])
            certified, nearness = (ranks <= self.places).sum(axis=0), (1 / ranks).sum(axis=0)
        else:
            steps = np.array([self._steps_by_vote(student, trial, weighings, self.steps) for trial in trials])
            certified, nearness = (steps >= self.steps).sum(axis=0), steps.sum(axis=0)
        best = max(range(len(weighings)), key=lambda i: (certified[i], -_complexity(weighings[i]), nearness[i]))
        return weighings[best]

    def measure(self, student: Student) -> str:
        sizes, steps, blind = sorted({1.0, self.steps}), [], []
        gallery, weighing = Vectors(self.vectors), student.card.weighing
        if weighing.uses_looks:
            gallery = gallery.with_looks(item_columns(self.looks_of_items(weighing)[1].float()))
        prover = Prover(student, gallery) if student.bounded else None
        for trial in self._in_time(_FEWEST_IN_A_HURRY):
            if prover:
                proofs = prover.at(trial.x, student.fixed_part(trial.w), np.append(trial.rivals, trial.targets))
                steps.append(max(proofs.steps(row, self.places, trial.targets) for row in trial.targets))
            else:
                steps.append(self._steps_by_vote(student, trial, [weighing], sizes[0])[0])
            fixed = self.mean if trial.w is None else trial.w
            blind.append(int(_ranks(self.vectors @ fixed, trial)) <= self.places)
        shares = [f"{np.mean(np.array(steps) >= s):.0%} at {s:g} step{'' if s == 1 else 's'}" for s in sizes]
        return (
            f"Of {len(steps):,} {self.kind} in {len(self.vectors):,} gallery items, the target is certified among the "
            f"first {self.places} for {' and '.join(shares)}. A list that ignores the picture holds it for "
            f"{np.mean(blind):.0%}."
        )

    def _in_time(self, fewest: int) -> Iterator[Trial]:
        for done, trial in enumerate(self.all):
            if done >= fewest and time.monotonic() > self.deadline:
                return
            yield trial

    def _unit_weighing(self) -> Weighing:
        """Each measure of looks that can count has the weight 1, and its spread."""
        values: dict[str, float] = {}
        for name in _LOOKS:
            looks = self.looks_of_items(Weighing.model_validate({name: 1}))[1]
            if (spread := 2 * float(looks.var(dim=0, correction=0).sum())) > _LEAST_SPREAD:
                values |= {name: 1, f"{name}_spread": spread}
        return Weighing.model_validate(values | {"mean_embedding": self.mean.tolist()})

    def looks_of_items(self, weighing: Weighing) -> tuple[Looks, Tensor]:
        looks = Looks(weighing, self.pictures.shape[-1], self.vectors.device)
        return looks, torch.cat([looks(part) for part in self.pictures.split(256)])

    def _grid(self, unit: Weighing, weighs_student: bool) -> Iterator[Weighing]:
        grid = _GRID | {name: (0,) for name in _LOOKS if not getattr(unit, name)}
        if not weighs_student:
            grid |= {"student": (1,), "mean": (1,)}
        has_text = any(trial.w is not None for trial in self.all)
        for values in product(*grid.values()):
            weighing = unit.model_copy(update=dict(zip(grid, map(float, values), strict=True)))
            if has_text or any(values):  # or else every item would tie
                yield weighing

    def _steps_by_vote(self, student: Student, trial: Trial, weighings: Sequence[Weighing], least: float) -> Floats:
        """The method `served`, for each weighing. It gives up, with 0, once `least` steps are out of every reach."""
        assert student.sigma is not None
        front = NoisyFront(student.sigma, 0, Batches(_SAMPLES_AT_ONCE))
        stream = front.stream(trial.x, "held out")
        text = 0 if trial.w is None else trial.w
        fixed = torch.stack([((each.mean - each.student) * self.mean + text) / each.student for each in weighings])
        votes = np.full(len(weighings), _SAMPLES)
        for start in range(0, _SAMPLES, _SAMPLES_AT_ONCE):
            copies, _ = front.copies(trial.x, stream, range(start, start + _SAMPLES_AT_ONCE))
            scores = (F.normalize(student(copies))[:, None] + fixed) @ self.vectors.T
            votes -= (_ranks(scores, trial) > _VOTING.votes_at(self.places)).sum(dim=0).cpu().numpy()
            shares = [lower_share(int(each), _SAMPLES, _ALPHA) for each in votes]
            radii = student.sigma * (ndtri(shares) - ndtri(_VOTING.needed_share(self.places)))
            steps = 255 * radii / sqrt(trial.x.numel())
            if steps.max() < least:
                break
        return np.where(steps < least, 0, steps)


class _Parts:
    """Each part's lead, and the bound on its fall, are linear in its weight. So they are worked out once for a trial,
    and serve the whole grid. The parts are in the order of `_weights`."""

    def __init__(self, trials: Trials, network: Mlp, unit: Weighing) -> None:
        self.trials = trials
        self.network = network
        self.vectors = trials.vectors.double()
        looks, self.looks = trials.looks_of_items(unit)
        self.weights = Weights(network, looks)
        of_thumbnail = torch.arange(looks.width, device=self.vectors.device) < looks.thumbnail_width
        self.masks = torch.stack([of_thumbnail, ~of_thumbnail]).double()

    def certified_ranks(self, trial: Trial, weights: Tensor) -> Rows:
        """For each row of `weights`, the best of the last places to which a target could fall."""
        x, mean = trial.x.double(), self.trials.mean.double()
        box = Box(Tangent(self.weights, x), self.trials.steps / 255)
        text = torch.zeros_like(mean) if trial.w is None else trial.w.double()
        by_vectors = torch.stack([text, self.network(x[None])[0] - mean, mean]) @ self.vectors.T
        by_looks = -self.masks @ (self.looks - box.tangent.looks).square_().T
        scores = weights @ torch.cat([by_vectors, by_looks])
        rivals = torch.as_tensor(trial.rivals, device=scores.device)
        clean = _ranks(scores, trial)
        hopeful = scores[clean <= self.trials.places][:, rivals]
        near = rivals[hopeful.topk(min(_NEAREST, len(rivals))).indices.unique()]
        ranks = []
        for target in trial.targets:
            falls = weights @ self._falls(box, target, near)
            ranks.append(1 + (scores[:, [target]] - scores[:, near] <= falls).sum(dim=1))
        return torch.stack(ranks).amin(dim=0).maximum(clean).cpu().numpy()

    def _falls(self, box: Box, target: int, rivals: Tensor) -> Tensor:
        pairs = box.tangent.pairs(self.vectors[target] - self.vectors[rivals])
        of_student = torch.minimum(box.by_tangent(pairs), box.by_intervals(pairs.c))
        of_looks = [box.by_looks(mask * (self.looks[target] - self.looks[rivals])) for mask in self.masks]
        none = torch.zeros_like(of_student)
        return torch.stack([none, of_student, none, *of_looks])


def _weights(weighing: Weighing) -> list[float]:
    return [1, weighing.student, weighing.mean, weighing.thumbnail, weighing.edges]


def _complexity(weighing: Weighing) -> int:
    """By what it costs to serve. Ignoring the picture is the simplest of all."""
    return 4 * bool(weighing.student) + 2 * bool(weighing.edges) + bool(weighing.thumbnail)


def _ranks(scores: Tensor, trial: Trial) -> Tensor:
    """(…, G) -> (…): the best target's place, from 1, with ties against it."""
    best = scores[..., trial.targets].amax(dim=-1, keepdim=True)
    return 1 + (~(scores[..., torch.as_tensor(trial.rivals, device=scores.device)] < best)).sum(dim=-1)
