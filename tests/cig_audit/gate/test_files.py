"""The files that CI reads."""

import json
from importlib.resources import files

import pytest
from lxml import etree

from reports.export.gate import Check, GateVerdict
from tests.support.handmade import result, run_of, stored

GREEN = "--method quantile --radius 0.1 --min-certified-recall 1"


@pytest.fixture
def outputs(tmp_path):
    return [f"--markdown={tmp_path / 'gate.md'}", "--junit", tmp_path / "gate.xml", "--json", tmp_path / "gate.json"]


@pytest.fixture
def run(cli, tmp_path, outputs):
    """A run that has just passed, and left three green files."""
    folder = stored(run_of([result("q")]), tmp_path)
    assert cli("gate", folder, GREEN, outputs).code == 0
    return folder


def red(folder):
    return [
        "gate failed" in (folder / "gate.md").read_text(),
        "<error" in (folder / "gate.xml").read_text(),
        not json.loads((folder / "gate.json").read_text())["passed"],
    ]


@pytest.mark.parametrize("mistake", ["--radius 0,1", "--radios 1", "second-run", "--k 7", "--config nowhere", "--k"])
def test_no_mistake_leaves_an_old_verdict(cli, run, outputs, tmp_path, mistake):
    assert cli("gate", run, GREEN, outputs, mistake).code == 2
    assert red(tmp_path) == [True] * 3


@pytest.mark.parametrize("fault", [ZeroDivisionError, KeyboardInterrupt])
def test_no_crash_leaves_an_old_verdict(cli, run, outputs, tmp_path, monkeypatch, fault):
    def crash(*_):
        raise fault

    monkeypatch.setattr("cig_audit.cli.commands.judge", crash)
    assert cli("gate", run, GREEN, outputs).code not in (0, 1)
    assert red(tmp_path) == [True] * 3


def test_one_unwritable_file_does_not_spare_the_others(cli, run, outputs, tmp_path):
    assert cli("gate", run, GREEN, outputs, "--junit", tmp_path).code == 3
    assert red(tmp_path) == [True, False, True]


def test_help_changes_no_file(cli, run, outputs, tmp_path):
    assert cli("gate", outputs, "--help").code == 0
    assert red(tmp_path) == [False] * 3


def test_junit_follows_the_published_schema():
    schema = etree.XMLSchema(file=str(files("pyEDAA.Reports.Resources") / "PyTest-JUnit.xsd"))
    checks = [Check("a", True, "fine"), Check("b", False, "\x07<low>"), Check("c", False, "void", voids_run=True)]
    document = etree.fromstring(GateVerdict("run", checks, ["a note"]).as_junit())
    schema.assertValid(document)
    case = document.find(".//failure").getparent()
    case[:] = reversed(case)
    assert not schema.validate(document)  # so the schema does hold the order


def test_the_markdown_leads_with_what_changed(cli, tmp_path):
    before = stored(run_of([result(f"q{i}") for i in range(8)], "main"), tmp_path)
    weights = {"hashes": {"weights": "other", "gallery": "g", "queries": "q"}}
    after = stored(run_of([result(f"q{i}", 0.3 if i > 5 else 0) for i in range(8)], "pull", weights), tmp_path)
    cli("gate", after, GREEN, "--baseline", before, "--markdown", tmp_path / "gate.md")
    lines = (tmp_path / "gate.md").read_text().splitlines()
    assert lines[:5] == [
        "## Robustness gate failed: pull",
        "",
        "- Certified recall\\@1 at radius 0.1 fell from 8 of 8 (100%) to 2 of 8 (25%).",
        "- Got worse: q0, q1, q2, q3, q4, q5.",
        "- The retriever's weights or code changed.",
    ]
    assert lines[9].startswith("| FAIL | no worse than the baseline")
