"""Image only, text only, and their sum."""

from dataclasses import replace

from cig_core.errors import InputError
from cig_core.models.composers.base import TRUNCATED, ComposerParts, EncoderModel, text_direction
from cig_core.models.encoders.base import Encoder
from cig_core.retriever import BoundQuery, Request, Staged, phrasings


class ImageOnly(EncoderModel):
    uses_text = False

    def bind(self, request: Request) -> BoundQuery:
        guide = text_direction(self.encoder, request.texts)
        return BoundQuery(Staged(self.encoder.encode_image), guide=guide)


class Sum(ImageOnly):
    uses_text = True

    def __init__(self, encoder: Encoder, text_weight: float = 1.0) -> None:
        if not encoder.reads_text:
            problem = encoder.text_problem or "this model has no text tower"
            raise InputError(f"{problem}; use --composer image to search by the picture alone")
        super().__init__(encoder)
        self.text_weight = text_weight

    def bind(self, request: Request) -> BoundQuery:
        bound = super().bind(request)
        assert bound.guide is not None
        notice = TRUNCATED if any(map(self.encoder.truncates, phrasings(request.texts))) else ""
        return replace(bound, w=self.text_weight * bound.guide, notice=notice)


class TextOnly(Sum):
    def bind(self, request: Request) -> BoundQuery:
        return replace(super().bind(request), h=None)


def load_image(parts: ComposerParts) -> ImageOnly:
    return ImageOnly(parts.encoder)


def load_sum(parts: ComposerParts) -> Sum:
    return Sum(parts.encoder, parts.spec.text_weight)


def load_text(parts: ComposerParts) -> TextOnly:
    return TextOnly(parts.encoder)
