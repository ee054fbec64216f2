"""The LSTM cell."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import chainer
import numpy
from chainer.functions.rnn import lstm as stock

from chainer_ub._arrays import Array
from chainer_ub._chainer.quick import variable_of
from chainer_ub.functions._context import recycling
from chainer_ub.functions._fused import FusedNode, Op, kernels_for
from chainer_ub.functions._products import plain_arrays
from chainer_ub.native.errors import Refusal
from chainer_ub.ops.base import KERNEL_TYPES, dense
from chainer_ub.ops.lstm import lstm, lstm_gradient
from chainer_ub.ops.recurrent import CHECK


class LSTM(FusedNode, stock.LSTM):
    def fused(self, inputs: Sequence[Array]) -> tuple[Array, Array]:
        c, x = inputs
        if not (type(c) is type(x) is numpy.ndarray and c.dtype == x.dtype in KERNEL_TYPES):
            raise Refusal("these are not NumPy's arrays of float32 or float64")
        if c.ndim < 2 or x.shape[1:] != (4 * c.shape[1], *c.shape[2:]) or len(x) > len(c):
            raise Refusal("the gates do not fit the cell")
        outputs = lstm(kernels_for(x), *dense(c, x))
        self.retain_inputs((0, 1))
        self.retain_outputs((0,))
        return outputs

    def backward(self, indexes: Sequence[int], grads: Sequence[chainer.Variable]) -> Any:
        if self.refusal or not (arrays := plain_arrays(*self.get_retained_inputs(), *grads)):
            return super().backward(indexes, grads)
        c, x, gc, gh = (None if each is None else dense(each)[0] for each in arrays)
        with recycling(x):
            return [variable_of(g, True) for g in lstm_gradient(kernels_for(x), c, x, gc, gh)]


OPS = {"lstm": Op([LSTM], CHECK)}
