"""From noisy copies to lists of gallery rows. The audit ranks the target in these lists, and the server votes on them.

No copy's list depends on another's. Excluded items and repeated ids are removed before any place is counted.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from certify.rivals import Vectors
from cig_core.data.gallery import Gallery
from cig_core.data.task import Rows
from cig_core.indexes.search import SearchIndex
from cig_core.retriever import BoundQuery, Generators, Ranker

Lists = list[list[int]]  # for each copy, gallery rows, best first. An item that the gallery lacks has a negative number
VectorSearch = Callable[[Tensor], Lists]  # of (B, d) query vectors in float64

ABSENT = 10**9  # the rank of a target that is not in the list


class CopySearch(Protocol):
    """A retriever bound to one query, which searches for each noisy copy by itself."""

    def __call__(self, images: Tensor, generators: Generators) -> Lists: ...


@dataclass(frozen=True)
class ExactSearch:
    gallery: Vectors
    candidates: Rows
    depth: int

    def __call__(self, vectors: Tensor) -> Lists:
        scores = vectors.new_empty(len(vectors), 0)
        rows = torch.empty(len(vectors), 0, dtype=torch.int64, device=vectors.device)
        for start in range(0, len(self.candidates), self.gallery.step):
            part = self.candidates[start : start + self.gallery.step]
            scores = torch.cat([scores, vectors @ self.gallery.unit(part).T], dim=1)
            rows = torch.cat([rows, torch.as_tensor(part, device=rows.device).expand(len(vectors), -1)], dim=1)
            scores, best = scores.topk(min(self.depth, scores.shape[1]), dim=1)
            rows = rows.gather(1, best)
        return rows.cpu().tolist()


@dataclass(frozen=True)
class IndexSearch:
    """The user's own index, which may be approximate."""

    index: SearchIndex
    excluded: Collection[int]
    depth: int

    def __call__(self, vectors: Tensor) -> Lists:
        directions = torch.nn.functional.normalize(vectors).float().cpu().numpy()
        lists = self.index.search(directions, self.depth + len(self.excluded))
        return [_cleaned(rows, self.excluded, self.depth) for rows in lists]


@dataclass(frozen=True)
class EmbeddingSearch:
    """An embedder and an index, which together rank."""

    query: BoundQuery
    search: VectorSearch

    def __call__(self, images: Tensor, generators: Generators) -> Lists:
        if self.query.h is None:
            return self.search(self.query.vectors(images).double())
        return self.of_embeddings(self.query.embed(images, generators))

    def of_embeddings(self, h: Tensor) -> Lists:
        vectors = torch.nn.functional.normalize(h.double())
        return self.search(vectors if self.query.w is None else vectors + self.query.w.double())


@dataclass(frozen=True)
class ServiceSearch:
    """A ranking service, made to speak in gallery rows."""

    service: Ranker
    texts: tuple[str, ...]
    gallery: Gallery
    excluded: Collection[int]
    depth: int
    strangers: dict[str, int] = field(default_factory=dict)  # ids that the gallery lacks. They are rivals all the same

    def __call__(self, images: Tensor, generators: Generators = ()) -> Lists:
        lists = self.service.search(images, self.texts, self.depth + len(self.excluded))
        return [_cleaned(map(self._row, ids), self.excluded, self.depth) for ids in lists]

    def _row(self, name: str) -> int:
        row = self.gallery.find(name)
        return self.strangers.setdefault(name, -1 - len(self.strangers)) if row is None else row


def places(lists: Iterable[Sequence[int]], target: int, twins: Collection[int] = ()) -> Rows:
    """The target's rank in each list, from 1. Its `twins`, which have its picture, are ahead wherever they were put."""

    def place(ranked: Sequence[int]) -> int:
        return 1 + len({*ranked[: ranked.index(target)], *twins}) if target in ranked else ABSENT

    return np.array([place(ranked) for ranked in lists], dtype=np.intp)


def _cleaned(rows: Iterable[int], excluded: Collection[int], depth: int) -> list[int]:
    return [row for row in dict.fromkeys(rows) if row not in excluded][:depth]
