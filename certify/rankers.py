"""A model and its gallery, bound to a text and its exclusions. It gives each picture a list, and adds no noise.

An embedder with an index is one, and so is a service that returns only ids. Requests, samples and attacks all search
through these. No copy's list depends on another's, and excluded items and repeated ids are removed before any place is
counted.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from certify.rivals import Rivals, Vectors
from cig_core.data.gallery import Gallery
from cig_core.data.queries import Rows
from cig_core.data.text import prepared
from cig_core.errors import InputError, PictureError, reraising
from cig_core.indexes import SearchIndex, UnknownRow
from cig_core.retriever import BoundQuery, Generators, Model

Texts = tuple[str, ...]
Lists = list[list[int]]  # for each copy, gallery rows, best first. An item that the gallery lacks has a negative number

ABSENT = 10**9  # the rank of a target that is not in the list


@dataclass(frozen=True)
class Scope:
    """The items that one query ranks, and those among them that are right."""

    candidates: Rows
    targets: tuple[int, ...] = ()
    excluded: Collection[int] = ()  # what a search of the whole gallery must drop, to be left with the candidates

    def rivals_of(self, target: int, among_targets: bool = False) -> Rows:
        return self.candidates[~np.isin(self.candidates, (target,) if among_targets else (target, *self.targets))]


@dataclass(frozen=True, eq=False)
class QueryRanker(ABC):
    texts: Texts  # as they were given
    scope: Scope
    depth: int  # of its lists

    @cached_property
    def prepared_texts(self) -> Texts:
        """What the model reads, whether the texts came from a file, a request or an attacker."""
        return tuple(map(prepared, self.texts))

    @property
    def scored(self) -> "VectorRanker | None":
        """Itself, if it has vectors and scores as well as lists."""
        return None

    @property
    def surely_scored(self) -> "VectorRanker":
        assert self.scored is not None
        return self.scored

    @property
    def reads_image(self) -> bool:
        return True

    @abstractmethod
    def __call__(self, images: Tensor, generators: Generators = ()) -> Lists: ...

    @abstractmethod
    def twins(self, item: int) -> Collection[int]:
        """The candidates that tie with an item. Rounding decides their order, so each is taken to be ahead."""

    def places(self, lists: Iterable[Sequence[int]], item: int) -> Rows:
        """The item's rank in each of this ranker's lists."""
        return places(lists, item, self.twins(item))

    def deeper(self, more: int) -> "QueryRanker":
        return replace(self, depth=self.depth + more)

    def _cleaned(self, found: Iterable[Iterable[int]]) -> Lists:
        """The lists of a search that knows nothing of the exclusions."""
        return [[row for row in dict.fromkeys(rows) if row not in self.scope.excluded][: self.depth] for rows in found]


@dataclass(frozen=True, eq=False)
class VectorRanker(QueryRanker):
    """Some methods take g, the image's part of the query vector: one embedding, or a mean over noise."""

    bind: Callable[[Texts], BoundQuery]
    gallery: Vectors
    index: SearchIndex | None = None  # the user's own search, where that is what serves
    _rivals: dict[tuple[int, bool], Rivals] = field(default_factory=dict, init=False, repr=False)
    _query: list[BoundQuery] = field(default_factory=list, init=False, repr=False)

    @property
    def query(self) -> BoundQuery:
        """No cached_property may call a model. In Python 3.11 it holds one lock for all the objects of its class, so
        a call that hangs, or waits for a plug-in's turn, would stop every other request."""
        if not self._query:
            self._query.append(self.bind(self.prepared_texts).for_gallery_of(self.gallery.raw.shape[1]))
        return self._query[0]

    @property
    def reads_image(self) -> bool:
        return self.query.h is not None

    @property
    def scored(self) -> "VectorRanker":
        return self

    def deeper(self, more: int) -> "VectorRanker":
        return replace(self, depth=self.depth + more, index=None)

    def __call__(self, images: Tensor, generators: Generators = ()) -> Lists:
        return self.of_embeddings(self.embed(images, generators))

    def embed(self, images: Tensor, generators: Generators) -> Tensor:
        return self.query.embed(images, generators)

    def of_embeddings(self, h: Tensor) -> Lists:
        """In one round trip to an index. A row of NaN stands for a failed copy, which gets an empty list."""
        answered = ~h.isnan().any(dim=1)
        g = torch.nn.functional.normalize(h[answered].double()) if self.query.normalised else h[answered].double()
        found = iter(self._search(self.vector(g)) if len(g) else ())
        return [next(found) if each else [] for each in answered.tolist()]

    def _search(self, vectors: Tensor) -> Lists:
        if self.index is None:
            return exact_search(vectors, self.gallery, self.scope.candidates, self.depth)
        directions = torch.nn.functional.normalize(vectors).float().cpu().numpy()
        return self._cleaned(self.index.search(directions, self.depth + len(self.scope.excluded)))

    def vector(self, g: Tensor) -> Tensor:
        return g if self.query.w is None else g + self.query.w

    def top(self, g: Tensor) -> tuple[int, ...]:
        """By exact search."""
        return tuple(self.gallery.best(self.vector(g), self.scope.candidates, self.depth).tolist())

    def rivals(self, item: int, among_targets: bool = False) -> Rivals:
        key = item, among_targets and not set(self.scope.targets) <= {item}
        if key not in self._rivals:
            self._rivals[key] = Rivals(self.gallery, item, self.scope.rivals_of(*key), self.query.w)
        return self._rivals[key]

    def twins(self, item: int) -> Collection[int]:
        apart = self.rivals(item, among_targets=True).rows
        return np.setdiff1d(self.scope.rivals_of(item, among_targets=True), apart).tolist()


