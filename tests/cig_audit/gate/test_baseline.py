"""What a baseline compares beside certificates, and when two runs that differ can still be paired."""

import json
from dataclasses import replace

import pytest

from cig_audit.settings.run import AttackSettings
from reports.records import Run
from tests.support.gated import bounded_run, changed, numbered
from tests.support.handmade import attack, result, run_of, stored, upload


def attacked(lost, queries=8, retriever="plain", **settings):
    """The first `lost` queries fall to one step."""
    methods = {} if settings.get("certify", True) else {"methods": ()}
    rows = [[upload(retriever, 1 if i < lost else None)] for i in range(queries)]
    results = [result(f"q{i}", 1, attacks=rows[i], covered=retriever != "plain", **methods) for i in range(queries)]
    return run_of(results, **{"deployed": retriever, "threat": ["upload"]} | settings)


def unattacked(run, count=8):
    """Without the attacks on its first queries."""
    bare = [
        each.model_copy(update={"attacks": (), "query": each.query.model_copy(update={"attacked": False})})
        for each in run.results[:count]
    ]
    return replace(run, results=bare + run.results[count:])


@pytest.mark.parametrize("settings", [{}, {"certify": False}, {"retriever": "served"}])
@pytest.mark.parametrize(("lost", "code"), [(0, 0), (4, 0), (5, 1)])  # p = 1/16 and 1/32
def test_attacks_are_compared(judge, settings, lost, code):
    ran = judge(attacked(lost, **settings), "--steps 1", baseline=attacked(0, **settings))
    assert (ran.code, f"{lost} got worse" in ran.out, "under attack at 1 step" in ran.out) == (code, True, True)


def test_a_plain_retriever_that_no_attack_spared_can_still_get_worse(judge):
    baseline = attacked(8, certify=False)
    wrong = replace(baseline, results=[changed(each, "rankings", rank=20) for each in baseline.results])
    assert [judge(run, "--steps 1", baseline=baseline).code for run in (baseline, wrong)] == [0, 1]


def test_a_threat_with_no_size_is_compared(judge):
    before, after = (
        run_of(numbered([1] * 5, attacks=[attack(threat="text", norm="edits", **outcome)]), threat=["text"])
        for outcome in ({}, {"broken_at": 0, "edits": 1})
    )
    assert [judge(run, "--threat text", baseline=before).code for run in (before, after)] == [0, 1]


@pytest.mark.parametrize(
    ("weaken", "said"),
    [
        (lambda run: unattacked(run), "met the threat upload"),
        (lambda run: unattacked(run, 2), "only the baseline attacked the queries q0, q1"),
        (lambda run: replace(run, settings=run.settings | {"attack_steps": 2}), "is now only 2"),
        (lambda run: replace(run, settings=run.settings | {"ranks_only": False}), "with --ranks-only"),
    ],
)
@pytest.mark.parametrize(("retriever", "code"), [("plain", 2), ("served", 0)])
def test_weaker_attacks_are_refused_unless_a_proof_stands_in(judge, weaken, said, retriever, code):
    baseline = attacked(0, retriever=retriever, ranks_only=True)
    ran = judge(weaken(baseline), "--steps 1", baseline=baseline)
    assert (ran.code, said in " ".join((ran.out + ran.err).split())) == (code, True)


WEAK_AND_STRONG = {
    "attack": ("pgd", "minimal"),
    "attack_radius": ([1.0], [0.5, 1.0]),
    "attack_linf": ([1.0], [1.0, 2.0]),
    "attack_upload_steps": (4, 16),
    "attack_edits": (1, 2),
    "attack_planted": (1, None),  # which means K
    "attack_steps": (5, 20),
    "attack_draws": (2, 8),
    "attack_samples": (32, None),
    "attack_requests": (10, 1000),
    "ranks_only": (False, True),
    "transfer_from": (None, "demo"),
    "attack_with": ([], ["mine.py:attack"]),
}


def test_in_every_setting_weaker_attacks_are_not_paired_and_stronger_ones_are(judge):
    """The others only choose what is attacked, which the records themselves show."""
    choosing = {"threat", "attack_retriever", "attack_queries", "attack_weakest", "promote"}
    for key in AttackSettings.model_fields.keys() - choosing:
        results = numbered([1] * 5, ks=(5,), attacks=[upload(k=5)])
        weak, strong = (run_of(results, k=[5], **{key: value}) for value in WEAK_AND_STRONG[key])
        refused = judge(weak, "--steps 1", baseline=strong)
        assert (refused.code, key.replace("_", "-") in refused.err) == (2, True), key
        assert judge(strong, "--steps 1", baseline=weak).code == 0, key


def test_fewer_kinds_of_change_or_a_smaller_budget_at_the_rules_size_are_weaker_attacks(judge):
    both, one = (run_of(numbered([1], attacks=[upload(variant=each) for each in kinds])) for kinds in ("ab", "a"))
    assert [judge(now, "--steps 1", baseline=then).code for now, then in ((one, both), (both, one))] == [2, 0]
    coarse, fine = (run_of(numbered([1], attacks=[attack()]), provenance={"budgets": b}) for b in ([2], [1, 2]))
    assert [judge(now, "--radius 1", baseline=then).code for now, then in ((fine, coarse), (coarse, fine))] == [2, 0]


