"""The statistics of a run.

A query that failed counts against the retriever in every one of them. One that a time limit left out is in none, and
each share says how many those are.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import fsum, inf, nextafter
from typing import Any, NamedTuple

from reports import records
from reports.measures.numbers import Share, reaching
from reports.records import AttackRecord, CertificateRecord, QueryResult, RankingRecord, RetrieverName, Run

Hits = dict[str, float]  # by query that was tried: 1 if it finds its target, or the share of its requests that do


class SmoothingKey(NamedTuple):
    """One noise and offset. None stands for the plain retriever throughout, and σ is 0 where nothing is sampled."""

    sigma: float
    offset: str


class RetrieverKey(NamedTuple):
    kind: RetrieverName
    smoothing: SmoothingKey | None = None


PLAIN = RetrieverKey("plain")


def smoothing_of(record: CertificateRecord | RankingRecord | AttackRecord) -> SmoothingKey | None:
    return None if record.sigma is None else SmoothingKey(record.sigma, record.offset or "none")


def covered_steps(row: CertificateRecord | None) -> float:
    """The largest change of the upload that a certificate covers, that size included.

    A bound on the student includes its own size. Smoothing certifies an open ball, so it ends just short of its radius.
    """
    if row is None or row.upload_steps is None:
        return 0.0
    return nextafter(row.upload_steps, 0) if row.sigma else row.upload_steps


def _margin_abstains(row: CertificateRecord) -> bool:
    """A user's bound names no margin."""
    return row.status == "abstain" if row.margin is None else row.margin > 0 >= (row.margin_lower or 0)


def _within(rank: int | None, k: int) -> bool:
    return rank is not None and rank <= k


