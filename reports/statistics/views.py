"""The statistics of a run. A query that failed counts against the retriever in every one of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import fsum
from statistics import fmean, median
from typing import NamedTuple

from reports.numbers import Share
from reports.records import AttackRecord, CertificateRecord, QueryRecord, QueryResult, RankingRecord, Run, ServedAnswers


class SmoothingKey(NamedTuple):
    """One smoothed retriever. None stands for the plain one throughout."""

    sigma: float
    offset: str


def _smoothing(record: CertificateRecord | RankingRecord | AttackRecord) -> SmoothingKey | None:
    return None if record.sigma is None else SmoothingKey(record.sigma, record.offset or "none")


def _within(rank: int | None, k: int) -> bool:
    return rank is not None and rank <= k


@dataclass(frozen=True)
class View:
    """The queries of a run that can share a statistic: one scope, and all with targets or all without."""

    run: Run
    scope: str
    word: str  # "recall", or "stability" for queries with no target
    results: list[QueryResult]

    @property
    def ks(self) -> tuple[int, ...]:
        return self.run.options.k

    @property
    def smoothings(self) -> list[SmoothingKey]:
        return [SmoothingKey(*pair) for pair in product(self.run.options.sigma, self.run.options.offset)]

    @property
    def stop_radius(self) -> float | None:
        """Set where sampling stopped early. Such a run says nothing about larger radii."""
        return self.run.options.stop_at_radius

    @property
    def method(self) -> str:
        return self.run.headline_method

    @property
    def methods(self) -> tuple[str, ...]:
        """Those that the run has results of."""
        if not self.run.options.certify:
            return ()
        return (self.method,) if self.stop_radius else self.run.provenance.methods

    def certifies(self, method: str) -> str:
        return self.run.provenance.method(method).certifies

    def methods_for(self, *retrievers: str) -> list[str]:
        return [method for method in self.methods if self.certifies(method) in retrievers]

    def method_label(self, method: str) -> str:
        """Radii of different retrievers must not be read as rivals."""
        retriever = self.certifies(method)
        return method if retriever in ("mean", method) else f"{method} ({retriever} retriever)"

    def conditional(self, smoothing: SmoothingKey | None) -> bool:
        return self.run.options.frozen_pseudo_target or (smoothing is not None and smoothing.offset == "query")

    def label(self, smoothing: SmoothingKey | None) -> str:
        parts = ["plain"] if smoothing is None else [f"σ = {smoothing.sigma:g}"]
        if smoothing and self.run.options.has_offsets:
            parts.append(f"offset {smoothing.offset}")
        label = ", ".join(parts)
        return f"{label} (conditional)" if self.conditional(smoothing) else label

    def headline_radius(self, smoothing: SmoothingKey) -> float:
        return self.stop_radius or smoothing.sigma / 2

    @cached_property
    def _rows(self) -> list[dict[tuple[SmoothingKey | None, int, str], list[CertificateRecord]]]:
        tables = []
        for result in self.results:
            table: dict[tuple[SmoothingKey | None, int, str], list[CertificateRecord]] = {}
            for row in sorted(result.certificates, key=lambda row: row.n):
                if row.scope == self.scope:
                    table.setdefault((_smoothing(row), row.k, row.method), []).append(row)
            tables.append(table)
        return tables

    def certificates(
        self, smoothing: SmoothingKey, k: int, method: str, n: int | None = None
    ) -> list[CertificateRecord | None]:
        """One for each query: its result, which is the row with the largest n, or else its row at `n`."""
        lists = (table.get((smoothing, k, method), []) for table in self._rows)
        return [next((row for row in reversed(rows) if n in (None, row.n)), None) for rows in lists]

    def sample_counts(self) -> list[int]:
        return sorted({row.n for table in self._rows for rows in table.values() for row in rows})

    def radii(self, smoothing: SmoothingKey, k: int, method: str) -> list[float]:
        return [row.radius if row else 0.0 for row in self.certificates(smoothing, k, method)]

    def mean_radius(self, smoothing: SmoothingKey, k: int, method: str) -> float:
        return fmean(self.radii(smoothing, k, method))

    def certified_flags(self, smoothing: SmoothingKey, k: int, method: str, radius: float) -> list[bool]:
        return [own > 0 and own >= radius for own in self.radii(smoothing, k, method)]

    def certified(self, smoothing: SmoothingKey, k: int, method: str, radius: float) -> Share:
        return Share.of(self.certified_flags(smoothing, k, method, radius))

    def smoothed_recall(self, smoothing: SmoothingKey, k: int, method: str) -> Share:
        """With no attacker, of the retriever that the method certifies."""
        if self.certifies(method) == "served":
            return self.served_recall(smoothing, k)
        if not self.run.options.certify:
            return Share.of(_within(each and each.rank, k) for each in self.rankings(smoothing))
        return Share.of(row is not None and row.status != "miss" for row in self.certificates(smoothing, k, method))

    def served_answers(self, smoothing: SmoothingKey, k: int) -> list[ServedAnswers | None]:
        return [each and next((own for own in each.served if own.k == k), None) for each in self.rankings(smoothing)]

    def served_recall(self, smoothing: SmoothingKey, k: int) -> Share:
        """By real requests. The served retriever's bound is one-sided, so a certificate's status cannot tell."""
        answers = self.served_answers(smoothing, k)
        return Share(fsum(each.hits / each.requests for each in answers if each and each.requests), len(answers))

    def text_only_recall(self, k: int) -> Share | None:
        ranks = [each and each.text_only_rank for each in self.rankings(None)]
        return Share.of(_within(rank, k) for rank in ranks) if any(ranks) else None

    def steps(self, smoothing: SmoothingKey, k: int, method: str) -> list[float | None]:
        """Each radius in steps of the upload; None where the resize is not covered, or the query failed."""
        return [row.upload_steps if row else None for row in self.certificates(smoothing, k, method)]

    def step_flags(self, smoothing: SmoothingKey, k: int, method: str, steps: float) -> list[bool]:
        """A radius is an open ball, and a file can hold a change of exactly one step, so equality is not enough."""
        return [own is not None and own > steps for own in self.steps(smoothing, k, method)]

    def without_rivals(self, k: int) -> list[str]:
        """The queries that rank so few items that no retriever could get them wrong at this K."""
        pairs = zip(self.results, self.rankings(None), strict=True)
        return [
            result.query.id
            for result, ranking in pairs
            if self._candidates(result.query, ranking) - max(1, len(result.query.targets)) < k
        ]

    def _candidates(self, query: QueryRecord, ranking: RankingRecord | None) -> int:
        if self.scope in query.candidates:
            return query.candidates[self.scope]
        # Older runs did not count them. A subset is stored whole, and the reference may have been left out.
        if ranking and self.scope != "gallery":
            return len(ranking.top)
        provenance = self.run.provenance
        return provenance.gallery_size if provenance.keeps_reference else provenance.gallery_size - 1

    def abstention(self, smoothing: SmoothingKey, k: int, method: str, n: int | None = None) -> Share:
        rows = self.certificates(smoothing, k, method, n)
        return Share.of(row is None or row.status == "abstain" for row in rows if row is None or row.status != "miss")

    def margin_abstention(self, smoothing: SmoothingKey, k: int, method: str, n: int | None = None) -> Share:
        """The supplement's ratio: of all queries, those whose margin is positive while its lower bound is not."""
        rows = self.certificates(smoothing, k, method, n)
        return Share.of(row is None or (row.margin or 0) > 0 >= (row.margin_lower or 0) for row in rows)

    def rankings(self, smoothing: SmoothingKey | None) -> list[RankingRecord | None]:
        return [
            next((each for each in result.rankings if each.scope == self.scope and _smoothing(each) == smoothing), None)
            for result in self.results
        ]

    def plain_flags(self, k: int) -> list[bool]:
        return [_within(each and each.rank, k) for each in self.rankings(None)]

    def attacks(
        self, smoothing: SmoothingKey | None, k: int, norm: str = "l2", goal: str = "evict"
    ) -> list[AttackRecord | None]:
        wanted = (self.scope, smoothing, k, norm, goal)
        return [
            next((a for a in result.attacks if (a.scope, _smoothing(a), a.k, a.norm, a.goal) == wanted), None)
            for result in self.results
        ]

    def attacks_ran(self, smoothing: SmoothingKey | None, k: int, norm: str = "l2", goal: str = "evict") -> bool:
        outcomes = {attack.outcome for attack in self.attacks(smoothing, k, norm, goal) if attack}
        return bool(outcomes) and "not-run" not in outcomes

    def under_attack(
        self, smoothing: SmoothingKey | None, k: int, budget: float, norm: str = "l2", goal: str = "evict"
    ) -> Share:
        """Of the queries chosen for attack, those that withstood every change up to `budget`."""
        pairs = zip(self.results, self.attacks(smoothing, k, norm, goal), strict=True)
        return Share.of(withstood(attack, budget) for result, attack in pairs if result.query.attacked)

    def brackets(self, smoothing: SmoothingKey, k: int) -> list[tuple[float, float]]:
        """(certified, breaking) for each query that has both."""
        pairs = zip(self.radii(smoothing, k, self.method), self.attacks(smoothing, k), strict=True)
        found = (
            (own, a and (a.vote_breaking_radius if self.certifies(self.method) == "majority" else a.breaking_radius))
            for own, a in pairs
        )
        return [(own, breaking) for own, breaking in found if own and breaking]

    def median_breaking(self, smoothing: SmoothingKey | None, k: int) -> float | None:
        """Among the attacked queries that started out right. None unless more than half of them were broken."""
        attacks = [attack for attack in self.attacks(smoothing, k) if attack and attack.outcome != "already"]
        middle = median([attack.breaking_radius or float("inf") for attack in attacks] or [float("inf")])
        return middle if middle < float("inf") else None


