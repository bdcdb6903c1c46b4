"""From a ModelSpec to a model. Its loaders are in the registry."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import torch

from cig_core import registry
from cig_core.connectors.plugins import load_plugin
from cig_core.connectors.service import Service
from cig_core.demo import FILES
from cig_core.errors import InputError
from cig_core.models.encoders import Encoder, load_encoder
from cig_core.models.inversion import Inverter
from cig_core.retriever import Model
from cig_core.spec import PREPROCESSING_FLAGS, ModelSpec

if TYPE_CHECKING:  # it imports diffusers, which takes seconds
    from cig_core.models.generator import Pipeline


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
        torch.backends.cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")  # "float32" must mean it, since precision is part of h
    return device


@contextmanager
def usual_torch_modes() -> Iterator[None]:
    """Our caller's inference mode would leave the attacks without gradients, and its autocast would round our sums."""
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


class Parts:
    """The parts that a spec names, for a composer's loader to ask for. Each is loaded when it is first asked for."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec, self.device = spec, choose_device(spec.device)
        self.dtype = torch.bfloat16 if spec.precision == "bf16" else torch.float32

    def model(self) -> Model:
        spec = self.spec
        if spec.composer in registry.kinds("wrapper"):
            model = registry.loader_of("wrapper", spec.composer)(self, self._retriever(spec.base))
        else:
            model = self._retriever(spec.composer)
        self._refuse_unused_encoder_flags()
        model.pixels = spec.pixels or model.pixels
        return model

    def _retriever(self, composer: str | None) -> Model:
        if self.spec.service:
            return Service(self.spec.service, self.device)
        if self.spec.retriever:
            return load_plugin(self.spec.retriever, self.device)
        if composer is None:
            composer = "sum" if self.encoder.reads_text or self.encoder.text_problem else "image"
        return registry.loader_of("composer", composer)(self)

    def _refuse_unused_encoder_flags(self) -> None:
        given = [name for name in (*PREPROCESSING_FLAGS, "pooling", "onnx_output") if getattr(self.spec, name)]
        if given and "encoder" not in vars(self):
            flags = ", ".join(f"--{name.replace('_', '-')}" for name in given)
            raise InputError(f"{flags} would have no effect, since this retriever does not use an encoder of --model")

    @cached_property
    def encoder(self) -> Encoder:
        spec = self.spec
        choices = {"size": spec.image_size, "pooling": spec.pooling, "output": spec.onnx_output}
        encoder = load_encoder(spec.model, spec.pretrained, self.device, spec.precision, **choices)
        _apply_preprocessing_flags(spec, encoder)
        return encoder

    @cached_property
    def inverter(self) -> Inverter:
        if self.spec.inversion_weights is None and self.spec.model != "demo":
            raise InputError("textual inversion needs --inversion-weights: a SEARLE, LinCIR or Pic2Word checkpoint")
        return Inverter.load(self.encoder, self.spec.inversion_weights or FILES / "inversion.safetensors")

    @cached_property
    def pipeline(self) -> "Pipeline":
        from cig_core.models.generator import defaults_of, load_pipeline

        spec = self.spec
        names = spec.prompt_model or defaults_of(spec).prompt_models
        own = {spec.model, f"{spec.model}@{spec.pretrained or 'openai'}"}
        if not spec.prompt_inversion and len(names) == 1 and names[0] in own:
            return load_pipeline(spec, [self.inverter])
        files = spec.prompt_inversion or ((FILES / "inversion.safetensors",) if names == ("demo",) else ())
        if len(files) != len(names):
            raise InputError(f"the generator needs one --prompt-inversion for each of: {', '.join(names)}")
        inverters = []
        for name, file in zip(names, files, strict=True):
            model, _, weights = name.partition("@")
            inverters.append(Inverter.load(load_encoder(model, weights or None, self.device, spec.precision), file))
        return load_pipeline(spec, inverters)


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
