"""Optimizers' updates: many tensors, each through its stages, in one pass over memory."""

from __future__ import annotations

import array
import ctypes
import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy

from chainer_ub._arrays import Array
from chainer_ub.native.errors import Refusal
from chainer_ub.native.kernels import Kernels, address
from chainer_ub.ops.base import KERNEL_TYPES, Check, Pairs, made_up

_ABSENT = [(0,) * count for count in range(5, -1, -1)]  # What fills up five arrays.
_OBSTACLES = (
    "the weights, gradients and states are not NumPy's, of one type",
    "a gradient or a state has another shape than its weights",
    "an array is not dense, or is read-only",
    "some weights, gradients or states share memory",
)
_Sizes = ctypes.c_int64 * 5


class Kind(enum.IntEnum):
    """The first three change the gradient. ``reference`` has the formulas."""

    DECAY = 0
    CLIP = 1
    SCALE = 2
    SGD = 3
    MOMENTUM = 4
    NESTEROV = 5
    RMSPROP = 6
    ADAM = 7


class Stage(NamedTuple):
    kind: Kind
    k: tuple[float, ...]
    """Up to eight coefficients."""
    keeps_denormals: bool = False
    """Otherwise they count as zero."""


class Batch:
    """Tensors of one type, each a gradient, its weights and its rule's state, with its own stages.

    It is filled and then sealed, which may refuse. Only ``run`` and ``squared_norm`` change the
    arrays, and they refuse nothing.
    """

    def __init__(self, dtype: numpy.dtype[Any]) -> None:
        if dtype not in KERNEL_TYPES:
            raise Refusal(f"the kernels lack {dtype}")
        self.dtype, self._chunks = dtype, 0
        self._numbers: list[int] = []
        self._stages: list[Stage] = []
        self._arrays: list[Sequence[Array]] = []  # So that they outlive their addresses.

    def program(self, stages: Sequence[Stage]) -> tuple[int, int]:
        """For any number of tensors to use."""
        self._stages += stages
        return len(self._stages) - len(stages), len(stages)

    def add(self, arrays: Sequence[Array], program: tuple[int, int] = (0, 0)) -> None:
        self._numbers += (0, 0, *program, *map(id, arrays), *_ABSENT[len(arrays)])
        self._arrays.append(arrays)

    def seal(self, kernels: Kernels, may_overlap: bool = False) -> int:
        """Returns how many values the gradients have."""
        self._tensors, count = array.array("q", self._numbers), len(self._arrays)
        sizes = _Sizes(count, object.__basicsize__, id(numpy.ndarray))
        layout: Any = kernels.bind("update_layout", self.dtype.itemsize, sizes)
        spans = array.array("q", bytes(5 * 16 * count))
        obstacle = layout(_start(self._tensors), _start(spans))
        if obstacle and not (may_overlap and obstacle == len(_OBSTACLES)):
            raise Refusal(_OBSTACLES[obstacle - 1])
        self._chunks = sizes[4]
        return sizes[3]

    def _call(self, kernels: Kernels, shared: Sequence[Stage], squares: Any) -> None:
        numbers = array.array("d")
        for kind, k, keeps_denormals in (*self._stages, *shared):
            numbers.extend((kind, keeps_denormals, *k, *(0,) * (8 - len(k))))
        sizes = _Sizes(len(self._arrays), len(self._stages), len(shared), self._chunks)
        update = kernels.bind("update", self.dtype.itemsize, sizes)
        update(_start(self._tensors), _start(numbers), squares)

    def run(self, kernels: Kernels, shared: Sequence[Stage] = ()) -> None:
        """Takes each tensor through the shared stages, and then through its own."""
        self._call(kernels, shared, None)

    def squared_norm(self, kernels: Kernels, shared: Sequence[Stage] = ()) -> Any:
        """Of all the gradients, after these stages."""
        squares = numpy.zeros(self._chunks + 1)
        self._call(kernels, shared, address(squares))
        return self.dtype.type(squares.cumsum()[-1])


def _start(buffer: array.array[Any]) -> ctypes.c_void_p:
    return ctypes.c_void_p(buffer.buffer_info()[0])


def reference(stage: Stage, g: Array, w: Array, *state: Array) -> None:
    """In place."""
    kind, k, _ = stage
    if kind == Kind.DECAY:
        g += k[0] * w
    elif kind == Kind.CLIP:
        g.clip(*k, out=g)
    elif kind == Kind.SCALE:
        g *= k[0]
    elif kind == Kind.SGD:
        w -= k[0] * g
    elif kind in (Kind.MOMENTUM, Kind.NESTEROV):
        state[0][...] = k[0] * state[0] - k[1] * g
        w[...] = w + k[2] * state[0] - (k[3] * g if kind == Kind.NESTEROV else 0)
    elif kind == Kind.RMSPROP:
        state[0][...] = k[0] * state[0] + k[1] * g * g
        w -= k[2] * g / ((state[0] + k[3]) ** 0.5 + k[4])
    else:
        mean, square, most = state[0], state[1], state[-1]
        mean += k[0] * (g - mean)
        square += k[1] * (g * g - square)
        most.clip(square, None, out=most)
        w[...] = k[6] * w + k[7] * ((k[2] / (most**0.5 + k[3])).clip(k[4], k[5]) * mean)


def _pairs(kernels: Kernels, xp: Any) -> Pairs:
    counts, k = (1, 2, 1, 1, 3, 4, 5, 8), (0.1, 0.6, 0.3, 0.2, 0.25, math.inf, 0.9, -0.5)
    found, batch = abs(made_up(len(Kind), 5, 37)), Batch(KERNEL_TYPES[0])
    right = found.copy()
    for kind, count in zip(Kind, counts, strict=True):
        batch.add(list(found[kind]), batch.program([Stage(kind, k[:count])]))
        reference(Stage(kind, k[:count]), *right[kind])
    batch.seal(kernels)
    batch.run(kernels)
    squares = numpy.array([batch.squared_norm(kernels), (right[:, 0] ** 2).sum()])
    return [(found, right), (squares[:1], squares[1:])]


CHECK = Check("optimizers' updates", _pairs)
