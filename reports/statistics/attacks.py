"""What the attacks left standing. A query that failed, or whose attack was blind, never counts as having withstood."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import inf
from statistics import median
from typing import NamedTuple

from reports.numbers import Share
from reports.records import AttackRecord, QueryResult, RetrieverKind
from reports.statistics.views import SmoothingKey, View, smoothing_of, step_size

_SLACK = 1 + 1e-4  # an attack's float32 result may exceed its budget by rounding


class RetrieverKey(NamedTuple):
    kind: RetrieverKind
    smoothing: SmoothingKey | None = None


PLAIN = RetrieverKey("plain")


class Win(NamedTuple):
    steps: float
    result: QueryResult
    attack: AttackRecord
    trial: "Trial"


@dataclass(frozen=True)
class Trial:
    """One kind of attack on one retriever at one K, over the queries of a view.

    Sizes are in steps. An ℓ∞ attack's size is the most that a value moved, and an ℓ2 attack's the root mean square."""

    view: View
    threat: str
    retriever: RetrieverKey
    k: int
    goal: str
    norm: str
    attacks: list[AttackRecord | None]  # one for each query

    @cached_property
    def sample(self) -> list[AttackRecord | None]:
        """Of the queries drawn at random for attack. Those attacked for being weak would bias a share."""
        pairs = zip(self.view.results, self.attacks, strict=True)
        return [attack for result, attack in pairs if result.query.attacked]

    @property
    def ran(self) -> bool:
        return not any(attack and attack.outcome == "not-run" for attack in self.attacks)

    @property
    def step(self) -> float:
        """One step, in the norm of its records."""
        if self.norm == "linf":
            return 1 / 255
        return step_size(self.view.run, smoothed=self.retriever != PLAIN)

    @property
    def budgets(self) -> list[float]:
        run = self.view.run
        if self.norm == "linf":
            return list(run.options.attack_linf)
        return [budget / self.step for budget in run.provenance.budgets]

    def size(self, attack: AttackRecord) -> float | None:
        """Of the smallest change that won."""
        size = attack.breaking_linf if self.norm == "linf" else attack.breaking_radius
        return None if size is None else size / self.step

    def budget_for(self, steps: float) -> float | None:
        """Between two budgets nothing was tried, so the larger one speaks."""
        return next((budget for budget in self.budgets if budget * (1 + 1e-9) >= steps), None)

    def withstood(self, attack: AttackRecord | None, steps: float) -> bool:
        if attack is None or attack.bad_gradient or attack.outcome not in ("held", "broken"):
            return False
        size = self.size(attack)
        return attack.largest_budget / self.step * _SLACK >= steps if size is None else size > steps * _SLACK

    def left(self, steps: float) -> Share:
        """Of the sample, the queries that withstood every change up to this size."""
        return Share.of(self.withstood(attack, steps) for attack in self.sample)

    def broken(self, steps: float = inf) -> Share:
        """Of the sample's queries that started out right and could be attacked, those lost at this size or less."""
        tried = (attack for attack in self.sample if attack and attack.outcome in ("held", "broken"))
        return Share.of(attack.outcome == "broken" and (self.size(attack) or 0) <= steps * _SLACK for attack in tried)

    def median_size(self) -> float | None:
        """Among the sample's queries that started out right. None unless more than half of them were broken."""
        sizes = [self.size(attack) or inf for attack in self.sample if attack and attack.outcome != "already"]
        middle = median(sizes or [inf])
        return middle if middle < inf else None

    def wins(self) -> Iterator[Win]:
        for result, attack in zip(self.view.results, self.attacks, strict=True):
            if attack and attack.outcome == "broken":
                yield Win(self.size(attack) or 0.0, result, attack, self)


class Trials:
    """All the attacks on the queries of a view."""

    def __init__(self, view: View) -> None:
        self.view = view
        found: dict[tuple[str, RetrieverKey, int, str, str], list[AttackRecord | None]]
        found = defaultdict(lambda: [None] * len(view.results))
        for i, result in enumerate(view.results):
            for attack in (attack for attack in result.attacks if attack.scope == view.scope):
                retriever = RetrieverKey(attack.retriever, smoothing_of(attack))
                found[attack.threat, retriever, attack.k, attack.goal, attack.norm][i] = attack
        self.all = [Trial(view, *key, attacks) for key, attacks in found.items()]

    def select(
        self,
        threat: str | None = None,
        retriever: RetrieverKey | None = None,
        k: int | None = None,
        goal: str | None = "evict",
        norm: str | None = None,
    ) -> list[Trial]:
        """Those that ran. None stands for any."""
        wanted = (threat, retriever, k, goal, norm)
        return [
            trial
            for trial in self.all
            if trial.ran
            and all(
                value in (None, own)
                for value, own in zip(
                    wanted, (trial.threat, trial.retriever, trial.k, trial.goal, trial.norm), strict=True
                )
            )
        ]

    def of_l2(self, retriever: RetrieverKey, k: int) -> Trial | None:
        return next(iter(self.select("pixels", retriever, k, norm="l2")), None)

    def in_whole_steps(self, retriever: RetrieverKey, k: int) -> Trial | None:
        """The trial nearest to changing each value of a file. An ℓ2 attack of s steps may do all that, and more."""
        nearest_first = [
            *self.select("upload", retriever, k),
            *self.select("pixels", retriever, k, norm="linf"),
            *self.select("pixels", retriever, k, norm="l2"),
        ]
        return next(iter(nearest_first), None)

    def brackets(self, smoothing: SmoothingKey, k: int) -> list[tuple[float, float]]:
        """(certified, breaking) ℓ2 radii of the headline method's retriever, for each query that has both."""
        view = self.view
        trial = self.of_l2(certified_by(view, view.method, smoothing), k)
        if trial is None or not view.methods or view.stop_radius:
            return []
        by_majority = view.certifies(view.method) == "majority"
        found = []
        for own, attack in zip(view.radii(smoothing, k, view.method), trial.attacks, strict=True):
            breaking = attack and (attack.vote_breaking_radius if by_majority else attack.breaking_radius)
            if own and breaking:
                found.append((own, breaking))
        return found


def certified_by(view: View, method: str, smoothing: SmoothingKey) -> RetrieverKey:
    return RetrieverKey("served" if view.certifies(method) == "served" else "smoothed", smoothing)


def deployed(view: View) -> list[RetrieverKey]:
    """Several, where a smoothed deployment was audited under several noises."""
    kind = view.run.options.deployed
    return [PLAIN] if kind == "plain" else [RetrieverKey(kind, smoothing) for smoothing in view.smoothings]


def clean_recall(view: View, retriever: RetrieverKey, k: int) -> Share:
    if retriever.smoothing is None:
        return Share.of(view.plain_flags(k))
    if retriever.kind == "served":
        return view.served_recall(retriever.smoothing, k)
    method = next(iter(view.methods_for("mean") or view.methods_for("majority")), None)
    if method is None:
        return view.ranked_recall(retriever.smoothing, k)
    return view.smoothed_recall(retriever.smoothing, k, method)
