"""Looks at a picture in ways that an attacker's fine changes do not survive: saved again, and through a student."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from attacks.canvas import after_jpeg
from cig_audit.progress import Progress
from cig_core.batches import Batches
from cig_core.data.pictures import Picture
from cig_core.embeddings import Cache, embed
from cig_core.retriever import Model, unit
from cig_core.students.teacher import Hardened

_SCALE = 0.75  # of the model's input, or of the picture if that is smaller
_MARGIN = 0.03  # cut from each side, which shifts the picture under the model's grid of patches


def resaved(picture: Image.Image, side: int) -> Image.Image:
    """Trimmed, shrunk and saved as a JPEG. `side` is that of the model's input."""
    (width, height), scale = picture.size, _SCALE * min(1, side / min(picture.size))
    box = (width * _MARGIN, height * _MARGIN, width * (1 - _MARGIN), height * (1 - _MARGIN))
    size = (max(1, round(width * scale)), max(1, round(height * scale)))
    return after_jpeg(picture.resize(size, Image.Resampling.BICUBIC, box))


@dataclass(frozen=True, slots=True)
class _Resaved(Picture):
    side: int = 0

    def load(self) -> Image.Image:
        return resaved(Picture.load(self), self.side)


@dataclass(frozen=True)
class Views:
    """What is seen in some pictures, as (B, d) unit vectors on the CPU."""

    own: Tensor
    resaved: Tensor
    student: Tensor | None = None
    trained_on: Tensor | None = None  # (B,): whether the student learnt from the picture


@dataclass(frozen=True)
class Viewer:
    model: Model
    batch_size: int
    cache: Cache | None
    hardened: Hardened | None

    def embed(self, pictures: Sequence[Picture], title: str = "Gallery") -> Tensor:
        return self._embed(pictures, title, self.cache)

    def of_files(self, pictures: Sequence[Picture], own: Tensor) -> Views:
        side = self.model.image_size
        copies = [_Resaved(each.path, each.box, each.background, side, content=each.content) for each in pictures]
        again = self._embed(copies, "Saving again", self.cache and self.cache.apart("resaved", _SCALE, _MARGIN))
        if self.hardened is None:
            return Views(own, again)
        seen, trained_on = zip(*(self._by_student(each.load()) for each in pictures), strict=True)
        return Views(own, again, torch.cat(seen), torch.tensor(trained_on))

    def of_image(self, image: Image.Image) -> Views:
        both = torch.stack([self.model.preprocess(each) for each in (image, resaved(image, self.model.image_size))])
        own, again = unit(self.model.embed_gallery(both.to(self.model.device))).float().cpu().split(1)
        if self.hardened is None:
            return Views(own, again)
        seen, trained_on = self._by_student(image)
        return Views(own, again, seen, torch.tensor([trained_on]))

    def _embed(self, pictures: Sequence[Picture], title: str, cache: Cache | None) -> Tensor:
        with Progress(title, len(pictures), "images") as progress:
            batches = Batches(self.batch_size, progress=progress.advance)
            return embed(self.model, pictures, [each.digest() for each in pictures], batches, cache).vectors.cpu()

    def _by_student(self, image: Image.Image) -> tuple[Tensor, bool]:
        assert self.hardened is not None
        student, x = self.hardened.student, self.hardened.preprocess(image).to(self.model.device)
        return unit(student(x[None])).float().cpu(), student.saw(image)
