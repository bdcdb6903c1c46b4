"""Image-only encoders from timm."""

from pathlib import Path

import timm
import torch

from cig_core.data.preprocessing import Preprocessing
from cig_core.errors import InputError
from cig_core.models.encoders.base import Encoder


def load(name: str, pretrained: str | None, size: int | None, device: torch.device, precision: str) -> Encoder:
    """`name` is a timm name, a hub id or a folder. The embedding is the pooled feature under the classifier."""
    source = f"local-dir:{name}" if Path(name).is_dir() else f"hf-hub:{name}" if "/" in name else name
    options = {}
    if pretrained not in (None, "random"):
        options["pretrained_cfg_overlay"] = {"file": pretrained}
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = timm.create_model(source, pretrained=pretrained != "random", num_classes=0, **options)
    except Exception as error:  # timm raises many types for an unknown name or a failed download
        raise InputError(f"could not load the timm model {name}: {error}") from error
    config = timm.data.resolve_model_data_config(model)
    if size and hasattr(model, "set_input_size"):
        model.set_input_size(img_size=(size, size))
    mode = "squash" if config["crop_mode"] == "squash" else "shortest"
    preprocessing = Preprocessing(size or config["input_size"][-1], mode, config["interpolation"], config["crop_pct"])
    return Encoder(model, model, preprocessing, config["mean"], config["std"], device, precision)
