"""The published pipelines and their settings, and the loading of one."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch

from cig_core.demo import FILES
from cig_core.errors import InputError
from cig_core.models.generator.pipeline import Pipeline
from cig_core.models.inversion.inverter import Inverter
from cig_core.spec import ModelSpec

_L, _G = "ViT-L-14@openai", "ViT-bigG-14@laion2b_s39b_b160k"
_END_TOKEN = 49407


@dataclass(frozen=True)
class Preset:
    path: str
    prompt_models: tuple[str, ...]
    steps: int
    guidance: float
    pad: int  # SD 1.5's tokenizer pads with the end token; CIG's release pads SDXL's prompts with 0
    largest_size: int = 512  # CIG samples SDXL at 512 too


PRESETS = {
    "sd15": Preset("stable-diffusion-v1-5/stable-diffusion-v1-5", (_L,), 50, 7.5, _END_TOKEN),
    "sdxl": Preset("stabilityai/stable-diffusion-xl-base-1.0", (_L, _G), 50, 5.0, 0),
    "sdxl-turbo": Preset("stabilityai/sdxl-turbo", (_L, _G), 1, 0.0, 0),
    "demo": Preset(str(FILES / "generator"), ("demo",), 4, 0.0, 0),
}


def preset_of(spec: ModelSpec) -> Preset:
    return PRESETS[spec.generator or ("demo" if spec.model == "demo" else "sdxl-turbo")]


def load_pipeline(spec: ModelSpec, inverters: Sequence[Inverter]) -> Pipeline:
    preset = preset_of(spec)
    path = spec.generator_path or preset.path
    diffusers.utils.logging.disable_progress_bar()
    unet_source: tuple[Any, str | None] = (path, "unet")
    if spec.unet:
        if not spec.unet.is_dir():
            raise InputError(f"{spec.unet}: no such folder")
        unet_source = (spec.unet, "unet" if (spec.unet / "unet").is_dir() else None)
    try:
        unet = _component(diffusers.UNet2DConditionModel, *unet_source)
        vae = _component(diffusers.AutoencoderKL, path, "vae")
        config = diffusers.DDIMScheduler.load_config(path, subfolder="scheduler")
        scheduler = getattr(diffusers, config["_class_name"]).from_config(config)
    except Exception as error:  # diffusers raises many types for a failed download or a wrong folder
        raise InputError(f"could not load the generator {spec.unet or path}: {error}") from error
    size = min(preset.largest_size, unet.config.sample_size * 2 ** (len(vae.config.block_out_channels) - 1))
    guidance = preset.guidance if spec.guidance is None else spec.guidance
    return Pipeline(unet, vae, scheduler, inverters, size, spec.generator_steps or preset.steps, guidance, preset.pad)


def _component(kind: Any, path: str | Path, subfolder: str | None) -> Any:
    model, info = kind.from_pretrained(
        path, subfolder=subfolder, dtype=torch.float32, use_safetensors=True, output_loading_info=True
    )
    if info["missing_keys"]:
        raise ValueError(f"it has no weights for {', '.join(sorted(info['missing_keys'])[:3])}")
    return model
