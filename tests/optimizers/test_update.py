"""The step itself: its formula, its options and what it survives."""

import doctest
import functools
import gc
import weakref

import chainer
import chainer.functions as F
import chainer.links as L
import numpy
import pytest
from chainer.link_hooks import SpectralNormalization
from kfac.models import PLAIN, batch, build, cnn, mlp, row, step_taken, train, weights
from support import assert_close, random

from chainer_ub import optimizers
from chainer_ub.optimizers import KFAC, _kfac

natural = functools.partial(KFAC, step="natural")


def test_public_names_are_documented():
    assert all(getattr(optimizers, name).__doc__ for name in optimizers.__all__)
    failed, attempted = doctest.testmod(_kfac)
    assert attempted and not failed


def test_many_steps_against_the_formulas_written_out():
    """Running averages, uneven batches, staleness, warm-up, the norm constraint and momentum."""
    link, lr, momentum, decay = build(lambda: L.Linear(6, 3, nobias=True)), 0.2, 0.8, 0.7
    optimizer = natural(
        lr, momentum, 0.01, max_norm=0.6, decay=decay, refresh=3, solver="eigen", initial_damping=1
    ).setup(link)
    W, velocity, sums, weight, damping, clipped = link.W.array.copy(), 0, [0, 0], 0, 1.0, []
    for step in range(12):
        x, labels = batch(3 if step == 3 else 20, seed=step)
        g = F.softmax(x @ W.T).array - numpy.eye(3)[labels]
        if step in (0, 1, 3, 6, 9):
            sums = [decay * old + rows.T @ rows for old, rows in zip(sums, (g, x), strict=True)]
            weight = decay * weight + len(x)
        fisher, gradient = numpy.kron(*sums) / weight**2, (g.T @ x / len(x)).ravel()
        direction = numpy.linalg.solve(fisher + damping * numpy.eye(18), gradient)
        clipped.append(min(1, 0.6 / (direction @ gradient) ** 0.5))
        if step == 7:
            optimizer.lr, lr, velocity = lr / 10, lr / 10, velocity / 10
        velocity = momentum * velocity - lr * clipped[-1] * direction.reshape(W.shape)
        W, damping = W + velocity, 0.96 * damping + 0.04 * 0.01
        optimizer.update(lambda: F.softmax_cross_entropy(link(x), labels))  # noqa: B023
        assert_close(link.W.array, W, 1e-10)
    assert min(clipped) < 1 == max(clipped)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"step": "natural"},
        {"solver": "eigen", "normalization": "full"},
        {"fisher": "sampled", "normalization": "diagonal"},
        {"refresh": "adaptive", "max_factor_size": 4},
        {"adaptive_damping": True},
        {"rescale_weights": True, "initial_damping": 0.1},
    ],
)
def test_it_learns(options):
    model = cnn("float32", normalized=True)
    train(KFAC(**options).setup(model), 25, size=64)
    model(*batch(500, "float32", seed=99))
    assert model.accuracy.array > 0.85


def test_the_step_does_not_depend_on_the_batch_size():
    x, labels = batch()
    small, large = natural().setup(cnn()), natural().setup(cnn())
    expected = step_taken(small, small.target, x, labels)
    actual = step_taken(large, large.target, numpy.tile(x, (5, 1)), numpy.tile(labels, 5))
    assert_close(actual, expected, 1e-10)


def test_the_learning_rate_acts_while_the_norm_is_constrained():
    full, tenth = (train(natural(lr, max_norm=1e-3).setup(mlp()), 1) for lr in (0.1, 0.01))
    assert_close(tenth, full / 10, 1e-9)


@pytest.mark.parametrize("solver", ["cholesky", "eigen"])
def test_damping_acts_between_refreshes_and_leaves_no_trace(solver):
    def last_step(*dampings):
        optimizer = KFAC(0, 0, dampings[0], solver=solver).setup(mlp())
        train(optimizer, 4)
        optimizer.lr, optimizer.damping = 1, dampings[1]
        step = train(optimizer, 1)
        assert row(optimizer, "/predictor/0/W")[4] == "3"
        return step

    assert_close(last_step(5.0, 0.01), last_step(0.01, 0.01))
    assert not numpy.allclose(last_step(0.01, 5.0), last_step(0.01, 0.01))


def test_a_parameter_without_a_block_takes_momentum_sgd():
    ours, stock = (build(lambda: L.Bias(shape=6)) for _ in range(2))
    for optimizer in (
        natural(0.1, 0.5).setup(ours),
        chainer.optimizers.MomentumSGD(0.1, 0.5).setup(stock),
    ):
        for seed in range(3):
            optimizer.update(lambda x: F.mean(optimizer.target(x) ** 2), batch(seed=seed)[0])  # noqa: B023
    assert_close(weights(ours), weights(stock))
    steep = step_taken(natural(1, 0).setup(ours), lambda: 1e6 * F.sum(ours(batch()[0])))
    assert numpy.linalg.norm(steep) == pytest.approx(1)


