"""The served retriever's certificate: its values, its coverage, and the vote that it describes."""

from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from certify.evidence import Observed, Ranks
from certify.noise import NoisyFront, Stream
from certify.rankers import exact_search
from certify.retrievers import VOTE
from certify.rivals import Vectors
from certify.voting import Copies, Voting
from cig_audit import certify_ranks
from cig_core.batches import Batches
from tests.support.plane import ranker


def ranks(votes, n, good=1, bad=99):
    return np.repeat([good, bad], [votes, n - votes])


@pytest.mark.parametrize(
    ("votes", "n", "k", "j", "m", "beta", "p_star", "radius"),
    [
        (1000, 1000, 1, 1, 32, 0.001, 0.76480, 1.7414),
        (750, 1000, 1, 1, 32, 0.001, 0.76480, 0),
        (9500, 10_000, 5, 3, 32, 0.001, 0.76480, 0.8578),
        (9500, 10_000, 5, 3, 128, 0.001, 0.63751, 1.2279),
        (6000, 10_000, 5, 1, 32, 0.001, 0.42933, 0.3921),
        (9900, 10_000, 10, 5, 33, 1e-6, 0.83064, 1.2557),
    ],
)
def test_the_worked_values(votes, n, k, j, m, beta, p_star, radius):
    found = certify_ranks(ranks(votes, n, good=j, bad=j + 1), sigma=1, k=k, votes=j, samples=m, beta=beta)
    assert found.radius == pytest.approx(radius, abs=5e-5)
    assert Voting(m, j, beta).needed_share(k) == pytest.approx(p_star, abs=5e-6)


@pytest.mark.parametrize(("votes", "status"), [(900, "certified"), (501, "abstain"), (500, "miss"), (0, "miss")])
def test_the_status_follows_the_share(votes, status):
    assert certify_ranks(ranks(votes, 1000), sigma=0.5, k=5).status == status


def test_planted_items_cost_places_and_leave_the_needed_share():
    mixed = np.repeat([1, 2, 3], [900, 70, 30])
    for planted, votes in enumerate((1000, 970, 900)):
        expected = certify_ranks(ranks(votes, 1000), sigma=1, k=5)
        assert certify_ranks(mixed, sigma=1, k=5, planted=planted).radius == expected.radius > 0


def test_lists_tensors_and_an_absent_target_are_read():
    expected = certify_ranks(ranks(95, 100), sigma=1)
    for form in ([1] * 95 + [float("inf")] * 5, torch.tensor(ranks(95, 100))):
        assert certify_ranks(form, sigma=1) == expected


