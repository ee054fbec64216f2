import copy
import itertools
from pathlib import Path

import chainer
import chainer.functions as F
import chainer.links as L
import numpy
import pytest
from ranks import assert_same_on_all_ranks, on_ranks
from training import (
    LAST,
    WORLD,
    Net,
    assert_equal,
    batch,
    joined_batch,
    momentum,
    train,
    trainee,
    weights,
)

import chainer_ub as ub
from chainer_ub._chainer import updates
from chainer_ub.collectives._pipeline import Exchange
from chainer_ub.collectives._sample import Sample

any_ranks, several_ranks = on_ranks(1, 2, 3), on_ranks(2, 3)
STYLES = "lossfun", "backward"
Adam = chainer.optimizers.Adam


def one_process(steps, rule=momentum, hook=None, late=False):
    """Stock Chainer in float64 on the joined batches. If late, each gradient waits a step."""
    model, waiting = Net(), None
    for param in model.params():
        param.cleargrad()
        param.array = param.array.astype("d")
    optimizer = rule().setup(model)
    if hook:
        optimizer.add_hook(hook)
    for step in steps:
        model.cleargrads()
        model(*joined_batch(step, "d")).backward()
        fresh = [param.grad for param in model.params()]
        due, waiting = (waiting, fresh) if late else (fresh, None)
        for param, gradient in zip(model.params(), due or (), strict=False):
            param.grad = gradient
        if due:
            optimizer.update()
    return weights(model)


@on_ranks(1, 2, 3, 5)
def test_exact_training_is_one_process_on_the_joined_batch_from_the_first_step():
    decay = chainer.optimizer_hooks.WeightDecay(0.01)
    expected = one_process(range(3), hook=decay)
    for style, look_ahead in itertools.product(STYLES, (False, True)):
        optimizer = trainee("exact", model=Net(seed=WORLD.rank), look_ahead=look_ahead)
        optimizer.add_hook(decay)
        assert_equal(train(optimizer, range(3), style), expected, 1e-6)
        assert optimizer.t == optimizer.target.last.W.update_rule.t == 3


@on_ranks(2)
def test_the_update_is_fused_without_patch_and_gives_chainers_bits():
    for rule in momentum, lambda: Adam(amsgrad=True, adabound=True, weight_decay_rate=0.1):
        ours = trainee("exact", rule, L.Linear(301, 300))
        stock = rule().setup(copy.deepcopy(ours.target))
        for optimizer, step in itertools.product((ours, stock), range(2)):
            optimizer.update(lambda: F.sum(optimizer.target.W**2) * (step + 1))  # noqa: B023
        assert_equal(weights(ours.target), weights(stock.target))
        assert updates.refusals[ours.actual_optimizer] is None and stock not in updates.refusals


@any_ranks
def test_a_warm_up_is_exact():
    optimizer = trainee("onebit", Adam, warmup_steps=2)
    assert_equal(train(optimizer, range(2)), one_process(range(2), Adam), 1e-5)
    assert optimizer.communicator.stats.ratio <= 1
    after = train(optimizer, range(2, 4))
    assert_same_on_all_ranks(after)
    assert (abs(after[0] - one_process(range(4), Adam)[0]).max() > 1e-4) == (WORLD.size > 1)


@any_ranks
def test_double_buffering_is_one_step_late():
    for style in STYLES:
        optimizer = trainee("exact", double_buffering=True)
        assert_equal(train(optimizer, range(4), style), one_process(range(4), late=True), 1e-6)


@on_ranks(2, 3)
def test_look_ahead_is_the_published_method_in_both_styles():
    """By hand: a replica with its own optimizer, whose unsent update stays in its weights."""
    local, shared = Net(), dict(zip(sorted(dict(Net().namedparams())), weights(Net()), strict=True))
    stock = momentum().setup(local)
    allreduce = ub.collectives.Allreduce("onebit", min_size=64, per_parameter={"~": "exact"})
    sample = Sample(list(shared), None).operand.array  # It moves the cuts between the slices.
    for step in range(5):
        before = weights(local)
        stock.update(local, *batch(step))
        updates = dict(zip(shared, map(numpy.subtract, weights(local), before), strict=True))
        allreduce.mean({**updates, "~": sample})
        unsent = {k.split(":")[0]: v for k, v in allreduce.state_dict()["residuals"].items()}
        for name, param in local.namedparams():
            shared[name] += updates[name]
            param.array = shared[name] + unsent.get(name, numpy.float32(0))
    runs = [
        train(trainee("onebit", communicator={"bucket_size": None}), range(5), s) for s in STYLES
    ]
    assert_equal(runs[0], shared.values(), 1e-6)
    assert_equal(*runs)


