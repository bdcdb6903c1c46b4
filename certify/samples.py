"""The samples of one query behind one noisy front: a pilot that picks the target, then the samples for the bounds."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from certify.evidence import Evidence
from certify.methods.method import Claim, Method, RadiusBound
from certify.observed import Observed, Ranks
from certify.rivals import Rivals, Vectors
from certify.sampling.front import NoisyFront
from certify.sampling.sharing import SharedStage
from certify.search import CopySearch, EmbeddingSearch, ExactSearch, Lists, VectorSearch, places
from cig_core.data.task import Rows
from cig_core.errors import QueryError
from cig_core.retriever import BoundQuery

PILOT = 128
WHOLE_GALLERY = "gallery"  # the scope that every query has

Twins = Callable[[int], Collection[int]]  # the other candidates that have an item's picture


@dataclass(frozen=True)
class Scope:
    """The items that one query ranks, and those among them that are right."""

    candidates: Rows
    targets: tuple[int, ...]

    def rivals_of(self, target: int, among_targets: bool = False) -> Rows:
        return self.candidates[~np.isin(self.candidates, (target,) if among_targets else (target, *self.targets))]


class Samples(ABC):
    front: NoisyFront
    x: Tensor
    targets: dict[str, int]  # by scope
    count: int

    @abstractmethod
    def draw_to(self, n: int) -> None: ...

    @abstractmethod
    def observed(self, scope: str, n: int) -> Observed:
        """What the first n samples showed."""

    @abstractmethod
    def repeated(self, scope: str, n: int) -> Observed:
        """As if the samples so far were repeated up to n. It serves a guess, and certifies nothing."""

    @abstractmethod
    def search(self, scope: str, depth: int) -> CopySearch:
        """The search that serves."""

    def bounds(self, scope: str, n: int, methods: Iterable[Method], claim: Claim) -> dict[str, RadiusBound]:
        observed = self.observed(scope, n)
        return {method.name: method(observed, claim) for method in methods}

    def forecast(self, scope: str, budget: int, method: Method, claim: Claim) -> RadiusBound:
        return method(self.repeated(scope, budget), claim)


class EmbeddingSamples(Samples):
    def __init__(
        self,
        query: BoundQuery,
        front: NoisyFront,
        x: Tensor,
        gallery: Vectors,
        scopes: Mapping[str, Scope],
        shared: SharedStage | None = None,
        index: VectorSearch | None = None,
    ) -> None:
        """`index` is the user's own search of the whole gallery, where that is what serves."""
        self.query, self.front, self.x, self.count = query, front, x, 0
        self.gallery, self.scopes, self.shared = gallery, scopes, shared
        self.h = x.new_empty(0)
        self._index = None if index is None else EmbeddingSearch(query, index)
        self._listed = np.empty(0, dtype=np.intp)
        self._observed: dict[tuple[str, int], Observed] = {}
        self.targets = self._pick_targets()
        self.rivals, self.vote_rivals = {}, {}
        for name, scope in scopes.items():
            target = self.targets[name]
            self.rivals[name] = self.vote_rivals[name] = Rivals(gallery, target, scope.rivals_of(target), query.w)
            if len(scope.targets) > 1:
                self.vote_rivals[name] = Rivals(gallery, target, scope.rivals_of(target, True), query.w)

    def _pick_targets(self) -> dict[str, int]:
        if all(len(scope.targets) == 1 for scope in self.scopes.values()):
            return {name: scope.targets[0] for name, scope in self.scopes.items()}
        pilot = self._vector(None if self.query.h is None else self._draw("pilot", range(PILOT)))
        return {
            name: int(self.gallery.best(pilot, np.array(scope.targets) if scope.targets else scope.candidates, 1)[0])
            for name, scope in self.scopes.items()
        }

    def _draw(self, purpose: str, indices: range) -> Tensor:
        if self.shared is not None:
            return self.shared.sample(self.query, self.front, self.x, purpose, indices)
        return self.front.sample(self.query, self.x, self.front.stream(self.x, purpose), indices)

    def _vector(self, samples: Tensor | None) -> Tensor:
        w = 0 if self.query.w is None else self.query.w.double()
        return torch.as_tensor(w if samples is None else samples.double().mean(dim=0) + w)

    @property
    def vector(self) -> Tensor:
        """ĝ + w"""
        return self._vector(None if self.query.h is None else self.h)

    def draw_to(self, n: int) -> None:
        if self.query.h is None or n <= self.count:
            return
        new = self._draw("bound", range(self.count, n))
        self.h, self.count, self._observed = torch.cat([self.h, new]) if self.count else new, n, {}
        if (listed := self._places_in_index(WHOLE_GALLERY, new)) is not None:
            self._listed = np.concatenate([self._listed, listed])

    def observe(self, scope: str, h: Tensor) -> Observed:
        """What other samples show of the same target and rivals, such as those of an attacked image."""
        return self._with_rivals(scope, h, self._places_in_index(scope, h))

    def observed(self, scope: str, n: int) -> Observed:
        if (scope, self.count) not in self._observed:
            self._observed[scope, self.count] = self._with_rivals(scope, self.h, self._listed_in(scope))
        if (scope, n) not in self._observed:
            self._observed = {key: kept for key, kept in self._observed.items() if key[1] == self.count}
            self._observed[scope, n] = self._observed[scope, self.count].first(n)
        return self._observed[scope, n]

    def repeated(self, scope: str, n: int) -> Observed:
        h, listed = self.h[torch.arange(n, device=self.h.device) % self.count], self._listed_in(scope)
        return self._with_rivals(scope, h, None if listed is None else np.resize(listed, n))

    def search(self, scope: str, depth: int) -> CopySearch:
        exact = EmbeddingSearch(self.query, ExactSearch(self.gallery, self.scopes[scope].candidates, depth))
        return self._index_of(scope) or exact

    def bounds(self, scope: str, n: int, methods: Iterable[Method], claim: Claim) -> dict[str, RadiusBound]:
        if self.query.h is not None:
            return super().bounds(scope, n, methods, claim)
        return {method.name: self._without_image(scope, method, claim) for method in methods}

    def forecast(self, scope: str, budget: int, method: Method, claim: Claim) -> RadiusBound:
        if self.query.h is not None:
            return super().forecast(scope, budget, method, claim)
        return self._without_image(scope, method, claim)

    def _without_image(self, scope: str, method: Method, claim: Claim) -> RadiusBound:
        bound = method.without_image((self.rivals if method.needs_embeddings else self.vote_rivals)[scope], claim)
        index = self._index_of(scope) if method.needs == "served_ranks" else None
        if index is not None and places(index(self.x[None], ()), self.targets[scope])[0] > claim.k:
            return RadiusBound(0.0, 0.0, 0.0, retrieved=False)
        return bound

    def _index_of(self, scope: str) -> EmbeddingSearch | None:
        return self._index if scope == WHOLE_GALLERY else None

    def _listed_in(self, scope: str) -> Rows | None:
        return self._listed if self._index_of(scope) else None

    def _places_in_index(self, scope: str, h: Tensor) -> Rows | None:
        if (index := self._index_of(scope)) is None:
            return None
        # Rounding decides the order of tied items, so each is taken to be ahead even where the index put it behind.
        scope_rivals = self.scopes[scope].rivals_of(self.targets[scope], among_targets=True)
        tied = np.setdiff1d(scope_rivals, self.vote_rivals[scope].rows).tolist()
        lists = (ranked for part in h.split(self.front.batches.size) for ranked in index.of_embeddings(part))
        return places(lists, self.targets[scope], tied)

    def _with_rivals(self, scope: str, h: Tensor, listed: Rows | None) -> Observed:
        evidence = Evidence(h, self.rivals[scope], self.vote_rivals[scope])
        return Observed(evidence, None if listed is None else Ranks(listed))


