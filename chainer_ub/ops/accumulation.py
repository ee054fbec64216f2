"""A sum in place. The reference is ``total += term``."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from chainer_ub._arrays import Array
from chainer_ub.native.errors import Refusal
from chainer_ub.native.kernels import Kernels, structs
from chainer_ub.ops.base import KERNEL_TYPES

_Accumulation: Any = structs(Path(__file__).with_suffix(".h"))["Accumulation"]


def accumulate(kernels: Kernels, total: Array, term: Array) -> None:
    """``total`` is dense, has the term's shape and type, and shares no memory with it."""
    has_rows = term.size and term.ndim > 1 and term[0].flags.c_contiguous
    if not (has_rows and term.dtype in KERNEL_TYPES and term.flags.aligned):
        raise Refusal("the term's rows are not dense, in float32 or float64")
    job = _Accumulation(len(term), term[0].size, term.strides[0] // term.itemsize)
    kernels.run("accumulate", job, total, term)
