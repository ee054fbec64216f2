"""Lends NumPy the allocator of memory.c, through its C interface for memory handlers."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from contextvars import ContextVar
from ctypes import c_void_p, py_object
from typing import Any

import numpy

from chainer_ub.native import library

SMALLEST_BYTES = 2**18  # SMALLEST_BYTES in memory.c.
# Places in NumPy's table of C functions, which never move.
_SET_HANDLER, _DEFAULT_HANDLER = 304, 306
is_recycling = ContextVar("is_recycling", default=False)  # NumPy keeps its handler so too.


@functools.cache
def _switch() -> tuple[Callable[[Any], Any], Any, Any]:
    """NumPy's function that swaps handlers, its own handler, and ours."""
    shared: Any = library.load("native")
    multiarray = numpy.empty.__self__  # type: ignore[attr-defined]
    table = ctypes.cast(library.capsule_pointer(multiarray._ARRAY_API), ctypes.POINTER(c_void_p))
    default = ctypes.cast(table[_DEFAULT_HANDLER], ctypes.POINTER(py_object))[0]
    wrap = ctypes.CFUNCTYPE(c_void_p, c_void_p)(("ub_memory_handler", shared))
    new_capsule = library.python_function("PyCapsule_New", py_object, c_void_p, c_void_p, c_void_p)
    # NumPy's own copy of the name, because arrays may outlive this module.
    ours = new_capsule(wrap(library.capsule_pointer(default)), library.capsule_name(default), None)
    return ctypes.PYFUNCTYPE(py_object, py_object)(table[_SET_HANDLER]), default, ours


class recycling:
    """Large arrays that this thread makes inside come from the pool, and go back to it."""

    def __enter__(self) -> None:
        set_handler, default, ours = _switch()
        self._before, self._was_recycling = set_handler(ours), is_recycling.get()
        is_recycling.set(True)
        if self._before is not default and self._before is not ours:
            set_handler(self._before)  # Somebody else's allocator is there for a reason.

    def __exit__(self, *error: object) -> None:
        _switch()[0](self._before)
        is_recycling.set(self._was_recycling)


def trim() -> None:
    if shared := library.load("native"):
        shared.ub_trim_memory()
