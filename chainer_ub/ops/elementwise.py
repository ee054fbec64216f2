"""Formulas of up to three arrays that broadcast, and sums of their values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy
import scipy  # It loads scipy.special on first use.

from chainer_ub._arrays import Array, Shape
from chainer_ub.native.errors import Refusal
from chainer_ub.native.kernels import Kernels
from chainer_ub.ops.base import KERNEL_TYPES, Check, Pairs, dense, made_up
from chainer_ub.ops.broadcast import layout

_where = numpy.where


def _sigmoid(x: Array) -> Array:
    return scipy.special.expit(x)


REFERENCES: dict[str, Callable[..., Array]] = {
    "identity": lambda a: a,
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "times": lambda a, b: a * b,
    "divide": lambda a, b: a / b,
    "divisor_gradient": lambda a, b, g: -(g / b) * a / b,
    "where": lambda condition, a, b: _where(condition, a, b),
    "negative": lambda x: -x,
    "plus_constant": lambda x, p: x + p,
    "from_constant": lambda x, p: p - x,
    "times_constant": lambda x, p: x * p,
    "under_constant": lambda x, p: p / x,
    "under_constant_gradient": lambda x, g, p: -p * g / (x * x),
    "power": lambda x, p: x**p,
    "power_gradient": lambda x, g, p: p * x ** (p - 1) * g,
    "sqrt": lambda x: numpy.sqrt(x),
    "sqrt_gradient": lambda y, g: g / (2 * y),
    "absolute": lambda x: abs(x),
    "absolute_gradient": lambda x, g: numpy.sign(x) * g,
    "exp": lambda x: numpy.exp(x),
    "log": lambda x: numpy.log(x),
    "erf": lambda x: scipy.special.erf(x),
    "erfc": lambda x: scipy.special.erfc(x),
    "ndtr": lambda x: scipy.special.ndtr(x),
    "bell_gradient": lambda x, g, p, q: p * numpy.exp(q * x * x) * g,
    "relu": lambda x: numpy.maximum(x, 0),
    "relu_gradient": lambda y, g: g * (y > 0),
    "leaky_relu": lambda x, p: _where(x <= 0, x * p, x),
    "leaky_relu_gradient": lambda y, g, p: _where(y <= 0, g * p, g),
    "clip": lambda x, p, q: numpy.clip(x, p, q),
    "clip_gradient": lambda x, g, p, q: g * ((x >= p) & (x <= q)),
    "clipped_relu_gradient": lambda x, g, p, q: g * ((x > p) & (x < q)),
    "hard_sigmoid": lambda x: numpy.clip(x * 0.2 + 0.5, 0, 1),
    "hard_sigmoid_gradient": lambda x, g: g * (abs(x) < 2.5) * 0.2,
    "elu": lambda x, p: _where(x <= 0, p * numpy.expm1(x), x),
    "elu_gradient": lambda y, g, p: _where(y > 0, 1, y + p) * g,
    "sigmoid": lambda x: _sigmoid(x),
    "sigmoid_gradient": lambda y, g: g * y * (1 - y),
    "tanh": lambda x: numpy.tanh(x),
    "tanh_gradient": lambda y, g: g * (1 - y * y),
    "softplus": lambda x, p, q: numpy.logaddexp(p * x, 0) * q,
    "softplus_gradient": lambda x, g, p: _sigmoid(p * x) * g,
    "silu": lambda x: x * _sigmoid(x),
    "silu_gradient": lambda x, g: ((s := _sigmoid(x)) + x * s * (1 - s)) * g,
    "swish": lambda x, w: x * _sigmoid(x * w),
    "swish_gradient": lambda x, w, g: ((s := _sigmoid(x * w)) + x * w * s * (1 - s)) * g,
    "swish_beta_gradient": lambda x, w, g: (y := x * _sigmoid(x * w)) * (x - y) * g,
    "prelu": lambda x, w: _where(x >= 0, x, x * w),
    "prelu_gradient": lambda x, w, g: _where(x >= 0, g, g * w),
    "prelu_slope_gradient": lambda x, g: _where(x >= 0, 0, x * g),
    "ndtr_gate_gradient": lambda x, y, g, p, q: g * y + g * x * p * numpy.exp(q * x * x),
    "squared_error": lambda a, b: (a - b) ** 2,
    "squared_error_gradient": lambda a, b, g, p: g * (a - b) * p,
    "sigmoid_loss": lambda x, t, p: (t != p) * (numpy.logaddexp(-abs(x), 0) - x * (t - (x >= 0))),
    "sigmoid_loss_gradient": lambda x, t, g, p, q: g * (t != p) * (_sigmoid(x) - t) * q,
}
"""By the kernel's name. ``p`` and ``q`` are constants. A power's ``p`` is a whole number."""


def elementwise(
    kernels: Kernels,
    name: str,
    *arrays: Array,
    constants: Sequence[float] = (),
    sum_to: Shape | None = None,
    divisor: float = 1,
) -> Array:
    """A formula's values in a new array, or their sums to a shape, divided by ``divisor``.

    The arrays have any strides, and one floating type. A boolean one is read as 0 and 1.
    """
    for each in arrays:
        if type(each) is not numpy.ndarray or not each.flags.aligned:
            raise Refusal("an array is not a plain, aligned one of NumPy's")
    plan = layout(sum_to, *[(each.shape, each.strides, each.dtype) for each in arrays])
    job, out = plan.job, numpy.empty(plan.stored_shape, plan.dtype)
    if constants or divisor != 1:
        job = type(job).from_buffer_copy(job)
        job.divisor, job.p, job.q = (divisor, *constants, 0, 0)[:3]
    parts = numpy.empty(plan.partial_sums) if plan.partial_sums else None
    kernels.run(name, job, out, parts, *arrays, *(None,) * (3 - len(arrays)))
    if divisor != 1 and job.rows == 1:
        out /= divisor
    return out if plan.axes is None else out.transpose(plan.axes)


def alike(*arrays: Array) -> list[Array]:
    """Dense, for a kernel that takes no strides. They keep their one type."""
    dtype = arrays[0].dtype
    for each in arrays:
        if type(each) is not numpy.ndarray or each.dtype != dtype or dtype not in KERNEL_TYPES:
            raise Refusal("the arrays are not all float32 or all float64")
        if not each.size:
            raise Refusal("an array is empty")
    return dense(*arrays)


def reference(name: str, arrays: Sequence[Array], constants: Sequence[float]) -> Array:
    """As ``elementwise``, it passes over the arrays and constants that the formula lacks."""
    code = REFERENCES[name].__code__
    names = code.co_varnames[: code.co_argcount]
    named = {key: value for key, value in zip("pq", constants, strict=False) if key in names}
    return REFERENCES[name](*arrays[: len(names) - len(named)], **named)


def _pairs(kernels: Kernels, xp: Any) -> Pairs:
    a, b, c = made_up(3, 3, 25)
    for name in REFERENCES:
        arrays = abs(a) if name in ("sqrt", "log") else a, b[:, :1], c
        right = reference(name, arrays, (-1.0, 0.5))
        yield elementwise(kernels, name, *arrays, constants=(-1, 0.5)), right
    yield elementwise(kernels, "times", a, b, sum_to=(25,)), (a * b).sum(0)
    yield elementwise(kernels, "identity", a, sum_to=(3, 1), divisor=25), a.mean(1)


CHECK = Check("activations and arithmetic", _pairs)
