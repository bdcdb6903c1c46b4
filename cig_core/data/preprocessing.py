"""From a picture to the model's input: (3, S, S) in [0, 1], before mean and std normalisation."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from cig_core.data.pictures import bands


@dataclass(frozen=True)
class Preprocessing:
    size: int
    resize_mode: str = "shortest"  # then centre crop; or "squash"; or "longest", then pad
    interpolation: str = "bicubic"
    crop_share: float = 1.0  # of the resized short side, the share that the crop keeps
    pad_ratio: float | None = None  # SEARLE's "targetpad": first pad images longer than this ratio down to it
    # transformers starts an uneven crop a pixel earlier, and its torchvision backend rounds otherwise than Pillow.
    crop_rounds_down: bool = field(default=False, repr=False)
    resampler: Literal["pillow", "torchvision", "torchvision unrounded"] = field(default="pillow", repr=False)

    def __call__(self, image: Image.Image) -> Tensor:
        across, down = self._border(*image.size)
        width, height = self._resized(image.width + 2 * across, image.height + 2 * down)
        left, top = self._margin(width), self._margin(height)
        if self.resampler == "pillow":
            image = self._by_pillow(image, width, height)
            return to_tensor(image.crop((left, top, left + self.size, top + self.size)))
        pixels = self._by_torchvision(image, width, height)
        return F.pad(pixels, (-left, left + self.size - width, -top, top + self.size - height)).contiguous()  # or crop

    def view(self, width: int, height: int) -> tuple[float, float, float, float]:
        """The box of a picture that the input shows: left, top, right, bottom. Padding reaches outside the picture."""
        across, down = self._border(width, height)
        padded_width, padded_height = width + 2 * across, height + 2 * down
        new_width, new_height = self._resized(padded_width, padded_height)
        x_scale, y_scale = padded_width / new_width, padded_height / new_height
        left, top = self._margin(new_width) * x_scale - across, self._margin(new_height) * y_scale - down
        return left, top, left + self.size * x_scale, top + self.size * y_scale

    def only_crops(self, width: int, height: int) -> bool:
        """Whether a picture of this size reaches the model with no resampling."""
        across, down = self._border(width, height)
        padded = (width + 2 * across, height + 2 * down)
        return self._resized(*padded) == padded

    def details(self) -> dict[str, str]:
        return {"resize": self.in_words(), "interpolation": self.interpolation.lower()}

    def in_words(self) -> str:
        side, size = int(self.size / self.crop_share), f"{self.size} × {self.size}"
        steps = [] if self.pad_ratio is None else [f"pad to a ratio of at most {self.pad_ratio}"]
        if self.resize_mode == "squash":
            steps.append(f"squash to {side} × {side}")
        else:
            steps.append(f"{self.resize_mode} side to {side}")
        if self.resize_mode == "longest" or side < self.size:
            steps.append(f"pad to {size}")
        elif self.resize_mode == "shortest" or side > self.size:
            steps.append(f"centre crop to {size}")
        return ", then ".join(steps)

    def _by_pillow(self, image: Image.Image, width: int, height: int) -> Image.Image:
        """Both libraries resize across first. Doing that by bands gives the same values, in far less memory."""
        mode = Image.Resampling[self.interpolation.upper()]
        across, down = self._border(*image.size)
        if across or down:
            narrowed = Image.new("RGB", (width, image.height + 2 * down))
            for rows, band in bands(image, across):
                narrowed.paste(band.convert("RGB").resize((width, band.height), mode), (0, down + rows.start))
            image = narrowed
        return image.resize((width, height), mode)

    def _by_torchvision(self, image: Image.Image, width: int, height: int) -> Tensor:
        from torchvision.transforms.v2 import InterpolationMode, functional

        name = self.interpolation.upper()
        mode = InterpolationMode["NEAREST_EXACT" if name == "NEAREST" else name]
        kind = torch.float32 if self.resampler == "torchvision unrounded" else torch.uint8
        across, down = self._border(*image.size)
        if across or down or kind.is_floating_point:
            parts = (levels_of(band).to(kind) for _, band in bands(image, across))
            narrowed = [functional.resize(part, [part.shape[1], width], mode) for part in parts]
            levels = F.pad(torch.cat(narrowed, dim=1), (0, 0, down, down))
        else:
            levels = levels_of(image)
        return (functional.resize(levels, [height, width], mode, antialias=True) / 255).clamp(0, 1)

    def _border(self, width: int, height: int) -> tuple[int, int]:
        if self.pad_ratio is None:
            return 0, 0
        short = max(width, height) / self.pad_ratio
        return max(0, int((short - width) / 2)), max(0, int((short - height) / 2))

    def _resized(self, width: int, height: int) -> tuple[int, int]:
        side = int(self.size / self.crop_share)
        if self.resize_mode == "squash":
            return side, side
        if self.resize_mode == "longest":
            longest = max(width, height)
            return max(1, round(side * width / longest)), max(1, round(side * height / longest))
        shortest = min(width, height)
        return int(side * width / shortest), int(side * height / shortest)

    def _margin(self, length: int) -> int:
        """Where the crop starts. It is negative where the picture is padded."""
        if length < self.size:
            return -((self.size - length) // 2)
        return (length - self.size) // 2 if self.crop_rounds_down else round((length - self.size) / 2)


def levels_of(image: Image.Image) -> Tensor:
    """(3, height, width) in 8 bits."""
    levels = np.empty((image.height, image.width, 3), np.uint8)
    for rows, band in bands(image):
        levels[rows] = np.asarray(band.convert("RGB"))
    return torch.from_numpy(levels).permute(2, 0, 1)


def to_tensor(image: Image.Image) -> Tensor:
    return levels_of(image).contiguous() / 255


def to_image(pixels: Tensor) -> Image.Image:
    levels = pixels if pixels.dtype == torch.uint8 else (255 * pixels.detach().clamp(0, 1)).round().byte()
    return Image.fromarray(levels.permute(1, 2, 0).cpu().numpy())


def resized(images: Tensor, size: int) -> Tensor:
    """A differentiable resize of (B, 3, H, W), for handing pixels from one network to another."""
    if images.shape[-2:] == (size, size):
        return images
    return F.interpolate(images, (size, size), mode="bicubic", antialias=True)


@dataclass(frozen=True)
class LinearResize:
    """The resize that a certificate covers: x = A·U/255, where every row of A is non-negative and sums to at most 1.

    So if no value of the upload U moves by more than s steps, no value of x moves by more than s/255. It is an area
    resize to `size`, of the part of the picture that the model's own preprocessing looks at.
    """

    framing: Preprocessing
    size: int

    def __call__(self, image: Image.Image) -> Tensor:
        """(3, size, size) in float32. The sums are float64: in float32, a large picture's rounding outgrows a step."""
        rows, columns = self.matrices(*image.size)
        total = torch.zeros(self.size, image.width * 3, dtype=torch.float64)
        for part, band in bands(image):
            total += rows[:, part] @ torch.from_numpy(np.array(band.convert("RGB"), np.float64)).flatten(1)
        channels = total.unflatten(1, (image.width, 3)).permute(2, 0, 1)
        return (channels @ columns.T / 255).clamp(0, 1).float().contiguous()

    def matrices(self, width: int, height: int) -> tuple[Tensor, Tensor]:
        """A's two factors in float64, (size, height) and (size, width): each channel is rows @ U @ columns.T / 255."""
        left, top, right, bottom = self.framing.view(width, height)
        return _area_weights(top, bottom, height, self.size), _area_weights(left, right, width, self.size)


def _area_weights(start: float, end: float, length: int, size: int) -> Tensor:
    """Each output averages the pixels under it. It spans at least one pixel, which makes an enlargement bilinear."""
    scale = (end - start) / size
    centres = start + scale * (torch.arange(size, dtype=torch.float64)[:, None] + 0.5)
    reach = max(scale, 1) / 2
    edges = torch.arange(length, dtype=torch.float64)
    overlaps = (torch.minimum(centres + reach, edges + 1) - torch.maximum(centres - reach, edges)).clamp(min=0)
    in_picture = (centres >= 0) & (centres <= length)  # the rest is black padding
    return torch.where(in_picture, overlaps / overlaps.sum(dim=1, keepdim=True), 0)


def valid(images: Tensor, pixels: str) -> Tensor:
    """`pixels` is "float" (as they are), "clip" (to [0, 1]) or "8bit". Rounding passes gradients straight through."""
    if pixels == "float":
        return images
    clipped = images.clamp(0, 1)
    if pixels == "clip":
        return clipped
    rounded = torch.round(255 * clipped.detach()) / 255
    return rounded + (clipped - clipped.detach()) if clipped.requires_grad else rounded
