"""The public functions. Each takes the arguments of its namesake in ``chainer.functions``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import chainer

from chainer_ub.functions._nodes import (
    Convolution2DFunction,
    ConvolutionND,
    Deconvolution2DFunction,
    DeconvolutionND,
    LayerNode,
)

_Input = Any  # A Variable or an array.
_PerAxis = int | Sequence[int]


def _apply(node: LayerNode, x: _Input, W: _Input, b: _Input) -> chainer.Variable:
    node.check_options()
    return node.apply((x, W) if b is None else (x, W, b))[0]


def convolution_2d(
    x: _Input,
    W: _Input,
    b: _Input = None,
    stride: _PerAxis = 1,
    pad: _PerAxis = 0,
    cover_all: bool = False,
    **kwargs: Any,
) -> chainer.Variable:
    """:func:`chainer.functions.convolution_2d`, with its keywords ``dilate`` and ``groups``.

    ``x`` is (images, in, height, width), ``W`` is (out, in / groups, kh, kw) and ``b`` is (out,).

    >>> import numpy
    >>> x, W = numpy.ones((8, 3, 32, 32), "f"), numpy.ones((16, 3, 3, 3), "f")
    >>> convolution_2d(x, W, stride=2, pad=1).shape
    (8, 16, 16, 16)
    """
    return _apply(Convolution2DFunction(stride, pad, cover_all, **kwargs), x, W, b)


def deconvolution_2d(
    x: _Input,
    W: _Input,
    b: _Input = None,
    stride: _PerAxis = 1,
    pad: _PerAxis = 0,
    outsize: Sequence[int | None] | None = None,
    **kwargs: Any,
) -> chainer.Variable:
    """:func:`chainer.functions.deconvolution_2d`, with its keywords ``dilate`` and ``groups``.

    ``x`` is (images, in, height, width), ``W`` is (in, out / groups, kh, kw) and ``b`` is (out,).

    >>> import numpy
    >>> x, W = numpy.ones((8, 16, 7, 7), "f"), numpy.ones((16, 3, 4, 4), "f")
    >>> deconvolution_2d(x, W, stride=2, pad=1).shape
    (8, 3, 14, 14)
    """
    return _apply(Deconvolution2DFunction(stride, pad, outsize, **kwargs), x, W, b)


def dilated_convolution_2d(
    x: _Input,
    W: _Input,
    b: _Input = None,
    stride: _PerAxis = 1,
    pad: _PerAxis = 0,
    dilate: _PerAxis = 1,
    cover_all: bool = False,
) -> chainer.Variable:
    """:func:`chainer.functions.dilated_convolution_2d`. The shapes are a convolution's."""
    return convolution_2d(x, W, b, stride, pad, cover_all, dilate=dilate)


def depthwise_convolution_2d(
    x: _Input, W: _Input, b: _Input = None, stride: _PerAxis = 1, pad: _PerAxis = 0
) -> chainer.Variable:
    """:func:`chainer.functions.depthwise_convolution_2d`.

    ``W`` is (multiplier, in, kh, kw). Input channel ``c`` makes the ``multiplier`` output channels
    from ``c * multiplier`` on.
    """
    multiplier, channels, *kernel = W.shape
    by_channel = chainer.functions.swapaxes(W, 0, 1).reshape(channels * multiplier, 1, *kernel)
    return convolution_2d(x, by_channel, b, stride, pad, groups=channels)


def _with_axes(x: _Input, count: int) -> _Input:
    if len(x.shape[2:]) != count:
        raise ValueError(
            f"x must be (images, channels) and {count} more {'axes' if count > 1 else 'axis'}, "
            f"but it is {x.shape}"
        )
    return x


def convolution_nd(
    x: _Input,
    W: _Input,
    b: _Input = None,
    stride: _PerAxis = 1,
    pad: _PerAxis = 0,
    cover_all: bool = False,
    dilate: _PerAxis = 1,
    groups: int = 1,
) -> chainer.Variable:
    """:func:`chainer.functions.convolution_nd`.

    ``W`` is (out, in / groups, k1, k2, ...). With more than three axes, Chainer's own code runs.

    >>> import numpy
    >>> x, W = numpy.ones((2, 3, 8, 8, 8), "f"), numpy.ones((16, 3, 3, 3, 3), "f")
    >>> convolution_nd(x, W, stride=2, pad=1).shape
    (2, 16, 4, 4, 4)
    """
    node = ConvolutionND(len(x.shape[2:]), stride, pad, cover_all, dilate, groups)
    return _apply(node, x, W, b)


def convolution_1d(
    x: _Input,
    W: _Input,
    b: _Input = None,
    stride: _PerAxis = 1,
    pad: _PerAxis = 0,
    cover_all: bool = False,
    dilate: _PerAxis = 1,
    groups: int = 1,
) -> chainer.Variable:
    """:func:`chainer.functions.convolution_1d`. ``x`` is (images, in, length)."""
    return convolution_nd(_with_axes(x, 1), W, b, stride, pad, cover_all, dilate, groups)


def convolution_3d(
    x: _Input,
    W: _Input,
    b: _Input = None,
    stride: _PerAxis = 1,
    pad: _PerAxis = 0,
    cover_all: bool = False,
    dilate: _PerAxis = 1,
    groups: int = 1,
) -> chainer.Variable:
    """:func:`chainer.functions.convolution_3d`. ``x`` is (images, in, depth, height, width)."""
    return convolution_nd(_with_axes(x, 3), W, b, stride, pad, cover_all, dilate, groups)


def deconvolution_nd(
    x: _Input,
    W: _Input,
    b: _Input = None,
    stride: _PerAxis = 1,
    pad: _PerAxis = 0,
    outsize: Sequence[int] | None = None,
    dilate: _PerAxis = 1,
    groups: int = 1,
) -> chainer.Variable:
    """:func:`chainer.functions.deconvolution_nd`.

    ``W`` is (in, out / groups, k1, k2, ...). With more than three axes, Chainer's own code runs.
    """
    node = DeconvolutionND(len(x.shape[2:]), stride, pad, outsize, dilate, groups)
    return _apply(node, x, W, b)


def deconvolution_1d(
    x: _Input,
    W: _Input,
    b: _Input = None,
    stride: _PerAxis = 1,
    pad: _PerAxis = 0,
    outsize: Sequence[int] | None = None,
    dilate: _PerAxis = 1,
    groups: int = 1,
) -> chainer.Variable:
    """:func:`chainer.functions.deconvolution_1d`. ``x`` is (images, in, length)."""
    return deconvolution_nd(_with_axes(x, 1), W, b, stride, pad, outsize, dilate, groups)


def deconvolution_3d(
    x: _Input,
    W: _Input,
    b: _Input = None,
    stride: _PerAxis = 1,
    pad: _PerAxis = 0,
    outsize: Sequence[int] | None = None,
    dilate: _PerAxis = 1,
    groups: int = 1,
) -> chainer.Variable:
    """:func:`chainer.functions.deconvolution_3d`. ``x`` is (images, in, depth, height, width)."""
    return deconvolution_nd(_with_axes(x, 3), W, b, stride, pad, outsize, dilate, groups)
