"""A linear retriever with one rival, whose smallest breaking change has a closed form."""

from functools import partial

import numpy as np
import torch

from attacks.noisy_victims import MeanVictim, VotingVictim
from attacks.objectives import evict
from attacks.victims import AttackSetup, Intake, PlainVictim
from certify.noise import NoisyFront, Stream
from certify.rankers import Scope, VectorRanker
from certify.rivals import Vectors
from certify.voting import Copies, Voting
from cig_core.batches import Batches
from cig_core.data.preprocessing import to_tensor
from cig_core.retriever import BoundQuery

A = torch.randn(48, generator=torch.Generator().manual_seed(0))
GREY, LEAD = torch.full((3, 4, 4), 0.5), 2.0
L2, LINF = LEAD / float(A.norm()), LEAD / float(A.abs().sum())  # the distances to the plane where the rival wins
GOAL, SIGMA = evict((0,), 1), 0.1


def embed(images, _=()):
    return torch.stack([(images.flatten(1) - 0.5) @ A + LEAD, torch.full((len(images),), 5.0)], dim=1)


def ranker(h=embed, gallery=((1.0, 0), (-1.0, 0)), targets=(0,)):
    vectors = Vectors(torch.tensor(gallery))
    return VectorRanker(("",), Scope(np.arange(len(vectors)), targets), len(vectors), lambda _: BoundQuery(h), vectors)


def plain(h=embed, x=GREY, pixels="float", differentiable=True):
    return PlainVictim(Intake(x, to_tensor, None, Batches(512), differentiable, pixels), ranker(h), (0,))


def noisy(name, seed=0, samples=256):
    """By symmetry, the smoothed and served retrievers lose at the same plane as the plain one."""
    front = NoisyFront(SIGMA, seed, Batches(512))
    setup = AttackSetup(None, {}, Stream.of("attack"), 8, samples, embed(GREY[None])[0])
    parts = (plain().intake, ranker(), (0,), front, setup)

    def request(ranker, x, k, noise):
        return list(Voting().poll(partial(Copies(front, x, noise).lists, ranker), k).votes)[:k]

    return MeanVictim(*parts) if name == "smoothed" else VotingVictim(*parts, request)


def moved(share):
    """Straight towards the plane, by this share of the way."""
    return GREY - share * L2 * (A / A.norm()).view_as(GREY)
