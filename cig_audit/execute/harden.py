"""The driver of `cig-audit harden`: the teacher embeds the pictures, the student learns, and the two are compared."""

import hashlib
import re
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import inf

import torch
from torch import Tensor

from certify.sampling.front import NoisyFront
from certify.sampling.noise import Stream
from certify.sampling.seeding import seeded
from cig_audit.config.hardening import DEFAULT_MINUTES, HardenSettings, StudentSettings
from cig_audit.config.settings import RetrieverSettings
from cig_audit.prepare.inputs import read_gallery
from cig_audit.prepare.student_pictures import Split, StudentPictures
from cig_audit.progress import Progress, say
from cig_audit.storage.student_folder import Checkpoint, StudentFolder, locked
from cig_core.batches import Batches
from cig_core.data.pictures import Picture
from cig_core.digests import digest
from cig_core.embeddings import Cache
from cig_core.errors import InputError, QueryError
from cig_core.loading import Parts, load_model
from cig_core.models.hardened import teacher_of
from cig_core.models.kernels import cpu_has_bf16
from cig_core.models.student_networks import ARCHITECTURES, StudentNetwork
from cig_core.models.students import DTYPES, Card, Precision, serialised
from cig_core.retriever import Embedder
from cig_core.training.student import StudentTrainer
from cig_core.training.student_examples import Example, ExampleMaker
from cig_core.training.student_match import measure

_PIXELS_PER_SIGMA = 200  # one step has the length side·√3/255, which this makes 1.36 σ
_TEACHERS_SHARE = 0.5  # of --minutes, at most
_CLOSING_SHARE, _CLOSING_SECONDS = 0.1, 10.0  # the smaller is kept for measuring and saving
_SAVE_EVERY = 30.0  # seconds
_FEW_PICTURES = 1000
_FEWEST_IN_A_HURRY = 16
_GALLERY_ONLY = (
    "the student sees only the gallery's pictures. Its certificates hold all the same, but expect it to recognise only "
    "uploads that look like those."
)


@dataclass(frozen=True)
class _Recipe:
    """The settings, with every default filled in."""

    architecture: str
    size: int
    sigma: float
    precision: Precision
    seconds: float | None  # one of these two is given
    steps: int | None
    seed: int
    augmentation: float

    @classmethod
    def of(cls, wanted: StudentSettings, device: torch.device) -> "_Recipe":
        size = wanted.student_size or ARCHITECTURES[wanted.student].size
        sigma = wanted.sigma or size / _PIXELS_PER_SIGMA
        precision = wanted.student_precision or _fastest_precision(device)
        seconds = None if wanted.steps else 60 * (wanted.minutes or DEFAULT_MINUTES)
        return cls(wanted.student, size, sigma, precision, seconds, wanted.steps, wanted.seed, wanted.augmentation)

    def noise(self, purpose: str, images: Tensor, share: float, draw: int) -> Tensor:
        front = NoisyFront(share * self.sigma, self.seed, Batches(len(images)))
        return front.one_copy_each(images, Stream.of(self.seed, purpose, draw))


def harden(settings: HardenSettings, started: float, withheld: Collection[Picture] = ()) -> Card:
    """--minutes count from `started`, a reading of time.monotonic. The student never sees the pictures `withheld`."""
    wanted = settings.hardening
    device = Parts(settings.retriever).device
    recipe, spec = _Recipe.of(wanted, device), _teacher_spec(settings.retriever, device)
    pictures = StudentPictures(read_gallery(settings.data), wanted.images, recipe.size, recipe.seed)
    with seeded(Stream.of("load")):  # as an audit loads it, so that random weights are the same ones
        model = load_model(spec)
    teacher = teacher_of(model)
    assert isinstance(model, Embedder)
    folder = StudentFolder(wanted.out, digest(teacher.fingerprint, teacher.framing, pictures.names_digest(), recipe))
    with locked(folder.path):
        if card := folder.finished():
            say(f"{folder.path} is finished already.")
            return card
        checkpoint = folder.checkpoint()
        if checkpoint is None:  # so that a failed download costs none of the teacher's time
            ARCHITECTURES[recipe.architecture].body(True)
        batches = Batches(settings.machine.batch_size or Batches.size_for(model.image_size, device))
        try:
            cache = Cache(model, f"{spec.precision}, a teacher's features") if settings.machine.cache else None
            maker = ExampleMaker(teacher, recipe.size, batches, cache, skip=lambda why: say(f"Left out {why}"))
            if checkpoint:
                read, examples = _examples(maker, pictures.order[: checkpoint.pictures_read], deadline=inf)
            else:
                read, examples = _examples(maker, pictures.order, started + _TEACHERS_SHARE * (recipe.seconds or inf))
        except QueryError as error:
            raise InputError(f"the teacher could not embed the pictures: {error}") from error
        split = pictures.split(examples, withheld)
        _warn(split, read, pictures.available)
        checkpoint = checkpoint or Checkpoint(folder.recipe, read, split.digest(), _training_seconds(recipe, started))
        if checkpoint.pictures_digest != split.digest():
            raise folder.another_recipe()
        network = _train(recipe, split, device, checkpoint, folder).freeze(DTYPES[recipe.precision])
        # Codes keep a text from outweighing the picture, but blur what the picture shows.
        if not teacher.joined_by_text:
            network.codes = None
        weights = serialised(network)
        card = Card(
            architecture=recipe.architecture,
            precision=recipe.precision,
            size=recipe.size,
            sigma=recipe.sigma,
            dimension=len(network.centre),
            codes=0 if network.codes is None else len(network.codes),
            teacher=teacher.fingerprint,
            teacher_name=re.split(r"[/\\]", spec.retriever or spec.model)[-1],
            weights_sha256=hashlib.sha256(weights).hexdigest(),
            recipe=folder.recipe,
            summary=_summary(network, split, recipe),
            pictures=sorted(example.hash for example in split.training),
        )
        folder.save_student(card, weights)
    return card


