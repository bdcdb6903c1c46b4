"""Reads a transformers image processor as a resize, a crop, a mean and a standard deviation.

There are a hundred processors, each with settings of its own, so we measure what one does instead of reading them.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from PIL import Image
from torch import Tensor

from cig_core.data.preprocessing import Preprocessing
from cig_core.errors import InputError
from cig_core.models.encoders import probe_picture

_FOLLOWED = {"do_resize", "do_center_crop", "do_rescale", "do_normalize", "do_convert_rgb"}
_CONVNEXT_SQUASHES_FROM = 384
_WIDE = (320, 240)


@dataclass(frozen=True)
class ImageProcessor:
    name: str  # the model's
    own: Any

    def pixels(self, picture: Image.Image, **changes: Any) -> Tensor:
        inputs = self.own(images=picture, return_tensors="pt", **changes)
        pixels = inputs.get("pixel_values")
        if pixels is None or pixels.shape[:2] != (1, 3) or pixels.ndim != 4:
            raise InputError(
                f"{self.name}: {self.in_words()} cuts a picture into patches or tiles that follow its shape, as "
                "NaFlex does; only square inputs of one size are supported. Use the model's fixed-resolution "
                "variant, or wrap it in a --retriever"
            )
        return pixels[0].float()

    def in_words(self) -> str:
        settings = self.own.to_dict()
        unusual = [key for key, value in settings.items() if key.startswith("do_") and value and key not in _FOLLOWED]
        unusual += [f"{key}: false" for key in ("do_resize",) if not settings.get(key, True)]
        return f"its {type(self.own).__name__}" + (f" (with {', '.join(unusual)})" if unusual else "")

    def preprocessing(self) -> Preprocessing:
        picture = Image.new("RGB", _WIDE)
        size = min(self.pixels(picture).shape[1:])
        if type(self.own).__name__.startswith("ConvNext"):  # it crops inside its resize
            squashes = size >= _CONVNEXT_SQUASHES_FROM
            side = size if squashes else int(size / self.own.crop_pct)
        else:
            height, width = self.pixels(picture, do_center_crop=False).shape[1:]
            squashes, side = height == width, min(height, width)
        share = size / side
        if int(size / share) < side:  # by rounding
            share = math.nextafter(share, 0)
        return Preprocessing(
            size,
            "squash" if squashes else "shortest",
            Image.Resampling(int(self.own.resample)).name,
            share,
            crop_rounds_down=True,
            resampler=self._resampler(),
        )

    def _resampler(self) -> Literal["pillow", "torchvision", "torchvision unrounded"]:
        if self.own.backend != "torchvision":
            return "pillow"
        mean, std = (torch.tensor(each).view(-1, 1, 1) for each in self.normalisation())
        levels = 255 * (self.pixels(probe_picture(*_WIDE)) * std + mean)
        return "torchvision" if torch.allclose(levels, levels.round(), atol=0.01) else "torchvision unrounded"

    def normalisation(self) -> tuple[list[float], list[float]]:
        """The mean and the standard deviation that do to [0, 1] pixels all that the processor does to their range."""
        black, white = (self._centre(colour) for colour in ("black", "white"))
        std = 1 / (white - black)
        mean = -black * std
        stated = (self.own.image_mean, self.own.image_std) if self.own.do_normalize else (0.0, 1.0)
        stated_mean, stated_std = (torch.tensor(each, dtype=torch.float64).reshape(-1) for each in stated)
        if torch.allclose(stated_mean, mean, atol=1e-5) and torch.allclose(stated_std, std, atol=1e-5):
            mean, std = stated_mean, stated_std  # free of the measurement's rounding
        return mean.tolist(), std.tolist()

    def _centre(self, colour: str) -> Tensor:
        pixels = self.pixels(Image.new("RGB", _WIDE, colour))
        return pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2].double()
