"""Stored runs. 27ba37d wrote v1 and v1-two-items, and ebdb934 the other two of version 1. v2-guarded has the first
store and the first student of version 2. Never make them again."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import cig_audit
from cig_audit import ServedRetriever
from cig_audit.store import read_run
from tests.support.world import final

STORED = Path(__file__).parents[1] / "stored_runs"
PLUGIN = f"{Path(__file__).with_name('27ba37d') / 'plugin.py'}:Waves"


@pytest.fixture
def shop(world):
    """The flags that say where the inputs of the runs from ebdb934 lie now."""
    world.ask("q0,ref-0.png,a,item-00", "q1,ref-1.png,bb,item-01", "q2,ref-2.png,ccc,", "q3,ref-3.png,a,item-03")
    return ["--retriever", PLUGIN, "--gallery", world.gallery, "--queries", world.queries]


def copied(name, root):
    return shutil.copytree(STORED / name, root / name)


def holds(old, new):
    if isinstance(old, dict):
        return all(holds(value, new[key]) for key, value in old.items())
    return len(old) == len(new) and all(map(holds, old, new)) if isinstance(old, list) else old == new


@pytest.mark.parametrize("name", sorted(path.name for path in STORED.iterdir()))
def test_it_opens_whole(cli, tmp_path, name):
    run = copied(name, tmp_path)
    stored, opened = json.loads((run / "results.json").read_bytes()), cig_audit.results(run)
    assert stored["certificates"]
    assert all(holds(stored[kind], opened[kind]) for kind in ("queries", "rankings", "certificates", "attacks"))
    assert cli("report", run).code == 0
    assert "data:image/webp" in (run / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", sorted(path.name for path in STORED.glob("v1*")))
def test_version_1_is_published_without_its_paths(cli, tmp_path, name):
    run = copied(name, tmp_path)
    gallery = json.loads((run / "results.json").read_bytes())["settings"]["gallery"]
    assert cli("report", run).code == 0
    assert gallery not in (run / "results.json").read_text(encoding="utf-8")
    assert read_run(run).local["gallery"] == gallery


def test_the_first_release_is_gated_as_before(cli, tmp_path):
    run = copied("v1", tmp_path)
    rule = "--method quantile --k 5 --offset none --radius 0.05 --min-certified-recall 0.5"
    assert "whose target is empty: none" in cli("gate", run, rule).out  # one of its queries has no target
    assert cli("gate", run, rule, "--allow-missing-targets").code == 0


def test_two_items_and_references_outside_the_gallery_make_a_real_contest(cli, tmp_path):
    ran = cli("gate", copied("v1-two-items", tmp_path), "--method quantile --radius 0.05 --min-certified-recall 1")
    assert ran.code == 0, ran.err


def test_the_first_releases_probe_still_tells_a_changed_retriever(world):
    run = copied("v1-two-items", world.root)
    assert read_run(run).provenance.fingerprint.answers.keys() == {"gallery 0", "gallery 1", "text", "fixed 0"}
    cig_audit.SmoothedRetriever(run, retriever=PLUGIN)
    with closing(sqlite3.connect(run / "run.sqlite")) as database, database:
        database.execute("UPDATE meta SET value = json_set(value, '$.probe[60]', 9) WHERE key = 'provenance'")
    with pytest.raises((ValueError, RuntimeError), match="gives other answers"):
        cig_audit.SmoothedRetriever(run, retriever=PLUGIN)


def test_a_hardened_run_is_gated_and_served_as_it_was_audited(cli, world):
    run = copied("v1-hardened", world.root)
    rows = final(json.loads((run / "results.json").read_bytes()), method="served", k=5)
    proved = sum(row["upload_steps"] > 1 for row in rows if row["query"] != "q2")
    ran = cli("gate", run, "--k 5 --steps 1 --min-certified-recall 0.5 --allow-missing-targets")
    assert (ran.code, f"{proved} of 3" in ran.out) == (0, True)
    served = ServedRetriever(run, retriever=PLUGIN, gallery=world.gallery, hardened=run / "student")
    answer = served.answer(world.root / "ref-0.png", "a")
    assert (answer.results[0].id, answer.copies) == ("item-00.png", 32)  # with no earlier look
    assert read_run(run).provenance.pixels == "float"  # though --pixels 8bit was given


def test_a_run_guarded_by_an_mlp_is_gated_verified_and_served(cli, world, shop):
    run = copied("v2-guarded", world.root)
    rows = final(json.loads((run / "results.json").read_bytes()), method="deterministic")
    proved = sum(row["upload_steps"] >= 1 for row in rows if row["query"] != "q2")
    ran = cli("gate", run, "--k 5 --steps 1 --min-certified-recall 0.5 --allow-missing-targets")
    assert (ran.code, f"{proved} of 3" in ran.out) == (0, True)
    ran = cli("verify", run, shop, "--hardened", run / "student", "--count 4")
    assert ran.code == 0, ran.out + ran.err
    served = ServedRetriever(run, retriever=PLUGIN, gallery=world.gallery, hardened=run / "student")
    first = served.answer(world.root / "ref-0.png", "a").results[0]
    assert (first.id, first.kept) == ("item-00.png", True)


@pytest.mark.parametrize("line", ["", 'deployed = "plain"\n'])
def test_a_guarded_run_of_the_last_release_is_gated_as_before_under_its_own_file(cli, tmp_path, line):
    run = copied("v2-guarded-43a9945", tmp_path)
    for name in ("audit.toml", "local.toml"):
        (run / name).write_text(line + (run / name).read_text())
    ran = cli("gate", run, "--config", run / "audit.toml", "--min-clean-recall 0 --allow-missing-targets")
    assert ran.code == 0, ran.out + ran.err
    assert read_run(run).deployed.name == "served"
    assert ("clean recall@5, plain" in ran.out, "at 1 step, served" in ran.out) == (True, True)


def test_version_1_is_neither_resumed_nor_verified_and_says_why(cli, world, shop):
    run = copied("v1-limited", world.root)
    before = (run / "run.sqlite").read_bytes()
    for ran in (cli("verify", run, shop), cli("run", shop, "--out", run)):
        assert (ran.code, "reported, gated and served" in " ".join(ran.err.split())) == (2, True)
    assert (run / "run.sqlite").read_bytes() == before


def test_version_2_is_resumed(cli, world, shop):
    run = copied("v2-guarded", world.root)
    before = final(cig_audit.results(run))
    with closing(sqlite3.connect(run / "run.sqlite")) as database, database:
        database.execute("UPDATE meta SET value = json_set(value, '$.versions', json('{}')) WHERE key = 'provenance'")
        database.execute("DELETE FROM results WHERE position = 3")
    ran = cli("run", run / "local.toml", shop, "--hardened", run / "student", "--out", run)
    assert (ran.code, "3 are already done" in ran.err) == (0, True), ran.err
    after = final(cig_audit.results(run))
    assert [row["radius"] for row in after] == pytest.approx([row["radius"] for row in before], abs=1e-5)


def test_a_run_whose_time_limit_dropped_its_attacks_is_served(world):
    run = copied("v1-limited", world.root)
    served = ServedRetriever(run, retriever=PLUGIN, gallery=world.gallery)
    assert "item-00.png" in served.search(world.root / "ref-0.png", "a")