class RankSamples(Samples):
    """For a service that returns only ids. It searches its whole gallery, so there is one scope."""

    def __init__(
        self, service: CopySearch, front: NoisyFront, x: Tensor, targets: tuple[int, ...], twins: Twins
    ) -> None:
        self.service, self.front, self.x, self.count = service, front, x, 0
        self.ranks = np.empty(0, dtype=np.intp)
        self.points: Counter[int] = Counter()
        self.target = targets[0] if len(targets) == 1 else self._pick_target(targets)
        self.targets, self.twins = {WHOLE_GALLERY: self.target}, twins(self.target)

    def _pick_target(self, targets: tuple[int, ...]) -> int:
        points = _points(self.lists(self.x, "pilot", range(PILOT)))
        if not (choices := targets or [row for row in points if row >= 0]):
            raise QueryError("under noise, the service returns no item of the gallery")
        return max(choices, key=lambda row: points[row])

    def lists(self, image: Tensor, purpose: str, indices: range) -> Lists:
        parts = self.front.map(self.service, image, self.front.stream(image, purpose), indices)
        return [ranked for part in parts for ranked in part]

    def draw_to(self, n: int) -> None:
        lists = self.lists(self.x, "bound", range(self.count, n))
        self.points.update(_points(lists))
        self.ranks = np.concatenate([self.ranks, places(lists, self.target, self.twins)])
        self.count = len(self.ranks)

    def observed(self, scope: str, n: int) -> Observed:
        return Observed(listed=Ranks(self.ranks[:n]))

    def repeated(self, scope: str, n: int) -> Observed:
        return Observed(listed=Ranks(np.resize(self.ranks, n)))

    def search(self, scope: str, depth: int) -> CopySearch:
        return self.service


def _points(lists: Iterable[Sequence[int]]) -> Counter[int]:
    """A tally in which a higher place counts for more."""
    points: Counter[int] = Counter()
    for ranked in lists:
        points.update({row: 1000 // place for place, row in enumerate(ranked, 1)})
    return points
