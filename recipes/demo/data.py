"""Draws dyed Fashion-MNIST pictures."""

import gzip
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cig_core.training.inversion import Masked
from cig_core.training.pairs import Batch, Draw
from recipes.demo.wardrobe import GARMENTS, LOOKS, Outfit, dye

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")  # where Debian's dataset-fashion-mnist puts it
LARGEST_SIGMA = 0.55


class Garments:
    """One split of Fashion-MNIST ("train" or "t10k"), read from a folder of its idx files."""

    def __init__(self, folder: Path, split: str, seed: int) -> None:
        images = gzip.decompress((folder / f"{split}-images-idx3-ubyte.gz").read_bytes())
        labels = gzip.decompress((folder / f"{split}-labels-idx1-ubyte.gz").read_bytes())
        pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28)
        classes = np.frombuffer(labels, np.uint8, offset=8)
        self.shapes = {name: pixels[classes == label] for name, label in GARMENTS.items()}
        self.rng = np.random.default_rng(seed)

    def looks(self, count: int) -> list[Outfit]:
        return [LOOKS[i] for i in self.rng.integers(len(LOOKS), size=count)]

    def shape(self, look: Outfit) -> NDArray[np.uint8]:
        shapes = self.shapes[look.garment]
        return shapes[self.rng.integers(len(shapes))]

    def pictures(self, looks: list[Outfit]) -> Tensor:
        return torch.from_numpy(np.stack([dye(self.shape(look), look) for look in looks]))


def with_noise(images: Tensor, largest_sigma: float = LARGEST_SIGMA) -> Tensor:
    """A fifth of the images stay clean; the rest get a σ drawn evenly up to the largest."""
    sigma = (torch.rand(len(images), 1, 1, 1) * 1.25 - 0.25).clamp(min=0) * largest_sigma
    return images + sigma * torch.randn_like(images)


def captioned(data: Garments, noisy: bool) -> Draw:
    """Image-caption pairs: "a red striped dress that is striped"."""

    def draw(rng: np.random.Generator, count: int) -> Batch:
        looks = data.looks(count)
        images = data.pictures(looks)
        captions = [Masked(f"a {look.words}", f"is {look[rng.integers(1, 3)]}") for look in looks]
        return Batch(with_noise(images) if noisy else images, captions)

    return draw
