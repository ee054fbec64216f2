"""Batches of matrix products, cut so that every thread has its own BLAS call."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy

from chainer_ub._arrays import Array
from chainer_ub.native.errors import Refusal
from chainer_ub.native.host import host
from chainer_ub.native.kernels import Kernels, address, gemm_address, parts_for, structs
from chainer_ub.ops.base import KERNEL_TYPES

BLAS_INDEX_LIMIT = 2**31
_JOBS = structs(Path(__file__).with_suffix(".h"))
Matrices: Any = _JOBS["Matrices"]


def matrices(pitch: int, outer_step: int, inner_step: int = 0) -> Matrices:
    return Matrices(False, pitch, outer_step, inner_step)


def transposed(stored: Matrices) -> Matrices:
    return Matrices(True, stored.pitch, stored.outer_step, stored.inner_step)


def _parts(m: int, n: int, count: int, threads: int) -> tuple[int, int]:
    """Each cut makes BLAS pack the other operand again, so cut little, and the long side first."""
    parts = parts_for(count, threads)
    down = min(
        (down for down in range(1, parts + 1) if parts % down == 0),
        key=lambda down: n * down + m * (parts // down),
    )
    return min(down, m), min(parts // down, n)


def multiplier(
    kernels: Kernels,
    itemsize: int,
    shape: tuple[int, int, int],
    counts: tuple[int, int],
    operands: tuple[Matrices, Matrices, Matrices],
    shares: int = 0,
) -> Callable[..., None]:
    """``f(a, b, c, bias)`` for (outer, inner) products of shape (m, n, k); see ``Product``."""
    outer, inner = counts
    parts = _parts(shape[0], shape[1], outer * (shares or inner), kernels.threads)
    job = _JOBS["Product"](
        gemm_address(itemsize), *shape, *counts, *parts, shares > 0, shares, *operands
    )
    return kernels.bind("multiply", itemsize, job)


def _layout(matrix: Array) -> Matrices:
    rows, columns = matrix.shape
    if not (matrix.flags.forc and matrix.flags.aligned) or max(rows, columns) >= BLAS_INDEX_LIMIT:
        raise Refusal("BLAS does not take this matrix as it is")
    return matrices(columns, 0) if matrix.flags.c_contiguous else transposed(matrices(rows, 0))


def product(kernels: Kernels, a: Array, b: Array) -> Array:
    """``a @ b``, of two matrices."""
    if a.dtype != b.dtype or a.dtype not in KERNEL_TYPES or a.shape[1] != len(b):
        raise Refusal("BLAS does not multiply these matrices")
    layouts = _layout(a), _layout(b), matrices(b.shape[1], 0)
    c = numpy.empty((len(a), b.shape[1]), a.dtype)
    multiply = multiplier(kernels, a.itemsize, (len(a), b.shape[1], len(b)), (1, 1), layouts)
    with host.single_blas():
        multiply(*map(address, (a, b, c, None)))
    return c
