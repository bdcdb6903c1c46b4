"""The student whose output can be bounded outright: one hidden layer of ReLUs, between two linear maps.

The hidden units come in groups. A group's filters are applied to patches of the picture, and their outputs are averaged
over cells. One patch that spans the picture makes a dense layer. Names and shapes are part of the stored format.
"""

from collections.abc import Sequence
from copy import deepcopy

import torch
import torch.nn.functional as F
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor, nn


class Group(BaseModel):
    model_config = ConfigDict(frozen=True)

    filters: int = Field(gt=0, le=16384)
    kernel: int = Field(gt=0, le=128)  # a patch's side, in the shrunk picture
    shrink: int = Field(default=1, gt=0)  # squares of this side are averaged first
    cells: int = Field(default=1, gt=0, le=16)  # along each side of the picture
    patches: int = Field(default=1, gt=0, le=64)  # along each side of a cell


class Layout(BaseModel):
    model_config = ConfigDict(frozen=True)

    groups: tuple[Group, ...] = Field(min_length=1, max_length=16)
    directions: int = Field(gt=0, le=4096)  # of the teacher's space, in which the output can move


class HiddenUnits(nn.Module):
    """One group. Its units have the shape (cells², patches², filters), and its features are their means by cell."""

    weight: Tensor  # (filters, 3·kernel²)
    bias: Tensor
    pixels: Tensor  # (cells², patches², 3·kernel²): where each patch's values lie in the flattened, shrunk picture

    def __init__(self, group: Group, size: int) -> None:
        super().__init__()
        self.group, self.side = group, size // group.shrink
        if size % group.shrink or group.kernel > self.side:
            raise ValueError(f"patches of {group.kernel} × {group.shrink} pixels do not fit a side of {size}")
        self.features = group.cells**2 * group.filters
        self.register_buffer("weight", torch.zeros(group.filters, 3 * group.kernel**2))
        self.register_buffer("bias", torch.zeros(group.filters))
        self.register_buffer("pixels", _patch_pixels(group, self.side), persistent=False)

    def patches(self, images: Tensor) -> Tensor:
        """(B, 3, S, S) -> (B, cells², patches², 3·kernel²)."""
        shrunk = (F.avg_pool2d(images, self.group.shrink) if self.group.shrink > 1 else images).flatten(1)
        return shrunk.index_select(1, self.pixels.flatten()).unflatten(1, self.pixels.shape)

    def patches_transposed(self, values: Tensor) -> Tensor:
        """The transpose of the linear map `patches`, with the pictures flattened: (B, 3·S²)."""
        shrink, side = self.group.shrink, self.side
        shrunk = values.new_zeros(len(values), 3 * side**2)
        shrunk.scatter_add_(1, self.pixels.view(1, -1).expand(len(values), -1), values.flatten(1))
        return (shrunk / shrink**2).view(-1, 3, side, 1, side, 1).expand(-1, -1, -1, shrink, -1, shrink).flatten(1)

    def before_relu(self, images: Tensor) -> Tensor:
        return F.linear(self.patches(images), self.weight, self.bias)

    def forward(self, images: Tensor) -> Tensor:
        return self.before_relu(images).relu().mean(dim=2).flatten(1)


class Mlp(nn.Module):
    """h(x) = centre + basis · mix · features(x), on the scale of the teacher's unit embedding."""

    mix: Tensor  # (directions, features)
    basis: Tensor  # (d, directions)
    centre: Tensor  # (d,)

    def __init__(self, layout: Layout, size: int, dimension: int) -> None:
        super().__init__()
        self.layout, self.size = layout, size
        self.groups: Sequence[HiddenUnits] = nn.ModuleList(HiddenUnits(each, size) for each in layout.groups)  # type: ignore[assignment]
        self.register_buffer("mix", torch.zeros(layout.directions, sum(each.features for each in self.groups)))
        self.register_buffer("basis", torch.zeros(dimension, layout.directions))
        self.register_buffer("centre", torch.zeros(dimension))

    def forward(self, images: Tensor) -> Tensor:
        """It computes in the type of its weights, and answers in that of `images`."""
        inputs = images.to(self.mix.dtype)
        features = torch.cat([units(inputs) for units in self.groups], dim=1)
        return (self.centre + features @ self.mix.T @ self.basis.T).to(images.dtype)

    def times(self, factor: float) -> "Mlp":
        """A network whose answers are multiplied. For 0 it has a single unit, so that it costs nothing to bound."""
        if factor == 0:
            layout = Layout(groups=(Group(filters=1, kernel=1, shrink=self.size),), directions=1)
            return Mlp(layout, self.size, len(self.centre)).to(self.centre)
        network = deepcopy(self)
        network.basis *= factor
        network.centre *= factor
        return network


def _patch_pixels(group: Group, side: int) -> Tensor:
    """The patches are spread evenly from edge to edge. No patch holds a pixel twice."""
    count = group.cells * group.patches
    starts = torch.arange(count) * (side - group.kernel) // max(1, count - 1)
    lines = starts.view(group.cells, group.patches, 1) + torch.arange(group.kernel)
    rows, columns = lines[:, None, :, None, None, :, None], lines[None, :, None, :, None, None, :]
    channels = torch.arange(3)[:, None, None]
    return ((channels * side + rows) * side + columns).reshape(group.cells**2, group.patches**2, -1)
