"""Who has won, and when a certificate is contradicted."""

import pytest
import torch
from scipy.stats import binom

from attacks import noisy_victims, objectives
from attacks.objectives import evict, promote
from attacks.referee import Certified, Promise, Referee
from attacks.victims import Verdict
from certify.evidence import Evidence, Observed
from certify.methods import METHODS
from certify.voting import Voting
from tests.support.plane import GOAL, L2, moved, noisy, ranker


def test_eviction_needs_every_target_out_and_promotion_one_item_in():
    gallery, g = torch.eye(4).tolist(), torch.tensor([0.1, 0.4, 0.3, 0.5])
    among = ranker(gallery=gallery, targets=(0, 1))
    assert [objectives.reached(among, g, goal) for goal in (evict((0,), 2), evict((0, 1), 2), evict((0, 1), 1))] == [
        1,
        0,
        1,
    ]
    assert [objectives.reached(among, g, promote(2, k)) for k in (2, 3)] == [False, True]
    assert [float(objectives.loss(among, g[None], promote(2, k))) for k in (2, 3)] == pytest.approx([0.1, -0.2])


def test_a_target_whose_rivals_all_tie_is_left_out_of_the_loss():
    among = ranker(gallery=((1.0, 0), (0, 1.0), (1.0, 0)), targets=(0, 1))
    assert float(objectives.loss(among, torch.tensor([[0.0, 1]]), evict((0, 1), 1))) == pytest.approx(2)


@pytest.mark.parametrize("name", ["smoothed", "served"])
def test_a_lucky_win_is_not_confirmed(name):
    """Just short of the plane, about half of all single looks say that the target is lost."""
    victims = [noisy(name, seed) for seed in range(40)]
    assert sum(each.verdict(moved(0.995), GOAL, picked=False).won for each in victims) >= 8
    assert not any(each.verdict(moved(0.995), GOAL, picked=True).won for each in victims)


@pytest.mark.parametrize(("name", "judged_on"), [("smoothed", 64), ("served", 12)])
def test_a_clear_win_is_confirmed_at_the_stated_level_with_the_results_that_decided(name, judged_on):
    verdict = noisy(name).verdict(moved(1.5), GOAL, picked=True)
    assert (verdict.won, verdict.level, verdict.judged_on, verdict.top[0]) == (True, 0.001, judged_on, 1)
    assert verdict.share_lost == (1 if name == "served" else None)


def test_a_fair_coin_passes_for_most_requests_lost_less_often_than_the_level():
    """The chance of each look's passing is summed exactly, as if no look ever gave up early."""
    chance = 0
    for look in (12, 24, 48):
        fewest = next(lost for lost in range(look + 1) if noisy_victims.lower_share(lost, look, 0.001 / 3) > 0.5)
        chance += binom.sf(fewest - 1, look, 0.5)
    assert chance <= noisy_victims.LEVEL
    mostly = noisy_victims.confirmed_by_requests(lambda number: Verdict(number % 8 != 7, ()), 48 * 32)
    assert (mostly.won, mostly.judged_on, mostly.share_lost) == (True, 24, 21 / 24)
    assert not noisy_victims.confirmed_by_requests(lambda number: Verdict(number % 2 == 0, ()), 48 * 32).won


def referee_of(*promises):
    victim = noisy("smoothed")

    def observe(ranker, image, purpose, count):
        return Observed(Evidence(victim.fresh(image, purpose, count), ranker.rivals(0)))

    return Referee(victim, GOAL, Certified(promises, 1, Voting(), observe, 2000, Certified.level_for(1, 1)))


@pytest.mark.parametrize(("claimed", "contradicted"), [(0.9 * L2, set()), (2 * L2, {"quantile", "vote"})])
def test_the_referee_catches_a_radius_that_is_too_large(claimed, contradicted):
    referee = referee_of(
        Promise(METHODS["quantile"], claimed),
        Promise(METHODS["vote"], claimed),
        Promise(METHODS["retrievalguard"], 0.1 * L2),
    )
    assert [referee.judge(moved(share)).won for share in (0.89, 1.5)] == [False, True]
    assert referee.contradicted == contradicted
    assert referee.vote_breaking_radius == pytest.approx(1.5 * L2, rel=1e-3)


@pytest.mark.parametrize(("share", "contradicted"), [(0.6, set()), (0.95, {"served"})])
def test_a_served_certificate_is_contradicted_before_any_request_is_mostly_lost(share, contradicted):
    """It promises p ≥ p* = 0.765, which ends σ·Φ⁻¹(p*) before the plane: at 0.76 of the way."""
    referee = referee_of(Promise(METHODS["served"], L2))
    assert not referee.judge(moved(share)).won
    assert referee.contradicted == contradicted


@pytest.mark.parametrize("method", ["quantile", "vote", "served"])
@pytest.mark.parametrize(("share", "looks"), [(0.3, [64, 500]), (1.2, [64, 500, 2000])])
def test_an_unlucky_first_look_is_dismissed_on_a_quarter_of_the_samples_and_a_true_loss_is_not(method, share, looks):
    referee, counts = referee_of(Promise(METHODS[method], 2 * L2)), []
    observe = referee.certified.observe

    def with_a_lost_first_look(ranker, image, purpose, count):
        counts.append(count)
        return observe(ranker, moved(3) if purpose == noisy_victims.FIRST_LOOK else image, purpose, count)

    referee.certified.observe = with_a_lost_first_look
    referee.judge(moved(share), picked=False)
    assert counts == looks
    assert (referee.contradicted, referee.unconfirmed) == ({method} if share > 1 else set(), False)


def test_a_false_claim_about_the_resize_is_contradicted_outside_the_radius():
    referee = referee_of(Promise(METHODS["vote"], 0.1 * L2, upload_steps=3.5))
    referee.judge(moved(1.5), steps=4)
    assert not referee.contradicted
    referee.judge(moved(1.5), steps=3)
    assert referee.contradicted == {"vote"}
