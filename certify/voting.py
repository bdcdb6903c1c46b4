"""The vote: noisy copies are each searched by themselves, and vote for their j best items, until that is settled."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from math import ceil, inf
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from scipy.optimize import brentq
from scipy.special import betainccinv
from scipy.stats import binom
from torch import Tensor

from certify.noise import NoisyFront, Stream
from certify.rankers import Lists, QueryRanker, VectorRanker
from cig_core.batches import joined
from cig_core.errors import PictureError, QueryError
from cig_core.retriever import Generators, fixed_generators

T = TypeVar("T")

_FIRST_LOOK = 16
_ROOT_TOLERANCE = 1e-12


class Floor(NamedTuple):
    """After this many copies, an item with more than this many votes is held."""

    copies: int  # t
    votes: int  # f_t


@dataclass(frozen=True)
class Tally:
    votes: dict[int, int]  # by gallery row, best first
    held: frozenset[int]  # they fit into the places that the vote fills
    copies: int  # drawn, the failed ones included


@dataclass(frozen=True)
class Voting:
    """The vote's parameters, fixed before sampling. Each K has its own j, and so its own retriever."""

    samples: int = 32  # m
    votes: int | None = None  # j, where that is at most R. Default: ⌈R/2⌉
    beta: float = 0.001  # the chance that one request loses a certified target
    planted: int = 0  # P: gallery items of the attacker's that the certificate allows for
    keep: int = 0  # N: places that go to the plain retriever
    early: bool = False  # whether a request may stop before m

    def places(self, k: int) -> int:
        """R"""
        return k - self.keep

    def votes_at(self, k: int) -> int:
        return min(self.places(k), self.votes or ceil(self.places(k) / 2))

    def counted_depth(self, k: int) -> int:
        """A sample counts for the target if it ranks it this high: P planted items cannot push it out of the top j."""
        return self.votes_at(k) - self.planted

    def floors(self, k: int) -> tuple[Floor, ...]:
        """The looks at which a request may stop. There are at most m·j votes, so at m at most R items are held."""
        last = Floor(self.samples, self.samples * self.votes_at(k) // (self.places(k) + 1))
        return (*_earlier_floors(last, self.beta), last) if self.early else (last,)

    def needed_share(self, k: int) -> float:
        """p*: if a copy votes for the target this often, a request returns it with probability at least 1 − β."""
        return _needed_share(self.floors(k), self.beta)

    def poll(self, draw: Callable[[range], Lists], k: int) -> Tally:
        """One request. `draw` gives the lists of the copies with these numbers, and an empty one for a failed copy."""
        lists: Lists = []
        for floor in self.floors(k):
            lists += draw(range(len(lists), floor.copies))
            votes = Counter(row for ranked in lists for row in ranked[: self.votes_at(k)])
            held = frozenset(row for row, count in votes.items() if count > floor.votes)
            if len(held) <= self.places(k):
                break
        return Tally({row: votes[row] for row in _in_order(votes, lists)}, held, len(lists))


def _in_order(votes: Counter[int], lists: Lists) -> list[int]:
    """By votes. The copies' deeper ranks break ties, and order the items that have none."""
    closeness: dict[int, float] = {}
    for ranked in lists:
        for place, row in enumerate(ranked, 1):
            closeness[row] = closeness.get(row, 0) + 1 / place
    return sorted(closeness, key=lambda row: (-votes[row], -closeness[row], row))


@cache
def _earlier_floors(last: Floor, beta: float) -> tuple[Floor, ...]:
    """Half of β goes to the last look, and the rest in equal parts to those at 16, 32, 64, … before it."""
    doubling = (_FIRST_LOOK << power for power in range(last.copies.bit_length()))
    looks = [copies for copies in doubling if copies < last.copies]
    share = _needed_share((last,), beta / 2)  # p̄
    floors = []
    for copies in looks:
        rare_enough = binom.cdf(np.arange(copies), copies, share) <= beta / (2 * len(looks))
        if rare_enough.any():  # or else this look never stops a request
            floors.append(Floor(copies, int(np.flatnonzero(rare_enough)[-1])))
    return tuple(floors)


@cache
def _needed_share(floors: tuple[Floor, ...], beta: float) -> float:
    if len(floors) == 1:
        copies, votes = floors[0]
        return float(betainccinv(votes + 1, copies - votes, beta))
    root = brentq(lambda share: _chance_of_loss(floors, share) - beta, 0, 1, xtol=_ROOT_TOLERANCE)
    return float(root) + 2 * _ROOT_TOLERANCE


def _chance_of_loss(floors: tuple[Floor, ...], share: float) -> float:
    """That the target's count is at or under the floor at some look, which is the only way to lose it."""
    above_so_far = np.ones(1)  # by count: the chance of having it, and of having passed every look
    lost, drawn = 0.0, 0
    for floor in floors:
        new = floor.copies - drawn
        above_so_far = np.convolve(above_so_far, binom.pmf(np.arange(new + 1), new, share))
        lost += above_so_far[: floor.votes + 1].sum()
        above_so_far[: floor.votes + 1] = 0
        drawn = floor.copies
    return lost


@dataclass
class Copies:
    """Noisy copies for a vote, in which a failure that the picture can cause costs only that copy's vote.

    Otherwise an attacker would aim at the failure. A failed batch is run again copy by copy, with the same noise, so
    that no copy's fate depends on another's. A failed copy is never drawn again. How a retriever fails does not tell
    whether the picture caused it, so other pictures are tried: if they fail too, it is an outage, which is an error.
    """

    front: NoisyFront
    x: Tensor
    stream: Stream
    patience: float = inf  # it is an error if the first so many all fail
    _answered: bool = False
    _errors: list[str] = field(default_factory=list)

    @torch.no_grad()
    def lists(self, ranker: QueryRanker, indices: range) -> Lists:
        """A failed copy has an empty one."""
        if scored := ranker.scored:  # which then goes to its index only once
            return scored.of_embeddings(self.embeddings(scored, indices))
        failed: Lists = [[]]
        return [ranked for part in self._parts(ranker, failed, indices) for ranked in part]

    @torch.no_grad()
    def embeddings(self, ranker: VectorRanker, indices: range) -> Tensor:
        """(len(indices), d). A failed copy has a row of NaN."""
        _ = ranker.query  # a text that cannot be read is no copy's failure
        failed = self.x.new_full((1, ranker.gallery.raw.shape[1]), torch.nan)
        return joined(self._parts(ranker.embed, failed, indices), len(indices))

    def require_an_answer(self) -> None:
        if self._errors and not self._answered:
            raise PictureError(f"each of {len(self._errors):,} noisy copies failed: {self._errors[-1]}")

    def _parts(self, work: Callable[[Tensor, Generators], T], failed: T, indices: range) -> Iterator[T]:
        def answer(part: range) -> T:
            images, generators = self.front.copies(self.x, self.stream, part)
            result = work(images, generators)
            self._answered = True
            self.front.answered.append(images[:1].clone())
            return result

        def attempt(part: range) -> list[T]:
            try:
                return [answer(part)]
            except QueryError as error:
                if len(part) > 1:
                    return [each for index in part for each in attempt(range(index, index + 1))]
                if not self._is_up(work):
                    raise QueryError(f"{error}. Other pictures fail too") from error
            try:
                return [answer(part)]  # an outage may have just ended
            except QueryError as error:
                self._errors.append(str(error))
            if len(self._errors) >= self.patience:
                self.require_an_answer()
            return [failed]

        return (each for results in self.front.batches.map_in_lanes(attempt, indices) for each in results)

    def _is_up(self, work: Callable[[Tensor, Generators], T]) -> bool:
        """A fixed picture shows it. A search may find nothing in that, so the last copy that it answered is tried
        too. That may have come with another text, so further copies are tried until one of this query's is answered."""
        pictures = [torch.full_like(self.x[None], 0.5), *self.front.answered.copy()]
        if not self._answered:
            noise = self.stream.child("outage").gaussian(range(_FIRST_LOOK), tuple(self.x.shape), self.x.device)
            pictures += (self.x + self.front.sigma * noise).split(1)
        for picture in pictures:
            with suppress(QueryError):
                work(self.front.after_noise(picture), fixed_generators(1))
                return True
        return False
