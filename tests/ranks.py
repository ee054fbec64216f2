"""Tests that run on real MPI ranks.

Starting ranks takes longer than most tests, so conftest.py orders the tests by rank count, and one
job runs them one by one as pytest asks. A test must therefore undo what it patches.
"""

import faulthandler
import functools
import importlib
import inspect
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import Client, Connection, wait
from pathlib import Path
from typing import NamedTuple

import pytest

TESTS = Path(__file__).parent
QUICK_START = TESTS / "quick_start"
TIMEOUT = 200
# Ranks outnumber the cores, so MPICH must sleep where it would spin.
_MODEST = {"OMP_NUM_THREADS": "1", "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1"}
_ENVIRONMENT = dict(os.environ)  # A job outlives the test that starts it.
_jobs = {}


class Installation(NamedTuple):
    """An installation: its launcher, and the variables that make mpi4py load its library."""

    mpiexec: str
    is_open_mpi: bool
    environment: dict


@functools.cache
def installation(prefix=None):
    """The one under ``prefix``, or else the one beside this Python or on the PATH."""
    folders = [Path(prefix, "bin")] if prefix else [Path(sys.executable).parent, os.environ["PATH"]]
    program = shutil.which("mpiexec", path=os.pathsep.join(map(str, folders)))
    is_open_mpi = Path(program).with_name("ompi_info").exists()
    environment = {"MPI4PY_LIBMPI": f"{prefix}/lib"} if prefix else {}
    return Installation(program, is_open_mpi, environment)


def launcher(ranks, mpi=None):
    mpi = mpi or installation()
    # Ranks outnumber the cores, and CI may be root.
    lenient = "--oversubscribe", "--bind-to", "none", "--allow-run-as-root"
    return [mpi.mpiexec, *(lenient if mpi.is_open_mpi else ()), "-n", str(ranks)]


def own_core():
    """This worker's, if xdist has a worker for every core. Otherwise None."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    if 0 < len(cores) <= int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
        return cores[int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw")) % len(cores)]
    return None


def _together():
    """On one core, a rank that waits yields to the rank that it waits for, and to no other test."""
    return () if (core := own_core()) is None else ("taskset", "--cpu-list", str(core))


def mpiexec(ranks, *arguments, timeout=TIMEOUT, mpi=None, under=(), options=(), **environment):
    """``options`` are mpiexec's own, and ``under`` is a command that starts it."""
    mpi = mpi or installation()
    # Either mpiexec's own timeout also ends its children.
    fixed = {**_MODEST, "MPIEXEC_TIMEOUT": str(timeout), **mpi.environment}
    start = time.monotonic()
    run = subprocess.run(
        [*_together(), *under, *launcher(ranks, mpi), *options, sys.executable, *arguments],
        capture_output=True,
        text=True,
        cwd=TESTS,  # Not the checkout's top, which would hide an installed wheel.
        timeout=timeout + 10,
        env={**os.environ, **fixed, **environment},
    )
    if time.monotonic() - start > timeout:  # Only MPICH says it in these words.
        run.stderr += "\nTIMED OUT"
    return run


class Job:
    """Ranks that wait for tests, each on a connection of its own.

    It is open until ``close``, or until a test fails, which may leave the ranks out of step.
    """

    def __init__(self, count):
        self.count, self.connections = count, []
        self.folder = Path(tempfile.mkdtemp())
        self.output = (self.folder / "output").open("a+", errors="replace")
        self.server = socket.create_server(str(self.folder / "socket"), family=socket.AF_UNIX)
        cache = str(self.folder / "measurements.sqlite")
        path = os.pathsep.join(filter(None, [str(QUICK_START), _ENVIRONMENT.get("PYTHONPATH")]))
        self.process = subprocess.Popen(
            [*_together(), *launcher(count), sys.executable, __file__, self.folder / "socket"],
            stdin=subprocess.DEVNULL,
            stdout=self.output,
            stderr=self.output,
            cwd=TESTS,
            env={**_ENVIRONMENT, **_MODEST, "CHAINER_UB_CACHE": cache, "PYTHONPATH": path},
        )

    def _readable(self, sources):
        while not (ready := wait(sources, 0.1)):
            if self.process.poll() is not None:
                raise EOFError
        return ready[0]

    def run(self, *request):
        """Returns the first failure of any rank, or None."""
        self.output.truncate(0)
        try:
            while len(self.connections) < self.count:
                peer, _ = self._readable([self.server]).accept()
                self.connections.append(Connection(peer.detach()))
            for connection in (waiting := list(self.connections)):
                connection.send(request)
            while waiting:
                waiting.remove(connection := self._readable(waiting))
                if failure := connection.recv():
                    return failure
        except (EOFError, ConnectionError):
            return "A rank has ended."

    def close(self, by_force):
        """Returns what the ranks have printed since the last test began."""
        if by_force:
            time.sleep(0.2)  # The launcher drops output that it has not yet read.
            self.process.terminate()
        for each in *self.connections, self.server:
            each.close()
        self.process.wait(TIMEOUT)
        shutil.rmtree(self.folder)
        with self.output:
            self.output.seek(0)
            return self.output.read()


def end_jobs(but=None):
    for count in _jobs.keys() - {but}:
        output = (job := _jobs.pop(count)).close(by_force=False)
        if job.process.returncode:
            pytest.fail(f"The {count} ranks did not exit well.\n{output}", pytrace=False)


def on_ranks(*counts):
    """The test runs on each rank. If it takes an argument, that is a folder that they share."""

    def decorate(function):
        module = ".".join(Path(inspect.getfile(function)).relative_to(TESTS).with_suffix("").parts)
        cases = [pytest.param(count, marks=pytest.mark.ranks(count=count)) for count in counts]

        @pytest.mark.parametrize("ranks", cases)
        @functools.wraps(function, assigned=("__module__", "__name__", "__doc__"))
        def test(ranks, tmp_path):
            job = _jobs.pop(ranks, None) or Job(ranks)
            try:
                failure = job.run(module, function.__name__, tmp_path)
            except BaseException:
                job.close(by_force=True)
                raise
            if failure:
                pytest.fail(f"{failure}\n{job.close(by_force=True)}", pytrace=False)
            _jobs[ranks] = job

        del test.__wrapped__
        test.on_each_rank = function
        return test

    return decorate


def assert_same_on_all_ranks(arrays):
    from mpi4py import MPI

    assert len(set(MPI.COMM_WORLD.allgather(b"".join(a.tobytes() for a in arrays)))) == 1


def _serve(connection):
    from mpi4py import MPI

    while True:
        try:
            module, name, folder = connection.recv()
        except EOFError:
            return
        faulthandler.dump_traceback_later(TIMEOUT, exit=True)
        try:
            function = getattr(importlib.import_module(module), name).on_each_rank
            function(*[folder][: function.__code__.co_argcount])
        except BaseException:
            connection.send(f"Rank {MPI.COMM_WORLD.rank}: {traceback.format_exc()}")
            continue
        barrier = MPI.COMM_WORLD.Ibarrier()  # Another rank may still need this one's progress.
        while not barrier.Test():
            os.sched_yield()
        faulthandler.cancel_dump_traceback_later()
        connection.send(None)


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    _serve(Client(sys.argv[1]))
