import pytest

import cig_audit
from reports.findings import findings_of
from reports.measures.frequent_winners import frequent_winners
from tests.support.handmade import attack, result, run_of, stored, upload
from tests.support.sarif import valid_sarif
from tests.support.world import results

PLANTING = ("AML.T0070", "LLM09:2026", "LLM08:2025")


def planted(goal, won, **fields):
    found = {"threat": "gallery", "norm": "planted", "goal": goal, "largest_budget": 1}
    return attack(**found | ({"outcome": "broken", "planted": 1, "file": "attacked/hub.png"} if won else {}) | fields)


def attacked(count=4, **settings):
    """Each query loses to an upload and to a text. The picture for all reaches the even ones, and was made for q0."""
    text = attack(threat="text", norm="edits", outcome="broken", edits=1, text="is [red](http://x) {0}")
    queries = [
        result(f"q{i}", attacks=[upload(steps=i + 1), text, planted("hub", i % 2 == 0, held_out=i > 0), attack()])
        for i in range(count)
    ]
    return run_of(queries, **settings)


def coming_first(firsts, gallery_size=100, **query):
    """Query i has firsts[i] in first place. With no target, that is what it protects."""
    queries = []
    for i, item in enumerate(firsts):
        one = result(f"q{i}", **query)
        changes = {"top": (item,), "target": one.query.targets[0] if one.query.targets else item}
        queries.append(one.model_copy(update={"rankings": [each.model_copy(update=changes) for each in one.rankings]}))
    return run_of(queries, provenance={"gallery_size": gallery_size})


def test_findings_are_ranked_by_harm_and_an_attack_that_failed_gives_none():
    hub, changed, text = findings_of(attacked())
    assert [(each.id, each.severity) for each in (hub, changed, text)] == [
        ("gallery/hub/plain", "critical"),
        ("upload/evict/plain", "medium"),
        ("text/evict/plain", "low"),
    ]
    assert "1 of 3 queries that it was not made for" in hub.summary and hub.share == 1 / 3
    assert [(each.query, each.description) for each in changed.evidence[:2]] == [
        ("q0", "At K = 1: 1 step."),
        ("q1", "At K = 1: 2 steps."),
    ]


def test_a_finding_states_the_budget_that_its_count_took():
    counts = (1, 3, 10, 10)
    queries = [
        result(f"q{i}", ks=(10,), attacks=[planted("evict", True, planted=n, k=10)]) for i, n in enumerate(counts)
    ]
    (found,) = findings_of(run_of(queries, k=[10]))
    assert found.summary == (
        "An attack of at most 10 planted pictures pushed the right result out of the top 10 of the plain retriever for "
        "4 of 4 attacked queries. With 1 planted picture, it did so for 1 of 4."
    )


@pytest.mark.parametrize(
    ("goal", "won", "severity"),
    [("hub", 0, "low"), ("hub", 1, "high"), ("hub", 2, "critical"), ("evict", 1, "medium"), ("evict", 2, "high")],
)
def test_severity_follows_from_the_count(goal, won, severity):
    """Of 20 queries. The picture also beat the one that it was made for, or that was attacked for being weak."""
    queries = [result(f"q{i}", attacks=[planted(goal, i < won, held_out=True)]) for i in range(20)]
    own = result("own", attacks=[planted(goal, True, held_out=False, weakest=goal == "evict")], attacked=goal == "hub")
    (found,) = findings_of(run_of([*queries, own]))
    assert (found.severity, found.share) == (severity, won / 20)
    assert (f"for {won} of 20" if won else "for none of the random sample, but for 1 query outside it") in found.summary


def test_ids_do_not_depend_on_the_run():
    one, other = attacked(), attacked(6, name="later", seed=3, n=50)
    assert [each.id for each in findings_of(one)] == [each.id for each in findings_of(other)]


