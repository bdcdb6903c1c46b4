"""A pipeline is a defended retriever. Given a question it makes a search, which answers uploads, certifies its answers,
and can be attacked."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from PIL import Image
from torch import Tensor

from attacks.victims import Intake, Victim
from certify.front import SharedStage
from certify.methods.method import Method
from certify.noise import Stream
from certify.rankers import QueryRanker
from certify.samples import Samples
from cig_audit.pipeline.parts import Parts, Question
from reports.records import PipelineRecord

Rankers = Mapping[str, QueryRanker]  # one question's, for each of the query's scopes


@dataclass(frozen=True)
class Result:
    row: int  # of the gallery; negative for an id that it lacks
    votes: int | None = None
    guarded: bool = False  # the defended retriever insists on it
    kept: bool = False  # one of the plain retriever's first results


@dataclass(frozen=True)
class Answer:
    results: tuple[Result, ...]
    copies: int = 0  # noisy ones, drawn
    put_back: int | None = None  # under a guard: the results that the plain retriever's own K lacked
    plain_rows: Sequence[int] | None = None  # and that list itself
    deployed_error: Exception | None = None  # why a guard answered alone

    @property
    def rows(self) -> list[int]:
        return [result.row for result in self.results]


@dataclass(frozen=True)
class AttackSetup:
    """What an attacker knows of one query before the first try."""

    upload: Image.Image
    differentiable: Mapping[str, bool]  # by side: plain, smoothed
    stream: Stream  # the attacker's own noise
    draws: int
    most_samples: int
    clean: Tensor | None = None  # ĝ, from the audit's samples
    lost_when_clean: Collection[int] = ()  # the K at which the audit found the target missing


@dataclass(frozen=True, eq=False)
class Search(ABC):
    """A retriever with one question filled in."""

    parts: Parts
    ranker: QueryRanker

    @abstractmethod
    def answer(self, upload: Image.Image, k: int, noise: Stream | None = None) -> Answer:
        """One real request. Without `noise`, any that it needs comes from the system's entropy."""

    @abstractmethod
    def victim(self, setup: AttackSetup) -> Victim:
        """Its verdicts come from `answer`."""


@dataclass(frozen=True, eq=False)
class DefendedSearch(Search):
    @abstractmethod
    def observe(self, x: Tensor, rankers: Rankers, shared: SharedStage | None, for_votes: bool) -> Samples:
        """The evidence for an audit's certificates. `shared` is with other queries of the same picture. `for_votes`
        makes a failed copy cost its vote, and not the query."""

    @abstractmethod
    def steps(self, upload: Image.Image, rows: Sequence[int], k: int, alpha: float) -> list[float] | None:
        """One request's proof. For each row, an s such that every upload within s steps returns it among the K.

        0 where nothing is proved, and None where this upload's resize or the search is not covered.
        """

    def intake(self, setup: AttackSetup) -> Intake:
        models = self.parts.models
        framing = models.linear_resize.framing if models.linear_resize else models.proved.preprocessing
        x, differentiable = models.smoothed_input(setup.upload), setup.differentiable["smoothed"]
        return Intake(x, models.smoothed_input, framing, models.smoothed_batches, differentiable)


class Pipeline(ABC):
    """It never changes, so threads may share it. A gallery that has changed gets a new one."""

    def __init__(self, parts: Parts) -> None:
        self.parts = parts

    @classmethod
    def suits(cls, parts: Parts) -> bool:
        return True

    @property
    @abstractmethod
    def record(self) -> PipelineRecord:
        """Its properties, which a run stores for the report and the gate."""

    @property
    @abstractmethod
    def methods(self) -> tuple[Method, ...]:
        """What its evidence serves. The first is a run's default, unless this pipeline is in use."""

    @property
    def has_smoothed(self) -> bool:
        """Whether its samples also certify their mean or majority, which answers no request."""
        return any(not method.covers_requests for method in self.methods)

    @abstractmethod
    def bind(self, question: Question, sigma: float, offset: Tensor | None = None) -> DefendedSearch:
        """σ is 0 where nothing is sampled."""
