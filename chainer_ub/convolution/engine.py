"""The interface between the planner and a device."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import NamedTuple

from chainer_ub.convolution.problem import Array, Operands, Pass, Problem, Task

Kernel = Callable[[Array, Array], None]
"""Runs one micro-batch, given its dense ``x`` and ``y``."""


_TOLERANCE = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-12}


def through_copies(kind: Pass, kernel: Kernel, x_copy: Array, y_copy: Array) -> Kernel:
    """Runs ``kernel`` on whichever copies are not None, loading inputs and storing the output."""

    def run(x: Array, y: Array) -> None:
        if x_copy is not None and kind is not Pass.BACKWARD_DATA:
            x_copy[...] = x
        if y_copy is not None and kind is not Pass.FORWARD:
            y_copy[...] = y
        kernel(x if x_copy is None else x_copy, y if y_copy is None else y_copy)
        if x_copy is not None and kind is Pass.BACKWARD_DATA:
            x[...] = x_copy
        if y_copy is not None and kind is Pass.FORWARD:
            y[...] = y_copy

    return run


class Series(NamedTuple):
    """A run of micro-batches of ``size`` images each, and the arrays that they share."""

    task: Task
    size: int
    w: Array
    bias: Array | None
    buffers: Sequence[Array]
    """Each starts on a cache line."""
    accumulate: bool
    """Whether ``w`` already holds the gradient of earlier images."""


class Algorithm(abc.ABC):
    """One way to compute a pass. It keeps nothing from one series to the next."""

    name: str
    is_speculative = False
    """Whether failing the comparison is to be expected, and so deserves no warning."""
    calls_blas = True

    def spreads(self, task: Task) -> bool:
        """Whether a NaN can reach outputs that do not depend on it, on a device that can look."""
        return False

    def tolerance(self, task: Task) -> float:
        """The relative error against the reference up to which it is trusted."""
        return _TOLERANCE[task.dtype]

    def is_promising(self, task: Task) -> bool:
        """Whether it deserves checking and timing on images of this size."""
        return True

    @abc.abstractmethod
    def buffers(self, task: Task, size: int) -> Sequence[int] | None:
        """The bytes of each scratch buffer for ``size`` images; None if it cannot run them."""

    @abc.abstractmethod
    def open(self, series: Series) -> AbstractContextManager[Kernel]:
        """Prepares the series. A filter gradient is whole once it closes."""

    @abc.abstractmethod
    def model(self, task: Task, size: int) -> tuple[float, float]:
        """Rough seconds for the setup and for one micro-batch, where timing must not decide."""


class Engine(abc.ABC):
    """A device under fixed settings. It holds the algorithms, and never changes."""

    name: str
    xp: ModuleType
    key: str
    """Names all that measurements depend on: hardware, libraries, threads."""
    probe_values: int
    """How large an image, counted as its im2col, is cheap enough to compare with the reference."""
    is_erratic = False
    """Whether an algorithm that is slow on a few images may yet win on the whole batch, and
    one that is slow on a part of an image on all of it."""
    remark = ""
    """Why the first tier is empty, if it is."""

    @abc.abstractmethod
    def task(self, problem: Problem, kind: Pass, operands: Operands) -> Task:
        """Chooses the type to compute in, and the operands that need a copy."""

    @abc.abstractmethod
    def tiers(self, task: Task) -> Sequence[Sequence[Algorithm]]:
        """The candidates. A later tier runs only where nothing in an earlier one can."""

    @abc.abstractmethod
    def workspace(self, size: int, limit: int) -> AbstractContextManager[Array]:
        """Lends ``size`` aligned bytes for one pass. The engine may keep up to ``limit``."""

    def workspace_without_blas(self, size: int, limit: int) -> AbstractContextManager[Array]:
        """The same, for an algorithm that does not call BLAS, whose threads need no holding."""
        return self.workspace(size, limit)

    @abc.abstractmethod
    def clock(self) -> float:
        """The time in seconds, once all queued work is done."""

    @abc.abstractmethod
    def sum_channels(self, images: Array) -> Array:
        """The sum over all but the channel axis, without the rounding of a narrow type."""

    @property
    def device(self) -> Engine:
        """The engine whose workspace this one uses."""
        return self

    def __deepcopy__(self, memo: object) -> Engine:
        return self  # A copied model may hold a graph, whose nodes hold their engine.

    def algorithm(self, task: Task, name: str) -> Algorithm:
        return next(each for tier in self.tiers(task) for each in tier if each.name == name)
