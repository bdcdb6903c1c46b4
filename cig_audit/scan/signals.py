"""The signals of a scan. Each is a number for each item that is larger where it is more suspicious."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cig_audit.scan.calibration import Values
from cig_audit.scan.probes import FirstPlaces, Probes
from cig_audit.scan.second_looks import Views

_MOST_FITTED = 20_000
_RIDGE = 0.3  # of the mean variance, added in every direction
_TRIMMED = 0.1  # the share that leans most is left out of the fit, or planted pictures would make leaning look usual
_CHUNK = 8192


@dataclass(frozen=True)
class Signal:
    title: str
    reason: str
    least_unit: float  # a smaller difference means nothing, however alike the gallery's items are
    needs: str = ""


_STUDENT = "The student, which fine changes do not reach, sees something else in it."
SIGNALS = {
    "first_places": Signal("First places", "It ranks high far more often than similar items.", 1.5, "--queries"),
    "lean": Signal("Leaning", "Its vector leans towards the queries further than those of real pictures.", 1e-4),
    "distance": Signal("Unusual vector", "Its vector is unlike those of the gallery's pictures.", 0.01),
    "resaving": Signal(
        "Saved again", "Its vector moves unusually far when it is rescaled and saved again.", 0.005, "--gallery"
    ),
    "student": Signal("Student", _STUDENT, 0.005, "--hardened, and 10 gallery pictures that it was not trained on"),
    "student_trained": Signal("Student, on its training pictures", _STUDENT, 0.005),
    "index": Signal("Index", "The index holds a vector that is not this picture's.", 5e-4, "--index with --gallery"),
}


class VectorSignals:
    """Those that need no picture. Their time is linear in the gallery."""

    def __init__(self, gallery: Tensor, probes: Probes | None, towards_texts: Tensor | None) -> None:
        """With no text, a picture gains on many queries by moving towards their mean."""
        mean = (gallery if probes is None else probes.vectors).mean(dim=0)
        self.spread = Spread.robust(gallery, mean if towards_texts is None else towards_texts)
        self.first_places = None if probes is None else FirstPlaces(gallery, probes)

    def measure(self, vectors: Tensor, rows: NDArray[np.intp]) -> Values:
        """`rows` are in order. An upload's is -1."""
        found = dict(zip(("lean", "distance"), self.spread.measure(vectors, rows), strict=True))
        if self.first_places is not None:
            found["first_places"] = self.first_places.measure(vectors, rows)
        return {name: values.numpy() for name, values in found.items()}


def picture_signals(views: Views, indexed: Tensor | None = None) -> Values:
    """A student fits its training pictures more closely than any other, so those have a scale of their own."""
    found = {"resaving": (views.own - views.resaved).norm(dim=1)}
    if views.student is not None and views.trained_on is not None:
        apart = (views.own - views.student).norm(dim=1)
        found["student"] = apart.masked_fill(views.trained_on, torch.nan)
        found["student_trained"] = apart.masked_fill(~views.trained_on, torch.nan)
    if indexed is not None:
        found["index"] = 1 - (views.own * indexed).sum(dim=1)
    return {name: values.numpy() for name, values in found.items()}


class Spread:
    """How some rows of a gallery vary. Each of those is judged as if it had been left out, as an upload is.

    Real pictures vary along few directions, and hardly at all towards the texts. A departure is therefore measured in
    units of the gallery's spread along it (the Mahalanobis distance), where a small push towards the texts is large.
    """

    def __init__(self, gallery: Tensor, rows: NDArray[np.intp], direction: Tensor) -> None:
        fitted = gallery[rows].double()
        self.rows, self.mean = rows, fitted.mean(dim=0).float()
        centred = fitted - fitted.mean(dim=0)
        scatter, axes = torch.linalg.eigh(centred.T @ centred)
        whitening = axes / (scatter + _RIDGE * scatter.mean().clamp(min=1e-9)).sqrt()
        self.whitening, self.direction = whitening.float(), (direction.double() @ whitening).float()

    @classmethod
    def robust(cls, gallery: Tensor, direction: Tensor) -> "Spread":
        rows = np.sort(np.random.default_rng(0).permutation(len(gallery))[:_MOST_FITTED])
        first = cls(gallery, _least_leaning(rows, gallery[rows] @ direction), direction)
        return cls(gallery, _least_leaning(rows, first.measure(gallery[rows], rows)[0]), direction)

    def measure(self, vectors: Tensor, rows: NDArray[np.intp]) -> tuple[Tensor, Tensor]:
        """How far each leans along the direction, and the logarithm of its distance. An upload's row is -1."""
        fitted, leans, distances = torch.from_numpy(np.isin(rows, self.rows)), [], []
        more = len(self.rows) / (len(self.rows) - 1)  # the mean moves away from a row that is left out
        for part, is_fitted in zip(vectors.split(_CHUNK), fitted.split(_CHUNK), strict=True):
            whitened = (part - self.mean) @ self.whitening
            squared = whitened.square().sum(dim=1)
            left_out = torch.where(is_fitted, more / (1 - more * squared).clamp(min=1e-6), 1)  # Sherman–Morrison
            leans.append(whitened @ self.direction * left_out)
            distances.append((squared * left_out * torch.where(is_fitted, more, 1)).clamp(min=1e-12).log() / 2)
        return torch.cat(leans), torch.cat(distances)


def _least_leaning(rows: NDArray[np.intp], leans: Tensor) -> NDArray[np.intp]:
    return rows[leans.argsort(stable=True)[: len(rows) - int(_TRIMMED * len(rows))].numpy()]
