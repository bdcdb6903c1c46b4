"""Asks PostgreSQL's catalog which table holds the gallery, and how it is indexed."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass

from psycopg import sql

from cig_core.errors import InputError, did_you_mean
from cig_core.indexes import TableChoice
from cig_core.indexes.postgres_connection import Connection


@dataclass(frozen=True)
class Distance:
    operator: str
    class_ending: str  # of the operator classes that index it
    in_words: str


DISTANCES = {
    "cosine": Distance("<=>", "_cosine_ops", "cosine distance"),
    "inner-product": Distance("<#>", "_ip_ops", "inner product"),
    "l2": Distance("<->", "_l2_ops", "ℓ2 distance"),
}
_VECTOR_TYPES = ("vector", "halfvec")

_COLUMNS = """
    SELECT space.nspname, class.relname, pg_table_is_visible(class.oid), class.relispartition, attname, typname,
        EXISTS (SELECT FROM pg_index WHERE indrelid = class.oid AND indisprimary AND indnkeyatts = 1
            AND indkey[0] = attnum)
    FROM pg_class AS class
    JOIN pg_namespace AS space ON space.oid = relnamespace
    JOIN pg_attribute ON attrelid = class.oid AND attnum > 0 AND NOT attisdropped
    JOIN pg_type AS type ON type.oid = atttypid
    WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND space.nspname NOT IN ('pg_catalog', 'information_schema')
    ORDER BY 1, 2, attnum
"""
# The relation $1, and those behind it if it is a view.
_SEARCHED = """
    WITH RECURSIVE searched(relation, behind_view) AS (
        SELECT $1::regclass::oid, false
        UNION
        SELECT refobjid, true FROM searched
        JOIN pg_class AS view ON view.oid = relation AND relkind = 'v'
        JOIN pg_rewrite AS rule ON ev_class = relation
        JOIN pg_depend ON classid = 'pg_rewrite'::regclass AND objid = rule.oid AND refclassid = 'pg_class'::regclass
    )
"""
# pgvector's indexes on them and on their partitions. A view may rename its column, so an index behind one is taken to
# be of the column $2.
_INDEXES = f"""{_SEARCHED}
    SELECT DISTINCT index.relname, amname, opcname,
        CASE WHEN behind_view AND attname IS NOT NULL THEN $2 ELSE attname::text END, index.relfilenode::bigint
    FROM searched
    JOIN pg_index ON indrelid = relation OR indrelid IN (SELECT relid FROM pg_partition_tree(relation))
    JOIN pg_class AS index ON index.oid = indexrelid
    JOIN pg_am AS method ON method.oid = index.relam
    JOIN pg_opclass AS operators ON operators.oid = indclass[0]
    LEFT JOIN pg_attribute ON attrelid = indrelid AND attnum = indkey[0]
    WHERE indisvalid AND amname NOT IN ('btree', 'hash', 'gin', 'gist', 'spgist', 'brin')
    ORDER BY 1
"""
# Whether it is a view; whether a policy may hide rows; and whether its rows' xmin and ctid are there to be read.
_PROPERTIES = f"""{_SEARCHED}
    SELECT bool_or(behind_view),
        bool_or(relrowsecurity AND (behind_view OR row_security_active(oid))),
        bool_and(relkind IN ('r', 'p', 'm')) AND has_table_privilege($1::regclass, 'SELECT') AND NOT EXISTS (
            SELECT FROM pg_partition_tree($1::regclass) JOIN pg_foreign_table ON ftrelid = relid)
    FROM searched JOIN pg_class ON oid = relation
