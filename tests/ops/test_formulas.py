"""Formulas, sums, masks, softmax and group normalization, for every instruction set."""

import itertools
import math

import chainer.functions as F
import numpy
import pytest
from support import assert_close, random, value_and_gradients

from chainer_ub.native.kernels import Kernels, instruction_sets
from chainer_ub.ops import softmax
from chainer_ub.ops.dropout import draw_mask
from chainer_ub.ops.elementwise import REFERENCES, elementwise, reference
from chainer_ub.ops.group_normalization import normalize_groups, normalize_groups_gradient

pytestmark = pytest.mark.parametrize("dtype", ["float32", "float64"])
EVERY_SET = [Kernels("ops", isa, 3) for isa in instruction_sets()]
ODD_VALUES = [numpy.nan, numpy.inf, -numpy.inf, 0.0, -0.0, -1.0, 2.0, 2.5, -0.75]


def gradient_for(y):
    return random(*y.shape, dtype="float16", seed=1).astype(y.dtype)  # As value_and_gradients's.


@numpy.errstate(all="ignore")
def test_formulas_on_odd_values_and_ties(dtype):
    arrays = numpy.array([*itertools.product(ODD_VALUES, repeat=3)], dtype).T
    tolerance = 16 * numpy.finfo(dtype).eps
    for name, kernels in itertools.product(REFERENCES, EVERY_SET):
        found = elementwise(kernels, name, *arrays, constants=(-1, 2))
        right = reference(name, arrays.astype("d"), (-1.0, 2.0))
        numpy.testing.assert_allclose(found, right, tolerance, tolerance, err_msg=name)


@pytest.mark.parametrize(
    "name", ["exp", "log", "sigmoid", "tanh", "elu", "softplus", "erf", "erfc"]
)
@numpy.errstate(all="ignore")
def test_curves_are_right_to_a_few_last_places(name, dtype):
    sizes = numpy.exp(random(4000, dtype="d") * [[1], [4], [200]]).ravel()
    x = numpy.concatenate([sizes, -sizes]).astype(dtype)
    right = reference(name, [x.astype("d")], (1.0, 1.0))
    if name == "erfc":  # SciPy's is the less accurate.
        right = numpy.vectorize(math.erfc)(x.astype("d"))
    rounded, tiny = right.astype(dtype), numpy.finfo(dtype).tiny
    is_finite = numpy.isfinite(rounded)
    places = 6 + (2 * x.clip(0, 30) ** 2 if name == "erfc" else 0)
    allowed = places * numpy.spacing(abs(rounded)) + tiny * (abs(right) < tiny)
    for kernels in EVERY_SET:
        found = elementwise(kernels, name, x, constants=(1, 1))
        assert (abs(found - right) <= allowed)[is_finite].all()
        numpy.testing.assert_array_equal(found[~is_finite], rounded[~is_finite])


def operand(draw, shape, dtype):
    """Broadcast, transposed, reversed or spaced out, or else dense."""
    own = [size if draw.random() < 0.75 else 1 for size in shape]
    order = draw.permutation(len(own)) if draw.random() < 0.3 else range(len(own))
    steps = draw.choice([1, -1, 2], len(own), p=[0.8, 0.1, 0.1])
    values = draw.random([own[axis] * abs(steps[axis]) for axis in order], "f") - 0.25
    values = numpy.asarray(values > 0 if dtype == "bool" else values, dtype)
    view = values.transpose(numpy.argsort(order))[(*(slice(None, None, s) for s in steps), ...)]
    return numpy.broadcast_to(view, shape) if draw.random() < 0.3 else view


def test_any_strides_and_any_sums(dtype):
    draw = numpy.random.default_rng(0)
    for _ in range(120):
        shape = draw.choice([1, 2, 3, 7, 16, 49, 130, 1100, 5000, 70_001], draw.integers(5))
        while shape.prod() > 300_000:
            shape[draw.integers(len(shape))] = 3
        flags, a, b = (operand(draw, shape, each) for each in ("bool", dtype, dtype))
        for name, arrays in ("where", (flags, a, b)), ("times", (a, b)), ("identity", (a,)):
            values = numpy.asarray(reference(name, arrays, ()))
            axes = tuple(numpy.flatnonzero(draw.random(values.ndim) < 0.5))
            right = numpy.asarray(values.sum(axes, numpy.longdouble, keepdims=True) / 3)
            bound = abs(values).sum(axes, "d", keepdims=True) * 1e-14 + abs(right) * 1e-7 * (
                dtype == "float32"
            )
            for kernels in EVERY_SET:
                assert numpy.array_equal(elementwise(kernels, name, *arrays), values)
                sums = elementwise(kernels, name, *arrays, sum_to=right.shape, divisor=3)
                assert sums.dtype == dtype and (abs(sums - right) <= bound).all()
            alone = kernels._replace(threads=1)
            assert (elementwise(alone, name, *arrays, sum_to=right.shape, divisor=3) == sums).all()


