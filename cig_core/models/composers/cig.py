"""CIG (Wang et al., 2025): generate a picture of the target, and add it to any composer's query."""

from collections.abc import Callable
from dataclasses import replace

import torch
from PIL import Image
from torch import Tensor

from cig_core import retriever
from cig_core.data.preprocessing import resized
from cig_core.digests import digest
from cig_core.errors import InputError
from cig_core.loading import Parts
from cig_core.models.composers.inversion import Inversion
from cig_core.retriever import BoundQuery, Generators, Model, Request, Staged, Teacher, unit

HELD_CONSTANT = "gradients treat the pseudo-target as a constant"

_FULL_GRADIENT_STEPS = 8


class Cig(Model):
    """If it is `frozen`, the pseudo-target is made once from the clean reference, and certificates are conditional."""

    inner: Model

    def __init__(self, parts: Parts, inner: Model) -> None:
        spec = parts.spec
        if not inner.embeds:
            raise InputError("CIG adds to a query vector, and this retriever returns only ranked ids")
        if spec.fusion == "token" and not isinstance(inner, Inversion):
            raise InputError("--fusion token needs the inversion composer; use text or image")
        self.inner = inner
        self.image_size, self.device, self.pixels = inner.image_size, inner.device, inner.pixels
        self.may_change = inner.may_change
        self.thread_safe, self.preprocessing = inner.thread_safe, inner.preprocessing
        self.fusion, self.weight = spec.fusion, spec.fusion_weight
        self.frozen = spec.composer == "cig-frozen"
        self.pipeline = None if spec.pseudo_targets else parts.pipeline
        short = self.pipeline is not None and self.pipeline.steps <= _FULL_GRADIENT_STEPS
        self.through_generator = spec.generator_gradient == "full" or (spec.generator_gradient == "auto" and short)

    def teacher(self) -> Teacher:
        if self.frozen:
            raise InputError("cig-frozen makes its pseudo-target outside the noise, so it cannot be hardened; use cig")
        return self.inner.teacher()

    def preprocess(self, image: Image.Image) -> Tensor:
        return self.inner.preprocess(image)

    def details(self) -> dict[str, str]:
        return self.inner.details() | (self.pipeline.details() if self.pipeline else {})

    def embed_gallery(self, images: Tensor) -> Tensor:
        return self.inner.embed_gallery(images)

    def gallery_digest(self) -> str:
        return self.inner.gallery_digest()

    def weights_digest(self) -> str:
        return digest(self.inner.weights_digest(), self.pipeline.digest() if self.pipeline else None)

    def bind(self, request: Request) -> BoundQuery:
        base = self.inner.bind(request)
        caption = retriever.phrasings(request.texts)[0]

        def generate(images: Tensor, generators: Generators) -> Tensor:
            assert self.pipeline is not None
            with torch.set_grad_enabled(torch.is_grad_enabled() and self.through_generator):
                condition = self.pipeline.condition(images, [caption], request.image_tower)
                return self.pipeline.generate(condition, generators)

        shown = request.pseudo_target
        if shown is None:
            shown = generate(request.reference[None], retriever.fixed_generators(1))[0]
        own, other, finish = self._parts(base, request)
        bound = replace(base, w=None, pseudo_target=shown)
        if self.frozen:
            added = self.weight * other(resized(shown[None], self.image_size), retriever.fixed_generators(1))
            if self.fusion == "token":  # the text tower stands between the frozen part and the query vector
                return replace(bound, h=lambda images, g: finish(own(images, g) + added), conditional=True)
            return replace(bound, h=own, w=added[0], conditional=True)

        def h(images: Tensor, generators: Generators) -> Tensor:
            generators = list(generators)
            pseudo = resized(generate(images, generators), self.image_size)
            return finish(own(images, generators) + self.weight * other(pseudo, generators))

        return replace(bound, h=h, approximation="" if self.through_generator else HELD_CONSTANT)

    def _parts(self, base: BoundQuery, request: Request) -> tuple["_Part", "_Part", Callable[[Tensor], Tensor]]:
        """The paper's Table 7. The query is finish(own(reference) + λ other(pseudo-target))."""
        if self.fusion == "image":
            return _composed(base), Staged(self.embed_gallery, unit), lambda total: total
        # The pseudo-target has no noise, so no student reads it.
        reading = base if request.image_tower is None else self.inner.bind(replace(request, image_tower=None))
        if self.fusion == "text":
            return _composed(base), _composed(reading), lambda total: total
        own, other = base.staged, reading.staged  # the first stage makes the word, and the rest embeds the prompt
        assert own is not None
        assert other is not None
        return Staged(own.first), Staged(other.first), lambda total: own.rest(total / (1 + self.weight))


_Part = Callable[[Tensor, Generators], Tensor]


def _composed(query: BoundQuery) -> _Part:
    return lambda images, generators: unit(query.vectors(images, generators))
