"""Calls the C kernels, which run without the GIL."""

from __future__ import annotations

import contextvars
import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from chainer_ub._arrays import Array
from chainer_ub.codecs._frame import Frame, damaged
from chainer_ub.codecs._reference import ArrayCode
from chainer_ub.native import kernels
from chainer_ub.native.host import host
from chainer_ub.native.library import load

_ADDRESS, _SIZE = ctypes.c_void_p, ctypes.c_int64
_ARGUMENTS: dict[str, list[Any]] = {
    "encode": [_ADDRESS, _ADDRESS, ctypes.c_uint32, _ADDRESS],
    "decode": [_ADDRESS, _SIZE, _ADDRESS, ctypes.c_float, ctypes.c_int],
}
_VALUES_PER_THREAD = 2**16  # Fewer take less time than sharing them out does.
_cores_are_spare = contextvars.ContextVar[Callable[[], bool]]("spare", default=lambda: True)


def instruction_set() -> str | None:
    """None if the kernels were not built."""
    return kernels.instruction_set("codecs.cpu")


@contextmanager
def one_thread_until(cores_are_spare: Callable[[], bool]) -> Iterator[None]:
    """For a thread that codes beside a pass, which has the cores and the pool."""
    token = _cores_are_spare.set(cores_are_spare)
    try:
        yield
    finally:
        _cores_are_spare.reset(token)


def _threads(values: int) -> int:
    most = values // _VALUES_PER_THREAD
    return min(most, host.threads()) if most > 1 and _cores_are_spare.get()() else 1


@functools.cache
def _function(name: str, isa: str) -> Any:
    function = getattr(load("codecs.cpu"), f"ub_{name}_{isa}")
    function.argtypes = [ctypes.c_int, ctypes.POINTER(Frame), *_ARGUMENTS[name]]
    function.restype = _SIZE
    return function


def encode(codec: ArrayCode, x: Array, residual: Array | None, seed: int, out: Array) -> int:
    kernel, frame = _function("encode", instruction_set()), codec._frame(x.shape)
    values, kept, room = map(kernels.address, (x, residual, out))
    return kernel(_threads(x.size), frame, values, kept, seed, room)


def decode(codec: ArrayCode, payload: Array, out: Array, scale: float, accumulate: bool) -> None:
    kernel, frame = _function("decode", instruction_set()), codec._frame(out.shape)
    source, target = kernels.address(payload), kernels.address(out)
    if fault := kernel(
        _threads(out.size), frame, source, len(payload), target, scale, bool(accumulate)
    ):
        raise damaged(fault)
