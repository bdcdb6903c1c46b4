"""What an attacker wants of a list of results, and how near a ranker is to that.

g is the image's part of the query vector.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import log

import numpy as np
import torch
from torch import Tensor

from certify.rankers import QueryRanker, VectorRanker
from certify.rivals import Rivals

CLEAR_LEAD = 0.02  # in score: more than bf16, or another library's resize, takes back from a win
OUTSIDERS_DEPTH = 50  # further results that an attacker who sees only ids asks for, to have more to go by
_NEAREST_RIVALS = 64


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


def rank_in(ranker: QueryRanker, ranked: Sequence[int], goal: Goal) -> int:
    """The best place that any of the goal's items has in a list."""
    ranks = (int(ranker.places([ranked], item)[0]) for item in goal.items)
    return min(ranker.depth + OUTSIDERS_DEPTH + 1, *ranks)


def possible(ranker: QueryRanker, goal: Goal) -> bool:
    """Whether the picture counts, and the gallery leaves room for the goal."""
    known = _rivals_for(ranker.scored, goal) if ranker.scored else []
    return ranker.reads_image and all(len(each) >= goal.k if goal.evicts else each.tied < goal.k for each in known)


def reached(ranker: VectorRanker, g: Tensor, goal: Goal) -> bool:
    return goal.reached_at(min(rivals.rank(g) for rivals in _rivals_for(ranker, goal)))


def loss(ranker: VectorRanker, g: Tensor, goal: Goal) -> Tensor:
    """(B, d) -> (B,); negative where the goal is reached."""
    gallery = ranker.gallery
    scores = ranker.vector(g).to(gallery.raw.dtype) @ gallery.raw.T / gallery.lengths
    contested = [rivals for rivals in _rivals_for(ranker, goal) if rivals.tied < goal.k and len(rivals.rows)]
    if not contested:  # g changes nothing
        return 0 * scores[:, 0]
    leads = [_leads(scores, rivals, goal.k) for rivals in contested]
    if not goal.evicts:
        return -leads[0][:, -1]
    # All K must overtake. Pulling only the last one would let the others fall back.
    return torch.stack([each[:, -1] + each.relu().mean(dim=1) for each in leads]).amax(dim=0)


def conditions(ranker: VectorRanker, g: Tensor, goal: Goal) -> tuple[Tensor, Tensor]:
    """(c, d) directions and (c,) bars. Near g, the goal is reached if the scores along all exceed their bars."""
    directions, bars = [], []
    for rivals in _rivals_for(ranker, goal):
        strongest, untied = np.argsort(rivals.margins(g)), max(0, goal.k - rivals.tied)
        which = strongest[:untied] if goal.evicts else strongest[max(0, untied - 1) :][:_NEAREST_RIVALS]
        sign = -1 if goal.evicts else 1
        directions.append(sign * rivals.directions(which))
        bars.append(sign * torch.as_tensor(rivals.tau[which], device=g.device))
    return torch.cat(directions), torch.cat(bars)


def together(losses: Sequence[Tensor], goal: Goal) -> Tensor:
    """Of a retriever's sides. An item is evicted only if every side drops it, and any one side can bring it in."""
    if len(losses) == 1:
        return losses[0]
    stacked = torch.stack([each.double() for each in losses])
    return stacked.amax(dim=0) + stacked.relu().sum(dim=0) if goal.evicts else stacked.amin(dim=0)


def _rivals_for(ranker: VectorRanker, goal: Goal) -> list[Rivals]:
    return [ranker.rivals(item, among_targets=not goal.evicts) for item in goal.items]


def _leads(scores: Tensor, rivals: Rivals, k: int) -> Tensor:
    """(B, ·): the item's lead in score over each of the first K rivals, but for the tied ones."""
    count = min(k - rivals.tied, len(rivals.rows))
    best = scores[:, torch.as_tensor(rivals.rows, device=scores.device)].topk(count, dim=1).values
    return scores[:, rivals.target, None] - best
