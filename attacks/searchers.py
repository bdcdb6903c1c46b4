"""A retriever and its gallery, bound to one query, with no noise: one that gives embeddings, and one that gives ids."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from attacks.goals import Goal
from certify.rivals import Rivals, Vectors
from certify.samples import Scope, Twins
from certify.search import CopySearch, EmbeddingSearch, ExactSearch, ServiceSearch, VectorSearch, places
from cig_core.retriever import BoundQuery, Generators

Texts = tuple[str, ...]

CLEAR_LEAD = 0.02  # in score: more than bf16, or another library's resize, takes back from a win
OUTSIDERS_DEPTH = 50  # further results that an attacker who sees only ids asks for, to have more to go by
_NEAREST_RIVALS = 64


@dataclass(frozen=True)
class EmbeddingSearcher:
    """Its methods take g, the image's part of the query vector: one unit embedding, or a mean over noise."""

    query: BoundQuery
    gallery: Vectors
    scope: Scope
    depth: int  # of the lists that it serves
    bind: Callable[[Texts], BoundQuery]  # the same picture, with other words
    index: VectorSearch | None = None  # the user's own search, where that is what serves
    _rivals: dict[tuple[int, bool], Rivals] = field(default_factory=dict, init=False, repr=False)

    def with_texts(self, texts: Texts) -> "EmbeddingSearcher":
        return replace(self, query=self.bind(texts))

    def serving(self) -> CopySearch:
        return EmbeddingSearch(self.query, self.index or ExactSearch(self.gallery, self.scope.candidates, self.depth))

    def deep(self) -> CopySearch:
        exact = ExactSearch(self.gallery, self.scope.candidates, self.depth + OUTSIDERS_DEPTH)
        return EmbeddingSearch(self.query, exact)

    def rank_in(self, ranked: Sequence[int], goal: Goal) -> int:
        return min(self.depth + OUTSIDERS_DEPTH + 1, *(int(places([ranked], item)[0]) for item in goal.items))

    def embed(self, images: Tensor, generators: Generators) -> Tensor:
        if self.query.h is None:
            assert self.query.w is not None
            return self.query.w.new_zeros(len(images), len(self.query.w))
        return self.query.embed(images, generators)

    def rivals(self, item: int, among_targets: bool = False) -> Rivals:
        key = item, among_targets
        if key not in self._rivals:
            self._rivals[key] = Rivals(self.gallery, item, self.scope.rivals_of(item, among_targets), self.query.w)
        return self._rivals[key]

    def vector(self, g: Tensor) -> Tensor:
        return g if self.query.w is None else g + self.query.w

    def top(self, g: Tensor) -> tuple[int, ...]:
        return tuple(self.gallery.best(self.vector(g), self.scope.candidates, self.depth).tolist())

    def reached(self, g: Tensor, goal: Goal) -> bool:
        return goal.reached_at(min(rivals.rank(g) for rivals in self._rivals_for(goal)))

    def possible(self, goal: Goal) -> bool:
        """Whether the gallery leaves room for the goal."""
        if goal.evicts:
            return all(len(rivals) >= goal.k for rivals in self._rivals_for(goal))
        return self._rivals_for(goal)[0].tied < goal.k

    def loss(self, g: Tensor, goal: Goal) -> Tensor:
        """(B, d) -> (B,); negative where the goal is reached."""
        scores = self.vector(g).to(self.gallery.raw.dtype) @ self.gallery.raw.T / self.gallery.lengths
        contested = [rivals for rivals in self._rivals_for(goal) if rivals.tied < goal.k and len(rivals.rows)]
        if not contested:  # g changes nothing
            return 0 * scores[:, 0]
        leads = [_leads(scores, rivals, goal.k) for rivals in contested]
        if not goal.evicts:
            return -leads[0][:, -1]
        # All K must overtake. Pulling only the last one would let the others fall back.
        return torch.stack([each[:, -1] + each.relu().mean(dim=1) for each in leads]).amax(dim=0)

    def conditions(self, g: Tensor, goal: Goal) -> tuple[Tensor, Tensor]:
        """(c, d) directions and (c,) bars. Near g, the goal is reached if the scores along all exceed their bars."""
        directions, bars = [], []
        for rivals in self._rivals_for(goal):
            strongest, untied = np.argsort(rivals.margins(g)), max(0, goal.k - rivals.tied)
            which = strongest[:untied] if goal.evicts else strongest[max(0, untied - 1) :][:_NEAREST_RIVALS]
            sign = -1 if goal.evicts else 1
            directions.append(sign * rivals.directions(which))
            bars.append(sign * torch.as_tensor(rivals.tau[which], device=g.device))
        return torch.cat(directions), torch.cat(bars)

    def _rivals_for(self, goal: Goal) -> list[Rivals]:
        return [self.rivals(item, among_targets=not goal.evicts) for item in goal.items]


def _leads(scores: Tensor, rivals: Rivals, k: int) -> Tensor:
    """(B, ·): the item's lead in score over each of the first K rivals, but for the tied ones."""
    count = min(k - rivals.tied, len(rivals.rows))
    best = scores[:, torch.as_tensor(rivals.rows, device=scores.device)].topk(count, dim=1).values
    return scores[:, rivals.target, None] - best


@dataclass(frozen=True)
class ServiceSearcher:
    search: ServiceSearch
    twins: Twins

    def with_texts(self, texts: Texts) -> "ServiceSearcher":
        return replace(self, search=replace(self.search, texts=texts))

    def serving(self) -> CopySearch:
        return self.search

    def deep(self) -> CopySearch:
        return replace(self.search, depth=self.search.depth + OUTSIDERS_DEPTH)

    def rank_in(self, ranked: Sequence[int], goal: Goal) -> int:
        ranks = (int(places([ranked], item, self.twins(item))[0]) for item in goal.items)
        return min(self.search.depth + OUTSIDERS_DEPTH + 1, *ranks)

    def possible(self, goal: Goal) -> bool:
        return True


Searcher = EmbeddingSearcher | ServiceSearcher
