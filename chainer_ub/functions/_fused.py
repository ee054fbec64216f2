"""What the ops' nodes share. Each keeps the name of Chainer's, by which hooks know it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy
from chainer.backends import cuda

from chainer_ub._arrays import Array
from chainer_ub._chainer.layers import QuickChecks
from chainer_ub.functions._context import cudnn_mode, recycling
from chainer_ub.native import kernels
from chainer_ub.native.errors import Refusal
from chainer_ub.native.gpu import gpu_at
from chainer_ub.ops.base import Check, Device


class Op(NamedTuple):
    """A row of the table of ops."""

    nodes: list[type[QuickChecks]]
    """The last base of each is the node that it replaces."""
    check: Check | None
    """None for a convolution, whose algorithms the tuner checks."""


class FusedNode(QuickChecks):
    """Stands before one of Chainer's nodes, whose own forward runs whatever ``fused`` refuses."""

    fewest_values = 0
    """Below so many in the first input, Chainer's code has less to do before it starts."""
    refusal: str | None = None
    """Why the forward pass was left to Chainer, if it was."""

    def fused(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        raise NotImplementedError

    def forward(self, inputs: Sequence[Array]) -> Any:
        try:
            if inputs[0].size >= self.fewest_values:
                with recycling(inputs[0]):
                    return self.fused(inputs)
            self.refusal = "the input is small"
        except Refusal as reason:
            self.refusal = str(reason)  # Chainer's errors should not seem to follow from it.
        return super().forward(inputs)


def kernels_for(array: Array, multiplications: float | None = None) -> kernels.Kernels:
    """For so much work, which by default is one pass over the array."""
    if not (isinstance(array, numpy.ndarray) and (isa := kernels.instruction_set("ops"))):
        raise Refusal("there are no kernels for this array")
    work = multiplications or array.size * kernels.MULTIPLICATIONS_PER_VALUE
    return kernels.Kernels("ops", isa, kernels.threads_for(work))


def device_for(array: Array, check: Check) -> Device:
    """For an op that cuDNN also has."""
    if not isinstance(array, cuda.ndarray):
        return kernels_for(array)
    gpu = gpu_at(array.device.id, cudnn_mode())
    if not (gpu.cudnn and check.trusts(gpu)):
        raise Refusal("cuDNN is not in use")
    return gpu
