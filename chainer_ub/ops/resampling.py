"""Average pooling, unpooling and resizing. Each is linear, and acts on one axis at a time.

The gradient of each is ``resample`` with the transposed map.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy

from chainer_ub._arrays import Array, Shape
from chainer_ub.native.errors import Refusal
from chainer_ub.native.kernels import Kernels
from chainer_ub.ops.base import Check, Pairs, dense, made_up
from chainer_ub.ops.copies import copy_into
from chainer_ub.ops.pooling import Window
from chainer_ub.ops.sweeps import JOBS, Kind, Map, Terms, sweep


def _sums(window: Window) -> list[Terms]:
    return [axis._replace(weights=numpy.ones(len(axis.weights))) for axis in window.taps()]


def _means(window: Window, counts_padding: bool) -> list[Terms]:
    axes = []
    for axis, kernel in zip(_sums(window), window.kernel, strict=True):
        counts = numpy.bincount(axis.targets, minlength=axis.out)
        if not (counts_padding or counts.all()):
            raise Refusal("a window lies wholly in the padding")
        divisors = kernel if counts_padding else counts[axis.targets]
        axes.append(axis._replace(weights=axis.weights / divisors))
    return axes


def _interpolations(plane: Shape, out: Shape, mode: str, align_corners: bool) -> list[Terms]:
    """As in Chainer, a neighbour of no weight is still a term, and passes on its NaN."""
    axes = []
    for size, count in zip(plane, out, strict=True):
        targets = numpy.arange(count)
        if mode == "nearest":
            places = numpy.minimum(numpy.floor(targets * (size / count)), size - 1)
        elif align_corners:
            places = numpy.linspace(0, size - 1, count)
        else:
            places = numpy.maximum((targets + 0.5) * (size / count) - 0.5, 0)
        share, before = numpy.modf(places)
        sources = numpy.minimum(before.astype(int)[:, None] + [0, 1], size - 1)
        weights = numpy.stack([1 - share, share], axis=1)
        axes.append(Terms(size, count, targets.repeat(2), sources.ravel(), weights.ravel()))
    return axes


def averaging(window: Window, counts_padding: bool = True) -> Map:
    return Map(_means, (window, counts_padding), window.plane, window.out)


def unpooling(window: Window) -> Map:
    """The window is that of the pooling which it undoes."""
    return Map(_sums, (window,), window.plane, window.out).transposed()


def resizing(plane: Shape, out: Shape, mode: str, align_corners: bool) -> Map:
    return Map(_interpolations, (plane, out, mode, align_corners), plane, out)


def _is_global_mean(kernels: Kernels, mapping: Map, itemsize: int) -> bool:
    window: Any = mapping.options[0]
    is_whole = mapping.make is _means and window.kernel == window.plane and not any(window.pad)
    return is_whole and math.prod(window.plane) * itemsize >= kernels.vector_bytes


def _doubles_rows(kernels: Kernels, mapping: Map, itemsize: int) -> bool:
    """Whether it only repeats values, twice along rows that fill a vector. A copy is faster."""
    window: Any = mapping.options[0]
    return (
        mapping.make is _sums
        and mapping.is_transposed
        and window.kernel[-1] == 2
        and window.kernel == window.stride
        and not any(window.pad)
        and window.plane == tuple(map(operator.mul, window.out, window.kernel))
        and window.out[-1] * itemsize >= kernels.vector_bytes
    )


def _repeated(kernels: Kernels, x: Array, shape: Shape) -> Array:
    """Each size of ``shape`` is a multiple of x's."""
    blocks = [n for size, whole in zip(x.shape, shape, strict=True) for n in (size, whole // size)]
    copies = numpy.broadcast_to(x[(slice(None), None) * x.ndim], blocks)
    return copy_into(kernels, numpy.empty(blocks, x.dtype), copies).reshape(shape)


def resample(kernels: Kernels, mapping: Map, x: Array) -> Array:
    """``x`` has two axes, and then the map's plane."""
    (images,), shape = dense(x), (*x.shape[:2], *mapping.out)
    if x.shape[2:] != mapping.plane or not x.size:
        raise Refusal("the planes are empty, or not of the expected shape")
    if _doubles_rows(kernels, mapping, images.itemsize):
        y = _repeated(kernels, images, shape)
    elif not _is_global_mean(kernels, mapping, images.itemsize):
        y = sweep(kernels, mapping, Kind.WEIGHTED_SUM, images)
    elif mapping.is_transposed:
        y = _repeated(kernels, images / math.prod(mapping.out), shape)
    else:
        y = numpy.empty(shape, images.dtype)
        kernels.run("plane_means", JOBS["Pair"](y.size, math.prod(mapping.plane)), images, y)
    return y.astype(x.dtype, copy=False)


def reference(mapping: Map, x: Array) -> Array:
    for axis in mapping.axes():
        x = numpy.tensordot(x, axis.matrix(), (2, 1))
    return x


def _pairs(kernels: Kernels, xp: Any) -> Pairs:
    maps = (
        averaging(Window(plane=(6, 7), out=(3, 3), kernel=(3, 3), stride=(2, 2), pad=(1, 0))),
        averaging(Window(plane=(6, 7), out=(1, 1), kernel=(6, 7), stride=(1, 1), pad=(0, 0))),
        resizing((6, 7), (9, 5), "bilinear", True),
    )
    for mapping in (*maps, *(each.transposed() for each in maps)):
        x = made_up(2, 3, *mapping.plane)
        yield resample(kernels, mapping, x), reference(mapping, x)


CHECK = Check("average pooling and resizing", _pairs)
