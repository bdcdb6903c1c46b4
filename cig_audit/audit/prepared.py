"""Everything that a run needs before its first query: the models, checked, and the gallery, embedded."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from certify.methods import METHODS
from certify.offsets import text_pool
from cig_audit.audit import attack_plan
from cig_audit.audit.job import Job, RunContext, query_record
from cig_audit.audit.query import work_for
from cig_audit.checks import preflight
from cig_audit.checks.fingerprint import REFERENCES
from cig_audit.checks.independence import retried
from cig_audit.pipeline import served_pipeline
from cig_audit.pipeline.base import Parts, Pipeline, default_method
from cig_audit.pipeline.gallery import Catalogue
from cig_audit.pipeline.inputs import Inputs
from cig_audit.pipeline.models import Models
from cig_audit.settings.run import Settings
from cig_audit.settings.spec import PipelineSpec
from cig_core.data.gallery import Gallery
from cig_core.errors import InputError, QueryError, did_you_mean, refuse
from cig_core.factories import UsersFunction
from cig_core.retriever import Model
from reports.records import QueryRecord, Work

_PREFLIGHT_QUERIES = 4
TEXT_IGNORED = "This retriever ignores the text that it was given, and searches by the picture alone."


def require_text(model: Model, inputs: Inputs) -> None:
    if model.uses_text and not inputs.task.has_text:
        raise InputError(preflight.NO_TEXT)


@dataclass(frozen=True)
class PreparedRun:
    inputs: Inputs
    pipeline: Pipeline
    models: Models
    context: RunContext
    findings: preflight.Findings
    device: str  # the kind on which samples are drawn; the noise depends on it
    first_references: list[Tensor]  # the defended model's inputs, by which to tell that it has not changed

    @classmethod
    def open(cls, settings: Settings, inputs: Inputs, spec: PipelineSpec | None = None) -> "PreparedRun":
        """`spec` is a stored run's, where one is taken up again."""
        source, spec = inputs.source, spec or PipelineSpec.of(settings)
        plants = any(threat.plants for threat in attack_plan.threats_of(settings))
        promoted = _promoted(settings.attacks.promote, source.gallery)
        if "text" in spec.smoothing.offset and (not source.gallery.pictures or len(source.gallery) < 2):
            raise InputError("--offset text is computed on gallery images; give --gallery")
        for side in filter(None, (spec.retriever, spec.guard)):
            preflight.check_before_loading(side, inputs.task)
        bounds = _users_functions("bound", settings.certificates.bound if settings.certificates.certify else ())
        of_pixels = "pixels" in settings.attacks.threat
        attacks = _users_functions("attack", settings.attacks.attack_with if of_pixels else ())
        far_gpus = _only_the_cluster_has_gpus(settings)
        models = Models.load(spec.on("cpu") if far_gpus else spec, settings.machine.batch_size)
        require_text(models.plain, inputs)
        require_text(models.defended, inputs)
        examples = _examples(models, inputs)
        findings = preflight.check(models, settings, examples, source.gallery)
        catalogue = Catalogue.of(spec, models, source, settings.machine.cache)
        if (vectors := catalogue.defended_vectors) is not None and vectors.shape[1] != findings.dimension:
            raise InputError(f"the index has dimension {vectors.shape[1]}, but the model gives {findings.dimension}")
        pipeline = served_pipeline(Parts(spec, models, catalogue, settings.seed))
        if "smoothed" in settings.attacks.attack_retriever and not pipeline.has_smoothed:
            raise InputError(f"this run has no smoothed retriever; to attack {pipeline.record.words}, say served")
        if bounds and not pipeline.has_mean:
            raise InputError(
                "--bound is about the mean of noisy embeddings, which a guard, an mlp student and a retriever that "
                "returns only ids do not have"
            )
        options = attack_plan.attack_options(settings, len(inputs.order), models.smoothed.image_size, promoted, attacks)
        context = RunContext(
            settings=settings,
            spec=spec,
            catalogue=catalogue,
            default_method=default_method(settings, pipeline.methods),
            planned=len(inputs.order),
            differentiable=findings.differentiable,
            attack_options=options,
            users_bounds=bounds,
        )
        if other := attack_plan.surrogate_settings(settings.changed(device="cpu") if far_gpus else settings):
            models = replace(models, surrogate=(surrogate := attack_plan.load_surrogate(other)))
            seen = attack_plan.surrogate_vectors(surrogate, source, examples[0], settings)
            context = replace(context, catalogue=replace(catalogue, surrogate_vectors=seen.cpu().numpy()))
        if plants and not settings.machine.dry_run:
            hub = attack_plan.make_hub(pipeline.parts, settings, _jobs_for_hub(inputs))
            context = replace(context, attack_options=replace(options, hub=hub))
        device = "cuda" if far_gpus else models.defended.device.type
        references = [each.request(models.defended_side()).reference for each in examples[:REFERENCES]]
        return cls(inputs, pipeline, models, context, findings, device, references)

    @property
    def settings(self) -> Settings:
        return self.context.settings

    def attacked(self, position: int) -> bool:
        attacks = self.settings.attacks
        return attacks.attack != "none" and position in self.inputs.order[: attacks.attack_queries]

    def query_record(self, position: int) -> QueryRecord:
        return query_record(self.inputs.task.queries[position], position, self.attacked(position), self.context.ids)

    def job(self, position: int, work: Collection[Work] | None = None) -> Job:
        """By default, all that the query is owed."""
        job, attacked = _job(self.inputs, position), self.attacked(position)
        pictures, query = self.inputs.source.gallery.pictures, job.query
        rows = []
        if "text" in self.context.spec.smoothing.offset:
            rows = text_pool(self.settings.seed, query.texts, len(pictures), query.reference_row)
        return replace(
            job,
            pool=[self.models.smoothed_input(pictures[row].load()).cpu() for row in rows],
            attacked=attacked,
            shares_reference=query.reference in self.inputs.shared_references,
            work=frozenset(work_for(self.context, attacked) if work is None else work),
        )