@pytest.mark.parametrize(
    "wrong",
    [
        {"ranks": [0, 1]},
        {"ranks": [1.5]},
        {"ranks": [float("nan")]},
        {"ranks": []},
        {"ranks": [True]},
        {"ranks": [[1]]},
        {"ranks": [1, None]},
        {"votes": 2},
        {"votes": 0},
        {"planted": 1},
        {"planted": -1},
        {"samples": 0},
        {"beta": 0},
        {"alpha": 1},
        {"sigma": 0},
        {"k": 0},
    ],
)
def test_arguments_that_do_not_fit(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        certify_ranks(**{"ranks": [1] * 100, "sigma": 1} | wrong)


def test_a_radius_is_too_large_no_more_often_than_alpha(rng):
    """One pixel, whose copy votes for the target while it is positive. At x − r, votes are Binomial(m, Φ(x − r))."""
    x, m, alpha, beta = 1.2, 15, 0.2, 0.1
    radii = [
        certify_ranks(np.where(x + rng.normal(size=300) > 0, 1, 2), sigma=1, samples=m, alpha=alpha, beta=beta).radius
        for _ in range(2000)
    ]
    too_large = stats.binom.cdf(m // 2, m, stats.norm.cdf(x - np.array(radii))) > beta
    assert 0.5 * alpha < too_large.mean() <= alpha


def test_real_requests_at_the_edge_lose_about_as_often_as_beta_and_no_more():
    voting, x = Voting(samples=15, beta=0.1), 1.2
    exact = ranks(round(10**6 * stats.norm.cdf(x)), 10**6)
    edge = x - certify_ranks(exact, sigma=1, samples=15, beta=0.1).radius
    search = ranker(lambda y, _: torch.nn.functional.pad(y.flatten(1).sign(), (0, 1)))
    front, image = NoisyFront(1.0, 0, Batches(64)), torch.full((1, 1, 1), edge)
    requests = (voting.poll(partial(Copies(front, image, Stream.of(i)).lists, search), 1) for i in range(1500))
    lost = sum(next(iter(tally.votes)) for tally in requests)
    assert stats.binom.ppf(1e-4, 1500, 0.09) < lost < stats.binom.ppf(1 - 1e-4, 1500, 0.1)


@given(st.data())
def test_more_than_f_votes_always_return_the_target(data):
    k, m = data.draw(st.integers(1, 4)), data.draw(st.integers(1, 9))
    j = data.draw(st.integers(1, k))
    lists = [data.draw(st.permutations(range(k + 2))) for _ in range(m)]
    returned = list(Voting(m, j).poll(lambda numbers: lists[numbers.start : numbers.stop], k).votes)[:k]
    assert len(set(returned)) == k
    for item in range(k + 2):
        assert item in returned or sum(item in ranked[:j] for ranked in lists) <= m * j // (k + 1)


def test_a_copy_with_no_direction_casts_no_vote_and_spoils_no_other():
    search = ranker(lambda y, _: torch.nn.functional.pad(y.flatten(1).sqrt(), (0, 1)))  # NaN below 0
    front, x, stream = NoisyFront(1.0, 0, Batches(16)), torch.zeros(1, 1, 1), Stream.of("test")
    positive = (front.copies(x, stream, range(32))[0] > 0).flatten().tolist()
    assert Copies(front, x, stream).lists(search, range(32)) == [[0, 1] if each else [] for each in positive]


def test_exact_search_in_parts_equals_one_sort(rng):
    gallery, queries = Vectors(torch.tensor(rng.normal(size=(50, 4)))), torch.tensor(rng.normal(size=(6, 4)))
    gallery.step, candidates = 7, np.arange(3, 50)
    scores = queries.numpy() @ (gallery.raw / gallery.raw.norm(dim=1, keepdim=True)).numpy()[candidates].T
    assert exact_search(queries, gallery, candidates, 9) == candidates[np.argsort(-scores)[:, :9]].tolist()


def test_only_a_share_confirmed_below_the_needed_one_contradicts():
    for (votes, confirmed), k in product([(770, False), (730, False), (650, True)], (1, 5)):
        observed = Observed(listed=Ranks(ranks(votes, 1000)))
        assert VOTE.has_lost(observed, k, Voting(), 1e-8) == confirmed
        assert VOTE.seems_lost(observed, k, Voting()) == (votes < 765)


@pytest.mark.parametrize(
    ("votes", "n", "k", "keep", "m", "beta", "floors", "p_star", "radius"),
    [
        (1000, 1000, 1, 0, 512, 0.001, [1, 7, 21, 51, 116, 256], 0.57086, 2.2847),
        (990, 1000, 5, 0, 64, 0.001, [4, 12, 32], 0.69929, 1.4556),
        (950, 1000, 10, 3, 512, 0.001, [1, 7, 21, 51, 116, 256], 0.57086, 1.2613),
        (9900, 10_000, 10, 0, 300, 1e-6, [4, 17, 46, 110, 136], 0.59311, 1.9769),
    ],
)
def test_the_looks_of_a_vote_that_stops_early(votes, n, k, keep, m, beta, floors, p_star, radius):
    voting = Voting(m, beta=beta, keep=keep, early=True)
    assert [floor.votes for floor in voting.floors(k)] == floors
    assert voting.needed_share(k) == pytest.approx(p_star, abs=5e-6)
    found = certify_ranks(ranks(votes, n), sigma=1, k=k, samples=m, beta=beta, keep=keep, early=True)
    assert found.radius == pytest.approx(radius, abs=5e-5)


def test_a_target_is_lost_only_under_a_floor_and_at_the_needed_share_that_happens_as_often_as_beta(rng):
    voting = Voting(64, beta=0.05, early=True)
    floors, share = dict(voting.floors(1)), voting.needed_share(1)

    def lost():
        for_target = rng.random(64) < share

        def draw(numbers):
            held = for_target[: numbers.stop].sum() > floors[numbers.stop]
            return [[0] if for_target[i] else [1] if not held else [1 + i % 2] for i in numbers]

        counts = np.cumsum(for_target)
        under_a_floor = any(counts[copies - 1] <= floor for copies, floor in floors.items())
        assert 0 in voting.poll(draw, 1).held or under_a_floor
        return under_a_floor

    assert stats.binomtest(sum(lost() for _ in range(4000)), 4000, 0.05).pvalue > 1e-3


def test_a_settled_vote_stops_at_16_copies_and_an_open_one_goes_on():
    voting = Voting(512, early=True)
    assert voting.poll(lambda numbers: [[0, 1] for _ in numbers], 1).copies == 16
    assert voting.poll(lambda numbers: [[i % 2] for i in numbers], 1).copies == 512
