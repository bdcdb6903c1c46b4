"""Trains the autoencoder, from 64 × 64 pixels to 8 × 8 latents."""

import random
from pathlib import Path

import torch
from torch import Tensor

from recipes.diffusion import autoencoder_loss, finished_autoencoder, new_autoencoder
from recipes.loop import fit
from recipes.shoes.pictures import COLOURS, SIZE, dyed


def train(images: Tensor, out: Path, steps: int) -> None:
    vae = new_autoencoder(SIZE, channels=(8, 16, 32, 48), norm_groups=1)

    def batch(count: int) -> Tensor:
        picked = images[torch.randint(len(images), (count,))]
        picked[::2] = dyed(picked[::2], random.choices(list(COLOURS), k=count // 2))
        return picked

    fit(vae, lambda: autoencoder_loss(vae, batch(8), kl_weight=1e-6), steps, rate=4e-3, muon_rate=0.03)
    finished_autoencoder(vae, batch(128)).save_pretrained(out / "vae")