def _fastest_precision(device: torch.device) -> Precision:
    native = cpu_has_bf16() if device.type == "cpu" else torch.cuda.is_bf16_supported(including_emulation=False)
    return "bf16" if native else "float32"


def _teacher_spec(spec: RetrieverSettings, device: torch.device) -> RetrieverSettings:
    """CIG's generator plays no part in training, so it is not loaded."""
    if spec.composer == "cig":
        spec = spec.model_copy(update={"composer": None if spec.retriever else spec.base})
    if "precision" not in spec.model_fields_set and not spec.retriever and not spec.model.endswith(".onnx"):
        spec = spec.model_copy(update={"precision": _fastest_precision(device)})
    return spec


def _examples(maker: ExampleMaker, pictures: Sequence[Picture], deadline: float) -> tuple[int, list[Example]]:
    """How many of `pictures` were read before the deadline, and their examples."""
    read, examples = 0, []
    with Progress("Teacher", len(pictures), "pictures") as progress:
        for count, batch in maker.batches_of(pictures):
            read += count
            examples += batch
            progress.advance(count)
            if time.monotonic() > deadline and read >= _FEWEST_IN_A_HURRY:
                break
    return read, examples


def _warn(split: Split, read: int, available: int) -> None:
    if read < available:
        say(
            f"Warning: only {read:,} of the {available:,} pictures are used, chosen at random. The teacher gets half "
            "of --minutes, and their small copies get 4 GiB of memory."
        )
    if split.gallery_only:
        say(f"Warning: {_GALLERY_ONLY} Give pictures like your users' uploads with --images.")
    elif len(split.training) < _FEW_PICTURES:
        say(
            f"Warning: {len(split.training):,} pictures are few. The student may learn them by heart, and do badly on "
            f"others. Give {_FEW_PICTURES:,} or more."
        )


def _training_seconds(recipe: _Recipe, started: float) -> float | None:
    if recipe.seconds is None:
        return None
    left = recipe.seconds - (time.monotonic() - started) - min(_CLOSING_SHARE * recipe.seconds, _CLOSING_SECONDS)
    if left <= 0:
        raise InputError(f"--minutes {recipe.seconds / 60:g} ran out before training could begin; give it longer")
    return left


def _train(
    recipe: _Recipe, split: Split, device: torch.device, start: Checkpoint, folder: StudentFolder
) -> StudentNetwork:
    began = saved = time.monotonic()
    with seeded(Stream.of(recipe.seed, "student")):
        network = StudentNetwork(recipe.architecture, split.gallery.shape[1], pretrained=start.trainer is None)
    noise, dtype = partial(recipe.noise, "training"), DTYPES[recipe.precision]
    trainer = StudentTrainer(
        network.to(device), split.training, split.gallery.to(device), noise, dtype, recipe.seed, recipe.augmentation
    )
    if start.trainer:
        trainer.restore(start.trainer)
        say(f"Resuming after step {trainer.steps:,}, with {start.share:.0%} of the training done.")
    share = start.share
    with Progress("Student", 100, "percent", done=int(100 * share)) as progress:
        while share < 1:
            loss, now = trainer.step(share), time.monotonic()
            if recipe.steps:
                share = trainer.steps / recipe.steps
            else:
                assert start.seconds is not None
                share = min(1.0, start.share + (now - began) / start.seconds)
            if percent := int(100 * share) - progress.done:
                progress.advance(percent, f"step {trainer.steps:,}, loss {loss:.2f}")
            if now - saved >= _SAVE_EVERY:
                folder.save_checkpoint(replace(start, share=share, trainer=trainer.state()))
                saved = now
    say(f"Trained for {trainer.steps:,} steps on {len(split.training):,} pictures.")
    return network


def _summary(network: StudentNetwork, split: Split, recipe: _Recipe) -> str:
    gallery = split.gallery.to(network.centre.device)
    student, blind = measure(network, split.held_out, gallery, partial(recipe.noise, "held out"))
    summary = (
        f"On {len(split.held_out):,} held-out picture(s) under noise, the student's cosine to its teacher is "
        f"{student.cosine:.2f}, and their nearest of {len(gallery):,} gallery items is the same "
        f"{student.agreement:.0%} of the time. An answer that ignores the picture scores "
        f"{blind.cosine:.2f} and {blind.agreement:.0%}."
    )
    return f"{summary} But {_GALLERY_ONLY}" if split.gallery_only else summary
