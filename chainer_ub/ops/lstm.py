"""The LSTM cell. Axis 1 of ``x`` has each unit's four gates, and ``c`` may have more rows."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy

from chainer_ub._arrays import Array
from chainer_ub.native.kernels import Kernels, structs
from chainer_ub.ops.base import Check, Pairs, made_up

_Cells = structs(Path(__file__).with_suffix(".h"))["Cells"]


def _job(x: Array) -> Any:
    return _Cells(len(x) * x.shape[1] // 4, math.prod(x.shape[2:]))


def lstm(kernels: Kernels, c: Array, x: Array) -> tuple[Array, Array]:
    """The next c and h, of dense arrays."""
    next_c, h = numpy.empty(c.shape, c.dtype), numpy.empty((len(x), *c.shape[1:]), c.dtype)
    kernels.run("lstm", _job(x), c, x, None, None, next_c, h, None)
    if len(x) < len(c):
        next_c[len(x) :] = c[len(x) :]
    return next_c, h


def lstm_gradient(
    kernels: Kernels, c: Array, x: Array, gc: Array | None, gh: Array | None
) -> tuple[Array, Array]:
    """Those of ``c`` and ``x``, of dense arrays. None stands for zeros."""
    earlier_gc, gx = numpy.empty(c.shape, c.dtype), numpy.empty(x.shape, x.dtype)
    kernels.run("lstm", _job(x), c, x, gc, gh, earlier_gc, None, gx)
    if len(x) < len(c):
        earlier_gc[len(x) :] = 0 if gc is None else gc[len(x) :]
    return earlier_gc, gx


def sigmoid(x: Array) -> Array:
    return (numpy.tanh(x / 2) + 1) / 2


def reference(c: Array, a: Array, i: Array, f: Array, o: Array) -> tuple[Array, Array]:
    c = numpy.tanh(a) * sigmoid(i) + sigmoid(f) * c
    return c, sigmoid(o) * numpy.tanh(c)


def _pairs(kernels: Kernels, xp: object) -> Pairs:
    c, x = made_up(3, 19), made_up(3, 76)
    expected = reference(c, *(x[:, gate::4] for gate in range(4)))
    return zip(lstm(kernels, c, x), expected, strict=True)


CHECK = Check("the LSTM cell", _pairs)
