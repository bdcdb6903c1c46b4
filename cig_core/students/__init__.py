"""A student stands in for an image tower. On disk it is a folder: its weights, and a card in JSON."""

import hashlib
import json
import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from torch import Tensor

from cig_core.data.tables import read_json
from cig_core.digests import digest
from cig_core.errors import InputError, reading, refusing
from cig_core.models.kernels import cpu_has_bf16
from cig_core.retriever import BoundQuery, Staged
from cig_core.students.mlp import Layout, Mlp
from cig_core.students.voting import ARCHITECTURES, StudentNetwork
from cig_core.students.weighing import Looks, Weighing

Precision = Literal["float32", "bf16"]

FORMAT_VERSION = 3
MLP = "mlp"
CARD, WEIGHTS = "student.json", "student.safetensors"
DTYPES = {"float32": torch.float32, "bf16": torch.bfloat16}
_ANSWERS_DRIFT = 0.02
_log = logging.getLogger("cig_audit")
THUMBNAIL_BYTES = 3 * 8 * 8
_SAME_WITHIN = 2.0  # levels of 255, as a root mean square over two thumbnails
Thumbnail = Annotated[bytes, Field(min_length=THUMBNAIL_BYTES, max_length=THUMBNAIL_BYTES)]


class Card(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, ser_json_bytes="base64", val_json_bytes="base64")

    format_version: int = FORMAT_VERSION
    architecture: str
    precision: Precision
    size: int = Field(gt=0, le=4096)
    sigma: float | None = Field(default=None, gt=0)  # the noise that a voting student learnt under
    against_steps: float | None = Field(default=None, gt=0)  # what an mlp was trained against
    layout: Layout | None = None  # an mlp's
    dimension: int = Field(gt=0)
    codes: int = Field(default=0, ge=0, le=65536)  # 0: the network's estimate is the answer as it stands
    teacher: str  # its fingerprint
    teacher_name: str
    teacher_answers: list[float] = []  # a plug-in's features for two fixed pictures
    weights_sha256: str
    recipe: str  # a digest of the pictures and the settings that made it
    summary: str  # how well it matches its teacher
    pictures: list[str]  # the `picture_hash` of each that it was trained on
    thumbnails: list[Thumbnail] = []
    weighing: Weighing = Weighing()
    tuning_thumbnails: list[Thumbnail] = []  # of the pictures on which that was chosen

    @property
    def bounded(self) -> bool:
        """Whether its certificate is computed. Otherwise its noisy copies vote."""
        return self.architecture == MLP

    @model_validator(mode="after")
    def _describes_its_kind(self) -> Self:
        if self.bounded != (self.layout is not None) or self.bounded != (self.sigma is None):
            raise ValueError("an mlp has a layout, and every other student a sigma")
        weighing = self.weighing
        if not self.bounded and (weighing.uses_looks or not weighing.student):
            raise ValueError("a voting student's weighing has no thumbnail and no edges, and a student above 0")
        if weighing.mean != weighing.student and len(weighing.mean_embedding) != self.dimension:
            raise ValueError("the weighing's mean_embedding does not have the student's dimension")
        return self


def same_answers(before: Sequence[float], now: Sequence[float]) -> bool:
    """Whether a teacher's features for the fixed pictures are what they were, up to the rounding of half precision."""
    return len(before) == len(now) and math.dist(before, now) <= _ANSWERS_DRIFT * math.hypot(*before)


class Student:
    """(B, 3, size, size) -> (B, d). A voting student reads noisy pictures, and gives the teacher's feature for the
    clean ones, with its length. A bounded one estimates the teacher's unit embedding, and is never normalised."""

    def __init__(self, card: Card, network: StudentNetwork | Mlp) -> None:
        self.card = card
        self.network = network
        self.bounded = card.bounded
        self.sigma = card.sigma
        self.size = card.size
        self.precision = card.precision
        self.teacher = card.teacher
        self.looks = Looks(card.weighing, card.size, network.centre.device)
        self.weighed_network = network.times(card.weighing.student) if isinstance(network, Mlp) else None  # g·h
        self._hashes = frozenset(card.pictures)
        self._thumbnails = Thumbnails(card.thumbnails)
        self._tuning_thumbnails = Thumbnails(card.tuning_thumbnails)

    def __call__(self, images: Tensor) -> Tensor:
        if images.shape[1:] != (3, self.size, self.size):
            raise ValueError(f"the student takes (B, 3, {self.size}, {self.size}), not {tuple(images.shape)}")
        with torch.autocast(images.device.type, enabled=False):  # its precision is its own
            return self.network(images)

    def weighed(self, taught: BoundQuery) -> BoundQuery:
        """From the teacher's query, which adds a text's vector to the picture's, to the defended retriever's."""
        w = self.fixed_part(taught.for_gallery_of(self.card.dimension).w)
        if not self.bounded:
            return replace(taught, h=Staged(self), w=w)
        h = None if self.card.weighing.ignores_picture else Staged(self.picture_part)
        guide = None if taught.guide is None else self._padded(taught.guide)
        return replace(taught, h=h, w=w, guide=guide, normalised=False)

    def picture_part(self, images: Tensor) -> Tensor:
        """Of a bounded student's query vector. It computes in float64, and answers in the type of `images`."""
        assert self.weighed_network is not None
        return torch.cat([self.weighed_network(images), self.looks.of_queries(images).to(images.dtype)], dim=1)

    def fixed_part(self, w: Tensor | None) -> Tensor | None:
        """The rest of the query vector, from the text's. A vote's is divided by g, as its answers have unit length."""
        weighing, centre = self.card.weighing, self.network.centre
        if weighing.mean != weighing.student or weighing.ignores_picture:
            mean = centre.new_tensor(weighing.mean_embedding or [0.0] * len(centre)).float()
            w = (weighing.mean - weighing.student) * mean + (0 if w is None else w)
        if w is None:
            return None
        return self._padded(w) if self.bounded else w / weighing.student

    def _padded(self, vector: Tensor) -> Tensor:
        return F.pad(vector, (0, self.looks.width + 1)) if self.looks.width else vector

    def saw(self, picture: Image.Image) -> bool:
        """Whether it was trained on this picture, or on a resized or recompressed copy."""
        return picture_hash(picture) in self._hashes or self._thumbnails.has_copy_of(thumbnail(picture))

    def was_fitted_to(self, picture: Image.Image) -> bool:
        """The same for its training and the choice of its weighing together."""
        return self.saw(picture) or self._tuning_thumbnails.has_copy_of(thumbnail(picture))

    def digest(self) -> str:
        card = self.card
        layout = [card.layout.model_dump()] if card.layout else []
        weighing = [] if card.weighing == Weighing() else [card.weighing.model_dump()]
        return digest(card.weights_sha256, card.architecture, card.precision, card.size, *layout, *weighing)


