"""The ``NStep`` links and functions under ``patch``, against stock Chainer in float64."""

import contextlib
import copy
import gc
import itertools

import chainer
import chainer.functions as F
import chainer.links as L
import numpy
import pytest
from parallel.scripts import looks_ahead
from ranks import on_ranks
from support import assert_close, random

import chainer_ub as ub
from chainer_ub._chainer.graph import nodes_behind
from chainer_ub.functions import _recurrent
from chainer_ub.native.kernels import Kernels, instruction_sets
from chainer_ub.ops import recurrent

LINKS = [
    getattr(L, f"NStep{way}{cell}")
    for cell in ("LSTM", "GRU", "RNNTanh", "RNNReLU")
    for way in ("", "Bi")
]


@pytest.fixture(autouse=True)
def no_kfac_left_by_other_tests():
    if _recurrent.has_observers():
        gc.collect()


def is_fused(y):
    return any(type(node) is _recurrent.Recurrence for node in nodes_behind(y))


def made(link_class, layers, width, units, dtype="f", dropout=0.25):
    with chainer.using_config("dtype", numpy.dtype(dtype)):
        link = link_class(layers, width, units, dropout)
    for seed, (_, param) in enumerate(sorted(link.namedparams())):
        param.array[...] = random(*param.shape, seed=seed) / (2 * param.shape[-1]) ** 0.5
    link.cleargrads()
    return link


def results(link, lengths, by_step=False, has_states=True, used=slice(None), order=1):
    """The outputs, the gradients, the next random number, and whether our nodes ran."""
    dtype, width = link.ws[0][0].dtype, link.ws[0][0].shape[1]

    def variable(*shape, seed):
        return chainer.Variable(random(*shape, seed=seed).astype(dtype))

    shape = len(link), max(lengths) if by_step else len(lengths), link.out_size
    states = [variable(*shape, seed=i) if has_states else None for i in range(link.n_cells)]
    xs = [variable(length, width, seed=seed) for seed, length in enumerate(lengths)]
    numpy.random.seed(0)
    if by_step:
        *last, ys = link.rnn(link.n_layers, link.dropout, *states, link.ws, link.bs, xs)
    else:
        *last, ys = link(*states, xs)
    assert type(ys) is (tuple if by_step else list)
    outputs = [*last, *ys]
    loss = sum(F.sum(y * variable(*y.shape, seed=i).array) for i, y in enumerate(outputs[used]))
    inputs = [*xs, *states[: len(states) * has_states], *(p for _, p in sorted(link.namedparams()))]
    fused = is_fused(loss)
    if order == 2:
        first = chainer.grad([loss], inputs, enable_double_backprop=True)
        loss = sum(F.sum(each**2) for each in first if each is not None)
    loss.backward()
    gradients = [0 * each.array if each.grad is None else each.grad for each in inputs]
    return [each.array for each in outputs] + gradients, numpy.random.rand(), fused


def assert_as_stock(link_class, sizes, dtype, *arguments, **options):
    expected, number, _ = results(made(link_class, *sizes, "d"), *arguments, **options)
    with ub.patch():
        actual, *rest = results(made(link_class, *sizes, dtype), *arguments, **options)
    assert rest == [number, True]
    assert not any(itertools.starmap(numpy.shares_memory, itertools.combinations(actual[-8:], 2)))
    for ours, stock in zip(actual, expected, strict=True):
        assert ours.dtype == dtype
        assert_close(ours, stock)


@pytest.mark.parametrize("link_class", LINKS)
@pytest.mark.parametrize("isa", instruction_sets())
def test_values_gradients_and_masks(monkeypatch, isa, link_class):
    draw = numpy.random.default_rng([LINKS.index(link_class), *isa.encode()])
    monkeypatch.setattr(recurrent, "_SMALLEST_PART", 1)
    for by_step, units in (False, draw.choice([3, 16, 37])), (True, draw.choice([1, 70, 150])):
        kernels = Kernels("ops", isa, int(draw.integers(1, 4)))
        monkeypatch.setattr(_recurrent, "kernels_for", lambda *_, kernels=kernels: kernels)
        lengths = draw.integers(1, 10 if by_step else 5, draw.integers(1, 5 if by_step else 10))
        assert_as_stock(
            link_class,
            (int(draw.integers(1, 3)), int(draw.choice([1, 5, 40])), int(units)),
            draw.choice(["f", "d"]),
            sorted(lengths, reverse=True) if by_step else lengths,
            by_step,
            has_states=by_step or draw.random() < 0.5,
            used=draw.choice([slice(None), slice(None), slice(1), slice(-by_step, None)]),
        )


