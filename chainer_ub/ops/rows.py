"""Rows of a table, taken or added by their numbers. The kernels are in copies.h."""

from __future__ import annotations

import math
from typing import Any

import numpy

from chainer_ub._arrays import Array, Shape
from chainer_ub.native.errors import Refusal
from chainer_ub.native.kernels import TASKS_PER_THREAD, Kernels
from chainer_ub.ops.base import KERNEL_TYPES, Check, Pairs, made_up
from chainer_ub.ops.copies import JOBS, contiguous

NO_ROW = -1
_NARROWEST_SHARED = 16  # Each part reads all the numbers, which costs more than narrower rows do.


def row_numbers(indexes: Array, rows: int, ignored: int | None = None) -> Array:
    """A flat copy in which none counts from the end, and ``NO_ROW`` stands for the ignored."""
    if type(indexes) is not numpy.ndarray or indexes.dtype.kind not in "iu" or not indexes.size:
        raise Refusal("the indexes are not an array of whole numbers")
    skipped = None if ignored is None else (indexes == ignored).ravel()
    used = indexes.ravel() if skipped is None else numpy.where(skipped, 0, indexes.ravel())
    least, most = int(used.min()), int(used.max())
    if least < -rows or most >= rows:
        raise Refusal("an index is out of range")
    numbers = used.astype(numpy.int64)
    if least < 0:
        numbers %= rows
    if skipped is not None:
        numbers[skipped] = NO_ROW
    return numbers


def _values(array: Array, dtype: Any) -> Array:
    if type(array) is not numpy.ndarray or array.dtype != dtype or dtype not in KERNEL_TYPES:
        raise Refusal("the values are not all float32 or all float64")
    if not array.flags.aligned:
        raise Refusal("the values are not aligned")
    return contiguous(array)


def take_rows(kernels: Kernels, table: Array, numbers: Array) -> Array:
    """``table[numbers]``, with zeros for ``NO_ROW``."""
    if not table.flags.c_contiguous:
        raise Refusal("the table is not dense")
    out = numpy.empty((len(numbers), table.shape[1]), table.dtype)
    job = JOBS["Rows"](1, *table.shape, len(numbers), TASKS_PER_THREAD * kernels.threads)
    kernels.run("take_rows", job, out, _values(table, table.dtype), numbers)
    return out


def add_rows(
    kernels: Kernels,
    shape: Shape,
    numbers: Array,
    rows: Array,
    start: Array | None = None,
    in_place: bool = False,
) -> Array:
    """``numpy.add.at`` along the middle of three axes, to ``start``, a copy of it, or zeros.

    In place, ``start`` must be dense.
    """
    outer, _, width = shape
    fits = start is None or start.size == math.prod(shape)
    if not fits or rows.size != outer * len(numbers) * width:
        raise Refusal("the rows do not match their numbers")
    is_shared = kernels.threads > 1 and width >= _NARROWEST_SHARED and outer
    parts = math.ceil(TASKS_PER_THREAD * kernels.threads / outer) if is_shared else 1
    rows, start = _values(rows, rows.dtype), None if start is None else _values(start, rows.dtype)
    out: Array = start if in_place else numpy.empty(shape, rows.dtype)
    kernels.run("add_rows", JOBS["Rows"](*shape, len(numbers), parts), out, rows, numbers, start)
    return out


def _pairs(kernels: Kernels, xp: Any) -> Pairs:
    table, numbers = made_up(5, 19), numpy.array([3, 0, 3, NO_ROW], numpy.int64)
    choices = numbers[:, None] == numpy.arange(5)
    rows = take_rows(kernels, table, numbers)
    total = add_rows(kernels, (1, 5, 19), numbers, rows, table)
    return [(rows, choices @ table), (total, table + choices.T @ rows)]


CHECK = Check("rows by their numbers", _pairs)
