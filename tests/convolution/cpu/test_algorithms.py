"""Every algorithm, pass, type and instruction set against stock Chainer."""

import functools
import itertools
import re
import shutil
import subprocess
from unittest import mock

import chainer
import numpy
import pytest
import threadpoolctl
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import ROOT, assert_close, options_of, problems, random, run_python, square

from chainer_ub.convolution import executor
from chainer_ub.convolution.cpu import tiling
from chainer_ub.convolution.cpu.engine import CpuEngine
from chainer_ub.convolution.executor import Setup
from chainer_ub.convolution.problem import Operands, Pass, Task
from chainer_ub.native.kernels import instruction_sets

ISAS = instruction_sets()
engine_with = functools.cache(CpuEngine)
types = st.sampled_from(["float32", "float64"])


def offered_passes(name, problem):
    tasks = [Task(problem, kind, "float32") for kind in Pass]
    return [t.kind for t in tasks if engine_with(ISAS[0], 1).algorithm(t, name).buffers(t, 1)]


def winograd_problems(name, taps):
    """Filters that the stride turns into so many taps, where all three passes are offered."""

    @functools.cache
    def of_shape(stride, reach):
        kernels = range(max(reach * stride - stride, 2), reach * stride + 1)
        strides = [stride, stride + 1] if stride == 2 else [stride]
        if stride == 1:
            return problems([1, reach, reach], strides, dilates=[1, 1, 1, 2, 3], least=4)
        return problems(kernels, strides, dilates=[1])

    shapes = st.tuples(st.sampled_from([1, 1, 2, 4]), st.sampled_from(taps))
    drawn = shapes.flatmap(lambda shape: of_shape(*shape))
    return drawn.filter(lambda problem: len(offered_passes(name, problem)) == len(Pass))


def depthwise(problem, channels):
    return problem._replace(in_channels=channels, out_channels=channels, groups=channels)


SHAPES = {
    "pointwise": problems(kernels=[1], strides=[1], pads=[0]),
    "packed": problems() | problems(kernels=[1], strides=[1], pads=[0]),
    "depthwise": st.builds(depthwise, problems(), st.sampled_from([4, 7, 16, 19, 40])),
    "winograd": winograd_problems("winograd", [2, 3, 3, 4, 5]),
    "winograd4": winograd_problems("winograd4", [3]),
    "winograd5": winograd_problems("winograd5", [2]),
    "winograd7": winograd_problems("winograd7", [2, 3]),
    "winograd8": winograd_problems("winograd8", [2, 3, 4, 5, 6, 7]),
    "im2col": problems(),
    "direct": problems(),
    "reference": problems(),
}


@pytest.fixture(autouse=True, scope="module")
def one_blas_thread():
    """The engines here have their own thread counts, and BLAS's idle threads would spin."""
    with threadpoolctl.threadpool_limits(1):
        yield


def stock_passes(problem, images, dtype):
    """Inputs, and what stock Chainer makes of them in each pass."""
    shapes = problem.shapes(images)
    arrays = [random(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]
    x, w = (chainer.Variable(array.astype("d")) for array in arrays[:2])
    y = chainer.functions.convolution_2d(x, w, **options_of(problem))
    y.grad = arrays[2].astype("d")
    y.backward()
    return arrays, (x.grad, w.grad, y.array)


def check(name, problem, dtype, size, repeats=2, threads=2, kinds=Pass, isas=ISAS):
    """The oracle costs more than the kernels do, so all passes and instruction sets share it."""
    inputs, results = stock_passes(problem, size * repeats, dtype)
    for kind, isa in itertools.product(kinds, isas):
        task, engine = Task(problem, kind, dtype), engine_with(isa, threads)
        operands, expected = Operands(*(array.copy() for array in inputs)), results[kind]
        operands[kind].fill(numpy.nan)
        if kind is not Pass.BACKWARD_FILTER:
            bias = random(expected.shape[1], dtype=dtype)
            operands, expected = operands._replace(bias=bias.copy()), expected + bias[:, None, None]
        executor.run_once(engine, task, Setup(engine.algorithm(task, name), size), operands)
        assert_close(operands[kind], expected)
        assert all(numpy.array_equal(operands[index], inputs[index]) for index in {*Pass} - {kind})
        assert operands.bias is None or numpy.array_equal(operands.bias, bias)


@pytest.mark.parametrize("name", SHAPES)
@settings(max_examples=80)
@given(data=st.data(), dtype=types, size=st.integers(1, 3), threads=st.sampled_from([1, 2, 3, 6]))
def test_matches_stock(name, data, dtype, size, threads):
    isas = ISAS[:1] if name == "reference" else ISAS  # It has no kernels.
    check(name, data.draw(SHAPES[name]), dtype, size, threads=threads, isas=isas)


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("winograd5", [3, 4]),
        ("winograd", [3, 5, 7]),
        ("winograd7", [5, 6]),
        ("winograd8", [3, 7, 9]),
    ],
)
@settings(max_examples=25)
@given(data=st.data(), dtype=types, size=st.integers(1, 3), threads=st.sampled_from([1, 2, 6]))
def test_strides_on_whole_vectors_of_channels(name, kernels, data, dtype, size, threads):
    """These pick their phases from whole rows, and skip the points where a phase is zero."""
    problem = data.draw(problems([1, *kernels, *kernels], [1, 2, 2, 2], dilates=[1], least=4))
    problem = problem._replace(in_channels=problem.groups * data.draw(st.sampled_from([16, 48])))
    assume(kinds := offered_passes(name, problem))
    check(name, problem, dtype, size, threads=threads, kinds=kinds)


