"""Batch normalization, max pooling, ReLU, sums and linear layers as Chainer functions."""

import copy
import pickle
from functools import partial

import chainer
import chainer.functions as F
import chainer.links as L
import numpy
import pytest
import threadpoolctl
from chainer import gradient_check
from chainer.functions import relu as relu_by_name
from chainer.utils import type_check
from support import assert_close, assert_matches_stock, random, settings, value_and_gradients

import chainer_ub as ub
from chainer_ub.functions import _elementwise
from chainer_ub.native.kernels import Kernels


@pytest.fixture
def ran(monkeypatch):
    """The names of the kernels that have run. Chainer's own code would match the oracle too."""
    names, run = set(), Kernels.run
    monkeypatch.setattr(
        Kernels, "run", lambda k, name, *rest: names.add(name) or run(k, name, *rest)
    )
    return names


def is_ours(variable):
    return type(variable.creator).__module__.startswith("chainer_ub.")


@pytest.mark.parametrize("dtypes", ["ff", "dd", "ee", "ef", "fd"])
@pytest.mark.parametrize(
    ("shape", "parameters", "axis"),
    [
        ((6, 5), (5,), None),
        ((6, 5, 9, 7), (5,), None),
        ((6, 5, 4, 7), (5, 4), None),
        ((6, 9, 7, 5), (5,), (0, 1, 2)),
        ((5, 40), (5,), 1),
        ((5, 30, 4), (5, 4), (1,)),
    ],
)
def test_batch_normalization(shape, parameters, axis, dtypes, ran):
    if dtypes == "ee" and axis == (1,):
        pytest.skip("Chainer's own code runs, and sums in float16")
    vectors = [random(*parameters, dtype=dtypes[1], seed=seed) for seed in (1, 2)]
    arrays = [random(*shape, dtype=dtypes[0]), *vectors]
    assert_matches_stock(ub.functions.batch_normalization, arrays, axis=axis)
    assert ran == (set() if axis == (1,) else {"normalize", "normalize_gradient"})


@pytest.mark.parametrize("finetune", [False, True])
@pytest.mark.parametrize("shape", [(0, 3), (0, 3, 4, 4), (2, 3, 0, 4)])
def test_an_empty_batch_changes_no_statistic_and_has_no_gradient(shape, finetune):
    ours, unbroken = ub.links.BatchNormalization(3), L.BatchNormalization(3)
    for seed in range(2):
        for link in (ours, unbroken):
            link(random(5, 3, seed=seed), finetune=finetune)
        ours.cleargrads()
        y = ours(chainer.Variable(numpy.empty(shape, "f")), finetune=finetune)
        F.sum(y).backward()
        assert is_ours(y) and y.shape == shape
        assert not ours.gamma.grad.any() and not ours.beta.grad.any()
    assert ours.N == unbroken.N
    assert_close(ours.avg_mean, unbroken.avg_mean)
    assert_close(ours.avg_var, unbroken.avg_var)


@pytest.mark.parametrize("dtype", "efd")
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:, ::-1, ::2], numpy.asfortranarray])
def test_any_type_and_strides(dtype, view, ran):
    x = view(random(4, 3, 64, 45, dtype=dtype))
    assert_matches_stock(ub.functions.relu, [x])
    assert_matches_stock(ub.functions.max_pooling_2d, [x], ksize=3, stride=2)
    assert_matches_stock(ub.functions.batch_normalization, [x, *random(2, 3, dtype=dtype)])
    assert ran >= {"sweep_planes", "normalize", "normalize_gradient"}
    assert ("relu" in ran) == (dtype != "e")


def test_outputs_too_large_for_the_cache(ran):
    x = random(8, 3, 400, 448)
    assert_matches_stock(ub.functions.relu, [x])
    assert_matches_stock(ub.functions.batch_normalization, [x, *random(2, 3)])
    assert ran == {"relu", "relu_gradient", "normalize", "normalize_gradient"}


def test_indices_serve_upsampling():
    x = random(2, 3, 8, 8)
    (y, ours), (_, stock) = (f.max_pooling_2d(x, 2, return_indices=True) for f in (ub.functions, F))
    assert ours.dtype == stock.dtype and numpy.array_equal(ours, stock)
    assert F.upsampling_2d(y, ours, 2, outsize=(8, 8)).array.max() == x.max()


def fixed(x, gamma, beta, mean, root):
    with ub.patch():
        return F.fixed_batch_normalization(x, gamma, beta, mean, root * root + 1)


@pytest.mark.parametrize(
    ("function", "vectors", "kernels"),
    [
        (ub.functions.batch_normalization, 2, "normalize normalize_gradient"),
        (fixed, 4, "normalize normalize_gradient"),
        (ub.functions.relu, 0, "relu relu_gradient"),
        (partial(ub.functions.max_pooling_2d, ksize=3, stride=2, pad=1), 0, "sweep_planes"),
    ],
)
def test_first_and_second_derivatives(function, vectors, kernels, ran, monkeypatch):
    monkeypatch.setattr(_elementwise.OPS["relu"].nodes[0], "fewest_values", 0)
    inputs = random(3, 2, 5, 4, dtype="d"), *random(vectors, 2, dtype="d")
    gy = random(*function(*inputs).shape, dtype="d", seed=1)
    second = [random(*each.shape, dtype="d", seed=2) for each in inputs]
    gradient_check.check_backward(function, inputs, gy, eps=1e-6)
    gradient_check.check_double_backward(
        lambda *xs: function(*xs) ** 2, inputs, gy, second, eps=1e-6
    )
    assert ran >= set(kernels.split())


