"""A gallery in a real PostgreSQL."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cig_core.errors import InputError, RunError
from cig_core.indexes.postgres import TableChoice, read_postgres

IDS = [f"item-{i:02}" for i in range(60)]


@pytest.fixture
def vectors(rng):
    vectors = rng.normal(size=(60, 8)).astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def read(database, parameters=(), **choice):
    return read_postgres(database.address, TableChoice(**choice), dict(parameters))


def exact(vectors, queries, depth):
    return np.argsort(-queries @ vectors.T, axis=1)[:, :depth].tolist()


def test_each_kind_of_table_is_searched_through_its_own_index(database, vectors):
    kinds = {
        "plain": ("vector", None, "cosine distance, through no index"),
        "cosine": ("vector", "hnsw (embedding vector_cosine_ops)", "cosine distance, through its hnsw"),
        "product": ("vector", "hnsw (embedding vector_ip_ops)", "inner product, through its hnsw"),
        "half": ("halfvec", "hnsw (embedding halfvec_l2_ops)", "ℓ2 distance, through its hnsw"),
    }
    for table, (kind, method, words) in kinds.items():
        database.fill(IDS[::-1], vectors[::-1], method, table, kind)
        index = read(database, {"hnsw.ef_search": "4"}, table=table)
        assert (index.ids, words in index.searcher.description) == (IDS, True)
        assert index.vectors == pytest.approx(vectors, abs=1e-3)
        assert len(index.searcher.search(vectors[:1], 20)[0]) == (4 if method else 20)  # HNSW gives ef_search at most
        assert read(database, table=table).searcher.search(3 * vectors[:9], 3) == exact(vectors, vectors[:9], 3)
    with pytest.raises(InputError, match=r"give --index-table.*cosine, half, plain, product"):
        read(database)


def test_search_settings_are_recorded_and_kept(database, vectors):
    database.fill(IDS, vectors, "ivfflat (embedding vector_cosine_ops) WITH (lists = 6)")
    one, every = read(database).searcher, read(database, {"ivfflat.probes": "6"}).searcher
    assert ("ivfflat.probes=1" in one.description, "ivfflat.probes=6" in every.description) == (True, True)
    assert one.digest() != every.digest()
    assert every.search(vectors, 30) == exact(vectors, vectors, 30) != one.search(vectors, 30)
    database.execute(f"ALTER DATABASE {database.name} SET ivfflat.probes = 6")
    copy = pickle.loads(pickle.dumps(one))
    with ThreadPoolExecutor(4) as threads:
        singly = list(threads.map(lambda query: copy.search(query[None], 30)[0], vectors))
    assert singly == one.search(vectors, 30)


def test_the_index_behind_a_view_is_found(database, vectors):
    database.fill(IDS, vectors, "hnsw (embedding vector_ip_ops)")
    database.execute("CREATE VIEW in_stock AS SELECT id, embedding AS v FROM items WHERE id < 'item-50'")
    index = read(database, table="in_stock")
    assert (index.ids, index.notices) == (IDS[:50], ())
    assert "inner product, through its hnsw index, with hnsw.ef_search=40" in index.searcher.description
    before = index.searcher.digest()
    database.execute("REINDEX TABLE items")
    assert index.searcher.digest() != before


@pytest.mark.parametrize(
    "method", ["hnsw ((embedding::halfvec(8)) halfvec_ip_ops)", "hnsw (embedding vector_ip_ops) WHERE id < 'item-50'"]
)
def test_an_index_that_the_search_cannot_use_is_named(database, vectors, method):
    database.fill(IDS, vectors, method)
    index = read(database)
    assert ("through no index" in index.searcher.description, "items_embedding_idx" in index.notices[0]) == (True, True)


def test_a_table_that_changes(database, vectors):
    database.fill(IDS[:58], vectors[:58], "hnsw (embedding vector_cosine_ops)")
    searcher = read(database).searcher
    digests = [searcher.digest()]
    assert read(database).searcher.digest() == digests[0]
    database.execute("REINDEX TABLE items")
    digests.append(searcher.digest())
    database.execute(f"INSERT INTO items VALUES ('new', '{vectors[58].tolist()}'), ('newer', '{vectors[59].tolist()}')")
    assert len({*digests, searcher.digest()}) == 3
    queries = np.stack([vectors[58], np.zeros(8), vectors[59], np.full(8, np.nan), vectors[58], vectors[7]])
    (new,), zero, (newer,), nan, (again,), (known,) = searcher.search(queries.astype(np.float32), 1)
    assert (new < 0, newer < 0, new != newer, again, zero, nan, known) == (True, True, True, new, [], [], 7)


def test_names_are_never_sql(database):
    database.execute(
        """CREATE SCHEMA "Shop"; CREATE TABLE "Shop"."a""; DROP 100%s $1"
            ("The ""Key" int PRIMARY KEY, "v {x}" vector(2));
        INSERT INTO "Shop"."a""; DROP 100%s $1" VALUES (7, '[0,2]'), (10, '[3,0]'), (11, NULL)"""
    )
    index = read(database, table='Shop.a"; DROP 100%s $1')
    assert (index.ids, index.searcher.search(np.float32([[0, 1]]), 5)) == (["10", "7"], [[1, 0]])
    assert "1 row(s)" in index.notices[0]


def test_what_does_not_fit_is_named(database, vectors):
    with pytest.raises(InputError, match="has no table of vectors"):
        read(database)
    database.fill(IDS, 2 * vectors, "hnsw (embedding vector_cosine_ops)")
    database.execute("ALTER TABLE items ADD same text DEFAULT 'x', ADD nothing text")
    for choice, message in [
        ({"table": "items; DROP TABLE items"}, "is not a table of vectors; there are items"),
        ({"vector_column": "id"}, "is not a vector column"),
        ({"id_column": "same"}, 'the id "x" is there 60 times'),
        ({"id_column": "nothing"}, "is null"),
        ({"distance": "l2"}, "not of unit length"),
        ({"parameters": {"hsnw.ef_search": "9"}}, 'did you mean "hnsw.ef_search"'),
        ({"parameters": {"hnsw.ef_search": "many"}}, "invalid value"),
    ]:
        with pytest.raises(InputError, match=message):
            read(database, **choice)
    database.execute("CREATE INDEX ON items USING hnsw (embedding vector_ip_ops)")
    with pytest.raises(InputError, match="give --index-distance"):
        read(database)


def test_the_password_comes_from_the_environment(database, vectors, monkeypatch):
    database.fill(IDS, vectors)
    database.execute("CREATE ROLE reader LOGIN PASSWORD 'swordfish'; GRANT SELECT ON items TO reader")
    address = database.server.address(database.name, "reader")
    monkeypatch.setenv("PGPASSWORD", "wrong")
    with pytest.raises(InputError, match="authentication failed"):
        read_postgres(address, TableChoice(), {})
    monkeypatch.setenv("PGPASSWORD", "swordfish")
    searcher = read_postgres(address, TableChoice(), {}).searcher
    assert searcher.search(vectors[3:4], 1) == [[3]]
    assert b"swordfish" not in pickle.dumps(searcher)


def test_a_database_that_is_down_is_an_error_and_one_that_is_back_is_used(database, vectors):
    database.fill(IDS, vectors)
    idle, busy = read(database).searcher, read(database).searcher
    assert idle.search(vectors[:1], 1) == busy.search(vectors[:1], 1) == [[0]]
    database.server.stop()
    try:
        with pytest.raises(RunError, match="did not answer"):
            busy.search(vectors[:1], 1)
        with pytest.raises(InputError, match="could not be read"):
            read(database)
    finally:
        database.server.start()
    assert idle.search(vectors[:1], 1) == busy.search(vectors[:1], 1) == [[0]]
    database.execute("DROP TABLE items")
    with pytest.raises(RunError, match="does not exist"):
        busy.search(vectors[:1], 1)
