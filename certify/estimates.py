"""What a margin method would certify with more samples than were drawn. An estimate is no certificate.

More samples shrink the allowance, by a closed form, and leave the margin where it is. So the only doubt is the margin's
own sampling error, for which a bootstrap gives a 95% interval.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from certify.evidence import Evidence
from certify.methods.margins import MarginBound, shift
from certify.methods.method import Claim
from certify.rankers import VectorRanker, exact_search
from certify.rivals import Rivals

_SAMPLE_COUNTS = (1_000, 10_000, 25_000, 50_000, 75_000, 100_000)
_RESAMPLES = 200
_MOST_GROUPS = 256  # of samples, which are resampled whole
_RIVALS_BEYOND_K = 64  # those further down do not reach the K-th place in a resample
_LARGEST_N = 10**12
SERVING_SAMPLES = (8, 32, 128)
_MOST_TRIALS = 25


def counts_beyond(drawn: int) -> list[int]:
    """The n at which to estimate."""
    return [n for n in _SAMPLE_COUNTS if n > drawn] or [10 * drawn]


@dataclass(frozen=True)
class Estimate:
    bound: MarginBound
    evidence: Evidence
    claim: Claim

    @cached_property
    def margins(self) -> tuple[float, float, float]:
        """The samples' own margin, and the low and high ends of its interval."""
        rivals, k = self.evidence.rivals, self.claim.k
        each = self.bound.margins(rivals, self.evidence.mean[None])[0]
        margin = rivals.kth_smallest(each, k)
        if np.isinf(margin):
            return margin, margin, margin
        nearest = Rivals(rivals.gallery, rivals.target, rivals.rows[np.argsort(each)[: k + _RIVALS_BEYOND_K]], rivals.w)
        resampled = [rivals.kth_smallest(row, k) for row in self.bound.margins(nearest, self._resampled_means())]
        low, high = np.quantile(resampled, [0.025, 0.975])
        return margin, min(margin, float(low)), max(margin, float(high))

    def rho(self, margin: float, n: int) -> float:
        """The radius in units of σ, if n samples gave this margin."""
        return shift(margin - self._allowance(n))

    def needed_n(self, margin: float) -> int | None:
        """The least n at which this margin gives a radius. None if no n does."""
        n = bisect_left(range(_LARGEST_N), True, lo=1, key=lambda n: self._allowance(n) < margin)
        return n if n < _LARGEST_N else None

    def _allowance(self, n: int) -> float:
        return self.bound.allowance(n, self.evidence.d, self.claim.alpha)

    def _resampled_means(self) -> torch.Tensor:
        count = min(self.evidence.n, _MOST_GROUPS)
        groups = torch.stack([group.mean(dim=0) for group in self.evidence.samples.tensor_split(count)])
        times_drawn = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES)
        return torch.as_tensor(times_drawn).to(groups) @ groups / count


class Tally(NamedTuple):
    m: int
    k: int
    trials: int
    same_top: int
    same_verdict: int


def agreement(samples: Tensor, ranker: VectorRanker, target: int, ks: Sequence[int]) -> Iterator[Tally]:
    rivals, candidates = ranker.rivals(target), ranker.scope.candidates
    for m in SERVING_SAMPLES:
        trials = min(_MOST_TRIALS, len(samples) // m)
        if trials < 4:  # the groups would be too large a part of the mean that they are compared with
            return
        groups = samples[: trials * m].unflatten(0, (trials, m)).mean(dim=1)
        queries = torch.cat([samples.mean(dim=0, keepdim=True), groups]).double() + rivals.w  # the audited one first
        # Only the leaders of each query can decide anything, so the other scores need not be kept.
        depth = max(ks) + len(candidates) - len(rivals.rows)
        rows = np.union1d(exact_search(queries, rivals.gallery, candidates, depth), [rivals.target])
        scores = (rivals.gallery.unit(rows) @ queries.T).cpu().numpy()
        ranks = 1 + rivals.tied + (scores[np.isin(rows, rivals.rows)] >= scores[rows == rivals.target]).sum(axis=0)
        for k in ks:
            top = np.sort(np.argpartition(-scores, min(k, len(scores)) - 1, axis=0)[:k], axis=0)
            same_top = (top[:, 1:] == top[:, :1]).all(axis=0).sum()
            yield Tally(m, k, trials, int(same_top), int(((ranks[1:] <= k) == (ranks[0] <= k)).sum()))
