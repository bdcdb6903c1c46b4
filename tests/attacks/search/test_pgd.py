"""Attacks on a linear retriever, whose smallest breaking change has a closed form."""

import numpy as np
import pytest
import torch

from attacks.goals import Evict, Promote
from attacks.search import minimal
from attacks.search.budgets import settle
from attacks.search.pgd import Attack, Victim
from attacks.search.slopes import by_autograd, by_differences
from attacks.smoothed import Referee, averaged_loss
from certify.rivals import Rivals, Vectors
from certify.samples import EmbeddingSamples, Scope
from certify.sampling.front import NoisyFront
from certify.sampling.noise import Stream
from certify.voting import Voting
from cig_core.batches import Batches
from cig_core.data.pixels import valid
from cig_core.retriever import BoundQuery

A = torch.randn(48, generator=torch.Generator().manual_seed(0))
GREY, LEAD = torch.full((3, 4, 4), 0.5), 2.0
L2, LINF = LEAD / float(A.norm()), LEAD / float(A.abs().sum())  # the distances to the plane where the rival wins
RIVALS = Rivals(Vectors(torch.tensor([[1.0, 0], [-1.0, 0]])), 0, np.array([1]))
QUERY = BoundQuery(lambda x, _: torch.stack([(x.flatten(1) - 0.5) @ A + LEAD, torch.full((len(x),), 5.0)], dim=1))
GOAL = Evict([RIVALS], 1)


def loss(images, _):
    return GOAL.loss(QUERY.vectors(images))


def attack(norm="l2", slope=None, x=GREY, steps=20, **options):
    victim = Victim(
        slope or by_autograd(loss, Batches(16)), lambda image: GOAL.reached(QUERY.vectors(image[None])[0]), **options
    )
    return Attack(victim, x, norm, steps, Stream.of("test"))


@pytest.mark.parametrize(("norm", "needed"), [("l2", L2), ("linf", LINF)])
def test_wins_just_above_the_true_distance_and_not_below(norm, needed):
    tried = attack(norm)
    tried.try_budgets([0.98 * needed, 1.02 * needed])
    assert [trial.won for trial in tried.trials] == [False, True]
    assert not tried.blind


@pytest.mark.parametrize("norm", ["l2", "linf"])
@pytest.mark.parametrize("pixels", ["float", "8bit"])
def test_images_stay_valid_and_inside_the_budget(norm, pixels):
    x = torch.randint(0, 3, (3, 4, 4)).mul(127.5).floor() / 255  # two thirds of the pixels are at an edge
    tried = attack(norm, x=x, pixels=pixels)
    tried.try_budgets([1e-4, 0.03, 0.3, 50], judge_all=True)
    for trial in tried.trials:
        change = (trial.image.double() - x.double()).numpy().ravel()
        assert np.linalg.norm(change, 2 if norm == "l2" else np.inf) <= trial.budget
        assert trial.l2 == pytest.approx(np.linalg.norm(change))
        assert 0 <= trial.image.min() <= trial.image.max() <= 1
        assert pixels == "float" or torch.equal((255 * trial.image).round() / 255, trial.image)
    assert tried.trials[2].l2 > 0.2


def test_rounding_does_not_erase_a_thinly_spread_change():
    """The budget is 0.2 of a step a pixel, or one step on 122 pixels, which is enough."""
    x, slope = torch.full((3, 32, 32), 128 / 255), torch.randn(3072)

    def lead(images, _=0):
        return (valid(images, "8bit") - x).flatten(-3) @ slope + 200 / 255

    victim = Victim(by_autograd(lead, Batches(16)), lambda image: bool(lead(image) < 0), pixels="8bit")
    tried = Attack(victim, x, "l2", 5, Stream.of("test"))
    tried.try_budgets([0.2 * 3072**0.5 / 255])
    assert slope.abs().topk(122).values.sum() > 200
    assert tried.best is not None


def test_a_target_whose_rivals_all_tie_is_left_out_of_the_loss():
    gallery = Vectors(torch.tensor([[1.0, 0], [0, 1.0], [1.0, 0]]))
    goal = Evict([Rivals(gallery, target, np.array([2])) for target in (0, 1)], 1)
    assert float(goal.loss(torch.tensor([[0.0, 1]]))) == pytest.approx(2)


def test_one_8_bit_step_fits_a_budget_of_one_step():
    x = torch.arange(255).view(3, 5, 17) / 255
    assert torch.equal((255 * (settle(x + 1 / 255, x, 1 / 255, "linf", "8bit") - x)).round(), torch.ones_like(x))


@pytest.mark.parametrize("first", [0.01, 3.0])
def test_the_minimal_search_finds_the_true_distance(first):
    tried = attack()
    tried.try_budgets([first])
    minimal.narrow(tried)
    assert L2 <= tried.best.l2 <= 1.03 * L2
    assert len(tried.trials) <= 1 + minimal.MOST_TRIALS


def test_the_gradient_free_attack_comes_close():
    tried = attack(slope=by_differences(loss, Batches(64), Stream.of("probes")), noisy=True)
    tried.try_budgets([1.0])
    minimal.narrow(tried)
    assert L2 <= tried.best.l2 <= 1.5 * L2


@pytest.mark.parametrize("broken", [lambda x: x.round(), lambda x: x + (0 * x).sqrt(), lambda x: x.detach()])
def test_a_zero_or_nan_gradient_is_reported(broken):
    tried = attack(slope=by_autograd(lambda images, step: loss(broken(images), step), Batches(16)))
    tried.try_budgets([0.1])
    assert tried.blind
    assert tried.trials[0].image.isfinite().all()


def test_eviction_needs_every_target_out_and_promotion_one_item_in():
    gallery, g = Vectors(torch.eye(4)), torch.tensor([0.1, 0.4, 0.3, 0.5])
    first, second = (Rivals(gallery, target, np.array([2, 3])) for target in (0, 1))
    assert Evict([first], 2).reached(g)
    assert not Evict([first, second], 2).reached(g)
    assert Evict([first, second], 1).reached(g)
    item = Rivals(gallery, 2, np.array([0, 1, 3]))
    assert [Promote(item, k).reached(g) for k in (2, 3)] == [False, True]
    assert [float(Promote(item, k).loss(g[None])) for k in (2, 3)] == pytest.approx([0.1, -0.2])


@pytest.mark.parametrize(("claimed", "contradicted"), [(0.9 * L2, set()), (2 * L2, {"quantile", "vote"})])
def test_the_referee_catches_a_radius_that_is_too_large(claimed, contradicted):
    """By symmetry, the smoothed retriever loses at the same plane as the plain one."""
    smoothing = NoisyFront(0.1, 0, Batches(512))
    radii = {"quantile": claimed, "vote": claimed, "retrievalguard": 0.1 * L2}
    samples = EmbeddingSamples(QUERY, smoothing, GREY, RIVALS.gallery, {"all": Scope(np.arange(2), (0,))})
    referee = Referee(samples, "all", Voting(), 1, radii, n=2000, checks=100)
    slope = by_autograd(averaged_loss(QUERY, smoothing, GOAL, Stream.of("attack"), 8), smoothing.batches, 8)
    tried = Attack(Victim(slope, referee.judge, noisy=True), GREY, "l2", 20, Stream.of("test"))
    tried.try_budgets([0.89 * L2, 1.5 * L2])
    assert [trial.won for trial in tried.trials] == [False, True]
    assert referee.contradicted == contradicted
    assert referee.vote_breaking_radius == pytest.approx(1.5 * L2, rel=1e-3)
