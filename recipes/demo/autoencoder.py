"""Trains the autoencoder of the demo's latent diffusion pipeline."""

from pathlib import Path

from recipes.demo.data import Garments
from recipes.demo.wardrobe import SIZE
from recipes.diffusion import autoencoder_loss, finished_autoencoder, new_autoencoder
from recipes.loop import fit


def train(data: Garments, out: Path, steps: int = 2500) -> None:
    vae = new_autoencoder(SIZE, channels=(8, 16, 32), norm_groups=2)
    fit(vae, lambda: autoencoder_loss(vae, data.pictures(data.looks(24)), kl_weight=1e-5), steps, rate=4e-3)
    finished_autoencoder(vae, data.pictures(data.looks(512))).half().save_pretrained(out / "generator" / "vae")
