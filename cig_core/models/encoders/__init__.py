"""What every image encoder offers, and what its loader is told."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from cig_core import registry
from cig_core.data.preprocessing import Preprocessing
from cig_core.demo import FILES
from cig_core.digests import digest, module_digest
from cig_core.errors import InputError, refusing
from cig_core.models import kernels

_FLAGS = {"pretrained": "--pretrained", "pooling": "--pooling", "output": "--onnx-output"}
PREFIX = "a photo of"  # begins each prompt that holds a picture as a word
PROBE_TEXT = "a photo of two dogs on a red sofa"

_PROBE_SIZES = ((301, 230), (413, 300), (131, 640), (97, 45), (500, 499))  # wide, tall, small, with uneven margins
_LEVEL_TOLERANCE = 0.5  # of the 255 levels of a pixel
_DIRECTION_TOLERANCE = 1e-3  # between unit vectors
_REMEDY = "Wrap it in a --retriever, with its own `preprocess`"


@dataclass(frozen=True)
class EncoderSpec:
    name: str
    device: torch.device
    pretrained: str | None = None
    precision: str = "float32"
    size: int | None = None
    pooling: str | None = None
    output: str | None = None

    def refuse_any(self, *fields: str) -> None:
        """A loader names the choices that it cannot follow, so that none is ignored."""
        if given := [_FLAGS[field] for field in fields if getattr(self, field) is not None]:
            raise InputError(f"{self.name} has its own weights and output; leave out {' and '.join(given)}")


@dataclass(frozen=True)
class Prompts:
    """One row for all images, or one for each."""

    tokens: Tensor  # (1 or B, context length)
    slot: int  # where the pseudo-word goes. It is found by position, so a "$" or "*" in a caption stays text
    ends: Tensor  # (1 or B,), the position that is pooled
    truncated: bool

    def with_words(self, embedded: Tensor, words: Tensor) -> Tensor:
        """The tokens' embeddings (1 or B, L, width), with each of the B words in its slot."""
        x = embedded.expand(len(words), -1, -1)
        return torch.cat([x[:, : self.slot], words[:, None].to(x.dtype), x[:, self.slot + 1 :]], dim=1)


class TextTower(Protocol):
    width: int  # of a word

    def prompts(self, captions: Sequence[str], joint: str = "that") -> Prompts:
        """Each is "a photo of <word> <joint> <caption>", cut to fit, or "a photo of <word>" for a blank caption."""

    def pooled(self, prompts: Prompts, words: Tensor) -> Tensor:
        """(B, width) -> (B, d), the prompts' embeddings."""

    def embed(self, texts: Sequence[str]) -> Tensor:
        """The embeddings of ordinary texts, with no work spent on padding that cannot change them."""


@dataclass(frozen=True)
class Embeddings:
    image: Tensor  # (1, d)
    text: Tensor | None  # of PROBE_TEXT


class Encoder:
    """A frozen image network behind its normalisation, so that it takes pixels on the [0, 1] scale."""

    reads_text = False
    text_problem = ""  # why its text tower, if it has one, cannot be used

    def __init__(
        self, spec: EncoderSpec, module: Any, preprocessing: Preprocessing, mean: Sequence[float], std: Sequence[float]
    ) -> None:
        self.module = module.eval().requires_grad_(False).to(spec.device)
        self.preprocessing, self.device, self.precision = preprocessing, spec.device, spec.precision
        self.set_normalisation(mean, std)
        self.variant = ""  # tells apart two functions of the same weights, such as two poolings
        self.facts: dict[str, str] = {}  # what the loader settled on, for the report
        self._prefers_onednn = spec.device.type == "cpu" and kernels.prefers_onednn(module)

    def set_normalisation(self, mean: Sequence[float], std: Sequence[float]) -> None:
        self.mean, self.std = (torch.tensor(values, device=self.device).view(-1, 1, 1) for values in (mean, std))
        self._digest: str | None = None

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bf16")

    def tuned(self) -> AbstractContextManager[object]:
        """In bfloat16, torch multiplies through oneDNN by itself."""
        return kernels.OneDnnProducts() if self._prefers_onednn and self.precision == "float32" else nullcontext()

    def normalise(self, images: Tensor) -> Tensor:
        return torch.addcmul(-self.mean / self.std, images, 1 / self.std)

    def encode_image(self, images: Tensor) -> Tensor:
        """(B, 3, S, S) -> (B, d) float32, not normalised."""
        with self.autocast(), self.tuned():
            return self.image_features(self.normalise(images)).float()

    def encode_text(self, texts: Sequence[str]) -> Tensor:
        with self.autocast(), self.tuned():
            return self.text_features(texts).float()

    def image_features(self, pixels: Tensor) -> Tensor:
        """The library's own call, on pixels that are already normalised."""
        return self.module(pixels)

    def text_features(self, texts: Sequence[str]) -> Tensor:
        raise NotImplementedError("this encoder has no text tower")

    def library_embeddings(self, pixels: Tensor) -> Embeddings:
        """The library's own way from (1, 3, H, W) to its embedding, with which ours is compared."""
        return Embeddings(self.image_features(pixels), self.text_features([PROBE_TEXT]) if self.reads_text else None)

    def text_tower(self) -> TextTower:
        """For prompts in which one word is a vector."""
        raise InputError(f"textual inversion needs a text tower: {self.text_problem or 'this model has none'}")

    def truncates(self, text: str) -> bool:
        return False

    def in_float32(self) -> Self:
        """The same weights, run in float32."""
        twin = copy.copy(self)
        twin.precision = "float32"
        return twin

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        self.module.load_state_dict(weights)
        self._digest = None

    def digest(self) -> str:
        if self._digest is None:  # the layers' names tell GELU from QuickGELU, which the weights do not
            layers = [type(layer).__name__ for layer in self.module.modules()]
            parts = [module_digest(self.module), layers, self.mean.tolist(), self.std.tolist()]
            self._digest = digest(*parts, self.variant) if self.variant else digest(*parts)
        return self._digest

    def image_fingerprint(self) -> str:
        """Stored students hold it, so it must not change."""
        return digest(self.digest(), self.preprocessing.size)

    def details(self) -> dict[str, str]:
        mean, std = (", ".join(f"{value:.6g}" for value in each.flatten().tolist()) for each in (self.mean, self.std))
        return self.facts | {"mean": mean, "std": std}


