"""What a pipeline has found out about one query, for the methods to make bounds of."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from certify.evidence import Evidence, Observed, Ranks
from certify.noise import NoisyFront, SharedStage
from certify.rankers import ABSENT, Lists, QueryRanker, VectorRanker, places
from certify.rivals import Rivals
from certify.voting import Copies
from cig_core.data.queries import Rows
from cig_core.errors import PictureError

PILOT = 128  # samples that pick one of several targets. They enter no bound
PATIENCE = 64  # an audit gives a picture up if its first so many copies all fail, or all of a shorter draw
WHOLE_GALLERY = "gallery"  # the scope that every query has

Draw = Callable[[Tensor, str, int], Tensor]  # fresh samples of an image: for a purpose, and so many
Observe = Callable[[QueryRanker, Tensor, str, int], Observed]  # the same, set against a ranker's rivals


@dataclass(frozen=True)
class CleanRanking:
    target: int
    rank: int  # the target's, from 1
    top: Iterable[int]


class Samples(ABC):
    """One pass serves all of a query's scopes, each of which has a ranker and a target of its own."""

    x: Tensor
    targets: dict[str, int]  # by scope
    count: int = 0

    @abstractmethod
    def draw_to(self, n: int) -> None: ...

    @abstractmethod
    def observed(self, scope: str, n: int) -> Observed:
        """What the first n samples showed."""

    @abstractmethod
    def observe(self, scope: str, ranker: QueryRanker, image: Tensor, purpose: str, count: int) -> Observed:
        """Sees an attacked picture as the certificates' own was seen. `ranker` is the scope's, or has planted items."""

    @abstractmethod
    def ranking(self, scope: str) -> CleanRanking: ...

    def repeated(self, scope: str, n: int) -> Observed:
        """As if the samples so far were repeated up to n. It serves a guess, and certifies nothing."""
        so_far = self.observed(scope, self.count)
        return so_far.at(np.arange(n) % self.count) if self.count else so_far


@dataclass(eq=False)
class EmbeddingSamples(Samples):
    """Dropping a failed copy would bias the mean, so that fails the query. With `for_votes` it costs only its vote, and
    the methods that need the mean then prove nothing."""

    rankers: Mapping[str, VectorRanker]
    front: NoisyFront
    x: Tensor
    shared: SharedStage | None = None
    for_votes: bool = False

    def __post_init__(self) -> None:
        self._any_ranker = next(iter(self.rankers.values()))  # they differ only in their scopes
        self.h = self.x.new_empty(0)  # (count, d), with a row of NaN for a failed copy
        self._listed = {scope: np.empty(0, dtype=np.intp) for scope, ranker in self.rankers.items() if ranker.index}
        self._observed: dict[str, Observed] = {}  # by scope, of all the samples so far
        self.targets = self._pick_targets()

    def _pick_targets(self) -> dict[str, int]:
        choices = {scope: ranker.scope.targets for scope, ranker in self.rankers.items()}
        if all(len(targets) == 1 for targets in choices.values()):
            return {scope: targets[0] for scope, targets in choices.items()}
        gallery = self._any_ranker.gallery
        pilot = self._any_ranker.vector(self._mean(self._draw(self.x, "pilot", range(PILOT), self.shared)))
        return {scope: int(gallery.best(pilot, np.array(targets), 1)[0]) for scope, targets in choices.items()}

    def _draw(self, image: Tensor, purpose: str, indices: range, shared: SharedStage | None = None) -> Tensor:
        ranker, stream = self._any_ranker, self.front.stream(image, purpose)
        if not ranker.reads_image:
            return ranker.embed(image.expand(len(indices), -1, -1, -1), ())
        if shared is not None and shared.suits(ranker.query, self.front):
            with suppress(PictureError):  # the stage is not random, so the same copies fail again below
                return shared.sample(ranker.query, self.front, image, purpose, indices)
        if not self.for_votes:
            return self.front.sample(ranker.query, image, stream, indices)
        return Copies(self.front, image, stream, min(PATIENCE, len(indices))).embeddings(ranker, indices)

    def _mean(self, h: Tensor) -> Tensor:
        return h.double().nanmean(dim=0) if len(h) else self._any_ranker.embed(self.x[None], ())[0].double()

    @property
    def mean(self) -> Tensor:
        """ĝ"""
        return self._mean(self.h)

    def draw_to(self, n: int) -> None:
        if not self._any_ranker.reads_image or n <= self.count:
            return
        new = self._draw(self.x, "bound", range(self.count, n), self.shared)
        self.h = torch.cat([self.h, new]) if self.count else new
        self.count, self._observed = n, {}
        for scope, listed in self._listed.items():
            self._listed[scope] = np.concatenate([listed, self._places_in_index(scope, self.rankers[scope], new)])

    def observed(self, scope: str, n: int) -> Observed:
        ranker, target = self.rankers[scope], self.targets[scope]
        if not ranker.reads_image:
            in_index = Ranks(places(ranker(self.x[None]), target)) if ranker.index else None
            return Observed(listed=in_index, without_image=self._rivals(scope, ranker))
        if scope not in self._observed:
            self._observed[scope] = self._against_rivals(scope, ranker, self.h, self._listed.get(scope))
        return self._observed[scope] if n == self.count else self._observed[scope].at(slice(n))

    def observe(
        self, scope: str, ranker: QueryRanker, image: Tensor, purpose: str, count: int, draw: Draw | None = None
    ) -> Observed:
        scored = ranker.surely_scored
        h = draw(image, purpose, count) if draw else self._draw(image, purpose, range(count))
        listed = self._places_in_index(scope, scored, h) if scored.index else None
        return self._against_rivals(scope, scored, h, listed)

    def ranking(self, scope: str) -> CleanRanking:
        ranker, target, mean = self.rankers[scope], self.targets[scope], self.mean
        return CleanRanking(target, ranker.rivals(target).rank(mean), ranker.top(mean))

    def _rivals(self, scope: str, ranker: VectorRanker) -> tuple[Rivals, Rivals]:
        return ranker.rivals(self.targets[scope]), ranker.rivals(self.targets[scope], among_targets=True)

    def _places_in_index(self, scope: str, ranker: VectorRanker, h: Tensor) -> Rows:
        lists = (ranked for part in h.split(self.front.batches.size) for ranked in ranker.of_embeddings(part))
        return ranker.places(lists, self.targets[scope])

    def _against_rivals(self, scope: str, ranker: VectorRanker, h: Tensor, listed: Rows | None) -> Observed:
        answered = ~h.isnan().any(dim=1)
        rivals = self._rivals(scope, ranker)
        if answered.all():
            return Observed(Evidence(h, *rivals), None if listed is None else Ranks(listed))
        if listed is None:
            listed = np.full(len(h), ABSENT, dtype=np.intp)
            listed[answered.cpu().numpy()] = Evidence(h[answered], *rivals).ranks
        return Observed(listed=Ranks(listed))


