"""Stable Diffusion and SDXL, conditioned on a composed prompt.

The denoising loop is ours because diffusers' pipelines run without gradients. It is tested against theirs.
"""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from cig_core.digests import digest, module_digest
from cig_core.errors import InputError
from cig_core.models.encoders import ImageTower
from cig_core.models.inversion.inverter import Inverter
from cig_core.models.inversion.open_clip_tower import OpenClipTower, TextStates
from cig_core.retriever import Generators

_PIXELS_AT_ONCE = 4 * 512 * 512
_RECOMPUTE_ABOVE = 128  # for larger pictures, the backward pass recomputes each step to save memory


@dataclass(frozen=True)
class Condition:
    sequence: Tensor  # (B, L, width)
    pooled: Tensor  # (B, d); only SDXL reads it

    def __getitem__(self, rows: slice | Tensor) -> "Condition":
        return Condition(self.sequence[rows], self.pooled[rows])


def tower_of(inverter: Inverter) -> OpenClipTower:
    if not isinstance(inverter.tower, OpenClipTower):
        raise InputError("a generator's prompt model must be an open_clip model; see --prompt-model")
    return inverter.tower


@dataclass
class Pipeline:
    unet: Any
    vae: Any
    scheduler: Any
    inverters: Sequence[Inverter]
    size: int
    steps: int
    guidance: float
    pad: int  # the token that fills a prompt up
    prompt_length: int = 0  # in tokens; 0 for the text towers' own
    zeros_for_empty_prompt: bool = True

    def __post_init__(self) -> None:
        self.device, self.autocast = self.inverters[0].encoder.device, self.inverters[0].encoder.autocast
        for module in (self.unet, self.vae):
            module.eval().requires_grad_(False).to(self.device)
        self.xl = self.unet.config.addition_embed_type == "text_time"
        widths = [tower_of(inverter).width for inverter in self.inverters]
        if sum(widths) != self.unet.config.cross_attention_dim:
            raise InputError(
                f"the UNet reads prompts of width {self.unet.config.cross_attention_dim}, but the text towers give "
                f"{' + '.join(map(str, widths))}; see --prompt-model"
            )

    def with_image_tower(self, tower: ImageTower) -> "Pipeline":
        """A generator may read the picture through other models too. Those get the tower's input, enlarged."""
        inverters = [
            each.with_image_tower(tower) if each.encoder.image_fingerprint() == tower.teacher else each
            for each in self.inverters
        ]
        return replace(self, inverters=inverters)

    def digest(self) -> str:
        schedule = {key: value for key, value in self.scheduler.config.items() if not key.startswith("_")}
        return digest(module_digest(self.unet, self.vae), schedule, [each.digest() for each in self.inverters])

    def details(self) -> dict[str, str]:
        settings = f"{self.steps} steps, guidance {self.guidance:g}, {self.size} × {self.size}"
        return {"generator": f"{type(self.scheduler).__name__}, {settings}"}

    def condition(self, images: Tensor, captions: Sequence[str]) -> Condition:
        """The prompt "a photo of <image> that <caption>", with one caption for all images or one for each."""
        states = []
        for inverter in self.inverters:
            tower = tower_of(inverter)
            prompts = tower.prompts(captions, pad=self.pad, length=self.prompt_length)
            states.append(tower.states(prompts, inverter.words(images)))
        return self._joined(states)

    def _joined(self, states: Sequence[TextStates]) -> Condition:
        sequence = torch.cat([state.penultimate if self.xl else state.last for state in states], dim=-1)
        return Condition(sequence, states[-1].pooled)

    def predict(self, latents: Tensor, timestep: Tensor, condition: Condition) -> Tensor:
        extra = None
        if self.xl:  # original size, crop corner, target size
            sizes = latents.new_tensor([self.size, self.size, 0, 0, self.size, self.size])
            extra = {"text_embeds": condition.pooled, "time_ids": sizes.expand(len(latents), -1)}
        with self.autocast():
            return self.unet(latents, timestep, condition.sequence, added_cond_kwargs=extra).sample.float()

    def generate(self, condition: Condition, generators: Generators) -> Tensor:
        """(B, 3, size, size) in [0, 1]. Each picture's randomness comes from its own generator alone."""
        seeded = [torch.Generator().manual_seed(int(generator.integers(2**32))) for generator in generators]
        chunk = max(1, _PIXELS_AT_ONCE // self.size**2)
        parts = [self.denoise(condition[i : i + chunk], seeded[i : i + chunk]) for i in range(0, len(seeded), chunk)]
        return torch.cat(parts)

    def denoise(self, condition: Condition, generators: list[torch.Generator]) -> Tensor:
        scheduler = copy.deepcopy(self.scheduler)  # it keeps state between steps
        scheduler.set_timesteps(self.steps, device=self.device)
        latents = torch.cat([self._random_latent(generator) for generator in generators]).to(self.device)
        latents = latents * scheduler.init_noise_sigma
        options = {"generator": generators} if "generator" in inspect.signature(scheduler.step).parameters else {}
        blank = self._blank(condition) if self.guidance > 1 else None
        for timestep in scheduler.timesteps:
            scaled = scheduler.scale_model_input(latents, timestep)
            output = self._step(scaled, timestep, condition)
            if blank is not None:
                output = torch.lerp(self._step(scaled, timestep, blank), output, self.guidance)
            latents = scheduler.step(output, timestep, latents, **options).prev_sample
        with self.autocast():
            decoded = self.vae.decode(latents / self.vae.config.scaling_factor).sample
        return (decoded.float().contiguous() / 2 + 0.5).clamp(0, 1)

    def _random_latent(self, generator: torch.Generator) -> Tensor:
        side = self.size // 2 ** (len(self.vae.config.block_out_channels) - 1)
        return torch.randn(1, self.unet.config.in_channels, side, side, generator=generator)

    def _step(self, latents: Tensor, timestep: Tensor, condition: Condition) -> Tensor:
        if torch.is_grad_enabled() and self.size > _RECOMPUTE_ABOVE:
            return checkpoint(self.predict, latents, timestep, condition, use_reentrant=False)
        return self.predict(latents, timestep, condition)

    def _blank(self, like: Condition) -> Condition:
        """What guidance steers away from: the empty prompt, or for most SDXL pipelines, zeros."""
        if self.xl and self.zeros_for_empty_prompt:
            return Condition(torch.zeros_like(like.sequence), torch.zeros_like(like.pooled))
        empty = self._joined([tower_of(each).empty(self.pad, self.prompt_length) for each in self.inverters])
        return Condition(empty.sequence.expand_as(like.sequence), empty.pooled.expand_as(like.pooled))
