"""Dropout, with the masks that stock Chainer would draw."""

from __future__ import annotations

from collections.abc import Sequence

import numpy
from chainer.functions.noise.dropout import Dropout as Stock

from chainer_ub._arrays import Array
from chainer_ub.functions._direct import DirectNode, formula, number
from chainer_ub.functions._fused import Op, kernels_for
from chainer_ub.native.errors import Refusal
from chainer_ub.ops.dropout import CHECK, dropout


class Dropout(DirectNode, Stock):
    fewest_values = 2**11
    mask: Array

    def masked(self, array: Array) -> tuple[Array]:
        if numpy.shape(self.mask) != array.shape:
            raise Refusal("the mask would be broadcast")
        return (formula("times", array, self.mask),)

    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        if self.mask is not None:
            return self.masked(inputs[0])
        number(self.dropout_ratio)  # It keeps its type, in which Chainer finds the scale.
        y, self.mask = dropout(kernels_for(inputs[0]), inputs[0], self.dropout_ratio)
        return (y,)

    def gradients(self, indexes: Sequence[int], gy: Array) -> Sequence[Array]:
        return self.masked(gy)


OPS = {"dropout": Op([Dropout], CHECK)}
