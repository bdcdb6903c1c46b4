"""What an attacker is given besides the victim: a way into the gallery, and a model of their own."""

import numpy as np
from torch import Tensor

from attacks.goals import Goal
from attacks.planting import Planter
from attacks.search.slopes import Loss
from attacks.searchers import EmbeddingSearcher
from attacks.victims import Intake, Victim
from certify.rivals import Vectors
from certify.samples import Scope
from cig_audit.audit.job import Job
from cig_audit.prepare.retriever import AuditedRetriever
from cig_core.data.preprocessing import resized
from cig_core.retriever import BoundQuery, Embedder, Request, fixed_generators


def plain_intake(retriever: AuditedRetriever, job: Job, differentiable: bool) -> Intake:
    model = retriever.plain
    x = job.request.reference.to(model.device)
    return Intake(x, model.preprocess, model.preprocessing, retriever.batches, differentiable, model.pixels)


def planter_of(retriever: AuditedRetriever, job: Job, differentiable: bool) -> Planter | None:
    if not isinstance(retriever.plain, Embedder):
        return None
    return Planter(plain_intake(retriever, job, differentiable), retriever.plain.embed_gallery)


class Surrogate:
    """--transfer-from, bound to one query. It reads the victim's input, resized to its own size."""

    def __init__(self, model: Embedder, gallery: Vectors, job: Job) -> None:
        self.model, self.gallery, self.job = model, gallery, job
        self.request = Request(job.query.texts, model.preprocess(job.upload)).to(model.device)
        self.query = self._bind(job.query.texts)

    def __call__(self, victim: Victim, goal: Goal) -> Loss:
        if isinstance(victim.searcher, EmbeddingSearcher):
            scope = victim.searcher.scope
        else:
            scope = Scope(np.setdiff1d(np.arange(len(self.gallery)), self.job.query.excluded), victim.targets)
        searcher = EmbeddingSearcher(self.query, self.gallery, scope, goal.k, self._bind)

        def loss(images: Tensor, step: int) -> Tensor:
            g = searcher.embed(resized(images, self.model.image_size), fixed_generators(len(images)))
            return searcher.loss(g, goal)

        return loss

    def _bind(self, texts: tuple[str, ...]) -> BoundQuery:
        return self.model.bind(Request(texts, self.request.reference))
