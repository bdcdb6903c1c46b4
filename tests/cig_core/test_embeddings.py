"""The cache of gallery embeddings."""

import sqlite3
from contextlib import closing

import pytest

from cig_core.embeddings import cache_file
from tests.support.world import TOYS


@pytest.mark.parametrize("damage", ["a vector's byte", "a vector's length", "another picture's vector"])
def test_a_damaged_cache_changes_no_result(cli, world, damage):
    def search():
        return cli(
            "search --json --top 12 --gallery", world.gallery, "--retriever", f"{TOYS}:linear", "--reference item-00"
        )

    expected = search().json()
    with closing(sqlite3.connect(cache_file())) as cache, cache:
        ((table,),) = cache.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        (first,), (second,) = cache.execute(f"SELECT vector FROM {table} WHERE rowid IN (2, 3)")
        changed = {
            "a vector's byte": first[:3] + bytes([first[3] ^ 0x80]) + first[4:],
            "a vector's length": first[:-1],
            "another picture's vector": second,
        }
        cache.execute(f"UPDATE {table} SET vector = ? WHERE rowid = 2", [changed[damage]])
    ran = search()
    assert [row["id"] for row in ran.json()] == [row["id"] for row in expected]
    assert [row["cosine"] for row in ran.json()] == pytest.approx([row["cosine"] for row in expected], abs=1e-6)
    with closing(sqlite3.connect(cache_file())) as cache:
        assert cache.execute(
            f"SELECT count(*), count(DISTINCT vector) FROM {table} WHERE length(vector) = ?", [len(first)]
        ).fetchone() == (12, 12)
