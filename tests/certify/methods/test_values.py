"""Radii against known values, against the true radius, and against a second implementation."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from certify.band import band
from certify.evidence import Evidence
from certify.rivals import Rivals, Vectors
from cig_audit import certify_samples
from tests.support import reference
from tests.support.reference import even_noise, true_radius, unit

METHODS = ("retrievalguard", "text-margin", "quantile", "vote")
OF_THE_MEAN = METHODS[:3]
OPPOSITES = np.array([[1.0, 0, 0], [-1.0, 0, 0]])


def one_pixel(a, b, y):
    c = np.tanh(a * (y + b))
    return np.stack([c, np.sqrt(1 - c**2), np.zeros_like(c)], axis=1)


@pytest.mark.parametrize(
    ("a", "b", "w0", "true", "expected"),
    [
        (0.5, 1, 0, 1.0, (0.3102, 0.3205, 0.8841, 0.9531)),
        (0.5, 1, 0.2, 1.4898, (0.4885, 0.4482, 1.3474, 1.3493)),
        (0.5, 2, -0.4, 0.9816, (0.2381, 0.1282, 0.8432, 1.1030)),
        (0.05, 1, 0, 1.0, (0, 0, 0.7138, 0.9531)),
    ],
)
def test_the_table_of_values(a, b, w0, true, expected):
    samples = one_pixel(a, b, even_noise(10_000))
    found = [certify_samples(samples, OPPOSITES, 0, sigma=1, text=[w0, 0, 0], method=m) for m in METHODS]
    assert [each.radius for each in found] == pytest.approx(expected, abs=5e-4)
    assert [each.status for each in found] == ["certified" if radius else "abstain" for radius in expected]
    assert true_radius(lambda y: np.tanh(a * (y + b)) + w0) == pytest.approx(true, abs=5e-4)


def test_five_rivals_share_alpha():
    gallery = OPPOSITES[[0, 1, 1, 1, 1, 1]]
    radius = certify_samples(one_pixel(0.5, 1, even_noise(10_000)), gallery, 0, sigma=1, k=5).radius
    assert radius == pytest.approx(0.8773, abs=5e-4)
    assert len(band(10_000, 0.001).ranks) == 122


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("a", [0.5, 50])
def test_coverage_at_a_large_alpha(method, a, rng):
    alpha, runs = 0.3, 150  # the true radius is b = 1, for the voting retriever too
    draws = (one_pixel(a, 1, rng.standard_normal(400)) for _ in range(runs))
    radii = np.array([certify_samples(h, OPPOSITES, 0, sigma=1, alpha=alpha, method=method).radius for h in draws])
    assert (radii > 1).mean() <= alpha + 2 * np.sqrt(alpha * (1 - alpha) / runs)
    assert radii.mean() > 0.1


@pytest.mark.parametrize("method", ["text-margin", "retrievalguard"])
@pytest.mark.parametrize("n", [30, 100, 10_000])
@pytest.mark.parametrize("alpha", [0.5, 1e-3, 1e-6])
def test_the_deduction_covers_the_most_spread_samples(method, n, alpha):
    """Samples of ±1 in one dimension have the largest moments and the smallest deduction, and a binomial tail."""
    found = certify_samples(np.ones((n, 1)), [[1.0], [-1.0]], 0, sigma=1, alpha=alpha, method=method)
    p, ones = np.linspace(0.001, 0.5, 200)[:, None], np.arange(n + 1)
    too_far = 2 * abs(ones / n - p) >= found.margin - found.margin_lower
    assert (binom.pmf(ones, n, p) * too_far).sum(axis=1).max() <= alpha


@pytest.mark.parametrize("method", OF_THE_MEAN)
def test_a_distant_rival_that_overtakes_the_nearest(method):
    def h(y):
        return np.stack([np.cos(angle := 0.6 - 0.5 * np.tanh(y)), np.sin(angle), 0 * y], axis=1)

    def at(angle, height=0.0):
        return unit([np.cos(angle), np.sin(angle), height])

    target, nearest, distant = at(0), at(0, 0.3), at(1.7)
    samples = h(even_noise(10_000))
    assert samples.mean(0) @ nearest > samples.mean(0) @ distant
    truth = true_radius(lambda y: h(y) @ (target - distant))
    both = certify_samples(samples, [target, nearest, distant], 0, sigma=1, method=method).radius
    assert both <= certify_samples(samples, [target, distant], 0, sigma=1, method=method).radius < truth
    if method == "quantile":  # checking the nearest alone would claim too much
        assert certify_samples(samples, [target, nearest], 0, sigma=1).radius > truth


@pytest.mark.parametrize("method", OF_THE_MEAN)
def test_text_that_favours_the_rival(method):
    """The image prefers the target, and the text outweighs it. Dividing d_w by 8 would certify this miss."""
    samples = np.tile([1.0, 0, 0], (10_000, 1))
    found = certify_samples(samples, OPPOSITES, 0, sigma=1, text=[-1.2, 0, 0], method=method)
    assert (found.status, found.radius) == ("miss", 0)
    assert found.margin_lower < 0


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("gap", [0, 9e-5])
def test_a_duplicate_ties_and_counts_against_the_target(method, gap):
    samples, gallery = one_pixel(0.5, 2, even_noise(2000)), [[1, 0, 0], [1, -gap, 0], [-1, 0, 0]]
    first = certify_samples(samples, gallery, 0, sigma=1, k=1, method=method)
    assert (first.status, first.radius) == ("miss", 0)
    second = certify_samples(samples, gallery, 0, sigma=1, k=2, method=method).radius
    assert 0 < second <= certify_samples(samples, OPPOSITES, 0, sigma=1, method=method).radius


def test_a_near_duplicate_is_judged_in_float64(rng):
    target, direction = unit(rng.standard_normal((2, 512)))
    gallery = np.stack([target, target - 2e-4 * direction]).astype(np.float32)
    samples = (target + 0.1 * direction + 0.02 * rng.standard_normal((2000, 512))).astype(np.float32)
    expected = reference.radius(samples, gallery, 0, 1, 1, 0.001, np.zeros(512), "quantile")
    assert expected > 0
    assert certify_samples(samples, gallery, 0, sigma=1).radius == pytest.approx(expected, abs=1e-7)


def test_a_long_w_is_not_normalised():
    samples = one_pixel(0.5, -1, even_noise(1000))  # the image alone prefers the rival

    def radius(length):
        return certify_samples(samples, OPPOSITES, 0, sigma=1, text=[length, 0, 0]).radius

    assert radius(1.001) == radius(50) == np.inf
    assert 0 < radius(0.9) < true_radius(lambda y: np.tanh(0.5 * (y - 1)) + 0.9)
    assert radius(1) < np.inf  # an exact tie is within reach, and goes to the rival
    assert radius(-50) == 0


@pytest.mark.parametrize("method", METHODS)
def test_fewer_than_k_rivals(method):
    samples = one_pixel(0.5, -3, even_noise(100))
    assert certify_samples(samples, OPPOSITES, 0, sigma=1, k=2, method=method).radius == np.inf
    assert certify_samples(samples, OPPOSITES[:1], 0, sigma=1, method=method).radius == np.inf


def problem(seed, size=30, n=600, d=8):
    rng = np.random.default_rng(seed)
    gallery = rng.standard_normal((size, d))
    noise = rng.standard_t(3, (n, d)) * rng.uniform(0.02, 0.4, d)  # heavy tails, unequal in each direction
    return unit(gallery[0]) + noise, gallery, rng.choice([0, 0.1, 0.5]) * unit(rng.standard_normal(d))


seeds, methods, ks = st.integers(0, 10**6), st.sampled_from(METHODS), st.integers(1, 6)


def radius(samples, gallery, w, method, target=0, **options):
    return certify_samples(samples, gallery, target, sigma=0.5, text=w, method=method, **options).radius


@pytest.mark.parametrize("method", METHODS)
@given(seeds, ks)
def test_equals_the_unpruned_definition(method, seed, k):
    samples, gallery, w = problem(seed, size=60)
    expected = reference.radius(samples, gallery, 0, 0.5, k, 0.001, w, method)
    assert radius(samples, gallery, w, method, k=k) == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("mode", ["highest", "medium"])
def test_pruning_keeps_a_rival_that_only_rare_samples_favour(mode, rng):
    """By its mean it is the safest of 3,000, and by its tail the nearest."""
    others = np.eye(16)[0] + 2 * np.pad(unit(rng.standard_normal((3000, 14))), ((0, 0), (2, 0)))
    gallery = np.concatenate([np.eye(16)[:2], others])
    samples = np.eye(16)[0] + 0.01 * rng.standard_normal((2000, 16))
    samples[:150] += 3 * np.eye(16)[1]
    assert (unit(samples).mean(0) @ unit(gallery).T).argmin() == 1
    expected = reference.radius(samples, gallery[:2], 0, 0.5, 1, 0.001, np.zeros(16), "quantile")
    torch.set_float32_matmul_precision(mode)
    try:
        assert radius(samples, gallery, None, "quantile") == pytest.approx(expected, abs=1e-8)
    finally:
        torch.set_float32_matmul_precision("highest")


@given(seeds, st.floats(0, 5))
def test_the_moment_bound_never_exceeds_what_it_bounds(seed, rho):
    rng = np.random.default_rng(seed)
    n = int(rng.integers(1, 3000))
    scores = np.sort(2 * rng.beta(*rng.uniform(0.02, 9, (2, 20, 1)), (20, n)) - 1)
    b = band(n, 0.001)
    assert (
        b.lower_mean_by_moments(scores.mean(1), scores.std(1), rho) <= b.lower_mean(scores[:, b.ranks - 1], rho)
    ).all()


@given(seeds, st.integers(1, 200))
def test_the_screen_sees_only_lower_bounds(seed, n):
    samples, gallery, _ = problem(seed, n=n)
    evidence = Evidence(torch.tensor(samples), Rivals(Vectors(torch.tensor(gallery)), 0, np.arange(1, 30)))
    exact, seen = np.sort(unit(unit(gallery[0]) - unit(gallery[1:])) @ unit(samples).T), []
    evidence.screen(np.arange(29), np.arange(1, n + 1), lambda which, bounds: seen.append(bounds) or which < 0)
    assert all((bounds <= exact).all() for bounds in seen)
    assert seen[-1] == pytest.approx(exact, abs=1e-5)


@given(seeds, methods, ks)
def test_never_grows_as_alpha_falls(seed, method, k):
    radii = [radius(*problem(seed), method, k=k, alpha=alpha) for alpha in (0.2, 0.01, 1e-6)]
    assert radii == sorted(radii, reverse=True)


@given(seeds, methods, ks)
def test_never_grows_as_a_rival_is_added(seed, method, k):
    samples, gallery, w = problem(seed)
    radii = [radius(samples, gallery[:size], w, method, k=k) for size in (2, 8, 9, 30)]
    assert all(later <= earlier + 1e-10 for earlier, later in pairwise(radii))


@given(seeds, methods)
def test_never_shrinks_as_k_grows(seed, method):
    radii = [radius(*problem(seed), method, k=k, alpha=1e-3 * (k if method == "quantile" else 1)) for k in (1, 2, 4, 8)]
    assert radii == sorted(radii)


@given(seeds, methods, ks)
def test_order_and_scale_change_nothing(seed, method, k):
    samples, gallery, w = problem(seed)
    order = np.random.default_rng(seed).permutation(len(gallery))
    shuffled = radius(torch.tensor(7 * samples).flip(0), 0.1 * gallery[order], w, method, int(order.argmin()), k=k)
    assert shuffled == pytest.approx(radius(samples, gallery, w, method, k=k), abs=1e-9)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"samples": [[1, 0, 0], [np.nan, 0, 0]]}, "NaN"),
        ({"samples": [[1, 0, 0], [0, 0, 0]]}, "zero"),
        ({"samples": np.zeros((0, 3))}, "shape"),
        ({"samples": [[1, 0]]}, "dimension 2"),
        ({"gallery": [[1, 0, 0], [np.nan, 0, 0]]}, "gallery vector 1"),
        ({"text": [np.inf, 0, 0]}, "text is NaN"),
        ({"target": -1}, "target"),
        ({"target": 2}, "target"),
        ({"sigma": 0}, "sigma"),
        ({"sigma": np.nan}, "sigma"),
        ({"alpha": 1}, "alpha"),
        ({"k": 0}, "k\n.*greater than 0"),
        ({"k": 1.5}, "k\n.*integer"),
        ({"method": "best"}, "unknown method"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        certify_samples(**({"samples": [[1, 0, 0]], "gallery": OPPOSITES, "target": 0, "sigma": 1} | change))
