"""Runs a plan inside its workspace, copies included."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from chainer_ub.convolution import bands
from chainer_ub.convolution.engine import Algorithm, Engine, Series, through_copies
from chainer_ub.convolution.planner import Option, Plan
from chainer_ub.convolution.problem import Array, Operands, Pass, Task, ceil_div

ALIGNMENT = 256

Run = Callable[[Operands, int], None]
"""Runs a whole pass, given the workspace that the engine may keep afterwards."""


class Setup(NamedTuple):
    """An option before it has a time."""

    algorithm: Algorithm
    size: int
    bands: int = 1
    alone: bool = False

    @classmethod
    def of(cls, engine: Engine, task: Task, option: Option, batch: int) -> Setup:
        algorithm = engine.algorithm(task, option.algorithm)
        return cls(algorithm, option.size, option.bands, (option.size, option.bands) == (batch, 1))

    @property
    def key(self) -> tuple[str, int, int]:
        return self.algorithm.name, self.size, self.bands


def _aligned(size: int) -> int:
    return ceil_div(size, ALIGNMENT) * ALIGNMENT


def filter_bytes(task: Task) -> int:
    return task.problem.weights * task.itemsize if task.staged[1] else 0


def inner_task(task: Task, setup: Setup) -> tuple[bands.Bands | None, Task]:
    """The bands, if any, and the task as the algorithm sees it."""
    if setup.bands > 1 and task.problem.depth:
        return None, task._replace(parts=setup.bands)
    if setup.bands > 1:
        split = bands.split(task, setup.bands)
        return split, split.task
    return None, task._replace(alone=True) if setup.alone else task


def _places(task: Task, setup: Setup) -> list[slice]:
    """The copies of w, x and y, then the algorithm's own buffers. Empty if it cannot run."""
    split, inner = inner_task(task, setup)
    own = setup.algorithm.buffers(inner, setup.size)
    if own is None:
        return []
    x = math.prod(inner.problem.x_shape(setup.size)) if split or task.staged[0] else 0
    y = math.prod(inner.problem.y_shape(setup.size)) if split or task.staged[2] else 0
    if task.problem.depth:  # Its algorithms read and write any type and strides.
        x = y = 0
    places, offset = [], 0
    for length in filter_bytes(task), x * task.itemsize, y * task.itemsize, *own:
        places.append(slice(offset, offset + length))
        offset += _aligned(length)
    return places


def workspace_bytes(task: Task, setup: Setup) -> int | None:
    places = _places(task, setup)
    return _aligned(places[-1].stop) if places else None


def _dense_bias(task: Task, bias: Array | None) -> Array | None:
    if bias is None:
        return None
    return bias.astype(task.dtype, order="C", copy=not bias.flags.c_contiguous)


@contextmanager
def staged_filter(task: Task, operands: Operands, memory: Array) -> Iterator[Operands]:
    """Gives the filter and bias the task's type. A gradient is rounded once, at the end."""
    x, w, y, bias = operands
    copy = task.dense(memory[: filter_bytes(task)], w.shape) if task.staged[1] else w
    if copy is not w and task.kind is not Pass.BACKWARD_FILTER:
        copy[...] = w
    yield Operands(x, copy, y, _dense_bias(task, bias))
    if copy is not w and task.kind is Pass.BACKWARD_FILTER:
        w[...] = copy


def _buffers(setup: Setup, places: list[slice], memory: Array) -> list[Array]:
    if places[-1].stop > len(memory):
        raise RuntimeError(f"{setup.algorithm.name} needs more workspace than its plan gave it")
    return [memory[place] for place in places]


@contextmanager
def micro_batches(
    task: Task, setup: Setup, operands: Operands, memory: Array, accumulate: bool = False
) -> Iterator[Callable[[int], None]]:
    """Yields a function that runs the micro-batch starting at a given image."""
    _, x_memory, y_memory, *own = _buffers(setup, _places(task, setup), memory)
    split, inner = inner_task(task, setup)
    (x, w, y, bias), size = operands, setup.size
    x_copy = task.dense(x_memory, inner.problem.x_shape(size)) if len(x_memory) else None
    y_copy = task.dense(y_memory, inner.problem.y_shape(size)) if len(y_memory) else None

    with setup.algorithm.open(Series(inner, size, w, bias, own, accumulate)) as kernel:
        whole = through_copies(task.kind, kernel, x_copy, y_copy)

        def run(first: int) -> None:
            xs, ys = x[first : first + size], y[first : first + size]
            if split:
                for _ in bands.each_band(task, split, xs, ys, x_copy, y_copy):
                    kernel(x_copy, y_copy)
            else:
                whole(xs, ys)

        yield run


def _run_all(task: Task, runs: list[tuple[Setup, int]], operands: Operands, memory: Array) -> None:
    with staged_filter(task, operands, memory) as staged:
        done = 0
        for setup, repeats in runs:
            with micro_batches(task, setup, staged, memory, accumulate=done > 0) as run:
                for _ in range(repeats):
                    run(done)
                    done += setup.size


def prepare(engine: Engine, task: Task, plan: Plan, batch: int) -> Run:
    # With the roundest sizes first, each micro-batch starts as well aligned as its size is.
    segments = sorted(plan.segments, key=lambda s: -math.gcd(s.option.size, 16))
    runs = [(Setup.of(engine, task, option, batch), repeats) for option, repeats in segments]
    if len(runs) == 1 and runs[0][0].bands == 1 and not any(task.staged):
        return _plain_run(engine, task, *runs[0], plan.workspace)

    def execute(operands: Operands, limit: int) -> None:
        with engine.workspace(plan.workspace, limit) as memory:
            _run_all(task, runs, operands, memory)

    return execute


def _plain_run(engine: Engine, task: Task, setup: Setup, repeats: int, workspace: int) -> Run:
    """Equal micro-batches without copies: the usual plan, and a tiny layer notices each step."""
    (_, inner), size = inner_task(task, setup), setup.size
    places, firsts = _places(task, setup)[3:], range(0, repeats * size, size)
    lend = engine.workspace if setup.algorithm.calls_blas else engine.workspace_without_blas

    def execute(operands: Operands, limit: int) -> None:
        x, w, y, bias = operands
        with lend(workspace, limit) as memory:
            own = _buffers(setup, places, memory) if places else []
            series = Series(inner, size, w, _dense_bias(task, bias), own, False)
            with setup.algorithm.open(series) as run:
                if repeats == 1:
                    return run(x, y)
                for first in firsts:
                    run(x[first : first + size], y[first : first + size])

    return execute


def run_once(engine: Engine, task: Task, setup: Setup, operands: Operands, limit: int = 0) -> None:
    """Runs a whole batch with one setup, in a workspace of NaNs that exposes any stale read."""
    with engine.workspace(workspace_bytes(task, setup) or 0, limit) as memory:
        memory.fill(0xFF)
        _run_all(task, [(setup, ceil_div(len(operands.x), setup.size))], operands, memory)
