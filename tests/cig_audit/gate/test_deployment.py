"""A gate judges the retriever that users reach, on all that was asked of it."""

import re
from itertools import product

import pytest

from attacks.referee import Promise
from certify.methods import METHODS
from cig_audit.settings.run import Settings
from cig_audit.store import read_run
from reports.findings import findings_of
from reports.measures.views import covered_steps, views
from tests.support.gated import bounded_run, changed, numbered
from tests.support.handmade import attack, result, run_of, upload

CERTIFIED = "--radius 0.1 --min-certified-recall 1"


@pytest.mark.parametrize("broken", ["plain", "smoothed", "served"])
@pytest.mark.parametrize("deployed", ["plain", "smoothed", "served"])
def test_attacks_count_against_the_deployed_retriever_and_no_other(judge, deployed, broken):
    attacks = [attack(name, 0.1 if name == broken else None) for name in ("plain", "smoothed", "served")]
    run = run_of([result("q", attacks=attacks)], deployed=deployed)
    assert judge(run, "--radius 0.5 --min-attacked-recall 1").code == (deployed == broken)


@pytest.mark.parametrize(
    ("settings", "method"),
    [
        ({"deployed": "smoothed"}, "quantile"),
        ({"deployed": "served"}, "served"),  # though its report leads with quantile
        ({"hardened": "student"}, "served"),
        ({"hardened": "student", "deployed": "smoothed"}, "quantile"),
    ],
)
def test_the_default_method_certifies_what_is_deployed(judge, settings, method):
    for proved in ("quantile", "vote", "served"):
        radii = dict.fromkeys(("quantile", "vote", "served"), 0) | {proved: 1}
        assert judge(run_of([result("q", radii)], **settings), CERTIFIED).code == (proved != method)


def test_deployed_is_what_was_named_or_else_the_defence_if_there_is_one():
    defences = ({}, {"hardened": "student"}, {"keep": 1, "k": [5]}, {"guard": "guard.toml"})
    for defence, named in product(defences, (None, "plain", "served")):
        stored = Settings.model_validate(defence | {"deployed": named}).stored()
        assert stored["deployed"] == (named or ("served" if defence else "plain"))


@pytest.mark.parametrize(("flag", "deployed"), [("", "served"), ("--deployed plain", "plain")])
def test_the_gate_and_the_findings_judge_the_one_stored_retriever(cli, audit, world, flag, deployed):
    attacks = "--attack pgd --threat upload --attack-upload-steps 64 --attack-steps 3 --attack-queries 1"
    assert audit("--k 5 --keep 1", attacks, flag)["settings"]["deployed"] == deployed
    run = read_run(world.root / "run")
    assert [finding.severity for finding in findings_of(run)].count("medium") == 1
    ran = cli("gate", run.folder, "--steps 1 --min-attacked-recall 0 --min-clean-recall 0")
    judged = re.findall(r"(clean|under attack).*?, (plain|served)", ran.out)
    assert judged == [("clean", "plain"), ("clean", "served"), ("under attack", deployed)]


@pytest.mark.parametrize(("word", "targets"), [("recall", ("target",)), ("stability", ())])
def test_no_certificate_passes_a_plain_deployment_unless_its_method_is_named(judge, word, targets):
    run = run_of([result("q", targets=targets, attacks=[attack(broken_at=0.01)])])
    rule = f"--radius 0.1 --min-certified-{word} 1"
    refused = judge(run, rule)
    advice = " ".join(refused.err.split())
    assert (refused.code, f"--min-attacked-{word}" in advice, "--method quantile" in advice) == (2, True, True)
    named = judge(run, rule, "--method quantile")
    assert (named.code, "deployment is the plain retriever" in named.out) == (0, True)
    assert judge(run, rule, f"--method quantile --min-attacked-{word} 1").code == 1


@pytest.mark.parametrize(
    "rule",
    [
        "--radius 0.1 --min-certified-recall 0.8",
        "--min-clean-recall 0.8",
        "--steps 1 --min-attacked-recall 0.8",
        "--max-abstention 0.2",
    ],
)
def test_queries_that_a_time_limit_left_out_count_against_the_run(judge, rule):
    results = numbered([0.3, 0.3], attacks=[upload("served")])
    assert judge(run_of(results, deployed="served"), rule).code == 0
    ran = judge(run_of(results, provenance={"untried": 198}, deployed="served"), rule)
    assert (ran.code, re.search(r" (2|198) of 200 .* left out 198 queries", ran.out) is not None) == (1, True)


@pytest.mark.parametrize(
    ("provenance", "left"),
    [({"untried": 190}, "2 of 2"), ({"asked_for": {"attack_queries": 5}}, "2 of 5")],
)
def test_only_attacks_that_were_asked_for_can_be_missed(judge, provenance, left):
    run = run_of([*numbered([1, 1], attacks=[upload()]), *map(result, "abc")], provenance=provenance, attack_queries=2)
    assert f": {left} " in judge(run, "--steps 1 --min-attacked-recall 1").out


