"""Fits a run into --time-limit. The choice rests on the expected work, and on no sample that a certificate will use."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, astuple, dataclass, field, replace
from math import floor, log
from typing import Any

from cig_audit.audit.job import RunContext
from cig_audit.execute.forecast import Prices, needs_pilot
from cig_audit.execute.prepared import PreparedRun
from cig_audit.execute.timings import Timings, measure
from cig_audit.prepare.certifying import voting_of
from cig_audit.progress import duration
from cig_core.errors import InputError, QueryError

_PLANNED_SHARE = 0.95  # of the limit. The rest is for the report, and for timings that were a little off
_TIMING_SHARE, _MOST_TIMING_SECONDS = 0.005, 8.0  # for each kind of work
_QUERIES_TRIED = 4
_STOPS_ON_EACH_LEG = 40


@dataclass(frozen=True)
class Effort:
    """What a time limit may cut. The names are those of the settings; no attacked query means no attack."""

    subset: int
    n: int
    attack_queries: int
    attack_steps: int
    attack_draws: int

    @classmethod
    def of(cls, context: RunContext) -> "Effort":
        attacks, planned = context.settings.attacks, context.planned
        attacked = 0 if attacks.attack == "none" else min(planned, attacks.attack_queries or planned)
        return cls(planned, context.settings.certificates.n, attacked, attacks.attack_steps, attacks.attack_draws)

    def at_most(self, other: "Effort") -> "Effort":
        return Effort(*map(min, astuple(self), astuple(other)))

    def towards(self, other: "Effort", share: float) -> "Effort":
        """Each number shrinks by the same share of its way, on a logarithmic scale."""
        pairs = zip(astuple(self), astuple(other), strict=True)
        return Effort(*(round(own * (end / own) ** share) if end else end for own, end in pairs))

    def settings_that_differ(self, asked: "Effort") -> dict[str, Any]:
        changes: dict[str, Any] = {key: value for key, value in asdict(self).items() if value != getattr(asked, key)}
        if asked.attack_queries and not self.attack_queries:
            return {key: changes[key] for key in changes.keys() & {"subset", "n"}} | {"attack": "none", "promote": None}
        return changes


# What is given up first comes first: precision of the radii, then breadth of the attacks, then queries.
_WAYPOINTS = (
    Effort(subset=1000, n=1000, attack_queries=24, attack_steps=10, attack_draws=4),
    Effort(subset=100, n=200, attack_queries=12, attack_steps=10, attack_draws=2),
    Effort(subset=20, n=100, attack_queries=6, attack_steps=8, attack_draws=2),
    Effort(subset=1, n=100, attack_queries=1, attack_steps=5, attack_draws=1),
)


@dataclass(frozen=True)
class Fitted:
    run: PreparedRun
    timings: Timings | None = None
    asked_for: dict[str, Any] = field(default_factory=dict)  # the settings that were cut, as they were before
    given_up: tuple[str, ...] = ()


def fit(run: PreparedRun, started: float) -> Fitted:
    """`started` is when the command did, by time.monotonic()."""
    if (limit := run.settings.machine.seconds_allowed) is None:
        return Fitted(run)
    timings = _timings(run, min(_TIMING_SHARE * limit, _MOST_TIMING_SECONDS))
    left = _PLANNED_SHARE * limit - (time.monotonic() - started)
    asked, chosen = Effort.of(run.context), choose(run.context, timings, left, needs_pilot(run))
    changes, before = chosen.settings_that_differ(asked), run.settings.stored()
    return Fitted(run.cut_to(changes), timings, {key: before[key] for key in changes}, tuple(_given_up(asked, chosen)))


def _timings(run: PreparedRun, seconds: float) -> Timings:
    for position in run.inputs.order[:_QUERIES_TRIED]:
        with suppress(QueryError):
            return measure(run, position, seconds)
    raise InputError("the retriever failed on the first queries while it was timed, so nothing can be planned")


def choose(context: RunContext, timings: Timings, seconds: float, with_pilot: bool = False) -> Effort:
    """The most that is expected to take no more than `seconds`."""
    asked = Effort.of(context)

    def expected(effort: Effort) -> float:
        settings = context.settings.changed(**effort.settings_that_differ(asked))
        cut = replace(context, settings=settings, planned=effort.subset)
        return Prices.of(cut, timings, with_pilot).total(cut)

    candidates = list(_descending(asked, context))
    chosen = next((effort for effort in candidates if expected(effort) <= seconds), None)
    if chosen is None:
        short = duration(expected(candidates[-1]) - seconds)
        raise InputError(f"not even one query fits into --time-limit, after loading; it needs about {short} more")
    # Whole queries and attacks leave time over, which goes into samples.
    low, high = chosen.n, asked.n
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if expected(replace(chosen, n=middle)) <= seconds else (low, middle - 1)
    return replace(chosen, n=low)


def _descending(asked: Effort, context: RunContext) -> Iterator[Effort]:
    """From what was asked for down to one query with one attack, and then the same way without attacks."""
    least_n = min(asked.n, _least_useful_n(context))
    starts = [asked]
    if asked.attack_queries and context.settings.certificates.certify:
        starts.append(replace(asked, attack_queries=0))
    for start in starts:
        for waypoint in _WAYPOINTS:
            end = start.at_most(replace(waypoint, n=max(waypoint.n, least_n)))
            for stop in range(_STOPS_ON_EACH_LEG + 1):
                effort = start.towards(end, stop / _STOPS_ON_EACH_LEG)
                yield replace(effort, attack_queries=min(effort.attack_queries, effort.subset))
            start = end


def _least_useful_n(context: RunContext) -> int:
    """With fewer samples, a query that every one of them keeps could still not be certified by the served method."""
    settings = context.settings.certificates
    needed = max(voting_of(settings).needed_share(k) for k in settings.k)
    return 2 * floor(log(settings.alpha) / log(needed))


def _given_up(asked: Effort, chosen: Effort) -> Iterator[str]:
    cuts = {
        "subset": "{now:,} of the {before:,} queries are audited, drawn by the seed",
        "n": "each certificate has {now:,} samples, not {before:,}, so radii are smaller",
        "attack_queries": "{now:,} queries are attacked, not {before:,}",
        "attack_steps": "attacks take {now} steps, not {before}",
        "attack_draws": "their gradients average {now} noisy copies, not {before}",
    }
    for key, value in chosen.settings_that_differ(asked).items():
        if key in cuts:
            yield f"To keep to the time limit, {cuts[key].format(now=value, before=getattr(asked, key))}."
        elif key == "attack":
            yield "To keep to the time limit, no attack runs."
