"""Ways in which a gate could pass by accident, on runs whose every figure is known."""

import pytest

from cig_audit.store import Store
from tests.support.gated import changed, numbered
from tests.support.handmade import METHODS, STEP, MethodRecord, attack, result, run_of, stored, upload

RECALL = "--method quantile --radius 0.1 --min-certified-recall"


@pytest.mark.parametrize("rule", [f"{RECALL} 1", "--min-clean-recall 1"])
def test_rows_with_an_empty_target_are_named_and_fail_unless_accepted(judge, rule):
    run = run_of([result("whole"), result("merged-1", None, targets=()), result("merged-2", targets=())])
    ran = judge(run, rule)
    assert (ran.code, "whose target is empty: merged-1, merged-2" in ran.out) == (1, True)
    accepted = judge(run, rule, "--allow-missing-targets")
    assert (accepted.code, "merged-1, merged-2" in accepted.out) == (0, True)
    assert judge(run, rule, "--method quantile --radius 0.1 --min-certified-stability 0.5").code == 0


@pytest.mark.parametrize(
    ("query", "code"),
    [
        ({"candidates": {"gallery": 6}}, 0),
        ({"candidates": {"gallery": 5}}, 2),
        ({"candidates": {"gallery": 6}, "targets": ("target", "twin")}, 2),
    ],
)
def test_a_k_that_leaves_no_room_to_be_wrong_is_refused(judge, query, code):
    run = run_of([result("q", 10, ks=(5,), **query)], k=[5])
    assert [judge(run, rule).code for rule in (f"{RECALL} 1", "--min-clean-recall 1")] == [code, code]


def test_single_queries_with_no_room_to_be_wrong_fail(judge):
    ran = judge(run_of([result("open"), result("narrow", candidates={"gallery": 1})]), RECALL, "1")
    assert (ran.code, "in its top 1: narrow." in ran.out) == (1, True)


def test_k_as_large_as_a_real_gallery(audit, world, cli):
    audit("--k 12")
    assert "gate on a smaller K" in cli("gate", world.root / "run", RECALL, "1").err


@pytest.mark.parametrize(
    ("query", "run", "said"),
    [
        ({"reference_digest": "easier"}, {}, "reference picture differs in the queries q0"),
        ({"text": "other"}, {}, "text differs in the queries q0"),
        ({"targets": ("target", "a")}, {}, "targets differ"),
        ({"excluded": ("rival",)}, {}, "excluded items differ"),
        ({}, {"provenance": {"gallery_size": 90}}, "had 100 items, and has 90"),
        (
            {},
            {"provenance": {"gallery_digest": "x", "hashes": {"gallery": "x", "queries": "q"}}},
            "gallery's pictures or ids differ",
        ),
        ({"reference_digest": ""}, {"provenance": {"hashes": {"gallery": "g", "queries": "x"}}}, "reference pictures"),
        ({}, {"provenance": {"smoothed_image_size": 32}}, "image sizes differ"),
        ({}, {"alpha": 0.2}, "looser 0.2"),
        ({}, {"beta": 0.4}, "looser 0.4"),
    ],
)
def test_a_baseline_that_was_asked_something_else_is_refused(judge, query, run, said):
    now = run_of(numbered([0.3], **query), **run)
    ran = judge(now, "--radius 0.1 --method served", baseline=run_of(numbered([0.3])))
    assert (ran.code, said in " ".join(ran.err.split())) == (2, True)


def test_another_model_seed_or_index_can_still_be_paired(judge):
    other = {"hashes": {"weights": "new", "gallery": "new vectors", "queries": "new order"}}
    assert judge(run_of(numbered([0.3]), provenance=other), "--radius 0.1", baseline=run_of(numbered([0.3]))).code == 0


