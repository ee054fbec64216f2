"""DistributedKFAC on real ranks, against KFAC in one process on the joined batch."""

import itertools
import types
import warnings

import chainer
import chainer.functions as F
import chainer.links as L
import chainermn
import numpy
import pytest
from chainer import optimizer_hooks
from kfac.models import batch, build, cnn, load, mlp, row, saved, train, weights
from mpi4py import MPI
from ranks import on_ranks
from support import assert_close, random

import chainer_ub as ub
from chainer_ub import codecs
from chainer_ub.collectives import _owned
from chainer_ub.collectives._transport import transport_for
from chainer_ub.collectives._waiting import wait_until
from chainer_ub.collectives.backends.mpi import group_of
from chainer_ub.kfac.distributed import relays
from chainer_ub.kfac.factors import Factor
from chainer_ub.kfac.layer import Layer
from chainer_ub.optimizers import KFAC, DistributedKFAC
from chainer_ub.tools._run_kfac import kfac_in_place

SIZE = 30
PLACEMENTS = "replicated", "owners"


def naive():
    return chainermn.create_communicator("naive")


def my_part(comm, step, dtype, edges=None):
    edges = edges or [SIZE * rank // comm.size for rank in range(comm.size + 1)]
    return [each[edges[comm.rank] : edges[comm.rank + 1]] for each in batch(SIZE, dtype, step)]


def run(optimizer, steps, first=0, edges=None, step=None):
    model, comm, before = optimizer.target, optimizer.communicator, weights(optimizer.target)
    for seed in range(first, first + steps):
        data = my_part(comm, seed, before.dtype, edges)
        step(optimizer, *data) if step else optimizer.update(model, *data)
    return weights(model) - before


def everyones(comm, values):
    return group_of(comm.mpi_comm).gather_numbers(values)


def assert_alike(optimizer):
    table = everyones(optimizer.communicator, weights(optimizer.target))
    assert (table == table[0]).all()


def compare(comm, factory=cnn, steps=5, edges=None, step=None, ranks=None, most=1e-9, **options):
    """Against one process on the joined batch. The tolerance is on how far the weights moved."""
    kind = options.pop("kind", "adaptive")

    def set_up(optimizer):
        optimizer.setup(factory()).add_hook(optimizer_hooks.WeightDecay(0.01))
        optimizer.add_hook(optimizer_hooks.GradientClipping(3))
        return optimizer

    expected = train(set_up(KFAC(step=kind, **options)), steps, SIZE)
    for placement in PLACEMENTS:
        ours = DistributedKFAC(
            comm, step=kind, **options, **{"placement": placement, **(ranks or {})}
        )
        moved = run(set_up(ours), steps, edges=edges, step=step)
        assert_alike(ours)
        assert_close(moved, expected, most)
    return ours


def uneven(comm):
    return [*[0, 1, 9, 11, 23][: comm.size], SIZE]


@on_ranks(2, 5)
def test_float32_matches_one_process():
    comm = naive()
    compare(comm, lambda: cnn("float32"), steps=8, most=1e-4)


@on_ranks(2, 5)
def test_float32_with_unequal_batches():
    comm = naive()
    compare(comm, lambda: cnn("float32"), 8, uneven(comm), most=1e-4)


@on_ranks(2, 5)
def test_hosts_eigenvectors_and_cut_factors():
    comm = naive()
    options = {"solver": "eigen", "max_factor_size": 4, "refresh": "adaptive"}
    compare(comm, edges=uneven(comm), ranks={"ranks_per_host": 2}, **options)


@on_ranks(2, 5)
def test_more_ranks_than_layers():
    comm = naive()

    def factory():
        return L.Classifier(build(lambda: L.Linear(6, 7)))

    for solver in ("cholesky", "eigen"):
        ours = compare(comm, factory, steps=3, solver=solver, max_factor_size=4)
        assert sorted(row(ours, "/predictor/W")[3].split(",")) == list(map(str, range(comm.size)))


@on_ranks(2, 3)
def test_accumulation_loss_scales_and_an_idle_rank():
    comm = naive()

    def step(optimizer, x, labels):
        optimizer.target.cleargrads()
        for rows in numpy.array_split(range(len(x)), comm.rank + 1) if len(x) else ():
            loss = optimizer.target(x[rows], labels[rows]) * len(rows) / len(x)
            loss.backward(loss_scale=4**comm.rank)
        optimizer.update()

    compare(comm, edges=[*[0, 0, 11][: comm.size], SIZE], step=step)


@on_ranks(2)
def test_recomputation_on_one_rank():
    comm = naive()

    def step(optimizer, x, labels):
        layers = optimizer.target.predictor
        forward = (lambda x: F.forget(layers, x)) if comm.rank else layers
        optimizer.update(lambda: F.softmax_cross_entropy(forward(x), labels))

    compare(comm, step=step)


@on_ranks(2, 3)
def test_a_layer_that_only_one_rank_uses():
    comm = naive()

    def factory():
        return build(lambda: chainer.ChainList(L.Linear(6, 3), L.Linear(6, 3), L.Linear(2, 2)))

    ours, alone = DistributedKFAC(comm).setup(factory()), KFAC().setup(factory())
    for seed in range(3):
        (x, labels), (every_x, every_label) = my_part(comm, seed, "d"), batch(SIZE, seed=seed)
        mine, model = ours.target, alone.target
        ours.update(lambda: F.softmax_cross_entropy(mine[comm.rank > 0](x), labels))  # noqa: B023
        cut = SIZE // comm.size
        scores = F.concat([model[0](every_x[:cut]), model[1](every_x[cut:])], axis=0)
        model.cleargrads()
        F.softmax_cross_entropy(scores, every_label).backward()
        alone._preconditioner.recorder.samples = SIZE  # Here no layer sees the whole batch.
        alone.update()
    assert_close(weights(ours.target), weights(alone.target), 1e-10)


@on_ranks(2)
def test_adaptive_damping():
    comm = naive()
    ours = compare(comm, mlp, 6, uneven(comm), adaptive_damping=True)
    assert ours._preconditioner.damping_multiplier != 1


@on_ranks(2)
def test_multi_node_batch_normalization():
    comm = naive()

    def factory(norm):
        layers = build(lambda: [L.Linear(6, 4), norm(), L.Linear(4, 3)])
        return L.Classifier(chainer.Sequential(*layers))

    ours = DistributedKFAC(comm)
    ours.setup(factory(lambda: chainermn.links.MultiNodeBatchNormalization(4, comm)))
    expected = train(KFAC().setup(factory(lambda: L.BatchNormalization(4))), 3, SIZE)
    assert_close(run(ours, 3), expected, 1e-8)
    assert "unit-wise" in ours.summary()


@on_ranks(2)
def test_overlap_changes_no_bit():
    comm = naive()
    runs, early = [], []
    for overlap in (True, False):
        optimizer = DistributedKFAC(comm, overlap=overlap).setup(cnn("float32"))
        start = optimizer._traffic.start_summing
        optimizer._traffic.start_summing = lambda *a, start=start: early.append(start(*a))
        runs.append(run(optimizer, 4))
    assert (runs[0] == runs[1]).all()
    assert len(early) == 2  # The refreshes at steps 1 and 3.


def wide(dtype="f"):
    layers = build(lambda: [L.Linear(6, 100), F.tanh, L.Linear(100, 100), L.Linear(100, 3)], dtype)
    return L.Classifier(chainer.Sequential(*layers))


def in_buckets(codec="exact"):
    """Several, so that directions travel during the backward pass."""
    return ub.create_communicator(codec, bucket_size=4096, min_size=256)


def count_overlaps(optimizer):
    counted, start = [], optimizer._traffic.start_averaging
    optimizer._traffic.start_averaging = lambda *a: counted.append(1) or start(*a)
    return counted


@on_ranks(2, 5)
def test_directions_that_travel_during_backward_and_inverses_by_relays():
    comm = in_buckets()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(relays, "_LEAST_SLICE", 700)
        for kind in "natural", "adaptive":
            ranks = {"placement": "replicated", "ranks_per_host": 2}
            ours = compare(comm, lambda: wide("d"), 6, uneven(comm), ranks=ranks, kind=kind)
    assert hasattr(ours._traffic._handovers, "_receivers") == (comm.size > 2)
    runs = []
    for overlap in True, False:
        ours = DistributedKFAC(in_buckets("int4"), overlap=overlap, placement="replicated")
        counted = count_overlaps(ours.setup(wide()))
        with ub.patch():
            runs.append(run(ours, 6))
        assert len(counted) == 3 * overlap  # Steps 2, 4 and 5 refresh nothing.
    assert (runs[0] == runs[1]).all()


@on_ranks(2)
def test_overlap_with_ranks_that_differ_and_a_layer_that_joins_late():
    def factory():
        layers = build(lambda: [L.Linear(6, 400), L.PReLU(), *(L.Linear(400, 3) for _ in "abc")])
        return chainer.ChainList(*layers)

    def loss(model, x, labels, number):
        head = model[4 if number == 10 else 2 + MPI.COMM_WORLD.rank * (number != 5)]
        forward = lambda x: head(model[1](model[0](x)))  # noqa: E731
        hides = MPI.COMM_WORLD.rank and number == 4
        return F.softmax_cross_entropy(F.forget(forward, x) if hides else forward(x), labels)

    runs = []
    for overlap in False, True:
        ours = DistributedKFAC(comm := in_buckets(), overlap=overlap, placement="replicated")
        counted = count_overlaps(ours.setup(model := factory()))
        for number in range(11):
            ours.update(loss, model, *my_part(comm, number, "d", [0, 3 + number, SIZE]), number)
        assert_alike(ours)
        runs.append(weights(model))
    assert (runs[0] == runs[1]).all() and len(counted) == 6


@on_ranks(2, 3)
def test_a_step_that_fails_while_directions_travel_leaves_nothing_behind():
    class Failing(chainer.FunctionNode):
        def forward(self, inputs):
            return inputs

        def backward(self, indexes, gradients):
            raise ValueError("it broke")

    def in_backward(optimizer, x, labels):
        x = Failing().apply([chainer.Variable(x)])[0] if comm.rank == 1 else x
        optimizer.update(optimizer.target, x, labels)

    def before_backward(optimizer, *data):
        optimizer.update(lambda: None if comm.rank == 1 else optimizer.target(*data))

    def huge(optimizer, *data):
        optimizer.update(lambda: optimizer.target(*data) * (1e20 if comm.rank == 1 else 1))

    comm = in_buckets("int8")
    ours = DistributedKFAC(comm, placement="replicated").setup(wide())
    moved, counted = run(ours, 7), count_overlaps(ours)
    with pytest.warns(RuntimeWarning, match="skipped step"):
        run(ours, 1, step=huge)
    moved += run(ours, 1, first=7)
    with pytest.raises(ValueError, match="it broke"):
        run(ours, 1, step=in_backward)
    moved += run(ours, 1, first=8)
    with pytest.raises(TypeError, match="must return a Variable"):
        run(ours, 1, step=before_backward)
    moved += run(ours, 2, first=9)
    assert len(counted) == 4
    assert_alike(ours)
    assert_close(moved, train(KFAC().setup(wide()), 11, SIZE), 0.05)


@on_ranks(2, 3)
def test_quantized_traffic():
    comm, ratios = naive(), {}
    for name, half in (("exact", False), ("exact", True), ("onebit", False)):
        ours = ub.create_communicator(name, comm.mpi_comm, min_size=256)
        most = 0.05 if half or name != "exact" else 1e-4
        ranks = {"half_precision": half, "placement": "owners"}
        compare(ours, wide, steps=3, ranks=ranks, most=most, kind="natural")
        sent, raw = everyones(comm, [ours.stats.sent_bytes, ours.stats.raw_bytes]).sum(axis=0)
        ratios[name, half] = raw / sent
    assert ratios["exact", False] == 1
    assert 1.9 < ratios["exact", True] < 2 < ratios["onebit", False]


@on_ranks(2, 5)
def test_with_a_coarse_codec_the_busiest_rank_sends_as_in_a_first_order_step():
    def busiest(make, codec):
        """In the sixth step, which is between refreshes."""
        comm = ub.create_communicator(codec, min_size=256)
        moved = run(optimizer := make(comm).setup(wide()), 5)
        before = comm.stats.sent_bytes
        moved += run(optimizer, 1, first=5)
        assert_alike(optimizer)
        return everyones(comm, [comm.stats.sent_bytes - before]).max(), moved

    sgd, _ = busiest(lambda c: ub.create_multi_node_optimizer(chainer.optimizers.SGD(), c), "int4")
    for codec in "int4", "onebit":
        sent, moved = busiest(DistributedKFAC, codec)
        assert sent < 1.2 * sgd
        assert_close(moved, train(KFAC().setup(wide()), 6, SIZE), 0.25)  # As int4 rounds.


@on_ranks(2, 3)
def test_both_kinds_of_step_and_small_batches():
    """Each rank solves the wide layer through its batch."""
    for kind in "natural", "adaptive":
        compare(naive(), cnn, edges=uneven(naive()), kind=kind)
        compare(naive(), lambda: wide("d"), kind=kind)


@on_ranks(2)
def test_masked_weights_stay():
    def step(optimizer, *data):
        optimizer.target.cleargrads()
        optimizer.target(*data).backward()
        optimizer.target.predictor[2].W.grad *= mask
        optimizer.update()

    mask = random(100, 100) > 0
    for placement in PLACEMENTS:
        comm = ub.create_communicator("int4", min_size=256)
        optimizer = DistributedKFAC(comm, placement=placement).setup(wide())
        before = optimizer.target.predictor[2].W.array.copy()
        run(optimizer, 3, step=step)
        assert ((optimizer.target.predictor[2].W.array != before) <= mask).all()
        assert (optimizer.target.predictor[2].W.array != before)[mask].mean() > 0.9


@on_ranks(2, 3)
def test_only_triangles_travel_and_only_to_owners():
    comm = naive()
    ours = ub.create_communicator("exact", comm.mpi_comm)
    run(DistributedKFAC(ours, placement="owners").setup(model := mlp()), 1)
    triangles = sum(size * (size + 1) // 2 for size in (7, 8, 9, 5, 6, 3))
    expected = 8 * (comm.size - 1) * (triangles + 2 * model.count_params())
    assert everyones(comm, [ours.stats.sent_bytes]).sum() == expected


@on_ranks(2)
def test_different_weights_are_broadcast_first():
    comm = naive()
    numpy.random.seed(comm.rank)
    model = L.Classifier(chainer.Sequential(L.Linear(4), F.tanh, L.Linear(3)))
    optimizer = DistributedKFAC(comm).setup(model)
    for taken in range(3):
        optimizer.update(model, *my_part(comm, 0, "f"))
        assert optimizer.t == taken
        assert_alike(optimizer)


@on_ranks(2, 3)
def test_a_non_finite_step_is_skipped_by_all():
    comm = naive()

    def poisoned(optimizer, x, labels):
        optimizer.update(optimizer.target, x * (numpy.nan if comm.rank == 1 else 1), labels)

    ours = DistributedKFAC(comm).setup(cnn())
    moved = run(ours, 1)
    with pytest.warns(RuntimeWarning, match="skipped step 2"):
        assert not run(ours, 1, step=poisoned).any()
    assert_close(moved + run(ours, 3, first=1), train(KFAC().setup(cnn()), 4, SIZE), 1e-9)


@on_ranks(2, 3)
def test_freezing_moves_layers_between_owners():
    comm = naive()
    ours, alone = DistributedKFAC(comm).setup(mlp()), KFAC().setup(mlp())
    owners = set()
    for optimizer in (ours, alone):
        optimizer.add_hook(optimizer_hooks.GradientClipping(0.1))
    for first, change in enumerate(["enable_update", "disable_update", "enable_update"]):
        for optimizer in (ours, alone):
            getattr(optimizer.target.predictor[0], change)()
        assert_close(run(ours, 2, 2 * first), train(alone, 2, SIZE, 2 * first), 1e-9)
        owners.add(row(ours, "/predictor/2/W")[3])
    assert len(owners) > 1


@on_ranks(2)
def test_each_ranks_snapshot_resumes_bit_for_bit():
    comm = ub.create_communicator("int4", min_size=16, bucket_size=1024)

    def optimizer(seed, placement):
        model = cnn("float32", seed, normalized=True)
        model.predictor.insert(0, F.dropout)
        return DistributedKFAC(comm, fisher="sampled", placement=placement).setup(model)

    for placement in PLACEMENTS:
        first, second = optimizer(0, placement), optimizer(1, placement)
        numpy.random.seed(comm.rank)
        run(first, 5)
        files, expected = saved(first), run(first, 3, first=5)
        assert (run(load(second, files), 3, first=5) == expected).all()


@on_ranks(2, 3)
def test_a_snapshot_by_rank_0_alone():
    comm = naive()
    first = DistributedKFAC(comm).setup(mlp())
    run(first, 5)
    files = comm.mpi_comm.bcast(None if comm.rank else saved(first))
    names = [f"/predictor/{index}/W" for index in range(3)]
    refreshes = ["3" if row(first, name)[3] == "0" else "1" for name in names]
    second, alone = DistributedKFAC(comm).setup(mlp(seed=1)), KFAC().setup(mlp(seed=1))
    load(second, files), load(alone, files)
    for old, new in zip(first.target.params(), alone.target.params(), strict=True):
        assert (old.update_rule.state["v"] == new.update_rule.state["v"]).all()
    assert_close(run(second, 1, first=5), train(alone, 1, SIZE, first=5), 1e-9)
    assert [row(second, name)[4] for name in names] == refreshes
    assert set(refreshes) == {"1", "3"}


@on_ranks(2, 3)
def test_one_process_snapshot_loaded_by_rank_0_alone():
    comm = naive()
    alone, ours = KFAC().setup(mlp()), DistributedKFAC(comm).setup(mlp())
    train(alone, 5, SIZE)
    if comm.rank == 0:
        load(ours, saved(alone))
    run(ours, 1)  # This one only broadcasts.
    assert_close(run(ours, 3, first=5), train(alone, 3, SIZE, first=5), 1e-9)


@on_ranks(2, 3)
def test_errors_reach_every_rank_and_the_run_goes_on():
    comm = naive()

    class Failing(chainer.FunctionNode):
        def forward(self, inputs):
            return inputs

        def backward(self, indexes, gradients):
            raise ValueError("backward broke")

    def in_forward(optimizer, x, labels):
        optimizer.update(optimizer.target, x[:, : 6 - comm.rank % 2], labels)

    def in_backward(optimizer, *data):
        loss = optimizer.target(*data)
        optimizer.update(lambda: Failing().apply([loss])[0] if comm.rank == 1 else loss)

    ours = DistributedKFAC(comm).setup(mlp())
    moved = run(ours, 1)
    with pytest.raises(Exception, match="Invalid operation is performed in: LinearFunction"):
        run(ours, 1, step=in_forward)
    with pytest.raises(ValueError, match="backward broke"):
        run(ours, 1, step=in_backward)
    ours.lr = 0.05 + comm.rank
    with pytest.raises(ValueError, match="the ranks disagree on lr"):
        run(ours, 1)
    ours.lr = 0.05
    ours.target.predictor[0].W.update_rule.enabled = comm.rank == 0
    with pytest.raises(ValueError, match="the ranks disagree on /predictor/0/W"):
        run(ours, 1)
    ours.target.enable_update()
    assert_close(moved + run(ours, 3, first=1), train(KFAC().setup(mlp()), 4, SIZE), 1e-9)


@on_ranks(2, 3)
def test_an_error_after_the_passes_reaches_every_rank_and_they_stay_alike():
    comm = naive()

    def fail(*args, **kwargs):
        raise ZeroDivisionError("injected")

    def hook(optimizer):
        pass

    ours = DistributedKFAC(comm, refresh=1).setup(mlp())
    ours.add_hook(lambda optimizer: hooks.pre(optimizer), "before", "pre")
    ours.add_hook(lambda optimizer: hooks.post(optimizer), "after", "post")
    hooks = types.SimpleNamespace(pre=hook, post=hook)
    for owner, name in (
        (hooks, "pre"),
        (hooks, "post"),
        (Factor, "pack"),
        (Factor, "unpack"),
        (Layer, "gradient"),
        (Layer, "factorize"),
        (Layer, "solve"),
        (ub.kfac.arrays, "set_gradient"),
        (ours.target.predictor[0].W.update_rule, "update_core"),
    ):
        run(ours, 2)
        assert_alike(ours)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(Exception, match="injected"):
            if comm.rank == 1:
                patch.setattr(owner, name, fail)
            run(ours, 1)
    run(ours, 1)
    assert_alike(ours)
    with warnings.catch_warnings(), pytest.raises(Exception, match="skipped step"):
        warnings.simplefilter("error" if comm.rank == 1 else "ignore")
        ours.update(lambda: ours.target(*my_part(comm, 0, "d")) * numpy.nan)


@on_ranks(2)
def test_bad_options_reach_every_rank():
    comm = naive()
    with pytest.raises(ValueError, match="solver is 'lu'"):
        DistributedKFAC(comm, solver="lu" if comm.rank == 1 else "eigen")
    with pytest.raises(ValueError, match="the ranks disagree on half_precision"):
        DistributedKFAC(comm, half_precision=comm.rank == 1)
    with pytest.raises(TypeError, match="expected a communicator"):
        DistributedKFAC(0.1)


@on_ranks(2)
def test_drift_is_not_silent():
    comm = naive()
    ours = DistributedKFAC(comm).setup(mlp())
    ours.add_hook(optimizer_hooks.GradientNoise(0.1))
    numpy.random.seed(comm.rank)
    with pytest.raises(RuntimeError, match="drifted apart"):
        run(ours, 2)


@on_ranks(2)
def test_multi_node_optimizers_refuse():
    comm = naive()
    for inner in (KFAC(), DistributedKFAC(comm)):
        with pytest.raises(TypeError, match="DistributedKFAC"):
            ub.create_multi_node_optimizer(inner, comm)
        with pytest.raises(TypeError, match="DistributedKFAC"):
            chainermn.create_multi_node_optimizer(inner, comm).setup(mlp())
        wrapped = chainermn.create_multi_node_optimizer(inner.setup(mlp()), comm)
        with pytest.raises(TypeError, match="DistributedKFAC"):
            run(wrapped, 2)
        assert_alike(wrapped)


@on_ranks(2)
def test_in_place_of_a_scripts_optimizer():
    comm = naive()
    for options, rule in itertools.product(({}, {"placement": "owners"}), ("Adam", "MomentumSGD")):
        with kfac_in_place(options):
            make, wrap = getattr(chainer.optimizers, rule), chainermn.create_multi_node_optimizer
            expected = train(make().setup(mlp()), 2, SIZE)
            for optimizer in wrap(make(), comm).setup(mlp()), wrap(make().setup(mlp()), comm):
                assert_close(run(optimizer, 2), expected, 1e-9)


@on_ranks(2, 5)
def test_the_collectives_against_plain_mpi():
    comm = naive()
    group, most = group_of(comm.mpi_comm), _owned._PIECE_VALUES
    _owned._PIECE_VALUES = 1500
    for per_host, codec in ((None, None), (2, None), (3, codecs.get("fp16"))):
        sizes = [0, 1, 7, 4000, 2, 1500]
        segments = [_owned.OwnedArray(n % comm.size, n, "f", codec) for n in sizes]
        arrays = [random(size, seed=comm.rank) for size in sizes]
        expected = numpy.concatenate(arrays)
        wait_until(comm.mpi_comm.Iallreduce(MPI.IN_PLACE, expected).Test)
        ours = _owned.OwnedCollectives(group, transport_for(group, None), group.hosts(per_host))
        ours.reduce_scatter(segments, arrays)
        ours.all_gather(segments, arrays)
        table = everyones(comm, numpy.concatenate(arrays))
        assert (table == table[0]).all()
        assert_close(table[0], expected, 1e-3 if codec else 1e-6)
    _owned._PIECE_VALUES = most