@several_ranks
def test_the_styles_agree_bit_for_bit_without_overlap():
    for codec, late in ("adaptive", False), ("rotated", True), ("int4", False):
        runs = [
            train(trainee(codec, Adam, double_buffering=late, overlap=False), range(4), style)
            for style in STYLES
        ]
        assert_equal(*runs)
        assert_same_on_all_ranks(runs[0])


@several_ranks
def test_only_a_training_forward_looks_ahead():
    optimizer = trainee("adaptive")
    model, data = optimizer.target, batch(9, rank=0)
    train(optimizer, range(3))
    shared = copy.deepcopy(model)(*data).item()
    assert model(*data).item() == shared  # So far, all training has been inside update().
    train(optimizer, [3], "backward")
    shared = copy.deepcopy(model)(*data).item()
    for context in chainer.no_backprop_mode(), chainer.using_config("train", False):
        with context:
            assert model(*data).item() == shared
    ahead, seen = model.forward(*data).item(), []
    assert ahead != shared
    assert F.forget(lambda x: model(x, data[1]), chainer.Variable(data[0])).item() == ahead
    assert_same_on_all_ranks(weights(model))
    optimizer.update(lambda: seen.append(model(*data)) or seen[0])
    assert seen[0].item() == ahead
    momentum().setup(model)  # Another optimizer takes over.
    assert model(*data).item() == copy.deepcopy(model)(*data).item()


@on_ranks(2, 3, 5)
def test_nothing_is_lost_whatever_the_exchange_and_precision():
    """With a constant gradient, a flush has to bring the weights to where exact steps would."""
    for exchange, dtype, late in [
        ("pairwise", "f", False),
        ("ring", "d", False),
        ("hierarchical", "f", True),
        ("pairwise", "e", False),
    ]:
        model = chainer.Link()
        with model.init_scope():
            model.W = chainer.Parameter(numpy.ones((20, 30), dtype))
        slope = numpy.random.default_rng(WORLD.rank).standard_normal((20, 30)).astype(dtype)
        options = {"exchange": exchange, "ranks_per_host": 2, "flush": "epoch"}
        optimizer = trainee(
            "adaptive", chainer.optimizers.SGD, model, options, double_buffering=late
        )
        optimizer.use_fp32_update()
        for step in range(20 + late):
            if step == 19:
                optimizer.new_epoch()
            optimizer.update(lambda: F.sum(model.W * slope))  # noqa: B023
        expected = 1 - 0.01 * 20 * WORLD.allreduce(slope.astype("d")) / WORLD.size
        assert_equal([model.W.array], [expected], 6e-4 if dtype == "e" else 3e-6)


@on_ranks(2, 5)
def test_adam_keeps_its_step_size_under_look_ahead():
    distances = []
    for look_ahead in False, True:
        model, random = (
            L.Linear(30, 30, nobias=True, initialW=0),
            numpy.random.default_rng(WORLD.rank),
        )
        optimizer = trainee("exact", Adam, model, {"bucket_size": None}, look_ahead=look_ahead)
        for _ in range(40):
            model.W.grad = 0.3 + random.standard_normal((30, 30), "f")
            optimizer.update()
        distances.append(-model.W.array.mean())
        assert vars(model.W.update_rule.hyperparam).keys() == {"_parent"}
    assert distances[1] == pytest.approx(distances[0], rel=0.12)


class Tangled(Net):
    """Gradients that alias others, a weight as a constant, and a layer that only some ranks use."""

    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.offset = chainer.Parameter(numpy.ones((8, 20), "f"))
            self.twin = chainer.Parameter(numpy.ones((8, 20), "f"))
            self.rare = L.Linear(20, 20)

    def forward(self, x, t):
        h = F.linear(F.tanh(self.first(x)), self.middle.W.array)
        h = F.add(self.middle(F.tanh(h)), self.offset, self.twin)
        return F.softmax_cross_entropy(self.last(self.rare(h) if LAST else h), t)


