"""A CLIP model with an inversion network that fits it."""

from pathlib import Path

import torch
from torch import Tensor

from cig_core.digests import digest, module_digest
from cig_core.errors import InputError
from cig_core.models.encoders.base import Encoder
from cig_core.models.inversion.network import InversionNetwork, load_network
from cig_core.models.inversion.prompts import TextTower


class Inverter:
    def __init__(self, encoder: Encoder, network: InversionNetwork, source: str = "the inversion network") -> None:
        self.encoder, self.tower, self.network = encoder, TextTower(encoder), network.to(encoder.device)
        size = encoder.preprocessing.size
        with torch.no_grad():
            feature = encoder.encode_image(torch.zeros(1, 3, size, size, device=encoder.device)).shape[1]
        if network.widths != (feature, self.tower.width):
            raise InputError(
                f"{source} maps {network.widths[0]} → {network.widths[1]}, but the backbone needs "
                f"{feature} → {self.tower.width}; choose the CLIP model that it was trained on"
            )

    @classmethod
    def load(cls, encoder: Encoder, path: Path) -> "Inverter":
        network, clip = load_network(path)
        inverter = cls(encoder, network, str(path))
        if clip:  # Pic2Word evaluates with the CLIP weights in its checkpoint
            try:
                encoder.load_weights(clip)
            except RuntimeError as error:
                raise InputError(
                    f"{path}: the CLIP weights inside do not fit the backbone ({str(error)[:400]})"
                ) from error
        return inverter

    def words(self, images: Tensor) -> Tensor:
        return self.network(self.encoder.encode_image(images))

    def digest(self) -> str:
        return digest(self.encoder.digest(), module_digest(self.network))
