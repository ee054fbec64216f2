import os
import sqlite3
import warnings
from contextlib import closing

import pytest
from support import ROOT, assert_matches_stock, forget_plans, random, run_python

import chainer_ub as ub
from chainer_ub.convolution import database
from chainer_ub.convolution.database import Database, Record, Timing


def train(channels=4):
    arrays = random(4, channels, 8, 8), random(4, channels, 3, 3)
    assert_matches_stock(ub.functions.convolution_2d, arrays)


def train_expecting_one_warning(match):
    forget_plans()
    with pytest.warns(RuntimeWarning, match=match) as caught:
        train(4)
        train(5)
    assert len(caught) == 1


def execute(path, script):
    path.parent.mkdir(exist_ok=True)
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def test_format_1_opens(database_path):
    execute(database_path, (ROOT / "tests/convolution/measurements-v1.sql").read_text())
    assert Database(database_path).record("engine", "task") == Record(
        {
            ("winograd", 2, 1): Timing(0.001, 2e-7),
            ("im2col", 8, 1): None,
            ("im2col", 1, 4): Timing(0.0, 1e-6),
        },
        {"winograd": 1e-6, "direct": float("inf")},
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        train()


def test_text_stays_text_and_a_measurement_replaces_a_skip(database_path):
    key = "'; DROP TABLE timings; --", 'é"?'
    writers = [Database(database_path) for _ in range(3)]
    records = [writer.record(*key) for writer in writers]
    for writer, record, time in zip(
        writers, records, [None, Timing(1.0, 2.0), Timing(3.0, 4.0)], strict=True
    ):
        record.timings["a", 1, 1] = time
        writer.save(*key)
    assert Database(database_path).record(*key).timings == {("a", 1, 1): Timing(1.0, 2.0)}


@pytest.mark.parametrize("damage", ["garbage", "truncated", "pages"])
def test_a_corrupt_file_costs_a_warning_and_is_left_alone(database_path, damage):
    train()
    data = database_path.read_bytes()
    data = {
        "garbage": b"not a database " * 99,
        "truncated": data[: len(data) // 2],
        "pages": data[:4096] + b"\xff" * (len(data) - 4096),
    }[damage]
    database_path.write_bytes(data)
    train_expecting_one_warning("cannot read .*measurements.sqlite")
    assert database_path.read_bytes() == data


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("PRAGMA user_version = 2", "format 2, not 1"),
        ("PRAGMA application_id = 0", "another program"),
        ("UPDATE timings SET seconds_per_position = 'fast'", "not a measurement"),
        ("UPDATE checks SET error = -1", "not a measurement"),
    ],
)
def test_foreign_contents_cost_a_warning_and_are_left_alone(database_path, script, reason):
    train()
    execute(database_path, script)
    data = database_path.read_bytes()
    train_expecting_one_warning(reason)
    assert database_path.read_bytes() == data


def test_a_read_only_database_is_still_read(database_path, monkeypatch, timed):
    train(4)
    timed.clear()
    database_path.chmod(0o444)
    if os.access(database_path, os.W_OK):  # Root ignores the mode.
        connect = sqlite3.connect
        monkeypatch.setattr(
            sqlite3,
            "connect",
            lambda path, *a, **k: connect(f"file:{path}?mode=ro", *a, uri=True, **k),
        )
    train_expecting_one_warning("cannot write .*readonly")
    assert {task.problem.in_channels for task, _ in timed} == {5}


def test_a_path_that_cannot_be_a_database(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "file" / "below"):
        monkeypatch.setenv("CHAINER_UB_CACHE", str(path))
        train_expecting_one_warning("CHAINER_UB_CACHE")


def test_a_lock_that_is_never_released(database_path, monkeypatch):
    train()
    monkeypatch.setattr(database, "_LOCK_TIMEOUT_SECONDS", 0.05)
    with closing(sqlite3.connect(database_path, isolation_level=None)) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        train_expecting_one_warning("locked")


def test_default_path(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("CHAINER_UB_CACHE", "~/mine.db")
    assert database.default_path() == tmp_path / "mine.db"
    monkeypatch.delenv("CHAINER_UB_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert database.default_path().is_relative_to(tmp_path)


WRITER = """
from mpi4py.MPI import COMM_WORLD as comm
from chainer_ub.convolution.database import Database, Timing, default_path
store = Database(default_path())
comm.Barrier()
for task in range(15):
    timings = store.record("e", str(task)).timings
    timings.update({("a", comm.rank + 1, 1): Timing(0.0, 1.0), ("b", 1, 1): None})
    store.save("e", str(task))
"""


def test_many_ranks_create_and_write_at_once(database_path):
    run_python("-W", "error::RuntimeWarning", "-c", WRITER, ranks=8)
    store = Database(database_path)
    assert [len(store.record("e", str(task)).timings) for task in range(15)] == [9] * 15
