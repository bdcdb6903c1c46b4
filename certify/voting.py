"""The vote: noisy copies are each searched by themselves, and vote for their j best items, until that is settled."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from math import ceil
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import betainccinv
from scipy.stats import binom

from certify.rankers import Lists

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
    keep: int = 0  # N: places that go to the deployed retriever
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