@dataclass(frozen=True)
class View:
    """The queries of a run that can share a statistic: one scope, and all with targets or all without."""

    run: Run
    scope: str
    word: str  # "recall", or "stability" for queries with no target
    results: list[QueryResult]
    chosen_method: str | None = None  # leaves the run's other methods out
    untried: int = 0  # further queries, which a time limit left out

    @cached_property
    def defended(self) -> "View":
        """Without the queries that a time limit kept from the defended retriever. All its statistics are of these."""
        tried = [result for result in self.results if "certificates" not in result.query.pending]
        if len(tried) == len(self.results):
            return self
        return replace(self, results=tried, untried=self.untried + len(self.results) - len(tried))

    @property
    def left_out(self) -> str:
        """What a time limit kept out of its statistics, in words. Empty if that is nothing."""
        pending = [set(result.query.pending) for result in self.results]
        counts = {
            "queries": self.untried,
            "queries' certificates": sum("certificates" in work for work in pending),
            "queries' attacks": sum(bool(work - {"certificates"}) for work in pending),
        }
        return "; ".join(f"{count:,} {what}" for what, count in counts.items() if count)

    @property
    def measured(self) -> str:
        """Tells it from the run's other views."""
        return self.word if self.scope == "gallery" else f"{self.word}, {self.scope}"

    @property
    def ks(self) -> tuple[int, ...]:
        return self.run.options.k

    @property
    def smoothings(self) -> list[SmoothingKey]:
        if not self.run.provenance.draws_noise:
            return []
        return [SmoothingKey(*pair) for pair in product(self.run.options.sigma, self.run.options.offset)]

    @property
    def smoothings_or_plain(self) -> Sequence[SmoothingKey | None]:
        return self.smoothings if self.smoothings else [None]

    @property
    def stop_radius(self) -> float | None:
        """Set where sampling stopped early. Such a run says nothing about larger radii."""
        return self.run.options.stop_at_radius

    @property
    def method(self) -> str:
        return self.chosen_method or self.run.headline_method

    @property
    def methods(self) -> tuple[str, ...]:
        """Those that the run has results of."""
        if not self.run.options.certify or not self.defended.results:
            return ()
        return (self.method,) if self.stop_radius or self.chosen_method else self.run.provenance.methods_and_bounds

    @property
    def retrievers(self) -> list[RetrieverKey]:
        """The plain one, and each other under each noise."""
        others = [pipeline.name for pipeline in self.run.provenance.pipelines if pipeline.name != PLAIN.kind]
        return [PLAIN, *(RetrieverKey(name, smoothing) for smoothing in self.smoothings for name in others)]

    @property
    def deployed(self) -> list[RetrieverKey]:
        """Several, where a smoothed deployment was audited under several noises."""
        return [retriever for retriever in self.retrievers if retriever.kind == self.run.deployed.name]

    def certified_by(self, method: str, smoothing: SmoothingKey) -> RetrieverKey:
        return RetrieverKey(self.run.pipeline_of(method).name, smoothing)

    @property
    def served_method(self) -> str | None:
        """The one whose certificates are about real requests, and allow for --planted."""
        return next((method for method in self.methods if self.run.pipeline_of(method).takes_requests), None)

    def methods_for(self, claim: str) -> list[str]:
        return [method for method in self.methods if self.run.provenance.method(method).certifies == claim]

    def marked(self, method: str) -> str:
        """A user's bound must not be taken for one of ours."""
        if method not in self.run.provenance.users_bounds:
            return method
        return f"{method} (yours, contradicted)" if method in self.run.contradicted_bounds else f"{method} (yours)"

    def method_label(self, method: str) -> str:
        """Radii of different retrievers must not be read as rivals."""
        retriever = self.run.provenance.method(method).certifies
        alone = len(self.run.provenance.methods) == 1
        return self.marked(method) if alone or retriever in ("mean", method) else f"{method} ({retriever} retriever)"

    def conditional(self, smoothing: SmoothingKey | None) -> bool:
        return self.run.options.conditional(smoothing.offset if smoothing else None)

    def label(self, smoothing: SmoothingKey | None) -> str:
        if smoothing is None:
            label = "plain"
        elif not self.run.sampled:
            label = self.run.pipeline_of(self.method).kind
        elif self.run.options.has_offsets:
            label = f"σ = {smoothing.sigma:g}, offset {smoothing.offset}"
        else:
            label = f"σ = {smoothing.sigma:g}"
        return f"{label} (conditional)" if self.conditional(smoothing) else label

    def radius_unit(self, smoothing: SmoothingKey) -> float:
        """The ℓ2 size in whose multiples radii are tabled."""
        return smoothing.sigma if self.run.sampled else step_size(self.run)

    def headline_radius(self, smoothing: SmoothingKey) -> float:
        return self.stop_radius or self.radius_unit(smoothing) / 2

    @cached_property
    def _rows(self) -> dict[tuple[SmoothingKey | None, int, str, int | None], list[CertificateRecord | None]]:
        table: dict[Any, list[CertificateRecord | None]] = defaultdict(lambda: [None] * len(self.results))
        for i, result in enumerate(self.results):
            for row in sorted(result.certificates, key=lambda row: row.n):
                if row.scope == self.scope:
                    case = (smoothing_of(row), row.k, row.method)
                    table[*case, row.n][i] = table[*case, None][i] = row
        return dict(table)

    def certificates(
        self, smoothing: SmoothingKey, k: int, method: str, n: int | None = None
    ) -> list[CertificateRecord | None]:
        """One for each query: its result, which is the row with the largest n, or else its row at `n`."""
        return self._rows.get((smoothing, k, method, n)) or [None] * len(self.results)

    def sample_counts(self) -> list[int]:
        return sorted({n for *_, n in self._rows if n})

    def radii(self, smoothing: SmoothingKey, k: int, method: str) -> list[float]:
        return [row.radius if row else 0.0 for row in self.defended.certificates(smoothing, k, method)]

    def certified(self, smoothing: SmoothingKey, k: int, method: str, radius: float) -> Share:
        return Share.of(reaching(self.radii(smoothing, k, method), radius), self.defended.untried)

    def served_answers(self, smoothing: SmoothingKey, k: int) -> list[records.ServedAnswers | None]:
        return [each.served_at(k) if each else None for each in self.rankings(smoothing)]

    def clean_hits(self, retriever: RetrieverKey, k: int, method: str | None = None) -> Hits:
        """With no attacker. A served retriever's bound is one-sided, so only real requests can tell. A smoothed one
        is judged by the certificates of `method`: by default the first of the mean, or else of the majority."""
        smoothing = retriever.smoothing
        tried = self.defended if smoothing else self
        method = method or next(iter(self.methods_for("mean") or self.methods_for("majority")), None)
        if smoothing and self.run.pipeline(retriever.kind).takes_requests:
            answers = tried.served_answers(smoothing, k)
            hits = [each.hits / each.requests if each and each.requests else 0 for each in answers]
        elif smoothing and method and self.run.options.certify:
            hits = [row is not None and row.status != "miss" for row in tried.certificates(smoothing, k, method)]
        else:
            hits = [_within(each.rank if each else None, k) for each in tried.rankings(smoothing)]
        return {result.query.id: hit for result, hit in zip(tried.results, hits, strict=True)}

    def clean_recall(self, retriever: RetrieverKey, k: int, method: str | None = None) -> Share:
        hits = self.clean_hits(retriever, k, method)
        return Share(fsum(hits.values()), len(hits), self.defended.untried if retriever.smoothing else self.untried)

    def text_only_flags(self, k: int) -> list[bool]:
        """Empty where no query has a text that counts."""
        ranks = [each.text_only_rank if each else None for each in self.rankings(None)]
        return [_within(rank, k) for rank in ranks] if any(ranks) else []

    def text_only_recall(self, k: int) -> Share | None:
        flags = self.text_only_flags(k)
        return Share.of(flags, self.untried) if flags else None

    def certified_steps(self, row: CertificateRecord | None) -> float:
        """The largest change that is certified: of the upload where that is covered, or else of the model's input."""
        return row.radius / step_size(self.run) if row and not self.covers_uploads else covered_steps(row)

    def radii_in_steps(self, smoothing: SmoothingKey, k: int, method: str) -> list[float]:
        return [self.certified_steps(row) for row in self.defended.certificates(smoothing, k, method)]

    @cached_property
    def covers_uploads(self) -> bool:
        """Whether some certificate is given in steps of the upload."""
        return any(row and row.upload_steps is not None for rows in self._rows.values() for row in rows)

    def certified_at(self, smoothing: SmoothingKey, k: int, method: str, steps: float) -> Share | None:
        """In steps of the upload where that is covered, or else of the model's input. None if it was not decided."""
        radius = steps * step_size(self.run)
        if not self.methods or (self.stop_radius and radius > self.stop_radius * (1 + 1e-9)):
            return None
        return Share.of(reaching(self.radii_in_steps(smoothing, k, method), steps), self.defended.untried)

    def without_rivals(self, k: int) -> list[str]:
        """The queries that rank so few items that no retriever could get them wrong at this K."""
        queries = (result.query for result in self.results)
        return [each.id for each in queries if each.candidates.get(self.scope, inf) - max(1, len(each.targets)) < k]

    def abstention(self, smoothing: SmoothingKey, k: int, method: str, n: int | None = None) -> Share:
        rows = self.defended.certificates(smoothing, k, method, n)
        right = (row for row in rows if row is None or row.status != "miss")
        return Share.of((row is None or row.status == "abstain" for row in right), self.defended.untried)

    def margin_abstention(self, smoothing: SmoothingKey, k: int, method: str, n: int | None = None) -> Share:
        """The supplement's ratio: of all queries, those whose margin is positive while its lower bound is not."""
        rows = self.defended.certificates(smoothing, k, method, n)
        abstains = (row is None or _margin_abstains(row) for row in rows)
        return Share.of(abstains, self.defended.untried)

    def ranking(self, result: QueryResult, smoothing: SmoothingKey | None) -> RankingRecord | None:
        in_scope = (each for each in result.rankings if each.scope == self.scope)
        return next((each for each in in_scope if smoothing_of(each) == smoothing), None)

    def rankings(self, smoothing: SmoothingKey | None) -> list[RankingRecord | None]:
        return [self.ranking(result, smoothing) for result in self.results]

    def wanted_items(self, result: QueryResult, smoothing: SmoothingKey | None = None) -> tuple[str, ...]:
        """A query's targets or, with none, the result that stands for them; by default the plain retriever's first."""
        ranking = self.ranking(result, smoothing)
        return result.query.targets or ((ranking.target,) if ranking else ())

    def clean_results(self, result: QueryResult, retriever: RetrieverKey, k: int) -> tuple[str, ...]:
        ranking = self.ranking(result, retriever.smoothing)
        if ranking is None:
            return ()
        if self.run.pipeline(retriever.kind).takes_requests:
            return answers.top if (answers := ranking.served_at(k)) else ()
        return ranking.top[:k]

    @cached_property
    def attacks(self) -> dict[tuple[str, RetrieverKey, int, str, str], list[list[AttackRecord]]]:
        """By threat, retriever, K, goal and norm: those on each query."""
        table: dict[Any, list[list[AttackRecord]]] = defaultdict(lambda: [[] for _ in self.results])
        for i, result in enumerate(self.results):
            for attack in result.attacks:
                if attack.scope == self.scope and not self.run.is_overspent(attack):
                    retriever = RetrieverKey(attack.retriever, smoothing_of(attack))
                    table[attack.threat, retriever, attack.k, attack.goal, attack.norm][i].append(attack)
        return dict(table)


def guard_keeps(run: Run) -> int | None:
    """How many of the plain retriever's first results are kept; None unless the run is of a guard."""
    return next((pipeline.keeps for pipeline in run.provenance.pipelines if pipeline.keeps is not None), None)


def views(run: Run) -> Iterator[View]:
    scopes = dict.fromkeys(scope for result in run.results for scope in result.query.scopes)
    for scope, word in product(scopes, ("recall", "stability")):
        results = [r for r in run.results if scope in r.query.scopes and bool(r.query.targets) == (word == "recall")]
        if results:
            yield View(run, scope, word, results, untried=run.provenance.untried)


def step_size(run: Run, smoothed: bool = True) -> float:
    """The ℓ2 size of moving every value of the model's input by one 8-bit step."""
    provenance = run.provenance
    side = (smoothed and provenance.smoothed_image_size) or provenance.image_size
    return (3 * side**2) ** 0.5 / 255


def landmarks(run: Run) -> dict[str, float]:
    """ℓ2 sizes that give a radius meaning. Rounding errors are even over one step, so each has the size 1/√12."""
    return {"8-bit rounding": step_size(run) / 12**0.5, "one step": step_size(run)}
