"""Direct convolution: the choice for grouped and few-channel layers.

It runs every shape, in a workspace that does not grow with the batch. Strides are removed while
packing: forward reads one plane per phase of the stride, and backward-data writes one.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from chainer_ub.convolution.cpu.base import CALL_SECONDS, CYCLE_SECONDS, JOBS, CpuAlgorithm
from chainer_ub.convolution.engine import Kernel, Series
from chainer_ub.convolution.problem import Axis, Pass, Task, ceil_div
from chainer_ub.native.host import LINE_BYTES
from chainer_ub.native.kernels import Kernels, odd_lines

_BAND_BYTES = 2**18  # A packed band stays in a core's own cache.
_BAND_POSITIONS = range(96, 1536)  # Enough to fill the strips; few enough for the first level.
_LARGEST_BLOCK = 8  # BLOCK in direct.h.
_Job: Any = JOBS["Direct"]
Pair, _Tap, _Target = JOBS["Pair"], JOBS["Tap"], JOBS["Target"]


class _Read(NamedTuple):
    tap: int
    phase: int
    shift: int


class _Walk(NamedTuple):
    """One axis, with its stride moved into the packing or the unpacking."""

    grid: int
    halo: int
    source_plane: int
    source_stride: int
    target_plane: int
    target_stride: int
    phases: list[int]
    """Where each packed plane starts in the source."""
    targets: list[list[_Read]]
    """What each phase of the target reads."""


def _walk_forward(axis: Axis) -> _Walk:
    places = [divmod(tap * axis.dilate, axis.stride) for tap in range(axis.kernel)]
    residues = sorted({residue for _, residue in places})
    reads = [_Read(tap, residues.index(r), shift) for tap, (shift, r) in enumerate(places)]
    phases = [residue - axis.pad for residue in residues]
    return _Walk(axis.out, reads[-1].shift, axis.size, axis.stride, axis.out, 1, phases, [reads])


def _walk_backward(axis: Axis) -> _Walk:
    lowest = ceil_div(axis.pad - axis.span + 1, axis.stride)
    targets = [
        [
            _Read(tap, 0, place // axis.stride - lowest)
            for tap in range(axis.kernel)
            if (place := residue + axis.pad - tap * axis.dilate) % axis.stride == 0
        ]
        for residue in range(min(axis.stride, axis.size))
    ]
    halo = max((read.shift for reads in targets for read in reads), default=0)
    grid = ceil_div(axis.size, axis.stride)
    return _Walk(grid, halo, axis.out, 1, axis.size, axis.stride, [lowest], targets)


def _band_rows(task: Task, down: _Walk, pitch: int, planes: int, least_bands: int) -> int:
    fitting = _BAND_BYTES // (planes * pitch * task.itemsize) - down.halo
    rows = max(min(fitting, _BAND_POSITIONS.stop // pitch), ceil_div(_BAND_POSITIONS.start, pitch))
    bands = ceil_div(ceil_div(down.grid, rows), least_bands) * least_bands
    return ceil_div(down.grid, bands)


def _add_tables(job: _Job, task: Task, down: _Walk, across: _Walk) -> None:
    taps: list[Any] = []
    targets = []
    for (y, ys), (x, xs) in itertools.product(enumerate(down.targets), enumerate(across.targets)):
        targets.append(_Target(Pair(y, x), len(taps), len(ys) * len(xs)))
        for row, column in itertools.product(ys, xs):
            phase = row.phase * len(across.phases) + column.phase
            source = phase * job.phase_step + row.shift * job.pitch + column.shift
            taps.append(_Tap(source, row.tap * task.problem.columns.kernel + column.tap))
    phases = list(itertools.starmap(Pair, itertools.product(down.phases, across.phases)))
    job.phases, job.phase_count = (Pair * len(phases))(*phases), len(phases)
    job.targets, job.target_count = (_Target * len(targets))(*targets), len(targets)
    job.taps = (_Tap * len(taps))(*taps)


@functools.lru_cache(maxsize=1024)
def _job(kernels: Kernels, task: Task, size: int, shares: int) -> _Job:
    p, threads = task.problem, kernels.threads
    backward = task.kind is Pass.BACKWARD_DATA
    down, across = map(_walk_backward if backward else _walk_forward, (p.rows, p.columns))
    job = _Job(images=size, groups=p.groups, group_weights=p.group_out * p.terms, shares=shares)
    for name in _Walk._fields[:6]:
        setattr(job, name, Pair(getattr(down, name), getattr(across, name)))
    sides = [(p.group_in, p.taps), (p.group_out, p.terms)]
    job.source_channels, job.source_weight_step = sides[backward]
    job.target_channels, job.target_weight_step = sides[not backward]
    job.channel_parts = threads if shares * p.groups < threads else 1
    job.pitch = across.grid + across.halo
    phases = len(down.phases) * len(across.phases)
    least_bands = threads // math.gcd(size * p.groups, threads) if size * p.groups < threads else 1
    job.band_rows = _band_rows(task, down, job.pitch, job.source_channels * phases, least_bands)
    plane = (job.band_rows + down.halo) * job.pitch + LINE_BYTES // task.itemsize
    job.phase_step = odd_lines(plane, task.itemsize)
    job.channel_step = odd_lines(phases * job.phase_step, task.itemsize)
    job.packed_size = job.source_channels * job.channel_step
    job.thread_step = job.packed_size + min(job.target_channels, _LARGEST_BLOCK) * job.phase_step
    _add_tables(job, task, down, across)
    return job


class Direct(CpuAlgorithm):
    name = "direct"

    def spreads(self, task: Task) -> bool:
        return task.kind is Pass.BACKWARD_FILTER  # It multiplies the rows' ends by zeros.

    def is_promising(self, task: Task) -> bool:
        p = task.problem
        return not p.is_pointwise or min(p.group_in, p.group_out) < _LARGEST_BLOCK

    def buffers(self, task: Task, size: int) -> Sequence[int]:
        job = _job(self.kernels, task, size, self.shares(task))
        return [
            self.kernels.threads * job.thread_step * task.itemsize,
            self.copies_bytes(task, self.shares(task)),
        ]

    def model(self, task: Task, size: int) -> tuple[float, float]:
        p, job = task.problem, _job(self.kernels, task, size, self.shares(task))
        lanes = self.kernels.vector_bytes // task.itemsize
        bands = ceil_div(job.grid.y, job.band_rows)
        # A strip's overhead is about that of a vector; the filter's pass also sums across lanes.
        overhead = 8 if task.kind is Pass.BACKWARD_FILTER else 1
        vectors = job.grid.y * job.pitch / lanes + bands * overhead
        cycles = p.weights * vectors * (0.55 + 0.6 / min(job.target_channels, _LARGEST_BLOCK))
        for channels, plane, stride, fastest in (
            (job.source_channels, job.source_plane, job.source_stride, 2 * (job.grid.x >= lanes)),
            (job.target_channels, job.target_plane, job.target_stride, 1),
        ):
            value = 0.4 if stride.x <= max(1, fastest) else 1.3
            cycles += p.groups * channels * (50 + plane.y * (8 * stride.x + value * plane.x))
        return 0.0, CALL_SECONDS + size * cycles * CYCLE_SECONDS / self.kernels.threads

    def open(self, series: Series) -> AbstractContextManager[Kernel]:
        task, size = series[:2]
        return self.correlating("direct", _job(self.kernels, task, size, self.shares(task)), series)
