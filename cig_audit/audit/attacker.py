"""Makes a victim of each of the run's retrievers, bound to one query, and sets the threats on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product

from torch import Tensor

from attacks.noisy_victims import MeanVictim
from attacks.objectives import evict
from attacks.referee import Certified, Promise
from attacks.threats.threat import AttackResult, Case, Threat
from attacks.victims import AttackSetup, Victim
from certify.methods.method import Method
from certify.noise import NoisyFront, Stream
from certify.samples import EmbeddingSamples, Observe, Samples
from cig_audit.audit.attack_plan import Surrogate, planters_of, threats_of, victims_of
from cig_audit.audit.job import Job, RunContext
from cig_audit.audit.recorder import AttackRecords
from cig_audit.pipeline.base import DefendedSearch, Pipeline, offset_search, voting_of
from cig_audit.pipeline.plain import PlainSearch
from cig_core.credentials import published
from cig_core.digests import tensor_digest
from cig_core.errors import PictureError
from reports.records import CertificateRecord, RankingRecord, RetrieverName

_ONLY_RANKS = "the service returns only ranked ids, so it has no mean to attack"


@dataclass
class Attacker:
    pipeline: Pipeline
    methods: Sequence[Method]
    context: RunContext
    job: Job

    def __post_init__(self) -> None:
        self.parts = self.pipeline.parts
        self.ks = self.context.spec.smoothing.k
        self.found = AttackRecords(self.context, self.job)

    def plain(self, clean: RankingRecord, search: PlainSearch) -> None:
        if "plain attacks" in self.job.work:
            self._attack("plain", search.victim(self._setup), clean, {})

    def defended(
        self, clean: RankingRecord, search: DefendedSearch, samples: Samples, certificates: Sequence[CertificateRecord]
    ) -> None:
        """`certificates` are all that the query has so far."""
        if "other attacks" not in self.job.work:
            return
        if "certificates" not in self.job.work:
            clean, certificates = self._as_audited(clean)
        lost = [answers.k for answers in clean.served if 2 * answers.hits <= answers.requests]
        mean_of_samples = samples.mean if isinstance(samples, EmbeddingSamples) else None
        served = search.victim(replace(self._setup, clean=mean_of_samples, lost_when_clean=lost))
        observe, mean = partial(samples.observe, clean.scope), None
        if self.pipeline.has_mean and isinstance(samples, EmbeddingSamples):
            mean = self._mean(clean, samples, served)
            if not samples.for_votes:  # its verdicts draw the same samples, so they are drawn once
                observe = partial(samples.observe, clean.scope, draw=mean.fresh)
        certified = {k: self._certified(clean, certificates, k, observe) for k in self.ks}
        if mean is not None:
            self._attack("smoothed", mean, clean, certified)
        else:
            for threat, k in product(self._threats_on("smoothed"), self.ks):
                untried = AttackResult(Case(served, evict(served.targets, k), "l2"), "not-run", note=_ONLY_RANKS)
                self.found.add(threat.name, "smoothed", clean, untried)
        self._attack("served", served, clean, certified)

    def _attack(
        self, name: RetrieverName, victim: Victim, clean: RankingRecord, certified: Mapping[int, Certified]
    ) -> None:
        for threat in self._threats_on(name):
            for k in self.ks:
                for case in threat.cases(Case(victim, evict(victim.targets, k), threat.unit, certified.get(k))):
                    for result in _carried_out(threat, case):
                        self.found.add(threat.name, name, clean, result)

    def _threats_on(self, name: RetrieverName) -> list[Threat]:
        return [each for each in self._threats if name in victims_of(type(each), self.context.settings, self.pipeline)]

    @cached_property
    def _setup(self) -> AttackSetup:
        settings, upload = self.context.settings, self.job.upload
        stream = Stream.of(settings.seed, tensor_digest(self.parts.models.plain_input(upload)), "attack")
        most_samples = settings.attacks.samples(settings.certificates.n)
        return AttackSetup(upload, self.context.differentiable, stream, settings.attacks.attack_draws, most_samples)

    @cached_property
    def _threats(self) -> list[Threat]:
        job, context, kinds = self.job, self.context, threats_of(self.context.settings)
        model, vectors = self.parts.models.surrogate, self.parts.surrogate_vectors
        surrogate = None if model is None or vectors is None else Surrogate(model, vectors, job)
        planters = planters_of(self.parts, context.settings, job.upload) if any(kind.plants for kind in kinds) else {}
        given = context.attack_options, job.query, job.upload, self._setup.stream, surrogate, planters
        return [kind(*given) for kind in kinds]

    def _as_audited(self, clean: RankingRecord) -> tuple[RankingRecord, Sequence[CertificateRecord]]:
        """The query was certified before, on far more samples than it has now."""
        if self.job.earlier is None:
            return clean, ()
        naming = {"scope", "retriever", "sigma", "offset", "target", "offset_norm"}
        for earlier in self.job.earlier.rankings:
            if earlier.model_dump(include=naming) == clean.model_dump(include=naming):
                return earlier, self.job.earlier.certificates
        return clean, ()  # a retriever that no seed fixes has picked another target or offset

    def _mean(self, clean: RankingRecord, samples: EmbeddingSamples, served: Victim) -> MeanVictim:
        """Its attacker evicts the one target that the certificates speak of."""
        front, ranker = samples.front, samples.rankers[clean.scope]

        def recompute(image: Tensor) -> NoisyFront:
            return replace(front, offset=offset_search(self.context.spec).for_query(ranker.query, front, image))

        lost = [k for k in self.ks if clean.rank is None or clean.rank > k]
        setup = replace(self._setup, clean=samples.mean, lost_when_clean=lost)
        mean = MeanVictim(served.intake, ranker, (samples.targets[clean.scope],), front, setup)
        return replace(mean, recompute=recompute) if clean.offset == "query" and ranker.reads_image else mean

    def _certified(
        self, clean: RankingRecord, rows: Sequence[CertificateRecord], k: int, observe: Observe
    ) -> Certified:
        smoothing, wanted = self.context.spec.smoothing, (clean.scope, clean.sigma, clean.offset, k)
        own = sorted((row for row in rows if (row.scope, row.sigma, row.offset, row.k) == wanted), key=lambda r: r.n)
        methods = {method.name: method for method in self.methods}
        last = {row.method: Promise(methods[row.method], row.radius, row.upload_steps) for row in own}
        groups = self.context.planned * len(self.job.query.scopes)
        groups *= len(smoothing.sigma) * len(smoothing.offset) * len(smoothing.k)
        users_promises = [last.pop(each.name) for each in self.context.users_bounds if each.name in last]
        ours = Certified(
            promises=list(last.values()),
            k=k,
            voting=voting_of(self.context.spec),
            observe=observe,
            n=self.context.settings.certificates.n,
            level=Certified.level_for(groups, len(self.context.ids)),
        )
        return replace(ours, users_bounds=[replace(ours, promises=[promise]) for promise in users_promises])


def _carried_out(threat: Threat, case: Case) -> Sequence[AttackResult]:
    """An attack that runs into a failure of the retriever has shown no robustness."""
    try:
        return threat.attack(case)
    except PictureError as error:
        return [AttackResult(case, "no-gradient", bad_gradient=True, note=published(f"the attack stopped: {error}"))]
