"""The default step: its formula, and what it is blind to."""

import threading

import chainer
import chainer.functions as F
import chainer.links as L
import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kfac.models import batch, build, cnn, mlp, step_taken, train, weights
from support import assert_close, random

from chainer_ub.optimizers import KFAC


def test_a_step_against_the_formulas_written_out():
    def inverse(factor, has_bias):
        diagonal = factor.diagonal()
        mean = diagonal[: -1 if has_bias else None].mean()
        added = numpy.sqrt(mean * (diagonal + 0.3 * mean))
        added[-1] = diagonal[-1] if has_bias else added[-1]
        floor = 0 if has_bias else numpy.diag(0.2 / added)
        return numpy.linalg.inv(factor + numpy.diag(added) / 4) + floor

    link, (x, labels) = build(lambda: L.Linear(6, 3)), batch(40)
    x *= numpy.geomspace(0.1, 10, 6)
    a, g = numpy.c_[x, numpy.ones(40)], F.softmax(link(x)).array - numpy.eye(3)[labels]
    direction = inverse(g.T @ g, False) @ g.T @ a @ inverse(a.T @ a, True)
    in_weights_units = direction * [*[1] * 6, (x**2).mean() ** -0.5]
    length = 0.05 * 3.5 * (1 - 0.6) * (link.W.array**2).mean() ** 0.5 / 5  # The warm-up's fifth.
    expected = -length * direction / (in_weights_units**2).mean() ** 0.5
    step = step_taken(KFAC().setup(link), lambda: F.softmax_cross_entropy(link(x), labels))
    assert_close(step, numpy.r_[expected[:, :-1].ravel(), expected[:, -1]], 1e-6)


OPTIONS = st.fixed_dictionaries(
    {
        "solver": st.sampled_from(["cholesky", "eigen"]),
        "normalization": st.sampled_from(["unit_wise", "diagonal", "full"]),
        "max_factor_size": st.sampled_from([4, 1200]),
    }
)


@settings(max_examples=6)
@given(OPTIONS, st.sampled_from([1e-4, 1e4]))
def test_the_losss_units_do_not_matter(options, scale):
    def moved(scale):
        optimizer = KFAC(**options).setup(model := cnn(normalized=True))
        optimizer.add_hook(chainer.optimizer_hooks.GradientClipping(0.01))
        steps = (
            step_taken(optimizer, lambda i=i: model(*batch(seed=i)) * scale) for i in range(20)
        )
        return sum(steps)

    assert_close(moved(scale), moved(1), 1e-6)


@pytest.mark.parametrize("scale", [1e-3, 255])
@pytest.mark.parametrize("start", [1, 0])
def test_the_inputs_units_do_not_matter(scale, start):
    def trained(scale):
        optimizer = KFAC().setup(model := mlp())
        model.predictor[0].W.array *= start / scale
        for x, labels in (batch(seed=seed) for seed in range(20)):
            optimizer.update(model, x * scale, labels)
        model.predictor[0].W.array *= scale
        return weights(model)

    assert_close(trained(scale), trained(1), 1e-3)


def fitted(optimizer, model, scale=1.0, steps=150):
    """The held-out error, in the targets' units, at a rate that falls in a line."""
    teacher, rate = random(6, 3), "lr" if isinstance(optimizer, KFAC) else "alpha"

    def error(size, seed):
        x = random(size, 6, seed=seed)
        return F.mean_squared_error(model(x), numpy.tanh(x @ teacher) * numpy.float32(scale))

    optimizer.setup(model)
    first = getattr(optimizer, rate)
    for step in range(steps):
        setattr(optimizer, rate, first * (1 - step / steps))
        optimizer.update(error, 64, step + 1)
    return error(64, 999).item() / scale**2


class Net(chainer.Chain):
    def __init__(self):
        numpy.random.seed(0)
        super().__init__()
        with self.init_scope():
            self.first, self.last = L.Linear(6, 32), L.Linear(32, 3)

    def forward(self, x):
        return self.last(F.relu(self.first(x)))


class StaticNet(Net):
    @chainer.static_graph
    def forward(self, x):
        return super().forward(x)


