"""Ways to combine an image and a text into one query vector, and what those that stand on one encoder share."""

from typing import TYPE_CHECKING, Protocol

import torch
from PIL import Image
from torch import Tensor

from cig_core.data.preprocessing import Preprocessing
from cig_core.models.encoders import Encoder
from cig_core.retriever import Embedder, phrasings, unit
from cig_core.spec import ModelSpec

if TYPE_CHECKING:
    from cig_core.models.generator import Pipeline
    from cig_core.models.inversion.inverter import Inverter
TRUNCATED = "The text is longer than the model reads, and was cut."


class ComposerParts(Protocol):
    """What a composer's loader may ask for. A part is loaded when it is first asked for."""

    spec: ModelSpec
    device: torch.device

    @property
    def encoder(self) -> Encoder: ...

    @property
    def inverter(self) -> "Inverter": ...

    @property
    def pipeline(self) -> "Pipeline": ...


class EncoderModel(Embedder):
    thread_safe, may_change = True, False
    preprocessing: Preprocessing

    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self.preprocessing = encoder, encoder.preprocessing
        self.image_size, self.device = encoder.preprocessing.size, encoder.device

    def preprocess(self, image: Image.Image) -> Tensor:
        return self.preprocessing(image)

    def embed_gallery(self, images: Tensor) -> Tensor:
        return self.encoder.encode_image(images)

    def weights_digest(self) -> str:
        return self.encoder.digest()

    def gallery_digest(self) -> str:
        return self.encoder.digest() + repr(self.preprocessing)

    def details(self) -> dict[str, str]:
        return self.encoder.details() | self.preprocessing.details()


def text_direction(encoder: Encoder, texts: tuple[str, ...]) -> Tensor | None:
    """The unit text embedding, or None for a model with no text tower."""
    return unit(unit(encoder.encode_text(phrasings(texts))).mean(0)) if encoder.reads_text else None
