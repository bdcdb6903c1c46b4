"""Trains the demo's base UNet, which stands in for a pretrained Stable Diffusion.

Half of its prompts ask for a change, and come with the changed picture. So unlike the paper's, this generator has
seen edits, and says nothing about zero-shot ability.
"""

from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKL, DDPMScheduler
from torch import Tensor

from cig_core.models.encoders import load_encoder
from cig_core.models.generator import Pipeline
from cig_core.models.inversion import Inverter
from cig_core.training.generator import denoising_loss, latents_of
from recipes.demo.data import Garments, with_noise
from recipes.demo.wardrobe import CHANGES, SIZE, dye
from recipes.diffusion import new_scheduler, new_unet
from recipes.loop import fit


def load_inverter(out: Path) -> Inverter:
    return Inverter.load(load_encoder(str(out / "clip"), None, torch.device("cpu")), out / "inversion.safetensors")


def train(data: Garments, out: Path, steps: int = 4500) -> None:
    unet = new_unet(text_width=64, heads=2, norm_groups=8)
    scheduler = new_scheduler()
    vae = AutoencoderKL.from_pretrained(out / "generator" / "vae", dtype=torch.float32)
    pipeline = Pipeline(unet, vae, scheduler, [load_inverter(out)], SIZE, steps=4, guidance=0, pad=0)
    schedule = DDPMScheduler.from_config(scheduler.config)

    def loss() -> Tensor:
        before, after, captions = [], [], []
        for look in data.looks(48):
            word = str(data.rng.choice(CHANGES if data.rng.random() < 0.5 else look[1:]))
            shape = data.shape(look)
            before.append(dye(shape, look))
            after.append(dye(shape, look.changed(word)))
            captions.append(f"is {word}")
        with torch.no_grad():
            condition = pipeline.condition(with_noise(torch.from_numpy(np.stack(before)), 0.3), captions)
        return denoising_loss(pipeline, schedule, latents_of(pipeline, torch.from_numpy(np.stack(after))), condition)

    fit(unet.requires_grad_(True), loss, steps, rate=2e-3)
    unet.half().save_pretrained(out / "generator" / "unet")
    scheduler.save_pretrained(out / "generator" / "scheduler")
