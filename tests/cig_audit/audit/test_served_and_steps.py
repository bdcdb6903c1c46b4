"""Runs with the served method, radii in the upload's own steps, and a method added from outside."""

import numpy as np
import pytest
from scipy import stats

from certify.methods import METHODS
from certify.methods.method import Method, RadiusBound
from certify.methods.votes import majority_bound
from certify.retrievers import MAJORITY
from tests.support import ramps, reference
from tests.support.world import final, radii, save, select

RAMP = f"{ramps.FILE}:make"


@pytest.mark.parametrize("kind", ["embedding", "ranking"])
def test_steps_stay_under_the_truth_whatever_the_uploads_size(audit, world, monkeypatch, kind):
    """The ramp loses its target once every value has fallen to 127.5."""
    monkeypatch.setenv("RAMP_KIND", kind)
    ramps.ramp_world(world, levels=(135, 135, 135))
    for number, shape in enumerate([(8, 8), (300, 171), (5, 9)]):
        save(np.full((*shape, 3), 135), world.root / f"ref-{number}.png")
    content = audit("--k 1 --n 2000 --resize linear", retriever=RAMP)
    for row in final(content):
        assert row["upload_steps"] == pytest.approx(255 * row["radius"] / ramps.ROOT_D)
        assert row["upload_steps"] < 7.5
    assert min(row["upload_steps"] for row in final(content, method="vote")) > 6.5
    # With exact shares, the radius is short of the truth by σ·Φ⁻¹(p*), which is 3.3 steps.
    assert all(3.2 < row["upload_steps"] < 4.2 for row in final(content, method="served"))


def test_the_stock_resize_is_covered_only_where_it_merely_crops(audit, world):
    ramps.ramp_world(world, levels=(170, 170, 170))
    for number, shape in enumerate([(8, 8), (8, 20), (16, 16)]):
        save(np.full((*shape, 3), 170), world.root / f"ref-{number}.png")
    content = audit("--k 1", retriever=RAMP)
    assert {row["query"] for row in content["certificates"] if row["upload_steps"] is None} == {"q2"}
    assert "stock resize" in (world.root / "run" / "report.html").read_text()


def test_a_plugins_own_preprocess_is_not_covered(audit, monkeypatch):
    monkeypatch.setenv("TOY_FLIP", "no")
    content = audit(retriever="flippable")
    assert {row["upload_steps"] for row in content["certificates"]} == {None}
    assert "its own code" in content["provenance"]["resize_not_covered"]


def test_clean_recall_is_measured_by_real_requests(audit, world):
    """At one step above the edge, a copy votes rightly with probability Φ(0.5/255·√D/σ)."""
    ramps.ramp_world(world, levels=(128,))
    content = audit("--k 1 --sigma 0.1 --serve-samples 9 --serve-requests 400", retriever=RAMP)
    ((answers,),) = (row["served"] for row in select(content["rankings"], retriever="smoothed"))
    chance = stats.binom.sf(4, 9, stats.norm.cdf(0.5 / 255 * ramps.ROOT_D / 0.1))
    assert final(content, method="served")[0]["radius"] == 0
    assert stats.binomtest(answers["hits"], 400, chance).pvalue > 1e-3


def test_the_served_method_stops_early_with_its_share_of_alpha(audit, cli, world):
    ramps.ramp_world(world, levels=(250,))
    content = audit("--k 1 --n 1024 --stop-at-radius 0.1 --stop-method served", retriever=RAMP)
    (row,) = final(content, method="served")
    expected = 0.25 * (stats.norm.ppf((0.001 / 5) ** (1 / 64)) - stats.norm.ppf(reference.share_for_two_looks(16)))
    assert (row["n"], row["radius"]) == (64, pytest.approx(expected, abs=1e-4))
    assert cli("gate", world.root / "run", "--method served --steps 1 --min-certified-recall 1").code == 0


def test_planted_items_count_as_votes_lost(audit):
    planted = radii(audit("--k 5 --sigma 0.2 --planted 2"), method="served")
    first_only = radii(audit("--k 1 --sigma 0.2", out="first"), method="served")  # the same places, and the same p*
    assert planted == first_only
    assert 0 < sum(planted) < sum(radii(audit("--k 5 --sigma 0.2", out="none"), method="served"))


@pytest.mark.parametrize(
    ("retriever", "flags", "message"),
    [
        ("linear", "--k 1 --planted 1", "could take all 1"),
        ("linear", "--serve-votes 6", "more than the largest K"),
        ("with_text", "--planted 1 --offset text", "could change a text offset"),
        ("ranker", "--planted 1", "only under our own exact search"),
        ("ranker", "--stop-at-radius 0.1 --stop-method quantile", "this retriever has vote, served"),
        ("linear", "--stop-at-radius 0.1 --stop-method serve", 'did you mean "served"'),
    ],
)
def test_settings_that_would_void_the_claim(cli, world, monkeypatch, retriever, flags, message):
    monkeypatch.setenv("TOY_GALLERY", str(world.gallery))
    ran = cli("run", world.flags(retriever), flags)
    assert (ran.code, message in ran.err) == (2, True), ran.err


def test_a_method_is_one_record_and_one_line(audit, cli, world, monkeypatch):
    def half_of_vote(ranks, claim):
        whole = majority_bound(ranks, claim)
        return RadiusBound(whole.rho / 2, whole.margin, whole.margin_lower, whole.retrieved)

    monkeypatch.setitem(METHODS, "timid", Method("timid", MAJORITY, "ranks", half_of_vote, "Claims half as much."))
    content = audit("--k 1 --sigma 0.1 --attack pgd --attack-steps 2")
    assert radii(content, method="timid") == pytest.approx([radius / 2 for radius in radii(content, method="vote")])
    assert "Claims half as much." in (world.root / "run" / "report.html").read_text()
    monkeypatch.delitem(METHODS, "timid")  # the stored run alone says what it has
    least = min(radii(content, method="timid"))
    codes = [
        cli("gate", world.root / "run", f"--method timid --radius {radius} --min-certified-recall 1").code
        for radius in (0.99 * least, 1.01 * least)
    ]
    assert codes == [0, 1]
