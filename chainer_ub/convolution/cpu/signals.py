"""Winograd's algorithm along one axis, for signals, and for 1xk and kx1 filters.

A tile is four outputs, and a stride's phases count as channels. Two to five taps take five to eight
points. More are cut into chunks of four, on seven points: a chunk moves the source on by one tile,
so the chunks are the taps of a convolution over the tiles. Each point is a group of it.

All lines of a micro-batch are chained into one, and go through the points a piece at a time. Under
a dilation, so many tiles interleave, as a row. Backward-data is forward with the filter flipped.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from chainer_ub.convolution.cpu.base import CALL_SECONDS, CpuAlgorithm
from chainer_ub.convolution.cpu.packed import Packed
from chainer_ub.convolution.engine import Kernel, Series
from chainer_ub.convolution.problem import FLAT, Array, Axis, Pass, Problem, Task, ceil_div
from chainer_ub.native.kernels import Kernels, address, odd_lines, structs

_JOBS = structs(Path(__file__).with_suffix(".h"))
_TILE, _LONGEST_REACH, _MOST_CHUNKS = 4, 5, 256  # The first is SIGNAL_TILE.
_STRIDES = 1, 2, 4
_WIDEST_VECTOR = 16
_PIECE_BYTES = 2**21
_PIECE_TILES = range(384, 1536)  # Enough to repay the calls; few enough for the first cache level.
_MOST_SUMMED_TILES = 2**17  # Among the points, where rounding is amplified.
_FEWEST_CHANNELS = 8  # Per group. With fewer, the transforms outweigh the products.
_WORTHWHILE = 0.8  # The share of the multiplications that may remain.
_VALUE_SECONDS, _WEIGHT_SECONDS = 3e-10, 8e-10  # For each one at the points.


class _Lines(NamedTuple):
    """A plane as so many lines, and how its filter is cut."""

    number: int
    axis: Axis
    reach: int
    """The taps of a chunk."""
    chunks: int

    @property
    def points(self) -> int:
        return self.reach + _TILE - 1


def _lines(p: Problem) -> _Lines | None:
    if p.rows.is_pointwise:
        count, axis = p.rows.size, p.columns
    elif p.columns.is_pointwise and p.rows.stride == 1:
        size, out, kernel, _, pad, dilate = p.rows
        width = p.columns.size
        count, axis = 1, Axis(size * width, out * width, kernel, 1, pad * width, dilate * width)
    else:
        return None
    taps = ceil_div(axis.kernel, axis.stride)
    if axis.stride not in (_STRIDES if axis.dilate == 1 else [1]):
        return None
    reach = taps if taps <= _LONGEST_REACH else _TILE
    chunks = ceil_div(taps, reach)
    return _Lines(count, axis, reach, chunks) if taps > 1 and chunks <= _MOST_CHUNKS else None


class _Layout(NamedTuple):
    inner: Task
    """Of a piece, which is one image."""
    x: Any
    y: Any
    filter: Any
    firsts: range
    """Each piece's first row of tiles."""


def _taps(lines: _Lines, is_flipped: bool) -> Iterator[int]:
    """For each phase and chunk. The inner backward-data flips the order of the chunks itself."""
    axis, last = lines.axis, ceil_div(lines.axis.kernel, lines.axis.stride) - 1
    for phase, chunk, i in itertools.product(*map(range, (axis.stride, lines.chunks, lines.reach))):
        step = chunk * lines.reach + i
        if is_flipped:
            step = last - (lines.chunks - 1 - chunk) * lines.reach - i
        tap = step * axis.stride + phase
        yield tap if step >= 0 and tap < axis.kernel else -1