@several_ranks
def test_the_exchange_starts_during_backward_and_changes_no_result():
    expected = None
    for overlap, look_ahead in itertools.product((False, True), repeat=2):
        optimizer, early = (
            trainee("exact", model=Tangled(), overlap=overlap, look_ahead=look_ahead),
            [],
        )
        optimizer.add_hook(chainer.optimizer_hooks.WeightDecay(0.1))
        with pytest.MonkeyPatch.context() as patch:

            def ready(exchange, *tensors, first=optimizer.target.first, original=Exchange.ready):
                early.append(first.W.grad is None and exchange._job is not None)  # noqa: B023
                original(exchange, *tensors)

            patch.setattr(Exchange, "ready", ready)
            result = train(optimizer, range(3))
        assert any(early) == overlap
        assert_equal(result, expected := expected or result, 1e-6)


@any_ranks
def test_parameters_that_appear_later_or_on_one_rank_only():
    for codec in "onebit", "int8":
        optimizer = trainee(codec, model=Net(seed=WORLD.rank, lazy=True))
        model = optimizer.target
        assert_same_on_all_ranks(train(optimizer, [0]))
        assert optimizer.t == (WORLD.size == 1)  # Forward ran on weights that differed.
        train(optimizer, [1, 2])
        with model.init_scope():
            model.added = L.Linear(12, nobias=True)
        model.added.W.update_rule = optimizer.create_update_rule()
        history = []
        for step in range(3):
            x, t = batch(step)
            optimizer.update(lambda: model(model.added(x) if LAST else x, t))  # noqa: B023
            history.append(model.added.W.array.copy())
        assert_same_on_all_ranks(weights(model))
        assert not numpy.array_equal(history[0], history[2])


@any_ranks
def test_an_overflow_on_one_rank_is_a_step_that_never_happened():
    for codec, late in ("onebit", False), ("int4", False), ("onebit", True):
        runs = []
        for overflows in False, True:
            optimizer = trainee(codec, Adam, double_buffering=late)
            optimizer.loss_scaling(interval=1)
            train(optimizer, [0, 1])
            if overflows:
                factor, model = numpy.inf if LAST else 1.0, optimizer.target
                scale = optimizer._loss_scale
                with (
                    pytest.warns(RuntimeWarning, match="all ranks skip"),
                    numpy.errstate(all="ignore"),
                ):
                    optimizer.update(lambda: model(*batch(7)) * factor)  # noqa: B023
                assert optimizer._loss_scale == scale / 2
                optimizer._loss_scale = scale
            runs.append(train(optimizer, [2, 3]))
        assert_equal(*runs)


@several_ranks
def test_frozen_layers_and_the_users_own_changes_hold():
    for style in STYLES:
        optimizer = trainee("onebit")
        model = optimizer.target
        frozen = train(optimizer, range(2), style)[0]
        model.first.disable_update()
        model(*batch(0))
        model.middle.W.array[...] = 5
        train(optimizer, [2], style)
        assert numpy.array_equal(model.first.W.array, frozen)
        assert abs(model.middle.W.array - 5).max() < 1
    if LAST:
        model.last.disable_update()
    with pytest.raises(ValueError, match="disagree on the frozen parameters"):
        train(optimizer, [3])


@several_ranks
def test_drift_is_reported_and_mended():
    optimizer = trainee("int8")
    optimizer.lr = 0.05 + 0.01 * LAST
    train(optimizer, [0])
    for step in 1, 2:  # Once they have drifted, they are compared at every step.
        optimizer.lr = 0.05 + 0.01 * LAST * (step == 1)
        with pytest.warns(RuntimeWarning, match="/first/W had drifted"):
            train(optimizer, [step])
    assert_same_on_all_ranks(train(optimizer, [3]))


def save(optimizer, path, serializer=chainer.serializers.save_npz):
    updater = chainer.training.StandardUpdater({}, optimizer, auto_new_epoch=False)
    serializer(str(path), updater)


