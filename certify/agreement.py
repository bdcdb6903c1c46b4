"""How well a deployment that averages only m samples follows the audited, smoothed retriever."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from certify.rivals import Rivals, Vectors
from cig_core.data.task import Rows

SERVING_SAMPLES = (8, 32, 128)
_MOST_TRIALS = 25


class Tally(NamedTuple):
    m: int
    k: int
    trials: int
    same_top: int
    same_verdict: int


def agreement(samples: Tensor, rivals: Rivals, candidates: Rows, ks: Sequence[int]) -> Iterator[Tally]:
    for m in SERVING_SAMPLES:
        trials = min(_MOST_TRIALS, len(samples) // m)
        if trials < 4:  # the groups would be too large a part of the mean that they are compared with
            return
        groups = samples[: trials * m].unflatten(0, (trials, m)).mean(dim=1)
        queries = torch.cat([samples.mean(dim=0, keepdim=True), groups]).double() + rivals.w  # the audited one first
        # Only the leaders of each query can decide anything, so the other scores need not be kept.
        depth = max(ks) + len(candidates) - len(rivals.rows)
        rows = np.union1d(_leaders(rivals.gallery, candidates, queries, depth), [rivals.target])
        scores = (rivals.gallery.unit(rows) @ queries.T).cpu().numpy()
        ranks = 1 + rivals.tied + (scores[np.isin(rows, rivals.rows)] >= scores[rows == rivals.target]).sum(axis=0)
        for k in ks:
            top = np.sort(np.argpartition(-scores, min(k, len(scores)) - 1, axis=0)[:k], axis=0)
            same_top = (top[:, 1:] == top[:, :1]).all(axis=0).sum()
            yield Tally(m, k, trials, int(same_top), int(((ranks[1:] <= k) == (ranks[0] <= k)).sum()))


def _leaders(gallery: Vectors, candidates: Rows, queries: Tensor, depth: int) -> Rows:
    """The rows that are among the best `depth` for some query."""
    leaders = candidates[:0]
    for start in range(0, len(candidates), gallery.step):
        rows = np.concatenate([leaders, candidates[start : start + gallery.step]])
        best = (queries @ gallery.unit(rows).T).topk(min(depth, len(rows)), dim=1).indices
        leaders = rows[best.unique().cpu().numpy()]
    return leaders
