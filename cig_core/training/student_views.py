"""Other photographs that might have been taken of the same thing: closer, turned a little, in another light."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_LEAST_AREA = 0.35  # of a crop
_STRETCH = 0.2  # this and those below are the largest change either way, as a logarithm or in radians
_TURN = 0.25
_LIGHT = 0.3  # brightness, contrast and saturation
_TINT = 0.05  # small, since colour is often what a query is about


def views(pixels: Tensor, size: int, rng: np.random.Generator) -> Tensor:
    """(B, 3, S, S) uint8 -> (B, 3, size, size) in [0, 1], each picture varied in a way of its own."""

    def either_way(limit: float, *shape: int) -> Tensor:
        return torch.from_numpy(rng.uniform(-limit, limit, (len(pixels), *shape))).float().to(pixels.device)

    side = ((1 + _LEAST_AREA) / 2 + either_way((1 - _LEAST_AREA) / 2)).sqrt()
    stretch, turn, mirror = either_way(_STRETCH).exp(), either_way(_TURN), either_way(1).sign()
    width, height = side * stretch, side / stretch
    across, down = (either_way(1) * (1.05 - each).clamp(min=0) for each in (width, height))
    x_row = torch.stack([mirror * width * turn.cos(), -height * turn.sin(), across], dim=1)
    y_row = torch.stack([mirror * width * turn.sin(), height * turn.cos(), down], dim=1)
    grid = F.affine_grid(torch.stack([x_row, y_row], dim=1), [len(pixels), 3, size, size], align_corners=False)
    images = F.grid_sample(pixels.float(), grid, padding_mode="reflection", align_corners=False) / 255

    saturation, contrast, brightness = (either_way(_LIGHT, 1, 1, 1).exp() for _ in range(3))
    images = torch.lerp(images.mean(dim=1, keepdim=True), images, saturation)
    images = torch.lerp(images.mean(dim=(1, 2, 3), keepdim=True), images, contrast)
    return (images * brightness * either_way(_TINT, 3, 1, 1).exp()).clamp(0, 1)
