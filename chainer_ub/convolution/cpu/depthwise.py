"""Depthwise convolution on vectors of channels, which small images and strides fill as well as
any other."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from chainer_ub.convolution.cpu.base import CALL_SECONDS, CYCLE_SECONDS, JOBS, CpuAlgorithm
from chainer_ub.convolution.cpu.correlation import Pair, Reads, correlation, reads
from chainer_ub.convolution.engine import Kernel, Series
from chainer_ub.convolution.problem import Task, ceil_div
from chainer_ub.native.kernels import Kernels, odd_lines

_MOST_TAPS = 128  # As in depthwise.h.
_PLACE_BYTES, _SPARE_PLACES = 4, 32  # Likewise.
_LARGEST_CANVAS = 2**31  # In bytes, which its places count.
_BAND_BYTES = 2**18  # Both canvases stay in a core's own cache.
_FEWEST_CHANNELS = 4
_Job: Any = JOBS["Depthwise"]


def _extent(axis: Reads) -> tuple[int, int]:
    """The first source pixel that a grid position reads, and how many it spans."""
    shifts = [shift for phase in axis.phases for shift, _ in phase] or [0]
    return min(shifts), max(shifts) - min(shifts) + 1


@functools.lru_cache(maxsize=1024)
def _job(kernels: Kernels, task: Task, size: int) -> _Job:
    p, lanes = task.problem, kernels.vector_bytes // task.itemsize
    down, across = reads(p.rows, task.kind), reads(p.columns, task.kind)
    (top, height), (left, width) = _extent(down), _extent(across)
    right = max(across.source_size, left + (across.grid - 1) * across.source_stride + width)
    pitches = right - min(left, 0), across.grid * across.target_stride
    row = pitches[0] * down.source_stride + pitches[1] * down.target_stride
    planes = size * ceil_div(p.groups, lanes)
    rows = max(_BAND_BYTES // (row * kernels.vector_bytes), height)
    bands = max(ceil_div(down.grid, rows), ceil_div(kernels.threads, planes))
    job = _Job(correlation(p, task.kind, size), p.groups, ceil_div(down.grid, bands))
    job.shares = min(kernels.threads, planes * ceil_div(down.grid, job.band_rows))
    job.source.size = Pair((job.band_rows - 1) * down.source_stride + height, pitches[0])
    job.source.corner = Pair(top, min(left, 0))
    job.target.size = Pair(job.band_rows * down.target_stride, pitches[1])
    for canvas in job.source, job.target:
        pixels = canvas.size.y * canvas.size.x
        places = pixels + job.band_rows * across.grid + _SPARE_PLACES
        canvas.start = job.thread_step
        values = pixels * lanes + ceil_div(places * _PLACE_BYTES, task.itemsize)
        job.thread_step += odd_lines(values, task.itemsize)
    return job


class Depthwise(CpuAlgorithm):
    name = "depthwise"

    def buffers(self, task: Task, size: int) -> Sequence[int] | None:
        p = task.problem
        if p.group_in * p.group_out > 1 or p.groups < _FEWEST_CHANNELS or p.taps > _MOST_TAPS:
            return None
        job = _job(self.kernels, task, size)
        if job.thread_step * task.itemsize > _LARGEST_CANVAS:
            return None
        scratch = self.kernels.threads * job.thread_step * task.itemsize
        return [scratch, self.copies_bytes(task, job.shares)]

    def model(self, task: Task, size: int) -> tuple[float, float]:
        p, job = task.problem, _job(self.kernels, task, size)
        lanes = self.kernels.vector_bytes // task.itemsize
        moved = sum(ceil_div(count, lanes) * lanes for count in (p.in_positions, p.positions))
        cycles = 120 + moved * 5 + p.positions * p.taps * 0.65
        cycles *= size * ceil_div(p.groups, lanes) / job.shares
        return 0.0, CALL_SECONDS + cycles * CYCLE_SECONDS

    def open(self, series: Series) -> AbstractContextManager[Kernel]:
        task, size = series[:2]
        return self.correlating("depthwise", _job(self.kernels, task, size), series)
