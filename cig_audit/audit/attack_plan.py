"""From the attacks' settings to the objects of `attacks`: which threats meet which retrievers, and with what tools."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from PIL import Image
from torch import Tensor

from attacks import objectives
from attacks.apgd import Loss
from attacks.objectives import Goal
from attacks.planting import Planter
from attacks.threats import THREATS
from attacks.threats.threat import AttackOptions, Hub, Threat
from attacks.victims import Victim
from certify.noise import Stream, seeded
from certify.rankers import Texts, VectorRanker
from certify.rivals import Vectors
from cig_audit.audit.job import Job
from cig_audit.checks.preflight import CheckedQuery, gradient, is_usable
from cig_audit.pipeline.base import Parts, Pipeline, Question, TextReader
from cig_audit.pipeline.inputs import GallerySource
from cig_audit.pipeline.models import Models
from cig_audit.pipeline.plain import PlainSearch, plain_intake
from cig_audit.progress import Progress, say
from cig_audit.settings.run import RetrieverSettings, Settings
from cig_core.batches import Batches
from cig_core.data.preprocessing import resized, to_image
from cig_core.embeddings import Cache, embed
from cig_core.errors import InputError, QueryError, did_you_mean, reraising
from cig_core.factories import UsersFunction
from cig_core.loading import load_model
from cig_core.retriever import BoundQuery, Model, Request, fixed_generators
from reports.records import RetrieverName

_GRID = (0.25, 0.5, 1, 2, 4, 8)  # the default ℓ2 budgets, in units of the largest σ, or else of two steps
_MOST_QUERIES_WITH_INPUTS_KEPT = 100  # at 224 pixels, each winning input is a file of 0.6 MB
MADE_FOR = slice(0, 32, 2)  # of the run's order. The others are held out, in any sample of it
_LONGER = 8  # than the attack on one query


def threats_of(settings: Settings) -> list[type[Threat]]:
    for name in settings.attacks.threat:
        if name not in THREATS:
            raise InputError(f'--threat "{name}"{did_you_mean(name, THREATS)}: choose from {", ".join(THREATS)}')
    return [threat for name, threat in THREATS.items() if name in settings.threats]


def victims_of(threat: type[Threat], settings: Settings, pipeline: Pipeline) -> tuple[RetrieverName, ...]:
    if settings.attacks.attack_retriever:
        return settings.attacks.attack_retriever
    if not settings.draws_noise:
        return ("plain",)
    if not pipeline.has_smoothed:
        return "plain", "served"
    if threat.tests_served_through_mean and pipeline.has_mean and not settings.serves:
        return "plain", "smoothed"
    return "plain", "smoothed", "served"


def attack_options(
    settings: Settings, planned: int, side: int, promoted: int | None, users_attacks: Sequence[UsersFunction]
) -> AttackOptions:
    """`side` is that of the defended retriever's input."""
    attacks, certificates = settings.attacks, settings.certificates
    minimal = attacks.attack == "minimal"
    attacked = min(planned, attacks.attack_queries or planned)
    one_step = side * 3**0.5 / 255
    unit = max(certificates.sigma) or 2 * one_step
    return AttackOptions(
        minimal=minimal,
        l2_budgets=attacks.attack_radius or tuple(unit * multiple for multiple in _GRID),
        linf_budgets=tuple(steps / 255 for steps in attacks.attack_linf),
        upload_steps=attacks.attack_upload_steps,
        edits=attacks.attack_edits,
        planted=attacks.attack_planted or certificates.planted or None,
        steps=attacks.attack_steps,
        promoted=promoted,
        ranks_only=attacks.ranks_only,
        requests=attacks.attack_requests,
        users_attacks=users_attacks,
        keeps_inputs=minimal or attacked <= _MOST_QUERIES_WITH_INPUTS_KEPT,
    )


def planters_of(parts: Parts, settings: Settings, start: Image.Image) -> dict[Vectors, Planter]:
    """For the plain retriever's gallery, and the defended one's. A service keeps its gallery to itself."""
    planters = {}
    for models, gallery, looks in (
        (parts.models, parts.vectors, None),
        (parts.models.defended_side(), parts.defended_vectors, parts.models.looks),
    ):
        if gallery is not None and gallery not in planters:
            intake = plain_intake(models, start, _plants_by_gradient(models, start))
            budget, columns = settings.attacks.attack_upload_steps, looks.columns_of if looks else None
            planters[gallery] = Planter(intake, models.plain.embed_gallery, budget, columns)
    return planters


