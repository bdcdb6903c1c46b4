"""What a defended retriever ranks by. Gallery item j, with the vector v_j and the picture G_j, scores

    g·(h(x) − m)·v_j + a·m·v_j + w·v_j − Σ_f γ_f ‖f(x) − f(G_j)‖² / s_f

where h is the student, m the teacher's mean embedding, w the text's vector, and each f a measure of a picture's looks.

Let φ be all the f side by side, each times √(γ_f / s_f). As ‖φ(x)‖² is the same for every item, the score is one dot
product, of the query (g·h(x) + (a − g)·m + w, 2φ(x), −1) with the item (v_j, φ(G_j), ‖φ(G_j)‖²). So the searches and
the attacks need only longer vectors. Every constant here is part of the student's stored format.
"""

from math import hypot, sqrt

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from cig_core.data.preprocessing import LinearResize, Preprocessing

_CELLS, _EDGE_PIXELS = 16, 32  # sides
_FAINTEST_EDGE, _EDGE_RANGE = 0.06, 0.15  # flat areas and strong edges both stay as they are under a small change
_LARGEST = 1e6
_ITEMS_AT_ONCE = 4096


class Weighing(BaseModel):
    """The defaults rank by the student's answer as it stands, plus the text."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, extra="forbid")

    student: float = Field(default=1, ge=0, le=_LARGEST)  # g
    mean: float = Field(default=1, ge=0, le=_LARGEST)  # a
    thumbnail: float = Field(default=0, ge=0, le=_LARGEST)  # the two γ
    edges: float = Field(default=0, ge=0, le=_LARGEST)
    thumbnail_spread: float = Field(default=1, ge=1 / _LARGEST)  # the two s: twice f's total variance over the gallery
    edges_spread: float = Field(default=1, ge=1 / _LARGEST)
    mean_embedding: tuple[float, ...] = ()  # m

    @property
    def uses_looks(self) -> bool:
        return bool(self.thumbnail or self.edges)

    @property
    def ignores_picture(self) -> bool:
        return not (self.student or self.uses_looks)

    def in_words(self) -> str:
        return ", ".join(f"{name} {getattr(self, name):g}" for name in ("student", "mean", "thumbnail", "edges"))


class Looks:
    """φ, of the student's input. A measure that has no weight is left out. All of it is float64."""

    def __init__(self, weighing: Weighing, size: int, device: torch.device | None = None) -> None:
        self.thumbnail_scale = sqrt(weighing.thumbnail / weighing.thumbnail_spread)
        self.edges_scale = sqrt(weighing.edges / weighing.edges_spread)
        self._to_thumbnail = _averaging(size, _CELLS).to(device)
        self._to_grey = _averaging(size, _EDGE_PIXELS).to(device)
        self._to_cells = _averaging(max(1, len(self._to_grey) - 1), _CELLS).to(device)
        self.thumbnail_width = 3 * len(self._to_thumbnail) ** 2 if self.thumbnail_scale else 0
        self.width = self.thumbnail_width + (4 * len(self._to_cells) ** 2 if self.edges_scale else 0)
        # In ℓ2, grey shortens a change by √3, and four maps of differences lengthen it by at most √(4·2²).
        of_edges = 4 / sqrt(3) * _stretch(self._to_grey) * _stretch(self._to_cells)
        self.lipschitz = hypot(self.thumbnail_scale * _stretch(self._to_thumbnail), self.edges_scale * of_edges)

    def __call__(self, images: Tensor) -> Tensor:
        """(B, 3, S, S) -> (B, width)."""
        return self._extreme(images.double(), images.double())

    def between(self, darkest: Tensor, brightest: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the greatest φ of the pictures whose every value lies between those of these two."""
        return self._extreme(darkest, brightest), self._extreme(brightest, darkest)

    def _extreme(self, added: Tensor, subtracted: Tensor) -> Tensor:
        """φ, reading a pixel from `added` where φ grows with it, and from `subtracted` where φ shrinks."""
        parts = [added.new_empty(len(added), 0)]
        if self.thumbnail_scale:
            parts.append(self.thumbnail_scale * _averaged(added, self._to_thumbnail).flatten(1))
        if self.edges_scale:
            plus_first, plus_second = _neighbours(_averaged(added.mean(dim=1), self._to_grey))
            minus_first, minus_second = _neighbours(_averaged(subtracted.mean(dim=1), self._to_grey))
            differences = torch.maximum(plus_first - minus_second, plus_second - minus_first)
            edges = (differences - _FAINTEST_EDGE).clamp(0, _EDGE_RANGE)
            parts.append(self.edges_scale * _averaged(edges, self._to_cells).flatten(1))
        return torch.cat(parts, dim=1)

    def of_queries(self, images: Tensor) -> Tensor:
        """The columns that follow a query's vector."""
        looks = self(images)
        return torch.cat([2 * looks, -torch.ones_like(looks[:, :1])], dim=1)


def item_columns(looks: Tensor) -> Tensor:
    """The columns that follow the unit vectors of the items whose φ this is."""
    # A sum in float32 would differ from one processor to another, and a server must rank as its audit did.
    squares = torch.cat([part.double().square().sum(dim=1, keepdim=True) for part in looks.split(_ITEMS_AT_ONCE)])
    return torch.cat([looks, squares.to(looks)], dim=1)


def _averaging(side: int, at_most: int) -> Tensor:
    """The matrix, with no negative entry, that takes area means along one side."""
    return LinearResize(Preprocessing(side), min(side, at_most)).matrices(side, side)[0]


def _averaged(images: Tensor, matrix: Tensor) -> Tensor:
    return matrix @ images @ matrix.T


def _stretch(matrix: Tensor) -> float:
    """The most by which `_averaged` multiplies a length."""
    return float(torch.linalg.matrix_norm(matrix, 2)) ** 2


def _neighbours(grey: Tensor) -> tuple[Tensor, Tensor]:
    """(B, S, S) -> twice (B, 4, S − 1, S − 1): the two pixels of each pair across, down, and along both diagonals."""
    top_left, top_right = grey[:, :-1, :-1], grey[:, :-1, 1:]
    bottom_left, bottom_right = grey[:, 1:, :-1], grey[:, 1:, 1:]
    return (
        torch.stack([top_left, top_left, top_left, top_right], dim=1),
        torch.stack([top_right, bottom_left, bottom_right, bottom_left], dim=1),
    )
