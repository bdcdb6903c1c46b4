"""Stable Diffusion and SDXL, conditioned on a composed prompt.

The denoising loop is ours because diffusers' pipelines run without gradients. It is tested against theirs.
"""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from cig_core.data.preprocessing import resized
from cig_core.digests import digest, module_digest
from cig_core.errors import InputError
from cig_core.models.encoders.blocks import if_faithful
from cig_core.models.generator.shortcuts import DecoderShortcut, Predictor, UNetShortcut
from cig_core.models.inversion.inverter import Inverter
from cig_core.models.inversion.prompts import TextStates
from cig_core.retriever import Generators

_PIXELS_AT_ONCE = 4 * 512 * 512
_RECOMPUTE_ABOVE = 128  # for larger pictures, the backward pass recomputes each step to save memory


@dataclass(frozen=True)
class Condition:
    sequence: Tensor  # (B, L, width)
    pooled: Tensor  # (B, d); only SDXL reads it

    def __getitem__(self, rows: slice) -> "Condition":
        return Condition(self.sequence[rows], self.pooled[rows])


class Pipeline:
    def __init__(
        self,
        unet: Any,
        vae: Any,
        scheduler: Any,
        inverters: Sequence[Inverter],
        size: int,
        steps: int,
        guidance: float,
        pad: int,
        zeros_for_empty_prompt: bool = True,
    ) -> None:
        self.device, self.autocast = inverters[0].encoder.device, inverters[0].encoder.autocast
        self.unet, self.vae = (module.eval().requires_grad_(False).to(self.device) for module in (unet, vae))
        self.scheduler, self.inverters = scheduler, inverters
        self.size, self.steps, self.guidance, self.pad = size, steps, guidance, pad
        self.zeros_for_empty_prompt = zeros_for_empty_prompt
        self.xl = unet.config.addition_embed_type == "text_time"
        widths = [inverter.tower.width for inverter in inverters]
        if sum(widths) != unet.config.cross_attention_dim:
            raise InputError(
                f"the UNet reads prompts of width {unet.config.cross_attention_dim}, but the text towers give "
                f"{' + '.join(map(str, widths))}; see --prompt-model"
            )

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
            words = inverter.words(resized(images, inverter.encoder.preprocessing.size))
            states.append(inverter.tower.states(inverter.tower.prompts(captions, pad=self.pad), words))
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
        prompted = self._predictor(condition)
        blank = self._predictor(self._blank(condition)) if self.guidance > 1 else None
        for timestep in scheduler.timesteps:
            scaled = scheduler.scale_model_input(latents, timestep)
            output = prompted(scaled, timestep)
            if blank is not None:
                output = torch.lerp(blank(scaled, timestep), output, self.guidance)
            latents = scheduler.step(output, timestep, latents, **options).prev_sample
        with self.autocast():
            decoded = (self.decoder_shortcut or self._decode)(latents / self.vae.config.scaling_factor)
        return (decoded.float().contiguous() / 2 + 0.5).clamp(0, 1)

    @cached_property
    def unet_shortcut(self) -> UNetShortcut | None:
        if self.xl or not self._takes_shortcuts():
            return None
        generator, timestep = torch.Generator().manual_seed(0), torch.tensor(500)
        latents = self._random_latent(generator)
        prompt = torch.randn(1, 5, self.unet.config.cross_attention_dim, generator=generator)
        make, expected = partial(UNetShortcut, self.unet), self.unet(latents, timestep, prompt).sample
        return if_faithful(make, lambda shortcut: shortcut.prompted(prompt)(latents, timestep), expected, torch.float32)

    @cached_property
    def decoder_shortcut(self) -> DecoderShortcut | None:
        if not self._takes_shortcuts():
            return None
        latents, make = self._random_latent(torch.Generator().manual_seed(0)), partial(DecoderShortcut, self.vae)
        return if_faithful(make, lambda shortcut: shortcut(latents), self._decode(latents), torch.float32)

    def _takes_shortcuts(self) -> bool:
        """They never recompute a step, so they are for the sizes that need none of that."""
        in_float32 = self.inverters[0].encoder.dtype == torch.float32
        return self.size <= _RECOMPUTE_ABOVE and self.device.type == "cpu" and in_float32

    def _random_latent(self, generator: torch.Generator) -> Tensor:
        side = self.size // 2 ** (len(self.vae.config.block_out_channels) - 1)
        return torch.randn(1, self.unet.config.in_channels, side, side, generator=generator)

    def _decode(self, latents: Tensor) -> Tensor:
        return self.vae.decode(latents).sample

    def _predictor(self, condition: Condition) -> Predictor:
        if self.unet_shortcut:
            return self.unet_shortcut.prompted(condition.sequence)
        return partial(self._step, condition=condition)

    def _step(self, latents: Tensor, timestep: Tensor, condition: Condition) -> Tensor:
        if torch.is_grad_enabled() and self.size > _RECOMPUTE_ABOVE:
            return checkpoint(self.predict, latents, timestep, condition, use_reentrant=False)
        return self.predict(latents, timestep, condition)

    def _blank(self, like: Condition) -> Condition:
        """What guidance steers away from: the empty prompt, or for most SDXL pipelines, zeros."""
        if self.xl and self.zeros_for_empty_prompt:
            return Condition(torch.zeros_like(like.sequence), torch.zeros_like(like.pooled))
        empty = self._joined([inverter.tower.empty(self.pad) for inverter in self.inverters])
        return Condition(empty.sequence.expand_as(like.sequence), empty.pooled.expand_as(like.pooled))
