"""The nodes whose backward pass applies no nodes, in every way that Chainer runs a graph."""

import runpy
from contextlib import nullcontext
from functools import partial

import chainer
import chainer.functions as F
import chainer.links as L
import numpy
import pytest
from support import ROOT, assert_close, random, value_and_gradients

import chainer_ub as ub

EXAMPLES = runpy.run_path(str(ROOT / "tests/functions/examples/elementwise.py"))["EXAMPLES"]
X = random(4, 8, 32, 33)
LABELS = numpy.random.default_rng(0).integers(0, 8, (4, 32, 33), "int32")


def assert_as_stock(run):
    expected = run()
    with ub.patch():
        actual = run()
    for ours, stock in zip(actual, expected, strict=True):
        assert (ours is None) == (stock is None)
        if stock is not None:
            assert type(ours) is type(stock) and ours.dtype == stock.dtype
            assert_close(ours, stock)


@pytest.mark.parametrize("name", sorted(EXAMPLES.keys() - {"softmax_cross_entropy"}))
def test_second_derivatives(name):
    function, *shapes = EXAMPLES[name]

    def run():
        xs = [chainer.Variable(random(*s, dtype="d", seed=i)) for i, s in enumerate(shapes)]
        y = function(*xs)
        first = chainer.grad([F.sum(F.sin(y))], xs, enable_double_backprop=True)
        second = chainer.grad([sum(F.sum(g * g) for g in first)], xs)
        return [each.array for each in (*first, *second)]

    assert_as_stock(run)


@pytest.mark.parametrize(
    "function",
    [
        partial(F.leaky_relu, slope=-0.3),
        partial(F.elu, alpha=-1),
        F.selu,
        lambda x: F.clip(x * 0 + 0.1, None, numpy.float64(0.1)) * x,
        lambda x: abs(x) ** 1.5 + x**-2 / numpy.sqrt(7) + x**0,
        lambda x: F.relu(x.transpose(0, 2, 3, 1)) * X.transpose(0, 2, 3, 1),
        lambda x: F.scale(x, F.mean(x, (2, 3)), axis=0) - F.sum(x, (0, -1), keepdims=True),
        lambda x: F.average(x, 1, F.exp(x[0, :, 0, 0])) / F.mean(x * x),
        lambda x: F.sum(x, ()) + F.sum(x[:, :0], 1, keepdims=True) + F.sigmoid(x[0, 0, 0, 0]),
        lambda x: F.softmax(x[..., ::2], -2) + F.log_softmax(x[..., ::2], 0),
        lambda x: F.cast(F.tanh(F.cast(x, "float16")) * 2, "float32"),
        lambda x: F.where(X[0, 0] > 0, x, numpy.array(-9, "f")),
        lambda x: F.dropout(x, mask=X > 0) + F.dropout(x, mask=X[0]),
        lambda x: F.softmax_cross_entropy(
            x, LABELS - 3, ignore_label=1
        ),  # They count from the end.
        lambda x: F.softmax_cross_entropy(x, LABELS, False, False, X[0, :, 0, 0], 2),
        lambda x: F.softmax_cross_entropy(x, LABELS, enable_double_backprop=True),
        lambda x: F.softmax_cross_entropy(x, F.softmax(-X).array),
        lambda x: F.softmax_cross_entropy(x, LABELS * 0 - 1),
        lambda x: F.sigmoid_cross_entropy(x, X.round().clip(-1, 1).astype("b"), reduce="no"),
        lambda x: x * float(F.accuracy(x.array, LABELS, ignore_label=2).array),
    ],
)
def test_other_spellings_and_what_is_left_to_chainer(function):
    assert_as_stock(lambda: value_and_gradients(function, [X]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + X[..., 1:],
        lambda x: F.sum(x, (1, -3)),
        lambda x: F.softmax(x, 4),
        lambda x: F.softmax_cross_entropy(x, LABELS + 1),
        lambda x: F.group_normalization(x, 3, X[0, :, 0, 0], X[0, :, 0, 0]),
        lambda x: F.layer_normalization(x[0, 0], X[0, :, 0, 0], X[0, :, 0, 0]),
        lambda x: F.where(X, x, x),
    ],
)
@pytest.mark.parametrize("type_check", [True, False])
def test_errors_are_chainers(function, type_check):
    outcomes = []
    for mode in nullcontext(), ub.patch():
        with mode, chainer.using_config("type_check", type_check):
            try:
                outcomes.append(function(chainer.Variable(X)).shape)
            except Exception as error:
                outcomes.append(repr(error))
    assert outcomes[0] == outcomes[1] and (isinstance(outcomes[0], str) or not type_check)


