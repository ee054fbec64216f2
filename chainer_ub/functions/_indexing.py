"""Embeddings, and the sums behind indexing, which Chainer leaves to ``numpy.add.at`` or a loop."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import chainer
import numpy
from chainer.functions.array import get_item, scatter_add
from chainer.functions.connection import embed_id

from chainer_ub._arrays import Array, Shape
from chainer_ub._chainer import shapes
from chainer_ub._chainer.layers import QuickChecks
from chainer_ub._chainer.terms import spare_array
from chainer_ub.functions._context import is_unobserved, memory_pool
from chainer_ub.functions._fused import FusedNode, Op, kernels_for
from chainer_ub.native.errors import Refusal
from chainer_ub.native.kernels import MULTIPLICATIONS_PER_VALUE, Kernels
from chainer_ub.ops.copies import copy_into, fill
from chainer_ub.ops.rows import CHECK, add_rows, row_numbers, take_rows

_FEWEST_TAKEN = 2**16  # Fewer values NumPy takes sooner, since it need not check twice.


def _kernels(array: Array, *sizes: int) -> Kernels:
    return kernels_for(array, max(sizes) * MULTIPLICATIONS_PER_VALUE)


def _is_basic(index: Any) -> bool:
    is_number = isinstance(index, int | numpy.integer) and not isinstance(index, bool)
    return is_number or index is None or index is Ellipsis or isinstance(index, slice)


def _is_whole_axis(index: Any) -> bool:
    return isinstance(index, slice) and index.start is index.stop is index.step is None


def _index_arrays(index: Any) -> tuple[Array, ...]:
    if not isinstance(index, int | list | range | numpy.integer | numpy.ndarray):
        raise Refusal("index arrays are mixed with slices")
    array = numpy.asarray(index)
    return array.nonzero() if array.dtype == bool and array.ndim else (array,)


def _added(
    shape: Shape, indexes: Sequence[Any], values: Array, start: Array = None, in_place: bool = False
) -> Array:
    """``numpy.add.at``, where neighbouring axes have index arrays, and the others are whole."""
    used = [i for i, each in enumerate(indexes) if not (each is Ellipsis or _is_whole_axis(each))]
    if not used or sum(each is Ellipsis for each in indexes) > 1:
        raise Refusal("there is no index array")
    first, last = used[0], used[-1]
    parts = [_index_arrays(each) for each in indexes[first : last + 1]]
    arrays = [array for part in parts for array in part]
    spanned = len(indexes) - len(parts) + len(arrays) - any(each is Ellipsis for each in indexes)
    if any(each is Ellipsis for each in indexes[:first]):
        first += len(shape) - spanned - 1
    if spanned > len(shape):
        raise Refusal("there are too many indexes")
    before, sizes, after = shape[:first], shape[first:][: len(arrays)], shape[first + len(arrays) :]
    axis = 0
    for index, part in zip(indexes[used[0] : last + 1], parts, strict=True):
        if numpy.asarray(index).dtype == bool and numpy.shape(index) != sizes[axis:][: len(part)]:
            raise Refusal("a mask does not fit its axes")
        axis += len(part)
    try:
        arrays = list(numpy.broadcast_arrays(*arrays))
    except ValueError:
        raise Refusal("the index arrays do not broadcast") from None
    if values.shape != (*before, *arrays[0].shape, *after):
        raise Refusal("the values do not match the indexes")
    numbers = row_numbers(arrays[0], sizes[0])
    for array, size in zip(arrays[1:], sizes[1:], strict=True):
        numbers = numbers * size + row_numbers(array, size)
    tables = math.prod(before), math.prod(sizes), math.prod(after)
    with memory_pool():
        kernels = _kernels(values, values.size, 0 if in_place else math.prod(shape))
        return add_rows(kernels, tables, numbers, values, start, in_place).reshape(shape)


class _TakesPart(QuickChecks):
    """Takes a part of its last input, as each time step of a sequence does.

    Its gradient is added to that part of the input's, where Chainer makes a whole array to add.
    """

    def add_gradient(self, total: Array, gy: Array) -> None:
        raise NotImplementedError

    def backward_accumulate(self, indexes: tuple[int, ...], grads: Any, totals: Any) -> Any:
        if indexes == (len(self.inputs) - 1,) and totals[0] is not None and is_unobserved():
            total, gy = spare_array(totals, 0), getattr(grads[0], "raw_array", None)
            if total is not None and type(gy) is numpy.ndarray and gy.dtype == total.dtype:
                with contextlib.suppress(Refusal):
                    self.add_gradient(total, gy)
                    return totals
        return super().backward_accumulate(indexes, grads, totals)


class GetItem(_TakesPart, get_item.GetItem):
    def add_gradient(self, total: Array, gy: Array) -> None:
        if all(map(_is_basic, self.slices)):
            total[self.slices] += gy
        else:
            _added(total.shape, self.slices, gy, total, in_place=True)

    def backward(self, indexes: Sequence[int], grads: Sequence[chainer.Variable]) -> Any:
        return GetItemGrad(self.slices, self.inputs[0].shape).apply(grads)


class GetItemGrad(FusedNode, get_item.GetItemGrad):
    fewest_values = 2**8

    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        (gy,), shape = inputs, shapes.input_shape(self)
        kernels = _kernels(gy, math.prod(shape))
        if not all(map(_is_basic, self.slices)):
            return (_added(shape, self.slices, gy),)
        with memory_pool():
            gx = fill(kernels, numpy.empty(shape, gy.dtype), 0)
        copy_into(kernels_for(gy), gx[self.slices], gy)
        return (gx,)


class ScatterAdd(FusedNode, scatter_add.ScatterAdd):
    fewest_values = 2**8

    def checked_options(self) -> Any:
        return sum(index is not None for index in self.slices)

    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        a, b = inputs
        kernels = kernels_for(a)
        if not all(map(_is_basic, self.slices)):
            return (_added(a.shape, self.slices, b, a),)
        y = copy_into(kernels, numpy.empty(a.shape, a.dtype), a)
        if type(part := y[self.slices]) is not numpy.ndarray or part.shape != b.shape:
            raise Refusal("the values do not match the slices")
        if b.dtype != a.dtype:
            raise Refusal("the arrays are not of one type")
        part += b
        return (y,)


class EmbedIDFunction(_TakesPart, FusedNode, embed_id.EmbedIDFunction):
    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        x, table = inputs
        if table.ndim != 2 or chainer.is_debug():
            raise Refusal("the table is no matrix, or debug mode checks the indexes")
        if x.size * table.shape[1] < _FEWEST_TAKEN:
            raise Refusal("the result is small")
        kernels = _kernels(table, x.size * table.shape[1])
        with memory_pool():
            y = take_rows(kernels, table, row_numbers(x, len(table), self.ignore_label))
        self.retain_inputs((0,))
        shapes.note_table(self, table)
        return (y.reshape(*x.shape, table.shape[1]),)

    def add_gradient(self, total: Array, gy: Array) -> None:
        numbers = row_numbers(self.inputs[0].data, len(total), self.ignore_label)
        add_rows(kernels_for(gy), (1, *total.shape), numbers, gy, total, in_place=True)

    def backward(self, indexes: Sequence[int], grads: Sequence[chainer.Variable]) -> Any:
        gradient = EmbedIDGrad(shapes.table_shape(self), self.ignore_label)
        return None, *gradient.apply((*self.get_retained_inputs(), *grads))


class EmbedIDGrad(FusedNode, embed_id.EmbedIDGrad):
    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        (x, gy), (rows, width) = inputs, self.w_shape
        kernels = _kernels(gy, gy.size, rows * width)
        with memory_pool():
            gw = add_rows(kernels, (1, rows, width), row_numbers(x, rows, self.ignore_label), gy)
        self.retain_inputs((0,))
        return (gw[0],)


OPS = {
    "get_item": Op([GetItem, GetItemGrad], CHECK),
    "scatter_add": Op([ScatterAdd], CHECK),
    "embed_id": Op([EmbedIDFunction], CHECK),
}
