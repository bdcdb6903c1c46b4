"""The parts of a small latent diffusion model, as both recipes have them. Its latents are 8 × 8, in 8 channels."""

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, DDIMScheduler, UNet2DConditionModel
from torch import Tensor


def new_autoencoder(size: int, channels: tuple[int, ...], norm_groups: int) -> AutoencoderKL:
    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * len(channels),
        up_block_types=("UpDecoderBlock2D",) * len(channels),
        block_out_channels=channels,
        latent_channels=8,
        norm_num_groups=norm_groups,
        mid_block_add_attention=False,
        sample_size=size,
        force_upcast=False,
    ).to(memory_format=torch.channels_last)


def autoencoder_loss(vae: AutoencoderKL, images: Tensor, kl_weight: float) -> Tensor:
    inputs = _as_inputs(images)
    posterior = vae.encode(inputs).latent_dist
    return F.mse_loss(vae.decode(posterior.sample()).sample, inputs) + kl_weight * posterior.kl().mean()


@torch.no_grad()
def finished_autoencoder(vae: AutoencoderKL, images: Tensor) -> AutoencoderKL:
    """Its latents of these images get a standard deviation of 1."""
    vae.register_to_config(scaling_factor=1 / vae.encode(_as_inputs(images)).latent_dist.sample().std().item())
    return vae.to(memory_format=torch.contiguous_format)


def _as_inputs(images: Tensor) -> Tensor:
    return (2 * images - 1).contiguous(memory_format=torch.channels_last)


def new_unet(text_width: int, heads: int, norm_groups: int) -> UNet2DConditionModel:
    return UNet2DConditionModel(
        sample_size=8,
        in_channels=8,
        out_channels=8,
        block_out_channels=(32, 64),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=text_width,
        attention_head_dim=heads,
        norm_num_groups=norm_groups,
    )


def new_scheduler() -> DDIMScheduler:
    """Predicting velocity, and starting from the last timestep, lets four steps do."""
    return DDIMScheduler(
        beta_schedule="squaredcos_cap_v2",
        prediction_type="v_prediction",
        timestep_spacing="trailing",
        clip_sample=False,
    )
