"""Measurements, kept in SQLite between runs. A database that fails costs one warning."""

from __future__ import annotations

import os
import sqlite3
import warnings
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import platformdirs

APPLICATION_ID = int.from_bytes(b"chub", "big")
FORMAT_VERSION = 1
_LOCK_TIMEOUT_SECONDS = 20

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
            raise sqlite3.DatabaseError("it belongs to another program")
        return False
    if version != FORMAT_VERSION:
        raise sqlite3.DatabaseError(f"it has format {version}, not {FORMAT_VERSION}")
    return True


class Database:
    """Holds no connection between calls, so it is safe across ``fork``."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._readable = self._writable = True
        self._records: dict[tuple[str, str], Record] = {}

    def record(self, engine: str, task: str) -> Record:
        key = engine, task
        if key not in self._records:
            self._records[key] = Record()
            try:
                if self._readable and self.path.exists():
                    self._records[key] = self._read(key)
            except (sqlite3.Error, OSError) as error:
                self._readable = False
                self._give_up("read", error)
        return self._records[key]

    def save(self, engine: str, task: str) -> None:
        try:
            if self._writable:
                self._write((engine, task))
        except (sqlite3.Error, OSError) as error:
            self._give_up("write", error)

    def merge(self, engine: str, task: str, other: Record) -> None:
        """Takes in another process's record. Its entries win, so that all plan alike."""
        record = self.record(engine, task)
        record.timings.update(other.timings)
        record.errors.update(other.errors)
        self.save(engine, task)

    def _connect(self) -> closing[sqlite3.Connection]:
        connection = sqlite3.connect(self.path, timeout=_LOCK_TIMEOUT_SECONDS, isolation_level=None)
        return closing(connection)

    def _read(self, key: tuple[str, str]) -> Record:
        record = Record()
        with self._connect() as connection:
            connection.execute("BEGIN")
            if not _has_schema(connection):
                return record
            for algorithm, size, bands, setup, seconds in connection.execute(
                "SELECT algorithm, size, bands, setup_seconds, seconds_per_position"
                " FROM timings WHERE engine = ? AND task = ? AND size > 0"
                " AND typeof(size) = 'integer' AND typeof(bands) = 'integer'",
                key,
            ):
                timing = None if seconds is None else Timing(_number(setup), _number(seconds))
                record.timings[algorithm, size, bands] = timing
            for algorithm, error in connection.execute(
                "SELECT algorithm, error FROM checks WHERE engine = ? AND task = ?", key
            ):
                record.errors[algorithm] = _number(error)
        return record

    def _write(self, key: tuple[str, str]) -> None:
        record = self._records[key]
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._connect() as connection:
            connection.execute("BEGIN IMMEDIATE")
            if not _has_schema(connection):
                for statement in _SCHEMA:
                    connection.execute(statement)
            # Of several ranks the first to write wins, but a measurement replaces a skip.
            connection.executemany(
                "INSERT INTO timings VALUES (?, ?, ?, ?, ?, ?, ?)"
                " ON CONFLICT (engine, task, algorithm, size, bands) DO UPDATE"
                " SET setup_seconds = excluded.setup_seconds,"
                " seconds_per_position = excluded.seconds_per_position"
                " WHERE seconds_per_position IS NULL",
                [(*key, *what, *(time or (None, None))) for what, time in record.timings.items()],
            )
            connection.executemany(
                "INSERT OR IGNORE INTO checks VALUES (?, ?, ?, ?)",
                [(*key, *check) for check in record.errors.items()],
            )
            connection.execute("COMMIT")

    def _give_up(self, action: str, error: Exception) -> None:
        if self._writable:
            self._writable = False
            warnings.warn(
                f"chainer_ub cannot {action} its measurement database {self.path}: {error}. "
                "New measurements last for this run only. Set CHAINER_UB_CACHE to another file, "
                "or delete this one if it is damaged.",
                RuntimeWarning,
                stacklevel=2,
            )
