"""Trains the demo's base UNet, which stands in for a pretrained Stable Diffusion.

Half of its prompts ask for a change, and come with the changed picture. So unlike the paper's, this generator has
seen edits, and says nothing about zero-shot ability.
"""

from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKL, DDIMScheduler, DDPMScheduler, UNet2DConditionModel
from torch import Tensor

from cig_core.models.encoders import load_encoder
from cig_core.models.generator import Pipeline
from cig_core.models.inversion import Inverter
from cig_core.training.generator import denoising_loss, latents_of
from recipes.demo.data import Garments, with_noise
from recipes.demo.wardrobe import CHANGES, SIZE, dye
from recipes.loop import fit


def load_inverter(out: Path) -> Inverter:
    return Inverter.load(load_encoder(str(out / "clip"), None, torch.device("cpu")), out / "inversion.safetensors")


def train(data: Garments, out: Path, steps: int = 4500) -> None:
    unet = UNet2DConditionModel(
        sample_size=8,
        in_channels=8,
        out_channels=8,
        block_out_channels=(32, 64),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=64,
        attention_head_dim=2,
        norm_num_groups=8,
    )
    # Predicting velocity, and starting from the last timestep, lets four steps do.
    scheduler = DDIMScheduler(
        beta_schedule="squaredcos_cap_v2",
        prediction_type="v_prediction",
        timestep_spacing="trailing",
        clip_sample=False,
    )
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
