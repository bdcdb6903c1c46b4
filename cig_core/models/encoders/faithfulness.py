"""Compares an encoder, as it loads, with its library's own preprocessing and model.

A certificate for a slightly different model would be a false one, so any difference is a refusal.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from cig_core.errors import InputError, refusing
from cig_core.models.encoders.base import Encoder

PROBE_TEXT = "a photo of two dogs on a red sofa"

_PROBE_SIZES = ((301, 230), (413, 300), (131, 640), (97, 45), (500, 499))  # wide, tall, small, with uneven margins
_LEVEL_TOLERANCE = 0.5  # of the 255 levels of a pixel
_DIRECTION_TOLERANCE = 1e-3  # between unit vectors
_REMEDY = "Wrap it in a --retriever, with its own `preprocess`"


@dataclass(frozen=True)
class Embeddings:
    image: Tensor  # (1, d)
    text: Tensor | None = None  # of PROBE_TEXT


@dataclass(frozen=True)
class Reference:
    """The library's own way from a picture to its embedding."""

    processor: str  # names the preprocessing and its unusual settings, for an error
    pixels: Callable[[Image.Image], Tensor]  # (3, H, W), as the network takes it
    embed: Callable[[Tensor], Embeddings]  # of (1, 3, H, W)


def probe_picture(width: int, height: int) -> Image.Image:
    """Coloured patches under fine grain, so that a shift, another filter or another order of channels shows."""
    generator = np.random.Generator(np.random.Philox(0))
    patches = Image.fromarray(generator.integers(192, size=(7, 9, 3), dtype=np.uint8)).resize((width, height))
    grain = generator.integers(64, size=(height, width, 3))
    return Image.fromarray((np.asarray(patches) + grain).clip(0, 255).astype(np.uint8))


@torch.no_grad()
def require_faithful(name: str, encoder: Encoder, reference: Reference) -> None:
    encoder, pictures = encoder.in_float32(), [probe_picture(*size) for size in _PROBE_SIZES]
    with refusing(f"{name} could not embed a picture"):
        for picture in pictures:
            _require_same_pixels(name, encoder, reference, picture)
        theirs = reference.embed(reference.pixels(pictures[0])[None].to(encoder.device))
        ours = encoder.encode_image(encoder.preprocessing(pictures[0])[None].to(encoder.device))
        _require_same_direction(name, "picture", ours, theirs.image)
        if theirs.text is not None:
            _require_same_direction(name, "text", encoder.encode_text([PROBE_TEXT]), theirs.text)


def _require_same_pixels(name: str, encoder: Encoder, reference: Reference, picture: Image.Image) -> None:
    ours, theirs = encoder.preprocessing(picture), reference.pixels(picture)
    if ours.shape != theirs.shape:
        raise InputError(
            f"{name}: {reference.processor} turns a {picture.width} × {picture.height} picture into an input of shape "
            f"{tuple(theirs.shape)}; only square inputs of one size are supported. {_REMEDY}"
        )
    levels = 255 * float((theirs * encoder.std.cpu() + encoder.mean.cpu() - ours).abs().max())
    if not levels <= _LEVEL_TOLERANCE:
        raise InputError(
            f"{name}: {reference.processor} does something that cig-audit cannot follow: its pixels differ from ours "
            f"({encoder.preprocessing.in_words()}) by up to {levels:.0f} levels. {_REMEDY}"
        )


def _require_same_direction(name: str, what: str, ours: Tensor, theirs: Tensor) -> None:
    if ours.ndim != 2 or ours.shape != theirs.shape:
        raise InputError(f"{name} gives {tuple(theirs.shape[1:])} numbers for a {what}, not one vector. {_REMEDY}")
    first, second = (F.normalize(each.double(), eps=1e-300) for each in (ours, theirs))
    distance = float((first - second).norm())
    if not distance <= _DIRECTION_TOLERANCE:
        raise InputError(
            f"{name}: our embedding of a {what} differs from its library's own (by {distance:.2g}, as unit vectors), "
            f"so the audit would be of another model. It may be random, or have NaN in its weights. {_REMEDY}"
        )
