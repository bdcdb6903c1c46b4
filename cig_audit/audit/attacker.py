"""Binds each of the run's retrievers to one query, as a victim, and sets the threats on it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

from torch import Tensor

from attacks.referee import Certified, Observe, Promise
from attacks.searchers import EmbeddingSearcher, Searcher
from attacks.threats.threat import AttackedQuery, Threat
from attacks.victims import Intake, MeanVictim, PlainVictim, ServedVictim, Victim
from certify.observed import Observed, Ranks
from certify.rivals import Vectors
from certify.samples import EmbeddingSamples, RankSamples, Samples
from certify.sampling.front import NoisyFront
from certify.sampling.noise import Stream
from certify.search import places
from cig_audit.audit.attack_plan import attack_options, threats_of, victims_of
from cig_audit.audit.attack_records import AttackRecords
from cig_audit.audit.attack_tools import Surrogate, plain_intake, planter_of
from cig_audit.audit.job import Job, RunContext
from cig_audit.prepare.certifying import offset_search, voting_of
from cig_audit.prepare.retriever import AuditedRetriever
from cig_core.digests import tensor_digest
from reports.records import CertificateRecord, RankingRecord

_ONLY_RANKS = "the service returns only ranked ids, so it has no mean to attack"

CertifiedAt = Callable[[int], Certified | None]  # by K


class Attacker:
    def __init__(
        self, retriever: AuditedRetriever, context: RunContext, job: Job, surrogate_gallery: Vectors | None = None
    ) -> None:
        self.retriever, self.context, self.job, self.surrogate_gallery = retriever, context, job, surrogate_gallery
        self.settings, self.options = context.settings.certificates, attack_options(context)
        self.active = job.attacked or job.earlier is not None
        self.found = AttackRecords(context, job)

    def plain(self, clean: RankingRecord, searcher: Searcher, targets: tuple[int, ...]) -> None:
        if self.active:
            intake = plain_intake(self.retriever, self.job, self.context.differentiable["plain"])
            self._attack(PlainVictim(intake, searcher, targets), clean, lambda k: None)

    def smoothed(
        self, clean: RankingRecord, searcher: Searcher, samples: Samples, certificates: Sequence[CertificateRecord]
    ) -> None:
        """`certificates` are all that the query has so far."""
        if not self.active:
            return
        if self.job.earlier is not None:
            clean, certificates = self._as_audited(clean)
        served, mean = self._served(clean, searcher, samples), None
        if isinstance(searcher, EmbeddingSearcher) and isinstance(samples, EmbeddingSamples):
            mean = self._mean(clean, searcher, samples, served.intake)
        observe = _observing(samples, clean.scope, mean)
        certified = {k: self._certified(clean, certificates, k, samples, observe) for k in self.settings.k}
        if mean is not None:
            self._attack(mean, clean, certified.get)
        else:
            self._without_mean(clean)
        self._attack(served, clean, certified.get)

    def _attack(self, victim: Victim, clean: RankingRecord, certified: CertifiedAt) -> None:
        for threat in self._threats:
            if victim.name in victims_of(type(threat), self.context):
                for k in self.settings.k:
                    for case in threat.cases(victim, k, certified(k)):
                        for result in threat.attack(case):
                            self.found.add(threat.name, clean, result)

    def _without_mean(self, clean: RankingRecord) -> None:
        for threat in self._threats:
            if "smoothed" in victims_of(type(threat), self.context):
                for k in self.settings.k:
                    self.found.not_run(threat.name, clean, k, _ONLY_RANKS)

    @cached_property
    def _stream(self) -> Stream:
        return Stream.of(self.context.settings.seed, tensor_digest(self.job.request.reference), "attack")

    @cached_property
    def _threats(self) -> list[Threat]:
        job, surrogate = self.job, None
        if self.retriever.surrogate is not None and self.surrogate_gallery is not None:
            surrogate = Surrogate(self.retriever.surrogate, self.surrogate_gallery, job)
        planter = planter_of(self.retriever, job, self.context.differentiable.get("gallery", False))
        query = AttackedQuery(
            job.query.id, job.upload, job.query.texts, self._stream, surrogate, planter, self.context.hub
        )
        return [threat(self.options, query) for threat in threats_of(self.context.settings)]

    def _as_audited(self, clean: RankingRecord) -> tuple[RankingRecord, Sequence[CertificateRecord]]:
        """A query that is attacked for being weak was certified before, on far more samples than it has now."""
        assert self.job.earlier is not None
        naming = {"scope", "retriever", "sigma", "offset", "target", "offset_norm"}
        for earlier in self.job.earlier.rankings:
            if earlier.model_dump(include=naming) == clean.model_dump(include=naming):
                return earlier, self.job.earlier.certificates
        return clean, ()  # a retriever that no seed fixes has picked another target or offset

    def _served(self, clean: RankingRecord, searcher: Searcher, samples: Samples) -> ServedVictim:
        retriever, linear = self.retriever, self.retriever.linear_resize
        framing = retriever.plain.preprocessing if linear is None else linear.framing
        differentiable = self.context.differentiable["smoothed"]
        return ServedVictim(
            intake=Intake(samples.x, retriever.smoothed_input, framing, retriever.smoothed_batches, differentiable),
            searcher=searcher,
            targets=self.job.query.targets or (samples.targets[clean.scope],),
            front=samples.front,
            stream=self._stream.child(clean.sigma),
            draws=self.options.draws,
            most_samples=self.options.samples,
            clean=_image_part(samples) if isinstance(samples, EmbeddingSamples) else None,
            lost_when_clean=[answers.k for answers in clean.served if 2 * answers.hits <= answers.requests],
            voting=voting_of(self.settings),
        )

    def _mean(
        self, clean: RankingRecord, searcher: EmbeddingSearcher, samples: EmbeddingSamples, intake: Intake
    ) -> MeanVictim:
        """Its attacker evicts the one target that the certificates speak of."""
        front = samples.front

        def recompute(image: Tensor) -> NoisyFront:
            return replace(front, offset=offset_search(self.settings).for_query(searcher.query, front, image))

        return MeanVictim(
            intake=intake,
            searcher=searcher,
            targets=(samples.targets[clean.scope],),
            front=front,
            stream=self._stream.child(clean.sigma),
            draws=self.options.draws,
            most_samples=self.options.samples,
            clean=_image_part(samples),
            lost_when_clean=[k for k in self.settings.k if clean.rank is None or clean.rank > k],
            recompute=recompute if clean.offset == "query" and searcher.query.h is not None else None,
        )

    def _certified(
        self, clean: RankingRecord, rows: Sequence[CertificateRecord], k: int, samples: Samples, observe: Observe
    ) -> Certified:
        settings, wanted = self.settings, (clean.scope, clean.sigma, clean.offset, k)
        own = sorted((row for row in rows if (row.scope, row.sigma, row.offset, row.k) == wanted), key=lambda r: r.n)
        last = {row.method: Promise(row.method, row.radius, row.upload_steps) for row in own}
        groups = self.context.planned * len(self.job.query.scopes)
        groups *= len(settings.sigma) * len(settings.offset) * len(settings.k)
        level = Certified.level_for(groups, len(self.context.ids))
        target = samples.targets[clean.scope]
        return Certified(list(last.values()), target, k, voting_of(settings), observe, settings.n, level)


def _image_part(samples: EmbeddingSamples) -> Tensor:
    return samples.vector if samples.query.w is None else samples.vector - samples.query.w


def _observing(samples: Samples, scope: str, mean: MeanVictim | None) -> Observe:
    """Fresh samples of an attacked image, seen as the certificates' own were."""

    def observe(image: Tensor, purpose: str, count: int) -> Observed:
        if isinstance(samples, RankSamples):
            lists = samples.lists(image, purpose, range(count))
            return Observed(listed=Ranks(places(lists, samples.target, samples.twins)))
        assert isinstance(samples, EmbeddingSamples) and mean is not None
        return samples.observe(scope, mean.fresh(image, purpose, count))

    return observe
