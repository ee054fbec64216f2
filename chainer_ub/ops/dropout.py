"""Dropout's mask, drawn from NumPy's global generator exactly as Chainer draws it."""

from __future__ import annotations

import ctypes
import functools
import math
from pathlib import Path
from typing import Any

import numpy

from chainer_ub._arrays import Array, Shape
from chainer_ub.native.errors import Refusal
from chainer_ub.native.kernels import Kernels, structs
from chainer_ub.ops.base import KERNEL_TYPES, Check, Pairs
from chainer_ub.ops.elementwise import elementwise

_Draw: Any = structs(Path(__file__).with_suffix(".h"))["DropoutDraw"]
_State = ctypes.c_uint32 * 625  # The twister's words, and how many of them are spent.


def _state_of(twister: Any) -> Array:
    """A view of the generator's own memory."""
    return numpy.frombuffer(_State.from_address(twister.ctypes.state_address), numpy.uint32)


@functools.cache
def _is_state_as_expected() -> bool:
    twister = numpy.random.MT19937(0)
    twister.random_raw(3)
    state = twister.state["state"]
    return bool(_state_of(twister).tolist() == [*state["key"], state["pos"]])


def draw_mask(kernels: Kernels, twister: Any, shape: Shape, dtype: Any, ratio: float) -> Array:
    """``(rand(*shape) >= ratio) / (1 - ratio)``. It leaves ``twister`` as ``rand`` would."""
    if type(twister) is not numpy.random.MT19937 or not _is_state_as_expected():
        raise Refusal("numpy.random does not use the Mersenne Twister")
    mask = numpy.empty(shape, dtype)
    job = _Draw(mask.size, math.ceil(float(ratio) * 2**53), 1.0 / (1 - ratio))
    with twister.lock:
        state = _state_of(twister)
        if state[-1] >= len(state):
            raise Refusal("numpy.random's state is out of range")
        kernels.run("dropout_mask", job, mask, state)
    return mask


def dropout(kernels: Kernels, x: Array, ratio: float) -> tuple[Array, Array]:
    """``x * mask``, and the mask. A refusal draws nothing."""
    is_plain = type(x) is numpy.ndarray and x.flags.aligned and x.ndim and x.size
    if not (is_plain and x.dtype in KERNEL_TYPES):
        raise Refusal("the array is not a plain one of float32 or float64")
    if type(getattr(numpy.random.rand, "__self__", None)) is not numpy.random.RandomState:
        raise Refusal("numpy.random.rand has been replaced")
    twister = numpy.random.get_bit_generator()
    mask = draw_mask(kernels, twister, x.shape, x.dtype, ratio)
    return elementwise(kernels, "times", x, mask), mask


def reference(random: numpy.random.RandomState, shape: Shape, ratio: float) -> Array:
    return (random.rand(*shape) >= ratio) / (1 - ratio)


def _pairs(kernels: Kernels, xp: Any) -> Pairs:
    twister, random = numpy.random.MT19937(0), numpy.random.RandomState(numpy.random.MT19937(0))
    for shape in (3, 5), (2000,):
        yield draw_mask(kernels, twister, shape, "float32", 0.3), reference(random, shape, 0.3)


CHECK = Check("dropout", _pairs)
