"""Resuming, refusing to mix, and losing nothing."""

import multiprocessing
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

import cig_audit
from cig_audit.cli import main
from cig_audit.store import STORE, Store, locked, read_run
from cig_audit.store.outputs import write_outputs
from tests.support.flags import last_of_each
from tests.support.world import TOYS, World, save

LISTS = ("certificates", "rankings", "attacks")


def same_results(first, second):
    return all(first[name] == second[name] for name in LISTS) and first["complete"] and second["complete"]


def test_twenty_kills_at_random_moments_resume_to_the_same_results(tmp_path, cli, rng, monkeypatch):
    world, flags = (
        World(tmp_path, queries=12),
        "--attack pgd --attack-steps 2 --offset none --offset text --offset-steps 2 --k 2",
    )
    assert cli("run", world.flags("slow", "whole"), flags).code == 0
    monkeypatch.setenv("CIG_AUDIT_CACHE", str(tmp_path / "cache"))
    processes = multiprocessing.get_context("forkserver")  # so that torch is imported once, and not twenty times
    processes.set_forkserver_preload(
        ["cig_audit.cli", "cig_audit.audit.runner", "reports.html", "reports.export.paper"]
    )
    pace = sum(query["seconds"] for query in world.results("whole")["queries"]) / 12
    kills, progress, attempt, longest = 0, set(), 0, 3 * pace
    while kills < 20:
        out = f"killed-{attempt}"
        words = last_of_each(["run", *world.flags("slow", out), *flags.split()])
        process = processes.Process(target=main, args=(words,))
        process.start()
        process.join(rng.uniform(0, longest))
        if process.is_alive():
            process.kill()
            process.join()
            kills += process.exitcode == -signal.SIGKILL
        if (tmp_path / out / STORE).exists():
            with locked(tmp_path / out):
                progress.add(len(run.results) if (run := Store(tmp_path / out).run()) else 0)
        if len(progress) < 3:  # starting takes longer on a slow or busy machine
            longest *= 1.3
        assert process.exitcode in (0, -signal.SIGKILL)
        attempt += process.exitcode == 0
    assert len(progress) >= 3  # the kills fell at different stages
    for out in (f"killed-{number}" for number in range(attempt + 1)):
        assert cli("run", world.flags("slow", out), flags).code == 0
        assert same_results(world.results(out), world.results("whole"))


def test_ctrl_c_keeps_what_was_finished(audit, cli, world, monkeypatch):
    monkeypatch.setenv("TOY_INTERRUPT", "text 1")
    partial = audit(retriever="interrupted", code=3)
    assert 0 < len(partial["queries"]) < 4
    assert "Incomplete" in (world.root / "run" / "report.html").read_text()
    assert cli("gate", world.root / "run", "--k 1 --radius 0 --min-certified-recall 0").code == 3
    monkeypatch.delenv("TOY_INTERRUPT")
    resumed = audit(retriever="interrupted")
    assert all(query in resumed["queries"] for query in partial["queries"])  # with the same timings: not redone
    assert same_results(resumed, audit(retriever="interrupted", out="whole"))


@pytest.mark.parametrize("change", ["seed", "n", "gallery", "queries", "reference", "weights", "hidden", "version"])
def test_runs_that_differ_are_not_mixed(audit, cli, world, monkeypatch, change):
    monkeypatch.setenv("TOY_SEED", "0")
    before, flags, retriever = audit(retriever="hidden_weights"), [], "hidden_weights"
    message = {"reference": "queries", "hidden": "other answers", "version": "torch was"}.get(change, change)
    if change in ("seed", "n"):
        flags = [f"--{change}", "300"]
    elif change in ("gallery", "reference"):
        save([[[1, 2, 3]]], world.gallery / "item-11.png" if change == "gallery" else world.root / "ref-0.png")
    elif change == "queries":
        world.queries.write_text(world.queries.read_text().replace("text 0", "other"))
    elif change == "weights":
        retriever = "with_text"
        monkeypatch.setattr("torch.linalg.qr", lambda matrix: (matrix,))
    elif change == "hidden":
        monkeypatch.setenv("TOY_SEED", "1")
    else:
        monkeypatch.setattr("cig_audit.audit.provenance.version", lambda name: "0.0")
    ran = cli("run", world.flags(retriever), flags)
    assert (ran.code, "holds another run" in ran.err, message in ran.err) == (2, True, True), ran.err
    assert world.results() == before == cig_audit.results(world.root / "run")


def test_a_service_that_changed_is_not_mixed(audit, cli, world, monkeypatch):
    shutil.copytree(world.gallery, served := world.root / "served")
    monkeypatch.setenv("TOY_GALLERY", str(served))
    audit(retriever="ranker")
    for i in range(12):
        shutil.copy(world.gallery / f"item-{i:02}.png", served / f"item-{11 - i:02}.png")
    assert "other answers" in cli("run", world.flags("ranker")).err


def test_a_run_may_move_and_change_its_batch_size(audit, cli, world):
    before = audit()
    shutil.copytree(world.root, moved := world.root.with_name(world.root.name + "-moved"))
    ran = cli("run", [word.replace(str(world.root), str(moved)) for word in world.flags()], "--batch-size 3")
    assert (ran.code, "already done" in ran.err) == (0, True)
    assert same_results(cig_audit.results(moved / "run"), before)


def test_a_second_process_is_refused(world):
    with locked(world.root / "run"):
        ran = subprocess.run([sys.executable, "-m", "cig_audit", "run", *world.flags()], capture_output=True, text=True)
    assert (ran.returncode, "in use by another" in ran.stderr) == (2, True)


