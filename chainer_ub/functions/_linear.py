"""Linear layers, on our threads.

After a product, BLAS's own threads spin for a tenth of a second, and take the cores from the
layers that follow. So each of our threads calls BLAS for its part, and BLAS's stay asleep.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import chainer
import numpy
from chainer.functions.connection import linear as stock

from chainer_ub._arrays import Array
from chainer_ub._chainer.layers import weight_type
from chainer_ub.functions._fused import FusedNode, Op, kernels_for
from chainer_ub.native.errors import Refusal
from chainer_ub.ops.products import CHECK, product

_FEWEST_MULTIPLICATIONS = 2**18  # Up to here, OpenBLAS uses one thread anyway.


class _Product(FusedNode):
    _config_use_ideep = "never"  # Chainer's backward reads what its forward would have set.

    def multiply(self, a: Array, b: Array) -> Array:
        if not type(a) is type(b) is numpy.ndarray or not a.ndim == b.ndim == 2:
            raise Refusal("these are not NumPy's matrices")
        is_static = chainer.config.schedule_func is not None
        if a.size * b.shape[1] <= _FEWEST_MULTIPLICATIONS or is_static:
            raise Refusal("the product is small, or a static graph must record it")
        if (kernels := kernels_for(a, math.inf)).threads == 1:
            raise Refusal("BLAS has no threads to keep asleep")
        self.retain_inputs((0, 1))
        return product(kernels, a, b)


class LinearFunction(_Product, stock.LinearFunction):
    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        y = self.multiply(inputs[0], inputs[1].T)
        if len(inputs) == 3:
            y += inputs[2]
        return (y,)


class LinearGradData(_Product, stock.LinearGradData):
    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        return (self.multiply(inputs[1], inputs[0]),)


class LinearGradWeight(_Product, stock.LinearGradWeight):
    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        return (self.multiply(inputs[1].T, inputs[0]).astype(weight_type(self), copy=False),)


OPS = {"linear": Op([LinearFunction, LinearGradData, LinearGradWeight], CHECK)}
