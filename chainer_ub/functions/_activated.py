"""Batch normalization and the activation after it, as one pass each way.

The normalization computes the activation that followed it last time, and defers its own output.
That activation's node takes the result, and defers its gradient in turn. Whatever else reads either
variable gets the array, computed then, and the layer is not fused again.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import chainer
from chainer.functions.activation import clipped_relu, leaky_relu, relu
from chainer.functions.math import clip

from chainer_ub._arrays import Array, Shape
from chainer_ub._chainer.deferred import Deferred
from chainer_ub._chainer.layers import QuickChecks
from chainer_ub._chainer.quick import variable_of
from chainer_ub.functions._context import recycling
from chainer_ub.functions._fused import kernels_for
from chainer_ub.ops.normalization import RELU, Activation, Normalized


class Habit:
    """What follows one layer: an activation, or None once something else has."""

    activation: Activation | None = RELU


class Output(Deferred):
    """A normalization's. ``activated`` is the habit's result, until a node has taken it."""

    def __init__(self, normalized: Normalized, shape: Shape, habit: Habit, activated: Array):
        super().__init__(shape, activated.dtype)
        self.normalized, self.habit = normalized, habit
        self.activation, self.activated = habit.activation, activated

    def again(self, activation: Activation | None) -> Array:
        with recycling(x := self.normalized.x):
            return self.normalized.again(kernels_for(x), activation).reshape(self.shape)

    def compute(self) -> Array:
        self.habit.activation = self.activated = None
        return self.again(None)

    def serves(self, node: chainer.FunctionNode) -> bool:
        ours = _follower_for(node.__class__)
        if not (ours and self.activated is not None and (activation := ours.activation_of(node))):
            return False
        node.__class__, node.activation = ours, activation
        return True

    def take(self, activation: Activation) -> Array:
        activated, self.activated = self.activated, None
        if activation == self.activation:
            return activated.reshape(self.shape)
        del activated
        self.habit.activation = activation
        return self.again(activation)


class Gradient(Deferred):
    """Of a normalization's output: ``gz``, which is that of the activation's, times its slope."""

    def __init__(self, follower: _Follower, gz: Array) -> None:
        super().__init__(gz.shape, gz.dtype)
        self.follower, self.gz = follower, gz

    def compute(self) -> Array:
        return self.gz * self.follower.slopes()


class _Follower(QuickChecks):
    activation: Activation

    @staticmethod
    def activation_of(node: Any) -> Activation | None:
        raise NotImplementedError

    def forward(self, inputs: Sequence[Output]) -> tuple[Array]:
        self.normalized, self.shape = inputs[0].normalized, inputs[0].shape
        return (inputs[0].take(self.activation),)

    def slopes(self) -> Array:
        y = self.normalized.again(kernels_for(self.normalized.x), None)
        return self.activation.slopes(y).reshape(self.shape)

    def backward(self, indexes: Sequence[int], grads: Sequence[chainer.Variable]) -> Any:
        if chainer.config.enable_backprop:
            return (grads[0] * self.slopes(),)
        return (variable_of(Gradient(self, grads[0].array), True),)


def _are_plain(*numbers: Any) -> bool:
    return all(type(each) in (int, float) and abs(each) < 1e30 for each in numbers)


class ReLU(_Follower, relu.ReLU):
    @staticmethod
    def activation_of(node: Any) -> Activation:
        return RELU


class LeakyReLU(_Follower, leaky_relu.LeakyReLU):
    @staticmethod
    def activation_of(node: Any) -> Activation | None:
        return Activation(-math.inf, math.inf, node.slope) if _are_plain(node.slope) else None


class ClippedReLU(_Follower, clipped_relu.ClippedReLU):
    @staticmethod
    def activation_of(node: Any) -> Activation | None:
        return Activation(0, node.cap) if _are_plain(node.cap) else None


class Clip(_Follower, clip.Clip):
    @staticmethod
    def activation_of(node: Any) -> Activation | None:
        bounds = node.x_min, node.x_max
        return Activation(*bounds, is_closed=True) if _are_plain(*bounds) else None


@functools.lru_cache(maxsize=1024)
def _follower_for(node: type) -> type[_Follower] | None:
    """For Chainer's class, or the one that ``patch`` has put before it."""
    stock = node.__bases__[-1] if node.__module__.startswith("chainer_ub.") else node
    return next((each for each in _Follower.__subclasses__() if each.__bases__[-1] is stock), None)
