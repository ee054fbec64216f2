"""What the CPU algorithms share."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy

from chainer_ub.convolution.engine import Algorithm, Kernel, Series
from chainer_ub.convolution.problem import Array, Pass, Task
from chainer_ub.native.kernels import TASKS_PER_THREAD, Kernels, address, structs

JOBS = structs(Path(__file__).with_name("jobs.h"))
_SMALL_FILTER_BYTES = 2**18

# A nominal core, which multiplies and adds two vectors a cycle. Only the ratios matter.
CYCLE_SECONDS = 3.1e-10
CALL_SECONDS = 4e-6


def move_seconds(values: int, footprint: int) -> float:
    """For writing values and reading them back, in a buffer of ``footprint`` bytes."""
    return values * (3e-10 if footprint <= 2**23 else 7e-10)


class CpuAlgorithm(Algorithm):
    calls_blas = False

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels

    def on(self, kernels: Kernels) -> CpuAlgorithm:
        """The same algorithm, on other threads."""
        return type(self)(kernels)

    def shares(self, task: Task) -> int:
        """A small filter gives threads too little to split, so each sums its own copy."""
        p, threads = task.problem, self.kernels.threads
        if task.kind is not Pass.BACKWARD_FILTER or p.groups >= TASKS_PER_THREAD * threads:
            return 1
        return threads if p.weights * task.itemsize <= _SMALL_FILTER_BYTES else 1

    @staticmethod
    def copies_bytes(task: Task, shares: int) -> int:
        has_copies = shares > 1 and task.kind is Pass.BACKWARD_FILTER
        return shares * task.problem.weights * task.itemsize if has_copies else 0

    @contextmanager
    def filter_sums(self, task: Task, w: Array, buffer: Array, accumulate: bool) -> Iterator[Array]:
        """One copy of the gradient per share, for the kernels to add to."""
        if not accumulate:
            self.kernels.run("clear", ctypes.c_int64(w.size), w)
        if not len(buffer):
            yield w
            return
        copies = buffer.view(task.dtype).reshape(-1, *w.shape)
        copies.fill(0)
        yield copies
        for copy in copies:
            numpy.add(w, copy, out=w)

    @contextmanager
    def correlating(self, name: str, job: Any, series: Series) -> Iterator[Kernel]:
        """Opens a series on the kernels ``name`` and ``name_filter``, which pack no filter."""
        task, _, w, bias, buffers, accumulate = series
        scratch, weights, offset = map(address, (buffers[0], w, bias))
        if task.kind is Pass.BACKWARD_FILTER:
            add = self.kernels.bind(f"{name}_filter", task.itemsize, job)
            with self.filter_sums(task, w, buffers[1], accumulate) as sums:
                yield lambda x, y: add(address(x), address(y), address(sums), scratch)
            return
        correlate = self.kernels.bind(name, task.itemsize, job)
        if task.kind is Pass.FORWARD:
            yield lambda x, y: correlate(address(x), address(y), weights, scratch, offset)
        else:
            yield lambda x, y: correlate(address(y), address(x), weights, scratch, offset)
