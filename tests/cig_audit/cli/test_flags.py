"""Command lines that must not be misread."""

import pytest
from typer.main import get_command

import cig_audit
from cig_audit.cli import app
from cig_audit.settings import options_of
from cig_audit.settings.run import EVALUATION_KEYS, Settings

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


def test_a_keyword_that_evaluate_does_not_have_is_refused():
    others = options_of(Settings).keys() - {*EVALUATION_KEYS, "out"}
    assert {"sigma", "resize"} < others
    with pytest.raises(ValueError, match="takes --keep only with a student"):
        cig_audit.evaluate(model="demo", keep=1, k=5)
    for key in others:
        with pytest.raises(ValueError, match=f"{key.replace('_', '-')} is a setting of `run`"):
            cig_audit.evaluate(model="demo", **{key: 1})


def test_but_one_table_of_settings_serves_every_command():
    assert "Recall@5" in cig_audit.evaluate({"model": "demo", "subset": 2, "sigma": 0.1, "fusion": "token"})


@pytest.mark.parametrize(
    ("words", "missing"),
    [
        ("--model ViT-L-14", "a --model"),
        ("--image-size 8", "a --model"),
        ("--text-weight 2", "--composer sum"),
        ("--fusion token", "--composer cig"),
        ("--guidance 2", "--composer cig"),
        ("--instruction find", "--composer gme"),
        ("--offset-rate 1", "--offset text or query"),
        ("--attack pgd --attack-edits 1", "--threat text"),
        ("--attack pgd --threat text --attack-radius 1", "--threat pixels"),
        ("--split test", "--dataset"),
        ("--ray-workers 2", "--ray"),
    ],
)
def test_a_flag_without_an_effect_is_refused(cli, world, words, missing):
    ran = cli("run", world.flags(), words)
    assert (ran.code, f"would have no effect without {missing}" in ran.err) == (2, True), ran.err


def test_train_takes_no_flag_of_retrieving(cli):
    assert "No such option" in cli("train --data d --out o --service s.toml").err
    assert "without CIG's generator" in cli("train --data d --out o --part inversion --generator sd15").err


@pytest.mark.parametrize("command", COMMANDS)
def test_help_fits_two_screens_and_help_all_has_the_rest(cli, command, monkeypatch):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 100)
    short = cli(command, "--help").out
    assert len(short.splitlines()) <= 60
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 200)
    whole = cli(command, "--help-all" if "--help-all" in short else "--help").out
    flags = [each.opts[0] for each in COMMANDS[command].params if each.opts[0].startswith("--")]
    assert [flag for flag in flags if flag not in whole] == []