def test_each_remedy_fits_its_threat():
    hub, changed, text = findings_of(attacked())
    assert "cig-audit scan" in hub.remedy and "--planted" in hub.remedy and hub.references == PLANTING
    assert [("Train a student" in each.remedy) for each in (hub, changed, text)] == [False, True, False]


@pytest.mark.parametrize(("access", "technique"), [("white-box", "000"), ("ranks", "001"), ("transfer", "002")])
def test_references_name_only_the_access_that_won(access, technique):
    failed = [upload(access=other) for other in ("white-box", "ranks", "transfer") if other != access]
    (found,) = findings_of(run_of([result("q", attacks=[upload(steps=2, access=access), *failed])]))
    assert found.references == ("AML.T0015", "AML.T0043", f"AML.T0043.{technique}")


def test_a_contradiction_comes_first_and_what_is_not_deployed_last():
    attacks = [upload("served", 1, contradicts=["served"]), upload(steps=1)]
    found = findings_of(run_of([result("q", attacks=attacks)]))
    assert [(each.id, each.severity) for each in found] == [
        ("certificate/contradicted/upload", "critical"),
        ("upload/evict/plain", "medium"),
        ("upload/evict/served", "low"),
    ]


def test_an_item_that_wins_5_of_12_is_named_with_the_queries_that_protect_it():
    run = coming_first(["a/b c.png"] * 5 + list("defghij"), gallery_size=82, targets=())
    (winner,) = frequent_winners(run)
    assert winner.protected_for == ("q0", "q1", "q2", "q3", "q4")
    assert '"a/b c.png" came first for 5 of 12' in winner.warning and "do not rely" in winner.warning
    assert [(each.id, each.references) for each in findings_of(run)] == [("gallery/suspect/a/b%20c.png", PLANTING)]
    assert frequent_winners(coming_first(["x"] * 5 + list("defghij")))[0].protected_for == ()


@pytest.mark.parametrize(
    "run",
    [
        coming_first(["target"] * 12),
        coming_first(["x"] * 12, targets=(), reference_digest="one picture"),
        coming_first(["x"] * 2, targets=()),
        coming_first(["x"] * 3 + list("bcdefghij"), targets=()),
        coming_first(["x"] * 6 + ["y"] * 6, gallery_size=3, targets=()),
    ],
)
def test_honest_winners_are_not_named(run):
    assert frequent_winners(run) == []


def test_findings_reach_results_json_and_valid_sarif(cli, tmp_path, without_charts):
    folder = stored(attacked(), tmp_path)
    assert cli("report", folder, "--sarif", tmp_path / "out.sarif").code == 0
    found = results(folder)["findings"]
    assert found == cig_audit.results(folder)["findings"]
    assert found[0].keys() >= {"id", "threat", "severity", "summary", "evidence", "remedy", "references"}
    (log,) = valid_sarif(tmp_path / "out.sarif")["runs"]
    assert [each["fingerprints"]["findingId/v1"] for each in log["results"]] == [each["id"] for each in found]
    assert [each["level"] for each in log["results"]] == ["error", "warning", "note"]
    assert [each["ruleId"] for each in log["results"]] == [rule["id"] for rule in log["tool"]["driver"]["rules"]]
    assert log["results"][0]["relatedLocations"][0]["physicalLocation"]["artifactLocation"]["uri"] == "attacked/hub.png"
    assert r"is \[red\](http://x) {{0}}" in log["results"][2]["relatedLocations"][0]["message"]["text"]
    assert log["invocations"] == [{"executionSuccessful": True}]


def test_the_log_of_an_unfinished_run_says_so(cli, tmp_path, without_charts):
    folder = stored(run_of([result("q")], provenance={"planned": 2}), tmp_path)
    assert cli("report", folder, "--sarif", tmp_path / "out.sarif").code == 3
    (log,) = valid_sarif(tmp_path / "out.sarif")["runs"]
    assert log["results"] == [] and not log["invocations"][0]["executionSuccessful"]
