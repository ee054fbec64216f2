"""Joining, padding and rearranging, each as copies between views."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy

from chainer_ub._arrays import Array
from chainer_ub.native.errors import Refusal
from chainer_ub.native.kernels import Kernels
from chainer_ub.ops.base import Check, Pairs, made_up
from chainer_ub.ops.copies import copy_into, fill


def concatenate(kernels: Kernels, arrays: Sequence[Array], axis: int) -> Array:
    first = arrays[0]
    if not -first.ndim <= axis < first.ndim or any(a.ndim != first.ndim for a in arrays):
        raise Refusal("the arrays lack this axis")
    shape, before, start = list(first.shape), (slice(None),) * (axis % first.ndim), 0
    shape[axis] = sum(array.shape[axis] for array in arrays)
    out = numpy.empty(shape, first.dtype)
    for array in arrays:
        copy_into(kernels, out[(*before, slice(start, start := start + array.shape[axis]))], array)
    return out


def pad(
    kernels: Kernels, x: Array, widths: Sequence[Sequence[int]], mode: str, value: Any = 0
) -> Array:
    """``numpy.pad``, with a pair of widths for each axis."""
    sides = list(zip(x.shape, widths, strict=True))
    if mode not in ("constant", "edge", "reflect", "symmetric"):
        raise Refusal(f"the kernels lack the mode {mode!r:.40}")
    if any(min(pair) < 0 or (mode != "constant" and max(pair) >= size) for size, pair in sides):
        raise Refusal("a margin is negative, or wider than what it mirrors")
    out: Array = numpy.empty([size + sum(pair) for size, pair in sides], x.dtype)
    inside = [slice(pair[0], pair[0] + size) for size, pair in sides]
    copy_into(kernels, out[(*inside, ...)], x)
    for axis, (_, pair) in reversed(list(enumerate(sides))):
        lines = out[(*inside[:axis], ...)].swapaxes(0, axis)
        for width, view in zip(pair, (lines, lines[::-1]), strict=True):
            if width and mode == "constant":
                fill(kernels, view[:width], value)
            elif width:
                start = width + (mode == "reflect")
                mirrored = view[start : start + (1 if mode == "edge" else width)][::-1]
                copy_into(kernels, view[:width], numpy.broadcast_to(mirrored, view[:width].shape))
    return out


def transposed(kernels: Kernels, x: Array, axes: Sequence[int]) -> Array:
    """A dense copy of ``x.transpose(axes)``."""
    view = x.transpose(axes)
    return copy_into(kernels, numpy.empty(view.shape, x.dtype), view)


def _pairs(kernels: Kernels, xp: Any) -> Pairs:
    x, widths = made_up(3, 17, 18), [(0, 0), (1, 2), (3, 0)]
    return [
        (concatenate(kernels, [x, x[:, :5]], 1), numpy.concatenate([x, x[:, :5]], 1)),
        (pad(kernels, x, widths, "reflect"), numpy.pad(x, widths, "reflect")),
        (transposed(kernels, x, (0, 2, 1)), x.transpose(0, 2, 1)),
    ]


CHECK = Check("copies", _pairs)
