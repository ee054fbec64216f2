"""What the nodes that multiply matrices share.

After a product, BLAS's own threads spin for a tenth of a second, and take the cores from the
layers that follow. So products of every size and type run on our threads, and BLAS's stay asleep.
"""

from __future__ import annotations

import chainer
import numpy

from chainer_ub._arrays import Array
from chainer_ub.functions._context import is_unobserved
from chainer_ub.functions._fused import kernels_for
from chainer_ub.native.errors import Refusal
from chainer_ub.ops.base import KERNEL_TYPES
from chainer_ub.ops.matmul import matmul

_ROWS_PAID_FOR = 8  # With fewer, reading the other matrix takes the time.


def _in_one_type(*arrays: Array) -> list[Array]:
    if any(type(each) is not numpy.ndarray or each.dtype.char not in "efd" for each in arrays):
        raise Refusal("these are not NumPy's arrays of 16, 32 or 64-bit floats")
    dtype = KERNEL_TYPES[max(each.itemsize for each in arrays) > 4]
    return [numpy.require(each, dtype, "A") for each in arrays]


def multiply(a: Array, b: Array, dtype: numpy.dtype, addend: Array | None = None) -> Array:
    """``a @ b + addend``, rounded to that type at the end. The addend has the result's columns."""
    if not (
        type(a) is type(b) is numpy.ndarray
        and a.dtype == b.dtype in KERNEL_TYPES
        and a.flags.aligned
        and b.flags.aligned
    ):
        a, b = _in_one_type(a, b)
    if addend is not None and not (addend.dtype == a.dtype and addend.flags.carray):
        addend = numpy.require(addend, a.dtype, ["A", "C"])
    work = max(a.size * b.shape[-1], b.size * max(a.shape[-2], _ROWS_PAID_FOR))
    return matmul(kernels_for(a, work), a, b, addend).astype(dtype, copy=False)


def plain_arrays(*variables: chainer.Variable | None) -> list[Array] | None:
    """Their arrays, if those are NumPy's and a backward pass may do without nodes."""
    if not is_unobserved():
        return None
    arrays = [None if each is None else each.raw_array for each in variables]
    is_plain = all(a is None or (type(a) is numpy.ndarray and a.flags.aligned) for a in arrays)
    return arrays if is_plain else None
