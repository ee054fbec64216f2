"""Chainer's convolution links, run as planned micro-batches."""

from chainer_ub.links._convolution import (
    Convolution2D,
    Deconvolution2D,
    DepthwiseConvolution2D,
    DilatedConvolution2D,
)

__all__ = ["Convolution2D", "Deconvolution2D", "DepthwiseConvolution2D", "DilatedConvolution2D"]