@settings(max_examples=60)
@given(data=st.data(), dtype=types, size=st.integers(1, 3), threads=st.sampled_from([1, 2, 6]))
def test_filters_that_go_by_chunks(data, dtype, size, threads):
    """With the bounds lowered, so that small layers have several chunks and blocks."""
    name = data.draw(st.sampled_from(["winograd", "winograd5"]))
    problem = data.draw(problems([1, 3, 3, 4], [1, 2], dilates=[1], least=4))
    problem = problem._replace(in_channels=problem.groups * data.draw(st.sampled_from([21, 48])))
    assume(kinds := offered_passes(name, problem))
    bounds = {"_PACKED_BYTES": 0, "_CHUNK_BYTES": 2**15, "_CHUNK_TILES": 40, "_CHUNK_VECTORS": 2}
    tiling.lay_out.cache_clear()
    try:
        with mock.patch.multiple(tiling, **bounds):
            check(name, problem, dtype, size, threads=threads, kinds=kinds)
    finally:
        tiling.lay_out.cache_clear()


@pytest.mark.parametrize(
    ("name", "problem", "size", "repeats"),
    [
        *((name, square(512, 128, 7, 3, pad=1), 2, 2) for name in ("winograd", "im2col", "direct")),
        *((name, square(4, 4, 56, 3, pad=1), 8, 12) for name in ("winograd", "im2col", "direct")),
        ("direct", square(64, 64, 28, 3, groups=64, pad=1), 4, 1),
        ("direct", square(3, 16, 99, 11, stride=4), 1, 1),
        *((name, square(520, 300, 9, 1), 3, 2) for name in ("pointwise", "packed")),
        ("packed", square(40, 9, 4, 4), 20, 1),
        ("packed", square(200, 70, 9, 3, stride=2, pad=1), 24, 1),
        ("depthwise", square(20, 20, 150, 5, groups=20, stride=2, pad=2), 1, 2),
        ("packed", square(16, 24, 61, 1, stride=2), 4, 1),
        ("winograd", square(256, 96, 24, 3, pad=1), 8, 1),
        ("winograd", square(3, 16, 99, 11, stride=4), 3, 1),
        ("winograd5", square(64, 128, 7, 3, stride=2, pad=1), 50, 2),
        ("winograd5", square(144, 64, 28, 3, stride=2, pad=1), 5, 2),
        ("winograd7", square(256, 96, 14, 3, pad=1), 16, 2),
        ("winograd8", square(32, 64, 14, 3, stride=2, pad=1), 50, 2),
        ("winograd8", square(96, 64, 27, 5, pad=2), 8, 2),
        ("winograd8", square(3, 16, 150, 7, stride=2, pad=3), 3, 1),
    ],
    ids=str,
)
def test_long_sums_and_large_filters(name, problem, size, repeats):
    check(name, problem, "float32", size, repeats, isas=ISAS[-1:])


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("winograd8", square(4, 4, 8, 5, pad=2)),
        ("winograd8", square(4, 4, 14, 3, stride=2, pad=1)),
        ("winograd7", square(4, 4, 10, 3, pad=1)),
    ],
    ids=str,
)
def test_the_widest_tiles_stay_accurate_over_a_large_batch(name, problem):
    kinds = [Pass.BACKWARD_FILTER]
    check(name, problem, "float32", size=1, repeats=4000, threads=1, kinds=kinds, isas=ISAS[-1:])


@pytest.mark.parametrize(
    ("name", "kernel", "stride", "sizes"),
    [
        ("winograd7", 3, 1, [14]),
        ("winograd8", 3, 2, [14, 28]),
        ("winograd8", 5, 1, [8, 14, 28, 56]),
    ],
)
def test_wide_tiles_are_tried_where_they_save_work(name, kernel, stride, sizes):
    def is_tried(size):
        problem = square(32, 32, size, kernel, stride=stride, pad=kernel // 2)
        task = Task(problem, Pass.FORWARD, "float32")
        return engine_with(ISAS[0], 1).algorithm(task, name).is_promising(task)

    assert list(filter(is_tried, [8, 14, 28, 56])) == sizes


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("shape", [(3, 5, 1, 1), (2, 3, 7, 9), (40, 2, 101, 101), (0, 2, 3, 3)])
def test_channel_sums(isa, dtype, shape):
    images = random(*shape, dtype=dtype) + 0.125
    expected = images.astype("d").sum(axis=(0, 2, 3))
    engine = CpuEngine(isa, threads=2)
    assert_close(engine.sum_channels(images), expected)
    assert_close(engine.sum_channels(numpy.asfortranarray(images)), expected)


@pytest.mark.skipif("avx512" in ISAS, reason="the real kernels are tested")
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_avx512_source_on_an_older_processor(tmp_path):
    """The compiler splits the 64-byte vectors, which leaves their logic to be checked."""
    package, paths = ROOT / "chainer_ub", {}
    for name in "ops", "convolution.cpu":
        folder, paths[name] = package / name.replace(".", "/"), str(tmp_path / f"{name}.so")
        flags = "-O1", "-w", "-shared", "-fPIC", "-DEMULATED", f"-I{folder}", f"-I{package}/native"
        command = "cc", *flags, f"-o{paths[name]}", folder / "isa_avx512.c", "-lm"
        subprocess.run(command, check=True, timeout=200)
    wanted = "not (source or reference or long_sums or widest)"
    arguments = [__file__, str(ROOT / "tests/ops/test_kernels.py"), "-q", "-k", wanted]
    script = f"""
import pytest, sys
from chainer_ub.native import kernels, library
library.load("native")
kernels.instruction_sets = lambda: ["avx512"]
library.path = {paths}.get
sys.exit(pytest.main({arguments}))
"""
    result = run_python("-c", script)
    assert int(re.findall(r"(\d+) passed", result.stdout)[0]) > 30
