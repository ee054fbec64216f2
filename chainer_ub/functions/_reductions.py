"""Sums and means, which are also the backward pass of every broadcast, and ``where``."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

import numpy
from chainer.functions.array.where import Where as StockWhere
from chainer.functions.math.average import Mean as StockMean
from chainer.functions.math.sum import Sum as StockSum
from chainer.functions.math.sum import SumTo as StockSumTo

from chainer_ub._arrays import Array, Shape
from chainer_ub._chainer.node_fields import target_shape
from chainer_ub.functions._direct import DirectNode, formula
from chainer_ub.functions._fused import Op
from chainer_ub.native.errors import Refusal
from chainer_ub.ops.elementwise import CHECK

_FEWEST_TO_CHOOSE = 2**12


class _Reduction(DirectNode):
    fewest_values = 2**10

    def checked_options(self) -> Hashable:
        return self.axis

    def shapes(self, shape: Shape) -> tuple[Shape, Shape]:
        """The result's, with the summed axes kept and without them."""
        ndim = len(shape)
        given = range(ndim) if self.axis is None else self.axis
        axes = {axis % ndim for axis in given if -ndim <= axis < ndim}
        if len(axes) != len(given):
            raise Refusal("an axis is repeated or out of range")
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
        return kept, tuple(size for axis, size in enumerate(shape) if axis not in axes)

    def summed(self, x: Array, is_mean: bool) -> tuple[Array]:
        kept, dropped = self.shapes(x.shape)
        count = x.size // max(1, math.prod(kept))
        y = formula("identity", x, sum_to=kept, divisor=count if is_mean else 1)
        self.multiplier = 1.0 / count
        return (y if self.keepdims else y.reshape(dropped),)

    def gradients(self, indexes: Sequence[int], gy: Array) -> Sequence[Array]:
        shape = self.inputs[0].shape
        gx = gy.reshape(self.shapes(shape)[0])
        return (gx if gx.shape == shape else numpy.broadcast_to(gx, shape),)


class Sum(_Reduction, StockSum):
    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        return self.summed(inputs[0], False)


class Mean(_Reduction, StockMean):
    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        return self.summed(inputs[0], True)

    def gradients(self, indexes: Sequence[int], gy: Array) -> Sequence[Array]:
        scaled = formula("times_constant", gy, constants=(self.multiplier,))
        return super().gradients(indexes, scaled)


class SumTo(DirectNode, StockSumTo):
    fewest_values = _Reduction.fewest_values

    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        return (formula("identity", inputs[0], sum_to=target_shape(self)),)

    def gradients(self, indexes: Sequence[int], gy: Array) -> Sequence[Array]:
        shape = self.inputs[0].shape
        return (gy if gy.shape == shape else numpy.broadcast_to(gy, shape),)


class Where(DirectNode, StockWhere):
    def checked_options(self) -> Hashable:
        condition = self.condition
        return numpy.shape(condition), getattr(condition, "dtype", type(condition).__name__)

    def chosen(self, choices: Sequence[Array], shape: Shape | None = None) -> Array:
        a, b = choices
        if getattr(self.condition, "dtype", None) != "bool" or a.dtype != b.dtype:
            raise Refusal("the condition is not a boolean array, or the types differ")
        return formula("where", self.condition, a, b, sum_to=shape)

    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        if max(each.size for each in inputs) < _FEWEST_TO_CHOOSE:
            raise Refusal("the input is small")
        return (self.chosen(inputs),)

    def gradients(self, indexes: Sequence[int], gy: Array) -> Sequence[Array]:
        zero = numpy.zeros((), gy.dtype)
        choices = (gy, zero), (zero, gy)
        return [self.chosen(choices[index], self.inputs[index].shape) for index in indexes]


OPS = {
    "sum": Op([Sum], CHECK),
    "mean": Op([Mean], CHECK),
    "sum_to": Op([SumTo], CHECK),
    "where": Op([Where], CHECK),
}
