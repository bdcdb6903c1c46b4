"""What stands between the noise and a retriever that needs valid images. It is part of h, in serving too."""

import torch
from torch import Tensor


def valid(images: Tensor, pixels: str) -> Tensor:
    """`pixels` is "float" (as they are), "clip" (to [0, 1]) or "8bit". Rounding passes gradients straight through."""
    if pixels == "float":
        return images
    clipped = images.clamp(0, 1)
    if pixels == "clip":
        return clipped
    rounded = torch.round(255 * clipped.detach()) / 255
    return rounded + (clipped - clipped.detach()) if clipped.requires_grad else rounded
