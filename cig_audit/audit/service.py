"""A ranking service, made to speak in gallery rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from cig_core.data.gallery import Gallery
from cig_core.retriever import BoundSearch

ABSENT = 10**9  # the rank of a target that is not in the list


@dataclass(frozen=True)
class Service:
    bound: BoundSearch
    front: Callable[[Tensor], Tensor]
    gallery: Gallery
    excluded: tuple[int, ...]
    depth: int
    twins: Callable[[int], frozenset[int]]  # the other items with a row's image

    def lists(self, images: Tensor) -> list[list[int]]:
        """An id that the gallery lacks is a rival all the same, and gets a negative number."""
        lists = []
        for ids in self.bound.search(self.front(images), self.depth + len(self.excluded)):
            rows = [-place if (row := self.gallery.find(name)) is None else row for place, name in enumerate(ids, 1)]
            lists.append([row for row in rows if row not in self.excluded][: self.depth])
        return lists

    def rank(self, ranked: Sequence[int], target: int) -> int:
        """Twins count as ahead, wherever the service put them."""
        if target not in ranked:
            return ABSENT
        return (
            1 + ranked.index(target) + len(self.twins(target).difference(self.excluded, ranked[: ranked.index(target)]))
        )
