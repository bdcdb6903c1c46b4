"""Command lines that must not be misread."""

import pytest
from typer.main import get_command

from cig_audit.cli import app

COMMANDS = get_command(app).commands


@pytest.mark.parametrize("command", COMMANDS)
def test_a_flag_that_takes_one_value_cannot_be_given_twice(cli, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flag = next(
        each
        for each in COMMANDS[command].params
        if each.opts[0].startswith("--") and not each.multiple and not each.is_flag
    ).opts[0]
    ran = cli(command, flag, "1", f"{flag}=2", raw=True)
    assert (ran.code, f"{flag} is given 2 times" in ran.err) == (2, True), ran.err


def test_nor_can_a_switch_be_given_both_ways(cli, world):
    assert "--cache or --no-cache is given 2 times" in cli("run", world.flags(), "--cache --no-cache", raw=True).err


@pytest.mark.parametrize(
    "words",
    [
        "evaluate --out",
        "report run --out",
        "report run --export",
        "report",
        "search --sheet",
        "gate run --junit",
        "gate",
    ],
)
def test_an_empty_path_is_not_the_current_folder(cli, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ran = cli(words, [""])
    assert (ran.code, "is empty" in ran.err, list(tmp_path.iterdir())) == (2, True, []), ran.err


def test_a_file_after_ray_is_the_settings_file(cli, tmp_path):
    (tmp_path / "audit.toml").write_text("sigmaa = 0.1\n")
    assert 'audit.toml: unknown key "sigmaa"' in cli("run --ray", tmp_path / "audit.toml").err
    assert "absent.toml: cannot be read" in cli("run --ray", tmp_path / "absent.toml").err