def test_a_weight_that_reaches_no_layer_directly_still_trains():
    model = mlp()
    link = model.predictor[0].add_hook(SpectralNormalization())
    optimizer, before = KFAC().setup(model), link.W.array.copy()
    train(optimizer, 2)
    assert row(optimizer, "/predictor/0/W")[0] == "Adam-like until a use is seen"
    assert abs(link.W.array - before).max() > 1e-3


def test_weights_are_rescaled():
    model = cnn()
    train(KFAC(rescale_weights=True).setup(model), 2)
    norms = [numpy.linalg.norm(model.predictor[index].W.array) for index in (1, 4, 6)]
    assert norms == pytest.approx([8**0.5, 8**0.5, 6**0.5])


@pytest.mark.parametrize("change", ["a penalty", "by hand"])
def test_what_is_added_to_a_low_rank_gradient_counts(change):
    link, x = build(lambda: L.Linear(50, 40, nobias=True)), random(2, 50, dtype="float64")

    def step(data, penalty):
        twin = link.copy("copy")
        optimizer = KFAC(**PLAIN).setup(twin)
        twin.cleargrads()
        in_loss = change == "a penalty"
        (F.mean(twin(data)) + in_loss * penalty * F.sum(twin.W**2) / 2).backward()
        twin.W.grad += (not in_loss) * penalty * twin.W.array
        return step_taken(optimizer)

    for penalty in (0, 1e-6):  # A hundred copies of the batch are solved densely.
        assert_close(step(x, penalty), step(numpy.tile(x, (100, 1)), penalty), 1e-9)


def test_a_failed_factorization_recovers_and_is_reported():
    link, x = build(lambda: L.Linear(64, 40), "float32"), random(3, 64) * 100
    optimizer = natural(damping=1e-20).setup(link)

    def loss():
        return F.softmax_cross_entropy(link(x) / 100, numpy.arange(3))

    before = loss().item()
    with pytest.warns(RuntimeWarning, match="could not factorize the curvature of /W"):
        optimizer.update(loss)
    assert loss().item() < before
    assert int(row(optimizer, "/W")[5]) >= 1


@pytest.mark.parametrize("solver", ["cholesky", "eigen"])
@pytest.mark.filterwarnings("error")
def test_all_zero_gradients_and_inputs(solver):
    model = cnn()
    optimizer, (x, labels) = KFAC(solver=solver).setup(model), batch()
    assert not step_taken(optimizer, lambda: model(x * 0, labels) * 0).any()
    assert numpy.isfinite(step := train(optimizer, 2)).all() and step.any()


@pytest.mark.parametrize("poison", [numpy.nan, numpy.inf, 1e25])
@pytest.mark.parametrize("when", [0, 2, 3])
def test_a_non_finite_step_is_skipped_and_poisons_nothing(poison, when):
    is_normalized = poison != 1e25  # Batch normalization would hide a finite outlier.
    clean, hit = (KFAC().setup(cnn("float32", normalized=is_normalized)) for _ in range(2))
    train(clean, 6)
    train(hit, when)
    x, labels = batch(dtype="float32")
    x[0, 0] = poison
    with numpy.errstate(all="ignore"), pytest.warns(RuntimeWarning, match="is not finite"):
        assert not step_taken(hit, lambda: hit.target(x, labels) * poison).any()
    train(hit, 6 - when, first=when)
    expected, actual = (chainer.serializers.npz.serialize(o.target) for o in (clean, hit))
    numpy.testing.assert_equal(actual, expected)
    assert "Skipped as non-finite: 1." in hit.summary()


def test_non_finite_curvature_with_a_finite_gradient_is_skipped():
    link = L.Linear(2, 2)
    optimizer, x = KFAC().setup(link), numpy.full((1, 2), 1e20, "f")
    with pytest.warns(RuntimeWarning, match="the curvature of /W is not finite"):
        assert not step_taken(optimizer, lambda: F.sum(link(x)) * 1e-20).any()


@pytest.mark.parametrize(
    ("lossfun", "hessian"),
    [
        (F.softmax_cross_entropy, lambda y: numpy.diag((p := F.softmax(y).array)[0]) - p.T @ p),
        (F.sigmoid_cross_entropy, lambda y: numpy.diag((p := F.sigmoid(y).array[0]) * (1 - p)) / 9),
        (F.mean_squared_error, lambda y: numpy.eye(3) * 2 / 3),
    ],
)
def test_the_sampled_fisher_is_the_models_own(lossfun, hessian):
    model, x = L.Classifier(build(lambda: L.Linear(6, 3)), lossfun), batch(1)[0].repeat(20000, 0)
    model.compute_accuracy = False
    labels = numpy.zeros((len(x), 3), "d" if lossfun is F.mean_squared_error else "i")
    optimizer = KFAC(fisher="sampled").setup(model)
    model.cleargrads()
    model(x, labels[:, 0] if lossfun is F.softmax_cross_entropy else labels).backward()
    ours = model.predictor.W.grad.copy()
    model.cleargrads()
    with chainer.using_config("enable_backprop", False):
        [expected] = chainer.grad([model.loss], [model.predictor.W])
    assert_close(ours, expected.array)  # The second pass left the gradient alone.
    model.loss.backward()
    optimizer.update()
    G = optimizer._preconditioner.catalog.layers[0].averages[1].chunks[0][0]
    assert_close(G, hessian(model.y.array[:1]), 0.04)


