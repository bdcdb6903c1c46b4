import csv

import pytest
from scipy.stats import ttest_rel

from reports.export import as_csv
from reports.part import parts
from tests.support.handmade import attack, result, run_of, stored


def change(variant, strength, kept, words=None, **more):
    fields = {"threat": "everyday", "norm": "none", "access": "none", "largest_budget": 0, "variant": variant}
    fields |= {"strength": strength, "description": words or f"{variant} at {strength}%"}
    return attack(**fields | more, outcome="held" if kept else "broken")


def corrupted(paraphrase="in other words", more=(), **settings):
    """Query i withstands i of three blurs. All withstand mirroring. Only q3 has paraphrases, and loses one of two."""
    queries = []
    for i in range(4):
        rows = [change("blur", strength, i > place) for place, strength in enumerate((0.25, 1, 2))]
        rows += [change("mirror", 1, True, "mirrored"), *more]
        if i == 3:
            rows += [change("paraphrase", None, kept, "a paraphrase", text=paraphrase * (1 + kept)) for kept in (0, 1)]
        queries.append(result(f"q{i}", methods=(), attacks=rows))
    return run_of(queries, certify=False, threat=["everyday"], **settings)


def test_the_table_its_numbers_the_chart_and_the_headline_agree_with_a_count_by_hand():
    (part,) = parts(corrupted())
    table = part.threats["everyday"]
    assert [row[:6] for row in table.rows] == [
        ["Plain retriever, first place: clean", "–", "–", "–", "100%", "4"],
        ["Blur at 0.25 / 1 / 2%", "75%", "50%", "25%", "50%", "4"],
        ["Mirrored", "–", "–", "–", "100%", "4"],
        ["A paraphrase", "–", "–", "–", "50%", "1"],
        ["Mean", "75%", "50%", "25%", "70.8%", "4"],
        ["Worst case", "–", "–", "–", "0%", "4"],
    ]
    exported = csv.DictReader(as_csv(table.records()).decode("utf-8-sig").splitlines())
    rows = {(row["kind"], row["severity"]): row for row in exported}
    assert [float(rows["blur", "3"][column]) for column in ("strength", "share", "change")] == [2, 0.25, -0.75]
    paired = ttest_rel([1 / 2, 2 / 3, 5 / 6, 5 / 6], [1] * 4).confidence_interval()
    assert [float(rows["mean", ""][end]) for end in ("change_low", "change_high")] == pytest.approx(list(paired))
    points = {(point["x"], point["series"]): point["y"] for point in part.charts["corruptions"].points()}
    assert (points["blur", "severity 1"], points["blur", "severity 3"]) == (-25, -75)
    assert "70.8% of 4 queries right in first place on average, and 0% in each" in part.verdict.headline


@pytest.mark.parametrize(
    ("baseline", "run", "code"),
    [
        ({}, {}, 0),
        ({}, {"paraphrase": "an easier one"}, 2),
        ({}, {"more": [change("noise", 5, True)]}, 2),
        ({"more": [change("noise", 5, True)]}, {}, 2),
    ],
)
def test_a_baseline_pairs_only_the_same_changes(cli, tmp_path, baseline, run, code):
    earlier, later = stored(corrupted(**baseline), tmp_path / "a"), stored(corrupted(**run), tmp_path / "b")
    assert cli("gate", later, "--threat everyday --baseline", earlier).code == code
