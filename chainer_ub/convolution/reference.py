"""im2col in array code, for NumPy and CuPy: the oracle, and the path of last resort."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

from chainer_ub.convolution.engine import Algorithm, Kernel
from chainer_ub.convolution.problem import Array, Axis, Pass, Problem, Task, ceil_div


def _reads(axis: Axis) -> Iterator[tuple[int, slice, slice]]:
    """For each tap that meets the image: the outputs at which it does, and their inputs."""
    for tap in range(axis.kernel):
        origin = tap * axis.dilate - axis.pad
        first = max(0, ceil_div(-origin, axis.stride))
        end = min(axis.out, ceil_div(axis.size - origin, axis.stride))
        if first < end:
            inputs = slice(origin + first * axis.stride, origin + end * axis.stride, axis.stride)
            yield tap, slice(first, end), inputs


def _windows(problem: Problem, x: Array, columns: Array) -> Iterator[tuple[Array, Array]]:
    """Pairs of views that hold the same values: one of the images, one of the columns."""
    rows, across = problem.rows, problem.columns
    columns = columns.reshape(-1, rows.kernel, across.kernel, len(x), rows.out, across.out)
    for (i, out_y, in_y), (j, out_x, in_x) in itertools.product(_reads(rows), _reads(across)):
        yield x[:, :, in_y, in_x].swapaxes(0, 1), columns[:, i, j, :, out_y, out_x]


class Reference(Algorithm):
    name = "reference"

    def __init__(self, xp: ModuleType) -> None:
        self.xp = xp

    def buffers(self, task: Task, size: int) -> Sequence[int]:
        p = task.problem
        counts = (
            p.in_channels * p.taps * size * p.positions,
            p.out_channels * size * p.positions,
            p.weights if task.kind is Pass.BACKWARD_FILTER else 0,
        )
        return [count * task.itemsize for count in counts]

    def model(self, task: Task, size: int) -> tuple[float, float]:
        p = task.problem
        return 0.0, 1e-5 * p.taps + p.weights * (size * p.positions + 32) * 5e-11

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
        p, matmul = task.problem, self.xp.matmul
        columns, flat_y, partial = (buffer.view(task.dtype) for buffer in buffers)
        columns = columns.reshape(p.groups, p.terms, -1)
        flat_y = flat_y.reshape(p.groups, p.group_out, -1)
        as_images = flat_y.reshape(-1, size, p.rows.out, p.columns.out).swapaxes(0, 1)
        w = w.reshape(p.groups, p.group_out, p.terms)
        offset = 0 if bias is None else bias.reshape(-1, 1, 1)

        def unfold(x: Array) -> None:
            for image, column in _windows(p, x, columns):
                column[...] = image

        def forward(x: Array, y: Array) -> None:
            unfold(x)
            matmul(w, columns, out=flat_y)
            y[...] = as_images
            y += offset

        def backward_data(x: Array, y: Array) -> None:
            as_images[...] = y
            matmul(w.swapaxes(1, 2), flat_y, out=columns)
            x[...] = offset
            for image, column in _windows(p, x, columns):
                image += column

        def backward_filter(x: Array, y: Array) -> None:
            unfold(x)
            as_images[...] = y
            w[...] += matmul(flat_y, columns.swapaxes(1, 2), out=partial.reshape(w.shape))

        if task.kind is not Pass.BACKWARD_DATA:
            columns.fill(0)  # The padding, which unfold leaves alone.
        if task.kind is Pass.BACKWARD_FILTER and not accumulate:
            w.fill(0)
        yield (backward_data, backward_filter, forward)[task.kind]