@pytest.mark.parametrize("kernels", EVERY_SET, ids=instruction_sets())
def test_masks_and_the_generator_follow_numpy(kernels, dtype):
    ours, theirs = numpy.random.MT19937(1), numpy.random.MT19937(1)
    rand = numpy.random.RandomState(theirs).rand
    for size, skipped in itertools.product([1, 311, 312, 313, 1248, 1560, 9001], [0, 1, 311, 0]):
        ours.random_raw(skipped), theirs.random_raw(skipped)
        numbers = rand(size)
        # One of the numbers themselves, or the next float: only the second word tells them apart.
        ratio = numpy.nextafter(numbers[size // 2], skipped % 2 or numbers[size // 2])
        mask = draw_mask(kernels, ours, (size,), dtype, ratio)
        assert numpy.array_equal(mask, ((numbers >= ratio) / (1 - ratio)).astype(dtype))
        numpy.testing.assert_equal(ours.state, theirs.state)


SHAPES = [(5, 1), (300, 10), (3, 16), (4, 37), (2, 20_011), (3, 5, 3), (2, 70, 16), (2, 4, 9, 131)]


@pytest.mark.parametrize("shape", SHAPES)
def test_softmax_and_its_loss(shape, dtype):
    x, weights = random(*shape, dtype=dtype) * 3 + 200, random(shape[1], dtype="d")
    t = numpy.random.default_rng(0).integers(-1, shape[1], (shape[0], *shape[2:]))
    options = {"t": t, "class_weight": weights, "reduce": "no"}
    expected = [
        *value_and_gradients(F.softmax, [x], "d"),
        *value_and_gradients(F.log_softmax, [x], "d"),
        *value_and_gradients(F.softmax_cross_entropy, [x], "d", **options),
    ]
    for kernels in EVERY_SET:
        actual = []
        for is_log in (False, True):
            y = softmax.softmax(kernels, x, 1, is_log)
            actual += [y, softmax.softmax_gradient(kernels, y, gradient_for(y), 1, is_log)]
        losses, kept = softmax.softmax_loss(kernels, x, t, -1, weights)
        actual += [losses, softmax.softmax_loss_gradient(kernels, x, kept, gradient_for(losses))]
        for ours, stock in zip(actual, expected, strict=True):
            assert_close(ours, stock)


@numpy.errstate(all="ignore")
def test_softmax_and_the_best_class_on_odd_values(dtype):
    rows = numpy.array([*itertools.product(ODD_VALUES, repeat=3)], dtype)
    for x, kernels in itertools.product([rows, rows.T[None]], EVERY_SET):
        for is_log, stock in enumerate((F.softmax, F.log_softmax)):
            found = softmax.softmax(kernels, x, 1, is_log)
            numpy.testing.assert_allclose(found, stock(x).array, 1e-6, 1e-6)
        assert (softmax.best_class(kernels, rows.T[None]) == rows.argmax(1)).all()


@pytest.mark.parametrize(
    ("shape", "groups"),
    [((150, 37), 1), ((3, 20_011), 1), ((70, 12), 3), ((9, 6, 2, 2), 2), ((2, 4, 70, 131), 4)],
)
def test_group_normalization(shape, groups, dtype):
    x, (gamma, beta) = random(*shape, dtype=dtype) + 9, random(2, shape[1], dtype=dtype)
    expected = value_and_gradients(
        lambda x, *rest: F.group_normalization(x, groups, *rest, eps=0.25), (x, gamma, beta), "d"
    )
    for kernels in EVERY_SET:
        y, moments = normalize_groups(kernels, x, groups, gamma, beta, 0.25)
        gradients = normalize_groups_gradient(kernels, x, gradient_for(y), groups, gamma, moments)
        for ours, stock in zip((y, *gradients), expected, strict=True):
            assert_close(ours, stock)
