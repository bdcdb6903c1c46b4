"""Turns one query's samples, rankings and attacks into records, pictures and evidence files."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from math import isfinite
from statistics import fmean
from typing import Any

from attacks.budgets import distance
from attacks.threats.threat import AttackResult, Change, EvidenceFile
from certify.certificate import Certificate
from certify.estimates import Estimate, counts_beyond
from certify.looks import EarlyStop, Look, to_budget, until_decided
from certify.methods.margins import MarginBound
from certify.methods.method import Method
from certify.noise import Stream
from certify.rankers import ABSENT
from certify.samples import CleanRanking, Samples
from cig_audit import thumbnails
from cig_audit.audit.job import Job, RunContext
from cig_audit.pipeline.base import DefendedSearch, claims_of, shown_results
from cig_core.data.preprocessing import to_image
from cig_core.errors import QueryError
from reports import records
from reports.export import slug
from reports.records import AttackRecord, CertificateRecord, EstimateRecord, RankingRecord, ServedAnswers

UNCERTIFIED_SAMPLES = 64  # enough to see what a smoothed retriever returns
_LONGEST_ID = 40  # in the name of a file


@dataclass(frozen=True)
class Variant:
    """Which of a run's defended retrievers, as its records name it."""

    sigma: float
    offset: str = "none"
    conditional: bool = False


class Recorder:
    def __init__(self, context: RunContext, job: Job, methods: Sequence[Method], resize_covered: bool) -> None:
        self.context, self.job, self.methods, self.resize_covered = context, job, methods, resize_covered
        self.settings = context.settings.certificates
        name = self.settings.stop_method or context.default_method
        self.headline = next(method for method in methods if method.name == name)  # it decides when to stop early
        self.rankings: list[RankingRecord] = []
        self.certificates: list[CertificateRecord] = []
        self.estimates: list[EstimateRecord] = []
        self.blobs: dict[str, bytes] = {}
        self.learned: dict[str, Any] = {"samples": 0, "sampling_seconds": 0.0}  # fields of the query's own record

    def result(self, query: records.QueryRecord) -> records.QueryResult:
        return records.QueryResult(
            query=query.model_copy(update=self.learned),
            rankings=tuple(self.rankings),
            certificates=tuple(self.certificates),
            estimates=tuple(self.estimates),
        )

    def ranking(self, scope: str, variant: Variant | None, found: CleanRanking, **more: Any) -> RankingRecord:
        """`variant` is None for the plain retriever."""
        if variant is not None:
            more |= vars(variant)
        record = RankingRecord(
            query=self.job.query.id,
            scope=scope,
            retriever="plain" if variant is None else "smoothed",
            target=self.context.ids[found.target],
            rank=None if found.rank == ABSENT else found.rank,
            top=self._names(found.top)[: shown_results(max(self.settings.k))],
            **more,
        )
        self.rankings.append(record)
        return record

    def certify(self, samples: Samples, variant: Variant) -> None:
        """Keeps a row for every look."""
        start = time.perf_counter()
        for look in self._looks(samples, variant.sigma):
            self.certificates += [self._certificate(samples, variant, look, method) for method in look.bounds]
            if look.n == self.settings.n and self.settings.stop_at_radius is None:
                self.estimates += self._estimates(samples, variant, look)
        self.learned["samples"] += samples.count
        self.learned["sampling_seconds"] += time.perf_counter() - start

    def served_answers(self, search: DefendedSearch, k: int, noise: Stream, requests: int) -> ServedAnswers:
        """Real requests for the clean picture. A bound is one-sided, so only they tell the clean recall."""
        answers = [search.answer(self.job.upload, k, noise.child(i)) for i in range(requests)]
        for answer in answers:
            if answer.plain_error is not None:
                raise QueryError(f"the plain retriever failed: {answer.plain_error}")
        put_back = [answer.put_back for answer in answers if answer.put_back is not None]
        return ServedAnswers(
            k=k,
            requests=len(answers),
            hits=sum(not set(answer.rows).isdisjoint(search.ranker.scope.targets) for answer in answers),
            top=self._names(answers[0].rows),
            copies=fmean(answer.copies for answer in answers) or None,
            put_back=fmean(put_back) if put_back else None,
        )

    def _looks(self, samples: Samples, sigma: float) -> Iterator[Look]:
        settings = self.settings
        claims = [replace(claim, sigma=sigma) for claim in claims_of(self.context.spec, settings.alpha)]
        if not settings.certify or "certificates" not in self.job.work:
            samples.draw_to(min(settings.n, UNCERTIFIED_SAMPLES))
            return iter(())
        if not sigma:
            return to_budget(samples, self.methods, claims, n=0)
        if settings.stop_at_radius is None:
            return to_budget(samples, self.methods, claims, settings.n)
        stop = EarlyStop(settings.stop_at_radius / sigma, settings.n)
        return until_decided(samples, self.methods, claims, stop, self.headline)

    def _certificate(self, samples: Samples, variant: Variant, look: Look, method: str) -> CertificateRecord:
        bound = look.bounds[method]
        certificate = Certificate.of(bound, variant.sigma)
        whole = samples.x.numel() ** 0.5  # √D, which spans all pictures
        radius = min(certificate.radius, whole)
        steps = 255 * radius / whole if bound.steps is None else bound.steps
        return CertificateRecord(
            **self._case(variant, look, method),
            n=look.n,
            status=certificate.status,
            radius=radius,
            upload_steps=steps if self.resize_covered else None,
            conditional=variant.conditional,
            target=self.context.ids[samples.targets[look.scope]],
            alpha=look.claim.alpha if variant.sigma else None,
            margin=_if_finite(certificate.margin),
            margin_lower=_if_finite(certificate.margin_lower),
        )

    def _estimates(self, samples: Samples, variant: Variant, look: Look) -> Iterator[EstimateRecord]:
        evidence = samples.observed(look.scope, look.n).embeddings if samples.count else None
        whole = samples.x.numel() ** 0.5
        for method in self.methods:
            if evidence is None or not isinstance(method.bound, MarginBound):
                continue
            estimate = Estimate(method.bound, evidence, look.claim)
            margin, low, high = estimate.margins
            for n in counts_beyond(look.n):
                radii = [min(variant.sigma * estimate.rho(each, n), whole) for each in estimate.margins]
                yield EstimateRecord(
                    **self._case(variant, look, method.name),
                    n=n,
                    drawn=look.n,
                    radius=radii[0],
                    radius_low=radii[1],
                    radius_high=radii[2],
                    margin=_if_finite(margin),
                    margin_low=_if_finite(low),
                    margin_high=_if_finite(high),
                    needed_n=estimate.needed_n(margin),
                    needed_n_low=estimate.needed_n(high),
                    needed_n_high=estimate.needed_n(low),
                )

    def _case(self, variant: Variant, look: Look, method: str) -> dict[str, Any]:
        of_query = {"query": self.job.query.id, "scope": look.scope, "k": look.claim.k}
        return of_query | {"sigma": variant.sigma, "offset": variant.offset, "method": method}

    def _names(self, rows: Iterable[int]) -> tuple[str, ...]:
        return tuple(self.context.ids[row] for row in rows if row >= 0)