@pytest.mark.parametrize("changed", ["ref-0.png", "gallery/item-11.png"])
def test_real_pictures_that_changed_under_the_same_ids(audit, world, cli, changed):
    audit("--k 1", out="old")
    (world.root / changed).write_bytes((world.root / "ref-11.png").read_bytes())
    audit("--k 1")
    ran = cli("gate", world.root / "run", "--radius 0.01 --baseline", world.root / "old")
    assert (ran.code, ("gallery" if "item" in changed else "reference picture") in ran.err) == (2, True)


def test_real_galleries_name_what_was_added_and_removed(audit, world, cli):
    audit("--k 1", out="old")
    (world.gallery / "item-11.png").rename(world.gallery / "new.png")
    audit("--k 1")
    ran = cli("gate", world.root / "run", "--radius 0.01 --allow-other-gallery --baseline", world.root / "old")
    assert (ran.code, "gained 1 item: new.png" in ran.out, "lost 1 item: item-11.png" in ran.out) == (0, True, True)


@pytest.mark.parametrize(
    ("before", "after", "code", "said"),
    [
        ([1, 1, 0, 0], [1, 1, 1, 1], 0, "but no query got worse"),
        ([0, 0, 0, 0], [1, 1, 1, 0], 0, "but no query got worse"),
        ([1, 1, 0, 0], [1, 0, 1, 1], 1, "any loss fails"),
        ([1] * 6 + [0] * 9, [0] + [1] * 14, 0, "gains must outnumber"),
        ([1] * 6 + [0], [0] * 6 + [1], 1, "gains must outnumber"),  # p = 8/128, though every query was lost
        ([1] * 9, [0] * 5 + [1] * 4, 1, "p = 0.0312"),
    ],
)
def test_a_baseline_with_few_certified_queries(judge, before, after, code, said):
    ran = judge(run_of(numbered(after)), "--radius 0.1", baseline=run_of(numbered(before)))
    assert (ran.code, said in ran.out) == (code, True)


def test_steps_count_an_uncovered_query_as_not_certified(judge):
    results = [result("two", 2 * STEP, covered=True), result("just", STEP, covered=True), result("unknown", 9)]
    rule = "--method served --steps 1 --min-certified-recall"
    ran = judge(run_of(results), rule, "0.33")
    assert (ran.code, "1 of 3" in ran.out, "not covered: unknown" in ran.out) == (0, True, True)
    assert judge(run_of(results), rule, "0.34").code == 1
    refused = judge(run_of(results[2:]), rule, "0")
    assert (refused.code, "the model's own resize rounds" in " ".join(refused.err.split())) == (2, True)
    assert judge(run_of(results), rule, "0 --radius 0.1").code == 2
    early = [run_of(results, stop_at_radius=stop, stop_method="served") for stop in (0.43, 0.44)]  # a step is 0.4347
    assert [judge(run, rule, "0").code for run in early] == [2, 0]


def test_a_hardened_run_is_judged_by_its_served_retriever(judge):
    radii = {"quantile": 1, "vote": 1, "served": None}
    run = run_of([result("a", radii, hits=8), result("b", radii, hits=4)], hardened="student")
    assert [judge(run, "--radius 0.1 --min-certified-recall 0.5", each).code for each in ("", "--method quantile")] == [
        1,
        0,
    ]
    # By real requests: the certificates say 0%, and the original model 100%.
    assert [judge(run, "--min-clean-recall", least).code for least in ("0.75", "0.76")] == [0, 1]


def test_queries_that_the_student_was_trained_on_fail_unless_accepted(judge):
    run = run_of([result("new"), result("seen", trained_on=True)], hardened="student")
    ran = judge(run, RECALL, "1")
    assert (ran.code, "flatters it: seen" in ran.out) == (1, True)
    assert judge(run, RECALL, "1 --allow-trained-on").code == 0


def test_a_run_without_certificates_fails_every_certified_threshold(judge):
    run = run_of([result("q", methods=())], certify=False)
    for rule in (f"{RECALL} 0", "--max-abstention 1", "--steps 1 --min-certified-recall 0"):
        ran = judge(run, rule)
        assert (ran.code, "nothing was certified" in ran.out) == (1, True)
    ran = judge(run, "--min-clean-recall 1")
    assert (ran.code, "Nothing is certified" in ran.out) == (0, True)
    assert judge(run_of([result("q")]), "--radius 0.1", baseline=run).code == 3


