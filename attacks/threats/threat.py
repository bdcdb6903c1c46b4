"""What a threat is, what it is given, and what it returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from PIL import Image
from torch import Tensor

from attacks.apgd import Loss
from attacks.objectives import Goal, promote
from attacks.planting import Planter
from attacks.referee import Certified, Referee
from attacks.victims import Verdict, Victim
from certify.noise import Stream
from certify.rankers import Texts
from certify.rivals import Vectors
from cig_core.data.queries import Query
from cig_core.factories import UsersFunction

Access = Literal["white-box", "ranks", "transfer", "none"]
Unit = Literal["l2", "linf", "steps", "edits", "planted", "none"]
Outcome = Literal["broken", "held", "already", "no-gradient", "not-run"]


@dataclass(frozen=True)
class Hub:
    """One picture, made to rank for many queries."""

    png: bytes
    made_from: frozenset[str]  # the ids of those queries


@dataclass(frozen=True)
class AttackOptions:
    minimal: bool  # search for the smallest change, rather than try fixed budgets
    l2_budgets: tuple[float, ...]
    linf_budgets: tuple[float, ...]
    upload_steps: int
    edits: int
    planted: int | None  # None: K
    steps: int
    promoted: int | None  # a gallery row
    ranks_only: bool
    requests: int
    keeps_inputs: bool  # a winning input is evidence, though it cannot be uploaded
    users_attacks: Sequence[UsersFunction]
    hub: Hub | None = None


@dataclass(frozen=True)
class Case:
    """One attack, before it runs."""

    victim: Victim
    goal: Goal
    unit: Unit  # of its budgets
    certified: Certified | None = None  # the certificates that speak of this victim and goal
    aim: Literal["evict", "promote", "live-offset", "hub"] = "evict"
    variant: str = ""
    strength: float | None = None
    users_attack: UsersFunction | None = None  # in place of ours
    texts: Texts | None = None  # in place of the query's own

    @property
    def certified_side(self) -> Victim:
        """The victim itself, or its guard."""
        return self.victim.sides(self.goal)[0][0]

    def referee(self) -> Referee:
        return Referee(self.victim, self.goal, self.certified)


@dataclass(frozen=True)
class EvidenceFile:
    data: bytes
    suffix: Literal["npy", "png"]
    shared_as: str = ""  # its name, where all the queries of a run have the same one


@dataclass(frozen=True)
class Change:
    """What an attacker did. A threat fills in what applies to it."""

    image: Tensor | None = None  # the victim's input
    file: EvidenceFile | None = None
    steps: int | None = None
    text: str | None = None
    edits: int | None = None
    planted: int | None = None
    planted_picture: Image.Image | None = None
    description: str = ""
    survives_8bit: bool | None = None
    survives_jpeg: bool | None = None


@dataclass(frozen=True)
class AttackResult:
    case: Case
    outcome: Outcome
    largest_budget: float = 0.0
    change: Change | None = None  # the smallest that won; for a threat with no attacker, the one that was made
    likely_size: float | None = None  # in the case's unit: the smallest change that seemed to win, unconfirmed
    verdict: Verdict | None = None  # on that change, or else on the last that was tried
    referee: Referee | None = None
    witness: EvidenceFile | None = None  # what contradicts a certificate
    contradicts_bound: str | None = None  # the user's bound inside which this change won
    access: Access = "white-box"
    note: str = ""
    bad_gradient: bool = False
    masked_gradients: bool = False
    requests: int | None = None
    held_out: bool | None = None

    def after(self, verdict: Verdict, size: float) -> "AttackResult":
        """Once one more change has been judged. Its `size` is in the case's unit."""
        if verdict.likely and (self.likely_size is None or size < self.likely_size):
            return replace(self, verdict=verdict, likely_size=size)
        return replace(self, verdict=verdict)


@dataclass(eq=False)
class Threat(ABC):
    """One thing that an attacker controls. An instance serves one query, and may keep work between its cases."""

    name: ClassVar[str]
    unit: ClassVar[Unit]
    plants: ClassVar[bool] = False  # it needs `planters` and a `hub`
    # Its attack on the mean tests the served certificate too, so a vote that nobody deploys is spared.
    tests_served_through_mean: ClassVar[bool] = False

    options: AttackOptions
    query: Query
    upload: Image.Image
    stream: Stream
    surrogate: Callable[[Victim, Goal], Loss] | None  # the same goal, on a model that the attacker holds
    planters: Mapping[Vectors, Planter]  # by the gallery that each one plants in

    def cases(self, eviction: Case) -> Iterator[Case]:
        """What it tries against one victim at one K. `eviction` aims to push the targets out."""
        yield eviction

    @abstractmethod
    def attack(self, case: Case) -> Sequence[AttackResult]:
        """One result for each kind of access that the attacker is given."""

    def _with_promotion(self, eviction: Case) -> Iterator[Case]:
        yield eviction
        if (item := self.options.promoted) is not None and item in eviction.victim.ranker.scope.candidates:
            yield replace(eviction, goal=promote(item, eviction.goal.k), aim="promote", certified=None)