def withstood(attack: AttackRecord | None, budget: float) -> bool:
    if attack is None or attack.bad_gradient or attack.outcome not in ("held", "broken"):
        return False
    breaking = attack.breaking_radius if attack.norm == "l2" else attack.breaking_linf
    return attack.largest_budget >= budget if breaking is None else breaking > budget * (1 + 1e-4)


def views(run: Run) -> Iterator[View]:
    scopes = dict.fromkeys(scope for result in run.results for scope in result.query.scopes)
    for scope, word in product(scopes, ("recall", "stability")):
        results = [r for r in run.results if scope in r.query.scopes and bool(r.query.targets) == (word == "recall")]
        if results:
            yield View(run, scope, word, results)


def step_size(run: Run, smoothed: bool = True) -> float:
    """The ℓ2 size of moving every value of the model's input by one 8-bit step."""
    provenance = run.provenance
    side = (smoothed and provenance.smoothed_image_size) or provenance.image_size
    return (3 * side**2) ** 0.5 / 255


def landmarks(run: Run) -> dict[str, float]:
    """ℓ2 sizes that give a radius meaning. Rounding errors are even over one step, so each has the size 1/√12."""
    return {"8-bit rounding": step_size(run) / 12**0.5, "ℓ∞ 1/255": step_size(run)}
