import os
import re
import shutil
import socket
import sqlite3
import types
import warnings
from contextlib import closing
from pathlib import Path

import pytest
from support import (
    ROOT,
    assert_matches_stock,
    entries,
    forget_plans,
    random,
    run_python,
    settings,
    value_and_gradients,
)

import chainer_ub as ub
from chainer_ub.convolution import database, runtime
from chainer_ub.convolution.cpu.engine import CpuEngine, current_engine
from chainer_ub.convolution.database import Database, Record, Timing
from chainer_ub.native import library


def train(channels=4):
    arrays = random(4, channels, 8, 8), random(4, channels, 3, 3)
    assert_matches_stock(ub.functions.convolution_2d, arrays)
    runtime.shared.save()


def train_expecting_one_warning(match):
    forget_plans()
    with pytest.warns(RuntimeWarning, match=match) as caught:
        train(4)
        train(5)
    assert len(caught) == 1


def assert_tuned(timed, *layers):
    forget_plans()
    timed.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for channels in layers:
            train(channels)
    assert timed == []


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


def test_the_records_of_a_few_seconds_share_a_write(database_path, monkeypatch):
    def stored():
        with closing(sqlite3.connect(database_path)) as connection:
            return connection.execute("SELECT count(DISTINCT task) FROM timings").fetchone()[0]

    now, arrays = 10**9, (random(4, 4, 8, 8), random(4, 4, 3, 3))
    monkeypatch.setattr(database, "time", types.SimpleNamespace(monotonic=lambda: now))
    value_and_gradients(ub.functions.convolution_2d, arrays)
    assert stored() == 1
    now += 3
    ub.functions.convolution_2d(*arrays)  # It has its plan, and still writes what waits.
    assert stored() == 3


DAMAGE = {
    "garbage": lambda data: b"not a database " * 99,
    "truncated": lambda data: data[: len(data) // 2],
    "pages": lambda data: data[:4096] + b"\xff" * (len(data) - 4096),
    "schema": lambda data: data.replace(b"CREATE TABLE timings", b"CREATE T\xffBLE timings"),
    "text": "UPDATE timings SET seconds_per_position = 'fast'",
    "negative": "UPDATE checks SET error = -1",
    "table": "DROP TABLE checks",
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_set_aside_and_begun_anew(database_path, damage, timed):
    train()
    kept = []
    for _ in range(2):
        if callable(damage):
            database_path.write_bytes(damage(database_path.read_bytes()))
        else:
            execute(database_path, damage)
        kept.append(database_path.read_bytes())
        train_expecting_one_warning("measurements.sqlite damaged .* moved it to .*damaged-")
        assert [p.read_bytes() for p in sorted(database_path.parent.glob("*.damaged-*"))] == kept
        assert_tuned(timed, 4, 5)


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("PRAGMA user_version = 2", "format 2, not 1"),
        ("PRAGMA application_id = 0", "another program"),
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
            lambda path, uri=False, **k: connect(
                path if uri else f"file:{path}?mode=ro", uri=True, **k
            ),
        )
    train_expecting_one_warning("cannot write .*readonly")
    assert {task.problem.in_channels for task, _ in timed} == {5}


def test_a_path_that_cannot_be_a_database(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "file" / "below", tmp_path / "pipe"):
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


@pytest.mark.parametrize("is_damaged", [False, True])
def test_many_ranks_create_and_write_at_once(database_path, is_damaged):
    if is_damaged:
        database_path.parent.mkdir()
        database_path.write_text("not a database " * 99)
    said = run_python("-c", WRITER, ranks=8 - 4 * is_damaged).stderr
    assert said.count("RuntimeWarning") == said.count("has begun a new one") == is_damaged
    store = Database(database_path)
    counts = {len(store.record("e", str(task)).timings) for task in range(15)}
    assert counts == {9 - 4 * is_damaged}


@pytest.fixture
def move_to(monkeypatch):
    return lambda host: monkeypatch.setattr(socket, "gethostname", lambda: host) or forget_plans()


@pytest.mark.parametrize("is_named", [True, False])
def test_hosts_read_each_others_files_and_write_their_own(
    tmp_path, monkeypatch, move_to, timed, is_named
):
    if not is_named:
        monkeypatch.delenv("CHAINER_UB_CACHE")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def written_by(host, channels):
        before = {p: p.read_bytes() for p in tmp_path.rglob("*.sqlite")}
        move_to(host)
        train(channels)
        return [p for p in tmp_path.rglob("*.sqlite") if p.read_bytes() != before.get(p)]

    hosts = ["a", "b", "../c?"] * 2
    files = [path for n, host in enumerate(hosts) for path in written_by(host, 4 + n)]
    assert files[0] == database.default_path() and files[:3] == files[3:] and len(set(files)) == 3
    for host in ("a", "b", "new"):
        move_to(host)
        assert_tuned(timed, *range(4, 10))

    files[1].write_text("not a database " * 99)  # It is for that host to mend.
    assert_tuned(timed, 4, 6)
    files[0].unlink()  # Every host then tunes afresh.
    assert written_by("../c?", 6) == files[:1] == list(tmp_path.rglob("*.sqlite"))


def test_the_first_releases_times_serve_any_host_and_build(database_path, move_to, timed, capsys):
    train()
    plans = [entry.plan for entry in entries()]
    shutil.rmtree(f"{database_path}.hosts")
    build = re.search("kernels [0-9a-f]{8}", current_engine().key)[0]
    renamed = f"SET engine = replace(engine, '{build}', 'kernels 0123abcd')"
    execute(database_path, f"DROP TABLE trust; UPDATE timings {renamed}; UPDATE checks {renamed}")
    for host in ("a", "b"):
        move_to(host)
        with settings(ub_show_tuning=True):
            assert_tuned(timed, 4)
        assert [entry.plan for entry in entries()] == plans and capsys.readouterr().err == ""


def test_measurements_are_keyed_by_the_convolution_kernels_alone(tmp_path, monkeypatch):
    def key_after_changing(package, path=library.path):
        (changed := tmp_path / package).write_bytes(Path(path(package)).read_bytes() + b"more")
        monkeypatch.setattr(library, "path", lambda p: str(changed) if p == package else path(p))
        return CpuEngine("baseline", 1).key

    key = CpuEngine("baseline", 1).key
    assert key_after_changing("ops") == key_after_changing("native") == key
    assert key_after_changing("convolution.cpu") != key
    # Of the ops' sources, only the product that im2col calls is built into that library.
    package = ROOT / "chainer_ub"
    sources = [*package.glob("convolution/cpu/*.[ch]"), *package.glob("native/*.h")]
    included = re.findall('#include ".*ops/(.*)"', "".join(path.read_text() for path in sources))
    assert included == ["products.h"]
