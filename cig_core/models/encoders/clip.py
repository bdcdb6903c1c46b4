"""open_clip models."""

import logging
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import open_clip
import torch
from open_clip.transform import PreprocessCfg, image_transform_v2, merge_preprocess_dict
from torch import Tensor

from cig_core.data.preprocessing import Preprocessing
from cig_core.errors import InputError, did_you_mean, refusing
from cig_core.models import checkpoints
from cig_core.models.encoders import PROBE_TEXT, Embeddings, Encoder, EncoderSpec, Reference, require_faithful
from cig_core.models.encoders.clip_text import OpenClipTower

_OPENAIS_MARKS = {"input_resolution", "context_length", "vocab_size"}  # numbers among the weights of its archives
_IMAGE_POSITIONS = ("visual.positional_embedding",)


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
        self.model = model
        self.tokenizer = tokenizer

    def encode_text(self, texts: Sequence[str]) -> Tensor:
        with self.autocast(), self.tuned():
            return self.model.encode_text(self.tokenizer(list(texts)).to(self.device)).float()

    def text_tower(self) -> OpenClipTower:
        return OpenClipTower(self, self.model, self.tokenizer)

    def truncates(self, text: str) -> bool:
        known = isinstance(self.tokenizer, open_clip.SimpleTokenizer)
        return known and len(self.tokenizer.encode(text)) + 2 > self.tokenizer.context_length


def load(spec: EncoderSpec) -> ClipEncoder:
    """The name is built in, a folder or a hub id. `pretrained` is a tag, a checkpoint file or "random"."""
    spec.refuse_any("pooling", "output")
    logging.getLogger("open_clip").setLevel(logging.CRITICAL)  # what it logs, we raise
    name = _library_name(spec.name)
    weights = _weights(name, spec.pretrained)
    with refusing(f"could not load the model {name} ({weights or 'its own weights'})"):
        if isinstance(weights, Path):
            model = _from_file(name, weights, spec.size)
        elif weights == "random":
            model = _create(name, spec.size, load_weights=False)
        else:
            quick_gelu = bool(weights) and open_clip.get_pretrained_cfg(name, weights).get("quick_gelu", False)
            model = _create(name, spec.size, pretrained=weights, require_pretrained=True, force_quick_gelu=quick_gelu)
        encoder = ClipEncoder(model, open_clip.get_tokenizer(name), spec.device, spec.precision)
        require_faithful(spec.name, encoder, _reference(encoder))
    quick = any(type(layer).__name__ == "QuickGELU" for layer in model.modules())
    encoder.facts = {
        "library": "open_clip",
        "activation": "QuickGELU" if quick else "the architecture's, not QuickGELU",
    }
    if isinstance(weights, Path) and ":" not in name:
        encoder.facts["preprocessing from"] = f"the published weights of {name}, since a checkpoint does not record it"
    return encoder


def _library_name(name: str) -> str:
    if name.startswith(("hf-hub:", "local-dir:")):
        return name
    if Path(name).is_dir():
        return f"local-dir:{name}"
    if "/" in name and not name.startswith("ViT-"):
        return f"hf-hub:{name}"
    name = name.replace("/", "-")
    if name not in open_clip.list_models():
        raise InputError(f'unknown model "{name}"{did_you_mean(name, open_clip.list_models())}')
    return name


def _weights(name: str, pretrained: str | None) -> Path | str | None:
    """A file, a tag, "random", or None for what open_clip finds under the name."""
    if pretrained == "random":
        return pretrained
    if ":" in name:
        if pretrained:
            raise InputError(f"{name} carries its own weights; leave out --pretrained")
        scheme, _, folder = name.partition(":")
        file = open_clip.factory._find_checkpoint_in_dir(Path(folder)) if scheme == "local-dir" else None
        return Path(file) if file else None
    tags = open_clip.list_pretrained_tags_by_model(name)
    if (pretrained or "openai") in tags:
        return pretrained or "openai"
    if pretrained and Path(pretrained).is_file():
        return Path(pretrained)
    given = f'"{pretrained}" is neither a tag nor a file' if pretrained else "it needs --pretrained"
    raise InputError(f"model {name}: {given}. Its tags: {', '.join(tags) or 'none'}")


def _create(name: str, size: int | None, **options: Any) -> Any:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return open_clip.create_model(name, pretrained_text=False, force_image_size=size, weights_only=True, **options)


def _from_file(name: str, path: Path, size: int | None) -> Any:
    create = partial(_create, name, size, load_weights=False, force_preprocess_cfg=_published_preprocessing(name))
    if path.suffix in (".npz", ".npy"):  # big_vision's format
        model = create()
        open_clip.load_checkpoint(model, str(path))
        return model
    saved = checkpoints.read_checkpoint(path)
    weights = checkpoints.weights_in(path, saved, ("state_dict", "model", "model_state_dict"))
    model = create(force_quick_gelu=weights.keys() >= _OPENAIS_MARKS)
    weights = {key: value for key, value in weights.items() if key not in _OPENAIS_MARKS}
    checkpoints.require_same_sizes(path, weights, model, except_for=_IMAGE_POSITIONS if size else ())
    if weights.keys() == saved.keys():
        misfit = open_clip.load_checkpoint(model, str(path), strict=False)
    else:  # open_clip converts other layouts as it loads, and loads only from a file
        with tempfile.TemporaryDirectory() as folder:
            torch.save(weights, plain := Path(folder, "weights.pt"))
            misfit = open_clip.load_checkpoint(model, str(plain), strict=False)
    computed = {key for key, _ in model.named_buffers()}  # TorchScript saves these too, such as the causal mask
    checkpoints.require_exact_fit(path, misfit.missing_keys, set(misfit.unexpected_keys) - computed)
    return model


def _published_preprocessing(name: str) -> dict[str, Any]:
    """A file does not say how its pictures were prepared, and open_clip would take OpenAI's way for any model. We take
    it only where some published weights of this architecture do, and otherwise the commonest way among them."""
    default, tags = asdict(PreprocessCfg()), open_clip.list_pretrained_tags_by_model(name)
    published = [merge_preprocess_dict(default, open_clip.get_pretrained_cfg(name, tag)) for tag in tags]
    if not published or default in published:
        return {}
    return max(published, key=published.count) | {"size": None}


def _reference(encoder: ClipEncoder) -> Reference:
    model, config = encoder.model, PreprocessCfg(**open_clip.get_model_preprocess_cfg(encoder.model))

    def embed(pixels: Tensor) -> Embeddings:
        tokens = encoder.tokenizer([PROBE_TEXT]).to(encoder.device)
        return Embeddings(model.encode_image(pixels), model.encode_text(tokens))

    settings = f"{config.resize_mode}, {config.interpolation}, fill_color {config.fill_color}"
    return Reference(f"its open_clip transform ({settings})", image_transform_v2(config, is_train=False), embed)
