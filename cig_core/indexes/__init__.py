"""A user's own index: its vectors, its search, and where it lies."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np
from numpy.typing import NDArray

from cig_core.digests import digest
from cig_core.errors import InputError, RunError, reraising

_UNIT_WITHIN = 2e-3  # float16's rounding
_SCHEME = re.compile(r"postgres(ql)?(\+\w+)?://")  # SQLAlchemy's addresses name their driver after a +


class UnknownRow(int):
    """The row of an id that the gallery does not know. It is the same negative number in every thread and process, so
    that votes for one new item add up."""

    name: str

    def __new__(cls, name: str) -> "UnknownRow":
        row = super().__new__(cls, -1 - int(digest(name)[:15], 16))
        row.name = name
        return row

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return UnknownRow, (self.name,)


class SearchIndex(Protocol):
    """An index with a search of its own. It can be pickled, and called from several threads."""

    @property
    def description(self) -> str:
        """In words, with its search settings and without credentials."""

    def search(self, queries: NDArray[np.float32], depth: int) -> list[list[int]]:
        """For each of the (m, d) queries, at most `depth` gallery rows, best first. All m go in one batch.

        No list depends on another query. A query's length does not matter, and one that is zero or not finite gets an
        empty list. An id that the gallery does not know is a rival all the same: it is an UnknownRow.
        An index that cannot be reached raises RunError.
        """
        positions, unit_queries = directions(queries)
        if not positions or depth < 1:
            return [[] for _ in queries]
        lists = dict(zip(positions, self.nearest(unit_queries, depth), strict=True))
        return [lists.get(position, []) for position in range(len(queries))]

    def nearest(self, queries: NDArray[np.float32], depth: int) -> list[list[int]]:
        """As `search`, for one or more queries of unit length, and a depth above 0."""

    def digest(self) -> str:
        """Of its content and its search settings as they are now. A table is read again only if it has changed."""


def directions(queries: NDArray[np.float32]) -> tuple[list[int], NDArray[np.float32]]:
    """The positions of the queries that have a direction, and those queries at unit length."""
    lengths = np.linalg.norm(np.asarray(queries, np.float64), axis=1)
    usable = np.flatnonzero(np.isfinite(lengths) & (lengths > 0))
    return usable.tolist(), np.ascontiguousarray(queries[usable] / lengths[usable, None], np.float32)


@dataclass(frozen=True)
class TableChoice:
    """What the user said of a table, in a database or in parquet. What is None is found from its schema."""

    table: str | None = None
    id_column: str | None = None
    vector_column: str | None = None
    distance: str | None = None


@dataclass(frozen=True)
class VectorFile:
    """What one file of an index holds."""

    vectors: NDArray[np.float32]
    labels: NDArray[np.int64]  # what its search returns for each vector: the row, unless FAISS was given others
    path: Path = Path()
    exact: bool = True  # its search compares the query with every vector, uncompressed
    lossy: bool = False
    in_order_added: bool = True  # inverted lists forget that order, and are given in the order of their labels
    faiss_index: Any = None

    @property
    def has_own_labels(self) -> bool:
        return hasattr(self.faiss_index, "id_map") or not np.array_equal(self.labels, np.arange(len(self.labels)))


@dataclass(frozen=True)
class Index:
    """Its rows are the gallery's rows."""

    ids: list[str]
    vectors: NDArray[np.float32]
    searcher: SearchIndex | None = None  # None where exact search over `vectors` is what serves
    lossy: bool = False  # it keeps only compressed vectors, and `vectors` are what they decode to
    notices: tuple[str, ...] = ()
    shards: tuple[range, ...] = ()  # the rows that came from each file
    unconfirmed: tuple[int, ...] = ()  # rows whose id rests on a guess at the order of --ids, until their images agree
    read_if_changed: Callable[[], "Index | None"] | None = None

    def refreshed(self) -> "Index":
        """This very object if its table or files have not changed, which is found without fetching a vector. Otherwise
        a new one, whose rows are numbered anew. Raises RunError if they cannot be read now."""
        with reraising(InputError, RunError, "the index has changed, and cannot be read as it is now"):
            now = (self.read_if_changed and self.read_if_changed()) or self
        if (width := now.vectors.shape[1]) != self.vectors.shape[1]:
            raise RunError(f"the index has changed from dimension {self.vectors.shape[1]} to {width}")
        return now


def lengths(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors))


def all_unit(vectors: NDArray[np.float32]) -> bool:
    return bool(np.allclose(lengths(vectors), 1, rtol=0, atol=_UNIT_WITHIN))


def is_database(location: object) -> bool:
    return isinstance(location, str) and _SCHEME.match(location) is not None


def for_libpq(address: str) -> str:
    return _SCHEME.sub("postgresql://", address, count=1)


def holds_password(address: str) -> bool:
    return re.search(r"^[^:]*://[^@?]*:.*@|[?&]\w*(password|secret|_key)=", unquote(address)) is not None


def is_on_this_machine(address: str) -> bool:
    """Whether it plainly names a loopback address or a socket's folder. Any doubt counts against it."""
    parts = urlsplit(address)
    if parts.fragment or address.count("@") > min(1, parts.netloc.count("@")):  # libpq would split it elsewhere
        return False
    options = parse_qs(parts.query)
    hosts = [unquote(parts.netloc.rpartition("@")[2]), *options.get("host", ())]
    local = r"(localhost|127\.0\.0\.1|\[::1\]|/[^,]*|)(:\d+)?"
    return options.keys().isdisjoint({"hostaddr", "service"}) and all(re.fullmatch(local, host) for host in hosts)