def test_a_fisher_callback_that_returns_the_real_loss_gives_the_empirical_fisher():
    calls = []
    ours = KFAC(fisher=lambda model, random: calls.append(random) or model.loss).setup(cnn())
    assert_close(train(ours, 6), train(KFAC().setup(cnn()), 6), 1e-10)
    assert len(calls) == 3  # Only when the curvature is refreshed.
    with pytest.raises(TypeError, match="must return a scalar Variable"):
        train(KFAC(fisher=lambda model, random: model.y).setup(mlp()), 1)
    with pytest.raises(ValueError, match=r"needs an L.Classifier"):
        KFAC(fisher="sampled").setup(L.Linear(2, 2))


@pytest.mark.parametrize(("lr", "rises"), [(0.001, False), (3.0, True)])
def test_adaptive_damping_falls_when_the_model_holds_and_rises_when_not(lr, rises):
    model = L.Classifier(chainer.Sequential(F.dropout, mlp().predictor))
    optimizer = natural(lr, adaptive_damping=True, max_norm=None).setup(model)
    train(optimizer, 10)
    ratio = optimizer._preconditioner.damping() / 0.003
    assert ratio > 1.2 if rises else ratio == pytest.approx(1.3**-2)
    with pytest.raises(ValueError, match=r"needs update\(lossfun\)"):
        optimizer.update()


def test_adaptive_damping_hides_its_extra_pass():
    def run(adaptive):
        model, reporter = cnn(normalized=True), chainer.Reporter()
        reporter.add_observer("main", model)
        with reporter:
            train(KFAC(adaptive_damping=adaptive).setup(model), 5)
        return reporter.observation["main/loss"].item(), model.predictor[2].avg_mean.tolist()

    assert run(True) == run(False)


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        *(({"normalization": name}, {}) for name in ("unitWise", "Unit-wise", " UNIT WISE")),
        ({"solver": "Eigen", "fisher": "Sampled "}, {"solver": "eigen", "fisher": "sampled"}),
        ({"refresh": "Adaptive", "max_norm": "none"}, {"refresh": "adaptive", "max_norm": None}),
        ({"lr": numpy.float64(0.1), "refresh": "2"}, {"lr": 0.1, "refresh": 2}),
        ({"damping": "1e-2", "rescale_weights": "false"}, {"damping": 0.01}),
    ],
)
def test_options_as_people_type_them(typed, clean):
    steps = [train(KFAC(**o).setup(cnn("float32", normalized=True)), 3) for o in (typed, clean)]
    numpy.testing.assert_array_equal(*steps)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("lr", value) for value in (-1, numpy.nan, "fast", None, True)),
        *(("refresh", value) for value in (0, 2.5, "often")),
        ("momentum", 1),
        ("damping", 0),
        ("max_norm", 0),
        ("decay", 1.5),
        ("fisher", "true"),
        ("step", "adam"),
        ("weight_decay_rate", 1),
        ("solver", "lu"),
        ("normalization", None),
        ("max_factor_size", 0),
        ("initial_damping", -1),
        ("warmup_steps", 0),
        ("adaptive_damping", "maybe"),
    ],
)
def test_bad_options_are_named(name, value):
    with pytest.raises(ValueError, match=f"^{name} is .*: expected"):
        KFAC(**{name: value})


def test_bad_changes_are_refused_before_anything_moves():
    optimizer = KFAC().setup(model := mlp())
    with pytest.raises(ValueError, match="damping is -1"):
        optimizer.damping = -1
    with pytest.raises(AttributeError, match="solver is fixed"):
        optimizer.solver = "eigen"
    model.predictor[4].W.update_rule.hyperparam.lr = -1
    with pytest.raises(ValueError, match="lr is -1"):
        train(optimizer, 1)
    numpy.testing.assert_array_equal(weights(model), weights(mlp()))
    with pytest.raises(RuntimeError, match="not set up"):
        KFAC().update()


def test_a_discarded_optimizer_stops_watching_other_passes():
    kept, x = KFAC().setup(mlp()), chainer.Variable(numpy.ones(()))
    discarded = KFAC().setup(mlp())
    recorders = [weakref.ref(each._preconditioner.recorder) for each in (kept, discarded)]
    gc.collect(1)  # Both are old now, as after a run.
    del discarded
    for _ in range(20):
        (x * x).backward()
    assert [each() is None for each in recorders] == [False, True]
