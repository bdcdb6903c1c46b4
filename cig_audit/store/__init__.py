"""The run store: one SQLite file, to which each finished query is committed at once."""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import tomli_w
from filelock import FileLock, Timeout
from pydantic import ValidationError

from cig_audit.settings.reading import read_toml
from cig_audit.settings.run import applied
from cig_audit.store.upgrade import from_version_1, with_deployed, with_doubt_about_the_index, with_newer_settings
from cig_core.errors import InputError, RunError, reraising
from reports.records import FORMAT_VERSION, GALLERY_IDS, LOCAL_SETTINGS, Provenance, QueryRecord, QueryResult, Run

STORE = "run.sqlite"
_LOCK = ".lock"
_UNCONFIRMED = "the run ended before its last check that the retriever is unchanged; the same command makes it"
_SCHEMA = (
    "CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL)",
    "CREATE TABLE results (position INTEGER PRIMARY KEY, failed INTEGER NOT NULL, json TEXT NOT NULL)",
    "CREATE TABLE blobs (name TEXT PRIMARY KEY, data BLOB NOT NULL)",
)
_HEADING = "# This run's settings, for further commands on this machine. It has your paths, so do not publish it.\n"
_OF_ONE_COMMAND = ("out", "dry_run", "label", "ray")
_UNKNOWN_SERVICE_FILE = "SERVICE.toml"


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        cause = getattr(error, "strerror", None) or error
        raise RunError(
            f"could not write {path}: {cause}. If the disk is full, free some space; nothing saved is lost, "
            "and the same command resumes"
        ) from error


def write_whole(path: Path, data: bytes | str) -> None:
    """The file is either replaced whole or left as it was."""
    part = path.with_name(f".{path.name}.{os.getpid()}.part")
    with _writing(path):
        if path.exists() and not path.is_file():
            raise RunError(f"could not write {path}: it is not an ordinary file")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            part.write_bytes(data.encode() if isinstance(data, str) else data)
            part.replace(path)
        finally:
            part.unlink(missing_ok=True)


def followed(path: Path) -> Path:
    """Where to write a file that the user named, so that a link stays one. A link in a run's folder may have come from
    elsewhere, so it is replaced and never followed."""
    return Path(os.path.realpath(path)) if path.is_symlink() else path


def withdraw(*paths: Path) -> None:
    """Removes a command's earlier verdicts before it starts, so that they cannot pass for new ones if it fails."""
    for path in filter(os.path.isfile, paths):
        with _writing(path):
            path.unlink()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder of a run or a student, and keeps other processes from writing to it."""
    if folder.is_file():
        raise InputError(f"{folder} is a file; --out needs a folder")
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with reraising(Timeout, InputError, f"{folder} is in use by another cig-audit process"):
            lock = FileLock(folder / _LOCK, blocking=False).acquire()
    with lock:
        yield


class Store:
    """A run's folder, for the one process that has it `locked`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / STORE
        if not self.path.exists() and any((folder / name).exists() for name in ("report.html", "results.json")):
            raise InputError(f"{folder} has a report or results that a new run would overwrite; choose another --out")

    def run(self) -> Run | None:
        """The one that is already here, if one is."""
        return _read(self.folder, to_recompute=True) if self.path.exists() else None

    def begin(self, settings: Mapping[str, Any], provenance: Provenance, ids: list[str], local: dict[str, Any]) -> None:
        write_whole(self.folder / LOCAL_SETTINGS, as_toml(local))
        self.describe(settings, provenance)
        with self._transaction() as database:
            database.execute("INSERT OR REPLACE INTO blobs VALUES (?, ?)", (GALLERY_IDS, json.dumps(ids).encode()))

    def describe(self, settings: Mapping[str, Any], provenance: Provenance) -> None:
        rows = [("settings", json.dumps(settings)), ("provenance", provenance.model_dump_json())]
        with self._transaction() as database:
            if _version(database) == 0:
                for statement in (*_SCHEMA, f"PRAGMA user_version = {FORMAT_VERSION}"):
                    database.execute(statement)
            database.executemany("INSERT OR REPLACE INTO meta VALUES (?, ?)", rows)

    def discard(self) -> None:
        """For a run that holds no result."""
        for path in (self.path, self.folder / LOCAL_SETTINGS):
            path.unlink(missing_ok=True)

    def save(self, result: QueryResult, blobs: Mapping[str, bytes]) -> None:
        with self._transaction() as database:
            database.execute("INSERT OR REPLACE INTO results VALUES (?, ?, ?)", _row(result))
            database.executemany("INSERT OR REPLACE INTO blobs VALUES (?, ?)", blobs.items())
            database.execute("INSERT OR REPLACE INTO meta VALUES ('unconfirmed', '')")

    def confirm(self) -> None:
        """The retriever was found unchanged after the last result."""
        with self._transaction() as database:
            database.execute("DELETE FROM meta WHERE key IN ('unconfirmed', 'changed')")

    def void(self, queries: Iterable[QueryRecord], error: str, reason: str) -> None:
        """Takes back the results of `queries`, which a resumed run then does again."""
        failed = [QueryResult(query=query.model_copy(update={"error": error})) for query in queries]
        with self._transaction() as database:
            database.executemany("INSERT OR REPLACE INTO results VALUES (?, ?, ?)", map(_row, failed))
            database.execute("INSERT OR REPLACE INTO meta VALUES ('changed', ?)", (reason,))

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with _writing(self.path), closing(sqlite3.connect(self.path, timeout=60, isolation_level=None)) as database:
            database.execute("BEGIN IMMEDIATE")
            yield database
            database.execute("COMMIT")  # without it, closing rolls back


