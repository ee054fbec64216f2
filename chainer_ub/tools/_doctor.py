"""What is installed, which back ends are live, and a self-test of each."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import platform
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import chainer
import numpy

from chainer_ub import __version__, codecs
from chainer_ub._arrays import to_host
from chainer_ub._chainer.layers import cupy_import_error
from chainer_ub.codecs import _reference
from chainer_ub.codecs.cpu import native
from chainer_ub.convolution import database
from chainer_ub.convolution.cpu import engine as cpu
from chainer_ub.convolution.cudnn import binding
from chainer_ub.convolution.cudnn.engine import engine_on
from chainer_ub.convolution.engine import Engine
from chainer_ub.convolution.problem import Axis, Pass, Problem, Task
from chainer_ub.convolution.verification import BROKEN, Probe
from chainer_ub.functions._table import OPS
from chainer_ub.native import cudnn
from chainer_ub.native.errors import Refusal
from chainer_ub.native.gpu import Mode, gpu_at
from chainer_ub.native.kernels import Kernels, instruction_set, threads_for
from chainer_ub.ops import update
from chainer_ub.ops.base import TOLERANCE, Device

_PROBLEMS = (
    Problem(16, 16, 1, *[Axis(14, 14, 3, pad=1)] * 2),
    Problem(16, 16, 1, *[Axis(14, 7, 3, stride=2, pad=1)] * 2),
    Problem(16, 8, 1, *[Axis(14, 14, 1)] * 2),
    Problem(8, 8, 1, *[Axis(14, 14, 5, pad=2)] * 2),
    Problem(8, 8, 8, *[Axis(14, 14, 3, pad=1)] * 2),
)
_MPI_TEST = """
from mpi4py import MPI
assert MPI.COMM_SELF.allreduce(3) == 3
print(" ".join(MPI.Get_library_version().splitlines()[0].split()))
"""


class Finding(NamedTuple):
    subject: str
    state: str
    """'ok', 'absent' or 'failed'."""
    detail: str


class _Absent(Exception):
    pass


def _versions() -> str:
    names = "numpy", "scipy"
    libraries = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in names)
    return f"chainer_ub {__version__}, Python {platform.python_version()}, {libraries}"


def _chainer() -> str:
    x = chainer.Variable(numpy.array(3.0))
    (x * x).backward()
    if x.grad != 6:
        raise RuntimeError(f"the derivative of x * x at 3 came out as {x.grad}")
    return f"{chainer.__version__} at {chainer.__path__[0]}"


def _database() -> str:
    store = database.Database(database.default_path())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        store.record("doctor", "")
        if store.path.exists():
            store.save("doctor", "")  # An empty record takes the write lock and adds nothing.
    return f"{store.path}{'' if store.path.exists() else ' (not made yet)'}"


def self_test(engine: Engine, tier: int, device: Device | None) -> str:
    """Compares every algorithm of a tier, and every op of the device, with its reference."""
    passed, worst = set(), 0.0
    for task in (Task(problem, kind, "float32") for problem in _PROBLEMS for kind in Pass):
        probe, sound = Probe(engine, task), 0
        for algorithm in engine.tiers(task)[tier]:
            try:
                error = probe.error(algorithm, 2**26)
            except Refusal:
                continue
            if error is not None and error > BROKEN:
                raise RuntimeError(f"{algorithm.name} is off by {error:.1e} in {task.kind!s}")
            if error is not None and error <= algorithm.tolerance(task):
                passed.add(algorithm.name.partition("/")[0])
                worst, sound = max(worst, error), sound + 1
        if not sound:
            raise RuntimeError(f"no algorithm passed in {task.kind!s}. {engine.remark}".strip())
    for check in dict.fromkeys([*(op.check for op in OPS.values()), update.CHECK]):
        if device and check and (check.has_cudnn or engine.xp is numpy):
            if not (error := check.error(device)) <= TOLERANCE:
                raise RuntimeError(f"{check.name} differs from its reference")
            passed.add("fused layers")
            worst = max(worst, error)
    return f"{', '.join(sorted(passed))} within {worst:.0e}"


def _cpu() -> str:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        engine, isa = cpu.current_engine(), instruction_set("ops")
    kernels = Kernels("ops", isa, threads_for()) if isa else None
    result = f"{engine.key}; {self_test(engine, 0, kernels)}"
    if engine.remark or not kernels:
        raise _Absent(f"install a C compiler and reinstall to get them; {result}")
    return result


def _cupy() -> Any:
    if not chainer.backends.cuda.available:
        if importlib.util.find_spec("cupy"):
            raise RuntimeError(f"CuPy does not import: {cupy_import_error()}")
        raise _Absent("not installed; it comes with the cuda12 and cuda13 extras")
    return chainer.backends.cuda.cupy


def _codecs(xp: Any) -> str:
    values = numpy.random.default_rng(0).standard_normal((3, 5000), "float32")
    for name in codecs.names():
        codec: Any = codecs.get(name)
        payload = codec.encode(xp.asarray(values))
        expected, room = numpy.empty_like(values), numpy.empty(codec.max_bytes(values.shape), "u1")
        size = _reference.encode(codec, values, None, 0, room)
        _reference.decode(codec, room[:size], expected, 1, False)
        if not numpy.allclose(to_host(codec.decode(payload, values.shape)), expected, 1e-4):
            raise RuntimeError(f"the {name} codec differs from its reference")
    return f"{len(codecs.names())} codecs match their references"


def _cpu_codecs() -> str:
    if not native.instruction_set():
        raise _Absent("install a C compiler and reinstall to get them; NumPy stands in")
    return f"{native.instruction_set()}; {_codecs(numpy)}"


def _gpu_codecs(index: int) -> str:
    with _cupy().cuda.Device(index):
        return _codecs(_cupy())


def _gpu_count() -> int:
    cupy = _cupy()
    try:
        return int(cupy.cuda.runtime.getDeviceCount())
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise _Absent(f"no GPU for CuPy {cupy.__version__}: {error}") from error


def _cudnn_library() -> str:
    try:
        library = cudnn.load()
    except OSError as error:
        raise _Absent(str(error)) from error
    task = Task(_PROBLEMS[0], Pass.FORWARD, "float32")
    shape = binding.Descriptors(library, task, 2, binding.Math.FMA_MATH).output_shape()
    if shape != task.problem.y_shape(2):
        raise RuntimeError(f"cuDNN {library.version} gives the wrong output shape {shape}")
    return f"{library.version}; descriptors work"


def _gpu(index: int, use_cudnn: bool) -> str:
    if use_cudnn:
        _cudnn_library()
    with _cupy().cuda.Device(index), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        engine = engine_on(gpu := gpu_at(index, Mode(use_cudnn)))
        return f"{engine.key}; {self_test(engine, 0 if use_cudnn else 1, gpu.cudnn and gpu)}"


def _nccl() -> str:
    cupy = _cupy()
    try:
        from cupy.cuda import nccl

        version = nccl.get_version()
    except (ImportError, AttributeError) as error:
        raise _Absent(f"NCCL did not load: {error}") from error
    _gpu_count()
    comm, values = nccl.NcclCommunicator(1, nccl.get_unique_id(), 0), cupy.arange(8, dtype="f")
    sums = cupy.zeros_like(values)
    comm.allReduce(values.data.ptr, sums.data.ptr, 8, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, 0)
    is_right = bool((sums == values).all())
    comm.destroy()
    if not is_right:
        raise RuntimeError(f"NCCL {version} got an allreduce on one rank wrong")
    return f"{version}; allreduce on one rank works"


def _mpi() -> str:
    if not importlib.util.find_spec("mpi4py"):
        raise _Absent("not installed; it comes with the mpi extra")
    # In another process, because a broken MPI aborts or hangs as it starts.
    run = subprocess.run(
        [sys.executable, "-c", _MPI_TEST], capture_output=True, text=True, timeout=30
    )
    if run.returncode:
        raise RuntimeError(" ".join(run.stderr.splitlines()[-3:]))
    return f"{run.stdout.strip()}; allreduce on one rank works"


def _examine(subject: str, check: Callable[[], object]) -> Finding:
    try:
        return Finding(subject, "ok", str(check()))
    except _Absent as reason:
        return Finding(subject, "absent", str(reason))
    except Exception as error:
        return Finding(subject, "failed", " ".join(f"{type(error).__name__}: {error}".split()))


def examine() -> Iterator[Finding]:
    yield _examine("versions", _versions)
    yield _examine("Chainer", _chainer)
    yield _examine("database", _database)
    yield _examine("CPU kernels", _cpu)
    yield _examine("codec kernels", _cpu_codecs)
    yield _examine("MPI", _mpi)
    yield (gpus := _examine("GPUs", _gpu_count))
    yield _examine("cuDNN library", _cudnn_library)
    for index in range(int(gpus.detail) if gpus.state == "ok" else 0):
        yield _examine(f"GPU {index} cuDNN", partial(_gpu, index, use_cudnn=True))
        yield _examine(f"GPU {index} im2col", partial(_gpu, index, use_cudnn=False))
        yield _examine(f"GPU {index} codecs", partial(_gpu_codecs, index))
    yield _examine("NCCL", _nccl)
