"""What an attacker wants of a list of results."""

from dataclasses import dataclass
from math import log


@dataclass(frozen=True)
class Goal:
    items: tuple[int, ...]  # gallery rows
    k: int
    evicts: bool  # leave none of the items in the top K; or else, bring the one item into it

    def reached_at(self, rank: int) -> bool:
        """`rank` is the best place that any of the items has."""
        return (rank > self.k) == self.evicts

    def loss_at(self, rank: int) -> float:
        """Negative where the goal is reached."""
        behind = log(rank / (self.k + 0.5))
        return -behind if self.evicts else behind


def evict(targets: tuple[int, ...], k: int) -> Goal:
    return Goal(targets, k, evicts=True)


def promote(item: int, k: int) -> Goal:
    return Goal((item,), k, evicts=False)
