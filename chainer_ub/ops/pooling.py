"""Max pooling over images of any floating type and strides, with one to three axes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy
from numpy.lib.stride_tricks import sliding_window_view

from chainer_ub._arrays import Array, Shape
from chainer_ub.native.errors import Refusal
from chainer_ub.native.gpu import Gpu
from chainer_ub.ops import cudnn
from chainer_ub.ops.base import Check, Device, Pairs, dense, made_up
from chainer_ub.ops.sweeps import Kind, Map, Terms, sweep

_MOST_TAPS = 2**15  # A winning tap is stored in two bytes.


class Window(NamedTuple):
    """Each has a number for each axis. ``out`` is explicit, so ``cover_all`` needs no flag."""

    plane: Shape
    out: Shape
    kernel: Shape
    stride: Shape
    pad: Shape

    def taps(self) -> Iterator[Terms]:
        """For each axis, those that miss the padding, weighted by their place in the window."""
        for size, out, kernel, stride, pad in zip(*self, strict=True):
            sources = (numpy.arange(out) * stride - pad)[:, None] + numpy.arange(kernel)
            targets, taps = numpy.nonzero((sources >= 0) & (sources < size))
            yield Terms(size, out, targets, sources[targets, taps], taps)


def _numbered_taps(window: Window) -> list[Terms]:
    return [
        axis._replace(weights=axis.weights * math.prod(window.kernel[index + 1 :]))
        for index, axis in enumerate(window.taps())
    ]


def _map(window: Window) -> Map:
    return Map(_numbered_taps, (window,), window.plane, window.out)


def max_pool(device: Device, x: Array, window: Window) -> tuple[Array, Array | None]:
    """The result and, on a CPU, the winning taps in the kernel's own order."""
    if isinstance(device, Gpu):
        return cudnn.max_pool(device, x, window), None
    if math.prod(window.kernel) > _MOST_TAPS:
        raise Refusal(f"the window has more than {_MOST_TAPS} taps")
    (images,) = dense(x)
    lanes = device.vector_bytes // images.itemsize
    groups = math.ceil(x.shape[0] * x.shape[1] / lanes)
    winners = numpy.empty((groups, math.prod(window.out), lanes), numpy.int16)
    y = sweep(device, _map(window), Kind.MAXIMUM, images, winners)
    return y.astype(x.dtype, copy=False), winners


def winning_taps(winners: Array, shape: Shape) -> Array:
    """As Chainer has them, for a result of this shape."""
    by_plane = winners.transpose(0, 2, 1).astype(numpy.intp, order="C")
    return by_plane.reshape(-1)[: math.prod(shape)].reshape(shape)


def max_pool_gradient(device: Device, gy: Array, window: Window, *kept: Array) -> Array:
    """``kept`` is the winning taps if there are any, and otherwise x and y."""
    if isinstance(device, Gpu):
        return cudnn.max_pool_gradient(device, gy, window, *kept)
    (images,), (winners,) = dense(gy), kept
    if winners.shape[2] * images.itemsize != device.vector_bytes:
        raise Refusal("the gradient has another type than the result")
    gx = sweep(device, _map(window).transposed(), Kind.MAXIMUM_GRADIENT, images, winners)
    return gx.astype(gy.dtype, copy=False)


def reference(x: Array, gy: Array, window: Window) -> tuple[Array, Array]:
    """The result and the gradient, where a plane's values are distinct."""
    _, (rows, columns), kernel, (sy, sx), (ph, pw) = window
    margins = [(0, 0), (0, 0), (ph, ph + sy), (pw, pw + sx)]
    views = sliding_window_view(numpy.pad(x, margins, constant_values=-numpy.inf), kernel, (2, 3))
    y = views[:, :, : rows * sy : sy, : columns * sx : sx].max((4, 5))
    return y, ((x[..., None, None] == y[:, :, None, None]) * gy[:, :, None, None]).sum((4, 5))


def _pairs(device: Device, xp: Any) -> Pairs:
    """The last windows reach past the padding, as under ``cover_all``."""
    window = Window(plane=(6, 8), out=(4, 4), kernel=(3, 3), stride=(2, 2), pad=(1, 0))
    x, gy = made_up(2, 3, *window.plane), made_up(2, 3, *window.out)
    right, (x, gy) = reference(x, gy, window), map(xp.asarray, (x, gy))
    y, winners = max_pool(device, x, window)
    gx = max_pool_gradient(device, gy, window, *((x, y) if winners is None else (winners,)))
    return zip((y, gx), right, strict=True)


CHECK = Check("max pooling", _pairs, has_cudnn=True)
