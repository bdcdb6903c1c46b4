"""Textual inversion: the network that turns a picture into a word, and the prompts that hold it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from torch import Tensor, nn

from cig_core.errors import InputError, in_brief
from cig_core.models.checkpoints import read_checkpoint, unwrapped

PREFIX = "a photo of"
# The names of the three linear layers, and the activation between them.
_LAYOUTS: dict[tuple[str, str, str], type[nn.Module]] = {
    ("layers.0", "layers.3", "layers.6"): nn.GELU,  # SEARLE, LinCIR and ours
    ("layers.0.0", "layers.1.0", "fc_out"): nn.ReLU,  # Pic2Word
}


@dataclass(frozen=True)
class Prompts:
    """One row for all images, or one for each."""

    tokens: Tensor  # (1 or B, context length)
    slot: int  # where the pseudo-word goes. It is found by position, so a "$" or "*" in a caption stays text
    ends: Tensor  # (1 or B,), the position that is pooled
    truncated: bool


class TextTower(Protocol):
    width: int  # of a word

    def prompts(self, captions: Sequence[str], joint: str = "that") -> Prompts:
        """Each is "a photo of <word> <joint> <caption>", cut to fit, or "a photo of <word>" for a blank caption."""

    def pooled(self, prompts: Prompts, words: Tensor) -> Tensor:
        """(B, width) -> (B, d), the prompts' embeddings."""

    def embed(self, texts: Sequence[str]) -> Tensor:
        """The embeddings of ordinary texts, with no work spent on padding that cannot change them."""


class InversionNetwork(nn.Module):
    """Its state dict has SEARLE's keys. The input is the projected image feature, not normalised."""

    def __init__(
        self, feature: int, hidden: int, word: int, activation: type[nn.Module] = nn.GELU, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.widths = (feature, word)
        self.layers = nn.Sequential(
            *(nn.Linear(feature, hidden), activation(), nn.Dropout(dropout)),
            *(nn.Linear(hidden, hidden), activation(), nn.Dropout(dropout)),
            nn.Linear(hidden, word),
        )

    def forward(self, features: Tensor) -> Tensor:
        return self.layers(features)


def load_network(path: Path) -> tuple[InversionNetwork, dict[str, Tensor] | None]:
    """The network, and the CLIP weights that Pic2Word's trainer saves beside it, if the file has them."""
    saved = read_checkpoint(path)
    weights = unwrapped(saved.get("Phi") or saved.get("state_dict_img2text") or saved)
    for names, activation in _LAYOUTS.items():
        if set(weights) != {f"{name}.{kind}" for name in names for kind in ("weight", "bias")}:
            continue
        hidden, feature = weights[f"{names[0]}.weight"].shape
        network = InversionNetwork(feature, hidden, len(weights[f"{names[2]}.weight"]), activation)
        ours = {
            f"layers.{3 * i}.{k}": weights[f"{name}.{k}"] for i, name in enumerate(names) for k in ("weight", "bias")
        }
        try:
            network.load_state_dict(ours)
        except RuntimeError as error:
            raise InputError(f"{path}: its layers do not fit one another ({in_brief(error)})") from error
        clip = saved.get("state_dict") if "state_dict_img2text" in saved else None
        return network.eval().requires_grad_(False), unwrapped(clip) if clip else None
    raise InputError(f"{path}: not a SEARLE, LinCIR or Pic2Word checkpoint; its keys begin {list(weights)[:4]}")
