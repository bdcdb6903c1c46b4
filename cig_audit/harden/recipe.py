"""A student's recipe with every default filled in, the trainer that it makes, and the folder that `harden` writes."""

from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from certify.noise import NoisyFront, Stream, seeded
from cig_audit.progress import say
from cig_audit.settings.commands import DEFAULT_MINUTES, MLP_AGAINST_STEPS, MLP_STEPS, StudentSettings
from cig_audit.store import write_whole
from cig_core.batches import Batches
from cig_core.errors import InputError
from cig_core.models.kernels import cpu_has_bf16
from cig_core.students import CARD, DTYPES, MLP, WEIGHTS, Card, Precision, read_card, read_weights, same_answers
from cig_core.students.examples import Example, Trainer
from cig_core.students.mlp_training import MLP_SIZE, MlpTrainer
from cig_core.students.voting import ARCHITECTURES, StudentNetwork
from cig_core.students.voting_training import StudentTrainer

_PIXELS_PER_SIGMA = 200  # one step has the length side·√3/255, which this makes 1.36 σ
CHECKPOINT = "checkpoint.pt"


@dataclass(frozen=True)
class Recipe:
    architecture: str
    size: int
    against_steps: float
    sigma: float | None  # None for an mlp
    precision: Precision | None  # None: float32, though the training may use bf16
    seconds: float | None  # one of these two is given
    steps: int | None
    seed: int
    augmentation: float | None

    @classmethod
    def of(cls, wanted: StudentSettings, architecture: str) -> "Recipe":
        if architecture == MLP:
            size = wanted.student_size or MLP_SIZE
            steps = wanted.steps or (None if wanted.minutes else MLP_STEPS)
            sigma = None
            against_steps = wanted.against_steps or MLP_AGAINST_STEPS
        else:
            size = wanted.student_size or ARCHITECTURES[architecture].size
            steps = wanted.steps
            sigma = wanted.sigma or (wanted.against_steps or 1) * size / _PIXELS_PER_SIGMA
            against_steps = wanted.against_steps or float(f"{sigma * _PIXELS_PER_SIGMA / size:.2g}")
        return cls(
            architecture=architecture,
            size=size,
            against_steps=against_steps,
            sigma=sigma,
            precision=wanted.student_precision,
            seconds=None if steps else 60 * (wanted.minutes or DEFAULT_MINUTES),
            steps=steps,
            seed=wanted.seed,
            augmentation=wanted.augmentation,
        )

    @property
    def bounded(self) -> bool:
        return self.architecture == MLP

    def trainer(self, examples: Sequence[Example], gallery: Tensor, with_text: bool, resumed: bool) -> Trainer:
        with seeded(Stream.of(self.seed, "student")):
            if self.bounded:
                return MlpTrainer(examples, gallery, self.against_steps, self.seed, self.augmentation, with_text)
            network = StudentNetwork(self.architecture, gallery.shape[1], pretrained=not resumed).to(gallery.device)
        return StudentTrainer(
            network,
            examples,
            gallery,
            self._noise,
            training_dtype=DTYPES[self.precision or fastest_precision(gallery.device)],
            stored_dtype=DTYPES[self.precision or "float32"],
            seed=self.seed,
            augmentation=1.0 if self.augmentation is None else self.augmentation,
            keeps_codes=with_text,
        )

    def _noise(self, images: Tensor, share: float, draw: int) -> Tensor:
        assert self.sigma is not None
        front = NoisyFront(share * self.sigma, self.seed, Batches(len(images)))
        return front.one_copy_each(images, Stream.of(self.seed, "training", draw))


def fastest_precision(device: torch.device) -> Precision:
    native = cpu_has_bf16() if device.type == "cpu" else torch.cuda.is_bf16_supported(including_emulation=False)
    return "bf16" if native else "float32"


@dataclass(frozen=True)
class Checkpoint:
    recipe: str
    pictures_read: int
    pictures_digest: str
    seconds: float | None  # that the whole training may take; None with --steps
    share: float = 0  # of the training that is done
    trainer: dict[str, Any] | None = None
    teacher_answers: Sequence[float] = ()


@dataclass(frozen=True)
class StudentFolder:
    path: Path
    recipe: str  # what the folder holds must have been made by this one
    teacher_answers: Sequence[float]  # and by a teacher that answers like this

    def finished(self) -> Card | None:
        """A card whose weights are gone or damaged is deleted, so that the student is trained again."""
        if not (self.path / CARD).exists():
            return None
        card = read_card(self.path)
        self._require_own(card)
        try:
            read_weights(self.path, card)
        except InputError:
            say(f"{self.path / WEIGHTS} is missing or damaged, so the student is trained again.")
            (self.path / CARD).unlink()
            return None
        return card

    def checkpoint(self) -> Checkpoint | None:
        file = self.path / CHECKPOINT
        if not file.exists():
            return None
        try:
            checkpoint = Checkpoint(**torch.load(file, "cpu", weights_only=True))
        except Exception as error:  # unpickling raises many types for a damaged file
            raise InputError(f"{file} is damaged, or not a student's; delete it, or choose another --out") from error
        self._require_own(checkpoint)
        return checkpoint

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        content = BytesIO()
        torch.save(vars(checkpoint), content)
        write_whole(self.path / CHECKPOINT, content.getvalue())

    def save_student(self, card: Card, weights: bytes) -> None:
        """The card comes last, since it says that the student is finished."""
        write_whole(self.path / WEIGHTS, weights)
        write_whole(self.path / CARD, card.model_dump_json(indent=1) + "\n")
        (self.path / CHECKPOINT).unlink(missing_ok=True)

    def another_recipe(self) -> InputError:
        return InputError(f"{self.path} holds a student of other pictures, settings or teacher; choose another --out")

    def _require_own(self, stored: Card | Checkpoint) -> None:
        if stored.recipe != self.recipe or not same_answers(stored.teacher_answers, self.teacher_answers):
            raise self.another_recipe()
