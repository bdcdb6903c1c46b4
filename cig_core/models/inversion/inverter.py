"""A model with two towers, and an inversion network that fits it."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from cig_core.data.preprocessing import resized
from cig_core.digests import digest, module_digest
from cig_core.errors import InputError
from cig_core.models.encoders import Encoder, ImageTower
from cig_core.models.inversion import InversionNetwork, TextTower, load_network


@dataclass
class Inverter:
    encoder: Encoder
    tower: TextTower
    network: InversionNetwork
    image_tower: ImageTower | None = None  # reads pictures in the encoder's place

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
            try:
                encoder.load_weights(clip)
            except RuntimeError as error:
                raise InputError(
                    f"{path}: the CLIP weights inside do not fit the backbone ({str(error)[:400]})"
                ) from error
        return cls(encoder, tower, network.to(encoder.device))

    def with_image_tower(self, tower: ImageTower) -> "Inverter":
        return replace(self, image_tower=tower)

    def words(self, images: Tensor) -> Tensor:
        if self.image_tower is None:
            return self.network(self.encoder.encode_image(resized(images, self.encoder.preprocessing.size)))
        return self.network(self.image_tower(resized(images, self.image_tower.size)))

    def digest(self) -> str:
        return digest(self.encoder.digest(), module_digest(self.network))
