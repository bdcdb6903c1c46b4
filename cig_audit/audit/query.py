"""The audit of one query: the plain ranking, then each defended retriever's certificates, and the attacks on both."""

import time
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from attacks.canvas import as_npy
from certify.certificate import users_method
from certify.estimates import agreement
from certify.noise import SharedStage, Stream, seeded
from certify.rankers import QueryRanker, VectorRanker
from certify.rivals import Rivals
from certify.samples import CleanRanking, EmbeddingSamples, Samples
from cig_audit import thumbnails
from cig_audit.audit.attacker import Attacker
from cig_audit.audit.job import Done, Job, RunContext, failed, offset_name, query_record
from cig_audit.audit.recorder import Recorder, Variant
from cig_audit.pipeline import Parts, served_pipeline
from cig_audit.pipeline.base import DefendedSearch, Pipeline, Question, TextReader, clean_requests, offset_search
from cig_audit.pipeline.gallery import text_blob
from cig_audit.pipeline.models import Models
from cig_audit.pipeline.plain import PlainSearch
from cig_core.data.preprocessing import to_image
from cig_core.errors import OutOfTime, QueryError
from reports.records import Agreement, AttackRecord, QueryResult, RankingRecord, ServedAnswers, Work, pseudo_picture


class QueryAudit:
    def __init__(self, pipeline: Pipeline, shared: SharedStage, recorder: Recorder, attacker: Attacker) -> None:
        self.pipeline, self.shared, self.recorder, self.attacker = pipeline, shared, recorder, attacker
        self.parts, self.models = pipeline.parts, pipeline.parts.models
        self.job, self.settings = recorder.job, recorder.context.settings
        self.reader = TextReader(self.models, self.job.upload, self.job.pseudo_target)

    def run(self) -> None:
        questions = {scope: self._plain(scope) for scope in self.job.query.scopes}
        if self.settings.draws_noise and self.job.work != {"plain attacks"}:
            smoothing = self.parts.spec.smoothing
            for sigma, offset in product(smoothing.sigma, smoothing.offset):
                self._defended(questions, sigma, offset)

    def _plain(self, scope: str) -> Question:
        """Gives the question that the other retrievers get. Where it has no target, the first result here is that."""
        query = self.job.query
        question = Question.of(query, self.reader, scope)
        clean = self._plain_ranking(scope, PlainSearch.of(self.parts, question), question)
        if not query.targets:
            question = replace(question, targets=(self.parts.catalogue.gallery.rows[clean.target],))
        self.attacker.plain(clean, PlainSearch.of(self.parts, question))
        return question

    def _plain_ranking(self, scope: str, search: PlainSearch, question: Question) -> RankingRecord:
        ranker, upload = search.ranker, self.job.upload
        more: dict[str, Any] = {"text_only_rank": self._text_only_rank(question, ranker)}
        if scored := ranker.scored:
            g = self._image_part(search, scored)
            top = search.listed(g)
            self.recorder.learned |= {"notice": scored.query.notice, "explanation": search.explanation(upload)}
            if (picture := scored.query.pseudo_target) is not None:
                self.recorder.blobs[pseudo_picture(self.job.position)] = thumbnails.encode(to_image(picture))
            more["conditional"] = scored.query.conditional
            if scored.index is not None:  # the mean's certificates assume exact search, so it is compared with that
                exact = scored.top(g)
                more["index_agrees"] = {k: set(exact[:k]) == set(top[:k]) for k in self.parts.spec.smoothing.k}
        else:
            top = search.rows(upload, ranker.depth)

        def rank_of(row: int) -> int:
            """Only exact search knows a place beyond the end of its list."""
            return scored.rivals(row).rank(g) if scored and scored.index is None else int(ranker.places([top], row)[0])

        rank, target = min((rank_of(row), row) for row in question.targets or _first_of(top))
        return self.recorder.ranking(scope, None, CleanRanking(target, rank, top), **more)

    def _image_part(self, search: PlainSearch, ranker: VectorRanker) -> Tensor:
        """A reference that is a gallery item has its vector already, if we made that, and as a request would."""
        query, pictures = self.job.query, self.parts.catalogue.gallery.pictures
        row, model = query.reference_row, self.models.plain
        as_a_request = model.one_tower and model.pixels == "float" and self.parts.spec.retriever.precision == "float32"
        made_by_us = as_a_request and not self.settings.data.index
        if made_by_us and pictures and row is not None and pictures[row] == query.reference:
            return ranker.gallery.unit([row])[0]
        return search.image_part(self.job.upload).double()

    def _text_only_rank(self, question: Question, plain: QueryRanker) -> int | None:
        """Ignoring the picture is infinitely robust, so a certificate is worth only what it certifies beyond this."""
        ranker = (self.parts.defended_ranker(question, index=None) if self.parts.spec.guard else plain).scored
        if not (ranker and question.targets and "".join(question.texts).strip()):
            return None
        if (guide := ranker.query.guide) is None or not (self.models.defended.uses_text or ranker.query.w is not None):
            return None
        each = (Rivals(ranker.gallery, row, ranker.scope.rivals_of(row), guide) for row in question.targets)
        return min(rivals.rank(torch.zeros_like(guide)) for rivals in each)

    def _defended(self, questions: dict[str, Question], sigma: float, offset: str) -> None:
        recorder, x = self.recorder, self.models.smoothed_input(self.job.upload)
        ranker = self.pipeline.bind(next(iter(questions.values())), sigma).ranker.scored
        frozen = ranker is not None and ranker.query.conditional
        if ranker and (w := ranker.query.w) is not None and recorder.context.keeps_vectors and not frozen:
            recorder.blobs |= text_blob(self.job.position, ranker.prepared_texts, w)
        variant = Variant(sigma, offset, conditional=frozen or offset == "query")
        e = self._offset(ranker, x, variant) if offset != "none" and ranker and ranker.reads_image else None
        search = {scope: self.pipeline.bind(question, sigma, e) for scope, question in questions.items()}
        samples, served = self._certified(search, x, variant)
        norm = None if e is None else float(e.norm())
        for scope, each in search.items():
            ranking = samples.ranking(scope)
            agreed = self._agreement(samples, scope)
            clean = recorder.ranking(scope, variant, ranking, agreement=agreed, offset_norm=norm, served=served[scope])
            self.attacker.defended(clean, each, samples, recorder.certificates)

    def _certified(
        self, search: dict[str, DefendedSearch], x: Tensor, variant: Variant
    ) -> tuple[Samples, dict[str, tuple[ServedAnswers, ...]]]:
        """The samples behind the certificates, and each scope's real requests."""
        recorder, front = self.recorder, self.models.front(variant.sigma, self.parts.seed)
        shared = self.shared if self.job.shares_reference else None
        rankers = {scope: each.ranker for scope, each in search.items()}
        saved_before = self.shared.seconds_saved
        with seeded(front.stream(x, "bound")):  # so that attacks, which draw too, cannot change a certificate
            samples = next(iter(search.values())).observe(x, rankers, shared, not recorder.headline.needs_embeddings)
            recorder.certify(samples, variant)
            noise, count = front.stream(x, "request"), clean_requests(recorder.settings, self.pipeline.record)
            served = {
                scope: tuple(recorder.served_answers(each, k, noise, count) for k in recorder.settings.k)
                for scope, each in search.items()
            }
        # The report gives this as the cost of serving, where nothing is shared.
        recorder.learned["sampling_seconds"] += self.shared.seconds_saved - saved_before
        return samples, served

    def _offset(self, ranker: VectorRanker, x: Tensor, variant: Variant) -> Tensor:
        seed, texts = self.parts.seed, ranker.prepared_texts
        search, front = offset_search(self.parts.spec), self.models.front(variant.sigma, seed)
        with seeded(Stream.of(seed, texts, variant.sigma, variant.offset)):  # nothing of the reference
            if variant.offset == "query":
                e = search.for_query(ranker.query, front, x)
            else:
                e = search.for_text(ranker.query, front, texts, [each.to(x) for each in self.job.pool])
        self.recorder.blobs[offset_name(self.job.position, variant.sigma, variant.offset)] = as_npy(e)
        return e

    def _agreement(self, samples: Samples, scope: str) -> tuple[Agreement, ...]:
        if not (self.pipeline.has_mean and isinstance(samples, EmbeddingSamples)) or samples.h.isnan().any():
            return ()
        tallies = agreement(samples.h, samples.rankers[scope], samples.targets[scope], self.parts.spec.smoothing.k)
        return tuple(Agreement(**tally._asdict()) for tally in tallies)


def _first_of(top: list[int]) -> tuple[int]:
    if not top or top[0] < 0:
        raise QueryError("the retriever's top result is not in the gallery")
    return (top[0],)


class Auditor:
    def __init__(self, models: Models, context: RunContext) -> None:
        self.models, self.context = models, context
        self.pipeline = served_pipeline(Parts(context.spec, models, context.catalogue, context.settings.seed))
        self.methods = [*self.pipeline.methods, *map(users_method, context.users_bounds)]
        self.shared = SharedStage()

    def audit(self, job: Job) -> Done | None:
        """None if the job's deadline passed first."""
        start = time.perf_counter()
        record = query_record(job.query, job.position, job.attacked, self.context.ids)
        recorder = Recorder(self.context, job, self.methods, self.models.covers_resize(job.upload))
        attacker = Attacker(self.pipeline, self.methods, self.context, job)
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
            trained_on = self.models.student is not None and self.models.student.was_fitted_to(job.upload)
            result = recorder.result(record.model_copy(update={"trained_on": trained_on}))
            blobs = attacker.found.blobs | recorder.blobs
        return Done(self._with_progress(result, job, attacker.found.records, time.perf_counter() - start), blobs)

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
