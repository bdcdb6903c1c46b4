"""Audits one query after another, with the pipelines of one run."""

import time

import torch

from certify.rivals import Vectors
from certify.sampling.noise import Stream
from certify.sampling.seeding import seeded
from certify.sampling.sharing import SharedStage
from cig_audit.audit.attacker import Attacker
from cig_audit.audit.job import Done, Job, RunContext, failed, query_record
from cig_audit.audit.query_audit import QueryAudit
from cig_audit.audit.recorder import Recorder
from cig_audit.pipeline import Parts, served_pipeline
from cig_audit.prepare.models import Models
from cig_core.errors import OutOfTime, QueryError
from reports.records import AttackRecord, QueryRecord, QueryResult, Work


class Auditor:
    def __init__(self, models: Models, context: RunContext) -> None:
        self.models, self.context = models, context
        self.pipeline = served_pipeline(Parts(context.spec, models, context.catalogue, context.settings.seed))
        self.methods = [method for method in self.pipeline.methods if method.name in context.methods]
        self.surrogate_gallery = None
        if context.surrogate_vectors is not None:
            self.surrogate_gallery = Vectors(torch.as_tensor(context.surrogate_vectors, device=models.plain.device))
        self.shared = SharedStage()

    def audit(self, job: Job) -> Done | None:
        """None if the job's deadline passed first."""
        start = time.perf_counter()
        record = query_record(job.query, job.position, job.attacked, self.context.ids)
        recorder = Recorder(self.context, job, self.methods, self.models.covers_resize(job.upload))
        attacker = Attacker(self.pipeline, self.methods, self.context, job, self.surrogate_gallery)
        self.models.stop_at(job.deadline)
        try:
            with torch.no_grad(), seeded(Stream.of(self.context.settings.seed, job.query.id)):
                self.models.batches.keep_deadline()
                QueryAudit(self.pipeline, self.shared, recorder, attacker).run()
        except OutOfTime:
            return None
        except (QueryError, FloatingPointError) as error:
            return Done(failed(record, error))
        finally:
            self.models.stop_at(None)
        if job.earlier is not None and "certificates" not in job.work:  # it was only attacked
            result, blobs = job.earlier, attacker.found.blobs
        else:
            result, blobs = self._audited(record, job, recorder), attacker.found.blobs | recorder.blobs
        return Done(self._with_progress(result, job, attacker.found.records, time.perf_counter() - start), blobs)

    def _audited(self, record: QueryRecord, job: Job, recorder: Recorder) -> QueryResult:
        learned = {
            "notice": recorder.notice,
            "explanation": recorder.explanation,
            "trained_on": self.models.student is not None and self.models.student.saw(job.upload),
            "samples": recorder.drawn,
            "sampling_seconds": recorder.sampling_seconds,
        }
        return QueryResult(
            query=record.model_copy(update=learned),
            rankings=tuple(recorder.rankings),
            certificates=tuple(recorder.certificates),
            estimates=tuple(recorder.estimates),
        )

    def _with_progress(self, result: QueryResult, job: Job, attacks: list[AttackRecord], seconds: float) -> QueryResult:
        """Adds this job's attacks and time to those of the earlier ones, and strikes its work off what is owed."""
        owed = work_for(self.context, job.attacked)
        if job.earlier is not None:
            owed = job.earlier.query.pending
            attacks = [*job.earlier.attacks, *attacks]
            seconds += job.earlier.query.seconds
        pending = tuple(work for work in owed if work not in job.work)
        query = result.query.model_copy(update={"pending": pending, "seconds": seconds})
        return result.model_copy(update={"query": query, "attacks": tuple(attacks)})


def work_for(context: RunContext, attacked: bool) -> tuple[Work, ...]:
    """All that one query is owed."""
    if not context.settings.draws_noise:
        return ("plain attacks",) if attacked else ()
    return ("plain attacks", "certificates", "other attacks") if attacked else ("certificates",)
