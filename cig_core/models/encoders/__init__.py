"""Finds out which library a model's name belongs to, and loads it there."""

from importlib import import_module
from pathlib import Path

import torch

from cig_core.data.tables import read_json
from cig_core.demo import FILES
from cig_core.errors import InputError
from cig_core.models.encoders.base import Encoder

_LIBRARIES = {"open_clip": "clip", "timm": "timm_models", "transformers": "transformers_models", "onnx": "onnx_models"}


def load_encoder(
    name: str, pretrained: str | None, device: torch.device, precision: str = "float32", size: int | None = None
) -> Encoder:
    library, name = _identify(str(FILES / "clip") if name == "demo" else name)
    module = import_module(f"cig_core.models.encoders.{_LIBRARIES[library]}")
    return module.load(name, pretrained, size, device, precision)


def _identify(name: str) -> tuple[str, str]:
    prefix, _, rest = name.partition(":")
    if prefix in ("timm", "transformers"):
        return prefix, rest
    if name.lower().endswith(".onnx"):
        return "onnx", name
    if Path(name).is_file():
        raise InputError(f"{name} is a checkpoint; give its architecture as --model, and the file as --pretrained")
    if Path(name).is_dir():
        if (Path(name) / "open_clip_config.json").is_file():
            return "open_clip", f"local-dir:{name}"
        config = Path(name) / "config.json"
        if not config.is_file():
            raise InputError(f"{name}: has neither open_clip_config.json nor config.json")
    elif prefix in ("hf-hub", "local-dir") or "/" not in name or name.startswith("ViT-"):
        return "open_clip", name
    elif _from_hub(name, "open_clip_config.json"):
        return "open_clip", f"hf-hub:{name}"
    elif found := _from_hub(name, "config.json"):
        config = found
    else:
        raise InputError(f'model "{name}" is not a folder, and the Hugging Face hub did not give it; check the name')
    return ("transformers" if "model_type" in read_json(config) else "timm"), name


def _from_hub(repository: str, file: str) -> Path | None:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, file))
    except Exception:  # absent, refused or offline: each has its own type
        return None
