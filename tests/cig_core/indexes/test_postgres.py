"""A gallery in a real PostgreSQL."""

import os
import pickle
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psycopg
import pytest
from pgvector import Vector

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
    assert index.ids == IDS[:50]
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
    assert (pickle.loads(pickle.dumps(new)), pickle.loads(pickle.dumps(new)).name) == (new, "new")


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


def test_rows_that_were_deleted_hide_no_result(database, vectors, rng):
    database.fill(IDS, vectors, "hnsw (embedding vector_cosine_ops)")
    database.execute("ALTER TABLE items SET (autovacuum_enabled = off); CREATE VIEW every AS SELECT * FROM items")
    searchers = [read(database, table=table).searcher for table in ("items", "every")]
    query = (vectors[7] + 0.05)[None]
    near = query + 0.001 * rng.normal(size=(45, 8))
    rows = ", ".join(f"('gone {number}', '{vector.tolist()}')" for number, vector in enumerate(near))
    database.execute(f"INSERT INTO items VALUES {rows}")
    database.execute("DELETE FROM items WHERE id LIKE 'gone%'")
    assert [searcher.search(query, 5) for searcher in searchers] == [exact(vectors, query, 5)] * 2


def test_what_a_view_or_a_policy_hides_is_stated(database, vectors):
    database.fill(IDS, vectors, "hnsw (embedding vector_cosine_ops)")
    database.execute(
        """CREATE VIEW few AS SELECT * FROM items WHERE id < 'item-20';
        CREATE ROLE tenant; GRANT SELECT ON items, few TO tenant;
        ALTER TABLE items ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON items USING (id < 'item-50')"""
    )
    assert read(database, table="items").notices == ()  # its owner sees every row
    index = read(database, {"hnsw.ef_search": "6"}, table="few")
    assert re.search(r"few is a view.* 20 rows.*as few as [0-5] of 6 .*iterative_scan", " ".join(index.notices))
    assert min(map(len, index.searcher.search(vectors[20:], 6))) < 6  # as the user's own search has them
    index = read_postgres(database.address + "&options=-crole%3Dtenant", TableChoice("items"), {})
    assert re.search(r"Row-level security.* 50 rows", " ".join(index.notices))


def test_a_database_with_no_encoding(postgres_server, vectors):
    database = postgres_server.new_database("ENCODING 'SQL_ASCII' TEMPLATE template0")
    database.fill(["a", "é"], vectors[:2])
    index = read(database)
    assert (index.ids, index.searcher.search(vectors[1:2], 1)) == (["a", "é"], [[1]])


def test_nothing_rests_on_an_earlier_transaction(database, vectors, monkeypatch):
    """A pooler such as PgBouncer may give each transaction to another server process."""
    database.fill(IDS, vectors, "hnsw (embedding vector_cosine_ops)")
    transactions, execute = [], psycopg.Connection.execute

    def noting(connection, statement, *arguments, **options):
        cursor = execute(connection, statement, *arguments, **options)
        if "to_regtype" not in str(statement):
            transactions.append(execute(connection, "SELECT transaction_timestamp()").fetchone())
        return cursor

    monkeypatch.setattr(psycopg.Connection, "execute", noting)
    read(database, {"hnsw.ef_search": "9"})
    assert len(transactions) > len(set(transactions)) == 1


def test_no_call_waits_without_end(database, vectors, monkeypatch):
    database.fill(IDS, vectors)
    index = read(database, {"lock_timeout": "50ms"})
    calls = (index.searcher.digest, lambda: index.refreshed(), lambda: index.searcher.search(vectors, 1))
    with ThreadPoolExecutor(1) as thread, psycopg.connect(database.address) as other:
        other.execute("LOCK TABLE items")
        for call in calls:
            with pytest.raises(RunError, match="lock timeout"):
                thread.submit(call).result(20)
        with pytest.raises(InputError, match="lock timeout"):
            read(database, {"lock_timeout": "50ms"})

    searcher = index.searcher
    with searcher.database.transaction() as connection:
        frozen = connection.info.backend_pid  # of this test's own server
    os.kill(frozen, signal.SIGSTOP)
    try:
        with monkeypatch.context() as patch, pytest.raises(RunError, match="did not answer"):
            patch.setattr("cig_core.indexes.postgres_connection.Connection.seconds", 2.1)
            searcher.search(vectors, 1)
    finally:
        os.kill(frozen, signal.SIGCONT)
    assert searcher.search(vectors[:1], 1) == [[0]]


@pytest.mark.parametrize("table", ["items", "every"])
def test_only_what_has_changed_is_read_again(database, vectors, monkeypatch, table):
    database.fill(IDS[:58], vectors[:58], "hnsw (embedding vector_cosine_ops)")
    database.execute("CREATE VIEW every AS SELECT * FROM items")
    index, read_vectors, to_numpy = read(database, table=table), [], Vector.to_numpy
    digest = index.searcher.digest()
    monkeypatch.setattr(Vector, "to_numpy", lambda vector: read_vectors.append(vector) or to_numpy(vector))
    assert (index.refreshed() is index, index.searcher.digest(), read_vectors) == (True, digest, [])
    database.execute(
        f"""DELETE FROM items WHERE id = 'item-03'; INSERT INTO items VALUES ('a', '{vectors[58].tolist()}');
        UPDATE items SET embedding = '{vectors[59].tolist()}' WHERE id = 'item-00'"""
    )
    now = index.refreshed()
    rows = [58, 59, 1, 2, *range(4, 58)]
    assert (now.ids, len(read_vectors), index.ids) == (["a", *IDS[:3], *IDS[4:58]], 2, IDS[:58])
    assert np.array_equal(now.vectors, vectors[rows])
    assert now.searcher.search(vectors[58:], 1) == [[0], [1]]
    assert now.searcher.digest() == index.searcher.digest() == read(database, table=table).searcher.digest() != digest
    assert now.refreshed() is now
    database.execute("DELETE FROM items")
    with pytest.raises(RunError, match="0 ids"):
        now.refreshed()


def test_a_column_that_takes_anothers_name_is_a_change(database, vectors):
    database.fill(IDS, vectors)
    database.execute(f"ALTER TABLE items ADD new vector(8) DEFAULT '{vectors[0].tolist()}'")
    index = read(database, vector_column="embedding")
    database.execute("ALTER TABLE items RENAME embedding TO old; ALTER TABLE items RENAME new TO embedding")
    assert (index.refreshed().vectors == vectors[0]).all()
