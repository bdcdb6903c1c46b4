"""Transactions with PostgreSQL, none of which waits without end."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from weakref import finalize

import psycopg
from pgvector.psycopg import register_vector
from psycopg.conninfo import conninfo_to_dict
from psycopg_pool import ConnectionPool

from cig_core.credentials import redact
from cig_core.errors import RunError
from cig_core.indexes import for_libpq

_ADDRESS_DEFAULTS = {"connect_timeout": 10, "keepalives_idle": 10, "tcp_user_timeout": 30_000}
_TIMEOUTS = {"statement_timeout": "60s", "lock_timeout": "5s"}
_GRACE_SECONDS = 5  # how much longer than a statement's time-out we wait for the server to report it
_MOST_CONNECTIONS = 16


class Connection(psycopg.Connection[tuple[Any, ...]]):
    """The server enforces a statement's time-out, so one that is frozen needs another on our side."""

    seconds: float | None = 10

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        try:
            return super().wait(gen, interval, timeout or self.seconds)
        except psycopg.OperationalError:
            if self.info.transaction_status == psycopg.pq.TransactionStatus.ACTIVE:  # it never answered
                self.close()
            raise

    def set_for_transaction(self, settings: Mapping[str, str]) -> None:
        statement = """
            SELECT count(set_config(name, value, true)) FROM unnest($1::text[], $2::text[]) AS given(name, value)
        """
        self.execute(statement, [list(settings), list(settings.values())])


class Database:
    """All that one caller does is one read-only transaction. So it sees one snapshot, and its settings hold behind a
    pooler such as PgBouncer, which may give each transaction to another server process."""

    def __init__(self, address: str, timeouts: Mapping[str, str]) -> None:
        """Of `timeouts`, only PostgreSQL's statement_timeout and lock_timeout are taken."""
        self._address, self._timeouts = address, {name: timeouts.get(name, usual) for name, usual in _TIMEOUTS.items()}
        self._options: dict[str, Any] = _ADDRESS_DEFAULTS | conninfo_to_dict(for_libpq(address))
        self._options |= {
            "autocommit": True,
            "client_encoding": "utf8",  # or a SQL_ASCII database gives bytes
            "cursor_factory": psycopg.RawCursor,
            "prepare_threshold": None,  # a prepared statement may switch to another plan, and so to other results
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return Database, (self._address, self._timeouts)

    @contextmanager
    def first_transaction(self) -> Iterator[Connection]:
        """On a connection of its own, since a pool does not say why it cannot connect. Raises psycopg's errors."""
        with Connection.connect(**self._options) as connection:
            _configure(connection)
            with self._transaction_on(connection):
                yield connection

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        try:
            with self._pool.connection() as connection, self._transaction_on(connection):
                yield connection
        except psycopg.Error as error:
            raise RunError(f"the database did not answer: {cause_of(error)}") from error

    @contextmanager
    def _transaction_on(self, connection: Connection) -> Iterator[None]:
        with connection.transaction():
            connection.set_for_transaction(self._timeouts)
            found = connection.execute("SELECT extract(epoch FROM current_setting('statement_timeout')::interval)")
            seconds = float(found.fetchall()[0][0])
            connection.seconds = seconds + _GRACE_SECONDS if seconds else None
            try:
                yield
            finally:
                connection.seconds = Connection.seconds

    @cached_property
    def _pool(self) -> ConnectionPool[Connection]:
        pool = ConnectionPool(
            connection_class=Connection,
            kwargs=self._options,
            configure=_configure,
            check=ConnectionPool.check_connection,
            min_size=0,
            max_size=_MOST_CONNECTIONS,
            timeout=float(self._options["connect_timeout"]) or _ADDRESS_DEFAULTS["connect_timeout"],
            reconnect_timeout=1,  # longer, and its growing pauses would outlast the database's absence
            num_workers=1,
            open=True,
        )
        finalize(self, pool.close, 1)
        return pool


def cause_of(error: Exception) -> str:
    return redact(" ".join(str(error).split()))


def _configure(connection: Connection) -> None:
    if connection.execute("SELECT to_regtype('vector')").fetchone() == (None,):
        raise psycopg.ProgrammingError("it has no pgvector extension on the search path")
    register_vector(connection)
    connection.server_cursor_factory = psycopg.RawServerCursor
    connection.isolation_level, connection.read_only = psycopg.IsolationLevel.REPEATABLE_READ, True
