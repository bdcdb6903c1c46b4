"""The published pipelines and their settings, and the loading of one."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from torch import Tensor

from cig_core.demo import FILES
from cig_core.errors import InputError, refusing
from cig_core.models.checkpoints import load_diffusers_model
from cig_core.models.generator import Pipeline, tower_of
from cig_core.models.inversion.inverter import Inverter
from cig_core.models.inversion.open_clip_tower import OpenClipTower
from cig_core.registry import ModelFiles
from cig_core.spec import ModelSpec

_L, _G = "ViT-L-14@openai", "ViT-bigG-14@laion2b_s39b_b160k"
_END_TOKEN = 49407
_PIPELINES = ("StableDiffusionPipeline", "StableDiffusionXLPipeline")
_TEXT_ENCODERS = ("text_encoder", "text_encoder_2")
_LARGEST_ROUNDING = 1e-2  # of a token's state. Published folders often hold their weights in float16


@dataclass(frozen=True)
class GeneratorDefaults:
    path: str
    prompt_models: tuple[str, ...]
    steps: int
    guidance: float
    pad: int  # SD 1.5's tokenizer pads with the end token; CIG's release pads SDXL's prompts with 0
    largest_size: int = 512  # CIG samples SDXL at 512 too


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
        size=min(defaults.largest_size, size),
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
    own = tower_of(pipeline.inverters[position])
    tower = OpenClipTower(own.encoder.in_float32(), own.model, own.tokenizer)
    prompts = tower.prompts(["is red, and has long sleeves"], pad=pipeline.pad)
    ours = tower.states(prompts, tower.tower.token_embedding(prompts.tokens[:, prompts.slot]))
    theirs = load_whole(kind, path, torch.float32, subfolder)(prompts.tokens.cpu(), output_hidden_states=True)
    if not pipeline.xl:
        return _agree(ours.last, theirs.last_hidden_state)
    return _agree(ours.penultimate, theirs.hidden_states[-2]) and (not projects or _agree(ours.pooled, theirs[0]))


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    if ours.shape != theirs.shape:
        return False
    return bool(((ours.cpu() - theirs).norm(dim=-1) <= _LARGEST_ROUNDING * theirs.norm(dim=-1)).all())
