"""Functions that only move values. A view stays a view, and a copy runs on all threads."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import chainer
import numpy
from chainer.functions.array import (
    concat,
    depth2space,
    hstack,
    pad,
    reshape,
    space2depth,
    stack,
    vstack,
)

from chainer_ub._arrays import Array, Shape
from chainer_ub._chainer.quick import variable_of
from chainer_ub.functions._context import is_unobserved
from chainer_ub.functions._fused import FusedNode, Op, kernels_for
from chainer_ub.native.errors import Refusal
from chainer_ub.native.kernels import MULTIPLICATIONS_PER_VALUE
from chainer_ub.ops import arrangement
from chainer_ub.ops.copies import merged

_FEWEST_VALUES = 2**14  # In each copy. Below this, NumPy is done before a kernel starts.


def _joined(arrays: Sequence[Array], axis: int) -> tuple[Array]:
    values = sum([array.size for array in arrays]) / len(arrays)
    if values < _FEWEST_VALUES:
        raise Refusal("the inputs are small")
    kernels = kernels_for(arrays[0], values * MULTIPLICATIONS_PER_VALUE)
    return (arrangement.concatenate(kernels, arrays, axis),)


class Concat(FusedNode, concat.Concat):
    def checked_options(self) -> Any:
        return self.axis

    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        return _joined(inputs, self.axis)

    def backward(self, indexes: Sequence[int], grads: Sequence[chainer.Variable]) -> Any:
        if type(gy := grads[0].raw_array) is not numpy.ndarray or not is_unobserved():
            return super().backward(indexes, grads)
        before = (slice(None),) * (self.axis % gy.ndim)
        cuts = [0, *itertools.accumulate(x.shape[self.axis] for x in self.inputs)]
        return [variable_of(gy[(*before, slice(*cuts[i : i + 2]))], False) for i in indexes]


class Hstack(FusedNode, hstack.Hstack):
    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        return _joined(inputs, int(inputs[0].ndim > 1))


class Vstack(FusedNode, vstack.Vstack):
    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        return _joined([x[None] if x.ndim == 1 else x for x in inputs], 0)


class Stack(FusedNode, stack.Stack):
    fewest_values = _FEWEST_VALUES

    def checked_options(self) -> Any:
        return repr(self.axis)

    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        axes = inputs[0].ndim + 1
        is_dense = all(type(x) is numpy.ndarray and x.ndim + 1 == axes for x in inputs)
        if not (is_dense and isinstance(self.axis, int) and -axes <= self.axis < axes):
            raise Refusal("the inputs are not NumPy's, or lack this axis")
        widened = (*(slice(None),) * (self.axis % axes), None)
        return _joined([x[widened] for x in inputs], self.axis)


@functools.lru_cache(maxsize=4096)
def _needs_copy(old: Shape, strides: Shape, new: Shape) -> bool:
    """A view is possible if no new axis spans a jump in memory."""
    known = math.prod(size for size in new if size >= 0)
    sizes = [size if size >= 0 else math.prod(old) // max(known, 1) for size in new]
    runs = [axis[0] for axis in merged(zip(old, strides, strict=True))]
    cuts = {1, *itertools.accumulate(sizes, operator.mul)}
    return not cuts.issuperset(itertools.accumulate(runs, operator.mul))


class Reshape(FusedNode, reshape.Reshape):
    def checked_options(self) -> Any:
        return repr(self.shape)

    def forward(self, inputs: Sequence[Array]) -> Any:
        """Most give a view, and so have nothing to refuse."""
        (x,) = inputs
        is_strided = type(x) is numpy.ndarray and not x.flags.c_contiguous
        is_worth_it = is_strided and x.size >= _FEWEST_VALUES
        if is_worth_it and _needs_copy(x.shape, x.strides, tuple(map(int, self.shape))):
            return super().forward(inputs)
        return (x.reshape(self.shape),)

    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        (x,) = inputs
        return (arrangement.transposed(kernels_for(x), x, range(x.ndim)).reshape(self.shape),)


class Pad(FusedNode, pad.Pad):
    fewest_values = _FEWEST_VALUES

    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        (x,), widths, options = inputs, self.pad_bw, dict(self.keywords)
        value = options.pop("constant_values", 0) if self.mode == "constant" else 0
        if options or not isinstance(value, int | float | numpy.number):
            raise Refusal("the margins are neither one number nor a mirror image")
        if widths.dtype.kind != "i" or widths.shape not in ((2,), (1, 2), (x.ndim, 2)):
            raise Refusal("the widths are not whole numbers, one pair for all axes or for each")
        pairs = widths.reshape(-1, 2).tolist() * (x.ndim if widths.size == 2 else 1)
        return (arrangement.pad(kernels_for(x), x, pairs, self.mode, value),)


def _checked_factor(x: Array, factor: Any) -> int:
    if not isinstance(factor, int | numpy.integer) or factor < 1 or x.ndim != 4 or not x.size:
        raise Refusal("the factor is not a positive whole number, or there are no images")
    return int(factor)


class Depth2Space(FusedNode, depth2space.Depth2Space):
    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        (x,), r = inputs, _checked_factor(inputs[0], self.r)
        n, c, h, w = x.shape
        if c % r**2:
            raise Refusal("the factor's square does not divide the channels")
        y = arrangement.transposed(kernels_for(x), x.reshape(n, r, r, -1, h, w), (0, 3, 4, 1, 5, 2))
        return (y.reshape(n, -1, h * r, w * r),)


class Space2Depth(FusedNode, space2depth.Space2Depth):
    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        (x,), r = inputs, _checked_factor(inputs[0], self.r)
        n, c, h, w = x.shape
        if h % r or w % r:
            raise Refusal("the factor does not divide the images")
        blocks = x.reshape(n, c, h // r, r, w // r, r)
        y = arrangement.transposed(kernels_for(x), blocks, (0, 3, 5, 1, 2, 4))
        return (y.reshape(n, -1, h // r, w // r),)


OPS = {
    name: Op([node], arrangement.CHECK)
    for name, node in {
        "concat": Concat,
        "hstack": Hstack,
        "vstack": Vstack,
        "stack": Stack,
        "reshape": Reshape,
        "pad": Pad,
        "depth2space": Depth2Space,
        "space2depth": Space2Depth,
    }.items()
}
