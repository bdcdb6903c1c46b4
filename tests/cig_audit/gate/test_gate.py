import json
import shutil
from math import comb
from xml.etree import ElementTree

import pytest

import cig_audit
from cig_core.demo import FILES
from reports.measures.numbers import Paired
from tests.support.world import ROOT, final, results, save

WEAKENED = """
import sys
sys.path.append({examples!r})
from own_retriever import SumRetriever

class Weakened(SumRetriever):
    def text_vector(self, text):
        return super().text_vector("is red" if text in {deaf} else text)

def make():
    return Weakened({model!r})
"""


@pytest.fixture
def gate(cli, world):
    return lambda flags, *more: cli("gate", world.root / "run", flags, *more)


@pytest.fixture
def three_of_four(audit, world):
    world.ask(*(f"q{i},ref-{i}.png,,item-0{i}" for i in range(3)), "wrong,ref-3.png,,item-09")
    return lambda *flags, **options: audit("--sigma 0.1 --k 1", *flags, **options)


def test_a_weakened_demo_retriever_turns_the_gate_red(cli, tmp_path):
    deaf = ["is blue", "is green", "is white", "is plain", "is striped", "is ribbed", "is checked"]
    (tmp_path / "weak.py").write_text(
        WEAKENED.format(examples=str(ROOT / "examples"), deaf=deaf, model=f"local-dir:{FILES / 'clip'}")
    )
    common = [
        "--gallery",
        FILES / "gallery",
        "--queries",
        FILES / "queries.csv",
        *"--subset 30 --n 200 --k 1 --attack none".split(),
    ]
    assert cli("run --model demo", common, "--out", tmp_path / "base").code == 0
    assert cli("run --retriever", [f"{tmp_path / 'weak.py'}:make"], common, "--out", tmp_path / "weak").code == 0
    rule = ["--method", "quantile", "--radius", "0.05", "--baseline", tmp_path / "base"]
    same = shutil.copytree(tmp_path / "base", tmp_path / "same")
    assert cli("gate", same, rule, "--min-certified-recall 0.4").code == 0
    ran = cli("gate", tmp_path / "weak", rule, "--min-certified-recall 0.4 --json", tmp_path / "gate.json")
    base = results(tmp_path / "base")
    unheard = {query["id"] for query in base["queries"] if query["text"] in deaf}
    expected = unheard & {row["query"] for row in final(base, method="quantile") if row["radius"] >= 0.05}
    share, paired = json.loads((tmp_path / "gate.json").read_text())["checks"]
    assert (ran.code, share["passed"], paired["passed"], set(paired["queries"])) == (1, False, False, expected)
    assert all(name in ran.out for name in expected)
    assert "smallest drop it could have detected is 5 queries" in ran.out


@pytest.mark.parametrize(("worse", "better", "detectable"), [(5, 0, 5), (4, 0, 5), (7, 1, 6), (2, 2, 7), (0, 0, 5)])
def test_mcnemar(worse, better, detectable):
    flags = [(True, False)] * worse + [(False, True)] * better + [(True, True)] * 20
    test = Paired(*({str(i): pair[side] for i, pair in enumerate(flags)} for side in (0, 1)), 0.05)
    changed = worse + better
    assert test.p == pytest.approx(sum(comb(changed, i) for i in range(worse, changed + 1)) / 2**changed)
    assert (len(test.worse), test.detectable) == (worse, detectable)


def test_thresholds(three_of_four, gate):
    three_of_four("--attack pgd --attack-radius 0.05 --attack-radius 3")
    for flags, code in {
        "--radius 0.05 --min-certified-recall 0.75": 0,
        "--radius 0.05 --min-certified-recall 0.76": 1,
        "--radius 0 --min-certified-recall 0.76": 1,  # a miss is not certified at radius 0
        "--radius 5 --min-certified-recall 0.01": 1,
        "--radius 0.05 --min-certified-recall 0.19 --lower-limit": 0,  # 4p³ − 3p⁴ = 0.025 at p = 0.194
        "--radius 0.05 --min-certified-recall 0.2 --lower-limit": 1,
        "--max-abstention 0": 0,
        "--max-abstention 0.7 --lower-limit": 1,  # (1 − p)³ = 0.025 at p = 0.708
        "--min-clean-recall 0.75": 0,
        "--min-clean-recall 0.8": 1,
        "--radius 0.05 --min-attacked-recall 0.75": 0,
        "--radius 0.06 --min-attacked-recall 0.25": 1,  # judged at the next budget up
        "--radius 4 --min-attacked-recall 0": 2,
        "--radius 0.05 --min-certified-recall 75": 2,
        "--radius nan --min-certified-recall 0": 2,
        "--min-certified-recall 0.5": 2,
        "--radius 0.05": 2,
        "--radius 0.05 --min-certified-recall 0 --k 7": 2,
        "--radius 0.05 --min-certified-stability 0": 2,
    }.items():
        assert gate(flags, "--method quantile").code == code, flags


