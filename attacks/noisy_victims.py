"""The victims that search with noisy copies, the mean and the vote, and whether a win against one is more than luck.

An attacker tries many changes, so one would sooner or later win on a few samples by chance. A win is therefore
confirmed on samples that chose nothing. The tests look at a few, and then at more, and share LEVEL among their looks.
Giving up early costs nothing of the level: it can only lose wins.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from typing import Self

import torch
from scipy.special import stdtrit
from torch import Tensor

from attacks import objectives
from attacks.objectives import Goal
from attacks.victims import AttackSetup, Request, Verdict, Victim
from certify.evidence import lower_share
from certify.noise import NoisyFront, Stream
from certify.rankers import QueryRanker, VectorRanker
from certify.retrievers import MEAN, VOTE
from cig_core.retriever import Generators

LEVEL = 0.001  # the most often that a change which does not win is taken for one that does
FIRST_SAMPLES = 64  # they decide whether a change is worth confirming
FIRST_LOOK = "first look"  # the purpose of their noise
USUAL_COPIES = 32  # of a request, by which a budget of samples becomes one of requests

_LOOKS = (12, 24, 48)  # requests. The first is the fewest that can show, at a third of LEVEL, that most are lost
_GROWTH = 4
_DOUBT = 1.5  # standard errors that a hopeful attacker is given, in deciding whether to go on
_REQUESTS_BEFORE_GIVING_UP = 4
_OFFSET_EVERY = 10  # steps between recomputations of a live offset


def all_means_positive(values: Tensor, level: float) -> bool:
    """Student's one-sided test of each column of (n, c). All must pass, so the level needs no sharing among them."""
    n = len(values)
    return not values.numel() or bool((values.mean(0) > -stdtrit(n - 1, level) * values.std(0) / n**0.5).all())


def could_be_confirmed(values: Tensor, most: int, level: float) -> bool:
    """Whether `most` samples like these stand a chance of passing `all_means_positive`."""
    needed = -stdtrit(most - 1, level) / most**0.5 - _DOUBT / len(values) ** 0.5
    return not values.numel() or bool((values.mean(0) > needed * values.std(0)).all())


def confirmed_by_requests(request: Callable[[int], Verdict], most_samples: int) -> Verdict:
    """Sends requests one by one, until more than half are confirmed lost or there is little hope of that."""
    looks = [count for count in _LOOKS if count == _LOOKS[0] or count * USUAL_COPIES <= most_samples]
    level = LEVEL / len(looks)
    latest: dict[bool, Verdict] = {}  # by whether it was lost
    lost = 0
    for sent in range(1, looks[-1] + 1):
        answer = request(sent - 1)
        latest[answer.won] = answer
        lost += answer.won
        if sent in looks and lower_share(lost, sent, level) > 0.5:
            return replace(latest[True], level=LEVEL, judged_on=sent, share_lost=lost / sent)
        out_of_reach = lower_share(lost + looks[-1] - sent, looks[-1], level) <= 0.5
        if sent >= _REQUESTS_BEFORE_GIVING_UP and (out_of_reach or 3 * lost < 2 * sent):
            break
    shown = latest.get(False, answer)
    return replace(shown, won=False, judged_on=sent, share_lost=lost / sent, likely=2 * lost >= sent)


@dataclass(frozen=True, eq=False)
class NoisyVictim(Victim):
    noisy = True

    front: NoisyFront
    setup: AttackSetup

    @property
    def copies(self) -> int:
        return self.setup.draws

    def already(self, goal: Goal) -> bool:
        return goal.k in self.setup.lost_when_clean if goal.evicts else super().already(goal)

    def clean_part(self) -> Tensor:
        assert self.setup.clean is not None
        return self.setup.clean

    def _searched(self, images: Tensor, step: int) -> tuple[Tensor, Generators]:
        front, indices = self._attackers_front(images, step), range(step * self.copies, (step + 1) * self.copies)
        return front.copies_of_each(images, self.setup.stream.child(front.sigma), indices)

    def _attackers_front(self, images: Tensor, step: int) -> NoisyFront:
        return self.front


