"""Today's README and walk-throughs run, with the demo model standing in for every other."""

import re

import pytest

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
