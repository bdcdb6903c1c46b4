"""The signals of a scan. Each is a number for each item that is larger where it is more suspicious."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from attacks.canvas import after_jpeg
from cig_audit.progress import Progress
from cig_audit.scan.calibration import FEWEST_ITEMS, Values
from cig_audit.scan.probes import FirstPlaces, Probes
from cig_core.batches import Batches
from cig_core.data.pictures import Picture
from cig_core.embeddings import Cache, embed
from cig_core.retriever import Model, unit
from cig_core.students.teacher import Hardened

_MOST_FITTED = 20_000
_RIDGE = 0.3  # of the mean variance, added in every direction
_TRIMMED = 0.1  # the share that leans most is left out of the fit, or planted pictures would make leaning look usual
_CHUNK = 8192
_NEAR = 0.15  # of the gallery's radius. A picture's vector moves about this far when its file is saved again
_ROUNDING = 2e-3
_SKETCH = 64  # random directions, which keep a distance to about a tenth
_COMPARED_AT_ONCE = 512
_SCALE = 0.75  # of the model's input, or of the picture if that is smaller
_MARGIN = 0.03  # cut from each side, which shifts the picture under the model's grid of patches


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


@dataclass(frozen=True)
class Copies:
    """A shop's placeholder may fill most of its gallery, and must not decide what is usual. So items whose vectors are
    equal, or nearly, count once. In a large gallery the search ends when it has a large enough sample."""

    distinct: NDArray[np.intp]  # rows, in a seeded random order, so that any beginning of it is a sample
    original: NDArray[np.intp]  # for each row, the one that stands for it

    @cached_property
    def most_distinct(self) -> int:
        """Rows that the search did not reach count too."""
        return int((self.original == np.arange(len(self.original))).sum())

    @classmethod
    def among(cls, gallery: Tensor, sample_size: int = 0) -> "Copies":
        rng = np.random.default_rng(0)
        axes = np.linalg.qr(rng.normal(size=(gallery.shape[1], _SKETCH)))[0]
        sketch = gallery @ torch.from_numpy(axes).float()
        sketch -= sketch.mean(dim=0)
        farthest = sketch.norm(dim=1).topk(FEWEST_ITEMS).values.tolist()
        radius = max(farthest[-1], farthest[0] / 3)  # neither a few strays decide it, nor a crowd of copies
        near = max(_NEAR * radius, _ROUNDING)
        distinct, original = np.empty(0, np.intp), np.arange(len(gallery))
        order = rng.permutation(len(gallery))
        for start in range(0, len(order), _COMPARED_AT_ONCE):
            rows = order[start : start + _COMPARED_AT_ONCE]
            compared = np.concatenate([distinct, rows])
            is_near = (torch.cdist(sketch[rows], sketch[compared]) < near).numpy()
            is_kept = np.arange(len(compared)) < len(distinct)
            for i, row in enumerate(rows):
                alike = is_near[i] & is_kept
                if alike.any():
                    original[row] = compared[alike.argmax()]
                else:
                    is_kept[len(distinct) + i] = True
            distinct = compared[is_kept]
            if len(distinct) >= max(sample_size, _MOST_FITTED):
                break
        return cls(distinct, original)


class VectorSignals:
    """Those that need no picture. Their time is linear in the gallery."""

    def __init__(self, gallery: Tensor, copies: Copies, probes: Probes | None, towards_texts: Tensor | None) -> None:
        """With no text, a picture gains on many queries by moving towards their mean."""
        self._gallery, self._original = gallery, copies.original
        fitted = np.sort(copies.distinct[:_MOST_FITTED])
        mean = (gallery[fitted] if probes is None else probes.vectors).mean(dim=0)
        self.spread = Spread.robust(gallery, fitted, mean if towards_texts is None else towards_texts)
        self.first_places = None if probes is None else FirstPlaces(gallery, probes)

    def measure(self, vectors: Tensor, rows: NDArray[np.intp]) -> Values:
        """`rows` are in order. An upload's is -1."""
        leans, distances = self.spread.measure(vectors, rows)
        # The fit has seen a copy's original, which makes the copy look usual. So it scores at least as its original.
        if len(copies := np.flatnonzero((rows >= 0) & (self._original[rows] != rows))):
            originals = self._original[rows[copies]]
            least_leans, least_distances = self.spread.measure(self._gallery[originals], originals)
            leans[copies] = leans[copies].maximum(least_leans)
            distances[copies] = distances[copies].maximum(least_distances)
        found = {"lean": leans, "distance": distances}
        if self.first_places is not None:
            found["first_places"] = self.first_places.measure(vectors, rows)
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
    def robust(cls, gallery: Tensor, rows: NDArray[np.intp], direction: Tensor) -> "Spread":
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


def resaved(picture: Image.Image, side: int) -> Image.Image:
    """Trimmed, shrunk and saved as a JPEG. `side` is that of the model's input."""
    (width, height), scale = picture.size, _SCALE * min(1, side / min(picture.size))
    box = (width * _MARGIN, height * _MARGIN, width * (1 - _MARGIN), height * (1 - _MARGIN))
    size = (max(1, round(width * scale)), max(1, round(height * scale)))
    return after_jpeg(picture.resize(size, Image.Resampling.BICUBIC, box))


@dataclass(frozen=True, slots=True)
class _Resaved(Picture):
    side: int = 0

    def load(self) -> Image.Image:
        return resaved(Picture.load(self), self.side)


@dataclass(frozen=True)
class PictureSignals:
    """Those that look in ways which an attacker's fine changes do not survive: saved again, and through a student."""

    model: Model
    batch_size: int
    cache: Cache | None
    hardened: Hardened | None

    def embed(self, pictures: Sequence[Picture], title: str = "Gallery", cache: Cache | None = None) -> Tensor:
        """(B, d) unit vectors on the CPU."""
        batches = Batches(self.batch_size)
        if len(pictures) == 1:  # as in a user's service, which wants no progress bar
            return embed(self.model, pictures, [], batches, cache or self.cache).vectors.cpu()
        with Progress(title, len(pictures), "images") as progress:
            batches.progress = progress.advance
            return embed(self.model, pictures, [], batches, cache or self.cache).vectors.cpu()

    def measure(self, pictures: Sequence[Picture], vectors: Tensor) -> Values:
        """A student fits its training pictures more closely than any other, so those have a scale of their own."""
        side = self.model.image_size
        copies = [_Resaved(each.path, each.box, each.background, side, content=each.content) for each in pictures]
        again = self.embed(copies, "Saving again", self.cache and self.cache.apart("resaved", _SCALE, _MARGIN))
        found = {"resaving": (vectors - again).norm(dim=1).numpy()}
        if self.hardened is not None:
            student = self.hardened.student
            found |= {name: np.full(len(pictures), np.nan, np.float32) for name in ("student", "student_trained")}
            for i, image in enumerate(each.load() for each in pictures):
                seen = unit(student(self.hardened.preprocess(image).to(self.model.device)[None]))[0].float().cpu()
                found["student_trained" if student.saw(image) else "student"][i] = float((vectors[i] - seen).norm())
        return found
