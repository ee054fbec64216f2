"""Measurements, kept in SQLite between runs. A database that fails costs one warning."""

from __future__ import annotations

import os
import re
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from chainer_ub.convolution.host_files import HostFiles, set_aside
from chainer_ub.native.errors import warn

APPLICATION_ID = int.from_bytes(b"chub", "big")
FORMAT_VERSION = 1
_LOCK_TIMEOUT_SECONDS = 20
_SECONDS_BETWEEN_WRITES = 2.0  # A commit takes longer than tuning a small layer does.

_BUILD = re.compile(r"kernels [0-9a-f]{8}")
# SQLite has a class of error for a corrupt file, but reports these as it does a locked one.
_DAMAGE = re.compile("no such|no column|unsupported file format|decode|does not match")

_SCHEMA = (
    """CREATE TABLE timings (
        engine TEXT NOT NULL, task TEXT NOT NULL, algorithm TEXT NOT NULL,
        size INTEGER NOT NULL, bands INTEGER NOT NULL,
        setup_seconds REAL, seconds_per_position REAL,
        PRIMARY KEY (engine, task, algorithm, size, bands)) WITHOUT ROWID""",
    """CREATE TABLE checks (
        engine TEXT NOT NULL, task TEXT NOT NULL, algorithm TEXT NOT NULL, error REAL NOT NULL,
        PRIMARY KEY (engine, task, algorithm)) WITHOUT ROWID""",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
# Files of this format may lack it.
_TRUST = """CREATE TABLE IF NOT EXISTS trust (
    engine TEXT NOT NULL, task TEXT NOT NULL, level INTEGER NOT NULL, passes INTEGER NOT NULL,
    PRIMARY KEY (engine, task)) WITHOUT ROWID"""


class Timing(NamedTuple):
    setup: float
    per_position: float
    """A micro-batch's seconds over one image's output positions, so that it scales with area."""


@dataclass
class Record:
    """What is known of one family of tasks on one engine."""

    timings: dict[tuple[str, int, int], Timing | None] = field(default_factory=dict)
    """By algorithm, size and bands. None marks what was passed over; infinity, what was refused."""
    errors: dict[str, float] = field(default_factory=dict)
    """Each algorithm's relative error against the reference."""
    trust: int = 0
    """How many measurements in a row gave the same plan. Zero for times of unknown quality."""
    passes: int = field(default=0, compare=False)
    """In this process, and in earlier ones since the times were last measured."""
    reviewed_at: int = field(default=0, compare=False)


def default_path() -> Path:
    named = os.environ.get("CHAINER_UB_CACHE", "").strip()
    if named:
        return Path(os.path.expanduser(named))
    return platformdirs.user_cache_path("chainer_ub") / "measurements.sqlite"


def _number(value: object) -> float:
    if not isinstance(value, float) or value < 0:
        raise sqlite3.DatabaseError(f"{value!r:.40} is not a measurement")
    return value


def _has_schema(connection: sqlite3.Connection) -> bool:
    """False for an empty file. Raises for one that is not ours to read or write."""
    (owner,) = connection.execute("PRAGMA application_id").fetchone()
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if owner != APPLICATION_ID:
        if owner or connection.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise sqlite3.NotSupportedError("it belongs to another program")
        return False
    if version != FORMAT_VERSION:
        raise sqlite3.NotSupportedError(f"it has format {version}, not {FORMAT_VERSION}")
    return True


def _is_damage(error: Exception) -> bool:
    is_corrupt = type(error) in (sqlite3.DatabaseError, sqlite3.IntegrityError, UnicodeDecodeError)
    return is_corrupt or (isinstance(error, sqlite3.Error) and bool(_DAMAGE.search(str(error))))


def _connect(address: Path | str, **options: Any) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(address, isolation_level=None, **options))


