"""A gallery in PostgreSQL, searched by pgvector."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any, TypeVar
from weakref import finalize

import numpy as np
import psycopg
from numpy.typing import NDArray
from pgvector import Vector
from pgvector.psycopg import register_vector
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict

from cig_core.credentials import redact
from cig_core.digests import digest
from cig_core.errors import InputError, RunError
from cig_core.indexes.addresses import for_libpq
from cig_core.indexes.ids import check_distinct
from cig_core.indexes.index import Index, all_unit
from cig_core.indexes.postgres_catalog import DISTANCES, Connection, VectorTable, describe_table, search_settings
from cig_core.indexes.search import directions

T = TypeVar("T")

# A server that has vanished must give an error, not a wait without end. The address may set others.
_CONNECTION_DEFAULTS = {"connect_timeout": 10, "keepalives_idle": 10, "tcp_user_timeout": 30_000}
_SEARCH_TIMEOUT = {"statement_timeout": "60s"}
_SET_FOR_TRANSACTION = "SELECT set_config(name, value, true) FROM unnest($1::text[], $2::text[]) AS given(name, value)"


@dataclass(frozen=True)
class TableChoice:
    """What the user said of the table. What is None is found in the database's catalog."""

    table: str | None = None
    id_column: str | None = None
    vector_column: str | None = None
    distance: str | None = None


def read_postgres(address: str, choice: TableChoice, parameters: Mapping[str, str]) -> Index:
    try:
        database = Database(address)
        with database.connect() as connection:
            table = describe_table(connection, choice.table, choice.id_column, choice.vector_column, choice.distance)
            settings = search_settings(connection, table, parameters)
            rows = list(_rows(connection, table))
            first = next((vector for _, vector in rows if vector is not None), None)
            indexed = first is not None and _goes_through_index(connection, table, settings, first)
    except (psycopg.Error, UnicodeError) as error:
        raise InputError(f"the database could not be read: {_cause(error)}") from error
    if any(name is None for name, _ in rows):
        raise InputError(f'{table.name} has a row whose "{table.id_column}" is null')
    ids, found = [name for name, vector in rows if vector is not None], [v for _, v in rows if v is not None]
    check_distinct(ids, table.name)
    if len(widths := {len(vector) for vector in found}) > 1:
        raise InputError(f"{table.name} holds vectors of several dimensions: {sorted(widths)}")
    vectors = np.array(found, np.float32)
    if table.distance != "cosine" and not all_unit(vectors):
        raise InputError(
            f"{table.name} ranks vectors that are not of unit length by {DISTANCES[table.distance].in_words}; "
            "certificates assume cosine search"
        )
    notices = []
    if table.index_names and not indexed:
        notices.append(
            f"The audit's search is an exact scan, and does not go through {' or '.join(table.index_names)}. If your "
            "service's does, it is not the search that was audited."
        )
    if len(ids) < len(rows):
        notices.append(f"{len(rows) - len(ids):,} row(s) of {table.name} have no vector, so no search finds them.")
    return Index(ids, vectors, PostgresSearch(database, table, settings, ids, indexed), notices=tuple(notices))


class Database:
    """Lends each caller a connection of its own, and keeps it for the next."""

    def __init__(self, address: str) -> None:
        self._address, self._given = address, conninfo_to_dict(for_libpq(address))
        self._idle: SimpleQueue[Connection] = SimpleQueue()
        finalize(self, _close_all, self._idle)

    def __reduce__(self) -> tuple[Any, ...]:
        return Database, (self._address,)

    def connect(self) -> Connection:
        options: dict[str, Any] = _CONNECTION_DEFAULTS | self._given
        # A prepared statement may switch to another plan after a few calls, and so to other results.
        connection = psycopg.connect(
            **options, autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor
        )
        try:
            if connection.execute("SELECT to_regtype('vector')").fetchone() == (None,):
                raise psycopg.ProgrammingError("it has no pgvector extension on the search path")
            register_vector(connection)
        except psycopg.Error:
            connection.close()
            raise
        return connection

    def ask(self, work: Callable[[Connection], T]) -> T:
        """`work` only reads, so it is done again if a kept connection turns out to have been dropped."""
        try:
            with suppress(Empty):
                kept = self._idle.get_nowait()
                try:
                    return self._use(kept, work)
                except psycopg.Error:
                    if not kept.broken:
                        raise
            return self._use(self.connect(), work)
        except psycopg.Error as error:
            raise RunError(f"the database did not answer: {_cause(error)}") from error

    def _use(self, connection: Connection, work: Callable[[Connection], T]) -> T:
        try:
            result = work(connection)
        except BaseException:
            if not connection.broken:
                connection.close()
            raise
        self._idle.put(connection)
        return result


