"""Chainer's optimizers under ``patch``, against the same ones without it."""

import contextlib
import copy
import itertools

import chainer
import numpy
import pytest
from chainer import optimizer_hooks as hooks
from chainer import optimizers
from support import assert_close, random

import chainer_ub as ub
from chainer_ub._chainer import updates
from chainer_ub.native.kernels import Kernels, instruction_sets
from chainer_ub.ops.base import TOLERANCE
from chainer_ub.ops.update import CHECK, Batch, Kind, Stage

OPTIMIZERS = [
    optimizers.SGD,
    optimizers.MomentumSGD,
    optimizers.CorrectedMomentumSGD,
    optimizers.NesterovAG,
    optimizers.RMSprop,
    lambda: optimizers.RMSprop(eps=1e-3, eps_inside_sqrt=True),
    optimizers.Adam,
    lambda: optimizers.AdamW(eta=0.5, weight_decay_rate=0.1),
    optimizers.AMSGrad,
    lambda: optimizers.AdaBound(gamma=0.5),
    lambda: optimizers.AMSBound(gamma=0.5),
]
# NumPy 1 takes Chainer's arithmetic on 0-d arrays to float64.
SCALAR = (1,) if numpy.__version__.startswith("1.") else ()
SHAPES = {"a": (70, 67), "b": (19,), "c": SCALAR, "d": (0, 3), "e": (19,), "lazy": None}


def trained(make, arrange, patched, dtype="f", each_step=lambda model: None):
    """The optimizer after three steps, and all that a script could then read."""
    model = chainer.Link()
    with model.init_scope():
        for name, shape in SHAPES.items():
            array = None if shape is None else numpy.asarray(random(*shape, dtype=dtype))
            setattr(model, name, chainer.Parameter(array))
    optimizer = make().setup(model)
    arrange(optimizer, model)
    with ub.patch() if patched else contextlib.nullcontext():
        for step in range(1, 4):
            model.cleargrads()
            for param in list(model.params(False))[: 4 + step % 2]:
                param.grad = numpy.asarray(random(*param.shape, dtype=param.dtype, seed=step))
            each_step(model)
            optimizer.update()
    optimizer.serialize(snapshot := chainer.serializers.DictionarySerializer())
    arrays = [each for param in model.params(False) for each in (param.array, param.grad)]
    return optimizer, {**snapshot.target, **dict(enumerate(arrays))}


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        numpy.testing.assert_array_equal(actual[key], value, strict=True)


def with_everything(optimizer, model):
    optimizer.add_hook(hooks.GradientHardClipping(-1.5, 1))
    optimizer.add_hook(hooks.WeightDecay(0.1))
    model.a.update_rule.add_hook(hooks.WeightDecay(0.3))
    model.b.update_rule.enabled, model.c.update_rule.t = False, 5
    model.e.update_rule.hyperparam.lr = model.e.update_rule.hyperparam.alpha = 0.25


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_one_pass_gives_chainers_bits(make):
    for dtype, arrange in itertools.product("fd", (with_everything, lambda *_: None)):
        (ours, actual), (_, expected) = (trained(make, arrange, on, dtype) for on in (True, False))
        assert updates.refusals[ours] is None
        assert_same(actual, expected)


@pytest.mark.parametrize("threshold", [2, 1e6])
def test_clipping_by_norm_gives_the_same_bits_beside_another_hook(threshold):
    def arrange(optimizer, model, logs=False):
        optimizer.add_hook(hooks.WeightDecay(0.1))
        optimizer.add_hook(hooks.GradientClipping(threshold))
        optimizer.add_hook(hooks.GradientHardClipping(-0.05, 0.05))
        if logs:
            optimizer.add_hook(lambda optimizer: None, "log")

    ours, actual = trained(optimizers.Adam, arrange, True)
    assert updates.refusals[ours] is None
    assert_same(trained(optimizers.Adam, lambda *a: arrange(*a, True), True)[1], actual)
    for key, value in trained(optimizers.Adam, arrange, False)[1].items():
        if value.dtype.kind == "f":
            assert_close(actual[key], value)


class Halved(optimizers.adam.AdamRule):
    alpha_t = 0.5


def tie(optimizer, model):
    model.e.array = model.a.array[3, :19]


def widen(optimizer, model):
    model.b.array = model.b.array.astype("d")


def narrow(optimizer, model):
    model.b.array = model.b.array.astype("e")
    optimizer.use_fp32_update()


def watch(optimizer, model):
    """A hook that sees the order of the updates."""
    model.b.update_rule.add_hook(lambda rule, p: p.grad.__iadd__(model.a.array[0, 0]), "watch")


@pytest.mark.parametrize(
    ("arrange", "reason"),
    [
        (tie, "share memory"),
        (widen, "of one type"),
        (narrow, "of one type"),
        (watch, "hook"),
        (lambda o, m: o.add_hook(hooks.Lasso(0.1)), "Lasso"),
        (lambda o, m: o.loss_scaling(), "scaled"),
        (lambda o, m: setattr(m.a, "update_rule", Halved()), "Halved"),
        (lambda o, m: setattr(m.a, "array", numpy.asfortranarray(m.a.array)), "dense"),
        (lambda o, m: setattr(m.a.update_rule, "update_core", lambda param: None), "of its own"),
        (lambda o, m: setattr(m.b.update_rule.hyperparam, "eps", numpy.ones((), "f")), "number"),
    ],
)
def test_what_is_unusual_goes_through_chainers_loop(arrange, reason):
    def arranged(optimizer, model):
        del model.lazy
        model.cleargrads()
        arrange(optimizer, model)

    (ours, actual), (_, expected) = (trained(optimizers.Adam, arranged, on) for on in (True, False))
    assert reason in updates.refusals[ours]
    assert_same(actual, expected)


@pytest.mark.parametrize("arrange", [with_everything, lambda *_: None])
def test_gradients_that_are_shared_or_strided(arrange):
    def share(model):
        model.e.grad = model.b.grad

    def stride(model):
        model.a.grad = numpy.asfortranarray(model.a.grad)

    for change in share, stride:
        assert_same(*(trained(optimizers.Adam, arrange, on, "f", change)[1] for on in (1, 0)))


def test_chainers_errors_remain():
    with pytest.raises(ValueError, match="too small"):
        trained(lambda: optimizers.RMSprop(eps=1e-60), lambda *_: None, True)


@pytest.mark.parametrize("dtype", ["f", "d"])
def test_the_bits_depend_on_neither_the_instruction_set_nor_the_threads(dtype):
    start, results = abs(random(len(Kind), 5, 33_001, dtype=dtype)), set()
    start[..., :300] *= numpy.logspace(0, -45 if dtype == "f" else -320, 300, dtype=dtype)
    for isa, threads in itertools.product(instruction_sets(), (1, 3)):
        arrays, batch, kernels = copy.copy(start), Batch(start.dtype), Kernels("ops", isa, threads)
        for kind in Kind:
            stage = Stage(kind, (0.1, 0.6, 0.3, 0.2, 0.25, 7, 0.9, -0.5))
            batch.add(list(arrays[kind]), batch.program([stage]))
        batch.seal(kernels)
        batch.run(kernels)
        results.add((batch.squared_norm(kernels), arrays.tobytes()))
        assert CHECK.error(kernels) <= TOLERANCE
    assert len(results) == 1
    assert numpy.float32(1e-30) * numpy.float32(1e-10) > 0  # This thread has its denormals back.
