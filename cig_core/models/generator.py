"""Stable Diffusion and SDXL, conditioned on a composed prompt: the published pipelines, their loop, and their loading.

The denoising loop is ours because diffusers' pipelines run without gradients. It is tested against theirs.
"""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from cig_core.demo import FILES
from cig_core.digests import digest, module_digest
from cig_core.errors import InputError, refusing
from cig_core.models.checkpoints import load_diffusers_model
from cig_core.models.encoders import agree
from cig_core.models.encoders.clip import OpenClipTower, TextStates
from cig_core.models.inversion import Inverter
from cig_core.registry import ModelFiles
from cig_core.retriever import Generators, ImageTower
from cig_core.spec import ModelSpec

_LARGEST_SIZE = 512  # CIG samples SDXL at 512 too
_PIXELS_AT_ONCE = 4 * 512 * 512
_RECOMPUTE_ABOVE = 128  # for larger pictures, the backward pass recomputes each step to save memory
_L, _G = "ViT-L-14@openai", "ViT-bigG-14@laion2b_s39b_b160k"
_END_TOKEN = 49407
_PIPELINES = ("StableDiffusionPipeline", "StableDiffusionXLPipeline")
_TEXT_ENCODERS = ("text_encoder", "text_encoder_2")
_LARGEST_ROUNDING = 1e-2  # of a token's state. Published folders often hold their weights in float16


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

    def digest(self) -> str:
        schedule = {key: value for key, value in self.scheduler.config.items() if not key.startswith("_")}
        return digest(module_digest(self.unet, self.vae), schedule, [each.digest() for each in self.inverters])

    def details(self) -> dict[str, str]:
        settings = f"{self.steps} steps, guidance {self.guidance:g}, {self.size} × {self.size}"
        return {"generator": f"{type(self.scheduler).__name__}, {settings}"}

    def condition(self, images: Tensor, captions: Sequence[str], image_tower: ImageTower | None = None) -> Condition:
        """The prompt "a photo of <image> that <caption>", with one caption for all images or one for each."""
        states = []
        for inverter in self.inverters:
            tower = tower_of(inverter)
            prompts = tower.prompts(captions, pad=self.pad, length=self.prompt_length)
            states.append(tower.states(prompts, inverter.words(images, image_tower)))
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
        side = self.size // 2 ** (len(self.vae.config.block_out_channels) - 1)
        latents = torch.cat([torch.randn(1, self.unet.config.in_channels, side, side, generator=g) for g in generators])
        latents = latents.to(self.device) * scheduler.init_noise_sigma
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


@dataclass(frozen=True)
class GeneratorDefaults:
    path: str
    prompt_models: tuple[str, ...]
    steps: int
    guidance: float
    pad: int  # SD 1.5's tokenizer pads with the end token; CIG's release pads SDXL's prompts with 0


DEFAULTS = {
    "sd15": GeneratorDefaults("stable-diffusion-v1-5/stable-diffusion-v1-5", (_L,), 50, 7.5, _END_TOKEN),
    "sdxl": GeneratorDefaults("stabilityai/stable-diffusion-xl-base-1.0", (_L, _G), 50, 5.0, 0),
    "sdxl-turbo": GeneratorDefaults("stabilityai/sdxl-turbo", (_L, _G), 1, 0.0, 0),
    "demo": GeneratorDefaults(str(FILES / "generator"), ("demo",), 4, 0.0, 0),
}


def defaults_of(spec: ModelSpec) -> GeneratorDefaults:
    return DEFAULTS[spec.generator or ("demo" if spec.model == "demo" else "sdxl-turbo")]


def load_pipeline(spec: ModelSpec, inverters: Sequence[Inverter]) -> Pipeline:
    defaults = defaults_of(spec)
    files = ModelFiles(spec.generator_path or defaults.path)
    diffusers.utils.logging.disable_progress_bar()
    unet_source: tuple[str | Path, str | None] = (files.name, "unet")
    if spec.unet:
        if not spec.unet.is_dir():
            raise InputError(f"{spec.unet}: no such folder")
        unet_source = (spec.unet, "unet" if (spec.unet / "unet").is_dir() else None)
    with refusing(f"could not load the generator {spec.unet or files.name}"):
        unet = load_diffusers_model(diffusers.UNet2DConditionModel, *unet_source, use_safetensors=True)
        vae = load_diffusers_model(diffusers.AutoencoderKL, files.name, "vae", use_safetensors=True)
        require_supported(files, unet, vae)
        xl = unet.config.addition_embed_type == "text_time"
        scheduler = _scheduler(files.name, xl)
        pad = defaults.pad if xl else _own_pad(files, defaults.pad)
    size = int(np.max(unet.config.sample_size)) * 2 ** (len(vae.config.block_out_channels) - 1)
    pipeline = Pipeline(
        unet,
        vae,
        scheduler,
        inverters,
        size=min(_LARGEST_SIZE, size),
        steps=spec.generator_steps or defaults.steps,
        guidance=defaults.guidance if spec.guidance is None else spec.guidance,
        pad=pad,
        prompt_length=files.config("tokenizer/tokenizer_config.json").get("model_max_length", 0),
        zeros_for_empty_prompt=files.config("model_index.json").get("force_zeros_for_empty_prompt", True),
    )
    if spec.generator_path:
        require_same_text_encoders(files, pipeline)
    return pipeline


