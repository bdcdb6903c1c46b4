"""`cig-audit harden`: the teacher embeds the pictures, the student learns, and it is weighed and measured."""

import hashlib
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from cig_audit.harden.measure import FEWEST_TO_CHOOSE_BY, Trial, Trials
from cig_audit.harden.recipe import Checkpoint, Recipe, StudentFolder, fastest_precision
from cig_audit.harden.teacher import MOST_HELD_OUT, GallerySample, Split, StudentPictures, Teaching, thumbnails_of
from cig_audit.pipeline.base import TextReader
from cig_audit.pipeline.inputs import GallerySource, read_gallery
from cig_audit.progress import Progress, say
from cig_audit.settings.commands import HardenSettings
from cig_audit.settings.run import RetrieverSettings
from cig_audit.store import locked
from cig_core.data.pictures import Picture
from cig_core.data.preprocessing import LinearResize
from cig_core.data.queries import Query, read_queries
from cig_core.data.text import prepared
from cig_core.digests import digest
from cig_core.errors import InputError, QueryError, reraising
from cig_core.loading import Parts
from cig_core.students import Card, Student, Thumbnails, serialised, student_of, thumbnail
from cig_core.students.examples import Trainer
from cig_core.students.mlp import Mlp
from cig_core.students.voting import ARCHITECTURES, StudentNetwork

_TEACHERS_SHARE = 0.5  # of --minutes, at most
_CLOSING_SHARE, _CLOSING_SECONDS = 0.1, 60.0  # the smaller is kept for weighing, measuring and saving
_SAVE_EVERY = 30.0  # seconds
_FEW_PICTURES = 1000
_MOST_PLACES, _ITEMS_FOR_A_PLACE = 10, 8
_GALLERY_ONLY = (
    "the student sees only the gallery's pictures. Its certificates hold all the same, but expect it to recognise only "
    "uploads that look like those."
)
_HELD_OUT = "held-out picture(s), each with the teacher's first result as its target, searched with no text"
_UNTUNED = "With --tuning, the student would be weighed against the text and the pictures' looks, and may certify more."


def harden(settings: HardenSettings, started: float, withheld: Collection[Picture] = ()) -> Card:
    """--minutes count from `started`, a reading of time.monotonic. The student sees no copy of a picture that is
    `withheld`, or that is a reference of the settings' queries, and no such picture helps to choose its weighing."""
    wanted = settings.hardening
    source = read_gallery(settings.data)
    recipe = Recipe.of(wanted, settings.architecture)
    audited = {*withheld, *(query.reference for query in _queries(settings.data.queries, settings, source))}
    tuning = _tuning_queries(settings, source, audited)
    unseen = audited | {query.reference for query in tuning}
    pictures = StudentPictures(source, wanted.images, unseen, recipe.size, recipe.seed)
    with reraising(QueryError, InputError, "the teacher could not embed the pictures"):
        teaching = Teaching(_teacher_spec(settings.retriever, recipe), settings, recipe.bounded)
        if tuning and (not teaching.model.adds or (settings.retriever.composer == "cig" and not recipe.bounded)):
            raise InputError("--tuning weighs the parts of a sum, and this composer is none; leave it out")
        made_of = [teaching.digest(), pictures.digest(), recipe]
        if tuning:
            described = [(each.reference.digest(), each.texts, each.targets, each.excluded) for each in tuning]
            made_of += [described, wanted.k, settings.retriever.text_weight]
        folder = StudentFolder(wanted.out, digest(*made_of), teaching.answers)
        with locked(folder.path):
            if card := folder.finished():
                say(f"{folder.path} is finished already.")
                return card
            teaching.check_index(source)
            return _Hardening(recipe, teaching, source, tuning, wanted.k, folder).carried_out(pictures, started)


def _queries(file: Path | None, settings: HardenSettings, source: GallerySource, keep: bool = True) -> list[Query]:
    return [] if file is None else read_queries(file, source.gallery, keep, settings.data.encoding).queries


def _tuning_queries(settings: HardenSettings, source: GallerySource, audited: Collection[Picture]) -> list[Query]:
    if not (given := _queries(settings.hardening.tuning, settings, source, settings.data.keep_reference)):
        return []
    of_audit = Thumbnails(thumbnails_of(audited))
    queries = [query for query in given if not of_audit.has_copy_of(thumbnail(query.reference.load()))]
    if not queries:
        raise InputError(f"every query of {settings.hardening.tuning} has a picture of the audit's; tune on others")
    if len(queries) < len(given):
        say(f"{len(given) - len(queries):,} tuning queries are left out, since the audit asks about their pictures.")
    if len(queries) < FEWEST_TO_CHOOSE_BY:
        say(f"Warning: {len(queries)} tuning queries are few, so luck will choose the weights. Give 100 or more.")
    return queries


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


