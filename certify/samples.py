"""The samples of one query under one smoothing: a pilot that picks the target, then the samples for the bounds."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from certify.certificate import without_image
from certify.evidence import Evidence
from certify.methods import METHODS, vote
from certify.methods.bound import Bound
from certify.rivals import Rivals, Vectors
from certify.sampling.sharing import SharedStage
from certify.sampling.smoothing import Smoothing
from cig_core.data.task import Rows
from cig_core.errors import QueryError
from cig_core.retriever import BoundQuery

PILOT = 128


@dataclass(frozen=True)
class Contest:
    """One scope of one query."""

    candidates: Rows
    targets: tuple[int, ...]

    def rivals_of(self, target: int, among_targets: bool = False) -> Rows:
        return self.candidates[~np.isin(self.candidates, (target,) if among_targets else (target, *self.targets))]


class Samples(Protocol):
    methods: tuple[str, ...]
    targets: dict[str, int]  # by scope
    count: int

    def draw_to(self, n: int) -> None: ...

    def bounds(self, scope: str, n: int, ks: Iterable[int], alpha: float) -> dict[tuple[str, int], Bound]:
        """By method and K, from the first n samples."""

    def forecast(self, scope: str, method: str, k: int, alpha: float, budget: int) -> Bound:
        """The bound if the samples so far were repeated up to the budget. It is a guess, and certifies nothing."""


class EmbeddingSamples:
    methods = tuple(METHODS)

    def __init__(
        self,
        query: BoundQuery,
        smoothing: Smoothing,
        x: Tensor,
        gallery: Vectors,
        contests: Mapping[str, Contest],
        shared: SharedStage | None = None,
    ) -> None:
        self.query, self.smoothing, self.x, self.shared, self.count = query, smoothing, x, shared, 0
        self.h = x.new_empty(0)
        self._evidence: dict[str, Evidence] = {}
        self.targets = {scope: contest.targets[0] for scope, contest in contests.items() if len(contest.targets) == 1}
        if len(self.targets) < len(contests):
            pilot = self._vector(None if query.h is None else self._draw("pilot", range(PILOT)))
            for scope, contest in contests.items():
                choices = np.array(contest.targets) if contest.targets else contest.candidates
                self.targets[scope] = int(gallery.best(pilot, choices, 1)[0])
        self.rivals, self.vote_rivals = {}, {}
        for scope, contest in contests.items():
            target = self.targets[scope]
            self.rivals[scope] = self.vote_rivals[scope] = Rivals(gallery, target, contest.rivals_of(target), query.w)
            if len(contest.targets) > 1:
                self.vote_rivals[scope] = Rivals(gallery, target, contest.rivals_of(target, True), query.w)

    def _draw(self, purpose: str, indices: range) -> Tensor:
        if self.shared is not None:
            return self.shared.sample(self.query, self.smoothing, self.x, purpose, indices)
        return self.smoothing.sample(self.query, self.x, self.smoothing.stream(self.x, purpose), indices)

    def _vector(self, samples: Tensor | None) -> Tensor:
        w = 0 if self.query.w is None else self.query.w.double()
        return torch.as_tensor(w if samples is None else samples.double().mean(dim=0) + w)

    @property
    def vector(self) -> Tensor:
        """ĝ + w"""
        return self._vector(None if self.query.h is None else self.h)

    def draw_to(self, n: int) -> None:
        if self.query.h is not None and n > self.count:
            new = self._draw("bound", range(self.count, n))
            self.h, self.count, self._evidence = torch.cat([self.h, new]) if self.count else new, n, {}

    def bounds(self, scope: str, n: int, ks: Iterable[int], alpha: float) -> dict[tuple[str, int], Bound]:
        if self.query.h is None:
            rivals = {m: (self.vote_rivals if m == "vote" else self.rivals)[scope] for m in METHODS}
            return {(method, k): without_image(rivals[method], k) for k in ks for method in METHODS}
        if scope not in self._evidence:
            self._evidence[scope] = Evidence(self.h, self.rivals[scope], self.vote_rivals[scope])
        evidence = self._evidence[scope].first(n)
        return {(method, k): bound(evidence, k, alpha) for k in ks for method, bound in METHODS.items()}

    def forecast(self, scope: str, method: str, k: int, alpha: float, budget: int) -> Bound:
        if self.query.h is None:
            return self.bounds(scope, budget, [k], alpha)[method, k]
        repeated = self.h[torch.arange(budget, device=self.h.device) % self.count]
        return METHODS[method](Evidence(repeated, self.rivals[scope], self.vote_rivals[scope]), k, alpha)


class RankedSearch(Protocol):
    """A ranking service, speaking in gallery rows."""

    def lists(self, images: Tensor) -> list[list[int]]: ...

    def rank(self, ranked: Sequence[int], target: int) -> int: ...


class RankSamples:
    """For a service that returns only ids. It searches its whole gallery, so there is one scope."""

    methods: tuple[str, ...] = ("vote",)

    def __init__(self, search: RankedSearch, smoothing: Smoothing, x: Tensor, targets: tuple[int, ...]) -> None:
        self.search, self.smoothing, self.x, self.count = search, smoothing, x, 0
        self.ranks = np.empty(0, dtype=np.int64)
        self.points: Counter[int] = Counter()
        if len(targets) != 1:
            points = _points(self._draw("pilot", range(PILOT)))
            if not (choices := targets or [row for row in points if row >= 0]):
                raise QueryError("under noise, the service returns no item of the gallery")
            targets = (max(choices, key=lambda row: points[row]),)
        self.targets = {"gallery": targets[0]}

    def _draw(self, purpose: str, indices: range) -> list[list[int]]:
        stream = self.smoothing.stream(self.x, purpose)
        parts = self.smoothing.map(lambda images, _: self.search.lists(images), self.x, stream, indices)
        return [ranked for part in parts for ranked in part]

    def draw_to(self, n: int) -> None:
        lists = self._draw("bound", range(self.count, n))
        self.points.update(_points(lists))
        ranks = np.array([self.search.rank(ranked, self.targets["gallery"]) for ranked in lists], dtype=np.int64)
        self.ranks, self.count = np.concatenate([self.ranks, ranks]), max(n, self.count)

    def bounds(self, scope: str, n: int, ks: Iterable[int], alpha: float) -> dict[tuple[str, int], Bound]:
        return {("vote", k): vote.from_ranks(self.ranks[:n], k, alpha) for k in ks}

    def forecast(self, scope: str, method: str, k: int, alpha: float, budget: int) -> Bound:
        return vote.from_ranks(np.resize(self.ranks, budget), k, alpha)


def _points(lists: Iterable[Sequence[int]]) -> Counter[int]:
    """A tally in which a higher place counts for more."""
    points: Counter[int] = Counter()
    for ranked in lists:
        points.update({row: 1000 // place for place, row in enumerate(ranked, 1)})
    return points
