"""Batch normalization of ``x`` as (outer, channels, inner). A vector has one value a channel.

Inputs may have any floating type and strides. Images keep their type; statistics and their
gradients are at least float32.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy

from chainer_ub._arrays import Array, Shape
from chainer_ub.native.gpu import Gpu
from chainer_ub.native.kernels import TASKS_PER_THREAD, Kernels, structs
from chainer_ub.ops import cudnn
from chainer_ub.ops.base import Check, Device, Pairs, dense, made_up

_MOST_COLUMNS, _SHORTEST_ROW = 512, 16  # As in normalization.h.
_STRUCTS: Any = structs(Path(__file__).with_suffix(".h"))


class Activation(NamedTuple):
    """ReLU or one of its kin: clipped to a range, or else leaky."""

    low: float
    high: float
    leak: float | None = None
    is_closed: bool = False
    """Whether the gradient passes at the ends of the range too."""

    def passing(self, dtype: Any) -> Array:
        """The least and the greatest value whose gradient passes."""
        ends = numpy.array([self.low if self.leak is None else 0, self.high], dtype)
        inward = numpy.where(numpy.isinf(ends), ends, numpy.nextafter(ends, ends[::-1]))
        return ends if self.is_closed else inward

    def slopes(self, y: Array) -> Array:
        first, last = self.passing(y.dtype)
        if self.leak is None:
            return ((first <= y) & (y <= last)).astype(y.dtype)
        return numpy.where(y < first, y.dtype.type(self.leak), y.dtype.type(1))


RELU = Activation(0, math.inf)


@functools.lru_cache(maxsize=1024)
def _job(
    shape: Shape,
    dtype: Any,
    threads: int,
    eps: float,
    fixed: bool,
    activation: Activation | None = None,
    gy_pitch: int = 0,
) -> Any:
    _, channels, inner = shape
    run = math.ceil(channels / (threads * TASKS_PER_THREAD))
    if inner < _SHORTEST_ROW:  # Whole vectors of columns.
        run = 16 * min(_MOST_COLUMNS // (16 * inner), math.ceil(channels / (16 * threads)))
    job = _STRUCTS["Normalization"](*shape, run, gy_pitch, fixed, activation is not None, eps)
    if activation is not None:
        low, high, leak, _ = activation
        job.activation = _STRUCTS["Activation"](
            1 if leak is None else leak,
            *(low, high, *activation.passing(dtype), leak or 0),
            leak is not None,
        )
    return job


class Normalized(NamedTuple):
    """What a forward pass read and found. On a CPU, y is ``(x - mean) * scale + shift``."""

    x: Array
    mean: Array
    var: Array
    """Without Bessel's correction."""
    inv_std: Array
    scale: Array = None
    shift: Array = None

    def again(self, kernels: Kernels, activation: Activation | None) -> Array:
        x, mean, var, inv_std, scale, shift = self
        y, job = numpy.empty_like(x), _job(x.shape, x.dtype, kernels.threads, 0, True, activation)
        kernels.run("normalize", job, x, y, None, shift, mean, var, inv_std, scale)
        return y


def normalize(
    device: Device,
    x: Array,
    gamma: Array,
    beta: Array,
    eps: float,
    activation: Activation | None = None,
) -> tuple[Array, Normalized]:
    """An activation needs a CPU, and an ``x`` that the kernel takes as it is."""
    if isinstance(device, Gpu):
        y, *statistics = cudnn.normalize(device, x, gamma, beta, eps)
        return y, Normalized(x, *statistics)
    images, gamma, beta = dense(x, gamma, beta)
    y, vectors = numpy.empty_like(images), numpy.empty((5, gamma.size), images.dtype)
    vectors[4] = beta  # The parameter may change before the backward pass.
    found = Normalized(images, *vectors)
    job = _job(x.shape, images.dtype, device.threads, float(eps), False, activation)
    device.run("normalize", job, images, y, gamma, beta, *found[1:5])
    return y.astype(x.dtype, copy=False), found


def normalize_fixed(device: Device, x: Array, vectors: Sequence[Array], eps: float) -> Array:
    """``vectors`` is gamma, beta, the mean and the variance."""
    if isinstance(device, Gpu):
        return cudnn.normalize_fixed(device, x, vectors, eps)
    images, *vectors = dense(x, *vectors)
    y, scratch = numpy.empty_like(images), numpy.empty((2, x.shape[1]), images.dtype)
    job = _job(x.shape, images.dtype, device.threads, float(eps), True)
    device.run("normalize", job, images, y, *vectors, *scratch)
    return y.astype(x.dtype, copy=False)


def normalize_gradient(
    device: Device,
    x: Array,
    gy: Array,
    vectors: Sequence[Array],
    eps: float,
    fixed: bool,
    activation: Activation | None = None,
) -> Sequence[Array]:
    """Of x, gamma and beta.

    ``vectors`` is gamma, the mean and inv_std. With an activation, ``gy`` is the gradient of its
    output, and the forward pass's scale and shift follow.
    """
    if isinstance(device, Gpu):
        return cudnn.normalize_gradient(device, x, gy, vectors, eps, fixed)
    images, *vectors = dense(x, *vectors)
    # A part of a concatenation's gradient has dense rows, and needs no copy.
    has_dense_rows = gy[0].flags.c_contiguous and gy.flags.aligned
    if fixed or gy.dtype != images.dtype or not has_dense_rows:
        images, gy, *vectors = dense(images, gy, *vectors)
    gx, ggamma, gbeta = map(numpy.empty_like, (images, vectors[0], vectors[0]))
    pitch = gy.strides[0] // gy.itemsize
    job = _job(x.shape, images.dtype, device.threads, float(eps), fixed, activation, pitch)
    forward = vectors[3:] or (None, None)
    device.run("normalize_gradient", job, images, gy, gx, *vectors[:3], ggamma, gbeta, *forward)
    return gx.astype(x.dtype, copy=False), ggamma, gbeta


def reference(x: Array, gy: Array, gamma: Array, beta: Array, eps: float) -> Sequence[Array]:
    """The results of ``normalize``, and then those of its gradient. Vectors are columns."""
    mean, var = x.mean((0, 2))[:, None], x.var((0, 2))[:, None]
    inv_std = (var + eps) ** -0.5
    unit = (x - mean) * inv_std
    ggamma, gbeta = (gy * unit).sum((0, 2))[:, None], gy.sum((0, 2))[:, None]
    gx = gamma * inv_std * (gy - (unit * ggamma + gbeta) * len(gamma) / x.size)
    return unit * gamma + beta, mean, var, inv_std, gx, ggamma, gbeta


def _pairs(device: Device, xp: Any, eps: float = 0.5) -> Pairs:
    for inner in (1, 20):
        (x, gy), (gamma, beta) = made_up(2, 6, 3, inner), made_up(2, 3, 1)
        right = reference(x, gy, gamma, beta, eps)
        x, gy, gamma, beta = map(xp.asarray, (x, gy, gamma.ravel(), beta.ravel()))
        y, (_, mean, var, inv_std, _, _) = normalize(device, x, gamma, beta, eps)
        yield normalize_fixed(device, x, (gamma, beta, mean, var), eps), right[0]
        gradients = normalize_gradient(device, x, gy, (gamma, mean, inv_std), eps, False)
        yield from zip((y, mean, var, inv_std, *gradients), right, strict=True)


CHECK = Check("batch normalization", _pairs, has_cudnn=True)