"""


@dataclass(frozen=True)
class Column:
    schema: str
    table: str
    on_search_path: bool
    in_partition: bool
    name: str
    type: str
    is_primary_key: bool


@dataclass(frozen=True)
class VectorIndex:
    name: str
    method: str  # hnsw or ivfflat
    operator_class: str
    column: str | None  # None for an index of an expression
    file: int

    @property
    def distance(self) -> str | None:
        return next((name for name, each in DISTANCES.items() if self.operator_class.endswith(each.class_ending)), None)


@dataclass(frozen=True)
class VectorTable:
    schema: str
    table: str
    id_column: str
    vector_column: str
    vector_type: str
    distance: str  # a key of DISTANCES
    methods: tuple[str, ...]  # of the indexes that can serve that distance
    index_names: tuple[str, ...]  # of every index that may be meant for its vectors
    is_view: bool
    row_security: bool
    has_versions: bool  # PostgreSQL says of each row when it was written

    @property
    def name(self) -> str:
        return f"{self.schema}.{self.table}"

    @property
    def identifier(self) -> sql.Identifier:
        return sql.Identifier(self.schema, self.table)

    def index_builds(self, connection: Connection) -> tuple[int, ...]:
        """An index that is built again has other random choices, and so other results. It also has a new file."""
        indexes = _indexes(connection, self.identifier, self.vector_column)
        return tuple(
            each.file for each in indexes if (each.column, each.distance) == (self.vector_column, self.distance)
        )


def describe_table(connection: Connection, choice: TableChoice) -> VectorTable:
    """Names are only compared with the catalog's, and it is the catalog's that go into SQL, quoted."""
    table, id_column, vector_column, distance = astuple(choice)
    columns = _columns_of(table, [Column(*row) for row in connection.execute(_COLUMNS)])
    schema, table = columns[0].schema, columns[0].table
    vectors = {column.name: column.type for column in columns if column.type in _VECTOR_TYPES}
    vector_column = _chosen(vector_column, list(vectors), list(vectors), f"vector column in {table}", "vector-column")
    names = [column.name for column in columns]
    likely = ["id"] if "id" in names else [column.name for column in columns if column.is_primary_key]
    id_column = _chosen(id_column, names, likely, f"id column in {table}", "id-column")

    indexes = _indexes(connection, sql.Identifier(schema, table), vector_column)
    own = [each for each in indexes if each.column == vector_column]
    if own and distance is None and not any(each.distance for each in own):
        raise InputError(f"{table} is indexed with {own[0].operator_class}; certificates assume cosine search")
    indexed = sorted({each.distance for each in own if each.distance})
    distance = _chosen(distance, list(DISTANCES), indexed or ["cosine"], f"distance for {table}", "distance")
    methods = tuple(sorted({each.method for each in own if each.distance == distance}))
    index_names = tuple(each.name for each in indexes if each.column in (None, vector_column))
    (properties,) = connection.execute(_PROPERTIES, [sql.Identifier(schema, table).as_string(connection)])
    return VectorTable(
        schema, table, id_column, vector_column, vectors[vector_column], distance, methods, index_names, *properties
    )


def search_settings(connection: Connection, table: VectorTable, parameters: Mapping[str, str]) -> dict[str, str]:
    """The settings of the table's kind of index as they are now, and the user's. Every search sets them all again."""
    connection.execute("SELECT '[1]'::vector")  # loads the extension, which then declares its settings
    found = connection.execute("SELECT lower(name), current_setting(name) FROM pg_settings ORDER BY 1")
    known: dict[str, str] = dict(found.fetchall())
    settings = {name: value for name, value in known.items() if name.partition(".")[0] in table.methods}
    if table.methods:
        # The planner would choose between the index and an exact scan by statistics that change.
        settings["enable_sort"] = "off"
    for name, value in parameters.items():
        if name.lower() not in known:
            raise InputError(f'PostgreSQL has no setting "{name}"{did_you_mean(name, known)}')
        settings[name.lower()] = value
    return settings


def _columns_of(table: str | None, columns: Sequence[Column]) -> list[Column]:
    def name(column: Column) -> str:
        qualified = f"{column.schema}.{column.table}"
        return column.table if column.on_search_path and table != qualified else qualified

    vectors = [column for column in columns if column.type in _VECTOR_TYPES]
    tables = list(dict.fromkeys(name(column) for column in vectors))
    likely = list(dict.fromkeys(name(column) for column in vectors if not column.in_partition))
    chosen = _chosen(table, tables, likely, "table of vectors", "table")
    return [column for column in columns if name(column) == chosen]


def _chosen(given: str | None, possible: Sequence[str], likely: Sequence[str], what: str, flag: str) -> str:
    if given is None and len(likely) == 1:
        return likely[0]
    if not possible:
        raise InputError(f"the database has no {what}")
    options = ", ".join((possible if given else likely or possible)[:20])
    if given is None:
        raise InputError(f"give --index-{flag}, the {what}: one of {options}")
    if given not in possible:
        raise InputError(f'"{given}" is not a {what}; there are {options}')
    return given


def _indexes(connection: Connection, table: sql.Identifier, column: str) -> list[VectorIndex]:
    return [VectorIndex(*row) for row in connection.execute(_INDEXES, [table.as_string(connection), column])]