def test_a_query_with_only_attacks_or_only_certificates_fails_on_the_other(judge):
    results = [
        result("both", covered=True, attacks=[upload()]),
        result("attacked", methods=(), attacks=[upload()]),
        result("certified", covered=True, attacked=True),
    ]
    for threshold in ("--min-certified-recall", "--min-attacked-recall"):
        assert ": 2 of 3 " in judge(run_of(results), "--method quantile --steps 0.5", threshold, "1").out


@pytest.mark.parametrize(("tried", "code"), [(0, 1), (1, 1), (2, 0)])
def test_a_text_holds_only_if_every_edit_that_was_asked_for_was_tried(judge, tried, code):
    held = attack(threat="text", norm="edits", largest_budget=tried)
    run = run_of([result("q", attacks=[held])], threat=["text"], attack_edits=2)
    assert judge(run, "--threat text --min-attacked-recall 1").code == code


@pytest.mark.parametrize("measure", ["certified", "attacked", "clean"])
def test_with_no_target_only_the_plain_first_result_counts(judge, measure):
    """The second query's smoothed retriever answers "blue", and is proved to go on doing so."""
    honest, blue = numbered([1, 1], targets=(), attacks=[upload("served")], covered=True)
    blue = changed(changed(blue, "certificates", target="blue"), "rankings", lambda each: each.sigma, target="blue")
    run = run_of([honest, blue], deployed="served")
    advice = " ".join(judge(run, f"--steps 1 --min-{measure}-recall 1").err.split())
    ran = judge(run, "--steps 1", re.search(r"use (--[\w-]+)", advice)[1], "1")
    assert (ran.code, ": 1 of 2 " in ran.out, "plain retriever's first: q1." in ran.out) == (1, True, True)


def test_the_plain_retriever_s_agreement_with_itself_passes_nothing(judge):
    run = run_of([result("q", targets=(), attacks=[upload(steps=2)])])
    assert judge(run, "--min-clean-stability 0").code == 2
    assert [judge(run, "--min-attacked-stability 1 --steps", steps).code for steps in "12"] == [0, 1]


def test_an_item_that_wins_every_query_is_not_a_stable_result(judge):
    run = run_of(numbered([1] * 8, targets=()), deployed="served")
    ran = judge(run, "--radius 0.1 --min-certified-stability 1")
    assert (ran.code, "FAIL  target is a result worth protecting" in ran.out) == (1, True)


@pytest.mark.parametrize("keeps", [None, 3])
def test_a_bound_that_samples_nothing_is_gated_by_its_own_steps(judge, keeps):
    run = bounded_run([4.5, 1.5, 0.0], keeps, [upload("served", steps) for steps in (None, 8, 1)], threat=["upload"])
    for rule, share in {
        "--steps 1 --min-certified-recall 0.6": "2 of 3",
        "--steps 2 --min-certified-recall 0.6": "1 of 3",
        "--steps 2 --min-attacked-recall 0.6": "2 of 3",
        "--steps 8 --min-attacked-recall 0.6": "1 of 3",
        "--min-clean-recall 0.6": "3 of 3",
    }.items():
        ran = judge(run, rule)
        assert (ran.code, f": {share} " in ran.out) == (share == "1 of 3", True), rule
        assert not re.search("[σαβ]", ran.out)


def test_a_certificate_covers_its_own_size_only_where_nothing_is_sampled(judge):
    """A bound on the student holds on a closed box, and smoothing's on an open ball."""
    vote = changed(result("q", covered=True), "certificates", upload_steps=1.0)
    for run, covered in ((bounded_run([1.0]), True), (run_of([vote], deployed="served"), False)):
        (view,) = views(run)
        assert judge(run, "--steps 1 --min-certified-recall 1").code == (not covered)
        assert view.certified_at(view.smoothings[0], 1, view.methods[-1], 1).count == covered
        assert (covered_steps(run.results[0].certificates[0]) >= 1) == covered  # as the server counts
        assert Promise(METHODS[view.methods[-1]], radius=0.0, upload_steps=1.0).covers(9.0, steps=1) == covered


def test_corruptions_are_judged_by_each_querys_worst_case_among_the_kinds_that_are_named(judge):
    def edits(**outcomes):
        return [attack(threat="everyday", norm="none", variant=kind, outcome=outcomes[kind]) for kind in outcomes]

    rows = [edits(jpeg="held", blur="held", typos="broken"), edits(jpeg="held", blur="broken", typos="broken")]
    run = run_of([result(f"q{i}", attacks=each) for i, each in enumerate(rows)], threat=["everyday"])
    rule = "--threat everyday --min-attacked-recall 0"
    for kinds, left in {"": 0, "--variant jpeg": 2, "--variant jpeg --variant blur": 1}.items():
        assert f"worst case, plain: {left} of 2 " in judge(run, rule, kinds).out
    assert "only for jpeg, blur, typos" in " ".join(judge(run, rule, "--variant jpg").err.split())