def test_ambiguous_or_conditional_results_never_pass(three_of_four, gate):
    three_of_four("--sigma 0.2 --offset none --offset query --offset-steps 2", retriever="with_text")
    rule = "--method quantile --radius 0 --min-certified-recall 0"
    assert "choose one with --sigma" in gate(rule).err
    assert "choose one with --offset" in gate(rule, "--sigma 0.1").err
    assert gate(rule, "--sigma 0.1 --offset none").code == 0
    assert gate(rule, "--sigma 0.1 --offset query").code == 1
    allowed = gate(rule, "--sigma 0.1 --offset query --allow-conditional")
    assert (allowed.code, "(conditional)" in allowed.out) == (0, True)


def test_the_method_of_an_early_stop_must_be_named(three_of_four, gate):
    three_of_four("--deployed smoothed --stop-at-radius 0.05 --stop-method vote")
    assert [
        gate("--radius 0.05 --min-certified-recall 0.5", method).code
        for method in ("", "--method quantile", "--method vote")
    ] == [2, 2, 0]


def test_stability_is_not_recall(audit, world, gate):
    world.ask("ref-0.png", "ref-1.png", header="reference")
    audit("--k 1 --deployed smoothed")
    assert gate("--radius 0.01 --min-certified-recall 0").code == 2
    assert gate("--radius 0.01 --min-certified-stability 1").code == 0
    assert "recall" not in (world.root / "run" / "report.html").read_text().lower()


def test_abstention_counts_queries_with_no_target_too(audit, world, gate):
    save([[[128] * 3]], world.root / "grey.png")
    world.ask("clear,ref-0.png,,item-00", "vague,grey.png,,")
    audit("--k 1 --sigma 0.05")
    ran = gate("--max-abstention 0")
    assert (ran.code, ran.out.count("PASS"), "no target" in ran.out) == (1, 1, True)


def test_a_baseline_must_be_comparable_and_able_to_show_a_drop(audit, world, gate):
    audit("--k 1")
    audit("--k 1 --subset 3", out="fewer")
    assert "cannot be paired" in gate("--radius 0.01 --baseline", world.root / "fewer").err
    ran = gate("--radius 0.01 --baseline", shutil.copytree(world.root / "run", world.root / "same"))
    assert (ran.code, "but no query got worse" in ran.out) == (0, True)


def test_rules_from_a_file_and_the_three_outputs(three_of_four, gate, world):
    three_of_four("--deployed smoothed")
    (config := world.root / "audit.toml").write_text(
        "n = 5\n[[gate]]\nmin-clean-recall = 0.5\n[[gate]]\nradius = 0.05\nmin_certified_recall = 0.9\n"
    )
    files = [word for kind in ("junit", "markdown", "json") for word in (f"--{kind}", world.root / "out" / kind)]
    assert gate("--config", config, files).code == 1
    suite = ElementTree.parse(world.root / "out" / "junit").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    assert "| FAIL | certified recall" in (world.root / "out" / "markdown").read_text()
    assert [check["value"] for check in json.loads((world.root / "out" / "json").read_text())["checks"]] == [0.75, 0.75]
    assert gate("--min-certified-recall 0.7 --radius 0.05 --config", config, files).code == 0
    config.write_text("[[gate]]\nmin-clean-recal = 0.5\n")
    assert 'did you mean "min_clean_recall"' in gate("--config", config, files).err
    assert not json.loads((world.root / "out" / "json").read_text())["passed"]  # the green file does not linger


def test_the_assertion_for_pytest(three_of_four, world):
    three_of_four("--deployed smoothed")
    cig_audit.assert_gate(world.root / "run", k=1, radius=0.05, min_certified_recall=0.75)
    with pytest.raises(AssertionError, match="3 of 4"):
        cig_audit.assert_gate(world.root / "run", k=1, radius=0.05, min_certified_recall=0.8)