def _if_finite(value: float | None) -> float | None:
    return value if value is not None and isfinite(value) else None


class AttackRecords:
    def __init__(self, context: RunContext, job: Job) -> None:
        self.context, self.job = context, job
        self.records: list[AttackRecord] = []
        self.blobs: dict[str, bytes] = {}

    def add(self, threat: str, retriever: records.RetrieverName, clean: RankingRecord, result: AttackResult) -> None:
        """`clean` tells the scope, σ and offset."""
        case = result.case
        fields: dict[str, Any] = _recorded(result) | {"retriever": retriever, "k": case.goal.k}
        fields |= {"goal": case.aim, "norm": case.unit, "variant": case.variant, "strength": case.strength}
        if result.outcome == "already":
            fields |= {"breaking_radius": 0.0, "breaking_linf": 0.0}
        if result.verdict is not None:
            fields |= {"judged_on": result.verdict.judged_on, "share_lost": result.verdict.share_lost}
        if result.change is not None:
            fields |= _recorded(result.change) | {"file": None}  # only a win's is kept
            if case.unit == "none" and result.change.image is not None:  # no search chose its size
                fields["change_radius"] = distance(result.change.image, case.victim.intake.x, "l2")
        if result.outcome == "broken":
            fields |= self._of_win(threat, result)
        if (referee := result.referee) is not None:
            fields |= {"contradicts": sorted(referee.contradicted), "unconfirmed": referee.unconfirmed}
            fields["vote_breaking_radius"] = referee.vote_breaking_radius
        if result.witness is not None:
            fields["file"] = self._keep(threat, result.witness)
        which = clean.model_dump(include={"query", "scope", "sigma", "offset", "conditional"})
        self.records.append(AttackRecord(threat=threat, weakest=not self.job.attacked, **which, **fields))

    def _of_win(self, threat: str, result: AttackResult) -> dict[str, Any]:
        case, change, verdict, ids = result.case, result.change, result.verdict, self.context.ids
        assert change is not None and verdict is not None
        top = [ids[row] if row < len(ids) else records.PLANTED for row in verdict.top if row >= 0]
        found: dict[str, Any] = {"top_after": top[: shown_results(case.goal.k)], "level": verdict.level}
        if change.image is not None:
            x, name = case.victim.intake.x, self._name(threat)
            difference = change.image - x
            magnified = 0.5 + difference / (2 * difference.abs().max()).clamp(min=1e-12)
            self.blobs[name] = thumbnails.encode(to_image(change.image))
            self.blobs[records.change_picture(name)] = thumbnails.encode(to_image(magnified))
            found["picture"] = name
            found["breaking_radius"] = distance(change.image, x, "l2")
            found["breaking_linf"] = distance(change.image, x, "linf")
        if change.planted_picture is not None:
            found["picture"] = name = self._name(threat)
            self.blobs[name] = thumbnails.encode(change.planted_picture)
        if change.file is not None:
            found["file"] = self._keep(threat, change.file)
        return found

    def _name(self, threat: str) -> str:
        """The numbers keep apart two queries whose ids differ only in what a file's name cannot hold."""
        earlier = len(self.job.earlier.attacks) if self.job.earlier else 0
        query = slug(self.job.query.id)[:_LONGEST_ID]
        return f"attacked/{query}-{threat}-{self.job.position}-{earlier + len(self.records)}"

    def _keep(self, threat: str, file: EvidenceFile) -> str:
        """A shared file is named by its content, since a resumed run may make it again with other rounding."""
        stem = self._name(threat)
        if file.shared_as:
            stem = f"attacked/{file.shared_as}-{threat}-{sha256(file.data).hexdigest()[:8]}"
        self.blobs[name := f"{stem}.{file.suffix}"] = file.data
        return name


def _recorded(found: AttackResult | Change) -> dict[str, Any]:
    """The fields that a record has too, under the same name."""
    return {name: value for name, value in vars(found).items() if name in AttackRecord.model_fields}
