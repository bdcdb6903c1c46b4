"""Denoisers that stand between the noise and a retriever that was not trained for it. They are part of h."""

import inspect
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from cig_core import factories, registry
from cig_core.data.preprocessing import resized
from cig_core.digests import digest, module_digest
from cig_core.errors import InputError, QueryError, refusing
from cig_core.models.checkpoints import load_diffusers_model
from cig_core.registry import ModelFiles


class Denoiser(Protocol):
    @property
    def digest(self) -> str: ...

    def __call__(self, images: Tensor, sigma: float) -> Tensor: ...


def load_denoiser(spec: str, device: torch.device) -> Denoiser:
    """`spec` is a factory, as for a retriever, or "diffusers:" and a folder or hub id."""
    loader, files = registry.identify("denoiser", spec)
    return loader(files.name, device) if loader else Own(spec, device)


class Own:
    """Any module or function of the images, and of `sigma` too if it has a parameter of that name."""

    def __init__(self, spec: str, device: torch.device) -> None:
        self.spec = spec
        self.own, source_digest = factories.make(spec)
        if not callable(self.own):
            raise InputError(f"{spec} made a {type(self.own).__name__}, which cannot be called on images")
        factories.require_eval_mode(self.own, spec)
        function = self.own.to(device).forward if isinstance(self.own, nn.Module) else self.own
        self.takes_sigma = "sigma" in inspect.signature(function).parameters
        self.digest = digest(source_digest, factories.holdings_digest(self.own))

    def __call__(self, images: Tensor, sigma: float) -> Tensor:
        with factories.users_code("the denoiser", self.spec):
            cleaned = self.own(images.clone(), **({"sigma": sigma} if self.takes_sigma else {}))
        if not isinstance(cleaned, Tensor) or cleaned.shape != images.shape:
            raise QueryError(f"the denoiser must return a tensor of its input's shape, {tuple(images.shape)}")
        return cleaned


@dataclass(frozen=True)
class OneStep:
    """Carlini et al. (2023): treat the noisy image as the diffusion step that has as much noise, and take the model's
    estimate of the clean image."""

    unet: Any
    alphas: Tensor  # ᾱ_t
    prediction: str
    digest: str

    def __call__(self, images: Tensor, sigma: float) -> Tensor:
        size = images.shape[-1]
        native = int(np.max(self.unet.config.sample_size or 0))  # one side, a height and a width, or unknown
        levels = ((1 - self.alphas) / self.alphas).sqrt()
        step = int((levels - 2 * sigma).abs().argmin())  # the model's [−1, 1] scale doubles σ
        signal, noise = float(self.alphas[step].sqrt()), float((1 - self.alphas[step]).sqrt())
        x_t = signal * (2 * images - 1)
        if size < native:  # resizing would change the noise that the model expects, so repeat the image instead
            around = torch.arange(native, device=images.device) % size
            x_t = x_t[..., around, :][..., around]
        elif size > native:
            x_t = resized(x_t, size + -size % 2 ** (len(self.unet.config.block_out_channels) - 1))
        output = self.unet(x_t, step).sample[:, :3]  # further channels hold a learned variance
        clean = {
            "epsilon": (x_t - noise * output) / signal,
            "v_prediction": signal * x_t - noise * output,
            "sample": output,
        }[self.prediction]
        clean = clean[..., :size, :size] if size < native else resized(clean, size)
        return (clean.clamp(-1, 1) + 1) / 2


def load(path: str, device: torch.device) -> OneStep:
    import diffusers  # it takes seconds, and every audit imports this module

    diffusers.utils.logging.disable_progress_bar()
    files, problem = ModelFiles(path), f"{path} is not an unconditional diffusion model on RGB pixels"
    index = files.config("model_index.json")
    if others := [name for name, part in index.items() if isinstance(part, list) and name not in ("unet", "scheduler")]:
        raise InputError(f"{problem}: it also has {', '.join(others)}, as a latent or conditional model does")
    with refusing(f"could not load {path} as a pixel-space diffusion model"):
        subfolder = "unet" if files.has("unet/config.json") else None
        if diffusers.UNet2DModel.load_config(path, subfolder=subfolder)["_class_name"] != "UNet2DModel":
            raise InputError(problem)
        unet = load_diffusers_model(diffusers.UNet2DModel, path, subfolder).to(device)
        scheduler = diffusers.DDPMPipeline.from_pretrained(path, unet=unet).scheduler
        alphas, prediction = scheduler.alphas_cumprod, scheduler.config.prediction_type
    if unet.config.in_channels != 3 or unet.class_embedding is not None:
        raise InputError(problem)
    if prediction not in ("epsilon", "v_prediction", "sample"):
        raise InputError(f'{path} predicts "{prediction}"; epsilon, v_prediction and sample are supported')
    return OneStep(unet, alphas, prediction, digest(module_digest(unet), alphas.tolist(), prediction))