def test_a_full_disk_loses_nothing(audit, cli, world):
    whole, limits = audit(out="whole"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(0.7 * (world.root / "whole" / STORE).stat().st_size), limits[1]))
    try:
        ran = cli("run", world.flags())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (ran.code, "If the disk is full" in ran.err, "Traceback" in ran.err) == (3, True, False)
    assert 0 < len(read_run(world.root / "run").results) < 4
    assert same_results(audit(), whole)


def test_other_peoples_files_are_not_overwritten(cli, world):
    (world.root / "run").mkdir()
    (world.root / "run" / "results.json").write_text("mine")
    assert cli("run", world.flags()).code == 2
    assert (world.root / "run" / "results.json").read_text() == "mine"


def test_a_newer_or_damaged_store_is_named(cli, audit, world):
    audit()
    with closing(sqlite3.connect(world.root / "run" / STORE)) as database:
        database.execute("PRAGMA user_version = 99")
    assert "format version 99" in cli("report", world.root / "run").err
    (world.root / "run" / STORE).write_bytes(b"not a database" * 100)
    assert "damaged" in cli("report", world.root / "run").err
    assert "is not a run" in cli("report", world.root).err


def test_verify_confirms_a_run_and_catches_a_forged_radius(audit, cli, world):
    audit("--offset none --offset text --offset-steps 5", retriever="with_text")
    run, own = world.root / "run", ["--retriever", f"{TOYS}:with_text"]
    assert "name your own with --retriever" in cli("verify", run).err
    world.gallery.rename(elsewhere := world.root / "elsewhere")
    own += ["--gallery", elsewhere]
    assert cli("verify", run, own, "--batch-size 9").code == 0
    with closing(sqlite3.connect(run / STORE)) as database, database:
        database.execute(
            "UPDATE results SET json = json_set(json, '$.certificates[#-1].radius', 3.5) WHERE position = 2"
        )
    ran = cli("verify", run, own, "--query q2 --query q1")
    assert (ran.code, 'FAIL  query "q2"' in ran.out, 'PASS  query "q1"' in ran.out) == (3, True, True)
    assert "FAIL  results.json" in ran.out
    with closing(sqlite3.connect(run / STORE)) as database, database:
        database.execute("UPDATE results SET json = (SELECT json FROM results WHERE position = 1)")
    assert "FAIL  the stored queries" in cli("verify", run, own).out
    save([[[1, 2, 3]]], elsewhere / "item-11.png")
    assert "the gallery changed" in cli("verify", run, own).err


def _edited(name, old, new):
    def forge(run):
        (file,) = sorted(run.glob(name))[:1]
        assert old in file.read_bytes()
        file.write_bytes(file.read_bytes().replace(old, new))

    return forge


def _in_the_store(*statements):
    """The careful forger then writes the other files again."""

    def forge(run):
        with closing(sqlite3.connect(run / STORE)) as database, database:
            assert all(database.execute(statement).rowcount for statement in statements)
        write_outputs(read_run(run), run)

    return forge


def _set(path, value):
    return _in_the_store(f"UPDATE results SET json = json_set(json, '$.{path}', json('{value}'))")


def test_verify_fails_for_anything_that_the_inputs_and_the_store_do_not_bear_out(audit, cli, world):
    audit("--k 1 --subset 3 --attack pgd --attack-retriever plain --attack-steps 2 --attack-radius 3 --attack-linf 1")
    first = np.random.default_rng(0).permutation(4)[0]
    dropped = f"DELETE FROM results WHERE position = {first}"
    described = "UPDATE meta SET value = json_set(value, {}) WHERE key = 'provenance'"
    as_if_cut_short = described.format("""'$.planned', 2, '$.untried', 1, '$.given_up', json('["Time."]')""")
    forgeries = [
        ("the run", _set("attacks[0].contradicts", '["quantile"]')),
        ("the run", _in_the_store(dropped)),
        ("the stored queries", _in_the_store(dropped, described.format("'$.planned', 2"))),
        ("the stored queries", _in_the_store(dropped, as_if_cut_short)),
        ("the stored queries", _set("attacks", "[]")),
        ("the stored queries", _set("query.attacked", "false")),
        ("query", _set("rankings[0].rank", "7")),
        ("query", _set("rankings[1].served[0].hits", "0")),
        ("query", _set("certificates[0].margin", "9")),
        ("query", _set("estimates[#-1].radius_high", "9")),
        ("results.json", _edited("results.json", b'"broken"', b'"held"')),
        ("report.html", _edited("report.html", b"3 of 3", b"4 of 4")),
        ("attacked/", _edited("attacked/*", b"NUMPY", b"NUMPI")),
    ]

    def verified(forge, name):
        """A copy as it is published: under another name, and without its author's paths."""
        run = shutil.copytree(world.root / "run", world.root / name, ignore=shutil.ignore_patterns("local.toml"))
        forge(run)
        return cli("verify", run, "--count 1", world.flags()[:4], "--retriever", f"{TOYS}:linear")

    honest = verified(lambda run: None, "theirs")
    assert honest.code == 0, honest.out + honest.err
    for number, (check, forge) in enumerate(forgeries):
        ran = verified(forge, f"forged-{number}")
        assert (ran.code, f"FAIL  {check}" in ran.out) == (3, True), (number, ran.out, ran.err)

    def by_another_release(run):
        _in_the_store(described.format("'$.pages_digest', 'other'"))(run)
        _edited("report.html", b"<h1", b"<h1 lang=en")(run)

    older = verified(by_another_release, "older")
    assert (older.code, "were not checked" in older.out, "were not checked" in honest.out) == (0, True, False)