@functools.lru_cache(maxsize=1024)
def _lay_out(task: Task, size: int) -> _Layout | None:
    p, is_flipped = task.problem, task.kind is Pass.BACKWARD_DATA
    if not (lines := _lines(p)):
        return None
    (length, out, kernel, stride, pad, dilate), points = lines.axis, lines.points
    grid, x_origin, y_origin = out, -pad, 0
    if is_flipped:
        grid, x_origin = ceil_div(length + pad % stride, stride), -(pad % stride)
        y_origin = pad // stride - (ceil_div(kernel, stride) - 1) * dilate
    period = ceil_div(grid, _TILE * dilate) + lines.chunks
    total = size * lines.number * period - lines.chunks
    tile_bytes = points * (p.in_channels * stride + p.out_channels) * task.itemsize
    tiles = min(max(_PIECE_BYTES // tile_bytes, _PIECE_TILES.start), _PIECE_TILES.stop)
    pieces = ceil_div(total, max(tiles // dilate, 2 * lines.chunks))
    unit = _WIDEST_VECTOR // math.gcd(dilate, _WIDEST_VECTOR) if dilate < _WIDEST_VECTOR else 1
    rows = ceil_div(total, pieces * unit) * unit
    own, halo = rows * dilate, (lines.chunks - 1) * dilate
    x_tiles, y_tiles = (own, own + halo) if is_flipped else (own + halo, own)
    over_tiles = Axis(x_tiles, y_tiles, lines.chunks, 1, halo * is_flipped, dilate)
    if lines.chunks == 1:
        over_tiles = Axis(own, own, 1)
    counts = points * p.in_channels * stride, points * p.out_channels, points * p.groups
    inner = Task(Problem(*counts, FLAT, over_tiles), task.kind, task.dtype)
    chain = odd_lines(_TILE * stride * (own + halo + dilate), task.itemsize)
    common = points, dilate, period, 2 * chain
    x = size, p.in_channels, lines.number, length, x_origin, stride, x_tiles, not is_flipped
    y = size, p.out_channels, lines.number, out, y_origin, 1, y_tiles, is_flipped
    taps = list(_taps(lines, is_flipped))
    shape = p.out_channels * p.group_in, kernel, points, stride * lines.chunks, lines.reach
    filter_job = *shape, False, (ctypes.c_int64 * len(taps))(*taps)
    return _Layout(inner, (*x, *common), (*y, *common), filter_job, range(0, total, rows))


class SignalWinograd(CpuAlgorithm):
    name = "winograd1d"

    def __init__(self, kernels: Kernels) -> None:
        super().__init__(kernels)
        self._inner = Packed(kernels)

    def spreads(self, task: Task) -> bool:
        return True

    def is_promising(self, task: Task) -> bool:
        p = task.problem
        if not (lines := _lines(p)):
            return False
        axis, chunks = lines.axis, lines.chunks
        tiles = (ceil_div(axis.out, _TILE * axis.dilate) + chunks) * axis.dilate
        products = tiles * lines.points * chunks * axis.stride
        is_wide = min(p.group_in * axis.stride, p.group_out) >= _FEWEST_CHANNELS
        return is_wide and products <= _WORTHWHILE * axis.out * axis.kernel

    def buffers(self, task: Task, size: int) -> Sequence[int] | None:
        """The points of x, w and y, the threads' chains, and then the product's own."""
        layout = _lay_out(task, size)
        if not layout or (own := self._inner.buffers(layout.inner, 1)) is None:
            return None
        counts = (
            *map(math.prod, layout.inner.problem.shapes(1)),
            self.kernels.threads * layout.x[-1],
        )
        return [*(count * task.itemsize for count in counts), *own]

    def model(self, task: Task, size: int) -> tuple[float, float]:
        layout, threads = _lay_out(task, size), self.kernels.threads
        assert layout
        x, w, y = map(math.prod, layout.inner.problem.shapes(1))
        setup, each = self._inner.model(layout.inner, 1)
        each += 2 * CALL_SECONDS + (x + y) * _VALUE_SECONDS / threads
        return setup + CALL_SECONDS + w * _WEIGHT_SECONDS / threads, each * len(layout.firsts)

    @contextmanager
    def open(self, series: Series) -> Iterator[Kernel]:
        task, size, w, bias, buffers, accumulate = series
        layout, kind, bind = _lay_out(task, size), task.kind, self.kernels.bind
        assert layout
        x_piece, w_points, y_piece = map(task.dense, buffers, layout.inner.problem.shapes(1))
        jobs = x_job, y_job = _JOBS["Signals"](*layout.x), _JOBS["Signals"](*layout.y)
        move_x, move_y = (
            bind("store_signals" if kind is own else "load_signals", task.itemsize, job)
            for job, own in zip(jobs, (Pass.BACKWARD_DATA, Pass.FORWARD), strict=True)
        )
        x_points, y_points, chains, offset = map(address, (x_piece, y_piece, buffers[3], bias))
        filter_job = _JOBS["SignalFilter"](*layout.filter)
        move_filter = functools.partial(
            bind("signal_filter", task.itemsize, filter_job), address(w), address(w_points)
        )
        products = Series(layout.inner, 1, w_points, None, buffers[4:], False)
        summed = 0
        multiply: Kernel

        def forward(x: Array, y: Array) -> None:
            for x_job.first in layout.firsts:
                y_job.first = x_job.first
                move_x(address(x), x_points, chains)
                multiply(x_piece, y_piece)
                move_y(address(y), y_points, chains, offset)

        def backward_data(x: Array, y: Array) -> None:
            for x_job.first in layout.firsts:
                y_job.first = x_job.first
                move_y(address(y), y_points, chains)
                multiply(x_piece, y_piece)
                move_x(address(x), x_points, chains, offset)

        def backward_filter(x: Array, y: Array) -> None:
            nonlocal summed, multiply
            for x_job.first in layout.firsts:
                if summed >= _MOST_SUMMED_TILES:
                    stack.close()
                    move_filter(True)
                    filter_job.accumulate, summed = True, 0
                    multiply = stack.enter_context(self._inner.open(products))
                y_job.first, summed = x_job.first, summed + y_job.columns
                move_x(address(x), x_points, chains)
                move_y(address(y), y_points, chains)
                multiply(x_piece, y_piece)

        if kind is Pass.BACKWARD_FILTER:
            filter_job.accumulate = accumulate
        else:
            move_filter(False)
        with ExitStack() as stack:
            multiply = stack.enter_context(self._inner.open(products))
            yield (backward_data, backward_filter, forward)[kind]
        if kind is Pass.BACKWARD_FILTER:
            move_filter(True)
