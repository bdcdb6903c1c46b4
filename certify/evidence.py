"""Samples set against rivals: the scores s_ij = h_i·u_j, and the summaries of them that the methods share.

The samples stay on their device; only summaries come back.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import betaincinv
from torch import Tensor

from certify.deterministic import Proofs
from certify.rivals import Floats, Rivals
from cig_core.data.queries import Rows

_SCORES_AT_ONCE = 2**22
_BLOCKS = (8, 1)


class Evidence:
    def __init__(self, samples: Tensor, rivals: Rivals, vote_rivals: Rivals | None = None) -> None:
        """`samples` is (n, d), of any positive lengths. `vote_rivals` also holds the query's other targets."""
        samples = samples.double()
        self.samples = samples / samples.norm(dim=1, keepdim=True)
        self.n, self.d = samples.shape
        self.rivals, self.vote_rivals = rivals, rivals if vote_rivals is None else vote_rivals
        self.mean = self.samples.mean(dim=0)  # ĝ
        self.step = max(1, _SCORES_AT_ONCE // self.n)  # rivals at a time
        # The most by which a float32 product of two unit vectors can be off, their rounding to float32 included.
        self.float32_error = (self.d + 4) * float(np.finfo(np.float32).eps)

    def at(self, rows: Rows | slice) -> "Evidence":
        part = Evidence(self.samples[rows], self.rivals, self.vote_rivals)
        part.ranks = self.ranks[rows]
        return part

    @cached_property
    def mean_margins(self) -> Floats:
        return self.rivals.margins(self.mean)

    @cached_property
    def deviations(self) -> Floats:
        """Each rival's standard deviation of s, from the samples' covariance: d² work a rival, not n·d."""
        centred = self.samples - self.mean
        covariance = centred.T @ centred / self.n
        return np.sqrt(self.rivals.along(lambda u: ((u @ covariance) * u).sum(dim=1)).clip(min=0))

    @cached_property
    def ranks(self) -> NDArray[np.int64]:
        """The target's place, from 1, under each h_i + w."""
        rivals = self.vote_rivals
        ahead = torch.zeros(self.n, dtype=torch.int64, device=self.samples.device)
        for start in range(0, len(rivals.rows), self.step):
            which = np.arange(start, min(start + self.step, len(rivals.rows)))
            u, tau = rivals.directions(which), torch.as_tensor(rivals.tau[which], device=ahead.device)
            near = self._rough(u).amin(dim=1).double() - self.float32_error <= tau
            ahead += (u[near] @ self.samples.T <= tau[near, None]).sum(dim=0)
        return 1 + rivals.tied + ahead.cpu().numpy()

    def order_statistics(self, which: Rows, ranks: Rows) -> Floats:
        """(len(which), len(ranks)): s_(i) for each 1-based rank i."""
        return _ordered(self.rivals.directions(which) @ self.samples.T, ranks).clip(-1, 1)

    def screen(self, which: Rows, ranks: Rows, clears: Callable[[Rows, Floats], NDArray[np.bool_]]) -> Rows:
        """The rivals that `clears` does not clear, given ever closer lower bounds on their order statistics.

        The scores are float32, less their rounding error, and at first only each block's least one is sorted: at most
        block·(j − 1) scores lie below the j-th smallest of those, so it is at most s_(i) for every i above that.
        """
        scores = self._rough(self.rivals.directions(which))
        for block in _BLOCKS:
            padded = torch.nn.functional.pad(scores, (0, -self.n % block), value=torch.inf)
            least = padded.unflatten(1, (block, padded.shape[1] // block)).amin(dim=1)
            doubtful = ~clears(which, (_ordered(least, -(-ranks // block)) - self.float32_error).clip(-1, 1))
            which, scores = which[doubtful], scores[torch.as_tensor(doubtful, device=scores.device)]
        return which

    def _rough(self, u: Tensor) -> Tensor:
        if not _float32_is_exact():  # a plug-in has let torch multiply in TF32 or bfloat16
            return u @ self.samples.T
        return u.float() @ self._samples32.T

    @cached_property
    def _samples32(self) -> Tensor:
        return self.samples.float()


def _ordered(scores: Tensor, ranks: Rows) -> Floats:
    if scores.device.type == "cpu":  # where NumPy sorts several times faster than torch
        values = scores.numpy()
        values.sort(axis=1)
        return values[:, ranks - 1].astype(np.float64)
    return scores.sort(dim=1).values[:, torch.as_tensor(ranks - 1, device=scores.device)].double().cpu().numpy()


def _float32_is_exact() -> bool:
    modes = (torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision)  # type: ignore[attr-defined]
    autocast = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
    return all(mode in ("none", "ieee") for mode in modes) and not autocast


@dataclass(frozen=True)
class Ranks:
    """The target's place in each sample, from 1. Ties and the query's other targets count against it."""

    places: Rows
    rivals: int | None = None  # how many there are, if that is known

    def __len__(self) -> int:
        return len(self.places)

    def within(self, depth: int) -> int:
        return int((self.places <= depth).sum())


@dataclass(frozen=True)
class TargetProofs:
    proofs: Proofs
    targets: tuple[int, ...]


@dataclass(frozen=True)
class Observed:
    """An embedder gives `embeddings`, a ranking service `listed`, and an embedder on the user's own index both.

    A bounded student gives `proofs` for the clean picture, and its one real answer as `listed` for any other.
    """

    embeddings: Evidence | None = None
    listed: Ranks | None = None
    proofs: TargetProofs | None = None
    # Where the image plays no part: the rivals, and those of a vote, which include the query's other targets.
    without_image: tuple[Rivals, Rivals] | None = None

    @property
    def ranks(self) -> Ranks:
        """Under exact search, where there are embeddings."""
        if self.embeddings is None:
            assert self.listed is not None
            return self.listed
        return Ranks(self.embeddings.ranks, len(self.embeddings.vote_rivals))

    @property
    def served_ranks(self) -> Ranks:
        """From the very search that serves."""
        return self.ranks if self.listed is None else self.listed

    def at(self, rows: Rows | slice) -> "Observed":
        embeddings = None if self.embeddings is None else self.embeddings.at(rows)
        listed = None if self.listed is None else Ranks(self.listed.places[rows], self.listed.rivals)
        return Observed(embeddings, listed)


def lower_share(count: int, n: int, alpha: float) -> float:
    """The one-sided Clopper–Pearson bound."""
    return float(betaincinv(count, n - count + 1, alpha)) if count else 0.0


def upper_share(count: int, n: int, alpha: float) -> float:
    return 1 - lower_share(n - count, n, alpha)
