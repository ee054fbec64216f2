"""Parts of a large image, which tell an algorithm's speed for a fraction of a pass."""

from __future__ import annotations

import math
from typing import NamedTuple

from chainer_ub.convolution import bands
from chainer_ub.convolution.executor import Setup, workspace_bytes
from chainer_ub.convolution.problem import Array, Operands, Problem, Shape, Task
from chainer_ub.native.kernels import MULTIPLICATIONS_PER_VALUE

_LARGE_WORK, _LARGE_AREA = 2**28, 2**15  # Either makes an image large.
_PATCH_SHARE, _BATCH_SHARE = 64, 12
_WHOLE_TILES = 12  # Rows, for tiles of any size.
_LEAST_PATCH_WORK = 2**23  # Less would time the call itself.


class Sample(NamedTuple):
    task: Task
    setup: Setup
    operands: Operands


def _work_per_position(p: Problem) -> int:
    values = p.in_channels * math.prod(axis.stride for axis in p.axes) + p.out_channels
    return p.weights + MULTIPLICATIONS_PER_VALUE * values


def _patch_problem(p: Problem, positions: int) -> Problem:
    """Never so small that borders or partly filled tiles would decide."""
    if p.depth:
        depth = p.depth.cropped(4)
        return _patch_problem(p._replace(depth=None), positions // depth.out)._replace(depth=depth)
    tall = max(12, 2 * p.rows.span // p.rows.stride, math.isqrt(positions) // 2)
    rows = p.rows.cropped(max(tall, positions // p.columns.out))
    wide = max(24, 4 * p.columns.span // p.columns.stride, positions // rows.out)
    return p._replace(rows=rows, columns=p.columns.cropped(wide))


def _patch_positions(p: Problem) -> int:
    return max(p.positions // _PATCH_SHARE, _LEAST_PATCH_WORK // _work_per_position(p))


def is_large(p: Problem) -> bool:
    is_costly = p.positions >= _LARGE_AREA or p.positions * _work_per_position(p) >= _LARGE_WORK
    return is_costly and 2 * _patch_problem(p, _patch_positions(p)).positions <= p.positions


def _corner(array: Array, shape: Shape) -> Array:
    return array[tuple(map(slice, shape))]


def _smaller(whole: Sample, problem: Problem, room: int) -> Sample | None:
    """One image of that problem, if it runs in ``room`` bytes."""
    task, setup = whole.task._replace(problem=problem), Setup(whole.setup.algorithm, 1)
    x, w, y, bias = whole.operands

    def cut(array: Array, shape: Shape, is_staged: bool) -> Array:
        if is_staged:
            return _corner(array, shape)
        return array[0].reshape(-1)[: math.prod(shape)].reshape(shape)  # Any values will do.

    needed = workspace_bytes(task, setup)
    if needed is None or needed > room:
        return None
    x, y = cut(x, problem.x_shape(1), task.staged[0]), cut(y, problem.y_shape(1), task.staged[2])
    return Sample(task, setup, Operands(x, w, y, bias))


def patch(whole: Sample, room: int) -> Sample:
    """One small image that runs in ``room`` bytes, or else ``whole``."""
    p = whole.task.problem
    for halvings in range(12):
        if found := _smaller(whole, _patch_problem(p, _patch_positions(p) >> halvings), room):
            return found
    return two_bands(whole)


def part(whole: Sample, room: int) -> Sample:
    """Of a few large images, a twelfth of the batch, which is enough to stand for all of it."""
    p, axis = whole.task.problem, whole.task.problem.axes[whole.task.problem.outer]
    if whole.setup.bands > 1:
        return two_bands(whole)
    batch = len(whole.operands.x)
    if whole.setup.size > 1 or 3 * batch >= _BATCH_SHARE or not is_large(p):
        return whole
    length = (
        max(axis.out * batch // (_BATCH_SHARE * _WHOLE_TILES), 1, axis.span // 4) * _WHOLE_TILES
    )
    return _smaller(whole, p.with_outer(axis.cropped(length)), room) or patch(whole, room)


def two_bands(whole: Sample) -> Sample:
    """All bands of an image are the same problem, so two stand for them."""
    task, setup, (x, w, y, bias) = whole
    if setup.bands <= 2 or task.problem.depth:
        return whole
    split = bands.split(task, setup.bands)
    cut = split.tops.stop - split.tops.start - 2 * split.tops.step
    rows = task.problem.axes[task.problem.outer]
    task = task._replace(problem=task.problem.with_outer(rows.cropped(max(1, rows.out - cut))))
    if bands.split(task, 2).task != split.task:
        return whole
    x_shape, _, y_shape = task.problem.shapes(len(x))
    operands = Operands(_corner(x, x_shape), w, _corner(y, y_shape), bias)
    return Sample(task, setup._replace(bands=2), operands)
