"""Softmax along any axis, its logarithm, and its cross entropy with labels along axis 1."""

from __future__ import annotations

import functools
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy

from chainer_ub._arrays import Array, Shape
from chainer_ub.native.errors import Refusal
from chainer_ub.native.kernels import Kernels, structs
from chainer_ub.ops.base import Check, Pairs, made_up
from chainer_ub.ops.elementwise import alike

_Shape: Any = structs(Path(__file__).with_suffix(".h"))["SoftmaxShape"]


@functools.lru_cache(maxsize=1024)
def _job(shape: Shape, axis: int, *options: int) -> Any:
    if not -len(shape) <= axis < len(shape):
        raise Refusal("there is no such axis")
    axis %= len(shape)
    return _Shape(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]), *options)


def softmax(kernels: Kernels, x: Array, axis: int, is_log: bool) -> Array:
    job, (x,) = _job(x.shape, axis, is_log), alike(x)
    y = numpy.empty(x.shape, x.dtype)
    kernels.run("softmax", job, x, y)
    return y


def softmax_gradient(kernels: Kernels, y: Array, gy: Array, axis: int, is_log: bool) -> Array:
    if y.shape != gy.shape:
        raise Refusal("the gradient has another shape")
    gx = numpy.empty(y.shape, y.dtype)
    kernels.run("softmax_gradient", _job(y.shape, axis, is_log), *alike(y, gy), gx)
    return gx


class Labelling(NamedTuple):
    """What the loss keeps for its gradient, which finds the softmax again instead of storing it."""

    labels: Array
    ignored: int
    weights: Array | None
    log_sums: Array
    used: int
    """How many labels are not ignored."""


def softmax_loss(
    kernels: Kernels, x: Array, t: Array, ignored: int, weights: Array | None
) -> tuple[Array, Labelling]:
    """Each position's loss."""
    if type(t) is not numpy.ndarray or t.dtype.kind != "i":
        raise Refusal("the targets are not labels")
    if x.ndim < 2 or t.shape != (len(x), *x.shape[2:]) or not abs(ignored) < 2**63:
        raise Refusal("the labels do not fit the scores")
    (x,), labels = alike(x), t.astype(numpy.int64, order="C")
    if weights is not None:
        if type(weights) is not numpy.ndarray or weights.shape != x.shape[1:2]:
            raise Refusal("the weights do not fit the scores")
        weights = weights.astype(x.dtype)
    is_used = labels != ignored
    if numpy.count_nonzero(is_used & (labels.view(numpy.uint64) >= x.shape[1])):
        raise Refusal("a label is out of range")
    losses, log_sums = numpy.empty(t.shape, x.dtype), numpy.empty((2, t.size), x.dtype)
    job = _job(x.shape, 1, True, ignored)
    kernels.run("softmax_loss", job, x, labels, weights, log_sums, losses)
    return losses, Labelling(labels, ignored, weights, log_sums, int(numpy.count_nonzero(is_used)))


def softmax_loss_gradient(kernels: Kernels, x: Array, kept: Labelling, gy: Array) -> Array:
    """``gy`` has a value for each position, or one for all."""
    labels, ignored, weights, log_sums, _ = kept
    if gy.shape not in ((), labels.shape):
        raise Refusal("the gradient has another shape")
    job, gx = _job(x.shape, 1, True, ignored, not gy.ndim), numpy.empty(x.shape, x.dtype)
    x, gy, log_sums = alike(x, gy, log_sums)
    kernels.run("softmax_loss_gradient", job, x, labels, weights, log_sums, gy, gx)
    return gx


def best_class(kernels: Kernels, x: Array) -> Array:
    """``x.argmax(1)``."""
    job = _job(x.shape, 1)
    if job.inner == 1:
        raise Refusal("NumPy is as fast along the last axis")
    labels = numpy.empty((len(x), *x.shape[2:]), numpy.int64)
    kernels.run("best_class", job, *alike(x), labels)
    return labels


def reference(x: Array, gy: Array, t: Array) -> list[Array]:
    """Along axis 1: softmax, its logarithm and the loss, each followed by its gradient."""
    log_y = x - numpy.log(numpy.exp(x).sum(1, keepdims=True))
    y, is_label = numpy.exp(log_y), t[:, None] == numpy.arange(x.shape[1])[:, None]
    results = [y, y * (gy - (y * gy).sum(1, keepdims=True))]
    results += [log_y, gy - y * gy.sum(1, keepdims=True)]
    return [*results, -(log_y * is_label).sum(1), (y - is_label) * gy[:, :1]]


def _pairs(kernels: Kernels, xp: Any) -> Pairs:
    for inner in (1, 20):
        x, gy = made_up(2, 3, 21, inner)
        t, found = gy.argmax(1), []
        for is_log in (False, True):
            y = softmax(kernels, x, 1, is_log)
            found += [y, softmax_gradient(kernels, y, gy, 1, is_log)]
        losses, kept = softmax_loss(kernels, x, t, -1, None)
        found += [losses, softmax_loss_gradient(kernels, x, kept, gy[:, 0])]
        yield from zip(found, reference(x, gy, t), strict=True)
    yield best_class(kernels, gy), t


CHECK = Check("softmax", _pairs)
