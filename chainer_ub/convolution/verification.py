"""Compares an algorithm with the reference, before it is trusted with a user's data.

The data are made up, because a user's may be all zeros or hold NaNs, which would prove nothing.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy

from chainer_ub.convolution.engine import Algorithm, Engine
from chainer_ub.convolution.executor import Setup, run_once, workspace_bytes
from chainer_ub.convolution.problem import Array, Operands, Pass, Problem, Task, ceil_div
from chainer_ub.convolution.reference import Reference

BROKEN = 0.01  # A smaller error is an algorithm's own rounding.
_IMAGES = 4  # Two micro-batches of two, which shows offsets and accumulation.
_TINY = 2.0**-30  # Like a small gradient, this vanishes if a library converts it to float16.
_CHANNELS, _ROUNDING_CHANNELS, _GROUPS = 32, 128, 3
_WIDEST_VECTOR = 16
_REMEMBERED = 4096


def _fewer(count: int, most: int) -> int:
    """With as many left over from whole vectors, and so through the same code."""
    return min(count, most + count % _WIDEST_VECTOR)


def _narrowed(task: Task, rounds_much: bool) -> Problem:
    """Rounding grows with the channels of a sum, up to a block of the product."""
    p, sums = task.problem, _ROUNDING_CHANNELS if rounds_much else _CHANNELS
    group_in = _fewer(p.group_in, sums if task.kind is Pass.FORWARD else _CHANNELS)
    group_out = _fewer(p.group_out, sums if task.kind is Pass.BACKWARD_DATA else _CHANNELS)
    groups = _fewer(p.groups, _WIDEST_VECTOR) if p.group_in == 1 else min(p.groups, _GROUPS)
    return p._replace(in_channels=groups * group_in, out_channels=groups * group_out, groups=groups)


def _probe_problem(problem: Problem, values: int) -> Problem:
    """The same filter on an image small enough for the comparison to stay cheap."""
    covered = max(problem.taps, math.prod(axis.stride for axis in problem.axes))
    positions = values // (problem.in_channels * covered + problem.out_channels)
    axes = list(problem.axes)
    for index, axis in enumerate(axes):
        others = math.prod(each.out for each in axes) // axis.out
        axes[index] = axis.cropped(max(5, positions // others))
    return problem.with_axes(axes)


class Probe:
    """Operands for a task, and the reference's result from them, computed in float64."""

    def __init__(self, engine: Engine, task: Task, limit: int = 0) -> None:
        problem = _probe_problem(task.problem, engine.probe_values)
        self._engine = engine
        self._task = task._replace(problem=problem, staged=(False, False, False))
        random, image_scale = numpy.random.default_rng(0), 1 if task.dtype == "float16" else _TINY
        scales = image_scale, 1, image_scale
        self._unit = image_scale ** (2 if task.kind is Pass.BACKWARD_FILTER else 1)
        arrays = [self._task.empty(engine.xp, shape) for shape in problem.shapes(_IMAGES)]
        for index in sorted({0, 1, 2} - {task.kind}):
            values = random.random(arrays[index].shape, numpy.float32)
            values -= 0.5
            values *= scales[index]
            arrays[index][...] = engine.xp.asarray(values)
        del values
        if task.kind is not Pass.BACKWARD_FILTER:
            arrays.append(engine.xp.asarray(random.random(arrays[task.kind].shape[1]) * self._unit))
        self._operands = Operands(*arrays)
        wide = self._task._replace(dtype="float64")
        self._expected = arrays[task.kind] = wide.empty(engine.xp, arrays[task.kind].shape)
        run_once(
            engine,
            wide,
            Setup(Reference(engine.xp), 1 if engine.is_erratic else 2),
            Operands(*arrays),
            limit,
        )
        # The floor keeps a result that happens to cancel from condemning a sound algorithm.
        floor = 0.1 * self._unit * math.sqrt(self._expected.size)
        self._scale = max(self._distance(None), floor)

    def _distance(self, result: Array | None) -> float:
        parts = _IMAGES if self._engine.is_erratic else 1
        total, step = 0.0, ceil_div(len(self._expected), parts)
        for first in range(0, len(self._expected), step):  # In parts, to spare memory.
            part = slice(first, first + step)
            difference = self._expected[part] - (0 if result is None else result[part])
            difference *= difference
            total += float(difference.sum())
        return math.sqrt(total)

    def error(self, algorithm: Algorithm, limit: int) -> float | None:
        """The relative L2 error, infinite for NaNs. None if the algorithm declines the probe."""
        sizes = {size: workspace_bytes(self._task, Setup(algorithm, size)) for size in (2, 1)}
        offered = [size for size, needed in sizes.items() if needed is not None]
        if not offered:
            return None
        size = next((size for size in offered if (sizes[size] or 0) <= limit), offered[-1])
        result = self._operands[self._task.kind]
        result.fill(math.nan)
        run_once(self._engine, self._task, Setup(algorithm, size), self._operands, limit)
        error = self._distance(result) / self._scale
        return math.inf if math.isnan(error) else error


class Verifier:
    """Holds the errors found so far. Layers that come down to one probe share it.

    cuDNN picks its kernels by shape, so it meets the layer's own channels. Our kernels run the same
    code for any number of whole vectors, so they meet few.
    """

    def __init__(self) -> None:
        self._errors: dict[tuple[Algorithm, Task], float | None] = {}

    def comparer(
        self, engine: Engine, task: Task, limit: int
    ) -> Callable[[Algorithm], float | None]:
        """Gives :meth:`Probe.error`, and keeps its probes' arrays for as long as it is held."""

        @functools.cache
        def probe(small: Task) -> Probe:
            return Probe(engine, small, limit)

        def error(algorithm: Algorithm) -> float | None:
            problem = (
                task.problem if engine.is_erratic else _narrowed(task, algorithm.is_speculative)
            )
            problem = _probe_problem(problem, engine.probe_values)
            small = task._replace(problem=problem, staged=(False, False, False))
            if (algorithm, small) not in self._errors:
                if len(self._errors) >= _REMEMBERED:
                    self._errors.clear()
                self._errors[algorithm, small] = probe(small).error(algorithm, limit)
            return self._errors[algorithm, small]

        return error
