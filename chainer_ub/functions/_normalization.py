"""Batch normalization. Chainer's nodes keep the checks and the second derivatives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import chainer
import numpy
from chainer.functions.normalization import batch_normalization as stock
from chainer.utils import argument

from chainer_ub._arrays import Array
from chainer_ub._chainer.deferred import deferred_in
from chainer_ub._chainer.layers import QuickChecks, is_layers_output, normalize_by, settle_axes
from chainer_ub._chainer.quick import variable_of
from chainer_ub.functions._activated import Gradient, Habit, Output
from chainer_ub.functions._checks import on_one_device
from chainer_ub.functions._context import is_unobserved, recycling
from chainer_ub.functions._fused import FusedNode, Op, device_for, kernels_for
from chainer_ub.native.errors import Refusal
from chainer_ub.ops.base import KERNEL_TYPES
from chainer_ub.ops.normalization import (
    CHECK,
    Normalized,
    normalize,
    normalize_fixed,
    normalize_gradient,
)


def _folded(x: Array, expander: Sequence[slice | None], *vectors: Array) -> list[Array]:
    """``x`` as (outer, channels, inner), and the vectors flat."""
    keys = [axis for axis, part in enumerate(expander) if part is not None]
    if not (x.size and keys) or keys[-1] - keys[0] >= len(keys):
        raise Refusal("the normalized axes are not next to each other")
    shape = x.shape[keys[0] : keys[-1] + 1]
    if any(vector.shape != shape for vector in vectors):  # Chainer's checks can be turned off.
        raise Refusal("the parameters would be broadcast")
    if not on_one_device((x, *vectors)):
        raise Refusal("the parameters are on another GPU")
    folded = x.reshape(math.prod(x.shape[: keys[0]]), math.prod(shape), -1)
    return [folded, *(vector.reshape(-1) for vector in vectors)]


def _needs_no_copy(x: Array, gamma: Array) -> bool:
    return type(x) is numpy.ndarray and x.flags.carray and x.dtype == gamma.dtype in KERNEL_TYPES


def _gradients(
    x: Array, gy: Array, expander: Any, given: Sequence[Array], eps: float, fixed: bool
) -> tuple[Array, Array, Array]:
    """Of x, gamma and beta. ``given`` is gamma, the mean and inv_std."""
    images, *vectors = _folded(x, expander, *given)
    gy, gamma = gy.reshape(images.shape), given[0]
    gx, *sums = normalize_gradient(device_for(x, CHECK), images, gy, vectors, eps, fixed)
    ggamma, gbeta = (each.astype(gamma.dtype, copy=False).reshape(gamma.shape) for each in sums)
    return gx.reshape(x.shape), ggamma, gbeta


class _Fused(stock.GeneralBatchNormalizationImpl):
    """The arithmetic that Chainer's node and its gradient call. Theirs runs what is refused."""

    def __init__(self, habit: Habit | None) -> None:
        self.habit = habit
        self.found: Normalized | None = None
        """Set if a CPU kernel took the arrays as they were."""

    def forward(self, **given: Any) -> tuple[Any, ...]:
        x, gamma, decay = given["x"], given["gamma"], given["decay"]
        activation = habit.activation if (habit := self.habit) else None
        try:
            images, scale, shift = _folded(x, given["expander"], gamma, given["beta"])
            with recycling(x):
                y, found = normalize(
                    device_for(x, CHECK), images, scale, shift, given["eps"], activation
                )
        except Refusal:
            return tuple(super().forward(**given))
        if _needs_no_copy(x, gamma):
            self.found = found
        mean, var, inv_std = [each.reshape(gamma.shape) for each in found[1:4]]
        running_mean, running_var = given["running_mean"], given["running_var"]
        if running_mean is not None:
            count = x.size // gamma.size
            running_mean *= decay
            running_mean += (1 - decay) * mean
            running_var *= decay
            running_var += (1 - decay) * count / max(count - 1, 1) * var
        kept = mean, var, inv_std
        if x.itemsize == gamma.itemsize == 2:  # The second derivatives mix them with x.
            kept = tuple(each.astype(x.dtype) for each in kept)
        y = Output(found, x.shape, habit, y) if habit and activation else y.reshape(x.shape)
        return y, given["x_layout"], running_mean, running_var, *kept, None

    def backward(self, *arguments: Any) -> tuple[Any, ...]:
        _, gamma, gy, x, layout, _, expander, mean, inv_std, eps, _, _ = arguments
        try:
            with recycling(x):
                gx, ggamma, gbeta = _gradients(x, gy, expander, (gamma, mean, inv_std), eps, False)
        except Refusal:
            return tuple(super().backward(*arguments))
        return gx, layout, ggamma, gbeta