@pytest.mark.parametrize("link_class", [L.NStepBiLSTM, L.NStepGRU, L.NStepBiRNNTanh])
def test_second_derivatives(link_class):
    assert_as_stock(link_class, (2, 3, 4), "d", [2, 3, 1], order=2)


def test_second_derivatives_of_tied_and_dependent_inputs():
    def gradient():
        w, x = chainer.Variable(random(4, 4, dtype="d")), chainer.Variable(random(2, 4, dtype="d"))
        _, ys = F.n_step_gru(1, 0, F.tanh(x)[None], [[w] * 6], [[w[0]] * 6], [x, x @ w])
        first = chainer.grad([ys[1]], [w, x], enable_double_backprop=True)
        return chainer.grad([each**2 for each in first], [w])[0].array

    with ub.patch():
        actual = gradient()
    assert_close(actual, gradient())


def test_a_graph_can_be_run_again_copied_and_forgotten():
    def gradients():
        link, x = made(L.NStepLSTM, 2, 3, 4, "d", 0), chainer.Variable(random(5, 3, dtype="d"))
        loss = F.sum(F.forget(lambda x: link(None, None, [x, x[:2]])[0], x))
        loss += F.sum(made(L.NStepGRU, 1, 3, 4, "d")(None, [x])[1][0])
        copy.deepcopy(loss)
        for _ in range(2):
            loss.grad = None
            loss.backward()
        return [x.grad, *(param.grad for param in link.params())]

    with ub.patch():
        actual = gradients()
    for ours, stock in zip(actual, gradients(), strict=True):
        assert_close(ours, stock)


class Names(chainer.FunctionHook):
    def __init__(self):
        self.seen = []

    def forward_preprocess(self, node, inputs):
        self.seen.append(type(node).__name__)


def test_whoever_watches_sees_chainers_nodes():
    def run(link, context=None):
        with context or contextlib.nullcontext():
            return link(None, [random(3, 2), random(2, 2)])[0]

    link, stock, ours = made(L.NStepGRU, 2, 2, 3), Names(), Names()
    plain = made(L.NStepRNNTanh, 1, 2, 3)
    run(link, stock)
    with ub.patch():
        assert not is_fused(run(link, ours)) and ours.seen == stock.seen
        assert is_fused(run(link, ub.profile())) and is_fused(run(plain))
        kfac = ub.optimizers.KFAC().setup(plain)
        assert is_fused(run(link)) and not is_fused(run(kfac.target))


def test_a_links_own_rnn_is_called():
    class Doubled(L.NStepGRU):
        def rnn(self, *arguments):
            h, ys = super().rnn(*arguments)
            return 2 * h, ys

    assert_as_stock(Doubled, (2, 3, 4), "f", [2, 3])


@pytest.mark.parametrize(
    ("h", "xs"),
    [
        (None, []),
        (None, [random(2, 5)]),
        (None, [random(2, 3), random(0, 3)]),
        (None, [random(2, 3, dtype="d")]),
        (None, [random(2, 3, 1)]),
        (random(1, 1, 4), [random(2, 3)]),
        (random(2, 1, 5), [random(2, 3)]),
        (random(2, 1, 4), [random(2, 3), random(2, 3)]),
    ],
)
def test_what_is_unusual_ends_as_in_chainer(h, xs):
    def outcome():
        try:
            return made(L.NStepGRU, 2, 3, 4, dropout=0)(h, xs)[0].shape
        except Exception as error:
            return type(error), str(error)

    with ub.patch():
        actual = outcome()
    assert actual == outcome()


@on_ranks(2)
def test_look_ahead_shows_both_passes_the_local_weights():
    def trained(context):
        communicator = ub.create_communicator("onebit", min_size=64, look_ahead=True)
        model = chainer.ChainList(made(L.NStepLSTM, 1, 40, 64), L.LSTM(64, 64))
        for seed, param in enumerate(model[1].params()):
            param.array[...] = random(*param.shape, seed=seed) / 9
        optimizer = ub.create_multi_node_optimizer(chainer.optimizers.SGD(0.1), communicator)
        optimizer.setup(model)

        def loss(step):
            model[1].reset_state()
            ys = model[0](None, None, list(random(3, 3, 40, seed=step + 9 * communicator.rank)))[2]
            return sum(F.sum(model[1](y) ** 2) for y in ys)

        with context:
            for step in range(4):
                optimizer.update(loss, step)
        assert looks_ahead(optimizer)
        return [param.array for param in model.params()]

    for ours, stock in zip(trained(ub.patch()), trained(contextlib.nullcontext()), strict=True):
        assert_close(ours, stock)
