"""Textual inversion: the network that turns a picture into a word, joined to the two towers that it fits."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from cig_core.data.preprocessing import resized
from cig_core.digests import digest, module_digest
from cig_core.errors import InputError, refusing
from cig_core.models.checkpoints import read_checkpoint, unwrapped
from cig_core.models.encoders import Encoder, TextTower
from cig_core.retriever import ImageTower

# The names of the three linear layers, and the activation between them.
_LAYOUTS: dict[tuple[str, str, str], type[nn.Module]] = {
    ("layers.0", "layers.3", "layers.6"): nn.GELU,  # SEARLE, LinCIR and ours
    ("layers.0.0", "layers.1.0", "fc_out"): nn.ReLU,  # Pic2Word
}


class InversionNetwork(nn.Module):
    """Its state dict has SEARLE's keys. The input is the projected image feature, not normalised."""

    def __init__(self, feature: int, hidden: int, word: int, activation: type[nn.Module] = nn.GELU) -> None:
        super().__init__()
        self.widths = (feature, word)
        self.layers = nn.Sequential(  # the dropout layers only keep the numbering
            *(nn.Linear(feature, hidden), activation(), nn.Dropout(0.0)),
            *(nn.Linear(hidden, hidden), activation(), nn.Dropout(0.0)),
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
        with refusing(f"{path}: its layers do not fit one another"):
            network.load_state_dict(ours)
        clip = saved.get("state_dict") if "state_dict_img2text" in saved else None
        return network.eval().requires_grad_(False), unwrapped(clip) if clip else None
    raise InputError(f"{path}: not a SEARLE, LinCIR or Pic2Word checkpoint; its keys begin {list(weights)[:4]}")


@dataclass
class Inverter:
    encoder: Encoder
    tower: TextTower
    network: InversionNetwork

    @classmethod
    def load(cls, encoder: Encoder, path: Path) -> "Inverter":
        network, clip = load_network(path)
        tower, size = encoder.text_tower(), encoder.preprocessing.size
        with torch.no_grad():
            feature = encoder.encode_image(torch.zeros(1, 3, size, size, device=encoder.device)).shape[1]
        if network.widths != (feature, tower.width):
            raise InputError(
                f"{path} maps {network.widths[0]} → {network.widths[1]}, but the backbone needs "
                f"{feature} → {tower.width}; choose the model that it was trained on"
            )
        if clip:  # Pic2Word evaluates with the CLIP weights in its checkpoint
            with refusing(f"{path}: the CLIP weights inside do not fit the backbone"):
                encoder.load_weights(clip)
        return cls(encoder, tower, network.to(encoder.device))

    def words(self, images: Tensor, image_tower: ImageTower | None = None) -> Tensor:
        """An `image_tower` that stands in for another encoder is passed over, and its input is enlarged for ours."""
        if image_tower is None or image_tower.teacher != self.encoder.image_fingerprint():
            return self.network(self.encoder.encode_image(resized(images, self.encoder.preprocessing.size)))
        return self.network(image_tower(resized(images, image_tower.size)))

    def digest(self) -> str:
        return digest(self.encoder.digest(), module_digest(self.network))
