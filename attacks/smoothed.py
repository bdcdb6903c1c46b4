"""The smoothed retriever as a victim: gradients averaged over noise, and verdicts on fresh samples."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import chain

import torch
from torch import Tensor

from attacks.goals import Goal
from attacks.search.budgets import distance
from attacks.search.slopes import Loss
from certify.contradiction import mean_has_lost, vote_has_lost
from certify.evidence import Evidence
from certify.rivals import Rivals
from certify.sampling.noise import Stream
from certify.sampling.smoothing import Smoothing
from cig_core.retriever import BoundQuery

JUDGE_SAMPLES = 256
_GLANCE = 64


def averaged_loss(query: BoundQuery, smoothing: Smoothing, goal: Goal, stream: Stream, draws: int) -> Loss:
    def loss(images: Tensor, step: int) -> Tensor:
        indices = range(step * draws, (step + 1) * draws)
        noise, _ = smoothing.perturb(torch.zeros_like(images[0]), stream, indices)
        generators = chain.from_iterable(stream.child("latent").generators(indices) for _ in images)
        embedded = query.embed((images[:, None] + noise).flatten(0, 1), generators)
        return goal.loss(embedded.unflatten(0, (len(images), draws)).mean(dim=1))

    return loss


def fresh_judge(
    query: BoundQuery, smoothing: Callable[[Tensor], Smoothing], goal: Goal, n: int
) -> Callable[[Tensor], bool]:
    """For goals that no certificate speaks of. `smoothing` may depend on the attacked image."""

    def judge(image: Tensor) -> bool:
        at = smoothing(image)
        return goal.reached(at.sample(query, image, at.stream(image, "check"), range(min(n, JUDGE_SAMPLES))).mean(0))

    return judge


@dataclass
class Referee:
    """Judges attacked images on one certificate's own retriever, target, K, e and w.

    An apparent win inside a certified radius is checked once more, on n fresh samples. Their verdict stands, and if
    it is beyond doubt, the certificate is contradicted.
    """

    query: BoundQuery
    smoothing: Smoothing
    x: Tensor
    rivals: Rivals
    vote_rivals: Rivals
    k: int
    radii: Mapping[str, float]  # by method
    n: int
    checks: int  # the most that the whole run can make
    contradicted: set[str] = field(default_factory=set)
    witness: Tensor | None = None  # the image that contradicts
    unconfirmed: bool = False  # a win inside a radius that n samples could neither confirm nor dismiss
    vote_breaking_radius: float | None = None

    def judge(self, image: Tensor) -> bool:
        norm = distance(image, self.x, "l2")
        inside = {method for method, radius in self.radii.items() if norm < radius}
        glance = self._evidence(image, "glance", min(self.n, _GLANCE))
        if glance.n == _GLANCE and (glance.ranks <= self.k).all() and not self._lost(glance):
            return False  # not one sample lost the target, so there is no need to draw more
        lost = self._lost(self._evidence(image, "check", min(self.n, JUDGE_SAMPLES)))
        if lost & inside:
            evidence = self._evidence(image, "confirm", self.n)
            lost = self._lost(evidence)
            by_mean = mean_has_lost(evidence, self.k, self.checks)
            by_vote = vote_has_lost(evidence.ranks, self.k, self.checks, len(self.vote_rivals))
            confirmed = {method for method in inside if (by_vote if method == "vote" else by_mean)}
            self.contradicted |= confirmed
            self.witness = image if confirmed and self.witness is None else self.witness
            self.unconfirmed |= bool((lost & inside) - confirmed)
        if "vote" in lost:
            self.vote_breaking_radius = (
                norm if self.vote_breaking_radius is None else min(norm, self.vote_breaking_radius)
            )
        return bool(lost - {"vote"})

    def quick_verdict(self, image: Tensor) -> bool:
        """Whether the mean has lost the target, with no bearing on any certificate."""
        return bool(self._lost(self._evidence(image, "check", min(self.n, JUDGE_SAMPLES))) - {"vote"})

    def _evidence(self, image: Tensor, purpose: str, n: int) -> Evidence:
        samples = self.smoothing.sample(self.query, image, self.smoothing.stream(image, purpose), range(n))
        return Evidence(samples, self.rivals, self.vote_rivals)

    def _lost(self, evidence: Evidence) -> set[str]:
        """The methods whose retriever these samples show to have lost the target."""
        by_mean = self.rivals.kth_smallest(evidence.mean_margins, self.k) <= 0
        by_vote = 2 * int((evidence.ranks <= self.k).sum()) <= evidence.n
        return {method for method in self.radii if (by_vote if method == "vote" else by_mean)}
