"""A NaN or an infinity reaches the values that it reaches in Chainer, and no others."""

import chainer
import chainer.functions as F
import numpy
import pytest
import threadpoolctl
from support import algorithms_used, assert_close, random

import chainer_ub as ub
from chainer_ub.convolution import timing
from chainer_ub.convolution.database import Timing


def results(function, x, w, gy, **options):
    x, w = chainer.Variable(x), chainer.Variable(w)
    with numpy.errstate(all="ignore"):
        y = function(x, w, **options)
        y.grad = gy
        y.backward()
    return y.array, x.grad, w.grad


@pytest.mark.parametrize(
    ("algorithm", "taps", "options"),
    [
        ("winograd", 3, {"pad": 1}),
        ("winograd", 3, {"groups": 2}),
        ("winograd8", 5, {"pad": 2}),
        ("winograd5", 3, {"stride": 2}),
        ("direct", 3, {"pad": 1}),
        ("direct", 3, {"stride": 2}),
        ("depthwise", 3, {"groups": 32}),
        ("depthwise", 5, {"groups": 32, "stride": 2, "pad": 2}),
        ("im2col", 3, {"stride": 2}),
        ("packed", 3, {"stride": 2, "pad": 1}),
    ],
)
def test_they_stay_where_chainer_has_them(monkeypatch, thorough, algorithm, taps, options):
    def favour(engine, task, setup, *rest):
        return Timing(0.0, setup.size * (1e-7 if setup.algorithm.name == algorithm else 1e-6))

    monkeypatch.setattr(timing, "_time", favour)
    x, w = random(2, 32, 12, 14), random(32, 32 // options.get("groups", 1), taps, taps)
    gy = random(*F.convolution_2d(x, w, **options).shape)
    blas = threadpoolctl.ThreadpoolController()
    places = (0, 0), (2, 3), (1, 0), (-1, -1), (3, -1), (-1, 2)
    for index, (row, column) in enumerate(places * 2):
        arrays = [x.copy(), w, gy.copy()]
        arrays[index // 6 * 2][1, 5 * index % 32, row, column] = (numpy.nan, numpy.inf)[index % 2]
        ours = results(ub.functions.convolution_2d, *arrays, **options)
        with blas.limit(limits=1):  # Its idle threads would spin.
            stock = results(F.convolution_2d, *arrays, **options)
        for actual, wanted in zip(ours, stock, strict=True):
            finite = numpy.isfinite(wanted)
            numpy.testing.assert_array_equal(numpy.isfinite(actual), finite)
            assert_close(actual[finite], wanted[finite])
    assert algorithms_used() == {algorithm}
