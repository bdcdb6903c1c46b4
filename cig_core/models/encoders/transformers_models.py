"""Encoders from transformers, with one tower or two."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor

from cig_core.data.preprocessing import Preprocessing
from cig_core.errors import InputError
from cig_core.models.encoders.base import Encoder


class TwoTowerEncoder(Encoder):
    reads_text = True
    tokenizer: Any

    def encode_text(self, texts: Sequence[str]) -> Tensor:
        tokens = self.tokenizer(list(texts), padding="max_length", truncation=True, return_tensors="pt")
        with self.autocast():
            return self.module.get_text_features(**tokens.to(self.device)).pooler_output.float()

    def truncates(self, text: str) -> bool:
        return len(self.tokenizer(text).input_ids) > self.tokenizer.model_max_length


def load_whole(kind: Any, name: str, dtype: torch.dtype) -> Any:
    """A frozen model with every weight from its checkpoint, where transformers would only warn."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model, info = kind.from_pretrained(name, dtype=dtype, output_loading_info=True, trust_remote_code=False)
    except Exception as error:  # transformers raises many types for an unknown name or a failed download
        raise InputError(f"could not load the transformers model {name}: {error}") from error
    if missing := sorted(key for key in info["missing_keys"] if "pooler" not in key.split(".")):
        raise InputError(f"{name} has no weights for {', '.join(missing[:3])}, which would be left random")
    if info["missing_keys"]:  # a classifier's checkpoint has no pooler
        model.pooler = None
    return model.eval().requires_grad_(False)


def load(name: str, pretrained: str | None, size: int | None, device: torch.device, precision: str) -> Encoder:
    """The embedding is the model's pooled output or, where the checkpoint has no pooler, its class token."""
    if pretrained:
        raise InputError(f"{name} carries its own weights; leave out --pretrained")
    model = load_whole(transformers.AutoModel, name, torch.float32)
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise InputError(f"{name} has no image processor, so it is no image encoder: {error}") from error
    both_towers = hasattr(model, "get_image_features")
    run = model.get_image_features if both_towers else model
    options = (
        {"interpolate_pos_encoding": True}
        if "interpolate_pos_encoding" in inspect.signature(run if both_towers else model.forward).parameters
        else {}
    )

    def forward(pixels: Tensor) -> Tensor:
        output = run(pixel_values=pixels, **options)
        pooled = getattr(output, "pooler_output", None)
        return output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)

    shortest = processor.size.get("shortest_edge")
    resized = shortest or processor.size["height"]
    native = processor.crop_size["height"] if getattr(processor, "do_center_crop", False) else resized
    share = native / resized
    if getattr(processor, "crop_pct", None) and shortest and shortest < 384:  # ConvNeXt's processor, ResNet's too
        share = processor.crop_pct
    interpolation = Image.Resampling(int(processor.resample)).name
    preprocessing = Preprocessing(size or native, "shortest" if shortest else "squash", interpolation, share)
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else ([0.0], [1.0])
    if both_towers:
        encoder = TwoTowerEncoder(model, forward, preprocessing, mean, std, device, precision)
        encoder.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        return encoder
    return Encoder(model, forward, preprocessing, mean, std, device, precision)
