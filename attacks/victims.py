"""A victim is one retriever bound to one query: the loss that an attacker descends, and the verdict on a change."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import ClassVar, Self, TypeVar

import torch
from PIL import Image
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from attacks import objectives
from attacks.apgd import Loss
from attacks.objectives import Goal
from certify.noise import Stream
from certify.rankers import QueryRanker, VectorRanker
from certify.retrievers import EXACT, CertifiedRetriever
from cig_core.batches import Batches
from cig_core.data.preprocessing import Preprocessing, valid
from cig_core.retriever import Generators, fixed_generators

T = TypeVar("T")

Request = Callable[[Stream | None], Sequence[int]]  # a real one, but for its noise. It gives the K results


@dataclass(frozen=True)
class Verdict:
    won: bool
    top: tuple[int, ...]  # the results, from the very samples that decided
    level: float | None = None  # the chance that a win is luck, where it was confirmed on fresh noise
    judged_on: int | None = None  # samples, or requests
    share_lost: float | None = None  # of requests
    likely: bool = False  # the samples lean towards a win that they could not confirm

    @classmethod
    def of_answer(cls, rows: Sequence[int], goal: Goal) -> "Verdict":
        """By the K results of one real request."""
        return cls(set(rows).isdisjoint(goal.items) == goal.evicts, tuple(rows))


@dataclass(frozen=True, eq=False)
class Intake:
    """How one side of a retriever takes in a picture."""

    x: Tensor  # the clean query's input
    input_of: Callable[[Image.Image], Tensor]  # the true resize, to the device of x
    framing: Preprocessing | None  # which part of a picture that looks at; None for the user's own code
    batches: Batches
    differentiable: bool
    pixels: str = "float"  # what an input must be, before any noise


@dataclass(frozen=True)
class AttackSetup:
    """What an attacker knows of one query before the first try."""

    upload: Image.Image
    differentiable: Mapping[str, bool]  # by side: plain, smoothed
    stream: Stream  # the attacker's own noise. Verdicts never use it
    draws: int  # behind each value of a noisy loss
    most_samples: int  # behind one look at a win
    clean: Tensor | None = None  # ĝ of the clean query, from the audit's samples; None without embeddings
    lost_when_clean: Collection[int] = ()  # the K at which the audit found the target missing


@dataclass(frozen=True, eq=False)
class Victim(ABC):
    noisy: ClassVar[bool] = False
    certified_as: ClassVar[CertifiedRetriever | None] = None  # which certificates speak of it
    one_input: ClassVar[bool] = True  # or else several models read the upload, each through its own resize

    intake: Intake
    ranker: QueryRanker
    targets: tuple[int, ...]  # what an attacker must evict
    _answers: WeakTensorKeyDictionary = field(default_factory=WeakTensorKeyDictionary, init=False, repr=False)

    @property
    def copies(self) -> int:
        """The searches behind one value of a loss."""
        return 1

    @property
    def sample_sizes(self) -> list[int]:
        """Against a mean over noise: the fresh samples behind each attempt to confirm a win."""
        return []

    def sides(self, goal: Goal) -> list[tuple["Victim", Goal]]:
        """The models that an attacker must work on, each with what must be reached there."""
        return [(self, goal)]

    def reranked(self, change: Callable[[QueryRanker], QueryRanker]) -> Self:
        """The same retriever, with other words or another gallery."""
        return replace(self, ranker=change(self.ranker))

    def with_live_offset(self) -> Self | None:
        """The same retriever, but recomputing its offset from each picture. None if it has no such offset."""
        return None

    def sent(self, upload: Image.Image | None) -> Self:
        """The same retriever, whose verdicts are about inputs that were made from this upload."""
        return self

    def score_loss(self, goal: Goal) -> Loss | None:
        """What an attacker who holds the model descends. None for a retriever that gives only ids."""
        if (ranker := self.ranker.scored) is None:
            return None

        def loss(images: Tensor, step: int) -> Tensor:
            h = ranker.embed(*self._searched(images, step)).unflatten(0, (len(images), self.copies))
            return self._loss_of(ranker, h, goal)

        return self._in_batches(loss)

    def rank_loss(self, goal: Goal) -> Loss:
        """What an attacker who sees only lists of ids can work out."""
        search = self.ranker.deeper(objectives.OUTSIDERS_DEPTH)

        def loss(images: Tensor, step: int) -> Tensor:
            lists = search(*self._searched(images, step))
            each = [goal.loss_at(objectives.rank_in(self.ranker, ranked, goal)) for ranked in lists]
            return images.new_tensor([fmean(each[i : i + self.copies]) for i in range(0, len(each), self.copies)])

        return self._in_batches(loss)

    def already(self, goal: Goal) -> bool:
        """Whether the clean query meets the goal."""
        return self._once(self.intake.x, goal, lambda: self.verdict(self.intake.x, goal, picked=False).won)

    def clean_part(self) -> Tensor:
        """g of the clean query, for a retriever that gives embeddings."""
        return self._part_of(self.intake.x)

    @abstractmethod
    def verdict(self, image: Tensor, goal: Goal, *, picked: bool) -> Verdict:
        """A change that was `picked` from many wins only beyond luck. Any other gets the best guess."""

    def by_requests(self, request: Request, image: Tensor, goal: Goal, picked: bool) -> Verdict:
        """The verdict of as many real requests, each with noise of its own, as a change that was `picked` from many
        needs, or one that was not."""
        return Verdict.of_answer(request(None), goal)

    def _searched(self, images: Tensor, step: int) -> tuple[Tensor, Generators]:
        """What reaches the model for each image: `copies` in a row."""
        return valid(images, self.intake.pixels), fixed_generators(len(images))

    def _part_of(self, image: Tensor) -> Tensor:
        return self._once(image, "g", lambda: self.ranker.surely_scored.embed(*self._searched(image[None], 0))[0])

    def _loss_of(self, ranker: VectorRanker, h: Tensor, goal: Goal) -> Tensor:
        """(B, copies, d) -> (B,)"""
        return objectives.loss(ranker, h.mean(dim=1), goal)

    def _once(self, image: Tensor, question: object, answer: Callable[[], T]) -> T:
        """Every K and every test asks the same of an image, so answers are kept for as long as the image is."""
        known = self._answers.setdefault(image, {})
        if question not in known:
            known[question] = answer()
        return known[question]

    def _in_batches(self, loss: Loss) -> Loss:
        def batched(images: Tensor, step: int) -> Tensor:
            def part(rows: range) -> Tensor:
                return loss(images[rows.start : rows.stop], step)

            return torch.cat(list(self.intake.batches.map(part, range(len(images)), self.copies)))

        return batched


@dataclass(frozen=True, eq=False)
class PlainVictim(Victim):
    """Ties count against the target."""

    def verdict(self, image: Tensor, goal: Goal, *, picked: bool) -> Verdict:
        ranker = self.ranker
        if (scored := ranker.scored) and scored.index is None:
            g = self._part_of(image)
            return Verdict(objectives.reached(scored, g, goal), scored.top(g))
        ranked = self._once(image, "list", lambda: ranker(*self._searched(image[None], 0))[0])
        return Verdict(goal.reached_at(objectives.rank_in(ranker, ranked, goal)), tuple(ranked))


@dataclass(frozen=True, eq=False)
class ExactVictim(Victim):
    """A served retriever with no noise, which one real request judges."""

    request: Callable[[QueryRanker, Tensor, int], Sequence[int]]  # the pipeline's own K results for an input

    certified_as = EXACT

    def verdict(self, image: Tensor, goal: Goal, *, picked: bool) -> Verdict:
        return Verdict.of_answer(self.request(self.ranker, image, goal.k), goal)


@dataclass(frozen=True, eq=False)
class GuardedVictim(Victim):
    """Its intake and its ranker are the guard's. Verdicts are about `upload`."""

    one_input = False

    guard: Victim
    plain: Victim
    keep: int
    upload: Image.Image
    # The pipeline's own request for an upload at K, through the guard's ranker and the plain one.
    request: Callable[[QueryRanker, QueryRanker, Image.Image, int], Request]

    def sides(self, goal: Goal) -> list[tuple[Victim, Goal]]:
        """The plain retriever fills the places that the guard leaves, so only beyond K is an item safely out."""
        plain_places = goal.k if goal.evicts else max(1, self.keep)
        return [(self.guard, replace(goal, k=goal.k - self.keep)), (self.plain, replace(goal, k=plain_places))]

    def reranked(self, change: Callable[[QueryRanker], QueryRanker]) -> Self:
        guard = self.guard.reranked(change)
        return replace(self, ranker=guard.ranker, guard=guard, plain=self.plain.reranked(change))

    def sent(self, upload: Image.Image | None) -> Self:
        return replace(self, upload=upload or self.upload)

    def verdict(self, image: Tensor, goal: Goal, *, picked: bool) -> Verdict:
        request = self.request(self.ranker, self.plain.ranker, self.upload, goal.k)
        return self.guard.by_requests(request, image, goal, picked)
