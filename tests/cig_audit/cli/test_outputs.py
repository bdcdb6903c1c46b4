"""No command leaves an earlier verdict behind as if it were new, or spoils what lies where it writes."""

import json
import os

import pytest

from tests.support.handmade import result, run_of, stored
from tests.support.world import TOYS

GREEN = "--method quantile --radius 0.1 --min-certified-recall 1"


@pytest.fixture
def run(tmp_path):
    return stored(run_of([result("q")]), tmp_path)


@pytest.mark.parametrize(
    ("command", "verdicts"),
    [
        ("report missing --sarif out/a.sarif --out out/a.html", ["a.sarif", "a.html"]),
        ("evaluate --gallery missing --queries missing.csv --out out", ["metrics.json"]),
        ("evaluate missing.toml --out out", ["metrics.json"]),
        ("scan --gallery missing --out out", ["scan.json", "scan.sarif", "scan.html"]),
        ("scan missing.toml --out out", ["scan.json", "scan.sarif", "scan.html"]),
        ("run several.toml --out out", ["report.html"]),
    ],
)
def test_a_command_that_fails_withdraws_its_earlier_verdict(cli, tmp_path, monkeypatch, command, verdicts):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "several.toml").write_text('gallery = "a"\nqueries = "b"\n[[runs]]\nname = "x"\n[[runs]]\nname = "y"')
    (tmp_path / "out").mkdir()
    for name in (*verdicts, "notes.txt"):
        (tmp_path / "out" / name).write_text("All is well.")
    assert cli(command).code == 2
    assert os.listdir("out") == ["notes.txt"]


def test_the_gate_hears_of_a_refused_run_that_had_no_settings_file(cli, world, audit):
    audit("--subset 1")
    assert cli("run", world.flags(), "--subset 1 --seed 1").code == 2
    judged = cli("gate", world.root / "run", "--k 1 --min-clean-recall 0.5")
    assert "A later `cig-audit run` into this folder failed" in judged.out


@pytest.mark.parametrize(("command", "flag"), [("gate", f"{GREEN} --json"), ("report", "--sarif")])
def test_a_link_that_the_user_names_stays_a_link(cli, run, tmp_path, command, flag):
    (tmp_path / "published.json").write_text("An earlier verdict.")
    (tmp_path / "link.json").symlink_to("published.json")
    assert cli(command, run, flag, tmp_path / "link.json").code == 0
    assert (tmp_path / "link.json").is_symlink()
    assert json.loads((tmp_path / "published.json").read_text())


def test_a_link_that_came_with_a_run_is_not_written_through(cli, run, tmp_path):
    (tmp_path / "notes.txt").write_text("Mine.")
    (run / "report.html").symlink_to(tmp_path / "notes.txt")
    assert cli("report", run).code == 0
    assert (tmp_path / "notes.txt").read_text() == "Mine."


def test_a_pipe_or_device_is_not_replaced_by_a_file(cli, run, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    ran = cli("gate", run, GREEN, "--json", tmp_path / "pipe")
    assert (ran.code, "not an ordinary file" in ran.err, (tmp_path / "pipe").is_fifo()) == (3, True, True)


def test_no_sheet_or_figure_is_written_among_the_gallerys_pictures(cli, world, audit):
    search = f"search --retriever {TOYS}:linear --reference item-00 --gallery"
    assert "would join the pictures" in cli(search, world.gallery, "--sheet", world.gallery / "sheet.png").err
    audit("--subset 1")
    assert "would join the pictures" in cli("report", world.root / "run", "--export", world.gallery / "figures").err
    assert len(os.listdir(world.gallery)) == 12
