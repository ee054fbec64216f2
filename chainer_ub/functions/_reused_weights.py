"""The gradient of a linear layer's weight that is used many times, as in a loop over time steps.

Each use would take a product and a sum as large as the weight, for a few rows of data. So the rows
of several uses are collected, and go through one product that adds in place.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy

from chainer_ub._arrays import Array
from chainer_ub._chainer.deferred import Deferred, deferred_in
from chainer_ub._chainer.quick import variable_of
from chainer_ub.functions._fused import kernels_for
from chainer_ub.functions._linear import LinearFunction
from chainer_ub.ops.matmul import matmul

_MOST_ROWS = 192  # From here on, a product runs at the processor's peak.


class _Collected(Deferred):
    """The sum of the uses so far, and copies of the rows that have yet to be added to it.

    The sum is another's array until the first product, and from then on its own.
    """

    def __init__(self, earlier: Array) -> None:
        super().__init__(earlier.shape, earlier.dtype)
        self._sum, self._is_own = earlier, False
        # The rows take at most half of the weight's memory.
        self._capacity = min(_MOST_ROWS, earlier.size // (2 * sum(earlier.shape)))
        self._rows: Array = None
        self._count = 0

    def _multiply(self, x: Array, gy: Array) -> None:
        kernels, out = kernels_for(x, x.size * gy.shape[1]), self._sum if self._is_own else None
        self._sum, self._is_own = matmul(kernels, gy.T, x, self._sum, out), True

    def _flush(self) -> None:
        if self._count:
            rows, self._count = self._rows[: self._count], 0
            self._multiply(rows[:, : self.shape[1]], rows[:, self.shape[1] :])

    def add(self, x: Array, gy: Array) -> None:
        if 2 * len(x) > self._capacity:
            self._multiply(x, gy)
            return
        if self._rows is None:
            self._rows = numpy.empty((self._capacity, sum(self.shape)), self.dtype)
        if self._count + len(x) > self._capacity:
            self._flush()
        rows = self._rows[self._count : self._count + len(x)]
        numpy.concatenate((x, gy), axis=1, out=rows)
        self._count += len(x)

    def compute(self) -> Array:
        self._flush()
        total, self._sum, self._rows = self._sum, None, None
        return total


def collect(
    proceed: Callable[..., None], node: Any, indexes: Any, gys: Any, terms: Any, debug: bool
) -> None:
    """A subscriber to ``node_backward``. It steps in once the weight has a gradient."""
    is_reused = type(node) is LinearFunction and 1 in indexes and len(terms[node.inputs[1]]) == 1
    if not is_reused or debug or (arrays := node.arrays_for(gys[0])) is None:
        return proceed(node, indexes, gys, terms, debug)
    (x, w, gy), own = arrays, terms[node.inputs[1]]
    if not isinstance(collected := deferred_in(own[0]), _Collected):
        earlier = own[0].array
        fits = type(earlier) is numpy.ndarray and earlier.shape == w.shape and earlier.flags.carray
        if not (fits and earlier.dtype == w.dtype == x.dtype == gy.dtype):
            return proceed(node, indexes, gys, terms, debug)
        own[0] = variable_of(collected := _Collected(earlier), True)
    elif x.dtype != w.dtype:
        return proceed(node, indexes, gys, terms, debug)
    collected.add(x, gy)
    if others := tuple([index for index in indexes if index != 1]):
        proceed(node, others, gys, terms, debug)
