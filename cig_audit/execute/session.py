"""Everything that a run needs before its first query: the model, checked, and the gallery, embedded."""

from dataclasses import dataclass

import torch

from certify.sampling.offsets import text_pool
from cig_audit.audit.job import Context, Job
from cig_audit.config.settings import Settings
from cig_audit.prepare import preflight
from cig_audit.prepare.gallery_vectors import gallery_vectors
from cig_audit.prepare.inputs import Inputs
from cig_audit.prepare.subject import Subject
from cig_core.data.task import Query
from cig_core.errors import InputError, did_you_mean, refuse
from cig_core.retriever import Model, Request

_PREFLIGHT_QUERIES = 4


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
class Session:
    inputs: Inputs
    subject: Subject
    context: Context
    findings: preflight.Findings
    device: str  # the kind on which samples are drawn; the noise depends on it

    @classmethod
    def open(cls, settings: Settings, inputs: Inputs) -> "Session":
        gallery, promoted = inputs.shelf.gallery, None
        if settings.promote and (promoted := gallery.find(settings.promote)) is None:
            raise InputError(
                f'--promote "{settings.promote}" is not in the gallery{did_you_mean(settings.promote, gallery.ids)}'
            )
        if "text" in settings.offset and (gallery.pictures is None or len(gallery) < 2):
            raise InputError("--offset text is computed on gallery images; give --gallery")
        # A driver with no GPU can still send the sampling to a cluster that has some.
        far_gpus = settings.ray not in (None, "local") and settings.device == "cuda" and not torch.cuda.is_available()
        subject = Subject.load(settings.model_copy(update={"device": "cpu"} if far_gpus else {}), settings.denoiser)
        require_text(subject.model, inputs)
        requests, problems = [], []
        for position in inputs.order:
            try:
                requests.append(request_for(subject.model, inputs, inputs.task.queries[position]))
            except InputError as error:
                problems.append(str(error))
            if len(requests) + len(problems) == _PREFLIGHT_QUERIES:
                break
        refuse(problems)
        findings = preflight.check(subject, settings, requests, gallery)
        vectors, images = None, inputs.shelf.files or None
        if not subject.model.ranks_only:
            embedded = gallery_vectors(subject, inputs.shelf, settings)
            vectors, images = embedded.vectors.cpu().numpy(), embedded.images
            if vectors.shape[1] != findings.dimension:
                raise InputError(
                    f"the index has dimension {vectors.shape[1]}, but the model gives {findings.dimension}"
                )
        context = Context(settings, gallery.ids, vectors, images, len(inputs.order), findings.differentiable, promoted)
        return cls(inputs, subject, context, findings, "cuda" if far_gpus else subject.model.device.type)

    def attacked(self, position: int) -> bool:
        settings = self.context.settings
        return settings.attack != "none" and (
            settings.attack_queries is None or position in self.inputs.order[: settings.attack_queries]
        )

    def job(self, position: int) -> Job:
        settings, model, query = self.context.settings, self.subject.model, self.inputs.task.queries[position]
        pictures, pool = self.inputs.shelf.gallery.pictures or (), []
        if "text" in settings.offset:
            rows = text_pool(settings.seed, query.texts, len(pictures), query.reference_row)
            pool = [model.preprocess(pictures[row].load()) for row in rows]
        shares = query.reference in self.inputs.shared_references
        return Job(position, query, request_for(model, self.inputs, query), pool, self.attacked(position), shares)
