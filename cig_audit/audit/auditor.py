"""Audits one query: its clean rankings, its certificates, and the attacks on them."""

import time
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

from certify.rivals import Vectors
from certify.sampling.noise import Stream
from certify.sampling.seeding import seeded
from certify.sampling.sharing import SharedStage
from cig_audit.audit.attacker import Attacker
from cig_audit.audit.embedding import EmbeddingAudit
from cig_audit.audit.job import Done, Job, RunContext, query_record
from cig_audit.audit.ranking import RankingAudit
from cig_audit.audit.recorder import Recorder
from cig_audit.prepare.retriever import AuditedRetriever
from cig_core.data.gallery import Gallery
from cig_core.errors import QueryError
from reports.records import QueryResult


class Auditor:
    def __init__(self, retriever: AuditedRetriever, context: RunContext, share_of_cores: float = 1.0) -> None:
        self.retriever, self.context, self.share_of_cores = retriever, context, share_of_cores
        self.gallery = Gallery(context.ids, None)
        raw = None if context.vectors is None else torch.as_tensor(context.vectors, device=retriever.plain.device)
        self.vectors = None if raw is None else Vectors(raw, context.images)
        self.surrogate_gallery = None
        if context.surrogate_vectors is not None:
            self.surrogate_gallery = Vectors(torch.as_tensor(context.surrogate_vectors, device=retriever.plain.device))
        self.twins = cache(self._twins)
        self.shared = SharedStage()

    def audit(self, job: Job) -> Done:
        """A query that cannot be audited comes back with its error, and with no results at all."""
        start = time.perf_counter()
        record = query_record(job.query, job.position, job.attacked, self.context.ids)
        recorder = Recorder(self.context, job, self.retriever.covers_resize(job.upload))
        attacker = Attacker(self.retriever, self.context, job, self.surrogate_gallery)
        try:
            with torch.no_grad(), seeded(Stream.of(self.context.settings.seed, job.query.id)):
                plain_vector = self._run(recorder, attacker)
        except (QueryError, FloatingPointError) as error:
            return Done(QueryResult(query=record.model_copy(update={"error": str(error)})))
        attacks = tuple(attacker.found.records)
        if job.earlier is not None:
            return Done(job.earlier.model_copy(update={"attacks": attacks}), attacker.found.blobs)
        learned = {
            "notice": recorder.notice,
            "trained_on": self.retriever.student is not None and self.retriever.student.saw(job.upload),
            "samples": recorder.drawn,
            "sampling_seconds": recorder.sampling_seconds * self.share_of_cores,  # the report's cost of serving
            "seconds": time.perf_counter() - start,
        }
        result = QueryResult(
            query=record.model_copy(update=learned),
            rankings=tuple(recorder.rankings),
            certificates=tuple(recorder.certificates),
            attacks=attacks,
        )
        return Done(result, recorder.blobs | attacker.found.blobs, plain_vector)

    def _run(self, recorder: Recorder, attacker: Attacker) -> NDArray[np.float32] | None:
        if self.vectors is not None:
            return EmbeddingAudit(self.retriever, self.vectors, self.shared, recorder, attacker).run()
        RankingAudit(self.retriever, self.gallery, self.twins, recorder, attacker).run()
        return None

    def _twins(self, row: int) -> frozenset[int]:
        images = self.context.images or ()
        return frozenset(other for other, image in enumerate(images) if image == images[row] and other != row)