def test_the_methods_are_those_of_the_run(judge):
    methods = (*METHODS, MethodRecord(name="novel", certifies="mean", summary="New."))
    properties = {"methods": [each.name for each in methods], "method_properties": methods}
    run = run_of([result("q", methods=methods)], provenance=properties)
    assert judge(run, RECALL, "1 --method novel").code == 0
    assert "only for quantile, vote, served, novel" in " ".join(
        judge(run, "--min-clean-recall 0 --method x").err.split()
    )


def test_a_retriever_that_changed_in_mid_run_voids_the_gate(cli, tmp_path):
    folder = stored(run := run_of(numbered([0.3, 0.3])), tmp_path)
    Store(folder).void([run.results[1].query], "taken back", "it answered differently at the end")
    ran = cli("gate", folder, RECALL, "0")
    assert (ran.code, "it answered differently at the end" in ran.out) == (3, True)


def test_attacked_recall_is_of_the_named_threat_and_of_all_its_variants(judge):
    text = {"threat": "text", "norm": "edits", "largest_budget": 2}
    results = [
        result("strong", attacks=[upload(), upload(variant="jpeg"), attack(**text)]),
        result("by-jpeg", attacks=[upload(steps=4), upload(steps=2, variant="jpeg"), attack(**text)]),
        result("by-text", attacks=[upload(), upload(variant="jpeg"), attack(broken_at=0, edits=2, **text)]),
        result("blind", attacks=[upload(outcome="no-gradient", bad_gradient=True), attack(**text)]),
        result("weakest", attacks=[upload(steps=1, weakest=True)], attacked=False),
    ]
    run = run_of(results, threat=["upload", "text"])
    for flags, left in {
        "--threat upload --steps 1": "3 of 4",
        "--threat upload --steps 1.5": "2 of 4",  # judged at 2
        "--steps 16": "2 of 4",
        "--threat text": "within 2 edits, plain: 3 of 4",
    }.items():
        ran = judge(run, "--min-attacked-recall 0.75", flags)
        assert (ran.code, left in ran.out) == (0 if "3 of" in left else 1, True), flags
    for flags in ("--threat upload", "--threat upload --radius 1", "--steps 17", "--threat gallery", "--threat txt"):
        assert judge(run, "--min-attacked-recall 0", flags).code == 2, flags
    assert judge(run, RECALL, "0 --threat text").code == 2


def test_attacked_recall_of_a_served_deployment_is_the_served_retriever_s(judge):
    rule = "--steps 1 --min-attacked-recall 1"
    both = [result("q", attacks=[upload(), upload("served", 1)])]
    assert [judge(run_of(both, deployed=deployed), rule).code for deployed in ("plain", "served")] == [0, 1]
    ran = judge(run_of([result("q", attacks=[upload()])], deployed="served"), rule)
    assert (ran.code, "No such attack ran on the served retriever" in ran.out) == (1, True)


def test_a_broken_retriever_fails_against_a_baseline_that_had_no_certificate_to_lose(judge):
    baseline = run_of(numbered([0.3] * 8), deployed="served")
    broken = run_of(numbered([None] * 8, hits=0), deployed="served")
    assert judge(baseline, "--radius 1", baseline=baseline).code == 0
    ran = judge(broken, "--radius 1", baseline=baseline)
    assert (ran.code, "8 got worse" in ran.out) == (1, True), ran.out


def test_the_smoothed_retrievers_certificates_do_not_excuse_a_broken_plain_deployment(judge):
    results = numbered([0.3] * 8)
    wrong = [changed(each, "rankings", lambda record: record.sigma is None, rank=50) for each in results]
    assert judge(run_of(wrong), "--radius 0.1", baseline=run_of(results)).code == 1
    assert "for which that proves nothing" in judge(run_of(results), "--max-abstention 1").out
