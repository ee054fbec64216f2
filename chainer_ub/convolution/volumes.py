"""Three-dimensional convolution, by any engine's two-dimensional algorithms. See folds.py."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import numpy

from chainer_ub.convolution import folds
from chainer_ub.convolution.cpu.apart import Apart
from chainer_ub.convolution.cpu.base import CALL_SECONDS, CpuAlgorithm
from chainer_ub.convolution.cpu.folds import CompiledMover, mix_filter
from chainer_ub.convolution.engine import Algorithm, Engine, Kernel, Series
from chainer_ub.convolution.problem import (
    FLAT,
    Array,
    Axis,
    Operands,
    Pass,
    Problem,
    Task,
    ceil_div,
)

_PIECE_BYTES = 3 * 2**20  # For each thread, so that a piece is still in the cache when it is read.
_FEWEST_POSITIONS = 2048  # In a piece, to repay reading the filter, unless that takes
_LARGEST_PIECE_BYTES = 2**24  # more than this.
_FEWEST_CHANNELS = 8  # Per group. With fewer, Winograd along the depth saves less than it copies.
_WORTHWHILE = 0.8  # The share of the multiplications that may remain.
_COPY_SECONDS, _SUM_SECONDS = 2e-10, 3e-10  # For a value of a piece, on cpu/base.py's nominal core.


@functools.lru_cache(maxsize=4096)
def _fold(task: Task, points: int, size: int, caches: int) -> tuple[folds.Fold, Task]:
    """The fold, and the task of a piece. So many cores' ``caches`` hold one; a GPU has none."""
    p, plane = task.problem, folds.plane_problem(task.problem, points)
    rows = ceil_div(size * folds.tile_count(p.depth or FLAT, points) * p.rows.out, task.parts)
    if caches:
        values = plane.in_channels * plane.in_positions + plane.out_channels * plane.positions
        row_bytes = ceil_div(values * task.itemsize, p.rows.out)
        wanted = max(caches * _PIECE_BYTES // row_bytes, ceil_div(_FEWEST_POSITIONS, p.columns.out))
        rows = min(rows, wanted, _LARGEST_PIECE_BYTES // row_bytes)
    fold = folds.fold(p, points, size, rows)
    alone = task.alone and fold.count(size) == 1
    return fold, Task(fold.problem, task.kind, task.dtype, (True, False, True), alone=alone)


class Folded(Algorithm):
    """An algorithm for images, run on the pieces of volumes. No ``points`` means stacked."""

    def __init__(self, inner: Algorithm, points: int, caches: int) -> None:
        self._inner, self._points, self._caches = inner, points, caches
        self._kernels = inner.kernels if isinstance(inner, CpuAlgorithm) else None
        self.name = f"depth{points}:{inner.name}" if points else inner.name
        self.is_speculative = inner.is_speculative or points > 0

    def _fold(self, task: Task, size: int = 1) -> tuple[folds.Fold, Task]:
        return _fold(task, self._points, size, self._caches)

    def _suits(self, task: Task) -> bool:
        p, depth, points = task.problem, task.problem.depth or FLAT, self._points
        return not points or (
            3 <= depth.kernel < points
            and depth.stride == depth.dilate == 1
            and not (task.staged[0] or task.staged[2])
            and min(p.group_in, p.group_out) >= _FEWEST_CHANNELS
        )

    def spreads(self, task: Task) -> bool:
        return self._points > 0 or self._inner.spreads(self._fold(task)[1])

    def tolerance(self, task: Task) -> float:
        # A real pass has longer sums than the probe.
        return self._inner.tolerance(self._fold(task)[1]) * (0.7 if self._points else 1)

    def is_promising(self, task: Task) -> bool:
        depth, points = task.problem.depth or FLAT, self._points
        return (
            self._suits(task)
            and points * folds.tile_count(depth, points) <= _WORTHWHILE * depth.kernel * depth.out
            and self._inner.is_promising(self._fold(task)[1])
        )

    def buffers(self, task: Task, size: int) -> Sequence[int] | None:
        """The pieces of x and y, the filter at the points, and then the inner algorithm's."""
        if not self._suits(task):
            return None
        fold, inner = self._fold(task, size)
        if task.parts > 1 and fold == self._fold(task._replace(parts=task.parts // 2), size)[0]:
            return None  # It is on offer under a smaller count.
        own = self._inner.buffers(inner, fold.size)
        x, w, y = (math.prod(shape) * task.itemsize for shape in fold.problem.shapes(fold.size))
        return None if own is None else [x, y, w if self._points else 0, *own]

    def model(self, task: Task, size: int) -> tuple[float, float]:
        fold, inner = self._fold(task, size)
        setup, each = self._inner.model(inner, fold.size)
        if self._kernels:
            x, w, y = map(math.prod, fold.problem.shapes(fold.size))
            rate = (_SUM_SECONDS if self._points else _COPY_SECONDS) / self._kernels.threads
            # A filter at the points is too large for the cache sooner than a piece is.
            setup, each = setup + 3 * w * rate * bool(self._points), each + (x + y) * rate
        return setup, fold.count(size) * (each + 2 * CALL_SECONDS)

    @contextmanager
    def open(self, series: Series) -> Iterator[Kernel]:
        task, size, w, bias, (x_memory, y_memory, w_memory, *own), accumulate = series
        (fold, inner), kind, kernels = self._fold(task, size), task.kind, self._kernels
        x_shape, w_shape, y_shape = fold.problem.shapes(fold.size)
        x_piece, y_piece = task.dense(x_memory, x_shape), task.dense(y_memory, y_shape)
        x_mover, y_mover = (
            CompiledMover(kernels, fold, side, piece, bias)
            if kernels and not is_staged
            else folds.Mover(fold, side, piece, bias)
            for side, piece, is_staged in zip(
                (fold.x, fold.y), (x_piece, y_piece), task.staged[::2], strict=True
            )
        )
        folded = task.dense(w_memory, w_shape) if fold.filter else w.reshape(w_shape)
        if kernels and fold.filter and kind is not Pass.BACKWARD_FILTER:
            mix_filter(kernels, fold.filter, w, folded)
        adds = accumulate and not fold.filter

        with self._inner.open(Series(inner, fold.size, folded, None, own, adds)) as kernel:

            def run(x: Array, y: Array) -> None:
                for first, band, tile in fold.pieces(size):
                    xs, ys = x[first : first + fold.images], y[first : first + fold.images]
                    if kind is not Pass.BACKWARD_DATA:
                        x_mover.load(xs, band, tile)
                    if kind is not Pass.FORWARD:
                        y_mover.load(ys, band, tile)
                    kernel(x_piece, y_piece)
                    if kind is Pass.BACKWARD_DATA:
                        x_mover.store(xs, band, tile)
                    elif kind is Pass.FORWARD:
                        y_mover.store(ys, band, tile)

            yield run
        if kernels and fold.filter and kind is Pass.BACKWARD_FILTER:
            mix_filter(kernels, fold.filter, w, folded, is_adjoint=True, accumulate=accumulate)


def _is_ready(array: Array, dense_part: Array, dtype: str) -> bool:
    return bool(array.dtype == dtype and dense_part.flags.c_contiguous and array.flags.aligned)


class VolumeEngine(Engine):
    """A device's algorithms, each behind every fold that it can take. It shares the workspace.

    In its tasks, a staged x or y is one that only array code can copy into pieces.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.name, self.xp, self.key, self.remark = (
            engine.name,
            engine.xp,
            engine.key,
            engine.remark,
        )
        self.probe_values, self.is_erratic = engine.probe_values, engine.is_erratic
        self._folded = functools.cache(self._fold)

    @property
    def device(self) -> Engine:
        return self._engine

    def _fold(self, inner: Algorithm, points: int) -> Algorithm:
        if isinstance(inner, CpuAlgorithm):
            return Apart(inner.kernels, lambda each: Folded(inner.on(each), points, each.threads))
        return Folded(inner, points, int(self.xp is numpy))

    def task(self, problem: Problem, kind: Pass, operands: Operands) -> Task:
        x, w, y, _ = operands
        planes = Operands(x[:, :, 0], w[:, :, 0], y[:, :, 0])
        dtype = self._engine.task(problem._replace(depth=None), kind, planes).dtype
        if self.xp is not numpy:
            return Task(problem, kind, dtype, (True, True, True))  # cuDNN minds the alignment.
        staged = (
            not _is_ready(x, x[0], dtype),
            not _is_ready(w, w, dtype),
            not _is_ready(y, y[0], dtype),
        )
        return Task(problem, kind, dtype, staged)

    def tiers(self, task: Task) -> Sequence[Sequence[Algorithm]]:
        plane = task._replace(problem=folds.plane_problem(task.problem, 0))
        return [
            [
                self._folded(each, points)
                for each in tier
                for points in (0, *folds.POINT_COUNTS)
                # What rounds much already would round too much.
                if not points or (isinstance(each, CpuAlgorithm) and not each.is_speculative)
            ]
            for tier in self._engine.tiers(plane)
        ]

    def workspace(self, size: int, limit: int) -> AbstractContextManager[Array]:
        return self._engine.workspace(size, limit)

    def clock(self) -> float:
        return self._engine.clock()

    def sum_channels(self, images: Array) -> Array:
        return self._engine.sum_channels(images)


volume_engine = functools.cache(VolumeEngine)


def _joined(outer: Axis, inner: Axis) -> Axis | None:
    """Two neighbouring axes as one, if the filter does not see where they meet."""
    for first, second in (outer, inner), (inner, outer):
        if first.is_pointwise and first.size == 1:
            return second
    if outer.is_pointwise and inner.is_pointwise:
        return Axis(outer.size * inner.size, outer.size * inner.size, 1)
    return None


@functools.lru_cache(maxsize=1024)
def _as_image(p: Problem) -> Problem | None:
    depth, rows, columns = p.axes
    if joined := _joined(depth, rows):
        return p.with_axes([joined, columns])
    if joined := _joined(rows, columns):
        return p.with_axes([depth, joined])
    return None


def simplest(
    engine: Engine, problem: Problem, operands: Operands
) -> tuple[Engine, Problem, Operands]:
    """A volume's pass as an image's, where that needs no copy: 1x1x1, kx1x1 and 1x1xk."""
    image, arrays = _as_image(problem), operands[:3]
    if not (image and all(array.flags.c_contiguous for array in arrays)):
        return volume_engine(engine), problem, operands
    x, w, y = (a.reshape(s) for a, s in zip(arrays, image.shapes(len(operands.x)), strict=True))
    return engine, image, Operands(x, w, y, operands.bias)
