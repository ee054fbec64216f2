"""Chainer's functions for convolutional networks, as planned micro-batches and fused passes."""

from chainer_ub.functions._convolution import (
    convolution_1d,
    convolution_2d,
    convolution_3d,
    convolution_nd,
    deconvolution_1d,
    deconvolution_2d,
    deconvolution_3d,
    deconvolution_nd,
    depthwise_convolution_2d,
    dilated_convolution_2d,
)
from chainer_ub.functions._elementwise import relu
from chainer_ub.functions._normalization import batch_normalization
from chainer_ub.functions._pooling import max_pooling_2d

__all__ = [
    "batch_normalization",
    "convolution_1d",
    "convolution_2d",
    "convolution_3d",
    "convolution_nd",
    "deconvolution_1d",
    "deconvolution_2d",
    "deconvolution_3d",
    "deconvolution_nd",
    "depthwise_convolution_2d",
    "dilated_convolution_2d",
    "max_pooling_2d",
    "relu",
]