@pytest.mark.parametrize("outcome", ["not-run", "no-gradient"])
@pytest.mark.parametrize("others", [[], [upload(outcome="already")]])
def test_a_retriever_that_lost_its_gradients_fails_and_the_first_line_says_why(judge, tmp_path, outcome, others):
    def run(row):
        return run_of([*numbered([1] * 6, attacks=[row]), result("wrong", attacks=others or [row])])

    blind = run(upload(outcome=outcome, note="the retriever has no gradients"))
    for rule, baseline in (("--min-attacked-recall 0.5", None), ("", run(upload()))):
        ran = judge(blind, "--steps 1", rule, "--markdown", tmp_path / "gate.md", baseline=baseline)
        assert (ran.code, "6 got worse" in ran.out, "7 got worse" in ran.out) == (1, False, False)
        assert ran.out.startswith("FAIL  the retriever could not be attacked: ")
        assert "\n\n- The retriever could not be attacked." in (tmp_path / "gate.md").read_text()


def test_what_a_time_limit_left_out_is_lost_and_makes_no_baseline(judge):
    whole, cut = attacked(0), attacked(0, queries=2, provenance={"untried": 6})
    ran = judge(cut, "--steps 1", baseline=whole)
    assert (ran.code, "6 got worse" in ran.out) == (1, True)
    assert judge(cut, "--steps 1", baseline=cut).code == 3


def test_going_back_to_a_plain_deployment_loses_every_certificate(judge):
    results = numbered([1] * 3)
    ran = judge(run_of(results), "--radius 0.1", baseline=run_of(results, deployed="served"))
    assert (ran.code, "nothing was certified" in ran.out) == (1, True)


def test_a_vote_is_compared_with_a_bound_and_alpha_only_where_there_is_one(judge):
    vote = run_of(numbered([1] * 5, covered=True), hardened="student")
    for steps, code in ((2, 0), (0.5, 1)):
        for baseline in (vote, bounded_run([2] * 5)):
            ran = judge(bounded_run([steps] * 5, alpha=0.5, beta=0.5), "--steps 1", baseline=baseline)
            assert (ran.code, "α" in ran.out) == (code, False)


def test_other_galleries_are_compared_when_asked_and_their_items_named(judge, monkeypatch, tmp_path):
    ids = {"old": ["target", "gone", "twin"], "new": ["target", "fresh", "fresher"]}
    monkeypatch.setattr(Run, "gallery_ids", lambda run: ids[run.name])
    others = [result("retired", targets=("gone",)), result("two", targets=("target", "twin"))]
    baseline = run_of([*numbered([1] * 5), *others], "old", deployed="served")
    grown = {"gallery_size": 101, "gallery_digest": "other"}

    def now(radius, dropped=0):
        results = [*numbered([radius] * 5), result("two"), result("novel", targets=("fresh",))]
        return run_of(results[dropped:], "new", grown, deployed="served")

    refused = judge(now(1), "--radius 0.1", baseline=baseline)
    assert (refused.code, "--allow-other-gallery" in refused.err) == (2, True)
    rule = ["--radius", "0.1", "--allow-other-gallery", "--json", tmp_path / "gate.json"]
    ran = judge(now(1), rule, baseline=baseline)
    said = ("gained 2 items: fresh, fresher.", "lost 2 items: gone, twin.", "left out: retired.")
    assert (ran.code, [each in ran.out for each in said]) == (0, [True] * 3)
    change = json.loads((tmp_path / "gate.json").read_text())["checks"][0]["change"]
    assert (change["added"], change["removed"], change["before"]["total"]) == (
        ["fresh", "fresher"],
        ["gone", "twin"],
        6,
    )
    assert judge(now(0), rule, baseline=baseline).code == 1
    assert judge(now(1, dropped=1), rule, baseline=baseline).code == 2  # its items are still there


def test_a_baseline_joins_those_rules_of_a_file_that_have_a_size(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rules = "[[gate]]\nradius = 0.1\nmin-certified-recall = 0\n[[gate]]\nmin-clean-recall = 0.8\n"
    (tmp_path / "audit.toml").write_text(rules)
    radii = {"main": 1, "good": 1, "bad": 0}
    main, good, bad = (
        stored(run_of(numbered([r] * 5), name, deployed="served"), tmp_path) for name, r in radii.items()
    )
    for config in ("--config audit.toml", ""):
        assert [cli("gate", run, config, "--baseline", main).code for run in (good, bad)] == [0, 1]


@pytest.mark.parametrize("spelling", ["{run}", "{run}/../{run.name}", "{run.parent}/link"])
def test_a_run_is_not_its_own_baseline(cli, tmp_path, spelling):
    run = stored(attacked(8), tmp_path)
    (run.parent / "link").symlink_to(run)
    ran = cli("gate", run, "--steps 1 --baseline", spelling.format(run=run))
    assert (ran.code, "is its own baseline" in ran.err) == (2, True)