class RankSamples(Samples):
    def __init__(self, ranker: QueryRanker, front: NoisyFront, x: Tensor) -> None:
        self.ranker, self.front, self.x = ranker, front, x
        self._ranks = np.empty(0, dtype=np.intp)
        self._points: Counter[int] = Counter()
        self._target = self._pick_target(ranker.scope.targets)
        self.targets = {WHOLE_GALLERY: self._target}

    def _pick_target(self, targets: tuple[int, ...]) -> int:
        if len(targets) == 1:
            return targets[0]
        points = _points(self._lists(self.x, "pilot", range(PILOT)))
        return max(targets, key=lambda row: points[row])

    def _lists(self, image: Tensor, purpose: str, indices: range) -> Lists:
        stream = self.front.stream(image, purpose)
        return Copies(self.front, image, stream, min(PATIENCE, len(indices))).lists(self.ranker, indices)

    def draw_to(self, n: int) -> None:
        lists = self._lists(self.x, "bound", range(self.count, n))
        self._points.update(_points(lists))
        self._ranks = np.concatenate([self._ranks, self.ranker.places(lists, self._target)])
        self.count = len(self._ranks)

    def observed(self, scope: str, n: int) -> Observed:
        return Observed(listed=Ranks(self._ranks[:n]))

    def observe(self, scope: str, ranker: QueryRanker, image: Tensor, purpose: str, count: int) -> Observed:
        assert ranker is self.ranker  # nothing can be planted in a service
        return Observed(listed=Ranks(ranker.places(self._lists(image, purpose, range(count)), self._target)))

    def ranking(self, scope: str) -> CleanRanking:
        median = int(np.sort(self._ranks)[self.count // 2])
        return CleanRanking(self._target, median, [row for row, _ in self._points.most_common()])


def _points(lists: Iterable[Sequence[int]]) -> Counter[int]:
    """A tally in which a higher place counts for more."""
    points: Counter[int] = Counter()
    for ranked in lists:
        points.update({row: 1000 // place for place, row in enumerate(ranked, 1)})
    return points
