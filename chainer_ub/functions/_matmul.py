"""``matmul``, which is also ``@``, and the other spellings of a product of two arrays."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Hashable, Sequence
from typing import Any

import chainer
import numpy
from chainer.functions.math import einsum, matmul, tensordot

from chainer_ub._arrays import Array
from chainer_ub._chainer.quick import variable_of
from chainer_ub.functions._context import recycling
from chainer_ub.functions._fused import FusedNode, Op
from chainer_ub.functions._products import multiply, plain_arrays
from chainer_ub.native.errors import Refusal
from chainer_ub.ops.matmul import CHECK

_Labels = Sequence[Hashable]
_FEWEST_MULTIPLICATIONS = 64  # In one matrix of a batch. With fewer, NumPy's plain loops win.


def _product(
    a: Array, b: Array, transa: bool, transb: bool, transc: bool = False, dtype: Any = None
) -> Array:
    if transc:
        a, b, transa, transb = b, a, not transb, not transa
    a, b = a.swapaxes(-1, -2) if transa else a, b.swapaxes(-1, -2) if transb else b
    if a.shape[-2] * a.shape[-1] * b.shape[-1] < _FEWEST_MULTIPLICATIONS:
        raise Refusal("the matrices are small")
    return multiply(a, b, numpy.promote_types(a.dtype, b.dtype) if dtype is None else dtype)


def _gradient(left: Array, right: Array, like: Array) -> Array:
    """``left @ right``, summed over the batch axes along which ``like`` was broadcast."""
    if like.ndim == 2 and left.ndim > 2:  # The batch joins the sum, so no batch of these is made.
        left = left.swapaxes(-1, -2).reshape(-1, left.shape[-2]).T
        right = right.reshape(-1, right.shape[-1])
    return chainer.utils.sum_to(multiply(left, right, like.dtype), like.shape)


class MatMul(FusedNode, matmul.MatMul):
    def checked_options(self) -> Hashable:
        return bool(self.transa), bool(self.transb)

    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        a, b = inputs
        if min(a.ndim, b.ndim) < 1:
            raise Refusal("an operand has no axes")
        transa, transb = self.transa and a.ndim > 1, self.transb and b.ndim > 1
        self.retain_inputs((0, 1))
        if a.ndim > 1 and b.ndim > 1:
            return (_product(a, b, transa, transb, self.transc, self.dtype),)
        if self.transc:
            raise Refusal("the transpose of a product with a vector was asked for")
        rows, columns = a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None]
        y = _product(rows, columns, transa, transb, dtype=self.dtype)
        return (y.squeeze((-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1)),)

    def backward(self, indexes: Sequence[int], grads: Sequence[chainer.Variable]) -> Any:
        arrays = None if self.refusal else plain_arrays(*self.get_retained_inputs(), *grads)
        if arrays and all(array is not None and array.ndim > 1 for array in arrays):
            with contextlib.suppress(Refusal), recycling(max(arrays, key=numpy.size)):
                return [variable_of(self._gradient_of(index, *arrays), True) for index in indexes]
        return super().backward(indexes, grads)

    def _gradient_of(self, index: int, a: Array, b: Array, gy: Array) -> Array:
        def flipped(matrices: Array, flips: bool = True) -> Array:
            return matrices.swapaxes(-1, -2) if flips else matrices

        gy = flipped(gy, self.transc)
        if index == 0:
            left, right = gy, flipped(b, not self.transb)
        else:
            left, right = flipped(a, not self.transa), gy
        if (self.transa, self.transb)[index]:
            left, right = flipped(right), flipped(left)
        return _gradient(left, right, (a, b)[index])


def _batched(a: Array, b: Array, *transposes: bool) -> Array:
    if not (type(a) is numpy.ndarray and min(a.ndim, b.ndim) > 1 and a.size and b.size):
        raise Refusal("these are not NumPy's batches of matrices")
    return _product(a.reshape(*a.shape[:2], -1), b.reshape(*b.shape[:2], -1), *transposes)


class BatchMatMul(FusedNode, matmul.BatchMatMul):
    def checked_options(self) -> Hashable:
        return bool(self.transa), bool(self.transb)

    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        self.retain_inputs((0, 1))
        return (_batched(inputs[0], inputs[1], self.transa, self.transb),)


class BatchMatMulGrad(FusedNode, matmul.BatchMatMulGrad):
    def fused(self, inputs: Sequence[Array]) -> tuple[Array, Array]:
        a, b, gy = inputs
        self.retain_inputs((0, 1, 2))
        ga = _batched(gy, b, False, not self.transb, self.transa)
        gb = _batched(a, gy, not self.transa, False, self.transb)
        return ga.reshape(a.shape), gb.reshape(b.shape)


def _contract(a: Array, of_a: _Labels, b: Array, of_b: _Labels, of_y: _Labels, dtype: Any) -> Array:
    """As ``numpy.einsum``, given a label for each axis of the operands and of the result."""
    labels = [*of_a, *of_b, *of_y]
    sizes: dict[Hashable, int] = {}
    is_plain = all(len(set(each)) == len(each) for each in (of_a, of_b, of_y))
    if not is_plain or any(labels.count(label) < 2 for label in labels):
        raise Refusal("it takes a diagonal, or sums or repeats along one array's own axis")
    if (len(of_a), len(of_b)) != (a.ndim, b.ndim):
        raise Refusal("the labels do not fit the arrays")
    for label, size in zip([*of_a, *of_b], a.shape + b.shape, strict=True):
        if sizes.setdefault(label, size) != size:
            raise Refusal("the arrays do not fit each other")
    if of_y and of_y[-1] not in of_b:  # So that the result's last axis is the dense one.
        a, of_a, b, of_b = b, of_b, a, of_a
    batch = [label for label in of_y if label in of_a and label in of_b]
    rows, columns = ([label for label in of_y if label not in each] for each in (of_b, of_a))
    summed = [label for label in of_a if label not in of_y]

    def matrices(array: Array, own: _Labels, *groups: list[Hashable]) -> Array:
        order = [own.index(label) for group in (batch, *groups) for label in group]
        shape = [math.prod(sizes[label] for label in group) for group in groups]
        return array.transpose(order).reshape([sizes[label] for label in batch] + shape)

    a, b = matrices(a, of_a, rows, summed), matrices(b, of_b, summed, columns)
    order = batch + rows + columns
    y = _product(a, b, False, False, dtype=dtype).reshape([sizes[label] for label in order])
    return y.transpose([order.index(label) for label in of_y])


class _Einsum(FusedNode):
    def checked_options(self) -> Hashable:
        return self.in_subs

    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        subscripts = self.in_subs.split(",")
        if not len(inputs) == len(subscripts) == 2 or type(inputs[0]) is not numpy.ndarray:
            raise Refusal("it is not a product of two NumPy arrays")
        if "@" in self.in_subs and "@" not in self.out_sub:
            raise Refusal("it sums over the ellipsis")
        pairs = zip(inputs, subscripts, strict=True)
        hidden = max([x.ndim - len(own) + 1 for x, own in pairs if "@" in own], default=0)
        of_a, of_b, of_y = (
            [label for letter in own for label in (range(hidden) if letter == "@" else letter)]
            for own in (*subscripts, self.out_sub)
        )
        self.retain_inputs((0, 1))
        return (_contract(inputs[0], of_a, inputs[1], of_b, of_y, None),)


class EinSum(_Einsum, einsum.EinSum):
    pass


class DiagEinSum(_Einsum, einsum.DiagEinSum):
    pass


class TensorDot(FusedNode, tensordot.TensorDot):
    """Each array's axes are two lists: those of its rows as a matrix, and those of its columns."""

    a_axes: Any
    b_axes: Any
    c_axes: Any

    def _axes(self, a: Array, b: Array) -> tuple[Any, Any]:
        if self.a_axes is not None and self.b_axes is not None:
            return self.a_axes, self.b_axes
        if isinstance(self.axes, Sequence):
            of_a, of_b = ([axes] if numpy.isscalar(axes) else list(axes) for axes in self.axes)
        else:
            of_a, of_b = list(range(a.ndim - self.axes, a.ndim)), list(range(self.axes))
        rows = [axis for axis in range(a.ndim) if axis not in of_a]
        return [rows, of_a], [of_b, [axis for axis in range(b.ndim) if axis not in of_b]]

    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        a, b = inputs
        (rows, summed), (also_summed, columns) = a_axes, b_axes = self._axes(a, b)
        ndim = len(rows) + len(columns)
        c_axes = self.c_axes or [range(len(rows)), range(len(rows), ndim)]
        of_a, of_b = [*rows, *summed], [*columns, *also_summed]
        is_whole = [sorted(of_a), sorted(of_b)] == [list(range(x.ndim)) for x in inputs]
        if not is_whole or len(summed) != len(also_summed) or type(a) is not numpy.ndarray:
            raise Refusal("an axis is negative, repeated or unmatched, or the arrays are a GPU's")
        shared = range(ndim, ndim + len(summed))
        a, b = a.transpose(of_a), b.transpose(of_b)
        y = _contract(a, [*c_axes[0], *shared], b, [*c_axes[1], *shared], range(ndim), self.dtype)
        self.a_axes, self.b_axes, self.c_axes = a_axes, b_axes, c_axes
        self.retain_inputs((0, 1))
        return (y,)


OPS = {
    "matmul": Op([MatMul], CHECK),
    "batch_matmul": Op([BatchMatMul, BatchMatMulGrad], CHECK),
    "einsum": Op([EinSum, DiagEinSum], CHECK),
    "tensordot": Op([TensorDot], CHECK),
}
