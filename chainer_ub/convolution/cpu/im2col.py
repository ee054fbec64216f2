"""im2col with BLAS, and the 1x1 case, in which an image is already its own columns."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from chainer_ub.convolution.cpu.base import (
    CALL_SECONDS,
    CYCLE_SECONDS,
    JOBS,
    CpuAlgorithm,
    move_seconds,
)
from chainer_ub.convolution.engine import Kernel, Series
from chainer_ub.convolution.problem import Array, Axis, Pass, Task
from chainer_ub.native.kernels import address, odd_lines
from chainer_ub.ops.products import BLAS_INDEX_LIMIT, Matrices, matrices, multiplier, transposed

# BLAS packs the filter for each product. Below this many positions an image does not repay that,
# and the images of a micro-batch are joined into one matrix.
_FEW_POSITIONS = 400


def _columns(images: int, channels: int, pitch: int, rows: Axis, columns: Axis) -> object:
    return JOBS["Columns"](images, channels, pitch, *zip(rows, columns, strict=True))


class _MatrixAlgorithm(CpuAlgorithm):
    """A pass as a product of the filter, the input's columns and the output."""

    calls_blas = True

    def _multiplier(
        self, task: Task, images: int, positions: int, x: Matrices, y: Matrices
    ) -> Callable[..., None]:
        p = task.problem
        w = matrices(p.terms, p.group_out * p.terms)
        if task.kind is Pass.FORWARD:
            shape, operands = (p.group_out, positions, p.terms), (w, x, y)
        elif task.kind is Pass.BACKWARD_DATA:
            shape, operands = (p.terms, positions, p.group_out), (transposed(w), y, x)
        else:
            w.inner_step = p.weights
            shape, operands = (p.group_out, p.terms, positions), (y, transposed(x), w)
        shares = self.shares(task) if task.kind is Pass.BACKWARD_FILTER else 0
        counts = p.groups, images
        return multiplier(self.kernels, task.itemsize, shape, counts, operands, shares=shares)

    def _product_seconds(self, task: Task, images: int, positions: int) -> float:
        p, threads = task.problem, self.kernels.threads
        m, n, k = p.group_out, positions, p.terms
        packing = (m * k + n * k + m * n) * 3e-10
        each = m * n * k * 0.55 * CYCLE_SECONDS * task.itemsize / self.kernels.vector_bytes
        each += packing + CALL_SECONDS / 10
        uneven = 1.1 if images * p.groups % threads else 1.0
        return CALL_SECONDS + each * images * p.groups * uneven / threads


def _images(channels: int, groups: int, positions: int) -> Matrices:
    return matrices(positions, channels // groups * positions, channels * positions)


class Pointwise(_MatrixAlgorithm):
    name = "pointwise"

    def buffers(self, task: Task, size: int) -> Sequence[int] | None:
        p = task.problem
        if not p.is_pointwise or p.positions >= BLAS_INDEX_LIMIT:
            return None
        return [self.copies_bytes(task, self.shares(task))]

    def model(self, task: Task, size: int) -> tuple[float, float]:
        return 0.0, self._product_seconds(task, size, task.problem.positions)

    @contextmanager
    def open(self, series: Series) -> Iterator[Kernel]:
        task, size, w, bias, buffers, accumulate = series
        p = task.problem
        layouts = (_images(count, p.groups, p.positions) for count in p[:2])
        multiply = self._multiplier(task, size, p.positions, *layouts)
        weights, offset = address(w), address(bias)
        if task.kind is Pass.FORWARD:
            yield lambda x, y: multiply(weights, address(x), address(y), offset)
        elif task.kind is Pass.BACKWARD_DATA:
            yield lambda x, y: multiply(weights, address(y), address(x), offset)
        else:
            with self.filter_sums(task, w, buffers[0], accumulate) as sums:
                yield lambda x, y: multiply(address(y), address(x), address(sums), None)


class Im2col(_MatrixAlgorithm):
    name = "im2col"

    @staticmethod
    def _joins(task: Task, size: int) -> bool:
        return size > 1 and task.problem.positions < _FEW_POSITIONS

    @staticmethod
    def _pitch(task: Task, size: int) -> int:
        positions = size * task.problem.positions
        return odd_lines(positions, task.itemsize) if positions >= 128 else positions

    def is_promising(self, task: Task) -> bool:
        return not task.problem.is_pointwise

    def buffers(self, task: Task, size: int) -> Sequence[int] | None:
        p, pitch = task.problem, self._pitch(task, size)
        if pitch >= BLAS_INDEX_LIMIT:
            return None
        row = pitch * task.itemsize
        joined = p.out_channels * row if self._joins(task, size) else 0
        return [p.in_channels * p.taps * row, joined, self.copies_bytes(task, self.shares(task))]

    def model(self, task: Task, size: int) -> tuple[float, float]:
        p, moved = task.problem, sum((self.buffers(task, size) or ())[:2])
        images = 1 if self._joins(task, size) else size
        runs = size * p.in_channels * p.taps * (5 + p.rows.out)
        singly = p.columns.stride > (
            1 if task.kind is Pass.BACKWARD_DATA or p.columns.out < 16 else 2
        )
        cycles = 6 * runs + singly * size * p.in_channels * p.taps * p.positions
        moving = move_seconds(moved // task.itemsize, moved) + cycles * CYCLE_SECONDS
        moving = CALL_SECONDS + moving / self.kernels.threads
        return 0.0, moving + self._product_seconds(task, images, size // images * p.positions)

    @contextmanager
    def open(self, series: Series) -> Iterator[Kernel]:
        task, size, w, bias, buffers, accumulate = series
        p, pitch, joins = task.problem, self._pitch(task, size), self._joins(task, size)
        bind, itemsize = self.kernels.bind, task.itemsize
        columns, joined, weights, offset = map(address, (*buffers[:2], w, bias))
        x_job = _columns(size, p.in_channels, pitch, p.rows, p.columns)
        # Joining the outputs is im2col with a 1x1 filter.
        flat = Axis(1, 1, 1), Axis(p.positions, p.positions, 1)
        y_job = _columns(size, p.out_channels, pitch, *flat)
        x_layout = matrices(pitch, p.terms * pitch, p.positions)
        if joins:
            y_layout = matrices(pitch, p.group_out * pitch)
            multiply = self._multiplier(task, 1, size * p.positions, x_layout, y_layout)
        else:
            y_layout = _images(p.out_channels, p.groups, p.positions)
            multiply = self._multiplier(task, size, p.positions, x_layout, y_layout)
        unfold, fold = bind("unfold", itemsize, x_job), bind("fold", itemsize, x_job)
        join, part = bind("unfold", itemsize, y_job), bind("fold", itemsize, y_job)

        def as_matrix(y: Array) -> object:
            if not joins:
                return address(y)
            join(address(y), joined)
            return joined

        def forward(x: Array, y: Array) -> None:
            unfold(address(x), columns)
            if joins:
                multiply(weights, columns, joined, None)
                part(address(y), joined, offset)
            else:
                multiply(weights, columns, address(y), offset)

        def backward_data(x: Array, y: Array) -> None:
            multiply(weights, as_matrix(y), columns, None)
            fold(address(x), columns, offset)

        def backward_filter(x: Array, y: Array) -> None:
            unfold(address(x), columns)
            multiply(as_matrix(y), columns, address(sums), None)

        if task.kind is Pass.BACKWARD_FILTER:
            with self.filter_sums(task, w, buffers[2], accumulate) as sums:
                yield backward_filter
        else:
            yield forward if task.kind is Pass.FORWARD else backward_data
