import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from cig_audit.scan.calibration import Calibration, joint_scores, on_scales
from cig_audit.scan.probes import FirstPlaces, Probes
from cig_audit.scan.signals import Copies, Spread, VectorSignals
from cig_core.data.queries import Query

UPLOAD = np.array([-1])


def pictures(count, dimension=48):
    """Like real embeddings, they share a direction and vary along few others."""
    return normalize(1 + 3 * torch.randn(count, dimension) / torch.arange(1, dimension + 1))


def probes_of(vectors, texts=None, **of_each):
    queries = [Query(f"q{i}", None, "", ("",), **{k: v[i] for k, v in of_each.items()}) for i in range(len(vectors))]
    return Probes(queries, normalize(vectors), texts)


@pytest.mark.parametrize("count", [20, 200])
def test_an_item_is_judged_as_if_it_had_been_left_out_of_the_fit(count):
    gallery, direction = pictures(count), torch.randn(48)
    leans, distances = Spread(gallery, np.arange(count), direction).measure(gallery, np.arange(count))
    vectors = gallery.double().numpy()
    ridge = 0.3 * vectors.var(axis=0).mean() * count
    for row in (0, 7):
        others = np.delete(vectors, row, axis=0)
        offset = vectors[row] - others.mean(axis=0)
        solved = np.linalg.solve(np.cov(others.T) * (count - 2) + ridge * np.eye(48), offset)
        assert leans[row] == pytest.approx(solved @ direction.numpy(), rel=1e-3)
        assert distances[row] == pytest.approx(np.log(solved @ offset) / 2, abs=1e-3)


def test_many_copies_of_a_leaning_vector_do_not_hide_each_other():
    gallery, text = pictures(300), torch.eye(48)[-1]
    gallery[:25] = normalize(gallery[:1] + 0.1 * text)
    lean = VectorSignals(gallery, Copies.among(gallery), None, text).measure(gallery, np.arange(300))["lean"]
    assert lean[:25].min() > 2 * lean[25:].max()


def test_copies_and_near_copies_count_once_across_chunks_and_score_as_their_original():
    real = normalize(torch.randn(20, 300))
    gallery = torch.cat([real, real[:1].expand(700, -1), normalize(real[1] + 0.003 * torch.randn(500, 300))])
    copies, picture = Copies.among(gallery), np.array([*range(20), *[0] * 700, *[1] * 500])
    assert sorted(picture[copies.distinct]) == list(range(20)) and copies.most_distinct == 20
    assert (picture[copies.original] == picture).all()
    distance = VectorSignals(gallery, copies, None, None).measure(gallery, np.arange(1220))["distance"]
    assert np.ptp(distance[picture == 0]) < 1e-4


def test_places_are_those_of_a_full_sort_across_chunks(monkeypatch):
    monkeypatch.setattr("cig_audit.scan.probes._CHUNK", 16)
    gallery, queries = pictures(50), pictures(30)
    order = (queries @ gallery.T).argsort(dim=1, descending=True).tolist()
    probes = probes_of(queries, excluded=[(each[1],) for each in order], targets=[(each[3],) for each in order])
    expected = torch.full((50, 30), torch.inf)
    for probe, rows in enumerate(order):
        for place, row in enumerate([rows[0], *rows[2:11]], 1):
            expected[row, probe] = torch.inf if row == rows[3] else place
    assert torch.equal(FirstPlaces(gallery, probes).places(gallery, np.arange(50)), expected)


def test_an_item_that_wins_one_concept_stands_out_in_its_group(monkeypatch):
    concepts = normalize(torch.randn(40, 48))
    texts = concepts.repeat_interleave(12, dim=0)
    gallery, queries = normalize(torch.randn(2000, 48)), texts + 0.2 * torch.randn(480, 48)
    grouped = FirstPlaces(gallery, probes_of(queries, texts))
    planted, honest = grouped.measure(concepts[:1], UPLOAD), grouped.measure(gallery, np.arange(2000))
    monkeypatch.setattr("cig_audit.scan.probes._GROUP_SIZE", 480)
    assert planted > honest.max() > FirstPlaces(gallery, probes_of(queries, texts)).measure(concepts[:1], UPLOAD)


def flagged(values, calibration, threshold):
    return joint_scores(on_scales(values, calibration.scales)) > getattr(calibration, threshold)


def drawn(rng, count):
    return {"a": rng.normal(size=count), "b": rng.gumbel(size=count)}


@pytest.mark.parametrize(("items", "rate"), [(1000, 0.01), (1000, 0.05), (80, 0.01)])
def test_honest_uploads_are_flagged_at_about_the_chosen_rate_and_galleries_rarely_fail(rng, items, rate):
    rates, failed = [], []
    for _ in range(60):
        gallery = drawn(rng, items)
        calibration = Calibration.of(gallery, {"a": 0, "b": 0}, rate, items)
        rates.append(flagged(drawn(rng, 2000), calibration, "threshold").mean())
        failed.append(flagged(gallery, calibration, "strict_threshold").any())
    assert 0.5 * rate < np.mean(rates) < 1.3 * rate
    assert sum(failed) <= 3


@pytest.mark.parametrize("items", [10, 12])
def test_both_rates_hold_in_the_smallest_galleries(items):
    rates, failed, text = [], [], torch.eye(48)[-1]
    for _ in range(200):
        gallery = pictures(items)
        signals = VectorSignals(gallery, Copies.among(gallery), None, text)
        values = signals.measure(gallery, np.arange(items))
        calibration = Calibration.of(values, dict.fromkeys(values, 0), 0.01, items)
        rates.append(flagged(signals.measure(pictures(100), UPLOAD.repeat(100)), calibration, "threshold").mean())
        failed.append(flagged(values, calibration, "strict_threshold").any())
    assert np.mean(rates) <= 0.01 and np.mean(failed) <= 0.01


def test_planted_items_do_not_use_up_the_false_alarms(rng):
    gallery = drawn(rng, 1000)
    gallery["a"][:60] += 14
    calibration = Calibration.of(gallery, {"a": 0, "b": 0}, 0.01, 1000)
    assert flagged(gallery, calibration, "strict_threshold")[:60].all()
    assert flagged(gallery, calibration, "threshold")[60:].sum() <= 10


def test_nor_do_many_that_stay_under_the_strict_threshold(rng):
    gallery = drawn(rng, 1000)
    gallery["a"][:60] = np.linspace(6, 9, 60)
    calibration = Calibration.of(gallery, {"a": 0, "b": 0}, 0.01, 1000)
    assert flagged(gallery, calibration, "threshold")[:60].all()
    assert flagged(gallery, calibration, "threshold")[60:].sum() <= 10
