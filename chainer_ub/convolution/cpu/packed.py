"""Any pass as one matrix product of our own, over the positions of all images together.

It is im2col a block at a time: the columns never leave the cache, the filter is read as it lies,
and the workspace does not grow with the batch.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from chainer_ub.convolution.cpu.base import CALL_SECONDS, CYCLE_SECONDS, JOBS, CpuAlgorithm
from chainer_ub.convolution.cpu.correlation import Correlation, correlation, reads
from chainer_ub.convolution.engine import Kernel, Series
from chainer_ub.convolution.problem import Axis, Pass, Problem, Task, ceil_div
from chainer_ub.native.kernels import Kernels, address, odd_lines

_PANEL_VECTORS, _MOST_VECTORS, _MOST_DEPTH = 3, 96, 512  # As in packed.h.
_LARGEST_BLOCK = 8  # BLOCK in direct.h.
_DEPTH = 384  # Of a block.
_BLOCK_BYTES = 3 * 2**17  # A block and the next one's source stay in a core's own cache.
_SLAB_BYTES = 2**15
_RUN_BYTES = 256  # Of the filter, read at once for several slabs.
_FEWEST_ROWS = 17  # With fewer, packing a value for each tap loses to the direct algorithm.
_FEWEST_CHANNELS = 4  # In each of several groups.
_Job: Any = JOBS["Packed"]


class _Work(NamedTuple):
    """One group's product, and the cycles that its parts take."""

    rows: int
    vectors: int
    """Of columns."""
    depth: int
    """Of all phases together."""
    depth_blocks: list[int]
    block_panels: int
    packing: float
    """For a vector of a block."""
    copying: float
    """For a value of a slab."""
    storing: float
    """For a vector of the result."""


class _Division(NamedTuple):
    cycles: float
    column_blocks: int
    row_parts: int
    column_parts: int
    shares: int


def _plainest(p: Problem) -> Problem:
    """The same product with fewer taps or fewer rows, where it can have them."""
    flat = Axis(1, 1, 1)
    if p.is_pointwise:
        return p._replace(rows=flat, columns=Axis(p.positions, p.positions, 1))
    if all(a.kernel == a.span == a.size and (a.out, a.pad) == (1, 0) for a in (p.rows, p.columns)):
        return p._replace(in_channels=p.in_channels * p.taps, rows=flat, columns=flat)
    return p


def _pieces(c: Correlation, planes: Any, lanes: int) -> float:
    """About how many masked moves a vector of positions takes."""
    stride, area = planes.stride, c.grid.y * c.grid.x
    if stride.x > 2:
        return float(lanes)
    run = area if planes.plane.x * stride.y == c.grid.x * stride.x else c.grid.x
    return float(stride.x * min(lanes, (run + lanes - 1) / run if run % lanes else 1))


