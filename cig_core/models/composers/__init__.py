"""Ways to combine an image and a text into one query vector, and what those that stand on one encoder share."""

from PIL import Image
from torch import Tensor

from cig_core.data.preprocessing import Preprocessing
from cig_core.models.encoders import Encoder
from cig_core.retriever import Embedder, phrasings, unit

TRUNCATED = "The text is longer than the model reads, and was cut."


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
