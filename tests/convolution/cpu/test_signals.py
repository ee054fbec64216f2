"""Winograd's algorithm along one axis, against stock Chainer in float64."""

import itertools

import numpy
import pytest
import threadpoolctl
from support import assert_close, axis, pass_case

from chainer_ub.convolution import executor
from chainer_ub.convolution.cpu import apart, signals
from chainer_ub.convolution.cpu.engine import CpuEngine
from chainer_ub.convolution.executor import Setup
from chainer_ub.convolution.problem import Axis, Pass, Problem
from chainer_ub.native.kernels import instruction_sets


@pytest.fixture(autouse=True, scope="module")
def one_blas_thread():
    with threadpoolctl.threadpool_limits(1):
        yield


def check(engines, problem, dtype, size):
    for kind in Pass:
        operands, expected = pass_case(problem, kind, 2 * size, dtype)
        for engine in engines:
            task = engine.task(problem, kind, operands)
            operands[kind].fill(numpy.nan)
            executor.run_once(
                engine, task, Setup(engine.algorithm(task, "winograd1d"), size), operands
            )
            assert_close(operands[kind], expected, 1e-12 if dtype == "d" else None)


def test_matches_stock(monkeypatch):
    monkeypatch.setattr(apart, "_FEWEST_POSITIONS", 0)
    rng = numpy.random.default_rng(0)
    engines = list(map(CpuEngine, instruction_sets(), [1, 3, 2]))
    steps = [(1, 1), (2, 1), (4, 1), *((1, dilate) for dilate in (2, 3, 4, 8, 16, 21))]
    for case, ((stride, dilate), taps) in enumerate(itertools.product(steps, [2, 3, 4, 5, 6, 9])):
        kernel, pad = taps * stride - int(rng.integers(stride)), int(rng.choice([0, 1, 5, 14]))
        size = (kernel - 1) * dilate + 1 + int(rng.choice([0, 3, 30, 200, 200, 900]))
        along = axis(size, kernel, stride, pad, dilate, cover_all=case % 4 == 0)
        count = int(rng.choice([1, 1, 2, 5]))
        axes = [Axis(count, count, 1), along][:: -1 if stride == 1 and case % 5 == 0 else 1]
        groups = int(rng.choice([1, 1, 2]))
        channels = [groups * int(each) for each in rng.choice([1, 3, 9, 16], 2)]
        check(
            engines,
            Problem(*channels, groups, *axes),
            "fd"[case % 7 % 2],
            [1, 2, 1, 5][case % 11 % 4],
        )


@pytest.mark.parametrize("kernel", [5, 7])
def test_long_sums_move_on_to_the_gradient(monkeypatch, kernel):
    monkeypatch.setattr(signals, "_MOST_SUMMED_TILES", 2000)
    problem = Problem(8, 8, 1, Axis(1, 1, 1), axis(9000, kernel, pad=2))
    check([CpuEngine(instruction_sets()[-1], 2)], problem, "f", 2)
