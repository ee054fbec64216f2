"""The oracle, which is stock Chainer in float64, and shapes to try against it."""

import contextlib
import gzip
import subprocess
import sys
from pathlib import Path

import chainer
import chainer.functions as F
import numpy
from chainer.utils.conv import get_conv_outsize
from hypothesis import strategies as st
from ranks import launcher

from chainer_ub.convolution import runtime
from chainer_ub.convolution.problem import Axis, Operands, Pass, Problem

ROOT = Path(__file__).resolve().parent.parent
TOLERANCE = {"float16": 1e-3, "float32": 1e-5, "float64": 1e-13}


def random(*shape, dtype="float32", seed=0):
    return numpy.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def assert_close(actual, expected, tolerance=None):
    """Relative L2. The floor of one is for results of a few values that happen to cancel."""
    assert actual.shape == expected.shape
    error = numpy.linalg.norm((actual.astype("d") - expected).ravel())
    scale = max(numpy.linalg.norm(expected.astype("d").ravel()), expected.size < 8)
    assert error <= (tolerance or TOLERANCE[actual.dtype.name]) * scale


def value_and_gradients(function, arrays, dtype=None, **options):
    """The output, and each input's gradient under a seeded output gradient."""
    inputs = [chainer.Variable(a if dtype is None else a.astype(dtype)) for a in arrays]
    y = function(*inputs, **options)
    y.grad = random(*y.shape, dtype="float16", seed=1).astype(y.dtype)
    y.backward()
    return [y.array, *(each.grad for each in inputs)]


def assert_matches_stock(ours, arrays, **options):
    expected = value_and_gradients(getattr(F, ours.__name__), arrays, "float64", **options)
    actual = value_and_gradients(ours, arrays, **options)
    assert [a.dtype for a in actual] == [a.dtype for a in (arrays[0], *arrays)]
    narrowest = max(
        TOLERANCE[a.dtype.name] for a in arrays if a.dtype != "float16" or a is arrays[0]
    )
    for a, e in zip(actual, expected, strict=True):
        assert_close(a, e, max(TOLERANCE[a.dtype.name], narrowest))


def axis(size, kernel, stride=1, pad=0, dilate=1, cover_all=False):
    out = get_conv_outsize(size, kernel, stride, pad, cover_all, dilate)
    return Axis(size, out, kernel, stride, pad, dilate)


def square(in_channels, out_channels, size, kernel, groups=1, **options):
    return Problem(in_channels, out_channels, groups, *[axis(size, kernel, **options)] * 2)


def options_of(problem):
    """The keywords for which Chainer's convolution_2d is this problem."""
    axes = problem.rows, problem.columns
    return {
        **{name: tuple(getattr(a, name) for a in axes) for name in ("stride", "pad", "dilate")},
        "groups": problem.groups,
        "cover_all": any(a.reach(a.out) > a.size + 2 * a.pad for a in axes),
    }


@st.composite
def problems(
    draw, kernels=(1, 2, 3, 5), strides=(1, 2, 3), pads=(0, 1, 3), dilates=(1, 2), least=1
):
    """Sizes and channel counts fall on both sides of every vector width and register block."""

    def pick(values):
        return draw(st.sampled_from(values))

    def one_axis(slack):
        kernel, stride, pad, dilate = map(pick, (kernels, strides, pads, dilates))
        size = max(1, (kernel - 1) * dilate + 1 - 2 * pad) + pick(slack)
        return axis(size, kernel, stride, pad, dilate, cover_all)

    cover_all, groups = pick([False, True]), pick([1, 1, 2, 3])
    counts = [count for count in (1, 2, 3, 4, 7, 8, 13, 16, 19, 33) if count >= least]
    rows, columns = one_axis([0, 1, 4, 9, 22]), one_axis([0, 2, 6, 13, 17, 35, 70])
    return Problem(groups * pick(counts), groups * pick(counts), groups, rows, columns)


def pass_case(problem, kind, images, dtype="float32"):
    """Operands whose output is all NaNs, and what stock Chainer puts there."""
    shapes = problem.x_shape(images), problem.w_shape, problem.y_shape(images)
    arrays = [random(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]
    x, w = (chainer.Variable(a.astype("d")) for a in arrays[:2])
    y = F.convolution_2d(x, w, **options_of(problem))
    y.grad = arrays[2].astype("d")
    y.backward()
    expected, bias = (x.grad, w.grad, y.array)[kind], None
    if kind is not Pass.BACKWARD_FILTER:
        bias = random(expected.shape[1], dtype=dtype)
        expected = expected + bias[:, None, None]
    arrays[kind] = numpy.full(shapes[kind], numpy.nan, dtype)
    return Operands(*arrays, bias), expected


@contextlib.contextmanager
def settings(**values):
    with contextlib.ExitStack() as stack:
        for name, value in values.items():
            stack.enter_context(chainer.using_config(name, value))
        yield


def entries():
    return list(runtime.shared.entries.values())


def algorithms_used():
    return {segment.option.algorithm for entry in entries() for segment in entry.plan.segments}


def forget_plans():
    """What a new process would know: the database alone."""
    runtime.shared.save()
    runtime.shared = runtime.Runtime()


def run_python(*arguments, ranks=None, **options):
    """Unlike ``mpiexec``, it keeps the caller's folder and thread count, and must succeed."""
    command = [*(launcher(ranks) if ranks else []), sys.executable, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def write_idx(path, array):
    header = bytes([0, 0, 8, array.ndim]) + numpy.array(array.shape, ">u4").tobytes()
    data = header + array.astype(numpy.uint8).tobytes()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
