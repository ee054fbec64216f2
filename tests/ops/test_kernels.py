"""The fused kernels, for every instruction set, against stock Chainer in float64."""

import chainer.functions as F
import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, axis, random, value_and_gradients

from chainer_ub.native.kernels import Kernels, instruction_sets
from chainer_ub.ops.elementwise import elementwise
from chainer_ub.ops.normalization import normalize, normalize_fixed, normalize_gradient
from chainer_ub.ops.pooling import Window, max_pool, max_pool_gradient, winning_taps
from chainer_ub.ops.products import product

each_isa = pytest.mark.parametrize("isa", instruction_sets())
types, threads = st.sampled_from(["float32", "float64"]), st.sampled_from([1, 2, 5])
ODD_VALUES = [numpy.nan, numpy.inf, -numpy.inf, 0.0, -0.0]


def gradient_for(y):
    return random(*y.shape, dtype="float16", seed=1).astype(y.dtype)  # As value_and_gradients's.


@given(
    outer=st.sampled_from([3, 7, 70]),
    channels=st.sampled_from([1, 3, 17, 40]),
    inner=st.sampled_from([1, 4, 49, 256, 257, 1030]),
    dtype=types,
    threads=threads,
)
def test_normalization(outer, channels, inner, dtype, threads):
    x = random(outer, channels, inner, dtype=dtype) + 0.5
    gamma, beta, mean, root = (random(channels, dtype=dtype, seed=seed) for seed in range(4))
    gy, fixed, inv_std = gradient_for(x), (gamma, beta, mean, root**2), (root**2 + 0.25) ** -0.5
    expected = [
        x.astype("d").var(axis=(0, 2)),
        *value_and_gradients(F.batch_normalization, (x, gamma, beta), "d", eps=0.25),
        *value_and_gradients(F.fixed_batch_normalization, (x, *fixed), "d", eps=0.25)[:4],
    ]
    for kernels in (Kernels("ops", isa, threads) for isa in instruction_sets()):
        y, (_, own_mean, own_var, own_inv_std, _, _) = normalize(kernels, x, gamma, beta, 0.25)
        actual = [own_var, y]
        actual += normalize_gradient(kernels, x, gy, (gamma, own_mean, own_inv_std), 0.25, False)
        actual.append(normalize_fixed(kernels, x, fixed, 0.25))
        actual += normalize_gradient(kernels, x, gy, (gamma, mean, inv_std), 0.25, True)
        for ours, stock in zip(actual, expected, strict=True):
            assert_close(ours, stock)


@each_isa
@pytest.mark.parametrize("inner", [5, 900])
def test_a_mean_far_from_zero_leaves_the_variance_exact(isa, inner):
    x = random(16, 4, inner) + numpy.array([0, 30, 1e4, 0], "f")[:, None]
    x[:, 3] = 1e20  # Its square overflows.
    _, (_, mean, var, *_) = normalize(Kernels("ops", isa, 1), x, *numpy.ones((2, 4), "f"), 1e-5)
    numpy.testing.assert_allclose(mean, x.astype("d").mean(axis=(0, 2)), 1e-6, 1e-7)
    numpy.testing.assert_allclose(var, x.astype("d").var(axis=(0, 2)), 1e-5)


@each_isa
@pytest.mark.parametrize("inner", [5, 900])
def test_a_nan_or_an_infinity_stays_in_its_channel(isa, inner):
    x = random(4, 3, inner)
    x[1, 0, 2], x[2, 1, 3] = numpy.nan, numpy.inf
    y, (_, mean, *_) = normalize(Kernels("ops", isa, 1), x, *numpy.ones((2, 3), "f"), 1e-5)
    assert numpy.isnan(y[:, :2]).all() and numpy.isfinite(y[:, 2]).all()
    assert numpy.isnan(mean[0]) and mean[1] == numpy.inf


@st.composite
def windows(draw):
    cover_all = draw(st.booleans())

    def one_axis(slack):
        kernel, stride, pad = (draw(st.integers(*r)) for r in ((1, 5), (1, 3), (0, 3)))
        size = max(1, kernel - 2 * pad) + draw(st.sampled_from(slack))
        return axis(size, kernel, stride, pad, cover_all=cover_all)[:5]

    return Window(*zip(one_axis([0, 1, 6]), one_axis([0, 3, 14, 33, 70]), strict=True)), cover_all


@each_isa
@given(case=windows(), dtype=types, threads=threads, is_odd=st.booleans())
def test_max_pooling_has_chainers_ties_nans_and_padding(isa, case, dtype, threads, is_odd):
    (window, cover_all), kernels = case, Kernels("ops", isa, threads)
    x = random(2, 3, *window.plane, dtype=dtype).round()
    if is_odd:
        x = numpy.random.default_rng(0).choice(ODD_VALUES, x.shape, p=[0.1, 0.1, 0.6, 0.1, 0.1])
        x = x.astype(dtype)
    steps = window.kernel, window.stride, window.pad
    y, winners = max_pool(kernels, x, window)
    expected, indexes = F.max_pooling_2d(x, *steps, cover_all, return_indices=True)
    numpy.testing.assert_array_equal(y, expected.array)
    numpy.testing.assert_array_equal(winning_taps(winners, y.shape), indexes)
    _, gx = value_and_gradients(lambda x: F.max_pooling_2d(x, *steps, cover_all), [x], "d")
    assert_close(max_pool_gradient(kernels, gradient_for(y), window, winners), gx)


@each_isa
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("size", [1, 37, 40_003])
def test_elementwise_has_numpys_bits(isa, dtype, size):
    kernels, choose = Kernels("ops", isa, 2), numpy.random.default_rng(0).choice
    a, b = choose([*ODD_VALUES, -1.5, 2.5], (2, size)).astype(dtype)
    with numpy.errstate(invalid="ignore"):
        expected = {"relu": numpy.maximum(a, 0), "relu_gradient": b * (a > 0), "add": a + b}
    for name, wanted in expected.items():
        numpy.testing.assert_array_equal(elementwise(kernels, name, a, b), wanted)


@each_isa
@given(
    shape=st.tuples(*[st.sampled_from([1, 2, 33, 130])] * 3),
    orders=st.tuples(*[st.sampled_from("CF")] * 2),
    dtype=types,
)
def test_products(isa, shape, orders, dtype):
    a = numpy.asarray(random(*shape[:2], dtype=dtype), order=orders[0])
    b = numpy.asarray(random(*shape[1:], dtype=dtype, seed=1), order=orders[1])
    assert_close(product(Kernels("ops", isa, 3), a, b), a.astype("d") @ b.astype("d"))
