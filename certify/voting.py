"""The served retriever: m noisy copies are each searched by themselves, and vote for their j best items."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple, TypeVar

import torch
from scipy.special import betainccinv
from torch import Tensor

from certify.sampling.front import NoisyFront
from certify.sampling.noise import Stream
from certify.search import CopySearch, EmbeddingSearch, Lists
from cig_core.errors import NoDirectionError
from cig_core.retriever import Generators

T = TypeVar("T")


class Result(NamedTuple):
    row: int
    votes: int


@dataclass(frozen=True)
class Voting:
    """The served retriever's parameters, fixed before sampling. Each K has its own j, and so its own retriever."""

    samples: int = 32  # m
    votes: int | None = None  # j, where that is at most K. Default: ⌈K/2⌉
    beta: float = 0.001  # the chance that one request loses a certified target
    planted: int = 0  # P: gallery items of the attacker's that the certificate allows for

    def votes_at(self, k: int) -> int:
        return min(k, self.votes or ceil(k / 2))

    def counted_depth(self, k: int) -> int:
        """A sample counts for the target if it ranks it this high: P planted items cannot push it out of the top j."""
        return self.votes_at(k) - self.planted

    def needed_share(self, k: int) -> float:
        """p*: if a copy votes for the target this often, a request returns it with probability at least 1 − β.

        There are at most m·j votes, so K other items cannot all match a target that has more than f of them.
        """
        f = self.samples * self.votes_at(k) // (k + 1)
        return float(betainccinv(f + 1, self.samples - f, self.beta))

    @torch.no_grad()
    def lists(self, front: NoisyFront, search: CopySearch, x: Tensor, stream: Stream) -> Lists:
        """One request's m lists. A copy whose embedding is NaN or zero has an empty one, and is not drawn again:
        failing the request would let an attacker aim at the NaN."""
        if not isinstance(search, EmbeddingSearch) or search.query.h is None:
            return [ranked or [] for ranked in self._each_copy(search, front, x, stream)]
        embeddings = self._each_copy(search.query.embed, front, x, stream)
        usable = [h for h in embeddings if h is not None]
        found = iter(search.of_embeddings(torch.stack(usable)) if usable else ())  # in one round trip to an index
        return [[] if h is None else next(found) for h in embeddings]

    def _each_copy(
        self, work: Callable[[Tensor, Generators], Iterable[T]], front: NoisyFront, x: Tensor, stream: Stream
    ) -> list[T | None]:
        """What `work` gives for each copy, or None for one that has no direction."""

        def on_part(part: range) -> list[T | None]:
            try:
                return list(work(*front.copies(x, stream, part)))
            except NoDirectionError:
                if len(part) == 1:
                    return [None]
                return [each for index in part for each in on_part(range(index, index + 1))]

        return [each for part in front.batches.map_in_lanes(on_part, range(self.samples)) for each in part]

    def tally(self, lists: Lists, k: int) -> list[Result]:
        """The K items with the most votes. The copies' deeper ranks break ties, and fill the list."""
        votes = Counter(row for ranked in lists for row in ranked[: self.votes_at(k)])
        closeness: dict[int, float] = {}
        for ranked in lists:
            for place, row in enumerate(ranked, 1):
                closeness[row] = closeness.get(row, 0) + 1 / place
        order = sorted(closeness, key=lambda row: (-votes[row], -closeness[row], row))
        return [Result(row, votes[row]) for row in order[:k]]