def _depth_blocks(c: Correlation, task: Task, lanes: int) -> tuple[list[int], int, int]:
    """How many blocks each phase has, the greatest depth of one, and a slab's values a row."""
    if task.kind is Pass.BACKWARD_FILTER:
        area, most = c.grid.y * c.grid.x, min(_MOST_DEPTH, _MOST_VECTORS * lanes)
        if area <= most:
            blocks = ceil_div(c.images, max(1, min(most, round(_DEPTH * 1.25)) // area))
            depth = ceil_div(c.images, blocks) * area
            return [blocks], depth, depth
        parts = ceil_div(area, min(most, _DEPTH))
        depth = ceil_div(area, parts * lanes) * lanes
        return [c.images * parts], depth, depth
    channels, taps = c.source.channels, [phase.taps for phase in c.phases[: c.phase_count]]
    fitting = _SLAB_BYTES // (_LARGEST_BLOCK * c.taps * task.itemsize)
    counts = [ceil_div(channels, max(1, min(_DEPTH // n, fitting))) for n in taps]
    sizes = [ceil_div(channels, count) for count in counts]
    depth = max(size * n for size, n in zip(sizes, taps, strict=True))
    return counts, depth, max(sizes) * c.taps


def _divide(work: _Work, groups: int, threads: int, copy_cycles: float | None) -> _Division:
    """The quickest way to share the work. Without ``copy_cycles``, the depth stays whole."""
    panels, options = ceil_div(work.vectors, _PANEL_VECTORS), []
    slabs = ceil_div(work.rows, _LARGEST_BLOCK)
    divisors = [n for n in range(1, threads + 1) if threads % n == 0]
    for row_parts, shares in itertools.product(divisors, divisors if copy_cycles else [1]):
        if row_parts > slabs or shares > work.depth_blocks[0] or threads % (row_parts * shares):
            continue
        column_parts = min(threads // (row_parts * shares), groups * panels)
        even = column_parts if groups < column_parts or groups % column_parts else 1
        blocks = min(panels, ceil_div(panels, work.block_panels * even) * even)
        own_blocks = ceil_div(groups * blocks, column_parts)
        vectors = min(
            groups * work.vectors, ceil_div(groups * panels, column_parts) * _PANEL_VECTORS
        )
        rows = min(ceil_div(slabs, row_parts) * _LARGEST_BLOCK, ceil_div(work.rows, 4) * 4)
        share = ceil_div(work.depth_blocks[0], shares) / work.depth_blocks[0]
        cycles = work.depth * (
            vectors * (rows * 0.52 + work.packing) + own_blocks * rows * work.copying
        )
        cycles += sum(work.depth_blocks) * (vectors * rows * work.storing + own_blocks * 500)
        cycles = cycles * share + (shares * copy_cycles if shares > 1 and copy_cycles else 0)
        options.append(_Division(cycles, blocks, row_parts, column_parts, shares))
    return min(options)


@functools.lru_cache(maxsize=1024)
def _lay_out(kernels: Kernels, task: Task, size: int) -> tuple[_Job, float]:
    """The job, and its cycles."""
    p, lanes = _plainest(task.problem), kernels.vector_bytes // task.itemsize
    c = correlation(p, task.kind, size)
    busy = [phase for phase in c.phases[: c.phase_count] if phase.taps]
    has_gaps = len(busy) < c.phase_count
    c.phases, c.phase_count = (JOBS["Phase"] * len(busy))(*busy), len(busy)
    is_gradient, is_transposed = task.kind is Pass.BACKWARD_FILTER, task.kind is Pass.BACKWARD_DATA
    blocks, depth, slab_row = _depth_blocks(c, task, lanes)
    positions, terms = size * c.grid.y * c.grid.x, c.source.channels * c.taps
    panel_step = odd_lines(ceil_div(depth, lanes) * lanes * _PANEL_VECTORS * lanes, task.itemsize)
    moves = _pieces(c, c.source, lanes) + (c.taps > 1) + is_gradient
    work = _Work(
        rows=c.target.channels,
        vectors=ceil_div(terms if is_gradient else positions, lanes),
        depth=positions if is_gradient else terms,
        depth_blocks=blocks,
        block_panels=min(
            _BLOCK_BYTES // (panel_step * task.itemsize), _MOST_VECTORS // _PANEL_VECTORS
        ),
        packing=2 + 3 * moves + 45 / c.source.channels,
        copying=(0.3 * c.phase_count if is_transposed else 0.2) * 16 / lanes,
        storing=3 if is_gradient else 1 + 2.5 * _pieces(c, c.target, lanes),
    )
    cycles, *division = _divide(work, p.groups, kernels.threads, p.weights if is_gradient else None)
    job = _Job(c, p.groups, is_transposed, has_gaps, *division)
    job.rows_a_bias = p.in_channels // task.problem.in_channels if is_transposed else 1
    job.slab_size, job.panel_step = odd_lines(_LARGEST_BLOCK * slab_row, task.itemsize), panel_step
    panels = min(ceil_div(work.vectors, _PANEL_VECTORS), work.block_panels)
    job.slabs = (
        ceil_div(_RUN_BYTES, _LARGEST_BLOCK * c.taps * task.itemsize) if is_transposed else 1
    )
    job.thread_step = job.slabs * job.slab_size + panels * panel_step
    job.depth_blocks = (ctypes.c_int64 * len(blocks))(*blocks)
    return job, cycles


@functools.lru_cache(maxsize=1024)
def _suits(task: Task) -> bool:
    """A stride may be so large that no tap reaches the image."""
    p = task.problem
    return p.taps <= _MOST_DEPTH and all(
        any(reads(a, task.kind).phases) for a in (p.rows, p.columns)
    )


class Packed(CpuAlgorithm):
    name = "packed"

    def buffers(self, task: Task, size: int) -> Sequence[int] | None:
        if not _suits(task):
            return None
        job, _ = _lay_out(self.kernels, task, size)
        scratch = self.kernels.threads * job.thread_step * task.itemsize
        return [scratch, self.copies_bytes(task, job.shares)]

    def is_promising(self, task: Task) -> bool:
        p = _plainest(task.problem)
        if p.taps > 1:
            return (p.group_in if task.kind is Pass.BACKWARD_DATA else p.group_out) >= _FEWEST_ROWS
        return p.groups == 1 or min(p.group_in, p.group_out) >= _FEWEST_CHANNELS

    def model(self, task: Task, size: int) -> tuple[float, float]:
        return 0.0, CALL_SECONDS + _lay_out(self.kernels, task, size)[1] * CYCLE_SECONDS

    @contextmanager
    def open(self, series: Series) -> Iterator[Kernel]:
        task, size, w, bias, buffers, accumulate = series
        job, _ = _lay_out(self.kernels, task, size)
        scratch, weights, offset = map(address, (buffers[0], w, bias))
        if task.kind is not Pass.BACKWARD_FILTER:
            multiply = self.kernels.bind("packed", task.itemsize, job)
            if task.kind is Pass.FORWARD:
                yield lambda x, y: multiply(address(x), address(y), weights, scratch, offset)
            else:
                yield lambda x, y: multiply(address(y), address(x), weights, scratch, offset)
            return
        add = self.kernels.bind("packed_filter", task.itemsize, job)
        if job.shares > 1:
            with self.filter_sums(task, w, buffers[1], accumulate) as sums:
                yield lambda x, y: add(address(x), address(y), address(sums), scratch, True)
            return
        # The first micro-batch writes the gradient, which spares clearing a large one.
        has_sums = itertools.chain([accumulate], itertools.repeat(True))
        yield lambda x, y: add(address(x), address(y), weights, scratch, next(has_sums))
