"""The resize that a certificate covers: x = A·U/255, where every row of A is non-negative and sums to at most 1.

So if no value of the upload U moves by more than s steps, no value of x moves by more than s/255.
"""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cig_core.data.preprocessing import Preprocessing

_VALUES_AT_ONCE = 2**22


@dataclass(frozen=True)
class LinearResize:
    """An area resize to `size`, of the part of the picture that the model's own preprocessing looks at."""

    framing: Preprocessing
    size: int

    def __call__(self, image: Image.Image) -> Tensor:
        """(3, size, size) in float32. The sums are float64: in float32, a large picture's rounding outgrows a step."""
        rows, columns = self.matrices(*image.size)
        upload = np.asarray(image.convert("RGB"))
        total = torch.zeros(self.size, image.width * 3, dtype=torch.float64)
        step = max(1, _VALUES_AT_ONCE // (3 * image.width))
        for top in range(0, image.height, step):
            band = torch.from_numpy(upload[top : top + step].astype(np.float64))
            total += rows[:, top : top + step] @ band.flatten(1)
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
