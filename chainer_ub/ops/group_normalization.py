"""Normalizes each sample's groups of channels. Layer normalization is one group, in a matrix."""

from __future__ import annotations

import functools
import math
from pathlib import Path
from typing import Any

import numpy

from chainer_ub._arrays import Array, Shape
from chainer_ub.native.errors import Refusal
from chainer_ub.native.kernels import Kernels, structs
from chainer_ub.ops.base import Check, Pairs, made_up
from chainer_ub.ops.elementwise import alike

_Shape: Any = structs(Path(__file__).with_suffix(".h"))["GroupShape"]
_VALUES_IN_A_TASK = 2**13
_LEAST_RUN, _MOST_RUN = 16, 64  # Of a gradient's terms: for few partial sums, and accurate ones.


@functools.lru_cache(maxsize=1024)
def _job(shape: Shape, groups: int, eps: float, *parameters: Shape) -> Any:
    if len(shape) < 2 or 0 in shape or groups < 1 or shape[1] % groups:
        raise Refusal("the channels do not make such groups")
    if any(each != shape[1:2] for each in parameters):
        raise Refusal("the parameters would be broadcast")
    channels, inner = shape[1] // groups, math.prod(shape[2:])
    run = max(_LEAST_RUN // inner, math.ceil(_VALUES_IN_A_TASK / (channels * inner)))
    return _Shape(shape[0], groups, channels, inner, min(run, _MOST_RUN), eps)


def normalize_groups(
    kernels: Kernels, x: Array, groups: int, gamma: Array, beta: Array, eps: float
) -> tuple[Array, Array]:
    """y, and the moments: a row of the groups' means, and one of their inv_std."""
    job = _job(x.shape, groups, eps, gamma.shape, beta.shape)
    y, moments = numpy.empty(x.shape, x.dtype), numpy.empty((2, len(x) * groups), x.dtype)
    kernels.run("normalize_groups", job, *alike(x, gamma, beta), moments, y)
    return y, moments


def normalize_groups_gradient(
    kernels: Kernels, x: Array, gy: Array, groups: int, gamma: Array, moments: Array
) -> tuple[Array, Array, Array]:
    """Of x, gamma and beta."""
    if gy.shape != x.shape:
        raise Refusal("the gradient has another shape")
    job, gx = _job(x.shape, groups, 0, gamma.shape), numpy.empty(x.shape, x.dtype)
    parts = numpy.empty((math.ceil(len(x) / job.run), 2, gamma.size), x.dtype)
    kernels.run("normalize_groups_gradient", job, *alike(x, gy, gamma, moments), parts, gx)
    ggamma, gbeta = (each.astype(x.dtype) for each in parts.sum(axis=0, dtype=numpy.float64))
    return gx, ggamma, gbeta


def reference(x: Array, gy: Array, gamma: Array, beta: Array, eps: float) -> list[Array]:
    """y and the gradients, for (samples, groups, channels, inner) and parameters that broadcast."""
    mean = functools.partial(numpy.mean, axis=(2, 3), keepdims=True)
    inv_std = (x.var((2, 3), keepdims=True) + eps) ** -0.5
    unit, scaled = (x - mean(x)) * inv_std, gy * gamma
    gx = (scaled - mean(scaled) - unit * mean(scaled * unit)) * inv_std
    return [unit * gamma + beta, gx, (gy * unit).sum((0, 3)), gy.sum((0, 3))]


def _pairs(kernels: Kernels, xp: Any) -> Pairs:
    for inner in (1, 20):
        (x, gy), (gamma, beta) = made_up(2, 3, 2, 19, inner), made_up(2, 2, 19, 1)
        right = reference(x, gy, gamma, beta, 0.5)
        x, gy, gamma = x.reshape(3, 38, inner), gy.reshape(3, 38, inner), gamma.ravel()
        y, moments = normalize_groups(kernels, x, 2, gamma, beta.ravel(), 0.5)
        found = y, *normalize_groups_gradient(kernels, x, gy, 2, gamma, moments)
        yield from zip(found, right, strict=True)


CHECK = Check("layer and group normalization", _pairs)
