"""The CPU's algorithms, behind the engine interface."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import time
import warnings
import zlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import numpy

from chainer_ub._settings import one_of, option
from chainer_ub.convolution.cpu import native, products
from chainer_ub.convolution.cpu.direct import Direct
from chainer_ub.convolution.cpu.host import describe, host
from chainer_ub.convolution.cpu.im2col import Im2col, Pointwise
from chainer_ub.convolution.cpu.layers import CpuLayers
from chainer_ub.convolution.cpu.tiled import (
    MiddleWinograd,
    NarrowWinograd,
    Packed,
    WideWinograd,
    Winograd,
)
from chainer_ub.convolution.engine import Algorithm, Engine
from chainer_ub.convolution.problem import Array, Operands, Pass, Problem, Task
from chainer_ub.convolution.reference import Reference

_TYPES = {name: numpy.dtype(name) for name in ("float32", "float64")}
_TINY = 2**20  # So many multiplications take less time than sharing them out does.


def _is_dense(array: Array, dtype: str) -> bool:
    flags = array.flags
    return bool(array.dtype == _TYPES[dtype] and flags.c_contiguous and flags.aligned)


class CpuEngine(Engine):
    """With ``isa`` None, only the array-code reference runs."""

    name = "the CPU engine"
    xp = numpy
    probe_values = 2**18

    def __init__(self, isa: str | None, threads: int) -> None:
        self._kernels = native.Kernels(isa, threads) if isa else None
        self.layers: CpuLayers | None = CpuLayers(self._kernels) if self._kernels else None
        self._has_threads = bool(isa) and threads > 1
        self._tiers: list[list[Algorithm]] = [[Reference(numpy)]]
        build = "no kernels"
        self.remark = "" if self._kernels else "fell back: the CPU kernels are missing"
        if self._kernels:
            tiled = Winograd, NarrowWinograd, MiddleWinograd, WideWinograd
            tuned = Packed, Pointwise, *tiled, Im2col, Direct
            self._tiers.insert(0, [algorithm(self._kernels) for algorithm in tuned])
            build = f"{isa} kernels {zlib.crc32(Path(str(native.library_path())).read_bytes()):08x}"
        self.key = f"{describe()}; {build}; {threads} threads"

    def task(self, problem: Problem, kind: Pass, operands: Operands) -> Task:
        x, w, y, _ = operands
        dtype = "float64" if max(x.itemsize, w.itemsize, y.itemsize) > 4 else "float32"
        staged = not _is_dense(x, dtype), not _is_dense(w, dtype), not _is_dense(y, dtype)
        return Task(problem, kind, dtype, staged)

    def tiers(self, task: Task) -> Sequence[Sequence[Algorithm]]:
        return self._tiers

    def workspace(self, size: int, limit: int) -> AbstractContextManager[Array]:
        return host.workspace(size, limit, single_blas=self._has_threads)

    def clock(self) -> float:
        return time.perf_counter()

    def product(self, a: Array, b: Array) -> Array | None:
        """``a @ b``; None with one thread, or unless BLAS takes both matrices as they are."""
        if not (self._kernels and self._has_threads and products.is_for_blas(a, b)):
            return None
        with host.single_blas():
            return products.product(self._kernels, a, b)

    def sum_channels(self, images: Array) -> Array:
        is_ready = _is_dense(images, "float32") or _is_dense(images, "float64")
        if not (self._kernels and is_ready):
            return images.sum(axis=(0, 2, 3), dtype=numpy.float64).astype(images.dtype)
        count, channels, height, width = images.shape
        sums, shape = numpy.empty(channels), (ctypes.c_int64 * 3)(count, channels, height * width)
        add = self._kernels.bind("sum_channels", images.itemsize, shape)
        add(native.address(images), native.address(sums))
        return sums.astype(images.dtype)


@functools.cache
def _best_instruction_set() -> str | None:
    try:
        native.gemm_address(4)
        offered = native.instruction_sets()
    except OSError as error:
        warnings.warn(
            f"chainer_ub's layers will be slow, for want of its CPU kernels: {error}",
            RuntimeWarning,
            stacklevel=2,
        )
        return None
    wanted = os.environ.get("CHAINER_UB_INSTRUCTIONS", "").strip() or offered[-1]
    return option("CHAINER_UB_INSTRUCTIONS", wanted, one_of(*offered))


_engine = functools.cache(CpuEngine)


def current_engine(multiplications: float = math.inf) -> CpuEngine:
    return _engine(_best_instruction_set(), 1 if multiplications < _TINY else host.threads())