def _plants_by_gradient(models: Models, start: Image.Image) -> bool:
    with suppress(QueryError):
        as_item = BoundQuery(lambda images, _: models.plain.embed_gallery(images))
        return gradient(as_item, lambda images: images, models.plain_input(start)) is not None
    return False


class Surrogate:
    """--transfer-from, bound to one query. It reads the victim's input, resized to its own size."""

    def __init__(self, model: Model, gallery: Vectors, job: Job) -> None:
        self.model, self.gallery = model, gallery
        self.reference = model.preprocess(job.upload).to(model.device)

    def __call__(self, victim: Victim, goal: Goal) -> Loss:
        ranker = VectorRanker(victim.ranker.texts, victim.ranker.scope, goal.k, self._bind, self.gallery)
        _ = ranker.query  # the text is read now, outside any gradient

        def loss(images: Tensor, step: int) -> Tensor:
            g = ranker.embed(resized(images, self.model.image_size), fixed_generators(len(images)))
            return objectives.loss(ranker, g, goal)

        return loss

    def _bind(self, texts: Texts) -> BoundQuery:
        return self.model.bind(Request(texts, self.reference))


def surrogate_settings(settings: Settings) -> RetrieverSettings | None:
    name, own = settings.attacks.transfer_from, settings.retriever
    if name is None or settings.attacks.attack == "none":
        return None
    if name.rpartition(":")[0].endswith(".py"):
        return RetrieverSettings(retriever=name, device=own.device)
    model, _, weights = name.partition("@")
    return RetrieverSettings(
        model=model, pretrained=weights or None, device=own.device, precision=own.precision, text_weight=own.text_weight
    )


def load_surrogate(settings: RetrieverSettings) -> Model:
    with reraising(InputError, InputError, "--transfer-from"), seeded(Stream.of("load", "surrogate")):
        model = load_model(settings)
    if not model.embeds:
        raise InputError("--transfer-from needs a model with gradients, and this one returns only ranked ids")
    return model


@torch.no_grad()
def surrogate_vectors(model: Model, source: GallerySource, example: CheckedQuery, settings: Settings) -> Tensor:
    """The gallery as the attacker's model sees it. A model that would make the attack feeble is refused."""
    if not (pictures := source.gallery.pictures):
        raise InputError("--transfer-from embeds the gallery's pictures with the other model; give --gallery")
    with reraising(QueryError, InputError, "--transfer-from"):
        request = Request(example.texts, model.preprocess(example.upload).to(model.device))
        query = model.bind(request)
        found = None if query.h is None else gradient(query, lambda images: images, request.reference)
        if found is None or not is_usable(found):
            raise InputError("--transfer-from needs a model with gradients, and this one has none")
        with Progress("Gallery, for --transfer-from", len(pictures), "images") as progress:
            size = settings.machine.batch_size or Batches.size_for(model.image_size, model.device)
            cache = Cache(model, settings.retriever.precision) if settings.machine.cache else None
            return embed(model, pictures, source.files, Batches(size, progress=progress.advance), cache).vectors


@torch.no_grad()
def make_hub(parts: Parts, settings: Settings, jobs: Sequence[Job]) -> Hub | None:
    """It is made against the plain retriever."""
    if not jobs or (gallery := parts.vectors) is None:
        return None
    say(f"Making one picture to plant for {len(jobs)} queries")
    planter, stream = planters_of(parts, settings, jobs[0].upload)[gallery], Stream.of(settings.seed, "hub")
    directions, bars = [], []
    with reraising(QueryError, InputError, "--threat gallery could not make its picture to plant"), seeded(stream):
        for job in jobs:
            reader = TextReader(parts.models, job.upload, job.pseudo_target)
            bound = PlainSearch.of(parts, Question.of(job.query, reader))
            direction = bound.direction(bound.image_part(job.upload))
            directions.append(direction)
            bars.append(gallery.unit(gallery.best(direction, bound.ranker.scope.candidates, 1))[0] @ direction)
        steps = _LONGER * settings.attacks.attack_steps
        made = planter.craft(to_image(planter.intake.x), torch.stack(directions), torch.stack(bars), steps, stream)
    return Hub(made.png, frozenset(job.query.id for job in jobs))
