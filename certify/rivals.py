"""The gallery as the bounds see it: one target, and the rivals that could overtake it. All of it is float64."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cig_core.batches import joined
from cig_core.data.queries import Rows
from cig_core.errors import InputError

Floats = NDArray[np.float64]

TIE = 1e-4  # closer to the target than this, rounding decides the order in serving
_VALUES_AT_ONCE = 2**20


def distances(first: Tensor, second: Tensor) -> Tensor:
    """Between all their rows. A matrix product would lose small distances to cancellation."""
    return torch.cdist(first, second, compute_mode="donot_use_mm_for_euclid_dist")


class Vectors:
    """The gallery's vectors. They keep the type they came in, and become float64 and unit a few rows at a time."""

    def __init__(self, raw: Tensor, images: Sequence[str] | Rows | None = None, dimension: int | None = None) -> None:
        """`images` is equal for rows of the same pixels. Columns beyond `dimension` do not count in a row's length."""
        self.raw = raw
        self.dimension = dimension or raw.shape[1]
        self.step = max(1, _VALUES_AT_ONCE // raw.shape[1])
        lengths = (part[:, : self.dimension].double().norm(dim=1) for part in raw.split(self.step))
        self.lengths = joined(lengths, len(raw))
        if len(bad := torch.where(~(self.lengths.isfinite() & (self.lengths > 0)))[0]):
            raise InputError(f"gallery vector {int(bad[0])} is zero, NaN or infinite")
        self.images = np.arange(len(raw)) if images is None else np.unique(images, return_inverse=True)[1]

    def with_looks(self, columns: Tensor) -> "Vectors":
        """The unit vectors, each followed by its picture's looks, as `cig_core.students.weighing` lays them out."""
        raw = torch.cat([self.raw, columns], dim=1)
        raw[:, : self.dimension] /= self.lengths[:, None]
        return Vectors(raw, self.images, self.dimension)

    def __len__(self) -> int:
        return len(self.raw)

    def unit(self, rows: Rows | list[int]) -> Tensor:
        index = torch.as_tensor(rows, device=self.raw.device)
        return self.raw[index].double().div_(self.lengths[index, None])

    def each(self, rows: Rows, measure: Callable[[Tensor], Tensor]) -> Floats:
        """`measure` of the unit vectors of `rows`; its result has one entry or row for each."""
        starts = range(0, max(1, len(rows)), self.step)
        parts = (measure(self.unit(rows[start : start + self.step])) for start in starts)
        return joined(parts, len(rows)).cpu().numpy()

    def best(self, query: Tensor, rows: Rows, count: int) -> Rows:
        """The `count` of `rows` that score highest, best first."""
        scores = self.each(rows, lambda v: v @ query.double())
        bar = np.partition(scores, -count)[-count] if count < len(rows) else -np.inf
        leaders = np.flatnonzero(scores >= bar)
        return rows[leaders[np.argsort(-scores[leaders], kind="stable")[:count]]]


class Rivals:
    """Tied rivals are only counted, since they are always taken to be ahead. The arrays describe the others."""

    def __init__(self, gallery: Vectors, target: int, rows: Rows, w: Tensor | None = None) -> None:
        self.gallery, self.target = gallery, target
        self.v_t = gallery.unit([target])[0]
        self.w = torch.zeros_like(self.v_t) if w is None else w.to(self.v_t)

        def gap_and_lead(v: Tensor) -> Tensor:
            difference = self.v_t - v
            return torch.stack([difference.norm(dim=1), difference @ self.w], dim=1)

        gaps, leads = gallery.each(rows, gap_and_lead).T
        apart = (gaps > TIE) & (gallery.images[rows] != gallery.images[target])
        self.tied = int((~apart).sum())
        self.rows = rows[apart]
        self.gaps: Floats = gaps[apart]  # ‖v_t − v_j‖
        self.leads: Floats = leads[apart]  # w·(v_t − v_j)
        # τ_j = −w·u_j, raised by a bound on float64's own rounding, so that an exact tie goes to the rival.
        rounding = 4 * len(self.v_t) * np.finfo(np.float64).eps * (1 + float(self.w.norm()))
        self.tau: Floats = -self.leads / self.gaps + rounding

    def __len__(self) -> int:
        return self.tied + len(self.rows)

    def directions(self, which: Rows) -> Tensor:
        """u_j for some positions in `rows`."""
        return self._direction(self.gallery.unit(self.rows[which]))

    def along(self, measure: Callable[[Tensor], Tensor]) -> Floats:
        """`measure` of every u_j."""
        return self.gallery.each(self.rows, lambda v: measure(self._direction(v)))

    def _direction(self, v: Tensor) -> Tensor:
        difference = self.v_t - v
        return difference.div_(difference.norm(dim=1, keepdim=True))

    def half_differences(self, points: Tensor) -> Floats:
        """(‖point − v_j‖ − ‖point − v_t‖)/2, with a row for each of the (B, d) points."""
        to_target = (points - self.v_t).norm(dim=1)
        return self.gallery.each(self.rows, lambda v: (distances(v, points) - to_target) / 2).T

    def margins(self, g: Tensor) -> Floats:
        """g·u_j − τ_j: positive where g + w scores the target above the rival."""
        return self.along(lambda u: u @ g.double()) - self.tau

    def rank(self, g: Tensor) -> int:
        """The target's place under g + w, from 1."""
        return 1 + self.tied + int((~(self.margins(g) > 0)).sum())

    def kth_smallest(self, values: Floats, k: int) -> float:
        """The one rule for top K. A tied rival has the value 0, and with fewer than K rivals nothing can be lost."""
        if np.isnan(values).any():  # it would sort last, and hide a rival
            raise FloatingPointError("a rival's bound is NaN")
        values = np.concatenate([values, np.zeros(self.tied)])
        return float(np.partition(values, k - 1)[k - 1]) if k <= len(values) else np.inf
