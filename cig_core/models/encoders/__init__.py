"""Finds out which library a model's name belongs to, and loads it there."""

from pathlib import Path

import torch

from cig_core import registry
from cig_core.demo import FILES
from cig_core.errors import InputError
from cig_core.models.encoders.base import Encoder, EncoderSpec


def load_encoder(
    name: str,
    pretrained: str | None,
    device: torch.device,
    precision: str = "float32",
    size: int | None = None,
    pooling: str | None = None,
    output: str | None = None,
) -> Encoder:
    loader, name = registry.identify("encoder", str(FILES / "clip") if name == "demo" else name)
    if Path(name).is_file() and (loader is None or loader.kind == "open_clip"):  # it claims any bare name
        raise InputError(f"{name} is a checkpoint; give its architecture as --model, and the file as --pretrained")
    if loader is None and Path(name).is_dir():
        raise InputError(f"{name}: has neither open_clip_config.json nor a config.json of timm or transformers")
    if loader is None:
        raise InputError(f'model "{name}" is not a folder, and the Hugging Face hub did not give it; check the name')
    return loader(EncoderSpec(name, device, pretrained, precision, size, pooling, output))
