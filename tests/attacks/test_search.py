"""The optimisers, on a retriever whose smallest breaking change has a closed form."""

import numpy as np
import pytest
import torch

from attacks.apgd import Autograd, Descent, Differences, Schedule, checkpoints
from attacks.budgets import BudgetSearch, distance, settle, widest
from attacks.random_search import RandomSearch
from certify.noise import Stream
from cig_core.data.preprocessing import valid
from tests.support.plane import GOAL, GREY, L2, LINF, plain

LOSS, STREAM = plain().score_loss(GOAL), Stream.of("test")


def search(proposer=None, norm="l2", x=GREY, pixels="float", loss=LOSS):
    def judge(point, budget):
        image = tried.last_image = settle(point, x, budget, norm, pixels)
        return distance(image, x, norm) if loss(image[None], 0) < 0 else np.inf

    tried = BudgetSearch(proposer or Descent(Autograd(loss), x, norm, 20, STREAM), x, judge)
    return tried


@pytest.mark.parametrize(("norm", "needed"), [("l2", L2), ("linf", LINF)])
def test_wins_just_above_the_true_distance_and_not_below(norm, needed):
    tried = search(norm=norm)
    assert [tried.wins_within(share * needed) for share in (0.98, 1.02)] == [False, True]
    assert not tried.proposer.blind


def test_the_checkpoints_are_those_of_the_paper():
    """p₀ = 0, p₁ = 0.22, and p_{j+1} = p_j + max(p_j − p_{j−1} − 0.03, 0.06)."""
    assert sorted(checkpoints(100)) == [22, 41, 57, 70, 80, 87, 93, 99]


@pytest.mark.parametrize(("losses", "length"), [([5, 4, 3, 2, 1], 1), ([5, 4, 5, 4, 5], 0.5)])
def test_the_step_halves_when_the_loss_oscillates(losses, length):
    schedule = Schedule(1, {4})
    assert [schedule.halves_after(loss) for loss in losses] == [False] * 4 + [length < 1]
    assert schedule.length == length


def test_the_schedule_settles_in_a_hollow_that_long_steps_jump_over():
    centre = GREY + 0.03 * torch.randn_like(GREY)

    def hollow(images, _):
        return (images - centre).flatten(1).norm(dim=1) - 0.02

    assert search(Descent(Autograd(hollow), GREY, "l2", 50, STREAM), loss=hollow).wins_within(0.4)


@pytest.mark.parametrize("norm", ["l2", "linf"])
@pytest.mark.parametrize("pixels", ["float", "8bit"])
def test_images_stay_valid_and_inside_the_budget(norm, pixels):
    x = torch.randint(0, 3, (3, 4, 4)).mul(127.5).floor() / 255  # two thirds of the pixels are at an edge
    tried = search(norm=norm, x=x, pixels=pixels, loss=lambda images, step: LOSS(images, step) + 9)
    for budget in (1e-4, 0.03, 0.3, 50):
        tried.wins_within(budget)
        image = tried.last_image
        change = (image.double() - x.double()).numpy().ravel()
        assert np.linalg.norm(change, 2 if norm == "l2" else np.inf) <= budget
        assert 0 <= image.min() <= image.max() <= 1
        assert pixels == "float" or torch.equal((255 * image).round() / 255, image)
        assert budget < 0.3 or np.linalg.norm(change) > 0.2


def test_rounding_does_not_erase_a_thinly_spread_change():
    """The budget is 0.2 of a step a pixel, or one step on 122 pixels, which is enough."""
    x, slope = torch.full((3, 32, 32), 128 / 255), torch.randn(3072)

    def lead(images, _):
        return (valid(images, "8bit") - x).flatten(-3) @ slope + 200 / 255

    assert slope.abs().topk(122).values.sum() > 200
    assert search(x=x, pixels="8bit", loss=lead).wins_within(0.2 * 3072**0.5 / 255)


def test_one_8_bit_step_fits_a_budget_of_one_step():
    x = torch.arange(255).view(3, 5, 17) / 255
    assert torch.equal((255 * (settle(x + 1 / 255, x, 1 / 255, "linf", "8bit") - x)).round(), torch.ones_like(x))


@pytest.mark.parametrize("first", [0.01, 3.0])
def test_the_minimal_search_finds_the_true_distance(first):
    tried = search()
    tried.wins_within(first)
    tried.narrow(widest(GREY, "l2"))
    assert L2 <= tried.smallest <= 1.03 * L2


def test_the_gradient_free_attack_comes_close():
    tried = search(Descent(Differences(LOSS, Stream.of("probes")), GREY, "l2", 20, STREAM, noisy=True))
    tried.wins_within(1.0)
    tried.narrow(widest(GREY, "l2"))
    assert L2 <= tried.smallest <= 1.5 * L2


def test_the_search_by_ranks_keeps_to_its_calls_and_comes_close():
    calls, by_ranks = [], plain().rank_loss(GOAL)

    def counted(images, step):
        calls.append(len(images))
        return by_ranks(images, step)

    tried = search(RandomSearch(counted, GREY, "linf", 600, STREAM), norm="linf")
    assert tried.wins_within(1.0)
    assert (sum(calls), LINF <= tried.smallest <= 2 * LINF) == (600, True)


@pytest.mark.parametrize("broken", [lambda x: x.round(), lambda x: x + (0 * x).sqrt(), lambda x: x.detach()])
def test_a_zero_or_nan_gradient_is_reported(broken):
    tried = search(loss=lambda images, step: LOSS(broken(images), step))
    tried.wins_within(0.1)
    assert tried.proposer.blind
    assert tried.last_image.isfinite().all()


def test_a_larger_budget_goes_on_from_where_the_last_got_to():
    seen = []

    def watched(images, step):
        seen.append(distance(images[0].detach(), GREY, "l2"))
        return LOSS(images, step)

    tried = search(Descent(Autograd(watched), GREY, "l2", 3, STREAM))
    assert [tried.wins_within(share * L2) for share in (0.25, 0.5, 0.1)] == [False] * 3
    assert seen[::3] == pytest.approx([0, 0.25 * L2, 0], rel=1e-4)
