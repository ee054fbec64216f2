"""Ctrl-C ends a job wherever it finds the ranks, and a kill does the database no harm."""

import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from ranks import launcher, mpiexec

from chainer_ub.convolution.database import Database, Timing

PRELUDE = """
import signal, sys, time
import numpy
from mpi4py.MPI import COMM_WORLD as world
import chainer_ub as ub
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job has it ignored.

def stall(*_):
    print("ready", flush=True)
    for _ in range(1000):  # A signal that comes just before a sleep does not end it.
        time.sleep(0.1)
"""

TUNING = """
from chainer_ub.convolution import timing
ub.create_communicator("exact")
measure = timing._time

def measure_until_interrupted(*arguments):
    print("ready", flush=True)
    while True:
        measure(*arguments)

timing._time = measure_until_interrupted
ub.links.Convolution2D(32, 32, 3)(numpy.ones((8, 32, 16, 16), "f"))
"""

# Rank 0 waits for a message that rank 1 never sends.
EXCHANGE = """
from chainer_ub.collectives import _bucket, _owned

def stall_in(kind, name):
    original = getattr(kind, name)
    def announce(*arguments):
        print("ready", flush=True)
        setattr(kind, name, original)
        return original(*arguments)
    setattr(kind, name, stall if world.rank else announce)
"""
ALONE = """
allreduce = ub.collectives.Allreduce("onebit")
step = lambda: allreduce.mean(numpy.ones(10**6, "f"))
stall_in(_bucket.BucketRun, "_encode")
"""
MODEL = """
import chainer
comm = ub.create_communicator("onebit", bucket_size="16KiB")
model = chainer.Sequential(chainer.links.Linear(100, 100), chainer.functions.sum)
step = lambda: optimizer.update(model, numpy.ones((4, 100), "f"))
"""
OVERLAPPED = """
optimizer = ub.create_multi_node_optimizer(chainer.optimizers.Adam(), comm).setup(model)
step(), step()
stall_in(type(model(numpy.ones((1, 100), "f")).creator), "backward")
"""
KFAC = """
optimizer = ub.optimizers.DistributedKFAC(comm, overlap=False).setup(model)
step()  # Only broadcasts.
stall_in(_owned.OwnedCollectives, "reduce_scatter")
"""
CAUGHT = """
try:
    step()
except KeyboardInterrupt:
    time.sleep(0 if world.rank else 0.5)
    print("tidied up", flush=True)
"""


def press_ctrl_c(script):
    """Interrupts mpiexec once both ranks have printed ``ready``, and returns the job's output."""
    command, output = [*launcher(2), sys.executable], ""
    with subprocess.Popen(
        [*command, "-c", PRELUDE + script],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        cwd=Path(__file__).parent,
        env={**os.environ, "OMP_NUM_THREADS": "1", "MPIEXEC_TIMEOUT": "40"},
    ) as job:
        while output.count("ready") < 2 and (line := job.stdout.readline()):
            output += line
        assert output.count("ready") >= 2, output
        job.send_signal(signal.SIGINT)
        output += job.stdout.read()
    assert "TIMED OUT" not in output, output
    return output


@pytest.mark.parametrize(
    "script", [TUNING, EXCHANGE + ALONE + "step()"], ids=["tuning", "exchange"]
)
def test_ctrl_c_ends_the_job(script):
    assert "KeyboardInterrupt" in press_ctrl_c(script)


@pytest.mark.parametrize(
    "script", [ALONE, MODEL + OVERLAPPED, MODEL + KFAC], ids=["alone", "overlapped", "kfac"]
)
def test_a_script_that_catches_ctrl_c_tidies_up_and_ends(script):
    assert press_ctrl_c(EXCHANGE + script + CAUGHT).count("tidied up") == 2


def test_a_rank_that_exits_in_mid_exchange_ends_the_job():
    """As one does whose handler of SIGTERM calls ``sys.exit``."""
    exits = "stall = lambda *_: sys.exit(0); ub.collectives._group.GRACE_SECONDS = 0.1"
    run = mpiexec(2, "-c", PRELUDE + exits + EXCHANGE + ALONE + "step()", timeout=30)
    assert run.returncode and "TIMED OUT" not in run.stdout + run.stderr
    assert "rank 1 was interrupted during an exchange" in run.stderr


KILLED_WRITER = """
import os, signal, sqlite3
from chainer_ub.convolution.database import Database, Timing, default_path
connect = sqlite3.connect

def die_at_commit(*arguments, **options):
    connection = connect(*arguments, **options)
    connection.execute("PRAGMA cache_size = 1")  # So pages reach the file before the commit.
    die = lambda statement: statement == "COMMIT" and os.kill(os.getpid(), signal.SIGKILL)
    connection.set_trace_callback(die)
    return connection

sqlite3.connect, store = die_at_commit, Database(default_path())
store.record("e", "torn").timings.update({("a", n, 1): Timing(0.0, 1.0) for n in range(1, 3000)})
store.save("e", "torn")
"""


@pytest.mark.parametrize("earlier", [{}, {("a", 1, 1): Timing(1.0, 2.0)}], ids=["new", "used"])
def test_a_kill_during_a_database_write_loses_only_that_write(database_path, earlier):
    def write(task, timings):
        store = Database(database_path)
        store.record("e", task).timings.update(timings)
        store.save("e", task)

    if earlier:
        write("earlier", earlier)
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER]).returncode == -signal.SIGKILL
    assert database_path.stat().st_size > 50_000, "the write had not begun"
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert Database(database_path).record("e", "torn").timings == {}
        write("later", {("b", 1, 1): None})
        store = Database(database_path)
        assert store.record("e", "earlier").timings == earlier
        assert store.record("e", "later").timings == {("b", 1, 1): None}
