"""A gallery in PostgreSQL, searched by pgvector."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import psycopg

from cig_core.errors import InputError
from cig_core.indexes import Index, all_unit
from cig_core.indexes.postgres_catalog import DISTANCES, describe_table, search_settings
from cig_core.indexes.postgres_connection import Connection, Database, cause_of
from cig_core.indexes.postgres_search import PostgresSearch, Snapshot, count_without_vector, read_snapshot


@dataclass(frozen=True)
class TableChoice:
    """What the user said of the table. What is None is found in the database's catalog."""

    table: str | None = None
    id_column: str | None = None
    vector_column: str | None = None
    distance: str | None = None


def read_postgres(address: str, choice: TableChoice, parameters: Mapping[str, str]) -> Index:
    def read(connection: Connection) -> Index:
        table = describe_table(connection, choice.table, choice.id_column, choice.vector_column, choice.distance)
        settings, rows = search_settings(connection, table, parameters), read_snapshot(connection, table)
        search = PostgresSearch.tried(connection, database, table, settings, rows)
        return replace(_index(rows, search), notices=tuple(_notices(search, count_without_vector(connection, table))))

    try:
        database = Database(address, {name.lower(): value for name, value in parameters.items()})
        return database.ask_first(read)
    except (psycopg.Error, UnicodeError) as error:
        raise InputError(f"the database could not be read: {cause_of(error)}") from error


def _index(rows: Snapshot, search: PostgresSearch) -> Index:
    table = search.table
    if table.distance != "cosine" and not all_unit(rows.vectors[rows.vectors.any(axis=1)]):  # a zero is left out
        raise InputError(
            f"{table.name} ranks vectors that are not of unit length by {DISTANCES[table.distance].in_words}; "
            "certificates assume cosine search"
        )
    return Index(rows.ids, rows.vectors, search, read_if_changed=partial(_read_if_changed, rows, search))


def _read_if_changed(before: Snapshot, search: PostgresSearch) -> Index | None:
    def read(connection: Connection) -> Index | None:
        rows = read_snapshot(connection, search.table, before)
        if rows is before:
            return None
        now = PostgresSearch.tried(connection, search.database, search.table, search.settings, rows)
        # Rows that were just deleted must not make short lists pass for the usual ones.
        return _index(rows, replace(now, usual_length=max(now.usual_length, search.usual_length)))

    return search.database.ask(read)


def _notices(search: PostgresSearch, without_vector: int) -> Iterator[str]:
    table, covered = search.table, f"The certificates are about its {len(search.ids):,} rows"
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
