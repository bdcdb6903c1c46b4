"""Everything that a run needs before its first query: the retriever, checked, and the gallery, embedded."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from certify.sampling.offsets import text_pool
from cig_audit.audit.attack_plan import threats_of
from cig_audit.audit.job import Job, RunContext
from cig_audit.config.settings import Settings
from cig_audit.execute import hub
from cig_audit.prepare import preflight
from cig_audit.prepare.answers import patiently
from cig_audit.prepare.certifying import check_stop_method, default_method, methods_for
from cig_audit.prepare.gallery_vectors import gallery_vectors
from cig_audit.prepare.gradients import gradient
from cig_audit.prepare.inputs import Inputs
from cig_audit.prepare.retriever import AuditedRetriever
from cig_audit.prepare.surrogate import load_surrogate, surrogate_settings, surrogate_vectors
from cig_core.data.gallery import Gallery
from cig_core.data.task import Query
from cig_core.errors import InputError, QueryError, did_you_mean, refuse
from cig_core.retriever import BoundQuery, Embedder, Model, Request
from reports.records import Provenance

_PREFLIGHT_QUERIES = 4
TEXT_IGNORED = "This retriever ignores the text that it was given, and searches by the picture alone."


def request_for(model: Model, inputs: Inputs, query: Query) -> Request:
    supplied = inputs.pseudo_targets.get(query.id)
    pseudo_target = model.preprocess(supplied.load()) if supplied else None
    return Request(query.texts, model.preprocess(query.reference.load()), pseudo_target)


def require_text(model: Model, inputs: Inputs) -> None:
    if model.uses_text and not inputs.task.has_text:
        raise InputError(
            'the queries have no "text" column, which this retriever reads; add it, or use --composer image'
        )


@dataclass(frozen=True)
class PreparedRun:
    inputs: Inputs
    retriever: AuditedRetriever
    context: RunContext
    findings: preflight.Findings
    device: str  # the kind on which samples are drawn; the noise depends on it
    first_references: list[Tensor]  # plain inputs, by which to tell that the retriever has not changed

    @classmethod
    def open(cls, settings: Settings, inputs: Inputs) -> "PreparedRun":
        source = inputs.source
        plants = any(threat.plants for threat in threats_of(settings))
        promoted = _promoted(settings.attacks.promote, source.gallery)
        if "text" in settings.certificates.offset and (source.gallery.pictures is None or len(source.gallery) < 2):
            raise InputError("--offset text is computed on gallery images; give --gallery")
        far_gpus = _only_the_cluster_has_gpus(settings)
        on_driver = settings.changed(device="cpu") if far_gpus else settings
        retriever = AuditedRetriever.load(on_driver.retriever, settings.machine.batch_size)
        require_text(retriever.plain, inputs)
        embeds = isinstance(retriever.plain, Embedder)
        index = source.index.searcher if source.index else None
        if settings.certificates.planted and (index is not None or not embeds):
            raise InputError(
                "--planted holds only under our own exact search, not for an approximate index or a service"
            )
        methods = methods_for(embeds)
        check_stop_method(settings.certificates, methods)
        examples = _examples(retriever, inputs)
        findings = preflight.check(retriever, settings, examples, source.gallery)
        vectors, images = None, source.files or None
        if embeds:
            embedded = gallery_vectors(retriever, source, settings)
            vectors, images = embedded.vectors.cpu().numpy(), embedded.images
            if vectors.shape[1] != findings.dimension:
                raise InputError(
                    f"the index has dimension {vectors.shape[1]}, but the model gives {findings.dimension}"
                )
        context = RunContext(
            settings=settings,
            methods=methods,
            default_method=default_method(settings, methods),
            ids=source.gallery.ids,
            vectors=vectors,
            images=images,
            planned=len(inputs.order),
            differentiable=findings.differentiable,
            promoted=promoted,
            index=index,
        )
        if other := surrogate_settings(on_driver):
            retriever = replace(retriever, surrogate=(surrogate := load_surrogate(other)))
            seen = surrogate_vectors(surrogate, source, examples[0], settings)
            context = replace(context, surrogate_vectors=seen.cpu().numpy())
        if plants and embeds:
            context = _ready_to_plant(retriever, context, inputs, examples[0])
        device = "cuda" if far_gpus else retriever.plain.device.type
        return cls(inputs, retriever, context, findings, device, [each.plain.reference for each in examples[:2]])

    @property
    def settings(self) -> Settings:
        return self.context.settings

    def continuing(self, stored: Provenance) -> "PreparedRun":
        """A stored run keeps the methods that it began with."""
        default = stored.headline_method or stored.methods[0]
        return replace(self, context=replace(self.context, methods=stored.methods, default_method=default))

    def cut_to(self, changes: Mapping[str, Any]) -> "PreparedRun":
        """The same run with less to do. A smaller subset is the start of the same order."""
        settings = self.settings.changed(**changes)
        order = self.inputs.order[: settings.data.subset]
        context = replace(self.context, settings=settings, planned=len(order))
        return replace(self, inputs=replace(self.inputs, order=order), context=context)

    def attacked(self, position: int) -> bool:
        attacks = self.settings.attacks
        return attacks.attack != "none" and position in self.inputs.order[: attacks.attack_queries]

    def job(self, position: int) -> Job:
        job = _job(self.retriever, self.inputs, position)
        pictures, query = self.inputs.source.gallery.pictures or (), job.query
        rows = []
        if "text" in self.settings.certificates.offset:
            rows = text_pool(self.settings.seed, query.texts, len(pictures), query.reference_row)
        pool = [self.retriever.smoothed_input(pictures[row].load()) for row in rows]
        shares = query.reference in self.inputs.shared_references
        return replace(job, pool=pool, attacked=self.attacked(position), shares_reference=shares)


def _job(retriever: AuditedRetriever, inputs: Inputs, position: int) -> Job:
    query = inputs.task.queries[position]
    upload, request = query.reference.load(), request_for(retriever.plain, inputs, query)
    smoothed = (
        request if retriever.linear_resize is None else replace(request, reference=retriever.smoothed_input(upload))
    )
    return Job(position, query, upload, request, smoothed)


def _examples(retriever: AuditedRetriever, inputs: Inputs) -> list[preflight.CheckedQuery]:
    examples, problems = [], []
    for position in inputs.order[:_PREFLIGHT_QUERIES]:
        try:
            job = patiently(_job)(retriever, inputs, position)
            examples.append(preflight.CheckedQuery(job.upload, job.request, job.smoothed_request))
        except (InputError, QueryError) as error:
            problems.append(str(error))
    refuse(problems)
    return examples


def _ready_to_plant(
    retriever: AuditedRetriever, context: RunContext, inputs: Inputs, example: preflight.CheckedQuery
) -> RunContext:
    model, jobs = retriever.plain, []
    assert isinstance(model, Embedder)
    as_item, found = BoundQuery(lambda images, _: model.embed_gallery(images)), None
    with suppress(QueryError):
        found = gradient(as_item, lambda images: images, example.plain.reference.to(model.device))
    context = replace(context, differentiable=context.differentiable | {"gallery": found is not None})
    if context.settings.machine.dry_run:
        return context
    for position in inputs.order[hub.MADE_FOR]:
        with suppress(InputError, QueryError):  # that query fails by itself, later
            jobs.append(_job(retriever, inputs, position))
    return replace(context, hub=hub.make_hub(retriever, context, jobs))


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
