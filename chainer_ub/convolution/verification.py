"""Compares an algorithm with the reference, before it is trusted with a user's data.

The data are made up, because a user's may be all zeros or hold NaNs, which would prove nothing.
"""

from __future__ import annotations

import math

import numpy

from chainer_ub.convolution.engine import Algorithm, Engine
from chainer_ub.convolution.executor import Setup, run_once
from chainer_ub.convolution.problem import Array, Axis, Operands, Pass, Problem, Task
from chainer_ub.convolution.reference import Reference

TOLERANCE = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-12}
_IMAGES = 4  # Two micro-batches of two, which shows offsets and accumulation.
_VALUES_PER_IMAGE = 2**18


def _cropped(axis: Axis, out: int) -> Axis:
    """Fewer outputs, with the same borders."""
    cut = min(max(0, axis.out - out), (axis.size - 1) // axis.stride)
    return axis._replace(size=axis.size - cut * axis.stride, out=axis.out - cut)


def _probe_problem(problem: Problem) -> Problem:
    """The same filter on an image small enough for the comparison to stay cheap."""
    covered = max(problem.taps, problem.rows.stride * problem.columns.stride)
    positions = _VALUES_PER_IMAGE // (problem.in_channels * covered + problem.out_channels)
    rows = _cropped(problem.rows, max(5, positions // problem.columns.out))
    columns = _cropped(problem.columns, max(5, positions // rows.out))
    return problem._replace(rows=rows, columns=columns)


class Probe:
    """Operands for a task, and the reference's float64 result from them."""

    def __init__(self, engine: Engine, task: Task) -> None:
        problem = _probe_problem(task.problem)
        self._engine = engine
        self._task = task._replace(problem=problem, staged=(False, False, False))
        random = numpy.random.default_rng(0)

        def draw(*shape: int) -> Array:
            return engine.xp.asarray(random.random(shape, numpy.float32) - 0.5, task.dtype)

        shapes = problem.x_shape(_IMAGES), problem.w_shape, problem.y_shape(_IMAGES)
        x, w, y = (draw(*shape) for shape in shapes)
        bias = None if task.kind is Pass.BACKWARD_FILTER else draw(shapes[task.kind][1])
        self._operands = Operands(x, w, y, bias)
        wide = Task(problem, task.kind, "float64", (True, True, True))
        self._expected = self._result(wide, Setup(Reference(engine.xp), 1))

    def _result(self, task: Task, setup: Setup) -> Array:
        arrays: list[Array] = list(self._operands)
        out = self._engine.xp.full(arrays[task.kind].shape, math.nan, task.dtype)
        arrays[task.kind] = out
        run_once(self._engine, task, setup, Operands(*arrays))
        return out

    def error(self, algorithm: Algorithm) -> float:
        """The relative L2 error; infinite for NaNs, or if the algorithm refuses the probe."""
        if algorithm.buffers(self._task, _IMAGES // 2) is None:
            return math.inf
        norm = self._engine.xp.linalg.norm
        difference = self._result(self._task, Setup(algorithm, _IMAGES // 2)) - self._expected
        # The floor keeps a result that happens to cancel from condemning a sound algorithm.
        scale = max(float(norm(self._expected.ravel())), 0.1 * math.sqrt(difference.size))
        error = float(norm(difference.ravel())) / scale
        return math.inf if math.isnan(error) else error
