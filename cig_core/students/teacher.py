"""Puts a student in the place of a retriever's image tower, on the query side only."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from PIL import Image
from torch import Tensor

from cig_core.connectors.plugins import EmbeddingPlugin
from cig_core.data.preprocessing import LinearResize, Preprocessing, resized
from cig_core.digests import digest
from cig_core.embeddings import probe_images
from cig_core.errors import InputError, QueryError
from cig_core.models.composers import ImageOnly, TextOnly
from cig_core.models.composers.cig import Cig
from cig_core.models.composers.inversion import Inversion
from cig_core.retriever import BoundQuery, Model, Request, Staged, unit
from cig_core.students import Student, same_answers
from cig_core.students.weighing import item_columns

_PROBE_TEXTS = ("is red", "has long sleeves and no collar", "a photo of two dogs")
_LARGEST_ROUNDING = 1e-3


@dataclass(frozen=True)
class Teacher:
    """The image tower that a student learns from."""

    features: Callable[[Tensor], Tensor]  # (B, 3, S, S) -> (B, d), not normalised
    fingerprint: str  # the same for every composer and precision
    framing: Preprocessing  # which part of a picture it looks at
    joined_by_text: bool  # whether a query's text is weighed against its feature
    adds: bool  # whether a query is its unit feature, plus at most a vector of the text alone


def teacher_of(model: Model) -> Teacher:
    """Raises InputError for a retriever that cannot be hardened."""
    if isinstance(model, Cig):
        if model.frozen:
            raise InputError("cig-frozen makes its pseudo-target outside the noise, so it cannot be hardened; use cig")
        return teacher_of(model.base)
    if isinstance(model, TextOnly):
        raise InputError("the text composer ignores the picture, so it has nothing to harden")
    if isinstance(model, ImageOnly | Inversion):
        features, fingerprint = model.encoder.encode_image, model.encoder.image_fingerprint()
        adds = isinstance(model, ImageOnly)
        return Teacher(features, fingerprint, model.preprocessing, model.uses_text, adds)
    if isinstance(model, EmbeddingPlugin):
        _require_image_only(model)
        embed = partial(_embed_query, model, _PROBE_TEXTS[0])
        framing, has_text = Preprocessing(model.image_size), hasattr(model.own, "text_vector")
        return Teacher(embed, model.weights_digest(), framing, has_text, adds=True)
    raise InputError(
        "this retriever has no image embedding for a student to learn. The composers image, sum, inversion and cig "
        "can be hardened, and so can a --retriever with embed_query"
    )


def hardened(model: Model, student: Student) -> "Hardened":
    teacher = teacher_of(model)
    if teacher.fingerprint != student.teacher:
        raise InputError(
            f"the student learnt from another teacher ({student.card.teacher_name}, fingerprint "
            f"{student.teacher[:12]}), and this one's is {teacher.fingerprint[:12]}. Give the model that it learnt "
            "from, or run `cig-audit harden` on this one"
        )
    if (learnt := student.card.teacher_answers) and not same_answers(learnt, _answers_of(teacher, model)):
        raise InputError(
            f"the student's teacher ({student.card.teacher_name}) now gives other embeddings than it learnt from; run "
            "`cig-audit harden` again"
        )
    return Hardened(model, student, teacher.framing)


@torch.no_grad()
def _answers_of(teacher: Teacher, model: Model) -> list[float]:
    return teacher.features(probe_images(model)).flatten().tolist()


class Hardened(Model):
    """`bind` takes the student's input. The gallery is still embedded by the original, from its own input."""

    def __init__(self, original: Model, student: Student, framing: Preprocessing) -> None:
        self.original, self.student, self.resize = original, student, LinearResize(framing, student.size)
        self.image_size, self.device, self.uses_text = student.size, original.device, original.uses_text
        self.query_side = _with_student(original, student)
        self.thread_safe = self.query_side.thread_safe

    def preprocess(self, image: Image.Image) -> Tensor:
        return self.resize(image)

    def embed_gallery(self, images: Tensor) -> Tensor:
        return self.original.embed_gallery(resized(images, self.original.image_size))

    def bind(self, request: Request) -> BoundQuery:
        return self.query_side.bind(request)

    def weights_digest(self) -> str:
        return digest(self.original.weights_digest(), self.student.digest())

    def gallery_digest(self) -> str:
        return digest(self.original.gallery_digest(), repr(self.resize))


class GalleryLooks(Model):
    """Gives each gallery picture its looks, φ, by the way that it gets its vector: cached, and kept up to date.

    That way keeps only directions. So φ travels with a 1 after it, from which `columns` gets its length back.
    """

    thread_safe = True
    may_change = False

    def __init__(self, student: Student, resize: LinearResize) -> None:
        self.looks = student.looks
        self.resize = resize
        self.image_size = student.size
        self.device = student.network.centre.device

    def preprocess(self, image: Image.Image) -> Tensor:
        return self.resize(image)

    def embed_gallery(self, images: Tensor) -> Tensor:
        return torch.nn.functional.pad(self.looks(images), (0, 1), value=1)

    def bind(self, request: Request) -> BoundQuery:
        return BoundQuery(Staged(self.embed_gallery))

    def weights_digest(self) -> str:
        return digest("looks", self.looks.thumbnail_scale, self.looks.edges_scale, repr(self.resize))

    @staticmethod
    def columns(directions: Tensor) -> Tensor:
        """What follows each item's unit vector."""
        return item_columns(directions[:, :-1] / directions[:, -1:])

    def columns_of(self, picture: Image.Image) -> Tensor:
        return item_columns(self.looks(self.resize(picture)[None].to(self.device)))[0]


def _with_student(model: Model, student: Student) -> Model:
    """The same retriever, with the student as its queries' image tower."""
    if isinstance(model, Cig):
        assert model.pipeline is not None
        return model.with_query_side(_with_student(model.base, student), model.pipeline.with_image_tower(student))
    if isinstance(model, ImageOnly | Inversion):
        return model.with_image_tower(student)
    return _PluginWithStudent(model, student)


class _PluginWithStudent(Model):
    """Only a query side, in which the plug-in still embeds the text."""

    thread_safe = True  # h no longer runs the user's code

    def __init__(self, plugin: Model, student: Student) -> None:
        self.plugin, self.student = plugin, student
        self.image_size, self.device = plugin.image_size, plugin.device

    def bind(self, request: Request) -> BoundQuery:
        return replace(self.plugin.bind(request), h=Staged(self.student))

    def weights_digest(self) -> str:
        return digest(self.plugin.weights_digest(), self.student.digest())


def _embed_query(plugin: EmbeddingPlugin, text: str, images: Tensor) -> Tensor:
    h = plugin.bind(Request((text,), images[0])).h
    assert h is not None
    return h(images, ())


@torch.no_grad()
def _require_image_only(plugin: EmbeddingPlugin) -> None:
    shape = (2, 3, plugin.image_size, plugin.image_size)
    probe = torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(plugin.device)
    try:
        first, *others = (unit(_embed_query(plugin, text, probe)) for text in _PROBE_TEXTS)
    except QueryError as error:
        raise InputError(f"{plugin.spec} cannot be hardened: {error}") from error
    if any((other - first).norm(dim=1).max() > _LARGEST_ROUNDING for other in others):
        raise InputError(
            f"{plugin.spec} cannot be hardened: its embed_query depends on the text, or is random, and a student sees "
            "only the picture. Return the image's embedding from embed_query, and the text's from text_vector"
        )
