"""What the attacks left standing. A query counts as having held only if every attack on it ran, and clearly failed."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf
from statistics import median
from typing import Literal, NamedTuple, get_args

from reports.measures.numbers import Share
from reports.measures.views import PLAIN, RetrieverKey, SmoothingKey, View, step_size
from reports.records import AttackRecord, QueryResult

_SLACK = 1 + 1e-4  # an attack's float32 result may exceed its budget by rounding
_MOST_TELLING = ("broken", "already", "no-gradient", "held", "not-run")

# Of a query, at one size of change; the worst comes first. "wrong" needed no attacker. "unconfirmed" seemed to be lost,
# which is too doubtful to be called a win, and so too doubtful to be called safe.
Standing = Literal["broken", "wrong", "unconfirmed", "not tried", "held"]


class Win(NamedTuple):
    size: float
    result: QueryResult
    attack: AttackRecord
    trial: "Trial"


@dataclass(frozen=True)
class Trial:
    """One threat, goal and norm against one retriever at one K, over the queries of a view.

    A picture's change is measured in steps: the most that a value moved or, under ℓ2, the root mean square. Other
    sizes count edits or planted pictures."""

    view: View
    threat: str
    retriever: RetrieverKey
    k: int
    goal: str
    norm: str
    rows: list[list[AttackRecord]]  # for each query, its attacks in every variant and with every kind of access

    @cached_property
    def attacks(self) -> list[AttackRecord | None]:
        """For each query, the one that did most."""
        return [
            min(rows, key=lambda row: (_MOST_TELLING.index(row.outcome), row.breaking_size or 0), default=None)
            for rows in self.rows
        ]

    @cached_property
    def sample(self) -> list[int]:
        """The queries drawn at random for attack, less any that a time limit left out. Those attacked for being weak
        would bias a share."""
        work = "plain attacks" if self.retriever == PLAIN else "other attacks"
        queries = (result.query for result in self.view.results)
        return [i for i, query in enumerate(queries) if query.attacked and work not in query.pending]

    @cached_property
    def unattacked(self) -> int:
        """How many queries a time limit kept out of the sample."""
        run = self.view.run
        waiting = sum(result.query.attacked for result in self.view.results) - len(self.sample)
        if not run.provenance.untried and "attack_queries" not in run.provenance.asked_for:
            return waiting
        queries = run.provenance.planned + run.provenance.untried
        asked = min(queries, (run.settings | run.provenance.asked_for).get("attack_queries") or queries)
        return waiting + max(0, asked - sum(result.query.attacked for result in run.results))

    @cached_property
    def ran(self) -> bool:
        return any(map(_ran, self.records()))

    @property
    def in_steps(self) -> bool:
        return self.norm in ("l2", "linf", "steps")

    @cached_property
    def unit(self) -> float:
        """A size of 1, in the norm of its records."""
        if self.norm == "l2":
            return step_size(self.view.run, smoothed=self.retriever != PLAIN)
        return 1 / 255 if self.norm == "linf" else 1

    @cached_property
    def budgets(self) -> list[float]:
        run = self.view.run
        if self.norm == "l2":
            return [budget / self.unit for budget in run.provenance.budgets]
        if self.norm == "linf":
            return list(run.options.attack_linf)
        tried = (max(row.largest_budget, row.breaking_size or 0) for row in self.records())
        asked = {"steps": run.options.attack_upload_steps, "edits": run.options.attack_edits}
        largest = asked.get(self.norm) or int(max(tried, default=0))
        return [0] if self.norm == "none" else list(range(1, max(1, largest) + 1))

    def variants(self) -> Iterator[tuple[AttackRecord, "Trial"]]:
        """Itself for each variant, strength and kind of access, with a record that tells which."""
        found: dict[tuple[str, float | None, str], list[list[AttackRecord]]]
        found = defaultdict(lambda: [[] for _ in self.rows])
        for i, rows in enumerate(self.rows):
            for row in rows:
                found[row.variant, row.strength, row.access][i].append(row)
        for rows_by_query in found.values():
            yield next(rows[0] for rows in rows_by_query if rows), replace(self, rows=rows_by_query)

    def size(self, attack: AttackRecord) -> float | None:
        """Of the smallest change that won."""
        return None if attack.breaking_size is None else attack.breaking_size / self.unit

    def budget_for(self, size: float) -> float | None:
        """Between two budgets nothing was tried, so the larger one speaks."""
        return next((budget for budget in self.budgets if budget * (1 + 1e-9) >= size), None)

    def budget_of(self, win: float) -> float:
        """What an attacker was allowed for a win of this size. A minimal search may go beyond every budget."""
        return self.budget_for(win / _SLACK) or win

    def standing(self, query: int, size: float) -> Standing:
        """Of the query at this place in the view, under all its attacks up to this size."""
        found = (self._standing(row, size) for row in self.rows[query])
        return min(found, key=get_args(Standing).index, default="not tried")

    def reach(self, query: int) -> float:
        """The largest budget or, since a minimal search goes beyond that until it wins, the size of its win."""
        sizes = (size for row in self.rows[query] for size in (self.size(row), self.doubted_at(row)) if size)
        return max([*self.budgets, *sizes])

    def standings(self, size: float) -> dict[str, Standing]:
        """Of the sample, by id."""
        return {self.view.results[i].query.id: self.standing(i, size) for i in self.sample}

    def doubted_at(self, attack: AttackRecord) -> float | None:
        """The size of the smallest change that seemed to win, but was not confirmed."""
        if attack.likely_size is not None:
            return attack.likely_size / self.unit
        return 0.0 if attack.unconfirmed else None

    def doubted(self) -> list[str]:
        """The queries that seemed to be lost, and were not shown to be."""
        return [each.query.id for i, each in enumerate(self.view.results) if self.standing(i, inf) == "unconfirmed"]

    def untried(self) -> list[str]:
        """The sample's queries on which some attack did not run, was blind, or stopped short of the largest budget."""
        drawn = (i for i, result in enumerate(self.view.results) if result.query.attacked)
        return [self.view.results[i].query.id for i in drawn if self.standing(i, self.reach(i)) == "not tried"]

    def left(self, size: float) -> Share:
        """Of the sample, the queries that withstood all their attacks up to this size."""
        return Share.of((standing == "held" for standing in self.standings(size).values()), self.unattacked)

    def broken(self, size: float = inf) -> Share:
        """Of the sample's queries that started out right and could be attacked, those lost at this size or less."""
        attacks = (attack for i in self.sample if (attack := self.attacks[i]) and _ran(attack))
        tried = (attack for attack in attacks if attack.outcome in ("held", "broken"))
        lost = (attack.outcome == "broken" and (self.size(attack) or 0) <= size * _SLACK for attack in tried)
        return Share.of(lost, self.unattacked)

    def median_size(self) -> float | None:
        """Among the sample's queries that started out right. None unless more than half of them were broken."""
        right = (attack for i in self.sample if (attack := self.attacks[i]) and attack.outcome != "already")
        middle = median([self.size(attack) or inf for attack in right] or [inf])
        return middle if middle < inf else None

    def lost(self) -> Share:
        """The share that it won, at any size. A picture that was made for many queries counts only for the others."""
        if self.goal != "hub":
            return self.broken()
        return Share.of(row.outcome == "broken" for row in self.records() if row.held_out and not row.weakest)

    def wins(self) -> Iterator[Win]:
        """The smallest of each query."""
        return filter(None, map(self.win, range(len(self.rows))))

    def win(self, query: int) -> Win | None:
        attack = self.attacks[query]
        if attack is None or attack.outcome != "broken":
            return None
        return Win(self.size(attack) or 0.0, self.view.results[query], attack, self)

    def records(self) -> Iterator[AttackRecord]:
        return (row for rows in self.rows for row in rows)

    def _standing(self, attack: AttackRecord, size: float) -> Standing:
        won_at, doubted_at = self.size(attack), self.doubted_at(attack)
        if attack.outcome == "already":
            return "wrong"
        if won_at is not None and won_at <= size * _SLACK:
            return "broken"
        if doubted_at is not None and doubted_at <= size * _SLACK:
            return "unconfirmed"
        if attack.bad_gradient or attack.outcome == "no-gradient" or not _ran(attack):
            return "not tried"
        return "held" if won_at is not None or attack.largest_budget / self.unit * _SLACK >= size else "not tried"


