"""The driver of `cig-audit harden`: the teacher embeds the pictures, the student learns, and it is measured."""

import hashlib
import time
from collections.abc import Collection
from dataclasses import replace
from math import inf

import torch
import torch.nn.functional as F

from cig_audit.harden.measure import measure
from cig_audit.harden.recipe import Checkpoint, Recipe, StudentFolder, Trainer, fastest_precision, locked
from cig_audit.harden.teacher import Split, StudentPictures, Teaching
from cig_audit.pipeline.inputs import GallerySource, read_gallery
from cig_audit.progress import Progress, say
from cig_audit.settings.commands import HardenData, HardenSettings
from cig_audit.settings.run import RetrieverSettings
from cig_core.data.pictures import Picture
from cig_core.data.queries import read_queries
from cig_core.digests import digest
from cig_core.errors import InputError, QueryError
from cig_core.loading import Parts
from cig_core.students import Card, serialised, student_of
from cig_core.students.mlp import Mlp
from cig_core.students.voting import ARCHITECTURES, StudentNetwork

_TEACHERS_SHARE = 0.5  # of --minutes, at most
_CLOSING_SHARE, _CLOSING_SECONDS = 0.1, 60.0  # the smaller is kept for measuring and saving
_SAVE_EVERY = 30.0  # seconds
_FEW_PICTURES = 1000
_GALLERY_ONLY = (
    "the student sees only the gallery's pictures. Its certificates hold all the same, but expect it to recognise only "
    "uploads that look like those."
)


def harden(settings: HardenSettings, started: float, withheld: Collection[Picture] = ()) -> Card:
    """--minutes count from `started`, a reading of time.monotonic. The student sees no copy of a picture that is
    `withheld`, or that is a reference of the settings' queries."""
    wanted = settings.hardening
    source = read_gallery(settings.data)
    recipe = Recipe.of(wanted, settings.architecture)
    unseen = {*withheld, *_references(settings.data, source)}
    pictures = StudentPictures(source, wanted.images, unseen, recipe.size, recipe.seed)
    try:
        teaching = Teaching(_teacher_spec(settings.retriever, recipe), settings.machine, recipe.bounded)
        folder = StudentFolder(wanted.out, digest(teaching.digest(), pictures.digest(), recipe), teaching.answers)
        with locked(folder.path):
            if card := folder.finished():
                say(f"{folder.path} is finished already.")
                return card
            teaching.check_index(source)
            return _make_student(recipe, teaching, source, pictures, folder, started)
    except QueryError as error:
        raise InputError(f"the teacher could not embed the pictures: {error}") from error


def _references(data: HardenData, source: GallerySource) -> list[Picture]:
    if data.queries is None:
        return []
    task = read_queries(data.queries, source.gallery, keep_reference=True, encoding=data.encoding)
    return [query.reference for query in task.queries]


def _teacher_spec(spec: RetrieverSettings, recipe: Recipe) -> RetrieverSettings:
    """CIG's generator plays no part in training, so it is not loaded. An mlp's output is added to the text's, so it
    guards other composers with their model's sum. Its teacher keeps the audit's precision, to share its embeddings."""
    if spec.composer == "cig" or (recipe.bounded and spec.composer == "cig-frozen"):
        spec = spec.model_copy(update={"composer": None if spec.retriever else spec.base})
    if recipe.bounded and spec.composer in ("inversion", "cirevl"):
        spec = spec.model_copy(update={"composer": "sum"})
    if recipe.bounded or "precision" in spec.model_fields_set or spec.retriever or spec.model.endswith(".onnx"):
        return spec
    return spec.model_copy(update={"precision": fastest_precision(Parts(spec).device)})


def _make_student(
    recipe: Recipe,
    teaching: Teaching,
    source: GallerySource,
    pictures: StudentPictures,
    folder: StudentFolder,
    started: float,
) -> Card:
    if checkpoint := folder.checkpoint():
        read, examples = teaching.examples(pictures.order[: checkpoint.pictures_read], recipe.size, deadline=inf)
    else:
        if not recipe.bounded:  # so that a failed download costs none of the teacher's time
            ARCHITECTURES[recipe.architecture].body(True)
        deadline = started + _TEACHERS_SHARE * (recipe.seconds or inf)
        read, examples = teaching.examples(pictures.order, recipe.size, deadline)
    split = pictures.split(examples)
    _warn(split, read, pictures.available)
    usual = F.normalize(torch.stack([example.feature for example in split.training])).mean(dim=0)
    gallery = teaching.gallery(source, split.gallery, len(usual), recipe.seed)
    checkpoint = checkpoint or folder.first_checkpoint(read, split.digest(), _training_seconds(recipe, started))
    if checkpoint.pictures_digest != split.digest():
        raise folder.another_recipe()
    resumed = checkpoint.trainer is not None
    trainer = recipe.trainer(split.training, gallery.vectors, teaching.teacher.joined_by_text, resumed)
    _train(trainer, recipe, checkpoint, folder)
    say(f"Trained for {trainer.steps:,} steps on {len(split.training):,} pictures.")
    network = trainer.finished()
    weights = serialised(network)
    card = _card(network, weights, recipe, teaching, split, folder)
    student, deadline = (
        student_of(card, weights, teaching.model.device),
        time.monotonic() + _closing_seconds(recipe) / 2,
    )
    found = measure(student, teaching.teacher.framing, split.held_out, gallery, usual, recipe.against_steps, deadline)
    summary = f"{found.in_words()} But {_GALLERY_ONLY}" if split.gallery_only else found.in_words()
    card = card.model_copy(update={"summary": summary})
    folder.save_student(card, weights)
    return card


def _warn(split: Split, read: int, available: int) -> None:
    if split.withheld:
        say(f"{split.withheld:,} picture(s) are withheld from training: they are queries' references, or copies.")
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


def _closing_seconds(recipe: Recipe) -> float:
    return inf if recipe.seconds is None else min(_CLOSING_SHARE * recipe.seconds, _CLOSING_SECONDS)


def _training_seconds(recipe: Recipe, started: float) -> float | None:
    if recipe.seconds is None:
        return None
    left = recipe.seconds - (time.monotonic() - started) - _closing_seconds(recipe)
    if left <= 0:
        raise InputError(f"--minutes {recipe.seconds / 60:g} ran out before training could begin; give it longer")
    return left


def _train(trainer: Trainer, recipe: Recipe, start: Checkpoint, folder: StudentFolder) -> None:
    began = saved = time.monotonic()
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


def _card(
    network: StudentNetwork | Mlp,
    weights: bytes,
    recipe: Recipe,
    teaching: Teaching,
    split: Split,
    folder: StudentFolder,
) -> Card:
    return Card(
        architecture=recipe.architecture,
        precision=recipe.precision or "float32",
        size=recipe.size,
        sigma=recipe.sigma,
        against_steps=recipe.against_steps if recipe.bounded else None,
        layout=network.layout if isinstance(network, Mlp) else None,
        dimension=len(network.centre),
        codes=0 if isinstance(network, Mlp) or network.codes is None else len(network.codes),
        teacher=teaching.teacher.fingerprint,
        teacher_name=teaching.name,
        teacher_answers=teaching.answers,
        weights_sha256=hashlib.sha256(weights).hexdigest(),
        recipe=folder.recipe,
        summary="",
        pictures=sorted(example.hash for example in split.training),
        thumbnails=sorted(example.thumbnail for example in split.training),
    )
