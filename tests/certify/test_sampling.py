"""Noise, batches, the pilot, offsets, early stopping and the contradiction check."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

from certify.evidence import Evidence, Observed
from certify.looks import EarlyStop, until_decided
from certify.methods import METHODS
from certify.methods.method import Claim
from certify.noise import NoisyFront, Stream
from certify.offsets import OffsetSearch, text_pool
from certify.rankers import Scope, VectorRanker
from certify.retrievers import MAJORITY, MEAN, VOTE
from certify.rivals import Rivals, Vectors
from certify.samples import PATIENCE, EmbeddingSamples, RankSamples
from certify.voting import Voting
from cig_core.batches import Batches
from cig_core.errors import PictureError, QueryError
from cig_core.retriever import BoundQuery

CPU = torch.device("cpu")
OPPOSITES = Vectors(torch.tensor([[1.0, 0, 0], [-1.0, 0, 0]]))


def smoothing(sigma=1.0, seed=0, batch=64, **options):
    return NoisyFront(sigma, seed, Batches(batch, **options))


def pixel(value):
    return torch.full((1, 1, 1), float(value))


def drawn(query, at, x, gallery, targets, n):
    ranker = VectorRanker(("",), Scope(np.arange(len(gallery)), targets), len(gallery), lambda _: query, gallery)
    samples = EmbeddingSamples({"all": ranker}, at, x)
    samples.draw_to(n)
    return samples


@pytest.mark.parametrize("draw", [Stream.gaussian, Stream.gaussian_by_torch])
def test_noise_is_standard_normal_and_independent_of_the_split(draw):
    stream = Stream.of("test")
    whole = draw(stream, range(200), (3, 9, 9), CPU)
    parts = [draw(stream, part, (3, 9, 9), CPU) for part in (range(7), range(7, 8), range(8, 200))]
    assert torch.equal(whole, torch.cat(parts))
    assert stats.kstest(whole.flatten(), "norm").pvalue > 0.01
    assert np.abs(np.corrcoef(whole.flatten(1)) - np.eye(200)).max() < 0.35  # 5.5 standard errors
    assert whole.unique().numel() > 0.99 * whole.numel()  # no sample is a shifted copy of another


def test_noise_differs_with_seed_image_sigma_and_purpose():
    x = pixel(0)
    streams = [smoothing().stream(x, purpose) for purpose in ("bound", "pilot", "offset", "check")]
    streams += [smoothing(seed=2**32).stream(x, "bound"), smoothing(0.5).stream(x, "bound")]
    streams += [smoothing().stream(pixel(0.1), "bound"), streams[0].child("latent")]
    assert len({float(stream.gaussian(range(1), (1,), CPU)) for stream in streams}) == len(streams)


def test_batches_change_nothing_and_bound_the_memory():
    sizes = []

    def h(images, generators):
        sizes.append(len(images))
        return torch.cat([images.flatten(1), torch.tensor([[g.random()] for g in generators])], dim=1)

    x, stream = pixel(0.3), Stream.of("test")
    ways = (smoothing(batch=7), smoothing(batch=64), smoothing(batch=9, side_by_side=True))
    first, *others = (way.sample(BoundQuery(h), x, stream, range(150)) for way in ways)
    assert all(torch.equal(first, other) for other in others)
    assert max(sizes) == 64


def test_the_noise_has_size_sigma_and_is_not_clipped():
    noisy, _ = smoothing(0.25).copies(torch.ones(3, 50, 50), Stream.of("test"), range(20))
    assert (float(noisy.mean()), float(noisy.std())) == pytest.approx((1, 0.25), abs=0.003)


def test_the_batch_shrinks_when_memory_runs_out():
    def work(part):
        if len(part) > 10:
            raise torch.OutOfMemoryError
        return list(part)

    batches = Batches(64)
    assert [i for part in batches.map(work, range(100)) for i in part] == list(range(100))
    assert batches.size == 8


@pytest.mark.parametrize("bad", [0.0, torch.nan, torch.inf])
def test_one_bad_sample_fails_the_query(bad):
    query = BoundQuery(lambda images, _: torch.where(images.flatten(1) > 2.5, bad, torch.ones(3)))
    with pytest.raises(QueryError):
        drawn(query, smoothing(), pixel(0), OPPOSITES, (0,), 2000)


@pytest.mark.parametrize("n", [1, 10, 500])
def test_a_vote_gives_up_a_picture_whose_copies_all_fail(n):
    only_grey = BoundQuery(lambda images, _: torch.where(images.flatten(1) == 0.5, torch.ones(3), torch.nan))
    ranker = VectorRanker(("",), Scope(np.arange(2), (0,)), 2, lambda _: only_grey, OPPOSITES)
    of_embeddings = EmbeddingSamples({"all": ranker}, smoothing(), pixel(0), for_votes=True)
    for samples in (of_embeddings, RankSamples(ranker, smoothing(), pixel(0))):
        with pytest.raises(PictureError, match=f"each of {min(n, PATIENCE)} noisy copies failed"):
            samples.draw_to(n)


def test_the_pilot_picks_with_samples_that_no_bound_sees():
    seen = []

    def h(images, _):
        seen.extend(images.flatten().tolist())
        return torch.tensor([-1.0, 0.2, 0]).expand(len(images), 3)

    samples = drawn(BoundQuery(h), smoothing(), pixel(0), OPPOSITES, (0, 1), 300)
    assert samples.targets == {"all": 1}
    assert len(set(seen)) == len(seen) > 300


def test_three_targets_that_take_turns_have_no_majority():
    def h(images, _):
        return torch.eye(4)[torch.bucketize(images.flatten(), torch.tensor([-0.43, 0.43]))]

    samples = drawn(BoundQuery(h), smoothing(), pixel(0), Vectors(torch.eye(4)), (0, 1, 2), 3000)
    bounds = {name: method(samples.observed("all", 3000), Claim(1, 0.001)) for name, method in METHODS.items()}
    assert (bounds["vote"].retrieved, bounds["vote"].rho) == (False, 0)
    assert bounds["quantile"].rho > 0.5  # for the mean, some target does stay first


def test_a_rival_with_the_same_image_ties():
    gallery = Vectors(torch.tensor([[1.0, 0], [1.0, 0.01], [-1.0, 0]]), images=["a", "a", "b"])
    assert Rivals(gallery, 0, np.array([1, 2])).rank(torch.tensor([1.0, -1.0])) == 2


def test_a_nan_bound_is_an_error():
    with pytest.raises(FloatingPointError):
        Rivals(OPPOSITES, 0, np.array([1])).kth_smallest(np.array([1.0, np.nan]), 1)


UP = torch.tensor([0.0, 1, 0])
CURVED = BoundQuery(lambda y, _: torch.cat([(3 * (y := y.flatten(1))).tanh(), y**2, torch.ones_like(y)], 1), UP, UP)


def test_a_query_offset_holds_only_while_frozen():
    """The radius at x = 0.1 reaches past x = −0.1. Yet there, with e recomputed, the target usually loses."""
    search, at = OffsetSearch(rate=0.1, steps=200), smoothing(0.25, batch=4000)
    frozen = replace(at, offset=search.for_query(CURVED, at, pixel(0.1)))
    observed = drawn(CURVED, frozen, pixel(0.1), OPPOSITES, (0,), 4000).observed("all", 4000)
    radius = 0.25 * METHODS["quantile"](observed, Claim(1, 0.001)).rho
    assert radius > 0.2
    assert drawn(CURVED, frozen, pixel(-0.1), OPPOSITES, (0,), 4000).mean[0] > 0
    lost = 0
    for seed in range(10):
        live = replace(at, offset=search.for_query(CURVED, replace(at, seed=seed), pixel(-0.1)))
        lost += bool(drawn(CURVED, live, pixel(-0.1), OPPOSITES, (0,), 1000).mean[0] < 0)
    assert lost >= 6


def test_an_offset_step_follows_the_closed_form():
    """With h = (cos y, sin y) and the guide (0, 1), the loss is 2 − 2 sin y."""
    query = BoundQuery(
        lambda y, _: torch.cat([y.flatten(1).cos(), y.flatten(1).sin()], 1), guide=torch.tensor([0, 3.0])
    )
    at, e = smoothing(1e-9), 0.0
    for _ in range(3):
        e += 0.1 * 2 * np.cos(0.4 + e)
    assert float(OffsetSearch(0.1, 3).for_query(query, at, pixel(0.4))) == pytest.approx(e, abs=1e-6)
    assert float(OffsetSearch(0.1, 3, cap=0.2).for_query(query, at, pixel(0.4))) == pytest.approx(0.2)


def test_the_text_pool_only_skips_the_reference():
    pool = text_pool(0, ("red",), 1000, None)
    assert text_pool(0, ("red",), 1000, next(row for row in range(1000) if row not in pool)) == pool
    assert text_pool(0, ("red",), 1000, pool[0])[:-1] == pool[1:]
    assert text_pool(0, ("blue",), 1000, None) != pool


def edge_at(b):
    return BoundQuery(lambda y, _: torch.nn.functional.pad((y.flatten(1) + b).sign(), (0, 2)))


def looks(b, seed=0, alpha=0.001, budget=10_000):
    samples = drawn(edge_at(b), smoothing(seed=seed, batch=4096), pixel(0), OPPOSITES, (0,), 0)
    return list(until_decided(samples, METHODS.values(), [Claim(1, alpha)], EarlyStop(0.5, budget), METHODS["vote"]))


def test_early_stopping_shares_alpha_and_stops_at_the_first_proof():
    easy, hard, hopeless = looks(3), looks(0.62), looks(-1)
    assert [look.n for look in easy] == [look.n for look in hopeless] == [64]
    assert easy[0].bounds["vote"].rho == pytest.approx(stats.norm.ppf((0.001 / 9) ** (1 / 64)))  # 9 looks
    assert [look.bounds["vote"].rho >= 0.5 for look in hard] == [False] * (len(hard) - 1) + [True]
    assert len(hard) > 2


def test_early_stopping_is_wrong_less_often_than_alpha():
    wrong = [looks(0.499, seed, alpha=0.2, budget=512)[-1].bounds["vote"].rho >= 0.5 for seed in range(80)]
    assert np.mean(wrong) <= 0.2


@pytest.mark.parametrize("kind", [MEAN, MAJORITY, VOTE], ids=lambda kind: kind.name)
def test_a_promise_that_is_just_void_is_dismissed_no_more_often_than_the_level(kind, rng):
    """Scores are uniform and 0.4 wide, so a share p of them is positive where their mean is 0.4 (p − ½)."""
    edge = 0.4 * (Voting().needed_share(1) - 0.5) if kind is VOTE else 0

    def kept(mean):
        c = mean + 0.2 * rng.uniform(-1, 1, 500)
        rivals = Rivals(OPPOSITES, 0, np.array([1]))
        evidence = Evidence(torch.tensor(np.stack([c, np.sqrt(1 - c**2), 0 * c], 1)), rivals)
        return kind.has_kept(Observed(evidence), 1, Voting(), 0.05)

    assert sum(kept(edge) for _ in range(400)) <= stats.binom.ppf(0.999, 400, 0.05)
    assert all(kept(edge + 0.06) for _ in range(20))


@pytest.mark.parametrize(("mean", "confirmed"), [(0.05, False), (0, False), (-0.005, False), (-0.2, True)])
def test_only_a_loss_beyond_doubt_is_a_contradiction(mean, confirmed, rng):
    c = mean + 0.2 * rng.uniform(-1, 1, 5000)
    evidence = Evidence(torch.tensor(np.stack([c, np.sqrt(1 - c**2), 0 * c], 1)), Rivals(OPPOSITES, 0, np.array([1])))
    observed, level = Observed(evidence), 1e-8
    assert MEAN.has_lost(observed, 1, Voting(), level) == confirmed
    assert MAJORITY.has_lost(observed, 1, Voting(), level) == confirmed
    assert not MEAN.has_lost(observed, 2, Voting(), level)
