"""Figures and tables as a paper needs them, and comparisons that say only what the queries bear out."""

import io
from dataclasses import replace
from math import sqrt

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image
from scipy import stats

import cig_audit
from cig_audit.store import read_run
from reports.details import comparisons, tables
from reports.figures import drawing, overlays
from reports.measures.numbers import Change
from reports.measures.views import views
from tests.support.handmade import STEP, result, run_of, upload
from tests.support.world import final, results, select

BOUNDS = ["text-margin", "retrievalguard"]


def all_views(*runs):
    return [view for run in runs for view in views(run)]


@pytest.mark.parametrize("name", ["certified", "abstention-by-margin", "steps", "gap", "bounds"])
def test_a_figure_fits_a_paper(run_folder, name):
    figure = cig_audit.figure(run_folder, name)
    assert figure.get_figwidth() == (3.25 if len(figure.axes) == 1 else 6.75)
    assert (len(figure.legends), [axes.get_legend() for axes in figure.axes if axes.get_legend()]) == (1, [])
    assert max(line.get_linewidth() for axes in figure.axes for line in axes.lines) <= 1.5
    assert {axes.get_xscale() for axes in figure.axes} == {"log" if "abstention" in name else "linear"}
    figure.savefig(file := io.BytesIO(), format="png")
    pixels = np.asarray(Image.open(file).convert("L"))
    assert pixels[[0, -1]].min() == pixels[:, [0, -1]].min() == 255  # nothing is cut off at an edge


def test_a_researcher_composes_methods_on_axes_of_their_own(run_folder):
    own = Figure()
    left, middle, right = own.subplots(1, 3)
    assert cig_audit.figure(run_folder, "certified", method=BOUNDS, ax=[left, middle]) is own
    labels = [text.get_text() for text in left.get_legend().get_texts() if "projected" not in text.get_text()]
    assert labels == ["certified, text-margin", "certified, retrievalguard", "plain, PGD", "smoothed, PGD", "text only"]
    cig_audit.figure(run_folder, "abstention", method=BOUNDS, ax=right)
    lines = {line.get_label(): line.get_color() for line in right.lines if "projected" not in line.get_label()}
    assert [*lines] == [f"offset {offset}, {each}" for offset in ("none", "query (conditional)") for each in BOUNDS]
    assert len({*lines.values()}) == 4
    with pytest.raises(ValueError, match=r"has 2 panels .* room for 3"):
        cig_audit.figure(run_folder, "certified", ax=[left, middle, right])


def test_paired_changes():
    before, after = [0.1, 0.4, 0.0, 0.3, 0.2], [0.2, 0.3, 0.0, 0.6, 0.4]
    change = Change.of_values(before, after)
    assert (change.low, change.high) == pytest.approx(stats.ttest_rel(after, before).confidence_interval())
    assert str(change) == "+0.1 (−0.096 to +0.3); 3 rose, 1 fell"
    # Agresti and Min: the Wald interval, after adding 1/2 to each cell of the table.
    flags = Change.of_flags([False] * 9 + [True] * 11, [True] * 9 + [False] + [True] * 10)
    rose, fell = 9.5 / 22, 1.5 / 22
    assert flags.high == pytest.approx(rose - fell + 1.959964 * sqrt((rose + fell - (rose - fell) ** 2) / 22))
    assert (flags.mean, flags.direction) == (0.4, 1)
    assert Change.of_flags([False] * 5, [True] * 5).direction == 0  # five heads in a row have a chance of 1 in 16


def test_the_offsets_are_paired_query_by_query(run_folder):
    content = results(run_folder)
    (row,) = select(tables.offsets(*views(read_run(run_folder))).records(), Method="text-margin")
    for field in ("margin", "radius"):
        none, query = ([r[field] for r in final(content, method="text-margin", offset=o)] for o in ("none", "query"))
        changes = [new - old for old, new in zip(none, query, strict=True)]
        cell = row[f"Change in {field}"].replace("−", "-")
        assert float(cell.split()[0]) == pytest.approx(sum(changes) / 4, rel=0.06)
        assert cell.endswith(f"{sum(c > 0 for c in changes)} rose, {sum(c < 0 for c in changes)} fell")


def test_a_comparison_says_which_run_is_better_on_the_shared_queries():
    first = run_of([result(f"q{i}", 0.3 * (i < 2)) for i in range(12)], "first")
    better = [result(f"q{i}", 0.3) for i in range(10)] + [result("q10", 0.3, text="another question")]
    runs = [first, run_of(better, "more", n=5000), run_of([result("q2", 0.3), result("q3", 0)], "few")]
    runs.append(replace(run_of(better, "void"), changed="it drifted"))
    rows = select(comparisons.differences(all_views(*runs)).records(), Measure="certified above 0, σ = 0.25")
    assert [(row["Run"], row["First run"], row["This run"], row["Better"]) for row in rows] == [
        ("more", "2 of 10", "10 of 10", "more"),
        ("few", "0 of 2", "1 of 2", "too close to tell"),
    ]
    assert [row["What differs"] for row in rows] == ["n 1000 → 5000", "nothing"]
    assert rows[0]["Change"].startswith("+80 points (")
    reversed_rows = comparisons.differences(all_views(runs[1], first)).records()
    assert select(reversed_rows, Measure="certified above 0, σ = 0.25")[0]["Better"] == "more"


@pytest.mark.parametrize(
    ("other", "broken"),
    [({"n": 5000}, "certified"), ({"alpha": 0.05}, "certified"), ({"attack_steps": 2}, "deployed, attacked")],
)
def test_a_trend_joins_only_like_with_like(other, broken):
    def run_at(day, **settings):
        one = result("q", 2 * STEP, covered=True, attacks=[upload("served")])
        facts = {"label": f"nightly-2026-12-2{day}", "started": f"2026-12-2{day}"}
        return run_of([one], f"run-{day}", facts, hardened="student", **settings)

    chart = overlays.trend(all_views(run_at(0), run_at(1, **other), run_at(2, model="newer")))
    lines = chart.panels[0].series
    assert [list(line.x) for line in lines if line.label.startswith(broken)] == [[0, 2], [1]]
    assert [list(line.x) for line in lines if not line.label.startswith(broken)] == [[0, 1, 2]] * 2
    assert "nightly-2026-12-20" in [label.get_text() for label in drawing.figure(chart).axes[0].get_xticklabels()]


def test_a_trend_does_not_join_two_noises():
    def run_at(day, sigma, radius):
        one = result("q", radius, covered=True)
        rows = [row.model_copy(update={"sigma": sigma}) for row in one.certificates]
        facts = {"label": str(day), "started": f"2026-12-2{day}"}
        return run_of([one.model_copy(update={"certificates": rows})], f"run-{day}", facts, sigma=[sigma])

    points = overlays.trend(all_views(run_at(0, 0.12, 0.1), run_at(1, 0.25, 2.0))).points()
    assert [(each["series"], each["y"]) for each in points if "certified" in each["series"]] == [
        ("certified at 1 step, σ = 0.12", 0),
        ("certified at 1 step, σ = 0.25", 1),
    ]


def test_a_comparison_with_a_frozen_pseudo_target_is_conditional_in_every_row():
    results = [result(f"q{i}", 0.3) for i in range(4)]
    runs = [run_of(results, "first"), run_of(results, "frozen", composer="cig-frozen")]
    measures = [row["Measure"] for row in comparisons.differences(all_views(*runs)).records()]
    assert measures[0] == "plain recall (conditional)"
    assert all("conditional" in measure for measure in measures)