def _row(result: QueryResult) -> tuple[int, bool, str]:
    return result.query.position, result.query.error is not None, result.model_dump_json()


def read_run(folder: Path, to_recompute: bool = False) -> Run:
    if not (folder / STORE).is_file():
        raise InputError(f"{folder} is not a run: it has no {STORE}")
    if (run := _read(folder, to_recompute)) is None:
        raise InputError(f"{folder} holds a run that never started; run its command again")
    return run


def _read(folder: Path, to_recompute: bool) -> Run | None:
    path = folder / STORE
    local = read_toml(folder / LOCAL_SETTINGS) if (folder / LOCAL_SETTINGS).is_file() else None

    def blob(name: str) -> bytes | None:
        with _reading(path) as database:
            row = database.execute("SELECT data FROM blobs WHERE name = ?", (name,)).fetchone()
        return row[0] if row else None

    with _reading(path) as database:
        if (version := _version(database)) == 0:
            return None
        if version == 1 and to_recompute:
            raise InputError(
                f"{folder} was stored in format version 1, whose methods, vote and targets were not today's. It can be "
                "reported, gated and served, but neither resumed nor verified; audit again, into a new folder"
            )
        meta = dict(database.execute("SELECT key, value FROM meta"))
        settings, described = json.loads(meta["settings"]), json.loads(meta["provenance"])
        rows = [json.loads(text) for (text,) in database.execute("SELECT json FROM results ORDER BY position")]
        given = local if version > 1 else None
        if version == 1:  # which held the paths itself
            local = local or without_secrets(settings | described.get("asked_for", {}))
            settings, described, rows = from_version_1(settings, described, rows)
        described = with_doubt_about_the_index(described)
        settings, described = with_deployed(settings, described, given or {})
        provenance = Provenance.model_validate(described)
        results = [QueryResult.model_validate(row) for row in rows]
    unconfirmed = "unconfirmed" in meta and len(results) == provenance.planned
    changed = meta.get("changed") or (_UNCONFIRMED if unconfirmed else None)
    settings = with_newer_settings(settings)
    shaped = applied(settings, provenance.draws_noise)
    return Run(folder.resolve().name, settings, provenance, results, blob, changed, folder, local or {}, shaped)


@contextmanager
def _reading(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        # Not read-only: after a kill, SQLite must be able to roll a half-written query back.
        with closing(sqlite3.connect(path, timeout=60)) as database:
            if (version := _version(database)) > FORMAT_VERSION:
                raise InputError(f"{path} has format version {version}, newer than this cig-audit reads; upgrade it")
            yield database
    except (sqlite3.DatabaseError, ValidationError, json.JSONDecodeError, KeyError) as error:
        raise InputError(f"{path} is damaged, or not a run's store ({error})") from error


def _version(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def without_secrets(values: dict[str, Any], service_file: Path | None = None) -> dict[str, Any]:
    """A service's address may hold a key, so only the file of its table is named."""
    kept = {key: value for key, value in values.items() if value is not None and key not in _OF_ONE_COMMAND}
    if "service" in kept:
        kept["service"] = os.path.abspath(service_file) if service_file else _UNKNOWN_SERVICE_FILE
    return kept


def as_toml(values: dict[str, Any]) -> str:
    return _HEADING + tomli_w.dumps({key.replace("_", "-"): value for key, value in values.items()})
