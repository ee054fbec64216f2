"""ReLU, and the sum of two images. On a GPU, Chainer's own already take one pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import chainer
from chainer.functions.activation import relu as stock
from chainer.functions.math import basic_math

from chainer_ub._arrays import Array
from chainer_ub.functions._fused import FusedNode, Op, kernels_for
from chainer_ub.ops.elementwise import CHECK, elementwise


class _Elementwise(FusedNode):
    fewest_values = 2**15

    def run(self, name: str, a: Array, b: Array) -> tuple[Array]:
        return (elementwise(kernels_for(a), name, a, b),)


class ReLU(_Elementwise, stock.ReLU):
    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        self.retain_outputs((0,))
        return self.run("relu", inputs[0], inputs[0])

    def backward(self, indexes: Sequence[int], grads: Sequence[chainer.Variable]) -> Any:
        return ReLUGrad2(self.output_data[0]).apply(grads)


class ReLUGrad2(_Elementwise, stock.ReLUGrad2):
    is_elementwise = True

    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        return self.run("relu_gradient", self.b, inputs[0])

    def backward(self, indexes: Sequence[int], grads: Sequence[chainer.Variable]) -> Any:
        return ReLUGrad2(self.b).apply(grads)


class Add(_Elementwise, basic_math.Add):
    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        return self.run("add", *inputs)


def relu(x: Any) -> chainer.Variable:
    """:func:`chainer.functions.relu`, on all threads.

    >>> import numpy
    >>> relu(numpy.array([-1, 2], "f")).array
    array([0., 2.], dtype=float32)
    """
    return ReLU().apply((x,))[0]


OPS = {"relu": Op([ReLU], CHECK), "add": Op([Add], CHECK)}
