"""Lays out a formula's pass over arrays that broadcast, and the sums of its values."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy

from chainer_ub._arrays import Shape
from chainer_ub.native.errors import Refusal
from chainer_ub.native.kernels import structs
from chainer_ub.ops.base import KERNEL_TYPES

_STRUCTS = structs(Path(__file__).with_suffix(".h"))
_BLOCK_BYTES = 4096  # FORMULA_BLOCK in broadcast.h.
_BLOCKS_IN_A_STRIP = 8  # FORMULA_TASK.
_BLOCKS_IN_A_PART = 64
_ENOUGH_TASKS = 64

Operand = tuple[Shape, Shape, numpy.dtype]
"""An array's shape, strides and type."""


class Layout(NamedTuple):
    """All that a pass needs besides its formula and its arrays' addresses."""

    job: Any
    dtype: numpy.dtype
    stored_shape: Shape
    """The result's, in the order of its memory."""
    axes: Shape | None
    """Transposes that to the result, unless they are the same."""
    partial_sums: int
    """How many doubles the parts of long sums need."""


def _dtype_of(operands: Sequence[Operand]) -> numpy.dtype:
    dtypes = {dtype for _, _, dtype in operands if dtype != "bool"}
    if len(dtypes) != 1 or not dtypes <= set(KERNEL_TYPES):
        raise Refusal("the arrays are not all float32 or all float64")
    return dtypes.pop()


def _steps(operand: Operand, ndim: int) -> list[int]:
    shape, strides, dtype = operand
    own = zip(shape, strides, strict=True)
    return [0] * (ndim - len(shape)) + [(n > 1) * stride // dtype.itemsize for n, stride in own]


def _memory_order(shape: Shape, steps: Sequence[Sequence[int]]) -> list[int]:
    """The axes, outermost first. As in NumPy, the result of a transposed array is transposed."""
    axes, long = list(range(len(shape))), [axis for axis, size in enumerate(shape) if size > 1]
    whole = [each for each in steps if all(each[axis] for axis in long)]
    if long and whole and all(each[long[-1]] != 1 for each in whole):
        axes.sort(key=lambda axis: -abs(whole[0][axis]))
    return axes


def _described(shape: Shape, steps: Sequence[int], order: Sequence[int], is_mask: bool) -> Any:
    """An operand for C, with every two axes joined that it walks as one."""
    axes: list[tuple[int, int]] = []
    for axis in reversed(order):
        if axes and steps[axis] == math.prod(axes[-1]):
            axes[-1] = axes[-1][0] * shape[axis], axes[-1][1]
        else:
            axes.append((shape[axis], steps[axis]))
    axes = axes or [(1, 0)]
    return _STRUCTS["FormulaOperand"](
        len(axes), is_mask, (_STRUCTS["OperandAxis"] * len(axes))(*axes)
    )


def _parts(outer: int, rows: int, width: int, block: int) -> int:
    """It does not depend on the thread count, so neither do the sums."""
    parts = math.ceil(rows * min(width, block) / (block * _BLOCKS_IN_A_PART))
    enough = math.ceil(_ENOUGH_TASKS / (outer * math.ceil(width / (block * _BLOCKS_IN_A_STRIP))))
    return parts if width == 1 else min(parts, enough)


@functools.lru_cache(maxsize=4096)
def layout(result: Shape | None, *operands: Operand) -> Layout:
    """For values that are summed to the shape ``result``, or with None, not at all."""
    dtype = _dtype_of(operands)
    try:
        shape = numpy.broadcast_shapes(*(each[0] for each in operands))
        if result is not None and numpy.broadcast_shapes(shape, result) != shape:
            raise ValueError
    except (ValueError, RuntimeError):
        raise Refusal("the shapes do not broadcast") from None
    if 0 in shape:
        raise Refusal("an array is empty")
    result = shape if result is None else result
    lead = len(shape) - len(result)
    steps = [_steps(each, len(shape)) for each in operands]
    in_memory = _memory_order(shape, steps)
    long = [axis for axis in in_memory if shape[axis] > 1]
    summed = [axis for axis in long if axis < lead or result[axis - lead] == 1]
    inner = long[long.index(summed[-1]) + 1 :] if summed else long
    groups = [axis for axis in long if axis not in summed + inner], summed, inner
    outer, rows, width = (math.prod(shape[axis] for axis in group) for group in groups)
    parts = _parts(outer, rows, width, _BLOCK_BYTES // dtype.itemsize)
    order = [axis for group in groups for axis in group]
    described = [
        _described(shape, own, order, operand[2] == "bool")
        for own, operand in zip(steps, operands, strict=True)
    ]
    is_dense = all((each.ndim, each.axes[0].step, each.is_mask) == (1, 1, 0) for each in described)
    stored = [axis - lead for axis in in_memory if axis >= lead]
    return Layout(
        _STRUCTS["Evaluation"](
            len(operands), is_dense, outer, rows, width, parts, 1, 0, 0, *described
        ),
        dtype,
        tuple(result[axis] for axis in stored),
        None if stored == sorted(stored) else tuple(map(stored.index, range(len(stored)))),
        outer * parts * width if parts > 1 else 0,
    )
