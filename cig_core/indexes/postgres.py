"""A gallery in PostgreSQL: reads its rows, and searches it through pgvector as its owner does."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import psycopg
from numpy.typing import NDArray
from pgvector import Vector
from psycopg import sql

from cig_core.digests import digest
from cig_core.errors import InputError, RunError, reraising
from cig_core.indexes import Index, SearchIndex, TableChoice, UnknownRow, all_unit, directions
from cig_core.indexes.ids import check_distinct
from cig_core.indexes.postgres_catalog import DISTANCES, VectorTable, describe_table, search_settings
from cig_core.indexes.postgres_connection import Connection, Database, cause_of

_ROWS_A_FETCH = 2000  # the time-out is for each fetch, so it does not limit the size of a table

# The transaction that wrote the row, and where it lies. The column's number tells when another has taken its name.
# A database that is made again, or restored, can repeat all of those, so they count only until the server restarts.
_STORED_VERSION = """concat_ws(' ', extract(epoch FROM pg_postmaster_start_time()), tableoid, xmin, ctid,
    (SELECT attnum FROM pg_attribute WHERE attrelid = {table_name}::regclass AND attname = {vector_name}))"""
_HASHED_VERSION = "encode(sha256(vector_send({vector}::vector)), 'base64')"
_STAMP = "SELECT count(*), sum(hashtextextended(concat({id}, ' ', {version}), 0)) FROM {rows}"
_COUNT_WITHOUT_VECTOR = "SELECT count(*) FROM {table} WHERE {vector} IS NULL"
_TRIAL_SEARCHES = 16  # from the table's own vectors, and as many from random ones


@dataclass(frozen=True)
class Snapshot:
    ids: list[str]  # in an order that depends neither on where the rows lie nor on the database's locale
    versions: list[str]
    vectors: NDArray[np.float32]
    stamp: tuple[Any, ...]  # a few numbers that change with any row
    index_builds: tuple[int, ...]  # they change whenever the index is built again

    @cached_property
    def digest(self) -> str:
        rows = hashlib.sha256()
        for name, vector in zip(self.ids, self.vectors, strict=True):
            rows.update(repr(name).encode() + vector.astype("<f4").tobytes())
        return rows.hexdigest()


def _read_snapshot(connection: Connection, table: VectorTable, before: Snapshot | None = None) -> Snapshot:
    """`before` itself, if nothing has changed. Otherwise the vectors that it has are taken from it."""
    (stamp,) = connection.execute(_filled(_STAMP, table))
    index_builds = table.index_builds(connection)
    if before is not None and (before.stamp, before.index_builds) == (stamp, index_builds):
        return before
    listed = connection.execute(_filled('SELECT {id} COLLATE "C", {version} FROM {rows} ORDER BY 1', table)).fetchall()
    ids, versions = [name for name, _ in listed], [version for _, version in listed]
    if None in ids:
        raise InputError(f'{table.name} has a row whose "{table.id_column}" is null')
    check_distinct(ids, table.name)
    known = dict(zip(zip(before.ids, before.versions, strict=True), before.vectors, strict=True)) if before else {}
    fresh = _vectors(connection, table, [row[0] for row in listed if row not in known] if before else None)
    vectors = [known[row] if row in known else fresh[row[0]] for row in listed]
    if len(widths := {len(vector) for vector in vectors}) > 1:
        raise InputError(f"{table.name} holds vectors of several dimensions: {sorted(widths)}")
    return Snapshot(ids, versions, np.array(vectors, np.float32), stamp, index_builds)


def _vectors(connection: Connection, table: VectorTable, ids: list[str] | None) -> dict[str, NDArray[np.float32]]:
    """Of the rows with these ids, or of all."""
    statement = "SELECT {id}, {vector}::vector FROM {rows} AND ($1::text[] IS NULL OR {id} = ANY($1))"
    with connection.cursor("vectors", binary=True) as cursor:
        cursor.itersize = _ROWS_A_FETCH
        return {name: vector.to_numpy() for name, vector in cursor.execute(_filled(statement, table), [ids])}


def _filled(statement: str, table: VectorTable, **parts: sql.Composable) -> sql.Composed:
    statement = statement.replace("{rows}", "{table} WHERE {vector} IS NOT NULL").replace("{id}", "{id}::text")
    return sql.SQL(statement.replace("{version}", _STORED_VERSION if table.has_versions else _HASHED_VERSION)).format(
        id=sql.Identifier(table.id_column),
        vector=sql.Identifier(table.vector_column),
        table=table.identifier,
        vector_name=sql.Literal(table.vector_column),
        table_name=sql.Literal(table.identifier.as_string()),
        **parts,
    )


@dataclass(frozen=True)
class PostgresSearch(SearchIndex):
    database: Database
    table: VectorTable
    settings: Mapping[str, str]
    rows: Snapshot  # the gallery's; the table may have changed since
    indexed: bool = False
    # HNSW finds ef_search rows, and then drops those that were deleted and not yet vacuumed. A list that is shorter
    # than this has lost rows in that way, and an exact scan completes it.
    usual_length: int = 0

    def tried(self, connection: Connection) -> "PostgresSearch":
        """Finds out whether the search goes through an index, and how many rows that gives."""
        table, rows = self.table, self.rows
        connection.set_for_transaction(self.settings)
        plan = connection.execute(sql.SQL("EXPLAIN ") + _nearest(table, 10), [[Vector(rows.vectors[0])]])
        # Only a scan of an index is ordered by an operator.
        search = replace(self, indexed=any("Order By:" in line for (line,) in plan))
        length = search.unfiltered_length
        if length and (table.is_view or table.row_security or table.methods != ("hnsw",)):
            random = np.random.default_rng(0)
            own = rows.vectors[random.integers(len(rows.ids), size=_TRIAL_SEARCHES)]
            _, queries = directions(np.concatenate([own, random.standard_normal(own.shape, np.float32)]))
            length = min(map(len, _found(connection, table, queries, length)))
        # Rows that were just deleted must not make short lists pass for the usual ones.
        return replace(search, usual_length=max(length, self.usual_length))

    @property
    def unfiltered_length(self) -> int:
        """How many rows HNSW gives where nothing is filtered out; 0 for any other search."""
        through_hnsw = self.indexed and "hnsw" in self.table.methods
        return min(int(self.settings["hnsw.ef_search"]), len(self.rows.ids)) if through_hnsw else 0

    @property
    def description(self) -> str:
        table = self.table
        how = f"its {' or '.join(table.methods) or 'own'} index" if self.indexed else "no index"
        settings = ", ".join(f"{name}={value}" for name, value in self.settings.items())
        return (
            f"pgvector, on {table.name}.{table.vector_column} by {DISTANCES[table.distance].in_words}, through {how}"
            + (f", with {settings}" if settings else "")
        )

    def nearest(self, queries: NDArray[np.float32], depth: int) -> list[list[int]]:
        least = min(depth, self.usual_length)
        with self.database.transaction() as connection:
            connection.set_for_transaction(self.settings)
            found = _found(connection, self.table, queries, depth)
            if short := [place for place, names in enumerate(found) if len(names) < least]:
                exact = _found(connection, self.table, queries[short], least, exact=True)
                for place, names in zip(short, exact, strict=True):
                    found[place] = list(dict.fromkeys([*found[place], *names]))[:least]
        return [[self._rows[name] if name in self._rows else UnknownRow(name) for name in names] for names in found]

    def digest(self) -> str:
        with reraising(InputError, RunError, "the index has changed"), self.database.transaction() as connection:
            now = _read_snapshot(connection, self.table, self.rows)
        return digest((now.digest, now.index_builds), self.table.distance, self.settings)

    def read_if_changed(self) -> Index | None:
        with self.database.transaction() as connection:
            now = _read_snapshot(connection, self.table, self.rows)
            return None if now is self.rows else _index(replace(self, rows=now).tried(connection))

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {name: row for row, name in enumerate(self.rows.ids)}


def _found(
    connection: Connection, table: VectorTable, queries: NDArray[np.float32], depth: int, exact: bool = False
) -> list[list[str]]:
    return [names for (names,) in connection.execute(_nearest(table, depth, exact), [list(map(Vector, queries))])]


def _nearest(table: VectorTable, depth: int, exact: bool = False) -> sql.Composed:
    return _filled(
        "SELECT ARRAY(SELECT item.{id} FROM {table} AS item WHERE item.{vector} IS NOT NULL"
        " ORDER BY (item.{vector} {operator} copy.query::{kind}) {past_the_index} LIMIT {depth})"
        " FROM unnest($1::vector[]) WITH ORDINALITY AS copy(query, place) ORDER BY copy.place",
        table,
        operator=sql.SQL(DISTANCES[table.distance].operator),
        kind=sql.Identifier(table.vector_type),
        past_the_index=sql.SQL("+ 0" if exact else ""),
        depth=sql.Literal(int(depth)),
    )


def read_postgres(address: str, choice: TableChoice, parameters: Mapping[str, str]) -> Index:
    try:
        database = Database(address, {name.lower(): value for name, value in parameters.items()})
        with database.first_transaction() as connection:
            table = describe_table(connection, choice)
            settings = search_settings(connection, table, parameters)
            search = PostgresSearch(database, table, settings, _read_snapshot(connection, table)).tried(connection)
            ((without_vector,),) = connection.execute(_filled(_COUNT_WITHOUT_VECTOR, table))
    except (psycopg.Error, UnicodeError) as error:
        raise InputError(f"the database could not be read: {cause_of(error)}") from error
    return replace(_index(search), notices=tuple(_notices(search, without_vector)))


def _index(search: PostgresSearch) -> Index:
    table, rows = search.table, search.rows
    if table.distance != "cosine" and not all_unit(rows.vectors[rows.vectors.any(axis=1)]):  # a zero is left out
        raise InputError(
            f"{table.name} ranks vectors that are not of unit length by {DISTANCES[table.distance].in_words}; "
            "certificates assume cosine search"
        )
    return Index(rows.ids, rows.vectors, search, read_if_changed=search.read_if_changed)


def _notices(search: PostgresSearch, without_vector: int) -> Iterator[str]:
    table, covered = search.table, f"The certificates are about its {len(search.rows.ids):,} rows"
    if table.index_names and not search.indexed:
        yield (
            f"The audit's search is an exact scan, and does not go through {' or '.join(table.index_names)}. If your "
            "service's does, it is not the search that was audited."
        )
    if without_vector:
        yield f"{without_vector:,} row(s) of {table.name} have no vector, so no search finds them."
    if table.row_security:
        yield (
            f"Row-level security applies to {table.name}. {covered} that the audit's role sees, and do not hold for "
            "a role that sees others."
        )
    if table.is_view:
        yield f"{table.name} is a view. {covered}, and count no rival that it leaves out."
    if search.usual_length < search.unfiltered_length and table.methods == ("hnsw",):
        yield (
            f"The filter of {table.name} is applied after its index, and left as few as {search.usual_length} of "
            f"{search.unfiltered_length} results in trial searches. A target that is not returned gets no vote. "
            "hnsw.iterative_scan=strict_order, in your service and as --index-parameter, gives full lists."
        )
