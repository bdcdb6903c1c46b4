"""A program that follows the manual of the last release keeps working."""

from pathlib import Path

import pytest

from tests.support.manual import follow, lay_out_examples

RELEASED = Path(__file__).with_name("43a9945")


@pytest.mark.parametrize(
    ("page", "commands"),
    [("README.md", 5), ("walkthrough-reviewer.md", 5), ("walkthrough-researcher.md", 4), ("walkthrough-ci.md", 5)],
)
def test_its_commands_and_scripts_run(cli, tmp_path, monkeypatch, page, commands):
    lay_out_examples(tmp_path, RELEASED.glob("*.toml"))
    monkeypatch.chdir(tmp_path)
    assert len(follow(RELEASED / page, cli, monkeypatch)) == commands