def load(optimizer, path, serializer=chainer.serializers.load_npz):
    save(optimizer, path, serializer)
    return optimizer


@any_ranks
def test_per_rank_snapshots_resume_bit_for_bit(folder):
    for codec, dtype, options in [
        ("rotated", "f", {"warmup_steps": 1}),
        ("adaptive", "f", {"double_buffering": True}),
        ("int4", "f", {"double_buffering": True}),
        ("onebit", "e", {}),
        ("int8", "e", {}),
        # Its trial starts again, and the step that ends a trial has no overlap.
        ("auto", "f", {"warmup_steps": 4, "overlap": False}),
    ]:

        def make(seed, codec=codec, dtype=dtype, options=options):
            with chainer.using_config("dtype", numpy.dtype(dtype)):
                optimizer = trainee(codec, Adam, Net(seed, lazy=True, dropout=0.3), **options)
            if dtype == "e":
                optimizer.use_fp32_update()
                optimizer.loss_scaling(interval=2)
            return optimizer

        with chainer.using_config("cudnn_deterministic", True):
            optimizer, path = make(WORLD.rank), folder / f"{WORLD.rank}.npz"
            train(optimizer, range(4))
            save(optimizer, path)
            expected = train(optimizer, range(4, 7))
            assert_equal(train(load(make(99), path), range(4, 7)), expected)


@on_ranks(1, 2, 5)
def test_a_single_snapshot_loads_on_any_number_of_ranks(folder):
    pair = WORLD.Split(WORLD.rank // 2)
    for codec in "onebit", "int4":
        optimizer = trainee(codec, Adam, communicator={"mpi_comm": pair})
        train(optimizer, range(3))
        if WORLD.rank == 0:
            save(optimizer, folder / codec)
            save(optimizer.actual_optimizer, folder / "stock")
        WORLD.Barrier()
        everywhere, on_one = (trainee(codec, Adam, Net(seed), overlap=False) for seed in (1, 2))
        expected = train(load(everywhere, folder / codec), range(3, 6))
        assert_same_on_all_ranks(expected)
        assert everywhere.target.last.W.update_rule.t == 6
    if WORLD.rank == 0:
        load(on_one, folder / codec)
    if WORLD.size > 1:
        train(on_one, [8])  # This one only spreads the snapshot.
    assert_equal(train(on_one, range(3, 6)), expected)
    stock = load(trainee("onebit", Adam, Net(3)), folder / "stock")
    assert_same_on_all_ranks(train(stock, [3]))
    assert stock.t == 4


@on_ranks(2)
def test_snapshots_in_hdf5_and_of_format_1(folder):
    def make():
        return trainee("onebit", Adam, double_buffering=True)

    optimizer, path = make(), folder / f"{WORLD.rank}.h5"
    train(optimizer, range(3))
    save(optimizer, path, chainer.serializers.save_hdf5)
    expected = train(optimizer, range(3, 5))
    assert_equal(train(load(make(), path, chainer.serializers.load_hdf5), range(3, 5)), expected)
    stored = load(make(), Path(__file__).with_name(f"snapshot-v1-rank{WORLD.rank}.npz"))
    stored.communicator.flush()  # An exact exchange does not depend on where slices are cut.
    by_that_release = numpy.load(Path(__file__).with_name("snapshot-v1-flushed.npz"))
    assert_equal(train(stored, range(3, 5)), by_that_release.values(), 1e-6)


@on_ranks(2)
def test_misuse_is_named_on_every_rank():
    comm = ub.create_communicator("onebit")
    wrapped = ub.create_multi_node_optimizer(Adam(), ub.create_communicator("naive"))
    for call, message in [
        (
            lambda: ub.create_multi_node_optimizer(Adam(), comm, LAST),
            "disagree on double_buffering",
        ),
        (lambda: trainee("int8", warmup_steps=-LAST), "warmup_steps is -1"),
        (lambda: trainee("onebit", communicator={"adagrad": 1}, look_ahead=1), "must be off"),
        (lambda: ub.create_multi_node_optimizer(wrapped, comm), "a plain Chainer optimizer"),
        (lambda: ub.create_multi_node_optimizer(comm, Adam()), "expected a communicator"),
        (wrapped.update, "call setup"),
    ]:
        with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
            call()
