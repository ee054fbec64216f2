"""The CPU's algorithms, behind the engine interface."""

from __future__ import annotations

import ctypes
import functools
import math
import time
import zlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import numpy

from chainer_ub.convolution.cpu import tiled
from chainer_ub.convolution.cpu.apart import Apart
from chainer_ub.convolution.cpu.depthwise import Depthwise
from chainer_ub.convolution.cpu.direct import Direct
from chainer_ub.convolution.cpu.im2col import Im2col, Pointwise
from chainer_ub.convolution.cpu.packed import Packed
from chainer_ub.convolution.cpu.signals import SignalWinograd
from chainer_ub.convolution.engine import Algorithm, Engine
from chainer_ub.convolution.problem import Array, Operands, Pass, Problem, Task
from chainer_ub.convolution.reference import Reference
from chainer_ub.native import kernels, library
from chainer_ub.native.host import describe, host

_TYPES = {name: numpy.dtype(name) for name in ("float32", "float64")}
_PACKAGE = "convolution.cpu"


def _is_dense(array: Array, dtype: str) -> bool:
    flags = array.flags
    return bool(array.dtype == _TYPES[dtype] and flags.c_contiguous and flags.aligned)


class CpuEngine(Engine):
    """With ``isa`` None, only the array-code reference runs."""

    name = "the CPU engine"
    xp = numpy
    probe_values = 2**15

    def __init__(self, isa: str | None, threads: int) -> None:
        self._kernels = kernels.Kernels(_PACKAGE, isa, threads) if isa else None
        self._has_threads = bool(isa) and threads > 1
        self._tiers: list[list[Algorithm]] = [[Reference(numpy)]]
        build = "no kernels"
        self.remark = "" if self._kernels else "fell back: the CPU kernels are missing"
        if self._kernels:
            winograds = (
                tiled.Winograd,
                tiled.SmallWinograd,
                tiled.NarrowWinograd,
                tiled.MiddleWinograd,
            )
            tuned = Packed, Depthwise, Pointwise, *winograds, tiled.WideWinograd, Im2col, Direct
            self._tiers.insert(0, [algorithm(self._kernels) for algorithm in tuned])
            self._tiers[0].append(Apart(self._kernels, SignalWinograd))
            build = f"{isa} kernels {zlib.crc32(Path(library.path(_PACKAGE)).read_bytes()):08x}"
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

    def workspace_without_blas(self, size: int, limit: int) -> AbstractContextManager[Array]:
        return host.workspace(size, limit, single_blas=False)

    def clock(self) -> float:
        return time.perf_counter()

    def sum_channels(self, images: Array) -> Array:
        is_ready = _is_dense(images, "float32") or _is_dense(images, "float64")
        if not (self._kernels and is_ready):
            return images.sum(axis=(0, 2, 3), dtype=numpy.float64).astype(images.dtype)
        count, channels, height, width = images.shape
        sums, shape = numpy.empty(channels), (ctypes.c_int64 * 3)(count, channels, height * width)
        self._kernels.run("sum_channels", shape, images, sums)
        return sums.astype(images.dtype)


_engine = functools.cache(CpuEngine)


def current_engine(multiplications: float = math.inf) -> CpuEngine:
    return _engine(kernels.instruction_set(_PACKAGE), kernels.threads_for(multiplications))
