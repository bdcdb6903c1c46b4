"""What a student learns from: small copies of pictures, each with the teacher's feature for the whole, clean one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cig_core.batches import Batches
from cig_core.data.linear_resize import LinearResize
from cig_core.data.pictures import Picture
from cig_core.embeddings import Cache
from cig_core.errors import InputError
from cig_core.models.hardened import Teacher
from cig_core.models.students import picture_hash


@dataclass(frozen=True)
class Example:
    picture: Picture
    hash: str
    pixels: Tensor  # (3, 2·size, 2·size) uint8: twice the student's side, so that a crop is still sharp
    feature: Tensor  # (d,)


@dataclass(frozen=True)
class ExampleMaker:
    teacher: Teacher
    size: int  # the student's
    batches: Batches
    cache: Cache | None
    skip: Callable[[str], None]  # told why a picture is left out

    def batches_of(self, pictures: Sequence[Picture]) -> Iterator[tuple[int, list[Example]]]:
        """Goes through `pictures` in order. Each batch tells how many it read, and its examples."""
        return self.batches.map(
            lambda part: (len(part), self._examples([pictures[i] for i in part])), range(len(pictures))
        )

    @torch.no_grad()
    def _examples(self, pictures: list[Picture]) -> list[Example]:
        resize = LinearResize(self.teacher.framing, 2 * self.size)
        read, inputs, features = [], {}, {}
        for picture in pictures:
            try:
                image = picture.load()
            except InputError as error:
                self.skip(str(error))
                continue
            key = picture_hash(image)
            read.append((picture, key, (255 * resize(image)).round().byte()))
            if known := list(self.cache.get([key]) if self.cache else ()):
                _, (_, vector) = known[0]
                features[key] = torch.tensor(vector)
            else:
                inputs[key] = self.teacher.preprocess(image)
        if inputs:
            computed = self.teacher.features(torch.stack(list(inputs.values())).to(self.teacher.device)).float().cpu()
            features |= zip(inputs, computed, strict=True)
            if self.cache:
                self.cache.put({key: (key, features[key].numpy()) for key in inputs})
        examples = []
        for picture, key, pixels in read:
            if 0 < features[key].norm() < torch.inf:
                examples.append(Example(picture, key, pixels, features[key]))
            else:
                self.skip(f"{picture.path}: its embedding is zero, NaN or infinite")
        return examples