@pytest.mark.parametrize("generator", [numpy.random.MT19937, numpy.random.PCG64])
def test_dropout_draws_chainers_masks(generator):
    def run():
        numpy.random.set_bit_generator(generator(3))
        before = numpy.random.randn(), numpy.random.randint(9)  # Half of a pair, and one word.
        y, mask = F.dropout(X.T, numpy.float32(0.1), return_mask=True)
        return [before, y.array, mask, mask.dtype, F.dropout(X, 0).array, numpy.random.randn(3)]

    own = numpy.random.get_bit_generator()
    try:
        numpy.testing.assert_equal(ub.patch()(run)(), run())
    finally:
        numpy.random.set_bit_generator(own)


@pytest.mark.parametrize("gate", [F.sigmoid, F.ndtr])
def test_a_gate_is_passed_over_only_if_nothing_can_see_it(gate, monkeypatch):
    def run(keeps):
        x = chainer.Variable(X)
        h = x * 2
        shared = gate(h)
        y, kept = gate(h) * h + h * shared + shared, shared if keeps else x
        del shared
        F.sum(y * X).backward(retain_grad=True)
        return x.grad, h.grad, kept.grad

    assert_as_stock(partial(run, True))
    assert_as_stock(partial(run, False))

    class Seen(chainer.FunctionHook):
        def backward_preprocess(self, node, *arrays):
            labels.append(node.label)

    labels, stock = [], type(gate(X).creator)
    with ub.patch():
        with Seen():
            run(False)
        assert labels.count(gate(X).creator.label) == 2
        monkeypatch.setattr(type(gate(X).creator), "backward", None)
        assert type(gate(X).creator) is not stock
        value_and_gradients(lambda x: (h := x * 2) * gate(h), [X])


class Block(chainer.Chain):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.norm = L.LayerNormalization(600)
            self.gain = chainer.Parameter(random(600))

    def body(self, x):
        h = self.norm(x) * self.gain
        return F.softmax(F.relu(h) + F.leaky_relu(h) * F.sigmoid(h) - F.clip(h, -1.0, 1.0)) * 3


class StaticBlock(Block):
    @chainer.static_graph
    def __call__(self, x):
        return self.body(x)


def test_static_graphs_and_forgotten_ones():
    plain, static = Block(), StaticBlock()
    for seed in range(3):
        x = random(64, 600, seed=seed)
        plain.cleargrads(), static.cleargrads()
        expected = [*value_and_gradients(plain.body, [x]), plain.gain.grad]
        with ub.patch():
            replayed = [*value_and_gradients(static, [x]), static.gain.grad]
            plain.cleargrads()
            again = [*value_and_gradients(partial(F.forget, plain.body), [x]), plain.gain.grad]
        for actual in replayed, again:
            for ours, stock in zip(actual, expected, strict=True):
                assert_close(ours, stock)


def swish_and(use, h):
    gate = F.sigmoid(h)
    return h * gate + use(gate)


@pytest.mark.parametrize(
    "later",
    [
        lambda h: F.sigmoid(h) * h,
        lambda h: F.sigmoid(h) * F.sigmoid(h),
        lambda h: F.sigmoid(h) * h.array,
        lambda h: F.sigmoid(h) * (h + 1),
        lambda h: chainer.grad([h * F.sigmoid(h)], [h], enable_double_backprop=True)[0],
        partial(swish_and, F.tanh),
        partial(swish_and, lambda gate: gate.array),
    ],
)
def test_a_deferred_sigmoid_serves_any_use(later):
    def run():
        value_and_gradients(lambda x: (h := x * 2) * F.sigmoid(h), [X])
        products.append((h := chainer.Variable(X) * 2) * F.sigmoid(h))
        return value_and_gradients(lambda x: later(x * 2), [X])

    products = []
    assert_as_stock(run)
    assert [y.creator.inputs[1].data is None for y in products] == [False, True]