@pytest.mark.parametrize("scale", [1, 100])
def test_it_beats_adam_on_targets_of_any_size(scale):
    adam = min(fitted(chainer.optimizers.Adam(a), Net(), scale) for a in (0.01, 0.03, 0.1))
    assert fitted(KFAC(), Net(), scale) < adam


def test_layers_that_it_cannot_see_train_as_well_as_with_adam():
    optimizer = KFAC()
    assert fitted(optimizer, StaticNet()) < fitted(chainer.optimizers.Adam(0.01), Net())
    assert "Kronecker" not in optimizer.summary()


def test_a_few_rows_of_a_large_table_take_no_giant_step():
    table = build(lambda: L.EmbedID(5000, 4))
    optimizer, before = KFAC().setup(table), table.W.array.copy()
    for _ in range(10):
        optimizer.update(lambda: F.sum(table(numpy.arange(3))))
    moved = abs(table.W.array - before)
    assert not moved[3:].any() and 0.3 < moved[:3].mean() < 2


@pytest.mark.parametrize("step", ["adaptive", "natural"])
@pytest.mark.parametrize("size", [2, 200])
def test_weights_whose_gradient_is_masked_stay(step, size):
    model = L.Classifier(build(lambda: chainer.Sequential(L.Linear(6, 40), L.Linear(40, 30))))
    optimizer, weight, mask = KFAC(step=step).setup(model), model.predictor[1].W, random(30, 40) > 0
    before = weight.array.copy()
    for seed in range(4):
        model.cleargrads()
        model(*batch(size, seed=seed)).backward()
        weight.grad *= mask
        optimizer.update()
    assert ((weight.array != before) == mask).all()


def test_another_threads_passes_do_not_reach_the_statistics():
    optimizer, other = KFAC().setup(model := mlp()), mlp(seed=1)

    def elsewhere():
        other(*batch(5)).backward()
        (model(*batch(7, seed=9)) * 0).backward()

    before = weights(model)
    for seed in range(3):
        model.cleargrads()
        model(*batch(seed=seed)).backward()
        (thread := threading.Thread(target=elsewhere)).start()
        thread.join()
        optimizer.update()
    assert_close(weights(model) - before, train(KFAC().setup(mlp()), 3), 1e-12)


def test_training_in_another_thread_than_setup():
    optimizer, moved = KFAC().setup(mlp()), []
    (thread := threading.Thread(target=lambda: moved.append(train(optimizer, 3)))).start()
    thread.join()
    assert_close(moved[0], train(KFAC().setup(mlp()), 3), 1e-12)


def test_weight_decay_is_decoupled():
    plain, decayed = (train(KFAC(weight_decay_rate=r).setup(cnn()), 1) for r in (0, 0.01))
    assert_close(decayed - plain, -0.01 * weights(cnn()), 1e-12)


def test_steps_follow_steady_growth_and_not_a_random_walk():
    def network():
        return chainer.Sequential(*build(lambda: [L.Linear(6, 32), F.tanh, L.Linear(32, 3)], "f"))

    assert fitted(KFAC(), network(), scale=1e4, steps=300) < 0.05
    optimizer = KFAC().setup(layer := build(lambda: L.Linear(40, 40), "f"))
    moves = [
        step_taken(
            optimizer,
            lambda i=i: F.sum(layer(random(64, 40, seed=i)) * random(64, 40, seed=999 + i)),
        )
        for i in range(200)
    ]
    early, late = (numpy.linalg.norm(each) for each in (moves[20:40], moves[180:]))
    assert late == pytest.approx(early, rel=0.1)


def test_a_small_batch_is_solved_through_its_terms_however_they_cancel():
    optimizer = KFAC().setup(layer := build(lambda: L.Linear(300, 200), "f"))
    x, gy = (numpy.array(random(4, size), "f") for size in (300, 200))
    layer.cleargrads()
    F.sum(layer(1 + 1e-4 * x) * (gy - gy.mean(axis=0))).backward()
    [block] = optimizer._preconditioner.catalog.layers
    assert block.terms_suffice()
    layer.W.grad += 0.01 * layer.W.array
    assert not block.terms_suffice()
