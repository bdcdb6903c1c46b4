"""A picture that an attacker changes at its own size, by whole 8-bit steps, with gradients through the resize."""

import io
from collections.abc import Callable
from math import ceil

import numpy as np
import torch
from PIL import Image, ImageChops
from torch import Tensor

from attacks.victims import Intake
from cig_core.data.pictures import encoded, read_picture
from cig_core.data.preprocessing import LinearResize, Preprocessing, to_tensor

Recode = Callable[[Image.Image], Image.Image]  # what happens to the file on its way, such as being saved as a JPEG

_LEAST_GRID = 512  # cells along the longer side, or else twice the input's side
_MOST_PIXELS_RESIZED_AT_EVERY_STEP = 2**21
JPEG_QUALITY = 75


class Canvas:
    """A point has one value in [0, 1] for each colour of each cell, and `origin` is the unchanged picture.

    A cell is one pixel, unless the picture is far larger than the model's input. The resize would then average finer
    changes away, so a square of pixels moves together, and memory does not grow with the picture.
    """

    def __init__(self, picture: Image.Image, intake: Intake, cell: int | None = None) -> None:
        self.picture, self.intake = picture.convert("RGB"), intake
        side, device = intake.x.shape[-1], intake.x.device
        self.cell = cell or ceil(max(picture.size) / max(_LEAST_GRID, 2 * side))
        self.origin = to_tensor(self.picture.reduce(self.cell)).to(device)
        rows, columns = LinearResize(intake.framing or self._likeliest_framing(), side).matrices(*picture.size)
        self._rows, self._columns = (self._by_cell(weights).float().to(device) for weights in (rows, columns))
        self._unchanged: dict[Recode | None, Tensor] = {}

    def read_by(self, intake: Intake) -> "Canvas":
        """The same points, as another model takes them in."""
        return self if intake is self.intake else Canvas(self.picture, intake, self.cell)

    def steps(self, point: Tensor) -> Tensor:
        return (255 * (point.detach() - self.origin)).round()

    def painted(self, point: Tensor) -> Image.Image:
        steps = self.steps(point).permute(1, 2, 0).cpu().numpy().astype(np.int16)
        values = np.array(self.picture)
        if self.cell == 1:
            return Image.fromarray((values + steps).clip(0, 255).astype(np.uint8))
        for row, top in enumerate(range(0, len(values), self.cell)):  # band by band, to hold the picture only once
            band = values[top : top + self.cell]
            band[:] = (band + steps[row].repeat(self.cell, axis=0)[: self.picture.width]).clip(0, 255)
        return Image.fromarray(values)

    def inputs(self, points: Tensor, recode: Recode | None = None) -> Tensor:
        """(B, 3, rows, columns) -> (B, 3, S, S). Gradients pass the rounding, and follow an area resize."""
        linear = self._resized(points - self.origin)
        with torch.no_grad():
            true = torch.stack([self._input_of(point, recode) for point in points])
        return true + (linear - linear.detach())

    def _input_of(self, point: Tensor, recode: Recode | None) -> Tensor:
        if self.picture.width * self.picture.height <= _MOST_PIXELS_RESIZED_AT_EVERY_STEP:
            return self._read(self.painted(point), recode)
        if recode not in self._unchanged:
            self._unchanged[recode] = self._read(self.picture, recode)
        return (self._unchanged[recode] + self._resized(self.steps(point) / 255)).clamp(0, 1)

    def _read(self, picture: Image.Image, recode: Recode | None) -> Tensor:
        return self.intake.input_of(picture if recode is None else recode(picture))

    def _resized(self, change: Tensor) -> Tensor:
        return self._rows @ change @ self._columns.T

    def _by_cell(self, weights: Tensor) -> Tensor:
        """(S, pixels) -> (S, cells)"""
        padded = torch.nn.functional.pad(weights, (0, -weights.shape[1] % self.cell))
        return padded.unflatten(1, (-1, self.cell)).sum(dim=2)

    def _likeliest_framing(self) -> Preprocessing:
        """Of the usual ones, the closest to what the user's own code does."""
        side, true = self.intake.x.shape[-1], self.intake.input_of(self.picture).cpu()
        usual = [Preprocessing(side, mode) for mode in ("shortest", "squash", "longest")]
        usual.append(Preprocessing(side, crop_share=0.875))
        return min(usual, key=lambda framing: float((framing(self.picture) - true).norm()))


def steps_between(first: Image.Image, second: Image.Image) -> int:
    """The most by which any value differs, in two RGB pictures of one size."""
    return int(np.max(ImageChops.difference(first, second).getextrema()))


def as_npy(image: Tensor) -> bytes:
    file = io.BytesIO()
    np.save(file, image.detach().cpu().numpy())
    return file.getvalue()


def after_jpeg(picture: Image.Image) -> Image.Image:
    return read_picture(encoded(picture, "JPEG", quality=JPEG_QUALITY))
