"""Each link replaces only ``forward``, so parameters and snapshots are Chainer's own."""

from __future__ import annotations

from typing import Any

import chainer
import chainer.links as L

from chainer_ub import functions
from chainer_ub._chainer.layers import initialize_weights
from chainer_ub.functions._context import running

_AXES = {1: "length", 2: "height, width", 3: "depth, height, width"}


def _forward(
    link: chainer.Link, function: Any, x: Any, axes: int = 2, **options: Any
) -> chainer.Variable:
    if link.W.raw_array is None:
        if x.ndim != 2 + axes:  # Before a wrong channel count is made permanent.
            names = _AXES.get(axes, f"{axes} more axes")
            raise ValueError(f"x must be (images, channels, {names}), but it is {x.shape}")
        initialize_weights(link, x.shape[1])
    with running(link):
        return function(x, link.W, link.b, link.stride, link.pad, **options)


class Convolution2D(L.Convolution2D):
    """:class:`chainer.links.Convolution2D`, run as planned micro-batches.

    >>> import numpy
    >>> Convolution2D(None, 16, ksize=3, pad=1)(numpy.ones((8, 3, 32, 32), "f")).shape
    (8, 16, 32, 32)
    """

    def forward(self, x: Any) -> chainer.Variable:
        options = {"dilate": self.dilate, "groups": self.groups, "cudnn_fast": self.cudnn_fast}
        return _forward(self, functions.convolution_2d, x, **options)


class Deconvolution2D(L.Deconvolution2D):
    """:class:`chainer.links.Deconvolution2D`, run as planned micro-batches."""

    def forward(self, x: Any) -> chainer.Variable:
        options = {"outsize": self.outsize, "dilate": self.dilate, "groups": self.groups}
        return _forward(self, functions.deconvolution_2d, x, **options)


class DilatedConvolution2D(L.DilatedConvolution2D):
    """:class:`chainer.links.DilatedConvolution2D`, run as planned micro-batches."""

    def forward(self, x: Any) -> chainer.Variable:
        return _forward(self, functions.dilated_convolution_2d, x, dilate=self.dilate)


class DepthwiseConvolution2D(L.DepthwiseConvolution2D):
    """:class:`chainer.links.DepthwiseConvolution2D`, run as planned micro-batches."""

    def forward(self, x: Any) -> chainer.Variable:
        return _forward(self, functions.depthwise_convolution_2d, x)


class ConvolutionND(L.ConvolutionND):
    """:class:`chainer.links.ConvolutionND`, run as planned micro-batches up to three axes."""

    def forward(self, x: Any) -> chainer.Variable:
        options = {"cover_all": self.cover_all, "dilate": self.dilate, "groups": self.groups}
        return _forward(self, functions.convolution_nd, x, len(self.ksize), **options)


class Convolution1D(L.Convolution1D, ConvolutionND):
    """:class:`chainer.links.Convolution1D`, run as planned micro-batches."""


class Convolution3D(L.Convolution3D, ConvolutionND):
    """:class:`chainer.links.Convolution3D`, run as planned micro-batches."""


class DeconvolutionND(L.DeconvolutionND):
    """:class:`chainer.links.DeconvolutionND`, run as planned micro-batches up to three axes."""

    def forward(self, x: Any) -> chainer.Variable:
        options = {"outsize": self.outsize, "dilate": self.dilate, "groups": self.groups}
        return _forward(self, functions.deconvolution_nd, x, len(self.ksize), **options)


class Deconvolution1D(L.Deconvolution1D, DeconvolutionND):
    """:class:`chainer.links.Deconvolution1D`, run as planned micro-batches."""


class Deconvolution3D(L.Deconvolution3D, DeconvolutionND):
    """:class:`chainer.links.Deconvolution3D`, run as planned micro-batches."""


CONVOLUTIONS: dict[type, type] = {
    L.Convolution2D: Convolution2D,
    L.Deconvolution2D: Deconvolution2D,
    L.DilatedConvolution2D: DilatedConvolution2D,
    L.DepthwiseConvolution2D: DepthwiseConvolution2D,
    L.ConvolutionND: ConvolutionND,
    L.DeconvolutionND: DeconvolutionND,
}
"""Chainer's links that have a ``forward`` of their own, and ours for each."""
SHORTHANDS: dict[type, type] = {
    L.Convolution1D: Convolution1D,
    L.Convolution3D: Convolution3D,
    L.Deconvolution1D: Deconvolution1D,
    L.Deconvolution3D: Deconvolution3D,
}
