"""Linear layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import chainer
import numpy
from chainer.functions.connection import linear as stock

from chainer_ub._arrays import Array
from chainer_ub._chainer.layers import weight_type
from chainer_ub._chainer.quick import variable_of
from chainer_ub.functions._context import recycling
from chainer_ub.functions._fused import FusedNode, Op, kernels_for
from chainer_ub.functions._products import multiply, plain_arrays
from chainer_ub.native.errors import Refusal
from chainer_ub.ops.base import KERNEL_TYPES
from chainer_ub.ops.matmul import CHECK, column_sums


class _Product(FusedNode):
    _config_use_ideep = "never"  # Chainer's backward reads what its forward would have set.

    def multiply(self, a: Array, b: Array, dtype: Any, bias: Array | None = None) -> tuple[Array]:
        if not a.ndim == b.ndim == 2 or chainer.config.schedule_func is not None:
            raise Refusal("these are not matrices, or a static graph must record their product")
        if bias is not None and (type(bias), bias.shape) != (numpy.ndarray, b.shape[1:]):
            raise Refusal("the bias is not a NumPy array with a value for each output")
        self.retain_inputs((0, 1))
        if bias is None or dtype in KERNEL_TYPES:
            return (multiply(a, b, dtype, bias),)
        y = multiply(a, b, dtype)  # Chainer rounds to float16 before the bias too.
        y += bias
        return (y,)


class LinearFunction(_Product, stock.LinearFunction):
    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        x, w, *bias = inputs
        return self.multiply(x, w.T, x.dtype, *bias)

    def arrays_for(self, gy: chainer.Variable | None) -> list[Array] | None:
        """Those of x, W and gy, if backward is to run on arrays."""
        if self.refusal or gy is None or gy.dtype not in KERNEL_TYPES:
            return None
        return plain_arrays(*self.get_retained_inputs(), gy)

    def backward(self, indexes: Sequence[int], grads: Sequence[chainer.Variable]) -> Any:
        if (arrays := self.arrays_for(grads[0])) is None:
            return super().backward(indexes, grads)
        (x, w, gy), gradients = arrays, []
        with recycling(x if x.size > w.size else w):
            if 0 in indexes:
                gradients.append(multiply(gy, w, x.dtype))
            if 1 in indexes:
                gradients.append(multiply(gy.T, x, w.dtype))
        if 2 in indexes:
            gradients.append(column_sums(kernels_for(gy), gy))
        return [variable_of(gradient, True) for gradient in gradients]


class LinearGradData(_Product, stock.LinearGradData):
    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        return self.multiply(inputs[1], inputs[0], inputs[1].dtype)


class LinearGradWeight(_Product, stock.LinearGradWeight):
    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        return self.multiply(inputs[1].T, inputs[0], weight_type(self))


OPS = {"linear": Op([LinearFunction, LinearGradData, LinearGradWeight], CHECK)}
