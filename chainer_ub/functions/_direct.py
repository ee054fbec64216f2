"""Nodes whose backward pass calls kernels on arrays, and applies no further nodes."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import chainer
import numpy

from chainer_ub._arrays import Array
from chainer_ub._chainer.quick import variable_of
from chainer_ub.functions._context import is_recorded, is_unobserved, recycling
from chainer_ub.functions._fused import FusedNode, kernels_for
from chainer_ub.native.errors import Refusal
from chainer_ub.ops.elementwise import elementwise


class DirectNode(FusedNode):
    """A node of one output. It retains what Chainer's does, so Chainer's backward can take over.

    That one runs whatever ``gradients`` refuses, and whenever the backward pass is recorded or
    watched: for second derivatives, a static graph, a function hook or debug mode.
    """

    def gradients(self, indexes: Sequence[int], gy: Array) -> Sequence[Array | None]:
        """For those inputs, or for all."""
        raise NotImplementedError

    def stock_backward(self, indexes: Sequence[int], grads: Sequence[chainer.Variable]) -> Any:
        return super().backward(indexes, grads)

    def recorded_backward(self, indexes: Sequence[int], grads: Sequence[chainer.Variable]) -> Any:
        return self.stock_backward(indexes, grads)

    def backward(self, indexes: Sequence[int], grads: Sequence[chainer.Variable]) -> Any:
        given = grads[0]
        gy = None if given is None else given.raw_array
        if type(gy) is numpy.ndarray and not any(self.input_layouts):
            if not is_unobserved():
                backward = self.recorded_backward if is_recorded() else self.stock_backward
                return backward(indexes, grads)
            try:
                with recycling(gy):
                    found = self.gradients(indexes, gy)
                return [
                    given if g is gy else None if g is None else variable_of(g, True) for g in found
                ]
            except Refusal:
                pass  # Chainer's errors should not seem to follow from it.
        return self.stock_backward(indexes, grads)

    def kept_output(self) -> Array:
        variable = (node := self.outputs[0]()) and node.get_variable_or_none()
        return self.output_data[0] if variable is None else variable.raw_array


def formula(name: str, *arrays: Array, **options: Any) -> Array:
    """``elementwise``, on as many threads as the largest array is worth."""
    largest = arrays[0]
    for each in arrays:
        if type(each) is not numpy.ndarray:
            raise Refusal("an array is not a plain one of NumPy's")
        largest = each if each.size > largest.size else largest
    return elementwise(kernels_for(largest), name, *arrays, **options)


def number(value: Any) -> float:
    """A node's option, as a kernel's constant."""
    if (type(value) is not float and not isinstance(value, numbers.Real)) or value != value:
        raise Refusal("an option is not a real number")
    return float(value)
