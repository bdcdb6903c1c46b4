"""From a ModelSpec to a model. Heavy libraries are imported only by the branch that needs them."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from cig_core.demo import FILES
from cig_core.errors import InputError
from cig_core.models.composers.simple import ImageOnly, Sum, TextOnly
from cig_core.models.encoders import load_encoder
from cig_core.models.encoders.base import Encoder
from cig_core.retriever import Embedder, Model
from cig_core.spec import PREPROCESSING_FLAGS, ModelSpec

if TYPE_CHECKING:
    from cig_core.models.generator.pipeline import Pipeline
    from cig_core.models.inversion.inverter import Inverter

_FULL_GRADIENT_STEPS = 8


def load_model(spec: ModelSpec) -> Model:
    return Parts(spec).model()


def choose_device(name: str) -> torch.device:
    try:
        device = torch.device(name if name != "auto" else "cuda" if torch.cuda.is_available() else "cpu")
    except RuntimeError as error:
        raise InputError(f'unknown device "{name}"; use cpu, cuda or cuda:N') from error
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"device {name} is not supported, since the bounds need float64; use cpu or cuda")
    if device.type == "cuda":
        if (device.index or 0) >= torch.cuda.device_count():
            raise InputError(f"device {name} was asked for, but torch sees {torch.cuda.device_count()} GPUs")
        torch.backends.cudnn.allow_tf32 = False  # "float32" must mean it, since precision is part of h
    return device


class Parts:
    """The parts that a spec names, each loaded once."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec, self.device = spec, choose_device(spec.device)

    def model(self) -> Model:
        spec = self.spec
        with_cig = spec.composer in ("cig", "cig-frozen")
        if spec.retriever:
            from cig_core.connectors.plugins import load_plugin

            model: Model = load_plugin(spec.retriever, self.device)
        else:
            name = spec.base if with_cig else spec.composer or ("sum" if self.encoder.reads_text else "image")
            model = _COMPOSERS[name](self)
        if with_cig:
            model = self._with_cig(model)
        model.pixels = spec.pixels or model.pixels
        return model

    @cached_property
    def encoder(self) -> Encoder:
        spec = self.spec
        choices = (spec.precision, spec.image_size, spec.pooling, spec.onnx_output)
        encoder = load_encoder(spec.model, spec.pretrained, self.device, *choices)
        _apply_preprocessing_flags(spec, encoder)
        return encoder

    @cached_property
    def inverter(self) -> "Inverter":
        weights = self.spec.inversion_weights or (
            FILES / "inversion.safetensors" if self.spec.model == "demo" else None
        )
        if weights is None:
            raise InputError("textual inversion needs --inversion-weights: a SEARLE, LinCIR or Pic2Word checkpoint")
        return _inverter(self.encoder, weights)

    @cached_property
    def pipeline(self) -> "Pipeline":
        from cig_core.models.generator.presets import load_pipeline, preset_of

        spec = self.spec
        names = spec.prompt_model or preset_of(spec).prompt_models
        own = {spec.model, f"{spec.model}@{spec.pretrained or 'openai'}"}
        if not spec.prompt_inversion and len(names) == 1 and names[0] in own:
            return load_pipeline(spec, [self.inverter])
        files = spec.prompt_inversion or ((FILES / "inversion.safetensors",) if names == ("demo",) else ())
        if len(files) != len(names):
            raise InputError(f"the generator needs one --prompt-inversion for each of: {', '.join(names)}")
        inverters = []
        for name, file in zip(names, files, strict=True):
            model, _, weights = name.partition("@")
            inverters.append(_inverter(load_encoder(model, weights or None, self.device, spec.precision), file))
        return load_pipeline(spec, inverters)

    def _with_cig(self, base: Model) -> Model:
        from cig_core.models.composers.cig import Cig

        if not isinstance(base, Embedder):
            raise InputError("CIG adds to a query vector, and this retriever returns only ranked ids")
        spec = self.spec
        pipeline = None if spec.pseudo_targets else self.pipeline
        short = pipeline is not None and pipeline.steps <= _FULL_GRADIENT_STEPS
        through = spec.generator_gradient == "full" or (spec.generator_gradient == "auto" and short)
        return Cig(base, pipeline, spec.fusion, spec.fusion_weight, spec.composer == "cig-frozen", through)


def _apply_preprocessing_flags(spec: ModelSpec, encoder: Encoder) -> None:
    own = encoder.preprocessing
    encoder.preprocessing = replace(
        own,
        interpolation=spec.image_interpolation or own.interpolation,
        resize_mode=spec.image_resize_mode or own.resize_mode,
        crop_share=spec.image_crop_share or own.crop_share,
    )
    own_mean, own_std = encoder.mean.flatten().tolist(), encoder.std.flatten().tolist()
    encoder.set_normalisation(spec.image_mean or own_mean, spec.image_std or own_std)
    if given := [name for name in PREPROCESSING_FLAGS if getattr(spec, name)]:
        encoder.facts["set by hand"] = ", ".join(name.removeprefix("image_").replace("_", " ") for name in given)


def _inverter(encoder: Encoder, weights: Path) -> "Inverter":
    from cig_core.models.inversion.inverter import Inverter

    return Inverter.load(encoder, weights)


def _inversion(parts: Parts) -> Model:
    from cig_core.models.composers.inversion import Inversion

    return Inversion(parts.inverter, parts.spec.inversion)


def _gme(parts: Parts) -> Model:
    from cig_core.models.composers.gme import Gme

    spec = parts.spec
    return Gme(spec.model, spec.instruction, spec.image_size, parts.device, spec.precision)


def _cirevl(parts: Parts) -> Model:
    from cig_core.models.composers.cirevl import Cirevl

    return Cirevl(parts.encoder, parts.spec.captioner, parts.spec.rewriter)


_COMPOSERS: dict[str, Callable[[Parts], Model]] = {
    "image": lambda parts: ImageOnly(parts.encoder),
    "text": lambda parts: TextOnly(parts.encoder),
    "sum": lambda parts: Sum(parts.encoder, parts.spec.text_weight),
    "inversion": _inversion,
    "gme": _gme,
    "cirevl": _cirevl,
}