@dataclass(frozen=True, eq=False)
class ServiceRanker(QueryRanker):
    """A ranking service, made to speak in gallery rows."""

    service: Model
    gallery: Gallery
    images: Sequence[str] | None = None  # equal where two items have the same picture

    def __call__(self, images: Tensor, generators: Generators = ()) -> Lists:
        lists = self.service.search(images, self.prepared_texts, self.depth + len(self.scope.excluded))
        return self._cleaned(map(self._rows, lists))

    def _rows(self, ids: Sequence[str]) -> list[int]:
        # The picture decides which ids come back.
        with reraising(InputError, PictureError, "the retriever returned an id that is not clear"):
            found = zip(ids, self.gallery.rows_of_results(ids), strict=True)
        return [UnknownRow(name) if row is None else row for name, row in found]

    def twins(self, item: int) -> Collection[int]:
        """The candidates that have an item's picture."""
        images = self.images or ()
        same = {row for row, image in enumerate(images) if image == images[item]}
        return same.difference([item], self.scope.excluded)


def exact_search(vectors: Tensor, gallery: Vectors, candidates: Rows, depth: int) -> Lists:
    """Of (B, d) query vectors in float64."""
    scores = vectors.new_empty(len(vectors), 0)
    rows = torch.empty(len(vectors), 0, dtype=torch.int64, device=vectors.device)
    for start in range(0, len(candidates), gallery.step):
        part = candidates[start : start + gallery.step]
        scores = torch.cat([scores, vectors @ gallery.unit(part).T], dim=1)
        rows = torch.cat([rows, torch.as_tensor(part, device=rows.device).expand(len(vectors), -1)], dim=1)
        scores, best = scores.topk(min(depth, scores.shape[1]), dim=1)
        rows = rows.gather(1, best)
    return rows.cpu().tolist()


def places(lists: Iterable[Sequence[int]], target: int, twins: Collection[int] = ()) -> Rows:
    """The target's rank in each list, from 1. Its `twins`, which tie with it, are ahead wherever they were put."""

    def place(ranked: Sequence[int]) -> int:
        return 1 + len({*ranked[: ranked.index(target)], *twins}) if target in ranked else ABSENT

    return np.array([place(ranked) for ranked in lists], dtype=np.intp)
