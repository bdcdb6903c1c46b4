"""The measure that `harden` ends with. It needs no labels, and is the same for every kind of student: the share of
held-out pictures for which the teacher's first result is certified to stay among the student's first results."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import ndtri
from torch import Tensor

from certify.deterministic import Prover
from certify.evidence import lower_share
from certify.front import NoisyFront
from certify.rivals import Vectors
from certify.voting import Voting
from cig_audit.harden.teacher import GallerySample
from cig_core.batches import Batches
from cig_core.data.preprocessing import LinearResize, Preprocessing
from cig_core.data.queries import Rows
from cig_core.students import Student
from cig_core.students.examples import Example

_MOST_PLACES, _ITEMS_FOR_A_PLACE = 10, 8
_FEWEST_IN_A_HURRY = 8
_VOTING = Voting(samples=512, early=True)  # as a hardened run votes by default
_SAMPLES, _SAMPLES_AT_ONCE, _ALPHA = 500, 25, 0.001


@dataclass(frozen=True)
class Measure:
    pictures: int
    items: int
    places: int
    certified: dict[float, float]  # the share at each number of steps
    blind: float  # the share that a list gets which ignores the picture, and so holds at any number of steps

    def in_words(self) -> str:
        shares = [
            f"{share:.0%} at {steps:g} step{'' if steps == 1 else 's'}" for steps, share in self.certified.items()
        ]
        return (
            f"Of {self.pictures:,} held-out picture(s), searched with no text in {self.items:,} gallery items, the "
            f"teacher's first result is certified among the student's first {self.places} for {' and '.join(shares)}. "
            f"A list that ignores the picture holds it for {self.blind:.0%}."
        )


@torch.no_grad()
def measure(
    student: Student,
    framing: Preprocessing,
    held_out: Sequence[Example],
    gallery: GallerySample,
    usual: Tensor,
    against_steps: float,
    deadline: float,
) -> Measure:
    """`usual` is the teacher's mean embedding. A gallery item is left out of its own search, as in an audit."""
    vectors, resize = gallery.vectors, LinearResize(framing, student.size)
    places, sizes = min(_MOST_PLACES, max(1, len(vectors) // _ITEMS_FOR_A_PLACE)), sorted({1.0, against_steps})
    prover = Prover(student, Vectors(vectors)) if student.bounded else None
    steps, blind = [], []
    for example in held_out:
        own = gallery.rows.get(example.picture) if len(vectors) > 1 else None
        candidates = np.delete(np.arange(len(vectors)), [] if own is None else [own])
        first = int((vectors[candidates] @ example.feature.to(vectors)).argmax())
        x = resize(example.picture.load()).to(vectors.device)
        if prover:
            steps.append(prover.at(x, None, candidates).steps(int(candidates[first]), places))
        else:
            steps.append(_steps_by_vote(student, x, vectors, candidates, first, places, sizes[0]))
        blind.append(int(_ranks(usual[None].to(vectors), vectors[candidates], first)) <= places)
        if time.monotonic() > deadline and len(steps) >= _FEWEST_IN_A_HURRY:
            break
    certified = {size: float(np.mean(np.array(steps) >= size)) for size in sizes}
    return Measure(len(steps), len(vectors), places, certified, float(np.mean(blind)))


def _steps_by_vote(
    student: Student, x: Tensor, vectors: Tensor, candidates: Rows, first: int, places: int, least: float
) -> float:
    """The method `served`. It gives up, with 0, once `least` steps are out of reach."""
    assert student.sigma is not None
    front, items = NoisyFront(student.sigma, 0, Batches(_SAMPLES_AT_ONCE)), vectors[candidates]
    stream, needed, votes = front.stream(x, "held out"), ndtri(_VOTING.needed_share(places)), _SAMPLES
    for start in range(0, _SAMPLES, _SAMPLES_AT_ONCE):
        copies, _ = front.copies(x, stream, range(start, start + _SAMPLES_AT_ONCE))
        votes -= int((_ranks(F.normalize(student(copies)), items, first) > _VOTING.votes_at(places)).sum())
        radius = student.sigma * (ndtri(lower_share(votes, _SAMPLES, _ALPHA)) - needed)
        if (steps := 255 * radius / sqrt(x.numel())) < least:
            return 0.0
    return float(steps)


def _ranks(queries: Tensor, items: Tensor, target: int) -> Tensor:
    """From 1, with ties against the target."""
    scores = queries @ items.T
    return (~(scores < scores[:, [target]])).sum(dim=1)
