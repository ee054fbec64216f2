"""The time and the extra resident memory of an exchange, at one size of gradient and ten times it.

    OMP_NUM_THREADS=1 python benchmarks/exchange_memory.py

Each case runs on two ranks of its own, through shared memory. The extra is the peak over four
steps, less what was resident before them. `optimizer` is ours, around plain SGD.
"""

from __future__ import annotations

import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

CASES = [
    ("alone", "onebit"),
    ("alone", "inceptionn"),
    ("alone", "exact"),
    ("optimizer", "int8"),
    ("optimizer", "onebit"),
]


def measure(kind: str, codec: str, megabytes: int) -> None:
    import chainer
    import numpy
    from mpi4py import MPI

    import chainer_ub as ub

    rows = numpy.random.default_rng(MPI.COMM_WORLD.rank).normal(0, 3e-4, (50, 5000)).astype("f")
    gradient, model = numpy.tile(rows, (megabytes, 1)), chainer.Link()
    if kind == "optimizer":
        with model.init_scope():
            model.W = chainer.Parameter(0, gradient.shape)
        model.W.grad = gradient
    comm = ub.create_communicator(codec)
    optimizer = ub.create_multi_node_optimizer(chainer.optimizers.SGD(), comm).setup(model)
    allreduce, seconds = ub.collectives.Allreduce(codec), []
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    for _ in range(4):
        gradient.reshape(-1, *rows.shape)[...] = rows
        MPI.COMM_WORLD.Barrier()
        start = time.perf_counter()
        optimizer.update() if kind == "optimizer" else allreduce.mean(gradient)
        seconds.append(time.perf_counter() - start)
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    if comm.rank == 0:
        extra, median = (peak - resident) / 1e6, statistics.median(seconds[1:])
        print(f"{kind:10}{codec:11}{megabytes:6}{extra:10.0f}{median * 1e3:8.0f}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure(sys.argv[1], sys.argv[2], int(sys.argv[3]))
    else:
        print(f"{'':21}{'MB':>6}{'extra MB':>10}{'ms':>8}", flush=True)
        launcher = Path(sys.executable).with_name("mpiexec"), "-n", "2", sys.executable, __file__
        for case in CASES:
            for size in "80", "800":
                subprocess.run([*launcher, *case, size], check=True)
