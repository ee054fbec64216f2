import pytest
from ranks import mpiexec

SCRIPT = """
import numpy
from mpi4py import MPI
from chainer_ub.collectives import Allreduce
world, x = MPI.COMM_WORLD, numpy.zeros(2**29 + 1001, "f")
places = [0, 2**28 + 1, 2**29 - 1, 2**29 + 1000]
x[places] = 2 * world.rank + 1
Allreduce("int8", error_feedback=False).mean([x])
assert numpy.allclose(x[places], world.size) and numpy.count_nonzero(x) == 4
"""


@pytest.mark.parametrize(
    "ranks", [2, *(pytest.param(n, marks=pytest.mark.huge) for n in (1, 3, 5))]
)
def test_a_tensor_over_two_gibibytes(ranks):
    run = mpiexec(ranks, "-c", SCRIPT)
    assert run.returncode == 0, run.stderr