def _read(connection: sqlite3.Connection, engine: str, task: str) -> Record:
    record, query = Record(), connection.execute
    query("BEGIN")
    if not _has_schema(connection):
        return record
    key = engine, task
    for algorithm, error in query(
        "SELECT algorithm, error FROM checks WHERE engine = ? AND task = ?", key
    ):
        record.errors[algorithm] = _number(error)
    if query("SELECT 1 FROM sqlite_master WHERE name = 'trust'").fetchone():
        for level, passes in query(
            "SELECT level, passes FROM trust WHERE engine = ? AND task = ?"
            " AND typeof(level) = 'integer' AND level >= 0 AND typeof(passes) = 'integer'",
            key,
        ):
            record.trust, record.passes = level, passes
    # Times outlive a new build of the kernels, until their review. The checks do not.
    engines = [str(name) for (name,) in query("SELECT engine FROM timings WHERE task = ?", (task,))]
    if engine not in engines:
        builds = (name for name in engines if _BUILD.sub("", name) == _BUILD.sub("", engine))
        key, record.trust = (next(builds, engine), task), 0
    for algorithm, size, bands, setup, seconds in query(
        "SELECT algorithm, size, bands, setup_seconds, seconds_per_position"
        " FROM timings WHERE engine = ? AND task = ? AND size > 0"
        " AND typeof(size) = 'integer' AND typeof(bands) = 'integer'",
        key,
    ):
        timing = None if seconds is None else Timing(_number(setup), _number(seconds))
        record.timings[algorithm, size, bands] = timing
    return record


def _write(
    connection: sqlite3.Connection, records: Mapping[tuple[str, str], Record], replace: bool
) -> None:
    connection.execute("BEGIN IMMEDIATE")
    for statement in (*(() if _has_schema(connection) else _SCHEMA), _TRUST):
        connection.execute(statement)
    for key, record in records.items():
        _insert(connection, key, record, replace)
    connection.execute("COMMIT")


def _insert(
    connection: sqlite3.Connection, key: tuple[str, str], record: Record, replace: bool
) -> None:
    if replace:
        connection.execute("DELETE FROM timings WHERE engine = ? AND task = ?", key)
        connection.execute("DELETE FROM trust WHERE engine = ? AND task = ?", key)
    # Of several ranks the first to write wins, but a measurement replaces a skip.
    connection.executemany(
        "INSERT INTO timings VALUES (?, ?, ?, ?, ?, ?, ?)"
        " ON CONFLICT (engine, task, algorithm, size, bands) DO UPDATE"
        " SET setup_seconds = excluded.setup_seconds,"
        " seconds_per_position = excluded.seconds_per_position"
        " WHERE seconds_per_position IS NULL",
        [(*key, *what, *(taken or (None, None))) for what, taken in record.timings.items()],
    )
    connection.executemany(
        "INSERT OR IGNORE INTO checks VALUES (?, ?, ?, ?)",
        [(*key, *check) for check in record.errors.items()],
    )
    if record.timings:
        connection.execute("INSERT OR IGNORE INTO trust VALUES (?, ?, ?, 0)", (*key, record.trust))


_ERRORS = sqlite3.Error, OSError, UnicodeDecodeError


