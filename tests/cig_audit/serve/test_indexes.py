"""Serving through the user's own index."""

import shutil
import subprocess

import faiss
import numpy as np
import psycopg
import pytest
import torch
from PIL import Image

from certify.noise import Stream
from cig_core.data.preprocessing import to_tensor
from cig_core.indexes.postgres import PostgresSearch
from tests.support.reference import unit
from tests.support.served_toys import wait_until
from tests.support.serving import SERVED_TOYS, audited, bounded_student, post, served_by, serving
from tests.support.toys import Linear

IDS = [f"item-{i:02}" for i in range(12)]


@pytest.fixture
def vectors(world):
    pictures = torch.stack([to_tensor(Image.open(world.gallery / f"{name}.png")) for name in IDS])
    return unit(Linear().embed_gallery(pictures)).astype(np.float32)


def test_an_approximate_index_casts_the_votes(world, vectors, monkeypatch):
    index, file = faiss.index_factory(24, "IVF4,Flat", faiss.METRIC_INNER_PRODUCT), world.root / "items.faiss"
    index.train(vectors)
    index.add(vectors)
    faiss.write_index(index, str(file))
    (ids := world.root / "ids.txt").write_text("\n".join(IDS))
    run = audited(world, "linear", index=file, ids=ids, sigma=[0.5], serve_samples=16)
    monkeypatch.setattr("secrets.randbits", lambda bits: 7)
    found = served_by(run).vote(world.root / "ref-1.png")

    noise = Stream(7).gaussian(range(16), (3, 8, 8), torch.device("cpu"))
    copies = unit(Linear().embed_gallery(to_tensor(Image.open(world.root / "ref-1.png")) + 0.5 * noise))
    approximate, exact = (
        np.bincount(rows[rows >= 0], minlength=12)
        for rows in (index.search(copies.astype(np.float32), 3)[1], np.argsort(-copies @ vectors.T)[:, :3])
    )
    rows = [IDS.index(match.id) for match in found]
    assert [match.votes for match in found] == approximate[rows].tolist() != exact[rows].tolist()

    index.nprobe = 4
    faiss.write_index(index, str(file))
    with pytest.raises(ValueError, match=r"search has changed.*nprobe=1.*nprobe=4"):
        served_by(run)


@pytest.fixture
def database_run(world, vectors, database):
    database.fill(IDS, vectors, "hnsw (embedding vector_cosine_ops)")
    return audited(world, f"{SERVED_TOYS}:Scripted", index=database.address, batch_size=8, serve_samples=16)


def test_all_copies_reach_the_database_at_once(database_run, world, monkeypatch):
    served, batches, search = served_by(database_run, batch_size=8), [], PostgresSearch.search
    monkeypatch.setattr(
        PostgresSearch, "search", lambda s, queries, n: batches.append(len(queries)) or search(s, queries, n)
    )
    monkeypatch.setattr("secrets.randbits", lambda bits: 7)
    assert served.search(world.root / "ref-1.png")[0] == "item-01"
    assert "item-01" not in served.search(world.root / "ref-1.png", "nan above", exclude="item-01")
    assert batches[0] == 16 > batches[1] > 0
    assert len(batches) == 2


def test_a_database_that_is_down_is_an_error_until_it_is_back(database_run, world, database):
    with serving(served_by(database_run)) as client:
        database.server.stop()
        try:
            assert post(client, world.root / "ref-1.png").status_code == 503
        finally:
            database.server.start()
        assert post(client, world.root / "ref-1.png").json()["results"][0]["id"] == "item-01"


def test_rows_that_were_added_and_deleted_again_hide_no_result(database_run, world, database):
    served = served_by(database_run)
    database.execute("ALTER TABLE items SET (autovacuum_enabled = false)")
    near = "l2_normalize(embedding + ('[' || n * 1e-3 || repeat(',0', 23) || ']')::vector)"
    database.execute(f"INSERT INTO items SELECT n, {near} FROM items, generate_series(1, 45) n WHERE id = 'item-01'")
    database.execute("DELETE FROM items WHERE id NOT LIKE 'item-%'")
    found = served.answer(world.root / "ref-1.png", certify=True).results
    assert (len(found), found[0].id, found[0].steps) == (5, "item-01", None)  # a database pins no one state


def test_a_locked_table_shows_in_the_health_and_does_not_keep_the_server_from_stopping(world, vectors, database):
    database.fill(IDS, vectors)
    run = audited(world, "linear", index=database.address, index_parameter=["lock_timeout=100ms"])
    with psycopg.connect(database.address) as locker, serving(served_by(run), recheck_seconds=0.05) as client:
        locker.execute("LOCK TABLE items")
        wait_until(lambda: client.get("/health").status_code == 503, seconds=20)
        assert post(client, world.root / "ref-1.png").status_code == 503


def test_a_database_that_is_made_again_by_the_same_script_is_stale(world, vectors, database):
    """A copy of its files from before the table was filled repeats every transaction's number."""
    server, empty = database.server, database.server.folder / "empty"
    data = server.folder / "data"
    server.stop()
    subprocess.run(["cp", "-a", data, empty], check=True)
    server.start()
    database.fill(IDS, vectors)
    versions = database.execute(select := "SELECT tableoid, xmin::text, ctid FROM items")
    served = served_by(audited(world, "linear", index=database.address))

    server.stop()
    server.start()
    served.recheck()
    assert served.guarantee.audit.state == "current"

    server.stop()
    shutil.rmtree(data)
    shutil.move(empty, data)
    server.start()
    database.fill(IDS, vectors[[0, 2, 1, *range(3, 12)]])
    assert database.execute(select) == versions
    served.recheck()
    assert served.guarantee.audit.state == "stale"


@pytest.mark.parametrize("index", [None, "hnsw (embedding vector_l2_ops)"])
def test_a_zero_vector_is_left_out_and_counted(world, vectors, database, index):
    database.fill(IDS, vectors, index)
    run = audited(world, "linear", index=database.address, hardened=bounded_student(world), keep=1, k=[3])
    running = served_by(run)
    database.execute(f"INSERT INTO items VALUES ('empty', '{[0] * 24}')")
    running.recheck()
    for served in (running, served_by(run)):
        gallery, answer = served.guarantee.gallery, served.answer(world.root / "ref-1.png", certify=True)
        assert (gallery.size, gallery.left_out, answer.audit) == (12, 1, "stale")
        assert (answer.results[0].id, answer.results[0].steps > 0) == ("item-01", True)
