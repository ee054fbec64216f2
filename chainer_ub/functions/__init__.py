"""Chainer's convolution functions, run as planned micro-batches."""

from chainer_ub.functions._convolution import (
    convolution_2d,
    deconvolution_2d,
    depthwise_convolution_2d,
    dilated_convolution_2d,
)

__all__ = [
    "convolution_2d",
    "deconvolution_2d",
    "depthwise_convolution_2d",
    "dilated_convolution_2d",
]