def _job(inputs: Inputs, position: int) -> Job:
    query = inputs.task.queries[position]
    supplied = inputs.pseudo_targets.get(query.id)
    return Job(position, query, query.reference.load(), supplied.load() if supplied else None)


def _examples(models: Models, inputs: Inputs) -> list[preflight.CheckedQuery]:
    examples, problems = [], []
    for position in inputs.order[:_PREFLIGHT_QUERIES]:
        try:
            job = _job(inputs, position)
            retried(models.plain_input)(job.upload)
            examples.append(preflight.CheckedQuery(job.upload, job.query.texts, job.pseudo_target))
        except (InputError, QueryError) as error:
            problems.append(str(error))
    refuse(problems)
    return examples


def _users_functions(kind: str, specs: Collection[str]) -> tuple[UsersFunction, ...]:
    """By name, so that the order in which they are given changes no record."""
    functions = tuple(sorted((UsersFunction.load(kind, spec) for spec in specs), key=lambda function: function.name))
    names = [*METHODS, *(function.name for function in functions)]
    for function in functions:
        if names.count(function.name) > 1:
            raise InputError(f'your {kind} needs a name of its own in the results, and "{function.name}" is taken')
    return functions


def _jobs_for_hub(inputs: Inputs) -> list[Job]:
    jobs = []
    for position in inputs.order[attack_plan.MADE_FOR]:
        with suppress(InputError):  # that query fails by itself, later
            jobs.append(_job(inputs, position))
    return jobs


def _promoted(name: str | None, gallery: Gallery) -> int | None:
    if name is None:
        return None
    if (row := gallery.find(name)) is None:
        raise InputError(f'--promote "{name}" is not in the gallery{did_you_mean(name, gallery.ids)}')
    return row


def _only_the_cluster_has_gpus(settings: Settings) -> bool:
    """A driver with no GPU can still send the sampling to a cluster that has some."""
    far = settings.machine.ray not in (None, "local")
    return far and settings.retriever.device == "cuda" and not torch.cuda.is_available()