@dataclass(frozen=True)
class _Hardening:
    recipe: Recipe
    teaching: Teaching
    source: GallerySource
    tuning: Sequence[Query]
    ks: Sequence[int]
    folder: StudentFolder

    def carried_out(self, pictures: StudentPictures, started: float) -> Card:
        recipe, teaching, folder = self.recipe, self.teaching, self.folder
        if checkpoint := folder.checkpoint():
            read, examples = teaching.examples(pictures.order[: checkpoint.pictures_read], recipe.size)
        else:
            if not recipe.bounded:  # so that a failed download costs none of the teacher's time
                ARCHITECTURES[recipe.architecture].body(True)
            deadline = started + _TEACHERS_SHARE * (recipe.seconds or inf)
            read, examples = teaching.examples(pictures.order, recipe.size, deadline)
        split = pictures.split(examples)
        _warn(split, read, pictures.available)
        targets = [row for query in self.tuning for row in query.targets]
        gallery = teaching.gallery(self.source, split.gallery, targets, len(examples[0].feature), recipe.seed)
        trials = self._trials(split, gallery)
        if checkpoint is None:
            seconds = _training_seconds(recipe, started)
            checkpoint = Checkpoint(folder.recipe, read, split.digest(), seconds, teacher_answers=teaching.answers)
        if checkpoint.pictures_digest != split.digest():
            raise folder.another_recipe()
        resumed = checkpoint.trainer is not None
        trainer = recipe.trainer(split.training, gallery.vectors, teaching.teacher.joined_by_text, resumed)
        _train(trainer, recipe, checkpoint, folder)
        say(f"Trained for {trainer.steps:,} steps on {len(split.training):,} pictures.")
        network = trainer.finished()
        weights = serialised(network)
        student = student_of(self._card(network, weights, split), weights, teaching.model.device)
        card = self._weighed(student, split, gallery, trials)
        folder.save_student(card, weights)
        return card

    @torch.no_grad()
    def _weighed(self, student: Student, split: Split, gallery: GallerySample, each_trial: Sequence[Trial]) -> Card:
        """Its card, with the weighing and the summary. Without tuning queries there is no text to weigh it against."""
        tuned, card = bool(self.tuning), student.card
        chooses = tuned or (student.bounded and len(split.held_out) >= FEWEST_TO_CHOOSE_BY)
        weighs_student = tuned or (chooses and not self.teaching.teacher.joined_by_text)
        of_few_items = min(_MOST_PLACES, max(1, len(gallery.rows) // _ITEMS_FOR_A_PLACE))
        trials = Trials(
            all=each_trial,
            kind="tuning queries, searched" if tuned else _HELD_OUT,
            vectors=gallery.vectors,
            pictures=self._small_pictures(gallery, wanted=chooses and student.bounded),
            mean=F.normalize(torch.stack([each.feature for each in split.training])).mean(dim=0).to(gallery.vectors),
            places=max((k for k in self.ks if k <= _MOST_PLACES), default=min(self.ks, default=of_few_items)),
            steps=self.recipe.against_steps,
            deadline=time.monotonic() + _closing_seconds(self.recipe) / 2,
        )
        if chooses:
            choosing = trials if tuned else replace(trials, all=each_trial[: len(split.held_out)])
            chosen_by = [query.reference for query in self.tuning] or [each.picture for each in split.held_out]
            weighing = choosing.choose(student, weighs_student)
            card = card.model_copy(update={"weighing": weighing, "tuning_thumbnails": sorted(thumbnails_of(chosen_by))})
        sentences = [trials.measure(Student(card, student.network))]
        if chooses:
            sentences.append(f"The weights are: {card.weighing.in_words()}. Their choice flatters that figure.")
        if self.teaching.model.adds and not weighs_student:
            sentences.append(_UNTUNED)
        if split.gallery_only and card.weighing.student:
            sentences.append(f"But {_GALLERY_ONLY}")
        return card.model_copy(update={"summary": " ".join(sentences)})

    def _trials(self, split: Split, gallery: GallerySample) -> list[Trial]:
        """Of the tuning queries, or else of the held-out pictures, with those that are withheld last."""
        if not self.tuning:
            own = {picture: [row] for row, picture in enumerate(self.source.gallery.pictures)}
            unseen = [*split.held_out, *split.withheld][:MOST_HELD_OUT]
            return [
                gallery.trial(self._small(each.picture), each.feature, None, own.get(each.picture, []))
                for each in unseen
            ]
        _, examples = self.teaching.examples([query.reference for query in self.tuning], self.recipe.size)
        features, trials = {each.picture: each.feature for each in examples}, []
        reader = TextReader(self.teaching.models)
        for query in self.tuning:
            if query.reference in features:
                x, w = self._small(query.reference), reader.plain(tuple(map(prepared, query.texts))).w
                trials.append(gallery.trial(x, features[query.reference], w, query.excluded, query.targets))
        return trials

    def _small(self, picture: Picture) -> Tensor:
        resize = LinearResize(self.teaching.teacher.framing, self.recipe.size)
        return resize(picture.load()).to(self.teaching.model.device)

    def _small_pictures(self, gallery: GallerySample, wanted: bool) -> Tensor:
        try:
            if wanted and (pictures := self.source.gallery.pictures):
                return torch.stack([self._small(pictures[row]) for row in gallery.rows])
        except InputError as error:
            say(f"The pictures' looks are not weighed, since that takes every item's picture: {error}")
        side = self.recipe.size if self.recipe.bounded else 2
        return gallery.vectors.new_zeros(()).expand(len(gallery.rows), 3, side, side)

    def _card(self, network: StudentNetwork | Mlp, weights: bytes, split: Split) -> Card:
        recipe, teaching = self.recipe, self.teaching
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
            recipe=self.folder.recipe,
            summary="",
            pictures=sorted(example.hash for example in split.training),
            thumbnails=sorted(example.thumbnail for example in split.training),
        )


def _warn(split: Split, read: int, available: int) -> None:
    if split.withheld:
        say(f"{len(split.withheld):,} picture(s) are withheld from training: they are queries' references, or copies.")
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