def load_encoder(
    name: str, pretrained: str | None, device: torch.device, precision: str = "float32", **choices: Any
) -> Encoder:
    """`choices` are the further fields of an EncoderSpec."""
    loader, files = registry.identify("encoder", str(FILES / "clip") if name == "demo" else name)
    name = files.name
    if Path(name).is_file() and (loader is None or loader.kind == "open_clip"):  # it claims any bare name
        raise InputError(f"{name} is a checkpoint; give its architecture as --model, and the file as --pretrained")
    if loader is None and files.failures:
        raise InputError(f'model "{name}" is not a folder, and {files.failures[-1]}')
    if loader is None:
        raise InputError(f"{name}: has neither open_clip_config.json nor a config.json of timm or transformers")
    return loader(EncoderSpec(name, device, pretrained, precision, **choices))


def probe_picture(width: int, height: int) -> Image.Image:
    """Coloured patches under fine grain, so that a shift, another filter or another order of channels shows."""
    generator = np.random.Generator(np.random.Philox(0))
    patches = Image.fromarray(generator.integers(192, size=(7, 9, 3), dtype=np.uint8)).resize((width, height))
    grain = generator.integers(64, size=(height, width, 3))
    return Image.fromarray((np.asarray(patches) + grain).clip(0, 255).astype(np.uint8))


@torch.no_grad()
def require_faithful(name: str, encoder: Encoder, processor: str, pixels: Callable[[Image.Image], Tensor]) -> None:
    """A certificate for a model that differs slightly from its library's own would be false, so that is refused.

    `pixels` is the library's preprocessing. `processor` names it and its unusual settings, for an error.
    """
    encoder, pictures = encoder.in_float32(), [probe_picture(*size) for size in _PROBE_SIZES]
    with refusing(f"{name} could not embed a picture"):
        for picture in pictures:
            _require_same_pixels(name, encoder, processor, picture, pixels(picture))
        theirs = encoder.library_embeddings(pixels(pictures[0])[None].to(encoder.device))
        ours = encoder.encode_image(encoder.preprocessing(pictures[0])[None].to(encoder.device))
        _require_same_direction(name, "picture", ours, theirs.image)
        if theirs.text is not None:
            _require_same_direction(name, "text", encoder.encode_text([PROBE_TEXT]), theirs.text)


def _require_same_pixels(name: str, encoder: Encoder, processor: str, picture: Image.Image, theirs: Tensor) -> None:
    ours = encoder.preprocessing(picture)
    if ours.shape != theirs.shape:
        raise InputError(
            f"{name}: {processor} turns a {picture.width} × {picture.height} picture into an input of shape "
            f"{tuple(theirs.shape)}; only square inputs of one size are supported. {_REMEDY}"
        )
    levels = 255 * float((theirs * encoder.std.cpu() + encoder.mean.cpu() - ours).abs().max())
    if not levels <= _LEVEL_TOLERANCE:
        raise InputError(
            f"{name}: {processor} does something that cig-audit cannot follow: its pixels differ from ours "
            f"({encoder.preprocessing.in_words()}) by up to {levels:.0f} levels. {_REMEDY}"
        )


def agree(ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
    """Whether two ways to compute the same vectors differ by at most that share of each one's length."""
    if ours.shape != theirs.shape:
        return False
    return bool(((ours.to(theirs.device) - theirs).norm(dim=-1) <= tolerance * theirs.norm(dim=-1)).all())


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
