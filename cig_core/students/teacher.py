"""Puts a student in the place of a retriever's image tower, on the query side only."""

from dataclasses import replace

import torch
from PIL import Image
from torch import Tensor

from cig_core.data.preprocessing import LinearResize
from cig_core.digests import digest
from cig_core.embeddings import probe_images
from cig_core.errors import InputError
from cig_core.retriever import BoundQuery, Model, Request
from cig_core.students import Student, same_answers
from cig_core.students.weighing import item_columns


class Hardened(Model):
    """`bind` takes the student's input. The gallery is still embedded by the original, from its own input."""

    @torch.no_grad()
    def __init__(self, original: Model, student: Student) -> None:
        teacher, card = original.teacher(), student.card
        if teacher.fingerprint != card.teacher:
            raise InputError(
                f"the student learnt from another teacher ({card.teacher_name}, fingerprint {card.teacher[:12]}), and "
                f"this one's is {teacher.fingerprint[:12]}. Give the model that it learnt from, or run `cig-audit "
                "harden` on this one"
            )
        learnt = card.teacher_answers
        if learnt and not same_answers(learnt, teacher.features(probe_images(original)).flatten().tolist()):
            raise InputError(
                f"the student's teacher ({card.teacher_name}) now gives other embeddings than it learnt from; run "
                "`cig-audit harden` again"
            )
        self.original = original
        self.student = student
        self.resize = LinearResize(teacher.framing, student.size)
        self.image_size = student.size
        self.device = original.device
        self.uses_text = original.uses_text
        self.thread_safe = original.thread_safe or original.adds  # whose h is then the student alone

    def preprocess(self, image: Image.Image) -> Tensor:
        return self.resize(image)

    def bind(self, request: Request) -> BoundQuery:
        return self.original.bind(replace(request, image_tower=self.student))

    def weights_digest(self) -> str:
        return digest(self.original.weights_digest(), self.student.digest())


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

    def weights_digest(self) -> str:
        return digest("looks", self.looks.thumbnail_scale, self.looks.edges_scale, repr(self.resize))

    @staticmethod
    def columns(directions: Tensor) -> Tensor:
        """What follows each item's unit vector."""
        return item_columns(directions[:, :-1] / directions[:, -1:])

    def columns_of(self, picture: Image.Image) -> Tensor:
        return item_columns(self.looks(self.resize(picture)[None].to(self.device)))[0]
