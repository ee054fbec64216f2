"""Winograd's F(4x4, 3x3): 36 matrix products per micro-batch, a quarter of the multiplications.

Backward-data is forward with the filter flipped and transposed. Backward-filter is the adjoint
of forward: it sums over micro-batches among the 36 points, and transforms back once.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from chainer_ub.convolution.cpu import products
from chainer_ub.convolution.cpu.base import CALL_SECONDS, CpuAlgorithm, move_seconds
from chainer_ub.convolution.cpu.native import LINE_BYTES, Pair, address, integers, odd_lines, pairs
from chainer_ub.convolution.cpu.products import Matrices, matrices, multiplier, transposed
from chainer_ub.convolution.engine import Kernel
from chainer_ub.convolution.problem import Array, Pass, Task, ceil_div

_POINTS = 36
_FEWEST_CHANNELS = 4  # Per group. With fewer, the transforms outweigh the products.


class _Tiles(ctypes.Structure):
    _fields_ = [
        *integers("images channels row_parts tile_step point_step"),
        *pairs("plane tiles pad"),
    ]


class _FilterTiles(ctypes.Structure):
    _fields_ = integers("rows channels flipped row_step point_step")


def _tiles(task: Task) -> Pair:
    rows, columns = task.problem.rows, task.problem.columns
    if task.kind is Pass.BACKWARD_DATA:
        return Pair(ceil_div(rows.size, 4), ceil_div(columns.size, 4))
    return Pair(ceil_div(rows.out, 4), ceil_div(columns.out, 4))


def _steps(task: Task, rows: int, channels: int) -> tuple[int, int]:
    """From one row (a tile, or an output channel) to the next, and from one point to the next."""
    line = LINE_BYTES // task.itemsize
    row_step = ceil_div(channels, line) * line
    return row_step, odd_lines(rows * row_step, task.itemsize)


class Winograd(CpuAlgorithm):
    name = "winograd"

    def _layout(self, task: Task, size: int) -> list[tuple[int, int]]:
        """The steps of the transformed x, w and y."""
        p, grid = task.problem, _tiles(task)
        tiles = size * grid.y * grid.x
        shapes = (tiles, p.in_channels), (p.out_channels, p.group_in), (tiles, p.out_channels)
        return [_steps(task, *shape) for shape in shapes]

    def buffers(self, task: Task, size: int) -> Sequence[int] | None:
        p = task.problem
        if (
            any((a.kernel, a.stride, a.dilate) != (3, 1, 1) for a in (p.rows, p.columns))
            or min(p.group_in, p.group_out) < _FEWEST_CHANNELS
            or size * max(p.positions, p.in_positions) >= products.BLAS_INDEX_LIMIT
        ):
            return None
        return [_POINTS * step * task.itemsize for _, step in self._layout(task, size)]

    def model(self, task: Task, size: int) -> tuple[float, float]:
        p, grid, threads = task.problem, _tiles(task), self.kernels.threads
        x, w, y = (_POINTS * step for _, step in self._layout(task, size))
        each = products.product_seconds(size * grid.y * grid.x, p.group_out, p.group_in)
        moving = move_seconds(x + y, (x + y) * task.itemsize)
        per_call = 3 * CALL_SECONDS + (_POINTS * p.groups * each + moving) / threads
        return CALL_SECONDS + move_seconds(w, w * task.itemsize) / threads, per_call

    def _tile_job(
        self, task: Task, shape: tuple[int, ...], steps: tuple[int, int], pad: Pair
    ) -> _Tiles:
        images, channels, *plane = shape
        grid, threads = _tiles(task), self.kernels.threads
        slabs = images * ceil_div(channels * task.itemsize, LINE_BYTES)
        row_parts = 1 if slabs % threads == 0 else min(grid.y, ceil_div(4 * threads, slabs))
        return _Tiles(images, channels, row_parts, *steps, Pair(*plane), grid, pad)

    @contextmanager
    def open(
        self,
        task: Task,
        size: int,
        w: Array,
        bias: Array | None,
        buffers: Sequence[Array],
        accumulate: bool,
    ) -> Iterator[Kernel]:
        p, itemsize, bind = task.problem, task.itemsize, self.kernels.bind
        flipped = task.kind is Pass.BACKWARD_DATA
        x_steps, w_steps, y_steps = self._layout(task, size)
        x_points, w_points, y_points, offset = map(address, (*buffers, bias))
        x_pad, y_pad = Pair(p.rows.pad, p.columns.pad), Pair(0, 0)
        if flipped:
            x_pad, y_pad = y_pad, Pair(2 - p.rows.pad, 2 - p.columns.pad)
        x_job = self._tile_job(task, p.x_shape(size), x_steps, x_pad)
        y_job = self._tile_job(task, p.y_shape(size), y_steps, y_pad)
        w_job = _FilterTiles(p.out_channels, p.group_in, flipped, *w_steps)
        xs = matrices(x_steps[0], p.group_in, x_steps[1])
        ws = matrices(w_steps[0], p.group_out * w_steps[0], w_steps[1])
        ys = matrices(y_steps[0], p.group_out, y_steps[1])
        tiles, counts = size * x_job.tiles.y * x_job.tiles.x, (p.groups, _POINTS)

        def product(
            shape: tuple[int, int, int], *operands: Matrices, add: bool = False
        ) -> Callable[..., None]:
            a, b, c = operands
            return multiplier(self.kernels, itemsize, shape, counts, (a, b, c), accumulate=add)

        if task.kind is Pass.BACKWARD_FILTER:
            transform_x = bind("transform_input", itemsize, x_job)
            transform_y = bind("transform_gradient", itemsize, y_job)
            shape = p.group_out, p.group_in, tiles
            multiply, add = (product(shape, transposed(ys), xs, ws, add=a) for a in (False, True))

            def backward_filter(x: Array, y: Array) -> None:
                nonlocal multiply
                transform_x(address(x), x_points)
                transform_y(address(y), y_points)
                multiply(y_points, x_points, w_points, None)
                multiply = add

            yield backward_filter
            if not accumulate:
                w.fill(0)
            bind("restore_filter", itemsize, w_job)(address(w), w_points)
            return

        bind("transform_filter", itemsize, w_job)(address(w), w_points)
        if flipped:
            multiply = product((tiles, p.group_in, p.group_out), ys, ws, xs)
            source_job, source_points, target_job, target_points = y_job, y_points, x_job, x_points
        else:
            multiply = product((tiles, p.group_out, p.group_in), xs, transposed(ws), ys)
            source_job, source_points, target_job, target_points = x_job, x_points, y_job, y_points
        transform = bind("transform_input", itemsize, source_job)
        restore = bind("restore_output", itemsize, target_job)

        def convolve(x: Array, y: Array) -> None:
            transform(address(y if flipped else x), source_points)
            multiply(source_points, w_points, target_points, None)
            restore(address(x if flipped else y), target_points, offset)

        yield convolve
