"""The products' kernel, for every instruction set, against NumPy in float64."""

import itertools

import numpy
import pytest
from support import assert_close

from chainer_ub.native.errors import Refusal
from chainer_ub.native.kernels import Kernels, instruction_sets
from chainer_ub.ops.matmul import matmul

SMALL = [1, 2, 3, 5, 7, 8, 14, 16, 17, 33, 48, 67, 130]
# Past the sizes at which the blocks repeat, A is packed, and the threads take more parts.
LARGE = [(300, 1100, 270), (5, 1100, 70), (1100, 70, 300), (20, 200, 700), (2, 3, 3000)]
LARGE += [(30, 203, 1100), (15, 99, 1030), (8, 70, 130)]  # These are computed as their transposes.
BATCHES = [((), ()), ((3,), ()), ((), (2,)), ((2, 1), (3,)), ((2, 3, 2), (2, 3, 2))]


def laid_out(random, shape, dtype, order=None):
    """In any order of axes, between NaNs, and now and then with gaps, backwards or repeated."""
    order = random.permutation(len(shape)) if order is None else order
    steps = random.choice([1] * 8 + [2, -1], len(shape))
    room = [shape[axis] * abs(steps[axis]) + 2 for axis in order]
    whole = numpy.full(room, numpy.nan, dtype).transpose(numpy.argsort(order))
    array = whole[tuple(slice(1, -1) for _ in shape)][tuple(slice(None, None, s) for s in steps)]
    array[...] = random.standard_normal(shape)
    return numpy.broadcast_to(array[..., :1, :], shape) if random.random() < 0.05 else array


@pytest.mark.parametrize("isa", instruction_sets())
def test_any_shapes_and_strides(isa):
    random = numpy.random.default_rng(0)
    cases = [(random.choice(SMALL, 3), BATCHES[i % 5], (None, None)) for i in range(200)]
    orders = list(itertools.product([(0, 1), (1, 0)], repeat=2))
    cases += itertools.product(LARGE, BATCHES[:1], orders)
    for (m, n, k), batches, orders in cases:
        dtype, kernels = random.choice(["f", "d"]), Kernels("ops", isa, int(random.integers(1, 4)))
        a = laid_out(random, (*batches[0], m, k), dtype, orders[0])
        b = laid_out(random, (*batches[1], k, n), dtype, orders[1])
        expected, bias = a.astype("d") @ b.astype("d"), random.standard_normal(n).astype(dtype)
        assert_close(matmul(kernels, a, b, bias), expected + bias)
        whole = numpy.full((*expected.shape[:-1], n + 3), 7, dtype)
        matmul(kernels, a, b, whole[..., :n], whole[..., :n])
        assert_close(whole[..., :n], expected + 7)
        assert (whole[..., n:] == 7).all()


@pytest.mark.parametrize("isa", instruction_sets())
def test_an_infinity_or_a_nan_reaches_its_own_row_and_column_alone(isa):
    for m, orders in itertools.product([3, 21], itertools.product("CF", repeat=2)):
        a, b = numpy.ones((m, 41), "f", orders[0]), numpy.ones((41, 19), "f", orders[1])
        a[-1, -1], b[-1, -1] = numpy.inf, numpy.nan
        expected = (a[:, :, None] * b).sum(axis=1)
        numpy.testing.assert_array_equal(matmul(Kernels("ops", isa, 1), a, b), expected)


@pytest.mark.parametrize("shapes", [[(2, 3), (4, 5)], [(2, 0), (0, 5)], [(2, 3, 3), (3, 3, 3)]])
def test_what_is_empty_or_does_not_fit_is_refused(shapes):
    with pytest.raises(Refusal):
        matmul(Kernels("ops", instruction_sets()[-1], 1), *map(numpy.ones, shapes))
