"""Today's README and walk-throughs run, with the demo model standing in for every other."""

import re
import tomllib

import pytest

from attacks.threats import everyday
from tests.support import manual
from tests.support.manual import follow, lay_out_examples
from tests.support.world import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []


def test_the_researchers_script_draws_the_supplements_comparison(cli, tmp_path, monkeypatch):
    page = (ROOT / "docs" / "walkthrough-researcher.md").read_text(encoding="utf-8")
    assert (ROOT / "examples" / "supplement.py").read_text(encoding="utf-8").partition("\n\n")[2] in page
    smaller = '"subset": 2, "k": 5, "n": 64, "attack_steps": 1, "attack_draws": 1, "serve_samples": 1'
    (tmp_path / "page.md").write_text(re.sub(r'"subset": .*"n": \d+', smaller, page), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    follow(tmp_path / "page.md", cli, monkeypatch)
    for name in ("certified", "abstention-by-margin", "figure-1"):
        assert (tmp_path / f"{name}.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize("page", ["README.md"])
def test_its_commands_run(cli, tmp_path, monkeypatch, page):
    lay_out_examples(tmp_path, (ROOT / "examples").glob("*.toml"))
    monkeypatch.chdir(tmp_path)
    assert follow(ROOT / page, cli, monkeypatch)


def test_the_ci_walk_through_catches_its_regression_and_passes_its_harmless_change(cli, tmp_path, monkeypatch):
    """On half of its queries, and without the corruptions that its rule does not judge."""
    (tmp_path / "page.md").write_text((ROOT / "docs" / "walkthrough-ci.md").read_text().partition("## 4.")[0])
    for folder in ("examples", "cig_core"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    judged = tomllib.loads((ROOT / "examples" / "plain.toml").read_text())["gate"][-1]["variant"]
    for kind in everyday.EDITS.keys() - set(judged):
        monkeypatch.delitem(everyday.EDITS, kind)
    monkeypatch.setitem(manual._SMALLER, "run", "--subset 20")
    monkeypatch.chdir(tmp_path)
    gates = [ended for line, ended in follow(tmp_path / "page.md", cli, monkeypatch) if " gate " in line]
    assert [each.code for each in gates] == [0, 1, 0]
    assert "FAIL  no worse than the baseline: recall@5 under" in gates[1].out
    assert "PASS  no worse than the baseline: clean recall" in gates[1].out
