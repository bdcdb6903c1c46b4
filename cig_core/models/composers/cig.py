"""CIG (Wang et al., 2025): generate a picture of the target, and add it to any composer's query."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from PIL import Image
from torch import Tensor

from cig_core import retriever
from cig_core.data.preprocessing import resized
from cig_core.digests import digest
from cig_core.errors import InputError
from cig_core.loading import Parts
from cig_core.models.composers.inversion import Inversion
from cig_core.retriever import BoundQuery, Generators, ImageTower, Model, Request, Staged, Teacher, unit

if TYPE_CHECKING:  # it imports open_clip, which takes seconds
    from cig_core.models.generator import Pipeline

HELD_CONSTANT = "gradients treat the pseudo-target as a constant"

_FULL_GRADIENT_STEPS = 8


@dataclass(eq=False)
class Cig(Model):
    """With `frozen`, the pseudo-target is made once from the clean reference, and certificates are conditional."""

    base: Model
    reader: Model  # embeds the pseudo-target
    pipeline: "Pipeline | None"
    fusion: str
    weight: float
    frozen: bool
    through_generator: bool

    def __post_init__(self) -> None:
        base = self.inner = self.base
        if self.fusion == "token" and not isinstance(base, Inversion):
            raise InputError("--fusion token needs the inversion composer; use text or image")
        self.image_size, self.device, self.pixels = base.image_size, base.device, base.pixels
        self.may_change = base.may_change
        self.thread_safe, self.preprocessing = base.thread_safe, base.preprocessing

    def teacher(self) -> Teacher:
        if self.frozen:
            raise InputError("cig-frozen makes its pseudo-target outside the noise, so it cannot be hardened; use cig")
        return self.base.teacher()

    def with_image_tower(self, tower: ImageTower) -> "Cig":
        """The pseudo-target has no noise, so its reader stays."""
        assert self.pipeline is not None
        return replace(self, base=self.base.with_image_tower(tower), pipeline=self.pipeline.with_image_tower(tower))

    def preprocess(self, image: Image.Image) -> Tensor:
        return self.base.preprocess(image)

    def details(self) -> dict[str, str]:
        return self.base.details() | (self.pipeline.details() if self.pipeline else {})

    def embed_gallery(self, images: Tensor) -> Tensor:
        return self.base.embed_gallery(images)

    def gallery_digest(self) -> str:
        return self.base.gallery_digest()

    def weights_digest(self) -> str:
        return digest(self.base.weights_digest(), self.pipeline.digest() if self.pipeline else None)

    def bind(self, request: Request) -> BoundQuery:
        base = self.base.bind(request)
        caption = retriever.phrasings(request.texts)[0]

        def generate(images: Tensor, generators: Generators) -> Tensor:
            assert self.pipeline is not None
            with torch.set_grad_enabled(torch.is_grad_enabled() and self.through_generator):
                return self.pipeline.generate(self.pipeline.condition(images, [caption]), generators)

        shown = request.pseudo_target
        if shown is None:
            shown = generate(request.reference[None], retriever.fixed_generators(1))[0]
        own, other, finish = self._parts(base, request)
        bound = replace(base, w=None, pseudo_target=shown)
        if self.frozen:
            added = self.weight * other(resized(shown[None], self.reader.image_size), retriever.fixed_generators(1))
            if self.fusion == "token":  # the text tower stands between the frozen part and the query vector
                return replace(bound, h=lambda images, g: finish(own(images, g) + added), conditional=True)
            return replace(bound, h=own, w=added[0], conditional=True)

        def h(images: Tensor, generators: Generators) -> Tensor:
            generators = list(generators)
            pseudo = resized(generate(images, generators), self.reader.image_size)
            return finish(own(images, generators) + self.weight * other(pseudo, generators))

        return replace(bound, h=h, approximation="" if self.through_generator else HELD_CONSTANT)

    def _parts(self, base: BoundQuery, request: Request) -> tuple["_Part", "_Part", Callable[[Tensor], Tensor]]:
        """The paper's Table 7. The query is finish(own(reference) + λ other(pseudo-target))."""
        if self.fusion == "token":
            inversion, reader = self.base, self.reader
            assert isinstance(inversion, Inversion)
            assert isinstance(reader, Inversion)
            prompts = inversion.prompts(request.texts)

            def finish(total: Tensor) -> Tensor:
                return inversion.compose(prompts, total / (1 + self.weight))

            return Staged(inversion.inverter.words), Staged(reader.inverter.words), finish

        if self.fusion == "image":
            return _composed(base), Staged(self.reader.embed_gallery, unit), lambda total: total
        reading = base if self.reader is self.base else self.reader.bind(request)
        return _composed(base), _composed(reading), lambda total: total


_Part = Callable[[Tensor, Generators], Tensor]


def _composed(query: BoundQuery) -> _Part:
    return lambda images, generators: unit(query.vectors(images, generators))


def load(parts: Parts, base: Model) -> Cig:
    if not base.embeds:
        raise InputError("CIG adds to a query vector, and this retriever returns only ranked ids")
    spec = parts.spec
    pipeline = None if spec.pseudo_targets else parts.pipeline
    short = pipeline is not None and pipeline.steps <= _FULL_GRADIENT_STEPS
    through = spec.generator_gradient == "full" or (spec.generator_gradient == "auto" and short)
    return Cig(base, base, pipeline, spec.fusion, spec.fusion_weight, spec.composer == "cig-frozen", through)
