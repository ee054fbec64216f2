"""im2col in array code, for NumPy and CuPy: the oracle, and the path of last resort."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

from chainer_ub.convolution.engine import Algorithm, Kernel, Series
from chainer_ub.convolution.problem import Array, Axis, Pass, Problem, Task, ceil_div, per_channel


def reads(axis: Axis) -> Iterator[tuple[int, slice, slice]]:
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
    columns = columns.reshape(-1, *problem.w_shape[2:], len(x), *problem.y_shape(1)[2:])
    x, every = x.swapaxes(0, 1), slice(None)
    for each in itertools.product(*map(reads, problem.axes)):
        taps, outputs, inputs = zip(*each, strict=True)
        yield x[(every, every, *inputs)], columns[(every, *taps, every, *outputs)]


def _wide(task: Task) -> tuple[str, int]:
    return ("float32", 4) if task.dtype == "float16" else (task.dtype, task.itemsize)


def wide_sums_bytes(task: Task) -> int:
    """Room for a float16 filter gradient's sum, which would round at every micro-batch."""
    is_needed = task.dtype == "float16" and task.kind is Pass.BACKWARD_FILTER and not task.alone
    return 4 * task.problem.weights * is_needed


@contextmanager
def wide_sums(task: Task, w: Array, buffer: Array, accumulate: bool) -> Iterator[Array]:
    """The array to add filter gradients to: ``w``, or a float32 stand-in in ``buffer``."""
    sums = task._replace(dtype="float32").dense(buffer, w.shape) if len(buffer) else w
    if not accumulate:
        sums.fill(0)
    elif sums is not w:
        sums[...] = w
    yield sums
    if sums is not w:
        w[...] = sums


class Reference(Algorithm):
    """It reads any type and strides. Products get dense operands, which CuPy would else copy."""

    name = "reference"

    def __init__(self, xp: ModuleType) -> None:
        self.xp = xp

    def buffers(self, task: Task, size: int) -> Sequence[int] | None:
        p, itemsize = task.problem, _wide(task)[1]
        columns = size * p.positions
        if columns >= 2**31:  # BLAS counts in 32 bits.
            return None
        counts = p.in_channels * p.taps * columns, p.out_channels * columns, p.weights
        return [*(count * itemsize for count in counts), wide_sums_bytes(task)]

    def model(self, task: Task, size: int) -> tuple[float, float]:
        p = task.problem
        return 0.0, 1e-5 * p.taps + p.weights * (size * p.positions + 32) * 5e-11

    def unfold(self, problem: Problem, x: Array, columns: Array) -> None:
        columns.fill(0)
        for image, column in _windows(problem, x, columns):
            column[...] = image

    def fold(self, problem: Problem, x: Array, columns: Array) -> None:
        x.fill(0)
        for image, column in _windows(problem, x, columns):
            image += column

    @contextmanager
    def open(self, series: Series) -> Iterator[Kernel]:
        task, size, w, bias, buffers, accumulate = series
        p, matmul = task.problem, self.xp.matmul
        columns, flat_y, flat_w = (buffer.view(_wide(task)[0]) for buffer in buffers[:3])
        columns = columns.reshape(p.groups, p.terms, -1)
        plane, kernel = p.y_shape(1)[2:], p.w_shape[2:]
        space = range(2, 2 + len(plane))
        # Each matrix, and the same memory seen as its array with the groups on an axis.
        if task.kind is Pass.BACKWARD_FILTER:
            flat_y = flat_y.reshape(p.groups, -1, p.group_out)
            as_y = flat_y.reshape(p.groups, size, *plane, -1).transpose(1, 0, space.stop, *space)
        else:
            flat_y = flat_y.reshape(p.groups, p.group_out, -1)
            as_y = flat_y.reshape(p.groups, -1, size, *plane)
            as_y = as_y.transpose(2, 0, 1, *space[1:], space.stop)
        if task.kind is Pass.FORWARD:
            flat_w = flat_w.reshape(p.groups, p.group_out, p.terms)
            as_w = flat_w.reshape(p.groups, p.group_out, -1, *kernel)
        else:
            flat_w = flat_w.reshape(p.groups, p.terms, p.group_out)
            as_w = flat_w.reshape(p.groups, -1, *kernel, p.group_out).transpose(
                0, space.stop, 1, *space
            )

        def forward(x: Array, y: Array) -> None:
            self.unfold(p, x, columns)
            matmul(flat_w, columns, out=flat_y)
            y.reshape(as_y.shape)[...] = as_y  # Splitting an axis never copies.
            add_bias(y, bias)

        def backward_data(x: Array, y: Array) -> None:
            as_y[...] = y.reshape(as_y.shape)
            matmul(flat_w, flat_y, out=columns)
            self.fold(p, x, columns)
            add_bias(x, bias)

        def backward_filter(x: Array, y: Array) -> None:
            self.unfold(p, x, columns)
            as_y[...] = y.reshape(as_y.shape)
            matmul(columns, flat_y, out=flat_w)
            self.xp.add(grouped, as_w, out=grouped)

        if task.kind is Pass.BACKWARD_FILTER:
            with wide_sums(task, w, buffers[3], accumulate) as sums:
                grouped = sums.reshape(as_w.shape)
                yield backward_filter
        else:
            as_w[...] = w.reshape(as_w.shape)
            yield forward if task.kind is Pass.FORWARD else backward_data


def add_bias(images: Array, bias: Array | None) -> None:
    if bias is not None:
        images += per_channel(bias, images)
