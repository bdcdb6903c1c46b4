"""Estimates for an n that was not drawn, on a retriever whose smoothed embedding has a closed form."""

from dataclasses import replace
from math import log, sqrt
from statistics import NormalDist

import numpy as np
import pandas
import pytest
import torch

import cig_audit
from cig_audit.store import read_run
from reports.export.paper import export_files
from reports.part import parts
from tests.support.world import final, save, select

LEVELS = (120, 129, 130, 131, 132, 135, 140)  # of the grey references
SIGMA, ALPHA, SMALL, LARGE = 0.25, 0.001, 200, 10_000
PHI = NormalDist()


class LightOrDark:
    image_size = 8

    def embed_gallery(self, images):
        light = images.flatten(1).mean(dim=1) > 0.5
        return torch.stack([light, ~light], dim=1).float()

    def embed_query(self, images, text):
        return self.embed_gallery(images)


def true_margin(level):
    """The smoothed embedding is (p, 1 − p), and the gallery's are (1, 0) and (0, 1)."""
    p = PHI.cdf((level / 255 - 0.5) / (SIGMA / sqrt(3 * 8 * 8)))
    return (2 * p - 1) / sqrt(2)


def guard_allowance(n):
    return sqrt(8 * log(4 * 3 / ALPHA) / (3 * n))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("estimates")
    for name, level in [("gallery/light", 255), ("gallery/dark", 0), *((level, level) for level in LEVELS)]:
        save(np.full((8, 8, 3), level), root / f"{name}.png")
    (root / "q.csv").write_text("id,reference,target\n" + "".join(f"{each},{each}.png,light\n" for each in LEVELS))
    shared = {"retriever": f"{__file__}:LightOrDark", "gallery": root / "gallery", "queries": root / "q.csv", "k": 1}
    shared |= {"attack": "none", "sigma": SIGMA, "alpha": ALPHA, "serve_samples": 1, "serve_requests": 1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("reports.figures.drawing.for_page", lambda chart, panel: b"")
        return [cig_audit.run(shared, n=n, seed=seed, out=root / str(n)) for seed, n in enumerate((SMALL, LARGE))]


@pytest.mark.parametrize("method", ["text-margin", "retrievalguard"])
def test_the_estimate_from_few_samples_matches_a_real_run_with_many(runs, method):
    small, large = map(cig_audit.results, runs)
    estimates = select(small["estimates"], method=method, n=LARGE)
    real = {row["query"]: row for row in final(large, method=method)}
    assert len(estimates) == len(LEVELS)
    for row in estimates:
        assert row["margin_low"] <= true_margin(int(row["query"])) + 1e-3 <= row["margin_high"] + 2e-3
        assert row["radius_low"] - 1e-3 <= real[row["query"]]["radius"] <= row["radius_high"] + 1e-3
        assert row["margin_high"] - row["margin_low"] < 2 * 1.96 * sqrt(2 * 0.25 / SMALL) * 1.2
    assert sum(row["radius"] > 0 for row in estimates) == sum(row["radius"] > 0 for row in real.values()) == 6
    assert sum(row["radius"] > 0 for row in final(small, method=method)) < 6


def test_each_query_is_told_the_n_that_it_needs(runs):
    content = cig_audit.results(runs[0])
    rows = select(content["estimates"], method="retrievalguard", n=1000)
    for row in rows:
        if row["margin"] > 0:
            assert guard_allowance(row["needed_n"]) < row["margin"] <= guard_allowance(row["needed_n"] - 1)
        else:
            assert row["needed_n"] is None
    table = select(parts(read_run(runs[0]))[0].tables["needed-samples"].records(), Method="retrievalguard")
    abstaining = {row["query"] for row in select(final(content, method="retrievalguard"), status="abstain")}
    assert abstaining
    assert {row["Query"]: row["Projected n"] for row in table} == {
        row["query"]: f"{row['needed_n']:,}" for row in rows if row["query"] in abstaining
    }


def test_an_estimate_is_dashed_and_marked_and_counts_for_nothing(runs, monkeypatch, tmp_path):
    content = cig_audit.results(runs[0])
    margins = [row["margin"] for row in final(content, method="retrievalguard")]
    points = cig_audit.figure_data(runs[0], "abstention-by-margin", method="retrievalguard")
    assert [point["projected"] for point in points] == [point["x"] > SMALL for point in points]
    assert {point["x"] for point in points if point["projected"]} == {1000, 10_000, 25_000, 50_000, 75_000, 100_000}
    for point in select(points, projected=True):
        certified = sum(margin > guard_allowance(point["x"]) for margin in margins)
        expected = certified if point["panel"].endswith("certified") else sum(m > 0 for m in margins) - certified
        assert point["low"] <= point["y"] == expected / len(LEVELS) <= point["high"]
    for name in ("certified", "abstention", "abstention-by-margin"):
        lines = [line for line in cig_audit.figure(runs[0], name).axes[0].lines if line.get_label()[0] != "_"]
        assert [line.get_linestyle() == "--" for line in lines] == ["projected" in line.get_label() for line in lines]
        assert sum(line.get_linestyle() == "--" for line in lines) == 2

    monkeypatch.setattr("reports.figures.drawing.figure", lambda chart: None)
    monkeypatch.setattr("reports.figures.drawing.encoded", lambda figure, form: b"")
    files = dict(export_files([read_run(runs[0])]))
    for name in ("estimates.csv", "figure-certified.csv", "figure-abstention.csv"):
        (tmp_path / name).write_bytes(files[name])
        assert pandas.read_csv(tmp_path / name)["projected"].any()
    assert "100,000 projected" in files["table-estimates.md"]

    assert max(row["n"] for row in content["certificates"]) == SMALL
    with pytest.raises(AssertionError):
        cig_audit.assert_gate(runs[0], k=1, radius=0.0, method="retrievalguard", min_certified_recall=0.8)
    cig_audit.assert_gate(runs[1], k=1, radius=0.0, method="retrievalguard", min_certified_recall=0.8)


@pytest.mark.parametrize(
    ("composer", "offset", "conditional"), [(None, "text", 0), (None, "query", 1), ("cig-frozen", "none", 1)]
)
def test_an_exported_estimate_says_whether_it_is_conditional(runs, composer, offset, conditional):
    run = read_run(runs[0])
    estimate = run.results[0].estimates[0].model_copy(update={"offset": offset})
    results = [run.results[0].model_copy(update={"estimates": (estimate,)})]
    (row,) = replace(run, settings=run.settings | {"composer": composer}, results=results).as_json()["estimates"]
    assert row["conditional"] == conditional