class PostgresSearch:
    def __init__(
        self, database: Database, table: VectorTable, settings: Mapping[str, str], ids: list[str], indexed: bool
    ) -> None:
        self._indexed = indexed
        self._database, self._table, self._settings = database, table, dict(settings)
        self._rows = {name: row for row, name in enumerate(ids)}

    @property
    def description(self) -> str:
        table = self._table
        how = f"its {' or '.join(table.methods) or 'own'} index" if self._indexed else "no index"
        settings = ", ".join(f"{name}={value}" for name, value in self._settings.items())
        return (
            f"pgvector, on {table.name}.{table.vector_column} by {DISTANCES[table.distance].in_words}, through {how}"
            + (f", with {settings}" if settings else "")
        )

    def search(self, queries: NDArray[np.float32], depth: int) -> list[list[int]]:
        results: list[list[int]] = [[] for _ in queries]
        positions, unit_queries = directions(queries)
        if not positions or depth < 1:
            return results
        statement, settings = _nearest(self._table, depth), _SEARCH_TIMEOUT | self._settings

        def one_round_trip(connection: Connection) -> list[Any]:
            # A pipeline is one transaction, so the settings reach the search through a connection pooler too.
            with connection.pipeline():
                connection.execute(_SET_FOR_TRANSACTION, [list(settings), list(settings.values())])
                found = connection.execute(statement, [[Vector(query) for query in unit_queries]])
            return found.fetchall()

        for position, (names,) in zip(positions, self._database.ask(one_round_trip), strict=True):
            results[position] = [self._rows[name] if name in self._rows else _unknown(name) for name in names]
        return results

    def digest(self) -> str:
        def content(connection: Connection) -> tuple[str, tuple[int, ...]]:
            rows = hashlib.sha256()
            for name, vector in _rows(connection, self._table):
                if vector is not None:
                    rows.update(repr(name).encode() + vector.astype("<f4").tobytes())
            return rows.hexdigest(), self._table.index_builds(connection)

        return digest(self._database.ask(content), self._table.distance, self._settings)


def _nearest(table: VectorTable, depth: int) -> sql.Composed:
    return sql.SQL(
        "SELECT ARRAY(SELECT item.{id}::text FROM {table} AS item WHERE item.{vector} IS NOT NULL"
        " ORDER BY item.{vector} {operator} copy.query::{kind} LIMIT {depth})"
        " FROM unnest($1::vector[]) WITH ORDINALITY AS copy(query, place) ORDER BY copy.place"
    ).format(
        id=sql.Identifier(table.id_column),
        table=table.identifier,
        vector=sql.Identifier(table.vector_column),
        operator=sql.SQL(DISTANCES[table.distance].operator),
        kind=sql.Identifier(table.vector_type),
        depth=sql.Literal(int(depth)),
    )


def _goes_through_index(connection: Connection, table: VectorTable, settings: Mapping[str, str], query: Any) -> bool:
    with connection.transaction():
        connection.execute(_SET_FOR_TRANSACTION, [list(settings), list(settings.values())])
        plan = connection.execute(sql.SQL("EXPLAIN ") + _nearest(table, 10), [[Vector(query)]])
        return any("Order By:" in line for (line,) in plan)  # only a scan of an index is ordered by an operator


def _rows(connection: Connection, table: VectorTable) -> Iterator[tuple[Any, Any]]:
    """Ids and vectors, in an order that depends neither on where the rows lie nor on the database's locale."""
    statement = sql.SQL('SELECT {id}::text COLLATE "C", {vector}::vector FROM {table} ORDER BY 1').format(
        id=sql.Identifier(table.id_column), vector=sql.Identifier(table.vector_column), table=table.identifier
    )
    for name, vector in connection.cursor().stream(statement, binary=True):
        yield name, None if vector is None else vector.to_numpy()


def _unknown(name: str | None) -> int:
    """The same negative number in every thread and process, so that votes for one new row add up."""
    return -1 - int(digest(name)[:15], 16)


def _cause(error: Exception) -> str:
    return redact(" ".join(str(error).split()))


def _close_all(connections: SimpleQueue[Connection]) -> None:
    while not connections.empty():
        connections.get().close()
