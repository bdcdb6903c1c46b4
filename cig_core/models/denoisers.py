"""Denoisers that stand between the noise and a retriever that was not trained for it. They are part of h."""

import inspect
from typing import Protocol

import torch
from torch import Tensor, nn

from cig_core import factories, registry
from cig_core.digests import digest
from cig_core.errors import InputError, QueryError


class Denoiser(Protocol):
    @property
    def digest(self) -> str: ...

    def __call__(self, images: Tensor, sigma: float) -> Tensor: ...


def load_denoiser(spec: str, device: torch.device) -> Denoiser:
    """`spec` is a factory, as for a retriever, or "diffusers:" and a folder or hub id."""
    loader, name = registry.identify("denoiser", spec)
    return loader(name, device) if loader else Own(spec, device)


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
