"""Ways to combine an image and a text into one query vector, and the simplest three: image, text and sum."""

from dataclasses import replace

from torch import Tensor

from cig_core.data.preprocessing import Preprocessing
from cig_core.errors import InputError
from cig_core.loading import Parts
from cig_core.retriever import BoundQuery, Model, Request, Staged, Teacher, phrasings, unit

TRUNCATED = "The text is longer than the model reads, and was cut."


class EncoderModel(Model):
    thread_safe, may_change = True, False
    preprocessing: Preprocessing

    def __init__(self, parts: Parts) -> None:
        self.encoder = parts.encoder
        self.preprocessing = self.encoder.preprocessing
        self.image_size = self.preprocessing.size
        self.device = parts.device

    def embed_gallery(self, images: Tensor) -> Tensor:
        return self.encoder.encode_image(images)

    def weights_digest(self) -> str:
        return self.encoder.digest()

    def gallery_digest(self) -> str:
        return self.encoder.digest() + repr(self.preprocessing)

    def details(self) -> dict[str, str]:
        return self.encoder.details() | self.preprocessing.details()

    def _own_tower(self) -> Teacher:
        encoder = self.encoder
        return Teacher(encoder.encode_image, encoder.image_fingerprint(), self.preprocessing, self.uses_text)

    def guide(self, texts: tuple[str, ...]) -> Tensor | None:
        """The unit text embedding, or None for a model with no text tower."""
        return unit(unit(self.encoder.encode_text(phrasings(texts))).mean(0)) if self.encoder.reads_text else None


class ImageOnly(EncoderModel):
    uses_text = False
    one_tower = True
    adds = True

    def teacher(self) -> Teacher:
        return self._own_tower()

    def bind(self, request: Request) -> BoundQuery:
        return BoundQuery(Staged(request.image_tower or self.encoder.encode_image), guide=self.guide(request.texts))


class Sum(ImageOnly):
    uses_text = True

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        if not self.encoder.reads_text:
            problem = self.encoder.text_problem or "this model has no text tower"
            raise InputError(f"{problem}; use --composer image to search by the picture alone")
        self.text_weight = parts.spec.text_weight

    def bind(self, request: Request) -> BoundQuery:
        bound = super().bind(request)
        assert bound.guide is not None
        notice = TRUNCATED if any(map(self.encoder.truncates, phrasings(request.texts))) else ""
        return replace(bound, w=self.text_weight * bound.guide, notice=notice)


class TextOnly(Sum):
    one_tower = False

    def teacher(self) -> Teacher:
        raise InputError("the text composer ignores the picture, so it has nothing to harden")

    def bind(self, request: Request) -> BoundQuery:
        bound = super().bind(request)
        return replace(bound, h=None, w=bound.guide)  # --text-weight is for a sum