@dataclass(frozen=True, eq=False)
class MeanVictim(NoisyVictim):
    ranker: VectorRanker
    recompute: Callable[[Tensor], NoisyFront] | None = None  # the front, if its offset were computed from this image
    live: bool = False  # it recomputes its offset so, as a live service would. No certificate covers that
    _recent: dict[int, NoisyFront] = field(default_factory=dict, init=False, repr=False)  # by period of steps

    certified_as = MEAN

    @property
    def sample_sizes(self) -> list[int]:
        sizes = [max(self.setup.most_samples, FIRST_SAMPLES)]
        while sizes[0] // _GROWTH >= FIRST_SAMPLES:
            sizes.insert(0, sizes[0] // _GROWTH)
        return sizes

    def verdict(self, image: Tensor, goal: Goal, *, picked: bool) -> Verdict:
        """To confirm a win, each look tests, on new samples, the rivals that all the earlier samples point to."""
        seen = self.fresh(image, FIRST_LOOK, FIRST_SAMPLES)
        if not picked:
            return self._verdict_of(seen, goal)
        sizes = self.sample_sizes
        level = LEVEL / len(sizes)
        for count in sizes:
            directions, bars = objectives.conditions(self.ranker, seen.mean(dim=0), goal)
            if not could_be_confirmed(seen.double() @ directions.T - bars, sizes[-1], level):
                break
            block = self.fresh(image, f"win on {count}", count)
            verdict = self._verdict_of(block, goal)
            if verdict.won and all_means_positive(block.double() @ directions.T - bars, level):
                return replace(verdict, level=LEVEL)
            seen = torch.cat([seen, block])
        leaning = self._verdict_of(seen, goal)
        return replace(leaning, won=False, likely=leaning.won)

    def fresh(self, image: Tensor, purpose: str, count: int) -> Tensor:
        """Samples that no attacker has seen."""
        if not self.ranker.reads_image:
            return self.ranker.embed(image.expand(count, -1, -1, -1), ())
        front = self._once(image, "front", lambda: self._true_front(image))
        stream = front.stream(image, purpose)
        return self._once(image, (purpose, count), lambda: front.sample(self.ranker.query, image, stream, range(count)))

    def _true_front(self, image: Tensor) -> NoisyFront:
        return self.recompute(image) if self.live and self.recompute else self.front

    def _attackers_front(self, images: Tensor, step: int) -> NoisyFront:
        if (period := step // _OFFSET_EVERY) not in self._recent:
            self._recent.clear()
            self._recent[period] = self._true_front(images[0].detach())
        return self._recent[period]

    def _verdict_of(self, h: Tensor, goal: Goal) -> Verdict:
        g = h.double().mean(dim=0)
        return Verdict(objectives.reached(self.ranker, g, goal), self.ranker.top(g), judged_on=len(h))

    def with_live_offset(self) -> Self | None:
        return replace(self, live=True) if self.recompute else None


@dataclass(frozen=True, eq=False)
class VotingVictim(NoisyVictim):
    """It has lost when most of its real requests have."""

    request: Callable[[QueryRanker, Tensor, int, Stream | None], Sequence[int]]  # the pipeline's own K results

    certified_as = VOTE

    def verdict(self, image: Tensor, goal: Goal, *, picked: bool) -> Verdict:
        return self.by_requests(partial(self.request, self.ranker, image, goal.k), image, goal, picked)

    def by_requests(self, request: Request, image: Tensor, goal: Goal, picked: bool) -> Verdict:
        noise = self.front.stream(image, "judged request" if picked else "measured request")

        def send(number: int) -> Verdict:
            return Verdict.of_answer(request(noise.child(number)), goal)

        if picked:
            return confirmed_by_requests(send, self.setup.most_samples)
        answers = [send(0), send(1)]
        if answers[0].won != answers[1].won:  # the best of three
            answers.append(send(2))
        return replace(answers[-1], judged_on=len(answers), share_lost=fmean(answer.won for answer in answers))

    def _loss_of(self, ranker: VectorRanker, h: Tensor, goal: Goal) -> Tensor:
        """Each copy votes by itself, so each has a loss of its own. The mean's makes them agree on the same rivals."""
        each = objectives.loss(ranker, h.flatten(0, 1), goal).view(len(h), -1)
        return (each.mean(dim=1) + objectives.loss(ranker, h.mean(dim=1), goal)) / 2
