"""The common losses, and accuracy."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Sequence

import numpy
from chainer.functions.evaluation.accuracy import Accuracy as StockAccuracy
from chainer.functions.loss import mean_squared_error, sigmoid_cross_entropy, softmax_cross_entropy

from chainer_ub._arrays import Array
from chainer_ub._chainer.node_fields import mean_factor, record_mean_factor
from chainer_ub.functions._direct import DirectNode, formula, number
from chainer_ub.functions._fused import FusedNode, Op, kernels_for
from chainer_ub.native.errors import Refusal
from chainer_ub.ops import elementwise, softmax
from chainer_ub.ops.base import KERNEL_TYPES


class SoftmaxCrossEntropy(DirectNode, softmax_cross_entropy.SoftmaxCrossEntropy):
    """It keeps two numbers for each position, where Chainer's keeps the whole softmax."""

    labelling: softmax.Labelling | None = None

    @functools.cached_property
    def y(self) -> Array | None:
        """That softmax, for whoever asks."""
        if not (self.labelling and self.cache_score and self.inputs):
            return None
        x = self.kept_input(0)
        return softmax.softmax(kernels_for(x), x, 1, False)

    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        (x, t), self.labelling = inputs, None
        if not isinstance(self.ignore_label, numbers.Integral):
            raise Refusal("ignore_label is not a whole number")
        ignored = int(self.ignore_label)
        losses, kept = softmax.softmax_loss(kernels_for(x), x, t, ignored, self.class_weight)
        self.labelling = kept
        self.retain_inputs((0, 1))
        if self.reduce != "mean":
            return (losses,)
        factor = 1.0 / max(kept.used if self.normalize else len(x), 1)
        record_mean_factor(self, factor)
        return (numpy.array(losses.sum(dtype=numpy.float64) * factor, x.dtype),)

    def gradients(self, indexes: Sequence[int], gy: Array) -> Sequence[Array | None]:
        if self.labelling is None:
            raise Refusal("Chainer ran the forward pass")
        x, factor = self.kept_input(0), mean_factor(self)
        scaled = gy if factor is None else numpy.array(gy * factor, gy.dtype)
        return softmax.softmax_loss_gradient(kernels_for(x), x, self.labelling, scaled), None

    def recorded_backward(self, indexes: Sequence[int], grads: Sequence[Array]) -> Array:
        if self.labelling:
            self.y = None  # A static graph would go on using this step's.
        return super().recorded_backward(indexes, grads)


class SigmoidCrossEntropy(DirectNode, sigmoid_cross_entropy.SigmoidCrossEntropy):
    def targets(self, x: Array, t: Array) -> Array:
        if not x.ndim or x.shape != t.shape or x.dtype not in KERNEL_TYPES:
            raise Refusal("the scores are not an array of float32 or float64, shaped as the labels")
        return t.astype(x.dtype)

    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        x, t = inputs
        kernels_for(x)  # Refuses a GPU's arrays before any is copied.
        arrays, constants = (x, self.targets(x, t)), (number(self.ignore_label),)
        self.ignore_mask = t != self.ignore_label
        self.retain_inputs((0, 1))
        if self.reduce != "mean":
            return (formula("sigmoid_loss", *arrays, constants=constants),)
        self.count = max(
            1, int(numpy.count_nonzero(self.ignore_mask)) if self.normalize else len(x)
        )
        return (
            formula("sigmoid_loss", *arrays, constants=constants, sum_to=(), divisor=self.count),
        )

    def gradients(self, indexes: Sequence[int], gy: Array) -> Sequence[Array | None]:
        x, constants = self.kept_input(0), (number(self.ignore_label), 1 / (self.count or 1))
        t = self.targets(x, self.kept_input(1))
        return formula("sigmoid_loss_gradient", x, t, gy, constants=constants), None


class MeanSquaredError(DirectNode, mean_squared_error.MeanSquaredError):
    fewest_values = 2**13

    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        a, b = inputs
        if a.shape != b.shape:
            raise Refusal("the shapes differ")
        self.retain_inputs((0, 1))
        return (formula("squared_error", a, b, sum_to=(), divisor=a.size),)

    def gradients(self, indexes: Sequence[int], gy: Array) -> Sequence[Array]:
        a, b = self.kept_input(0), self.kept_input(1)
        if a.shape != b.shape or not a.size:
            raise Refusal("the shapes differ, or are empty")
        factors = [(-2 if index else 2) / a.size for index in indexes]
        return [formula("squared_error_gradient", a, b, gy, constants=(p,)) for p in factors]


class Accuracy(FusedNode, StockAccuracy):
    fewest_values = 2**12

    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        x, t = inputs
        if x.ndim < 2 or t.shape != (len(x), *x.shape[2:]):
            raise Refusal("the labels do not fit the scores")
        is_right, total = softmax.best_class(kernels_for(x), x) == t, t.size
        if self.ignore_label is not None:
            is_used = t != self.ignore_label
            is_right, total = is_right & is_used, numpy.count_nonzero(is_used)
        return (numpy.array(numpy.count_nonzero(is_right) / max(total, 1), x.dtype),)


OPS = {
    "softmax_cross_entropy": Op([SoftmaxCrossEntropy], softmax.CHECK),
    "sigmoid_cross_entropy": Op([SigmoidCrossEntropy], elementwise.CHECK),
    "mean_squared_error": Op([MeanSquaredError], elementwise.CHECK),
    "accuracy": Op([Accuracy], softmax.CHECK),
}
