"""Noisy copies for a vote, in which a failure that the picture can cause costs only that copy's vote.

Otherwise an attacker would aim at the failure. A failed batch is run again copy by copy, with the same noise, so that
no copy's fate depends on another's. A failed copy is never drawn again.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import inf
from typing import TypeVar

import torch
from torch import Tensor

from certify.front import NoisyFront, joined
from certify.noise import Stream
from certify.rankers import Lists, QueryRanker, VectorRanker
from cig_core.errors import PictureError
from cig_core.retriever import Generators

T = TypeVar("T")


@dataclass
class Copies:
    front: NoisyFront
    x: Tensor
    stream: Stream
    patience: float = inf  # it is an error if the first so many all fail
    _answered: bool = False
    _errors: list[str] = field(default_factory=list)

    @torch.no_grad()
    def lists(self, ranker: QueryRanker, indices: range) -> Lists:
        """A failed copy has an empty one."""
        if isinstance(ranker, VectorRanker):
            return ranker.of_embeddings(self.embeddings(ranker, indices))
        failed: Lists = [[]]
        return [ranked for part in self._parts(ranker, failed, indices) for ranked in part]

    @torch.no_grad()
    def embeddings(self, ranker: VectorRanker, indices: range) -> Tensor:
        """(len(indices), d). A failed copy has a row of NaN."""
        _ = ranker.query  # a text that cannot be read is no copy's failure
        failed = self.x.new_full((1, ranker.gallery.raw.shape[1]), torch.nan)
        return joined(self._parts(ranker.embed, failed, indices), len(indices))

    def require_an_answer(self) -> None:
        if self._errors and not self._answered:
            raise PictureError(f"each of {len(self._errors):,} noisy copies failed: {self._errors[-1]}")

    def _parts(self, work: Callable[[Tensor, Generators], T], failed: T, indices: range) -> Iterator[T]:
        def attempt(part: range) -> list[T]:
            try:
                result = work(*self.front.copies(self.x, self.stream, part))
            except PictureError as error:
                if len(part) > 1:
                    return [each for index in part for each in attempt(range(index, index + 1))]
                self._errors.append(str(error))
                if len(self._errors) >= self.patience:
                    self.require_an_answer()
                return [failed]
            self._answered = True
            return [result]

        return (each for results in self.front.batches.map_in_lanes(attempt, indices) for each in results)
