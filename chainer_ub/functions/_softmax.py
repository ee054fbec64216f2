"""Softmax and its logarithm."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy
from chainer.functions.activation.log_softmax import LogSoftmax as StockLogSoftmax
from chainer.functions.activation.softmax import Softmax as StockSoftmax

from chainer_ub._arrays import Array
from chainer_ub._chainer.node_fields import record_log_softmax
from chainer_ub.functions._direct import DirectNode
from chainer_ub.functions._fused import Op, kernels_for
from chainer_ub.native.errors import Refusal
from chainer_ub.ops.softmax import CHECK, softmax, softmax_gradient


class _AlongAxis(DirectNode):
    is_log: bool

    def checked_options(self) -> Hashable:
        return repr(self.axis)

    def whole_axis(self) -> int:
        if type(self.axis) is not int and not isinstance(self.axis, numpy.integer):
            raise Refusal("the axis is not a whole number")
        return int(self.axis)

    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        y = softmax(kernels_for(inputs[0]), inputs[0], self.whole_axis(), self.is_log)
        self.retain_outputs((0,))
        return (y,)

    def gradients(self, indexes: Sequence[int], gy: Array) -> Sequence[Array]:
        y, axis = self.kept_output(), self.whole_axis()
        return (softmax_gradient(kernels_for(gy), y, gy, axis, self.is_log),)


class Softmax(_AlongAxis, StockSoftmax):
    is_log = False


class LogSoftmax(_AlongAxis, StockLogSoftmax):
    is_log = True

    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        record_log_softmax(self, inputs[0])
        return super().fused(inputs)


OPS = {"softmax": Op([Softmax], CHECK), "log_softmax": Op([LogSoftmax], CHECK)}