def _scheduler(path: str, xl: bool) -> Any:
    """diffusers' StableDiffusionPipeline overrules two of a scheduler's settings, and its SDXL pipeline does not."""
    config = diffusers.DDIMScheduler.load_config(path, subfolder="scheduler")
    kind = getattr(diffusers, config["_class_name"])
    own = kind.from_config(config).config
    changes: dict[str, Any] = {}
    if not xl and own.get("clip_sample"):
        changes["clip_sample"] = False
    if not xl and "steps_offset" in own and own.get("timestep_spacing", "leading") == "leading":  # or it has no effect
        changes["steps_offset"] = 1
    return kind.from_config(config, **changes)


def _own_pad(files: ModelFiles, default: int) -> int:
    if not files.has("tokenizer/tokenizer_config.json"):
        return default
    import transformers

    return transformers.CLIPTokenizer.from_pretrained(files.name, subfolder="tokenizer").pad_token_id


def require_supported(files: ModelFiles, unet: Any, vae: Any) -> None:
    kind, config = files.config("model_index.json").get("_class_name", _PIPELINES[0]), unet.config
    features = {
        f"the pipeline {kind}": kind not in _PIPELINES,
        "a UNet that takes its guidance as an input, as LCM's does": config.time_cond_proj_dim is not None,
        "a UNet that reads a mask or a picture too": config.in_channels != vae.config.latent_channels,
        "a UNet that reads a class or a picture's embedding": bool(unet.class_embedding or unet.encoder_hid_proj),
        f"the addition_embed_type {config.addition_embed_type}": config.addition_embed_type not in (None, "text_time"),
        f"the sample_size {config.sample_size}": not config.sample_size or np.ptp(config.sample_size) > 0,
        "an autoencoder with latents_mean and latents_std": bool(vae.config.latents_mean and vae.config.latents_std),
    }
    if found := [feature for feature, present in features.items() if present]:
        raise InputError(f"the generator {files.name} has {' and '.join(found)}, which cig-audit does not follow")


@torch.no_grad()
def require_same_text_encoders(files: ModelFiles, pipeline: Pipeline) -> None:
    """We condition with the prompt models' towers, so any that the folder brings must be the same."""
    for position, subfolder in enumerate(_TEXT_ENCODERS):
        if not (config := files.config(f"{subfolder}/config.json")):
            continue
        with refusing(f"could not compare the {subfolder} of {files.name} with the prompt model"):
            same = position < len(pipeline.inverters) and _is_same(files.name, subfolder, config, pipeline, position)
        if not same or config.get("use_attention_mask"):
            raise InputError(
                f"the generator {files.name} has its own {subfolder}/, which is not the text tower of its prompt "
                "model. Give the CLIP model that has that tower as --prompt-model, with its --prompt-inversion"
            )


def _is_same(path: str, subfolder: str, config: dict[str, Any], pipeline: Pipeline, position: int) -> bool:
    import transformers

    from cig_core.models.encoders.transformers_models import load_whole

    projects = config.get("architectures") == ["CLIPTextModelWithProjection"]
    kind = transformers.CLIPTextModelWithProjection if projects else transformers.CLIPTextModel
    tower = OpenClipTower(tower_of(pipeline.inverters[position]).encoder.in_float32())
    prompts = tower.prompts(["is red, and has long sleeves"], pad=pipeline.pad)
    ours = tower.states(prompts)
    theirs = load_whole(kind, path, torch.float32, subfolder)(prompts.tokens.cpu(), output_hidden_states=True)
    pairs = [(ours.penultimate, theirs.hidden_states[-2])] if pipeline.xl else [(ours.last, theirs.last_hidden_state)]
    if pipeline.xl and projects:
        pairs.append((ours.pooled, theirs.text_embeds))
    return all(agree(*pair, _LARGEST_ROUNDING) for pair in pairs)
