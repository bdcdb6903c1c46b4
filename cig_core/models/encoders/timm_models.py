"""Image-only encoders from timm."""

from pathlib import Path
from typing import Any

import timm
import torch

from cig_core.data.preprocessing import Preprocessing
from cig_core.errors import InputError, refusing
from cig_core.models import checkpoints
from cig_core.models.encoders import Encoder, EncoderSpec, require_faithful
from cig_core.registry import ModelFiles

_POOLINGS = {"cls": "token", "mean": "avg", "max": "max"}  # ours, and timm's
_IN_WORDS = {"token": "the class token", "avg": "the mean of the patches", "max": "the maximum over the patches"}
_ENTRIES = ("state_dict_ema", "model_ema", "state_dict", "model", "model_state_dict")  # in timm's order


def load(spec: EncoderSpec) -> Encoder:
    """The name is timm's, a hub id or a folder. The embedding is the pooled feature under the classifier."""
    spec.refuse_any("output")
    with refusing(f"could not load the timm model {spec.name}"), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = _model(spec)
        own_pooling = _pooling(model)
        if spec.pooling:
            _choose_pooling(spec, model)
        config = _data_config(spec, model)
        mode = "squash" if config["crop_mode"] == "squash" else "shortest"
        preprocessing = Preprocessing(config["input_size"][-1], mode, config["interpolation"], config["crop_pct"])
        encoder = Encoder(spec, model, preprocessing, config["mean"], config["std"])
        transform = timm.data.create_transform(**config)
        require_faithful(spec.name, encoder, f'its transform (crop_mode "{config["crop_mode"]}")', transform)
    pooling = _pooling(model)
    encoder.variant = "" if pooling == own_pooling else pooling
    encoder.facts = {"library": "timm", "pooling": _IN_WORDS.get(pooling, pooling)}
    if spec.pretrained not in (None, "random"):
        published = ".".join(filter(None, (model.pretrained_cfg.get(key) for key in ("architecture", "tag"))))
        encoder.facts["preprocessing from"] = f"timm's entry for {published}, since a checkpoint does not record it"
    return encoder


def _model(spec: EncoderSpec) -> Any:
    """timm checks a checkpoint's keys only when the classifier is kept. So we load with it, and then leave it out."""
    files, source, options = ModelFiles(spec.name), spec.name, {}
    if files.is_folder or files.is_hub_id:
        source = f"local-dir:{spec.name}" if files.is_folder else f"hf-hub:{spec.name}"
        if spec.pretrained not in (None, "random"):
            raise InputError(f"{spec.name} carries its own weights; give the architecture as --model timm:NAME")
        if pooling := files.config("config.json").get("global_pool"):  # timm saves this, but does not read it
            options["global_pool"] = pooling
    if spec.pretrained == "random":
        return timm.create_model(source, num_classes=0, **options)
    if spec.pretrained:
        whole, options = _from_file(source, Path(spec.pretrained), spec.size)
    else:
        whole = timm.create_model(source, pretrained=True, **options)
    model, weights = timm.create_model(source, num_classes=0, **options), whole.state_dict()
    model.load_state_dict({key: weights[key] for key in model.state_dict()})
    return model


def _from_file(name: str, path: Path, size: int | None) -> tuple[Any, dict[str, Any]]:
    """The model with the checkpoint's classifier, and the options of its architecture that the weights give away."""
    options: dict[str, Any] = {}
    if path.suffix == ".npz":  # big_vision's format, which the model reads by itself
        overlay = {"file": str(path), "custom_load": True}
        return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay), options
    weights = checkpoints.weights_in(path, checkpoints.read_checkpoint(path), _ENTRIES)
    if {"cls_token", "fc_norm.weight"} <= weights.keys():  # a ViT normalises after pooling only when it averages
        options["global_pool"] = "avg"
    usual = timm.create_model(name, **options)
    classifier = timm.layers.to_2tuple(usual.pretrained_cfg["classifier"])[0]
    classes = len(weights.get(f"{classifier}.weight", ()))
    saved, own = weights.get("pos_embed"), getattr(usual, "pos_embed", None)
    if size and saved is not None and own is not None and saved.shape != own.shape:
        options["img_size"] = size
    empty = timm.create_model(name, num_classes=classes, **options)
    checkpoints.require_same_sizes(path, weights, empty)
    overlay = {"state_dict": dict(weights), "num_classes": classes, "label_offset": 0}
    try:  # by timm, which also converts the layouts of the models' first publishers
        return timm.create_model(name, True, pretrained_cfg_overlay=overlay, num_classes=classes, **options), options
    except (RuntimeError, KeyError):
        expected = empty.state_dict().keys()
        checkpoints.require_exact_fit(path, expected - weights.keys(), weights.keys() - expected)
        raise


def _pooling(model: Any) -> str:
    """timm's name for it. A transformer keeps the name, and a convolutional network a layer, perhaps in its head."""
    pool = getattr(model, "global_pool", None) or getattr(getattr(model, "head", None), "global_pool", None)
    return pool if isinstance(pool, str) else getattr(pool, "pool_type", "the model's own")


def _choose_pooling(spec: EncoderSpec, model: Any) -> None:
    assert spec.pooling
    wanted = _POOLINGS.get(spec.pooling)
    if wanted is None or (wanted == "token" and getattr(model, "cls_token", None) is None):
        raise InputError(f'{spec.name} has no pooling "{spec.pooling}"')
    if wanted != _pooling(model):
        with refusing(f'{spec.name} has no pooling "{spec.pooling}"'):
            model.reset_classifier(0, wanted)


def _data_config(spec: EncoderSpec, model: Any) -> dict[str, Any]:
    config = timm.data.resolve_model_data_config(model)
    channels, height, width = config["input_size"]
    if channels != 3 or (height != width and not spec.size):
        raise InputError(
            f"{spec.name} takes an input of shape {(channels, height, width)}; only square RGB inputs are supported. "
            "Wrap it in a --retriever that resizes to that shape"
        )
    if spec.size:
        config["input_size"] = (3, spec.size, spec.size)
        if hasattr(model, "set_input_size"):
            model.set_input_size(img_size=(spec.size, spec.size))
    return config
