"""CIG's fine-tuning (its Eq. 3): reconstruct an image from a prompt that holds it as a word."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler
from torch import Tensor

from cig_core.errors import InputError
from cig_core.models.generator import Condition, Pipeline
from cig_core.training import TrainingPlan, optimise
from cig_core.training.pairs import Draw


@torch.no_grad()
def latents_of(pipeline: Pipeline, images: Tensor) -> Tensor:
    return pipeline.vae.encode(2 * images - 1).latent_dist.sample() * pipeline.vae.config.scaling_factor


def denoising_loss(pipeline: Pipeline, schedule: DDPMScheduler, latents: Tensor, condition: Condition) -> Tensor:
    noise = torch.randn_like(latents)
    timesteps = torch.randint(schedule.config.num_train_timesteps, (len(latents),), device=latents.device)
    wanted = noise if schedule.config.prediction_type == "epsilon" else schedule.get_velocity(latents, noise, timesteps)
    return F.mse_loss(pipeline.predict(schedule.add_noise(latents, noise, timesteps), timesteps, condition), wanted)


def train_generator(pipeline: Pipeline, draw: Draw, plan: TrainingPlan) -> Path:
    """Only the key and value projections of cross-attention move."""
    schedule = DDPMScheduler.from_config(pipeline.scheduler.config)
    if schedule.config.prediction_type not in ("epsilon", "v_prediction"):
        raise InputError(f"cannot train a UNet that predicts {schedule.config.prediction_type}")
    trained = [p for name, p in pipeline.unet.named_parameters() if ".attn2.to_k." in name or ".attn2.to_v." in name]

    def loss(rng: np.random.Generator) -> Tensor:
        batch = draw(rng, plan.batch_size)
        images = batch.images.to(pipeline.device)
        with torch.no_grad():
            condition = pipeline.condition(images, [caption.rest for caption in batch.captions])
        return denoising_loss(pipeline, schedule, latents_of(pipeline, images), condition)

    if optimise(trained, loss, plan):
        pipeline.unet.save_pretrained(plan.out / "unet")
    return plan.out / "unet"