@pytest.mark.parametrize("options", [{}, {"use_gamma": False, "use_beta": False}, {"decay": 0.5}])
def test_the_link_keeps_chainers_statistics(options):
    ours = ub.links.BatchNormalization(axis=(0, 2, 3), **options)
    stock = L.BatchNormalization(axis=(0, 2, 3), dtype="d", **options)

    def step(seed, call=lambda link, x: link(x)):
        x = random(4, 3, 6, 5, seed=10 + seed) * 2 + 1
        actual = value_and_gradients(partial(call, ours), [x])
        expected = value_and_gradients(partial(call, stock), [x], "d")
        actual, expected = (
            [*results, link.avg_mean, link.avg_var]
            for results, link in ((actual, ours), (expected, stock))
        )
        for a, e in zip(actual, expected, strict=True):
            assert_close(a, e)
        assert ours.N == stock.N

    step(0)
    step(1, F.forget)
    for seed in (2, 3):
        step(seed, lambda link, x: link(x, finetune=True))
    with settings(train=False):
        step(4)
        assert is_ours(ours(random(1, 3, 2, 2)))
    assert is_ours(ours(random(2, 3, 2, 2))) and ours.N == 2


def test_one_sample_warns_as_in_chainer():
    with pytest.warns(UserWarning, match="no more than one sample"):
        y = ub.functions.batch_normalization(random(1, 3), *numpy.ones((2, 3), "f"))
    assert (y.array == 1).all()


class Network(chainer.Chain):
    def __init__(self, dtype="float32"):
        super().__init__()
        with self.init_scope(), settings(dtype=dtype):
            self.first = L.Convolution2D(3, 16, 3, pad=1, nobias=True, initialW=random(16, 3, 3, 3))
            self.norm = L.BatchNormalization(16)
            self.last = L.Linear(4096, 24, initialW=random(24, 4096))
        self.cleargrads()

    def forward(self, x):
        self.steps = [self.first(x)]
        for layer in self.norm, relu_by_name, lambda h: h + self.steps[0], self.pool, self.last:
            self.steps.append(layer(self.steps[-1]))
        return self.steps[-1]

    def pool(self, x):
        return F.max_pooling_2d(x, 3, 2)


@pytest.mark.parametrize("threads", [1, 2])
def test_patch_reaches_every_layer(threads):
    ours, stock, x = Network(), Network("float64"), random(4, 3, 32, 32)
    expected = value_and_gradients(stock, [x], "d")
    with threadpoolctl.threadpool_limits(threads), ub.patch():
        actual = value_and_gradients(ours, [x])
    assert all(map(is_ours, ours.steps)) and not any(map(is_ours, stock.steps))
    actual, expected = actual + grads(ours), expected + grads(stock)
    for a, e in zip(actual, expected, strict=True):
        assert_close(a, e)
    assert [step.creator.label for step in ours.steps] == [s.creator.label for s in stock.steps]


def grads(model):
    return [param.grad for _, param in sorted(model.namedparams())]


def test_convert_swaps_links_alone_and_the_model_still_copies():
    model = pickle.loads(pickle.dumps(ub.convert(Network())))
    model(random(2, 3, 32, 32))
    assert type(model.norm) is ub.links.BatchNormalization
    assert list(map(is_ours, model.steps)) == [True, True, False, False, False, False]
    with ub.patch():
        model(random(2, 3, 32, 32))
    assert numpy.array_equal(copy.deepcopy(model).norm.avg_var, model.norm.avg_var)


def test_sums_still_broadcast():
    a, b = random(64, 1024), random(1024)
    with ub.patch():
        assert numpy.array_equal((chainer.Variable(a) + chainer.Variable(b)).array, a + b)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"ksize": 0}, ValueError, "ksize must be at least 1, but it is 0"),
        ({"ksize": 2, "stride": (1, -1)}, ValueError, "stride must be at least 1"),
        ({"ksize": 2, "pad": -1}, ValueError, "pad must be at least 0"),
        ({"ksize": 2.5}, TypeError, "ksize must be a whole number"),
        ({"ksize": 9, "cover_all": False}, ValueError, "9x9 window is larger than the 4x4 input"),
    ],
)
def test_bad_windows(options, error, message):
    with pytest.raises(error, match=message):
        ub.functions.max_pooling_2d(random(1, 1, 4, 4), **options)


def test_bad_shapes_never_reach_a_kernel():
    x, good, short = random(2, 3, 4, 4), random(3), random(2)
    ub.functions.batch_normalization(x, good, good)
    for _ in range(2):  # A failed check is not remembered as passed.
        with pytest.raises(type_check.InvalidType):
            ub.functions.batch_normalization(x, short, short)
    with pytest.raises(type_check.InvalidType):
        ub.functions.batch_normalization(x, good, good, axis=(0, 1, 2))
    with settings(type_check=False), pytest.raises(ValueError, match="broadcast"):
        ub.functions.batch_normalization(x, short, short)
    y = ub.functions.max_pooling_2d(chainer.Variable(x), 2)
    with pytest.raises(ValueError, match="needs a gradient of shape"):
        y.creator.backward((0,), [chainer.Variable(x)])
