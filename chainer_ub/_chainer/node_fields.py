"""What our activations, sums and losses need of the insides of Chainer's nodes."""

from __future__ import annotations

import chainer
import numpy

from chainer_ub._arrays import Array, Shape

NOT_BY_CUDNN = {"_use_cudnn": False}
"""What an activation's own forward would note for its backward."""


def target_shape(sum_to: chainer.FunctionNode) -> Shape:
    return tuple(sum_to._shape)


def record_log_softmax(node: chainer.FunctionNode, x: Array) -> None:
    """For Chainer's derivatives."""
    node._x_xp, node._x_shape, node._x_dtype = numpy, x.shape, x.dtype


def record_mean_factor(softmax_cross_entropy: chainer.FunctionNode, factor: float) -> None:
    softmax_cross_entropy._coeff = factor


def mean_factor(softmax_cross_entropy: chainer.FunctionNode) -> float | None:
    """None if the losses are not reduced."""
    return softmax_cross_entropy._coeff
