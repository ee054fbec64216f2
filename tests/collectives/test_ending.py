"""However one rank stops, the job ends."""

import pytest
from ranks import mpiexec

SCRIPT = """
import sys, numpy
from mpi4py import MPI
from chainer_ub.collectives import Allreduce
allreduce = Allreduce("onebit")
allreduce.mean(numpy.ones(5000))
if MPI.COMM_WORLD.rank == 1:
    {stop}
else:
    {go_on}
"""
EXCHANGE = "allreduce.mean(numpy.ones(5000))"


@pytest.mark.parametrize(
    "stop, go_on, message",
    [
        ("1 / 0", EXCHANGE, "ZeroDivisionError"),
        ("raise KeyboardInterrupt", "MPI.COMM_WORLD.Barrier()", "KeyboardInterrupt"),
        ("sys.exit(0)", EXCHANGE, "another rank has exited"),
        ("MPI.Finalize()", EXCHANGE, "another rank has exited"),
    ],
)
def test_a_rank_that_stops_ends_the_job(stop, go_on, message):
    run = mpiexec(3, "-c", SCRIPT.format(stop=stop, go_on=go_on), timeout=60)
    assert run.returncode != 0 and message in run.stderr
    assert "TIMED OUT" not in run.stdout + run.stderr


def test_ranks_may_leave_in_their_own_ways():
    assert (
        mpiexec(2, "-c", SCRIPT.format(stop="pass", go_on="MPI.Finalize()"), timeout=60).returncode
        == 0
    )
