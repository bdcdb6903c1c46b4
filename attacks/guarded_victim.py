"""A deployed retriever with a guard. An attacker must beat both at once, with one upload."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from PIL import Image
from torch import Tensor

from attacks.objectives import Goal
from attacks.victims import Verdict, Victim
from certify.noise import Stream
from certify.rankers import QueryRanker
from cig_core.errors import PictureError

# The two halves of the pipeline's own answer to an upload, at K: the deployed list, and the results given that list.
DeployedList = Callable[[QueryRanker, Image.Image, int], list[int]]
Request = Callable[[QueryRanker, Image.Image, list[int], int, Stream | None], Sequence[int]]


@dataclass(frozen=True, eq=False)
class GuardedVictim(Victim):
    """Its intake and its ranker are the guard's. Verdicts are about `upload`."""

    one_input = False

    guard: Victim
    deployed: Victim
    keep: int
    upload: Image.Image
    deployed_list: DeployedList
    request: Request

    @property
    def copies(self) -> int:
        return self.guard.copies

    def sides(self, goal: Goal) -> list[tuple[Victim, Goal]]:
        """The deployed retriever fills the places that the guard leaves, so only beyond K is an item safely out."""
        deployed_places = goal.k if goal.evicts else max(1, self.keep)
        return [(self.guard, replace(goal, k=goal.k - self.keep)), (self.deployed, replace(goal, k=deployed_places))]

    def reranked(self, change: Callable[[QueryRanker], QueryRanker]) -> Self:
        guard = self.guard.reranked(change)
        return replace(self, ranker=guard.ranker, guard=guard, deployed=self.deployed.reranked(change))

    def sent(self, upload: Image.Image | None) -> Self:
        return replace(self, upload=upload or self.upload)

    def clean_part(self) -> Tensor:
        return self.guard.clean_part()

    def measure(self, image: Tensor, goal: Goal) -> Verdict:
        return self.guard.by_requests(self._request(goal), image, picked=False)

    def confirm(self, image: Tensor, goal: Goal) -> Verdict:
        return self.guard.by_requests(self._request(goal), image, picked=True)

    def _request(self, goal: Goal) -> Callable[[Stream | None], Verdict]:
        """The deployed side is asked once, however often this is called."""
        try:
            listed = self.deployed_list(self.deployed.ranker, self.upload, goal.k)
        except PictureError:  # the attacker has knocked it out
            listed = []
        return lambda noise: Verdict.of_answer(self.request(self.ranker, self.upload, listed, goal.k, noise), goal)