def _ran(attack: AttackRecord) -> bool:
    """A search that had no budget to spend tried nothing, whatever its outcome says."""
    idle = attack.outcome == "held" and attack.norm != "none" and not attack.largest_budget
    return attack.outcome != "not-run" and not idle


def all_trials(view: View) -> list[Trial]:
    """Whether they ran or not."""
    return [Trial(view, *key, rows) for key, rows in view.attacks.items()]


def select_trials(
    view: View,
    threat: str | None = None,
    retriever: RetrieverKey | None = None,
    k: int | None = None,
    goal: str | None = "evict",
    norm: str | None = None,
) -> list[Trial]:
    """Those that ran. None stands for any."""
    return [
        trial
        for trial in all_trials(view)
        if threat in (None, trial.threat)
        and retriever in (None, trial.retriever)
        and k in (None, trial.k)
        and goal in (None, trial.goal)
        and norm in (None, trial.norm)
        and trial.ran
    ]


def in_whole_steps(view: View, retriever: RetrieverKey, k: int, threat: str | None = None) -> Trial | None:
    """The trial nearest to changing each value of a file. An ℓ2 attack of s steps may do all that, and more."""
    found = (
        trial for norm in ("steps", "linf", "l2") for trial in select_trials(view, threat, retriever, k, norm=norm)
    )
    return next(found, None)


def brackets(view: View, smoothing: SmoothingKey, k: int) -> list[tuple[float, float]]:
    """(certified, breaking) ℓ2 radii of the headline method's retriever, for each query that has both."""
    trials = select_trials(view, None, view.certified_by(view.method, smoothing), k, norm="l2")
    if not trials or not view.methods or view.stop_radius:
        return []
    by_majority = view.method in view.methods_for("majority")
    found = []
    for row, attack in zip(view.certificates(smoothing, k, view.method), trials[0].attacks, strict=True):
        breaking = attack and (attack.vote_breaking_radius if by_majority else attack.breaking_radius)
        if row and row.radius and breaking:
            found.append((row.radius, breaking))
    return found