class Database:
    """The records that this process has asked for, and the files behind them.

    It reads and writes until either fails, and from then on keeps to memory. A damaged file is set
    aside instead. It holds no connection between calls, so it is safe across ``fork``.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._files = HostFiles(self.path)
        self._readable = self._writable = True
        self._records: dict[tuple[str, str], Record] = {}
        self.waiting: dict[tuple[str, str], Record] = {}
        """What :meth:`save_soon` has not written yet."""
        self._next_write = 0.0
        self._tasks: dict[Path, tuple[object, set[str]]] = {}

    def record(self, engine: str, task: str) -> Record:
        key = engine, task
        if key not in self._records:
            record = self._records[key] = Record()
            for found in self._stored(key):
                record.errors = found.errors | record.errors
                record.passes = max(record.passes, found.passes)
                if found.timings:
                    record.timings, record.trust = found.timings, found.trust
                    break
        return self._records[key]

    def save(self, engine: str, task: str, replace: bool = False) -> None:
        """Adds to what the file has of the record or, with ``replace``, supersedes its times."""
        key = engine, task
        if self._writable:
            records = {key: self._records[key]}
            self._attempt("write", lambda connection: _write(connection, records, replace))

    def save_soon(self, engine: str, task: str) -> None:
        """Like :meth:`save`, but the records of a few seconds share a transaction."""
        self.waiting[engine, task] = self._records[engine, task]
        self.flush_if_due()

    def flush_if_due(self) -> None:
        if time.monotonic() >= self._next_write:
            self.flush()

    def flush(self) -> None:
        records, self.waiting = self.waiting, {}
        if records and self._writable:
            self._attempt("write", lambda connection: _write(connection, records, False))
            self._next_write = time.monotonic() + _SECONDS_BETWEEN_WRITES

    def save_passes(self) -> None:
        """Lets short runs add up to a review. Little is lost if it fails, so it does not warn."""
        counts = [
            (*key, record.trust, record.passes - record.reviewed_at)
            for key, record in self._records.items()
            if record.timings and record.passes > record.reviewed_at
        ]
        if not (counts and self._writable):
            return
        with suppress(*_ERRORS):
            address = f"{self._files.own().as_uri()}?mode=rw"  # A deleted file stays deleted.
            with _connect(address, uri=True, timeout=0.2) as connection:
                connection.execute("BEGIN IMMEDIATE")
                if _has_schema(connection):
                    connection.execute(_TRUST)
                    connection.executemany(
                        "INSERT INTO trust VALUES (?, ?, ?, ?) ON CONFLICT (engine, task)"
                        " DO UPDATE SET passes = max(passes, excluded.passes)",
                        counts,
                    )
                    connection.execute("COMMIT")

    def merge(self, engine: str, task: str, other: Record) -> None:
        """Takes in another process's record. Its entries win, so that all plan alike."""
        record = self.record(engine, task)
        record.timings.update(other.timings)
        record.errors.update(other.errors)
        record.trust = other.trust
        self.save(engine, task)

    def _stored(self, key: tuple[str, str]) -> Iterator[Record]:
        """This host's record, then the other hosts'."""
        if not (self._readable and os.path.exists(self.path)):
            return
        if self._may_have(self._files.own, key[1]):
            yield self._attempt("read", lambda connection: _read(connection, *key)) or Record()
        for path in self._files.others() if self._readable else ():
            if not self._may_have(path.absolute, key[1]):
                continue
            # What is wrong with another host's file is for that host to report and to mend.
            found, address = Record(), f"{path.as_uri()}?mode=ro"
            with suppress(*_ERRORS), _connect(address, uri=True, timeout=0.2) as connection:
                found = _read(connection, *key)
            yield found

    def _may_have(self, find: Callable[[], Path], task: str) -> bool:
        """Spares opening a file for each new layer. After an error, reading will report it."""
        try:
            status = (path := find()).stat()
            version = status.st_ino, status.st_mtime_ns, status.st_size
            if path not in self._tasks or self._tasks[path][0] != version:
                with _connect(f"{path.as_uri()}?mode=ro", uri=True, timeout=0.2) as connection:
                    query = "SELECT task FROM timings UNION SELECT task FROM checks"
                    rows = connection.execute(query) if _has_schema(connection) else ()
                    self._tasks[path] = version, {name for (name,) in rows}
        except _ERRORS:
            return True
        return task in self._tasks[path][1]

    def _attempt(
        self, action: str, work: Callable[[sqlite3.Connection], Record | None]
    ) -> Record | None:
        try:
            for is_retry in (False, True):
                path = self._files.claim() if action == "write" else self._files.own()
                if action == "read" and not path.exists():
                    break
                found = path.stat()
                try:
                    with _connect(path, timeout=_LOCK_TIMEOUT_SECONDS) as connection:
                        return work(connection)
                except _ERRORS as error:
                    if not is_retry and path.stat().st_ino != found.st_ino:
                        continue  # Another rank has just set it aside.
                    if is_retry or not _is_damage(error):
                        raise
                    if path == self._files.claim() and (aside := set_aside(path, found)):
                        warn(
                            f"found its measurement database {path} damaged ({error}), "
                            f"moved it to {aside.name}, and has begun a new one."
                        )
        except _ERRORS as error:
            self._readable &= action == "write"
            if self._writable:
                self._writable = False
                warn(
                    f"cannot {action} its measurement database {self.path}: {error}. "
                    "New measurements last for this run only. Set CHAINER_UB_CACHE to another file."
                )
        return None
