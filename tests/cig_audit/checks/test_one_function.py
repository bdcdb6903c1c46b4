"""A retriever that is not one fixed function gets no certificate, and one that is gets no refusal."""

import sqlite3
from contextlib import closing

import pytest

from tests.support import ramps
from tests.support.world import final, select

KINDS = ("embedding", "ranking")
GATE = "--method vote --k 1 --radius 0.01 --min-certified-recall 0.5"


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)


@pytest.fixture
def truth(world):
    return ramps.ramp_world(world)


@pytest.fixture
def weights(world, monkeypatch):
    (file := world.root / "weights").write_text("0")
    monkeypatch.setenv("RAMP_WEIGHTS", str(file))
    return file


@pytest.fixture
def run(cli, world, truth, monkeypatch):
    def run(kind="embedding", fault="none", noise="none", factory="make", flags="", out="run"):
        for name, value in (("KIND", kind), ("FAULT", fault), ("NOISE", noise)):
            monkeypatch.setenv(f"RAMP_{name}", value)
        return cli("run", world.flags(f"{ramps.FILE}:{factory}", out), "--k 1", flags)

    return run


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("noise", ["none", "seeded", "unseeded"])
def test_a_sound_ramp_is_certified_below_its_true_radius_and_resumes(run, world, truth, kind, noise):
    assert run(kind, noise=noise).code == 0
    assert all(0 < row["radius"] < truth[row["query"]] for row in final(world.results(), method="vote"))
    again = run(kind, noise=noise)
    assert (again.code, "already done" in again.err) == (0, True), again.err


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("noise", ["none", "seeded", "unseeded"])
@pytest.mark.parametrize("fault", ["first_row", "last_row", "reversed", "sorted", "past_row_64"])
def test_no_row_may_depend_on_another(run, kind, fault, noise):
    ran = run(kind, fault, noise)
    assert (ran.code, "batch" in ran.err) == (2, True), ran.err


@pytest.mark.parametrize("noise", ["none", "seeded", "unseeded"])
def test_batch_statistics_are_found_under_noise_too(run, noise):
    assert "depends on the other images in its batch" in run(fault="batch_mean", noise=noise).err


def test_a_batch_of_one_has_no_other_rows(run, world, truth):
    assert run(fault="first_row", flags="--batch-size 1 --n 50").code == 0
    assert all(0 < row["radius"] < truth[row["query"]] for row in final(world.results(), method="vote"))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("noise", ["none", "seeded", "unseeded"])
def test_changed_weights_are_refused_on_resuming(run, weights, kind, noise):
    assert run(kind, "weights_file", noise).code == 0
    weights.write_text("-0.3")
    ran = run(kind, "weights_file", noise)
    assert (ran.code, "has changed" in ran.err) == (2, True), ran.err


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("noise", ["none", "unseeded"])
def test_a_redeployment_voids_the_run_and_names_the_queries(run, cli, world, weights, monkeypatch, kind, noise):
    monkeypatch.setenv("RAMP_REDEPLOY_AT", "text 1")
    ran = run(kind, "redeployed", noise)
    assert (ran.code, "changed during the run" in ran.err, '"q1"' in ran.err) == (3, True, True), ran.err
    assert not select(world.results()["certificates"], query="q1")
    assert cli("gate", world.root / "run", "--k 1 --radius 0 --min-certified-recall 0").code == 3
    assert run(kind, "redeployed", noise).code == 2
    weights.write_text("0")
    monkeypatch.setenv("RAMP_REDEPLOY_AT", "never")
    assert run(kind, "redeployed", noise).code == 0
    assert cli("gate", world.root / "run", GATE).code == 0


def test_a_run_that_missed_its_last_check_passes_no_gate_until_it_is_made(run, cli, world):
    run()
    with closing(sqlite3.connect(world.root / "run" / "run.sqlite")) as database, database:
        database.execute("INSERT INTO meta VALUES ('unconfirmed', '')")
    assert cli("gate", world.root / "run", GATE).code == 3
    assert run().code == 0
    assert cli("gate", world.root / "run", GATE).code == 0


@pytest.mark.parametrize("kind", KINDS)
def test_one_passing_error_is_never_a_fingerprint(run, monkeypatch, kind):
    for call in (0, 3, 7, 8, 9):
        monkeypatch.setenv("RAMP_FAILS_AT", str(call))
        assert run(kind, "unavailable_once", flags="--subset 1", out=f"run-{call}").code in (0, 3)
        monkeypatch.setenv("RAMP_FAILS_AT", "-1")
        ran = run(kind, "unavailable_once", flags="--subset 1", out=f"run-{call}")
        assert ran.code == 0, ran.err


@pytest.mark.parametrize("kind", KINDS)
def test_a_plugin_that_exits_breaks_off_the_run(run, cli, world, kind):
    ran = run(kind, "exiting")
    assert (ran.code, "ramps.py:make" in ran.err, "SystemExit" in ran.err) == (3, True, True), ran.err
    assert cli("gate", world.root / "run", GATE).code == 3


def test_a_plugin_that_exits_as_it_loads_is_bad_input(cli, world):
    (world.root / "mine.py").write_text("import sys\nsys.exit(0)")
    ran = cli("run", world.flags(f"{world.root / 'mine.py'}:make"))
    assert (ran.code, "SystemExit" in ran.err) == (2, True), ran.err


@pytest.mark.parametrize("factory", ["OtherWidth", "OtherTextWidth"])
def test_another_width_fails_that_query_alone(run, world, factory):
    ran = run(factory=factory)
    assert (ran.code, "Traceback" in ran.err) == (3, False), ran.err
    errors = {query["id"]: query["error"] for query in world.results()["queries"]}
    assert [name for name, error in errors.items() if error] == ["q1"]
    assert "but the gallery's have 2" in errors["q1"]


@pytest.mark.parametrize(("factory", "message"), [("RandomText", "text_vector"), ("RandomPreprocess", "preprocess")])
def test_randomness_outside_the_samples_is_refused(run, factory, message):
    ran = run(factory=factory)
    assert (ran.code, f"{message} is random" in ran.err) == (2, True), ran.err


def test_the_report_says_where_a_check_could_not_be_made(run, world, weights):
    weights.write_text("5")  # every picture is bright to it
    assert run("ranking", "weights_file").code == 0
    assert "could not be checked" in (world.root / "run" / "report.html").read_text()
