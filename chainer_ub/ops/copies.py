"""Copies between arrays of any strides, on all threads. The reference is ``target[...] = x``."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy

from chainer_ub._arrays import Array, Shape
from chainer_ub.native import kernels as native
from chainer_ub.native.errors import Refusal
from chainer_ub.native.kernels import Kernels

JOBS = native.structs(Path(__file__).with_suffix(".h"))
_FEWEST_VALUES = 2**13  # Below this, NumPy is done before a kernel starts.
_BLOCK_VALUES = 2**13
_TRANSPOSED_SIDE = 64
_TYPES = frozenset(map(numpy.dtype, ("f4", "f8", "i4", "i8", "u4", "u8")))


def merged(axes: Iterable[Shape]) -> list[Shape]:
    """Each is a size and its steps, the outermost first. Those that run on become one."""
    found: list[Shape] = []
    for size, *steps in axes:
        if size > 1:
            runs_on = found and list(found[-1][1:]) == [size * step for step in steps]
            found.append((size * found.pop()[0] if runs_on else size, *steps))
    return found


def _even(size: int, most: int) -> int:
    """The length of the fewest nearly equal parts, in whole cache lines if there are several."""
    parts = math.ceil(size / most)
    return size if parts == 1 else 16 * math.ceil(size / parts / 16)


@functools.lru_cache(maxsize=4096)
def _job(shape: Shape, target: Shape, source: Shape, itemsize: int) -> Any:
    steps = [
        (n, t // itemsize, s // itemsize) for n, t, s in zip(shape, target, source, strict=True)
    ]
    axes = merged(sorted(steps, key=lambda axis: -abs(axis[1])))
    column = axes.pop() if axes else (1, 0, 0)
    # Where the source runs along another axis, a block spans both, so that it uses whole lines.
    across = [axis for axis in axes if axis[2] == 1 and abs(column[2]) > 1]
    row = (across or axes or [(1, 0, 0)])[-1]
    if axes:
        axes.remove(row)
    if across:
        columns = _even(column[0], _BLOCK_VALUES // min(row[0], _TRANSPOSED_SIDE))
    else:
        columns = _even(column[0], _BLOCK_VALUES)
    most_rows = max(1, _BLOCK_VALUES // columns)
    rows = _even(row[0], most_rows) if across else min(row[0], most_rows)
    cuts = [
        (math.ceil(size / most), most * to, most * of)
        for (size, to, of), most in ((column, columns), (row, rows))
    ]
    outer = (JOBS["Stride"] * (2 + len(axes)))(*cuts, *reversed(axes))
    blocks = math.prod(axis.size for axis in outer)
    per_task = math.ceil(_BLOCK_VALUES / (rows * columns))
    return JOBS["Copy"](blocks, per_task, len(outer), (rows, columns), row, column, outer)


def can_copy(array: Array) -> bool:
    return type(array) is numpy.ndarray and array.dtype in _TYPES and array.flags.aligned


def copy_into(kernels: Kernels, target: Array, x: Array) -> Array:
    """Returns the target, which must share no memory with ``x``."""
    if not (can_copy(x) and can_copy(target) and x.dtype == target.dtype):
        raise Refusal("the kernels copy only numbers of one type, of four or eight bytes")
    if x.shape != target.shape:
        raise Refusal("the shapes differ")
    if x.size:
        kernels.run("copy", _job(x.shape, target.strides, x.strides, x.itemsize), target, x)
    return target


def fill(kernels: Kernels, target: Array, value: float) -> Array:
    """Returns the target."""
    one, still = numpy.array(value, target.dtype), (0,) * target.ndim
    return copy_into(kernels, target, numpy.ndarray(target.shape, one.dtype, one, 0, still))


def contiguous(x: Array, dtype: Any = None) -> Array:
    """``numpy.ascontiguousarray``, by the kernel where that gains."""
    wanted = x.size >= _FEWEST_VALUES and can_copy(x) and not x.flags.c_contiguous
    if wanted and (dtype is None or dtype == x.dtype) and (isa := native.instruction_set("ops")):
        threads = native.threads_for(x.size * native.MULTIPLICATIONS_PER_VALUE)
        return copy_into(Kernels("ops", isa, threads), numpy.empty(x.shape, x.dtype), x)
    return numpy.ascontiguousarray(x, dtype)
