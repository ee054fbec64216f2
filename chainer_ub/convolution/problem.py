"""What a convolution is, as plain data."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

Array = Any  # A NumPy or CuPy array.
Shape = tuple[int, ...]
_ITEMSIZES = {"float16": 2, "float32": 4, "float64": 8}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Axis(NamedTuple):
    """Output ``o < out`` reads input ``o * stride + tap * dilate - pad``, zero outside ``size``.

    ``out`` is explicit, so ``cover_all`` and ``outsize`` need no flag.
    """

    size: int
    out: int
    kernel: int
    stride: int = 1
    pad: int = 0
    dilate: int = 1

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilate + 1

    @property
    def is_pointwise(self) -> bool:
        return self[:5] == (self.out, self.out, 1, 1, 0)

    def reach(self, outputs: int) -> int:
        """How many inputs, padding included, lie under so many outputs."""
        return (outputs - 1) * self.stride + self.span

    def cropped(self, out: int) -> Axis:
        """Fewer outputs, with the same borders."""
        cut = min(max(0, self.out - out), (self.size - 1) // self.stride)
        return self._replace(size=self.size - cut * self.stride, out=self.out - cut)


FLAT = Axis(1, 1, 1)


class Problem(NamedTuple):
    """One image's convolution of ``x`` by ``w`` into ``y``.

    A signal is an image of one row. An image with a ``depth`` is a volume, of planes.
    """

    in_channels: int
    out_channels: int
    groups: int
    rows: Axis
    columns: Axis
    depth: Axis | None = None

    @property
    def axes(self) -> tuple[Axis, ...]:
        """In the order of the arrays."""
        return (self.depth, self.rows, self.columns) if self.depth else (self.rows, self.columns)

    def with_axes(self, axes: Sequence[Axis]) -> Problem:
        return Problem(*self[:3], *axes[-2:], *axes[:-2])

    @property
    def outer(self) -> int:
        """The index of the axis to cut an image along."""
        return int(not self.depth and self.rows[:2] == (1, 1))

    def with_outer(self, axis: Axis) -> Problem:
        return self.with_axes([axis if i == self.outer else a for i, a in enumerate(self.axes)])

    def x_shape(self, images: int) -> Shape:
        return images, self.in_channels, *[axis.size for axis in self.axes]

    def y_shape(self, images: int) -> Shape:
        return images, self.out_channels, *[axis.out for axis in self.axes]

    @functools.lru_cache(maxsize=1024)  # noqa: B019  A problem is a value.
    def shapes(self, images: int) -> tuple[Shape, Shape, Shape]:
        return self.x_shape(images), self.w_shape, self.y_shape(images)

    @property
    def w_shape(self) -> Shape:
        return self.out_channels, self.group_in, *[axis.kernel for axis in self.axes]

    @property
    def group_in(self) -> int:
        return self.in_channels // self.groups

    @property
    def group_out(self) -> int:
        return self.out_channels // self.groups

    @property
    def taps(self) -> int:
        return (self.depth or FLAT).kernel * self.rows.kernel * self.columns.kernel

    @property
    def terms(self) -> int:
        """The products in one output value."""
        return self.group_in * self.taps

    @property
    def weights(self) -> int:
        return self.out_channels * self.terms

    @property
    def in_positions(self) -> int:
        return (self.depth or FLAT).size * self.rows.size * self.columns.size

    @property
    def positions(self) -> int:
        return (self.depth or FLAT).out * self.rows.out * self.columns.out

    @property
    def is_pointwise(self) -> bool:
        """Whether each output reads its own position alone."""
        return all(axis.is_pointwise for axis in self.axes)

    def describe_filter(self) -> str:
        _, _, kernel, stride, pad, dilate = zip(*self.axes, strict=True)
        words = [f"{self.in_channels}->{self.out_channels}", crossed(kernel)]
        for name, values, usual in (
            ("stride", stride, 1),
            ("pad", pad, 0),
            ("dilate", dilate, 1),
            ("groups", (self.groups,), 1),
        ):
            if set(values) != {usual}:
                words.append(f"{name} {crossed(values) if len(set(values)) > 1 else values[0]}")
        return " ".join(words)

    def __str__(self) -> str:
        return f"{self.describe_filter()} on {crossed(self.x_shape(1)[2:])}"


def crossed(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes))


def per_channel(bias: Array, images: Array) -> Array:
    return bias.reshape(-1, *[1] * (images.ndim - 2))


class Pass(enum.IntEnum):
    """A pass's value is the index, in :class:`Operands`, of the array that it writes."""

    BACKWARD_DATA = 0
    BACKWARD_FILTER = 1
    FORWARD = 2

    def __str__(self) -> str:
        return self.name.lower().replace("_", "-")


class Operands(NamedTuple):
    """Each array or its gradient, as the pass requires. ``bias`` is added to a written image."""

    x: Array
    w: Array
    y: Array
    bias: Array = None


class Task(NamedTuple):
    """One pass of a problem, for any number of images."""

    problem: Problem
    kind: Pass
    dtype: str
    """The type that the algorithm sees."""
    staged: tuple[bool, bool, bool] = (False, False, False)
    """Which of x, w and y go through a copy in the workspace, for their type or strides."""
    channels_last: bool = False
    """How dense arrays lie in memory. Their axes are in the usual order all the same."""
    alone: bool = False
    """Set for an algorithm whose one micro-batch is the whole pass."""
    parts: int = 1
    """Set for a volume's algorithm: it takes an image in at least so many pieces."""

    @property
    def itemsize(self) -> int:
        return _ITEMSIZES[self.dtype]

    def dense(self, memory: Array, shape: Shape) -> Array:
        """Bytes, seen as an array of the task's type and layout."""
        if self.channels_last:
            n, c, h, w = shape
            return memory.view(self.dtype).reshape(n, h, w, c).transpose(0, 3, 1, 2)
        return memory.view(self.dtype).reshape(shape)

    def empty(self, xp: ModuleType, shape: Shape) -> Array:
        return self.dense(xp.empty(math.prod(shape) * self.itemsize, "uint8"), shape)

    @property
    def family(self) -> str:
        """Tasks that share measurements: alike but for image areas within one power of two."""
        area = 1 << (self.problem.positions.bit_length() - 1)
        copies = "".join(name for name, copied in zip("xwy", self.staged, strict=True) if copied)
        return (
            f"{self.kind!s}; {self.problem.describe_filter()}; {self.dtype}; "
            f"area {area}; staged {copies or 'none'}{'; channels last' * self.channels_last}"
        )
