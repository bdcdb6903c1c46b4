"""The retrievers that can be attacked, each bound to one query: plain, smoothed (the mean) and served (the vote)."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import ClassVar, Literal, Self, TypeVar

import torch
from PIL import Image
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from attacks import confirmation
from attacks.confirmation import GLANCE, LEVEL
from attacks.goals import Goal
from attacks.search.slopes import Loss
from attacks.searchers import EmbeddingSearcher, Searcher
from certify.sampling.front import NoisyFront
from certify.sampling.noise import Stream
from certify.voting import Voting
from cig_core.batches import Batches
from cig_core.data.pixels import valid
from cig_core.data.preprocessing import Preprocessing
from cig_core.retriever import Generators, fixed_generators

VictimName = Literal["plain", "smoothed", "served"]
T = TypeVar("T")

_OFFSET_EVERY = 10  # steps between recomputations of a live offset


@dataclass(frozen=True)
class Verdict:
    won: bool
    top: tuple[int, ...]  # the results, from the very samples that decided
    level: float | None = None  # the chance that a win is luck, where it was confirmed on fresh noise
    judged_on: int | None = None  # samples, or requests
    share_lost: float | None = None  # of requests
    likely: bool = False  # the samples lean towards a win that they could not confirm


@dataclass(frozen=True)
class Intake:
    """How one side of a retriever takes in a picture."""

    x: Tensor  # the clean query's input
    read: Callable[[Image.Image], Tensor]  # the true resize
    framing: Preprocessing | None  # which part of a picture that looks at; None for the user's own code
    batches: Batches
    differentiable: bool
    pixels: str = "float"  # what an input must be, before any noise

    def input_of(self, upload: Image.Image) -> Tensor:
        return self.read(upload).to(self.x.device)


@dataclass(frozen=True)
class Victim(ABC):
    name: ClassVar[VictimName]
    noisy: ClassVar[bool] = False

    intake: Intake
    searcher: Searcher
    targets: tuple[int, ...]  # what an attacker must evict
    _answers: WeakTensorKeyDictionary = field(default_factory=WeakTensorKeyDictionary, init=False, repr=False)

    @property
    def copies(self) -> int:
        """The searches behind one value of a loss."""
        return 1

    @property
    def reads_image(self) -> bool:
        return not isinstance(self.searcher, EmbeddingSearcher) or self.searcher.query.h is not None

    def searching(self, searcher: Searcher) -> Self:
        """The same retriever, with other words or another gallery."""
        return replace(self, searcher=searcher)

    def score_loss(self, goal: Goal) -> Loss | None:
        """What an attacker who holds the model descends. None for a retriever that gives only ids."""
        if not isinstance(searcher := self.searcher, EmbeddingSearcher):
            return None

        def loss(images: Tensor, step: int) -> Tensor:
            h = searcher.embed(*self._searched(images, step)).unflatten(0, (len(images), self.copies))
            return self._loss_of(searcher, h, goal)

        return self._in_batches(loss)

    def rank_loss(self, goal: Goal) -> Loss:
        """What an attacker who sees only lists of ids can work out."""
        search = self.searcher.deep()

        def loss(images: Tensor, step: int) -> Tensor:
            each = [goal.loss_at(self.searcher.rank_in(ids, goal)) for ids in search(*self._searched(images, step))]
            return images.new_tensor([fmean(each[i : i + self.copies]) for i in range(0, len(each), self.copies)])

        return self._in_batches(loss)

    def already(self, goal: Goal) -> bool:
        """Whether the clean query meets the goal."""
        return self.measure(self.intake.x, goal).won

    @abstractmethod
    def clean_part(self) -> Tensor:
        """g of the clean query, for a retriever that gives embeddings."""

    @abstractmethod
    def measure(self, image: Tensor, goal: Goal) -> Verdict:
        """The best guess, for a change that was not picked from many."""

    def confirm(self, image: Tensor, goal: Goal) -> Verdict:
        """A win that is beyond luck, for a change that was."""
        return self.measure(image, goal)

    @abstractmethod
    def _searched(self, images: Tensor, step: int) -> tuple[Tensor, Generators]:
        """What reaches the model for each image: `copies` in a row."""

    def _loss_of(self, searcher: EmbeddingSearcher, h: Tensor, goal: Goal) -> Tensor:
        """(B, copies, d) -> (B,)"""
        return searcher.loss(h.mean(dim=1), goal)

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


@dataclass(frozen=True)
class PlainVictim(Victim):
    name = "plain"

    def clean_part(self) -> Tensor:
        return self._part_of(self.intake.x)

    def measure(self, image: Tensor, goal: Goal) -> Verdict:
        if isinstance(self.searcher, EmbeddingSearcher):
            g = self._part_of(image)
            return Verdict(self.searcher.reached(g, goal), self.searcher.top(g))
        ranked = self._once(image, "list", lambda: self.searcher.serving()(*self._searched(image[None], 0))[0])
        return Verdict(goal.reached_at(self.searcher.rank_in(ranked, goal)), tuple(ranked))

    def _part_of(self, image: Tensor) -> Tensor:
        searcher = self.searcher
        assert isinstance(searcher, EmbeddingSearcher)
        return self._once(image, "g", lambda: searcher.embed(*self._searched(image[None], 0))[0])

    def _searched(self, images: Tensor, step: int) -> tuple[Tensor, Generators]:
        return valid(images, self.intake.pixels), fixed_generators(len(images))


@dataclass(frozen=True)
class NoisyVictim(Victim):
    noisy = True

    front: NoisyFront
    stream: Stream  # the attacker's own noise. Verdicts never use it
    draws: int  # behind each value of a loss
    most_samples: int  # behind one look at a win
    clean: Tensor | None  # ĝ of the clean query, from the audit's samples; None without embeddings
    lost_when_clean: Collection[int]  # the K at which the audit found the target missing

    @property
    def copies(self) -> int:
        return self.draws

    def already(self, goal: Goal) -> bool:
        return goal.k in self.lost_when_clean if goal.evicts else super().already(goal)

    def clean_part(self) -> Tensor:
        assert self.clean is not None
        return self.clean

    def _searched(self, images: Tensor, step: int) -> tuple[Tensor, Generators]:
        indices = range(step * self.draws, (step + 1) * self.draws)
        return self._attackers_front(images, step).copies_of_each(images, self.stream, indices)

    def _attackers_front(self, images: Tensor, step: int) -> NoisyFront:
        return self.front


@dataclass(frozen=True)
class MeanVictim(NoisyVictim):
    name = "smoothed"

    searcher: EmbeddingSearcher
    recompute: Callable[[Tensor], NoisyFront] | None = None  # the front, if its offset were computed from this image

    def measure(self, image: Tensor, goal: Goal) -> Verdict:
        return self._verdict_of(self.fresh(image, "glance", GLANCE), goal)

    def confirm(self, image: Tensor, goal: Goal) -> Verdict:
        """Each look tests, on new samples, the rivals that all the earlier samples point to."""
        sizes = confirmation.blocks(self.most_samples)
        seen, level = self.fresh(image, "glance", GLANCE), LEVEL / len(sizes)
        for count in sizes:
            directions, bars = self.searcher.conditions(seen.mean(dim=0), goal)
            if not confirmation.could_be_confirmed(seen.double() @ directions.T - bars, sizes[-1], level):
                break
            block = self.fresh(image, f"win on {count}", count)
            verdict = self._verdict_of(block, goal)
            if verdict.won and confirmation.all_means_positive(block.double() @ directions.T - bars, level):
                return replace(verdict, level=LEVEL)
            seen = torch.cat([seen, block])
        leaning = self._verdict_of(seen, goal)
        return replace(leaning, won=False, likely=leaning.won)

    def fresh(self, image: Tensor, purpose: str, count: int) -> Tensor:
        """Samples that no attacker has seen."""
        if not self.reads_image:
            return self.searcher.embed(image.expand(count, -1, -1, -1), ())
        front = self._once(image, "front", lambda: self._true_front(image))
        stream = front.stream(image, purpose)
        return self._once(
            image, (purpose, count), lambda: front.sample(self.searcher.query, image, stream, range(count))
        )

    def _true_front(self, image: Tensor) -> NoisyFront:
        return self.front

    def _verdict_of(self, h: Tensor, goal: Goal) -> Verdict:
        g = h.double().mean(dim=0)
        return Verdict(self.searcher.reached(g, goal), self.searcher.top(g), judged_on=len(h))

    def with_live_offset(self) -> "LiveOffsetVictim":
        parts = (self.intake, self.searcher, self.targets, self.front, self.stream, self.draws, self.most_samples)
        return LiveOffsetVictim(*parts, self.clean, self.lost_when_clean, self.recompute)


@dataclass(frozen=True)
class LiveOffsetVictim(MeanVictim):
    """Recomputes its offset from the attacked image, as a live service would. No certificate covers that."""

    _recent: dict[int, NoisyFront] = field(default_factory=dict, init=False, repr=False)  # by period of steps

    def _true_front(self, image: Tensor) -> NoisyFront:
        assert self.recompute is not None
        return self.recompute(image)

    def _attackers_front(self, images: Tensor, step: int) -> NoisyFront:
        if (period := step // _OFFSET_EVERY) not in self._recent:
            self._recent.clear()
            self._recent[period] = self._true_front(images[0].detach())
        return self._recent[period]


@dataclass(frozen=True)
class ServedVictim(NoisyVictim):
    """It has lost when most of its requests have."""

    name = "served"

    voting: Voting

    def measure(self, image: Tensor, goal: Goal) -> Verdict:
        """The better of three requests."""
        answers = [self._request(image, goal, "measured request", number) for number in range(2)]
        if answers[0].won != answers[1].won:
            answers.append(self._request(image, goal, "measured request", 2))
        lost = sum(answer.won for answer in answers)
        return replace(answers[-1], judged_on=len(answers), share_lost=lost / len(answers))

    def confirm(self, image: Tensor, goal: Goal) -> Verdict:
        answers: dict[bool, Verdict] = {}

        def loses(number: int) -> bool:
            answer = self._request(image, goal, "judged request", number)
            answers[answer.won] = answer
            return answer.won

        tally = confirmation.most_requests_lost(loses, self.most_samples // self.voting.samples)
        shown, level = answers.get(tally.confirmed) or answers[True], LEVEL if tally.confirmed else None
        share = tally.lost / tally.requests
        return Verdict(tally.confirmed, shown.top, level, tally.requests, share, not tally.confirmed and share >= 0.5)

    def _request(self, image: Tensor, goal: Goal, purpose: str, number: int) -> Verdict:
        stream = self.front.stream(image, purpose).child(number)
        lists = self._once(image, stream, lambda: self.voting.lists(self.front, self.searcher.serving(), image, stream))
        rows = tuple(result.row for result in self.voting.tally(lists, goal.k))
        return Verdict(set(rows).isdisjoint(goal.items) == goal.evicts, rows)

    def _loss_of(self, searcher: EmbeddingSearcher, h: Tensor, goal: Goal) -> Tensor:
        """Each copy votes by itself, so each has a loss of its own. The mean's makes them agree on the same rivals."""
        each = searcher.loss(h.flatten(0, 1), goal).view(len(h), -1)
        return (each.mean(dim=1) + searcher.loss(h.mean(dim=1), goal)) / 2
