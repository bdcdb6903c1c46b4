"""The cache of gallery embeddings."""

import pwd
import sqlite3
from contextlib import closing

import pytest

from cig_audit.pipeline.models import Models
from cig_core.embeddings import cache_file
from tests.support.world import TOYS


def search(cli, world):
    return cli("search --json --top 12 --gallery", world.gallery, f"--retriever {TOYS}:linear --reference item-00")


@pytest.mark.parametrize("damage", ["a vector's byte", "a vector's length", "another picture's vector"])
def test_a_damaged_cache_changes_no_result(cli, world, damage):
    expected = search(cli, world).json()
    with closing(sqlite3.connect(cache_file())) as cache, cache:
        ((table,),) = cache.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        (first,), (second,) = cache.execute(f"SELECT vector FROM {table} WHERE rowid IN (2, 3)")
        changed = {
            "a vector's byte": first[:3] + bytes([first[3] ^ 0x80]) + first[4:],
            "a vector's length": first[:-1],
            "another picture's vector": second,
        }
        cache.execute(f"UPDATE {table} SET vector = ? WHERE rowid = 2", [changed[damage]])
    ran = search(cli, world)
    assert [row["id"] for row in ran.json()] == [row["id"] for row in expected]
    assert [row["cosine"] for row in ran.json()] == pytest.approx([row["cosine"] for row in expected], abs=1e-6)
    with closing(sqlite3.connect(cache_file())) as cache:
        assert cache.execute(
            f"SELECT count(*), count(DISTINCT vector) FROM {table} WHERE length(vector) = ?", [len(first)]
        ).fetchone() == (12, 12)


def test_files_that_trade_names_while_the_model_loads_do_not_poison_the_cache(cli, world, audit, monkeypatch):
    def trade_names():
        first, second, spare = world.gallery / "item-01.png", world.gallery / "item-02.png", world.root / "spare"
        first.rename(spare), second.rename(first), spare.rename(second)

    with monkeypatch.context() as patch:
        load = Models.load
        patch.setattr(Models, "load", lambda *given: trade_names() or load(*given))
        interrupted = cli("run", world.flags())
    trade_names()
    assert {row["top"][0] for row in audit(out="again")["rankings"] if row["query"] == "q1"} == {"item-01.png"}
    assert (interrupted.code, "item-01.png: changed while" in interrupted.err) == (2, True)


def test_a_user_with_no_home_goes_without_the_cache(cli, world, monkeypatch, caplog):
    expected = search(cli, world).json()
    for name in ("HOME", "XDG_CACHE_HOME", "CIG_AUDIT_CACHE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.chdir(world.gallery)
    before = sorted(world.root.rglob("*"))
    assert search(cli, world).json() == expected
    assert caplog.text.count("CIG_AUDIT_CACHE") == 1
    assert sorted(world.root.rglob("*")) == before