class BatchNormalization(QuickChecks, stock.BatchNormalization):
    makes_its_output = defers = True
    habit: Habit | None = None

    def prepare_to_defer(self, inputs: Sequence[chainer.Variable]) -> None:
        x, gamma, _ = inputs
        is_learnt = isinstance(gamma, chainer.Parameter)
        if is_learnt and is_layers_output(x) and _needs_no_copy(x.array, gamma.array):
            self.habit = vars(gamma.node).setdefault("ub_habit", Habit())

    def checked_options(self) -> Any:
        return self.axis and tuple(self.axis)

    def forward(self, inputs: Sequence[Array]) -> Any:
        # Each node gets its own, since Chainer's code keeps the batch's size in it for backward.
        self.fused = fused = _Fused(self.habit)
        normalize_by(self, lambda node, inputs: fused)
        return super().forward(inputs)

    def backward(self, indexes: Sequence[int], grads: Sequence[chainer.Variable]) -> Any:
        if (found := self.fused.found) is None or not is_unobserved():
            return super().backward(indexes, grads)
        x, gamma, gy = self.kept_input(0), self.kept_input(1), deferred_in(grads[0])
        if isinstance(gy, Gradient) and gy.follower.normalized is found:
            gy, activation = gy.gz, gy.follower.activation
        else:
            gy, activation = grads[0].array, None
        vectors = gamma.reshape(-1), found.mean, found.inv_std, found.scale, found.shift
        arrays = x.reshape(found.x.shape), gy.reshape(found.x.shape)
        with recycling(x):
            gx, *sums = normalize_gradient(
                kernels_for(x), *arrays, vectors, self.eps, False, activation
            )
        gradients = gx.reshape(x.shape), *(each.reshape(gamma.shape) for each in sums)
        return [variable_of(gradient, True) for gradient in gradients]


class FixedBatchNormalization(FusedNode, stock.FixedBatchNormalization):
    checked_options = BatchNormalization.checked_options

    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        x, *vectors = inputs
        settle_axes(self, x, vectors[0])
        images, *vectors = _folded(x, self.expander, *vectors)
        self.retain_inputs((0, 1, 3, 4))
        return (normalize_fixed(device_for(x, CHECK), images, vectors, self.eps).reshape(x.shape),)

    def backward(self, indexes: Sequence[int], grads: Sequence[chainer.Variable]) -> Any:
        node = FixedBatchNormalizationGrad(self.eps, self.expander, self.axis, None, None)
        return node.apply((*self.get_retained_inputs(), *grads))


class FixedBatchNormalizationGrad(FusedNode, stock.FixedBatchNormalizationGrad):
    def fused(self, inputs: Sequence[Array]) -> Any:
        x, gamma, mean, var, gy = inputs
        self.inv_var = 1 / (var + var.dtype.type(self.eps))
        self.inv_std = self.inv_var**0.5
        given = gamma, mean, self.inv_std
        gx, ggamma, gbeta = _gradients(x, gy, self.expander, given, self.eps, True)
        self.gamma_over_std = gamma * self.inv_std
        self.retain_inputs((0, 1, 2, 4))
        self.retain_outputs((0, 1, 2, 3, 4))
        return gx, ggamma, gbeta, -self.gamma_over_std * gbeta, -self.inv_var * gamma * ggamma / 2


def batch_normalization(x: Any, gamma: Any, beta: Any, **kwargs: Any) -> chainer.Variable:
    """:func:`chainer.functions.batch_normalization`, in one fused pass each way.

    The keywords are ``eps``, ``running_mean``, ``running_var``, ``decay`` and ``axis``.

    >>> import numpy
    >>> x, gamma, beta = numpy.array([[1], [3]], "f"), numpy.ones(1, "f"), numpy.zeros(1, "f")
    >>> batch_normalization(x, gamma, beta, eps=0).array.ravel()
    array([-1.,  1.], dtype=float32)
    """
    options = argument.parse_kwargs(
        kwargs,
        *(("eps", 2e-5), ("running_mean", None), ("running_var", None)),
        *(("decay", 0.9), ("axis", None)),
        train="train argument is not supported anymore. Use chainer.using_config",
    )
    return BatchNormalization(*options).apply((x, gamma, beta))[0]


OPS = {
    "batch_normalization": Op([BatchNormalization], CHECK),
    "fixed_batch_normalization": Op([FixedBatchNormalization], CHECK),
}
