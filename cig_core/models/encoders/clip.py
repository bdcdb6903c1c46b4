"""open_clip models."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import open_clip
import torch
from torch import Tensor

from cig_core.data.preprocessing import Preprocessing
from cig_core.errors import InputError, did_you_mean
from cig_core.models.encoders.base import Encoder
from cig_core.models.encoders.shortcuts import VisionShortcut, if_faithful


class ClipEncoder(Encoder):
    reads_text = True

    def __init__(self, model: Any, tokenizer: Any, device: torch.device, precision: str = "float32") -> None:
        config = open_clip.get_model_preprocess_cfg(model)
        size = model.visual.image_size
        height, width = (size, size) if isinstance(size, int) else size
        if height != width:
            raise InputError(f"the model takes {height}×{width} images; only square inputs are supported")
        preprocessing = Preprocessing(height, config["resize_mode"], config["interpolation"])
        super().__init__(model, model.encode_image, preprocessing, config["mean"], config["std"], device, precision)
        self.model, self.tokenizer = model, tokenizer
        self.shortcut = self._shortcut()

    def _shortcut(self) -> VisionShortcut | None:
        size = self.preprocessing.size
        probe = torch.randn(1, 3, size, size, generator=torch.Generator().manual_seed(0)).to(self.device)
        make = partial(VisionShortcut, self.model.visual, self.dtype)
        return if_faithful(make, lambda shortcut: shortcut(probe), self.model.encode_image(probe), self.dtype)

    def _encode(self, normalised: Tensor) -> Tensor:
        return self.shortcut(normalised) if self.shortcut else super()._encode(normalised)

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        super().load_weights(weights)
        self.shortcut = self._shortcut()

    def encode_text(self, texts: Sequence[str]) -> Tensor:
        with self.autocast():
            return self.model.encode_text(self.tokenizer(list(texts)).to(self.device)).float()

    def truncates(self, text: str) -> bool:
        known = isinstance(self.tokenizer, open_clip.SimpleTokenizer)
        return known and len(self.tokenizer.encode(text)) + 2 > self.tokenizer.context_length


def load(name: str, pretrained: str | None, size: int | None, device: torch.device, precision: str) -> ClipEncoder:
    """`name` is built in, "hf-hub:ID" or "local-dir:PATH". `pretrained` is a tag, a checkpoint file or "random"."""
    quick_gelu = False
    if name.startswith(("hf-hub:", "local-dir:")):
        if pretrained not in (None, "random"):
            raise InputError(f"{name} carries its own weights; leave out --pretrained")
    else:
        name = name.replace("/", "-")
        if name not in open_clip.list_models():
            raise InputError(f'unknown model "{name}"{did_you_mean(name, open_clip.list_models())}')
        tags = open_clip.list_pretrained_tags_by_model(name)
        pretrained = pretrained or ("openai" if "openai" in tags else None)
        if pretrained in tags:
            quick_gelu = open_clip.get_pretrained_cfg(name, pretrained).get("quick_gelu", False)
        elif pretrained != "random" and not (pretrained and Path(pretrained).is_file()):
            given = f'"{pretrained}" is neither a tag nor a file' if pretrained else "it needs --pretrained"
            raise InputError(f"model {name}: {given}. Its tags: {', '.join(tags) or 'none'}")
    random = pretrained == "random"
    logging.getLogger("open_clip").setLevel(logging.CRITICAL)  # what it logs, we raise
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = open_clip.create_model(
                name,
                None if random else pretrained,
                load_weights=not random,
                require_pretrained=not random,  # or it would only warn
                pretrained_text=False,
                force_quick_gelu=quick_gelu,
                force_image_size=size,
                weights_only=True,
            )
        tokenizer = open_clip.get_tokenizer(name)
    except Exception as error:  # open_clip raises many types for a failed download or a wrong checkpoint
        raise InputError(f"could not load the model {name} ({pretrained or 'its own weights'}): {error}") from error
    return ClipEncoder(model, tokenizer, device, precision)
