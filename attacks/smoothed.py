"""The smoothed retriever as a victim: gradients averaged over noise, and verdicts on fresh samples."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from attacks.goals import Goal
from attacks.search.budgets import distance
from attacks.search.slopes import Loss
from certify.methods import METHODS
from certify.observed import Observed
from certify.retrievers import MAJORITY, MEAN, contradiction_level
from certify.samples import EmbeddingSamples
from certify.sampling.front import NoisyFront
from certify.sampling.noise import Stream
from certify.voting import Voting
from cig_core.retriever import BoundQuery

JUDGE_SAMPLES = 256
_GLANCE = 64


def averaged_loss(query: BoundQuery, front: NoisyFront, goal: Goal, stream: Stream, draws: int) -> Loss:
    def loss(images: Tensor, step: int) -> Tensor:
        embedded = query.embed(*front.copies_of_each(images, stream, range(step * draws, (step + 1) * draws)))
        return goal.loss(embedded.unflatten(0, (len(images), draws)).mean(dim=1))

    return loss


def fresh_judge(
    query: BoundQuery, front: Callable[[Tensor], NoisyFront], goal: Goal, n: int
) -> Callable[[Tensor], bool]:
    """For goals that no certificate speaks of. `front` may depend on the attacked image."""

    def judge(image: Tensor) -> bool:
        at = front(image)
        return goal.reached(at.sample(query, image, at.stream(image, "check"), range(min(n, JUDGE_SAMPLES))).mean(0))

    return judge


@dataclass
class Referee:
    """Judges attacked images on one certificate's own retriever, target, K, e and w.

    An apparent win inside a certified radius is checked once more, on n fresh samples. Their verdict stands, and if
    it is beyond doubt, the certificate is contradicted.
    """

    samples: EmbeddingSamples  # of the clean image
    scope: str
    voting: Voting
    k: int
    radii: Mapping[str, float]  # by method
    n: int
    checks: int  # the most that the whole run can make
    contradicted: set[str] = field(default_factory=set)
    witness: Tensor | None = None  # the image that contradicts
    unconfirmed: bool = False  # a win inside a radius that n samples could neither confirm nor dismiss
    vote_breaking_radius: float | None = None

    def judge(self, image: Tensor) -> bool:
        norm = distance(image, self.samples.x, "l2")
        inside = {method for method, radius in self.radii.items() if norm < radius}
        glance = self._observe(image, "glance", min(self.n, _GLANCE))
        if glance.ranks.within(self.k) == _GLANCE and not self._mean_lost(glance) and not self._lost(glance) & inside:
            return False  # not one sample lost the target, so there is no need to draw more
        observed = self._observe(image, "check", min(self.n, JUDGE_SAMPLES))
        if self._lost(observed) & inside:
            observed = self._observe(image, "confirm", self.n)
            level = contradiction_level(self.checks, len(self.samples.vote_rivals[self.scope]))
            confirmed = {m for m in inside if METHODS[m].retriever.has_lost(observed, self.k, self.voting, level)}
            self.contradicted |= confirmed
            self.witness = image if confirmed and self.witness is None else self.witness
            self.unconfirmed |= bool((self._lost(observed) & inside) - confirmed)
        if MAJORITY.seems_lost(observed, self.k, self.voting):
            self.vote_breaking_radius = (
                norm if self.vote_breaking_radius is None else min(norm, self.vote_breaking_radius)
            )
        return self._mean_lost(observed)

    def quick_verdict(self, image: Tensor) -> bool:
        """Whether the mean has lost the target, with no bearing on any certificate."""
        return self._mean_lost(self._observe(image, "check", min(self.n, JUDGE_SAMPLES)))

    def _observe(self, image: Tensor, purpose: str, n: int) -> Observed:
        query, front = self.samples.query, self.samples.front
        return self.samples.observe(self.scope, front.sample(query, image, front.stream(image, purpose), range(n)))

    def _mean_lost(self, observed: Observed) -> bool:
        return MEAN.seems_lost(observed, self.k, self.voting)

    def _lost(self, observed: Observed) -> set[str]:
        """The methods whose retriever these samples show to have lost the target."""
        return {method for method in self.radii if METHODS[method].retriever.seems_lost(observed, self.k, self.voting)}
