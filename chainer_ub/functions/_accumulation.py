"""Adds a gradient's terms in place, where one of them is of no further use."""

from __future__ import annotations

import chainer
import numpy

from chainer_ub._arrays import Array
from chainer_ub._chainer.terms import spare_array
from chainer_ub.functions._context import is_unobserved
from chainer_ub.functions._fused import kernels_for
from chainer_ub.native.errors import Refusal
from chainer_ub.ops.accumulation import accumulate

_FEWEST_VALUES = 2**15  # Below this, NumPy is done before a kernel starts.


def _add(total: Array, term: Array) -> None:
    try:
        if total.size >= _FEWEST_VALUES:
            return accumulate(kernels_for(total), total, term)
    except Refusal:
        pass
    total += term


def add_in_place(terms: list[chainer.Variable]) -> None:
    if len(terms) != 2 or not is_unobserved():
        return
    for kept in (0, 1):
        total = spare_array(terms, kept)
        if total is not None and type(other := terms[1 - kept].raw_array) is numpy.ndarray:
            if (total.shape, total.dtype) == (other.shape, other.dtype):
                _add(total, other)
                del terms[1 - kept]
            return