def load_student(folder: Path, device: torch.device) -> Student:
    card = read_card(folder)
    with refusing(f"{folder / WEIGHTS} does not hold the network that {CARD} describes"):
        student = student_of(card, read_weights(folder, card), device)
    if card.precision == "bf16" and device.type == "cpu" and not cpu_has_bf16():
        _log.warning(
            "The student computes in bf16, which this processor only emulates, several times more slowly. One that is "
            "hardened without --student-precision serves well anywhere."
        )
    return student


def student_of(card: Card, weights: bytes, device: torch.device) -> Student:
    network, values = _empty_network(card), safetensors.torch.load(weights)
    if not all(value.isfinite().all() for value in values.values()):
        raise ValueError("some weights are NaN or infinite")
    network.load_state_dict(values)
    return Student(card, network.to(device))


def _empty_network(card: Card) -> StudentNetwork | Mlp:
    if card.layout:  # it is stored in float32, and computes in float64, whose rounding costs the bound nothing
        return Mlp(card.layout, card.size, card.dimension).double()
    with torch.random.fork_rng(devices=[]):
        return StudentNetwork(card.architecture, card.dimension, codes=card.codes).freeze(DTYPES[card.precision])


def read_card(folder: Path) -> Card:
    path = folder / CARD
    if not path.is_file():
        raise InputError(f"{folder} holds no {CARD}; give the --out of a `cig-audit harden` that has finished")
    values = read_json(path)
    try:
        version = int(values["format_version"])
        card = Card.model_validate_json(json.dumps(values)) if 1 <= version <= FORMAT_VERSION else None
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(": ".join([f"{path} is damaged", *map(str, first["loc"][:1]), first["msg"]])) from error
    except (ValueError, OverflowError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: it is not a JSON object with a format_version") from error
    if card is None:
        raise InputError(f"{path} has format {version}, and this cig-audit reads {FORMAT_VERSION}; upgrade cig-audit")
    if card.architecture not in (MLP, *ARCHITECTURES):
        raise InputError(f'{path}: this cig-audit has no student called "{card.architecture}"; upgrade cig-audit')
    return card


def read_weights(folder: Path, card: Card) -> bytes:
    path = folder / WEIGHTS
    with reading(path):
        weights = path.read_bytes()
    if hashlib.sha256(weights).hexdigest() != card.weights_sha256:
        raise InputError(f"{path} is damaged, or belongs to another {CARD}; copy the student's folder again")
    return weights


def serialised(network: StudentNetwork | Mlp) -> bytes:
    """The content of the weights file, for a frozen network."""
    return safetensors.torch.save({name: value.cpu().contiguous() for name, value in network.state_dict().items()})


def picture_hash(picture: Image.Image) -> str:
    """Of the decoded pixels, so that a copy under another name or in another lossless format has the same."""
    return hashlib.sha256(f"{picture.size}".encode() + picture.convert("RGB").tobytes()).hexdigest()[:16]


def thumbnail(picture: Image.Image) -> bytes:
    """The mean colours of 8 × 8 blocks, which resizing and compression hardly change."""
    return picture.convert("RGB").resize((8, 8), Image.Resampling.BOX).tobytes()


class Thumbnails:
    def __init__(self, thumbnails: Iterable[bytes]) -> None:
        self._levels = np.frombuffer(b"".join(thumbnails), np.uint8).reshape(-1, THUMBNAIL_BYTES)

    def has_copy_of(self, other: bytes) -> bool:
        differences = self._levels - np.frombuffer(other, np.uint8).astype(np.float32)
        return bool((np.square(differences).mean(axis=1) <= _SAME_WITHIN**2).any())
