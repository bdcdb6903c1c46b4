"""What a threat is, what it is given, and what it returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from PIL import Image
from torch import Tensor

from attacks.apgd import Loss
from attacks.objectives import Goal, evict, promote
from attacks.planting import Planter
from attacks.referee import Certified, Referee
from attacks.victims import Verdict, Victim
from certify.noise import Stream
from certify.rankers import Texts
from certify.rivals import Vectors
from cig_core.factories import UsersFunction

Access = Literal["white-box", "ranks", "transfer", "none"]
Outcome = Literal["broken", "held", "already", "no-gradient", "not-run"]


@dataclass(frozen=True)
class AttackOptions:
    minimal: bool = False  # search for the smallest change, rather than try fixed budgets
    l2_budgets: tuple[float, ...] = (0.5,)
    linf_budgets: tuple[float, ...] = ()
    upload_steps: int = 16
    edits: int = 2
    planted: int | None = None  # None: K
    steps: int = 20
    draws: int = 8
    samples: int = 256  # the most behind one look at a win
    promoted: int | None = None  # a gallery row
    ranks_only: bool = False
    transfer: bool = False
    requests: int = 1000
    keeps_inputs: bool = True  # a winning input is evidence, though it cannot be uploaded
    users_attacks: Sequence[UsersFunction] = ()


@dataclass(frozen=True)
class Hub:
    """One picture, made to rank for many queries."""

    png: bytes
    made_from: frozenset[str]  # the ids of those queries


@dataclass(frozen=True)
class AttackedQuery:
    id: str
    upload: Image.Image
    texts: Texts
    stream: Stream
    surrogate: Callable[[Victim, Goal], Loss] | None = None  # the same goal, on a model that the attacker holds
    planters: Mapping[Vectors, Planter] = field(default_factory=dict)  # by the gallery that each one plants in
    hub: Hub | None = None
    paraphrases: tuple[str, ...] = ()


@dataclass(frozen=True)
class Case:
    """One attack, before it runs."""

    victim: Victim
    goal: Goal
    unit: Literal["l2", "linf", "steps", "edits", "planted", "none"]  # of its budgets
    certified: Certified | None = None  # the certificates that speak of this victim and goal
    aim: Literal["evict", "promote", "live-offset", "hub"] = "evict"
    variant: str = ""
    strength: float | None = None
    users_attack: UsersFunction | None = None  # in place of ours
    texts: Texts | None = None  # in place of the query's own

    def referee(self) -> Referee:
        return Referee(self.victim, self.goal, self.certified)


@dataclass(frozen=True)
class EvidenceFile:
    data: bytes
    suffix: Literal["npy", "png", "jpg", "webp"]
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
    size: float | None = None  # of that change, where a search minimised it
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


class Threat(ABC):
    """One thing that an attacker controls. An instance serves one query, and may keep work between its cases."""

    name: ClassVar[str]
    plants: ClassVar[bool] = False  # it needs the query's `planters` and `hub`
    # Its attack on the mean tests the served certificate too, so a vote that nobody deploys is spared.
    tests_served_through_mean: ClassVar[bool] = False

    def __init__(self, options: AttackOptions, query: AttackedQuery) -> None:
        self.options, self.query = options, query

    @abstractmethod
    def cases(self, victim: Victim, k: int, certified: Certified | None) -> Iterator[Case]: ...

    @abstractmethod
    def attack(self, case: Case) -> Sequence[AttackResult]:
        """One result for each kind of access that the attacker is given."""

    def _eviction(self, victim: Victim, k: int) -> Goal:
        return evict(victim.targets, k)

    def _promotion(self, victim: Victim, k: int) -> Goal | None:
        item = self.options.promoted
        if item is None or item not in victim.ranker.scope.candidates:
            return None
        return promote(item, k)
