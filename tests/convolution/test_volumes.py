"""Volumes and signals: every fold and algorithm, and the layers, against stock Chainer."""

import contextlib
import itertools
import pickle
import tracemalloc

import chainer
import chainer.functions as F
import chainer.links as L
import numpy
import pytest
import threadpoolctl
from chainer.utils.type_check import InvalidType
from support import (
    assert_close,
    assert_matches_stock,
    axis,
    entries,
    random,
    settings,
    value_and_gradients,
)

import chainer_ub as ub
from chainer_ub.convolution import bands, executor
from chainer_ub.convolution.cpu import apart
from chainer_ub.convolution.cpu.engine import CpuEngine, current_engine
from chainer_ub.convolution.executor import Setup
from chainer_ub.convolution.planner import Option, Plan, Stretch
from chainer_ub.convolution.problem import FLAT, Operands, Pass, Problem, per_channel
from chainer_ub.convolution.volumes import volume_engine
from chainer_ub.native.kernels import instruction_sets


@pytest.fixture(autouse=True, scope="module")
def one_blas_thread():
    with threadpoolctl.threadpool_limits(1):
        yield


def drawn(rng, ndim, is_plain=False):
    """Axes, and Chainer's keywords for them."""

    def pick(*values):
        return values[rng.integers(len(values))]

    def one():
        kernel, stride, pad, dilate = pick(1, 1, 2, 3, 5), pick(1, 1, 2, 3), pick(0, 0, 1, 3), 1
        if is_plain:
            kernel, stride = pick(3, 3, 3, 4, 5), 1
        elif pick(0, 0, 1):
            dilate = 2
        size = max(1, (kernel - 1) * dilate + 1 - 2 * pad) + pick(0, 1, 3, 4, 7)
        return axis(size, kernel, stride, pad, dilate, cover_all)

    cover_all = pick(False, True)
    axes = [one() for _ in range(ndim)]
    options = {name: tuple(getattr(a, name) for a in axes) for name in ("stride", "pad", "dilate")}
    return axes, {**options, "cover_all": cover_all, "groups": pick(1, 1, 2)}


def stock_passes(problem, options, images, dtype):
    shapes = problem.shapes(images)
    arrays = [random(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]
    x, w = (chainer.Variable(array.astype("d")) for array in arrays[:2])
    y = F.convolution_nd(x, w, **options)
    y.grad = arrays[2].astype("d")
    y.backward()
    return arrays, (x.grad, w.grad, y.array)


def test_every_fold_of_every_algorithm_matches_stock(monkeypatch):
    monkeypatch.setattr(apart, "_FEWEST_POSITIONS", 0)
    rng, seen = numpy.random.default_rng(0), set()
    engines = [CpuEngine(isa, threads) for isa in instruction_sets() for threads in (3, 2)]
    for case, engine in zip(range(36), itertools.cycle(map(volume_engine, engines))):
        is_plain = case % 5 < 2
        (axes, options), dtype = drawn(rng, 3, is_plain), "ffdf"[case // 2 % 4]
        channels = options["groups"] * rng.choice([8, 9, 17] if is_plain else [1, 3, 4, 16], 2)
        problem = Problem(*map(int, channels), options["groups"], FLAT, FLAT).with_axes(axes)
        inputs, results = stock_passes(problem, options, 3, dtype)
        for kind in Pass:
            arrays = [numpy.array(a, order="CF"[case % 7 == 3]) for a in inputs]
            if case % 3 == 0:  # Each volume is dense, as in a slice of channels.
                arrays[::2] = [numpy.hstack([a, a])[:, : a.shape[1]] for a in arrays[::2]]
            operands, expected = Operands(*arrays), results[kind]
            if kind is not Pass.BACKWARD_FILTER:
                operands = operands._replace(bias=random(expected.shape[1], dtype=dtype))
                expected = expected + per_channel(operands.bias, expected)
            task = engine.task(problem, kind, operands)
            for algorithm in itertools.chain(*engine.tiers(task)):
                # Two volumes, on a thread each if there are two, and then pieces of a third.
                count = int(rng.choice([1, *bands.band_counts(task)]))
                setups = Setup(algorithm, 1, count), Setup(algorithm, 2)
                needs = [executor.workspace_bytes(task, setup) for setup in setups]
                if None in needs:
                    continue
                runs = [Stretch(Option(*s.key[:2], 0, 0, 0, s.bands), 1) for s in setups]
                operands[kind].fill(numpy.nan)
                with engine.workspace(max(needs), 2**30) as memory:
                    memory.fill(0xFF)
                executor.prepare(engine, task, Plan(tuple(runs), 0, max(needs)), 3)(operands, 2**30)
                assert_close(operands[kind], expected, 1e-12 if dtype == "d" else None)
                seen.add(algorithm.name)
            assert all(numpy.array_equal(operands[i], inputs[i]) for i in {*Pass} - {kind})
    assert seen >= {"depth6:winograd", "depth4:im2col", "winograd", "direct", "reference"}


def second_derivatives(function, arrays, **options):
    inputs = [chainer.Variable(array) for array in arrays]
    loss = F.sum(F.tanh(function(*inputs, **options) / 8))
    first = chainer.grad([loss], inputs, enable_double_backprop=True)
    return [each.array for each in chainer.grad([sum(F.sum(g * g) for g in first)], inputs)]


@pytest.mark.parametrize("ndim", [1, 2, 3, 4])
def test_the_functions_match_stock(ndim):
    rng = numpy.random.default_rng(ndim)
    for case in range(12 if ndim % 2 else 2):
        (axes, options), dtype = drawn(rng, ndim), "dfe"[case % 3]
        sizes, outs, kernel, *_ = zip(*axes, strict=True)
        groups = options["groups"]
        shapes = (2, 2 * groups, *sizes), (3 * groups, 2, *kernel), (3 * groups,)
        transposed = (2, 3 * groups, *outs), shapes[1], (2 * groups,)
        back = {**options, "outsize": sizes}
        del back["cover_all"]
        for name, given, keywords in ("", shapes, options), ("de", transposed, back):
            ours = getattr(ub.functions, f"{name}convolution_{ndim if ndim % 2 else 'n'}d")
            arrays = [random(*shape, dtype=dtype) for shape in given]
            with settings(cudnn_deterministic=case > 1):
                assert_matches_stock(ours, arrays, **keywords)
                if dtype == "d":
                    stock = second_derivatives(getattr(F, ours.__name__), arrays, **keywords)
                    for pair in zip(
                        second_derivatives(ours, arrays, **keywords), stock, strict=True
                    ):
                        assert_close(*pair, 1e-11)
    assert bool(entries()) == (ndim < 4)


@pytest.mark.parametrize(
    ("kernel", "planned"),
    [((1, 1, 1), "1x1 on 20x6"), ((3, 1, 1), "3x1 on 4x30"), ((1, 1, 3), "1x3 on 20x6")],
)
def test_some_volumes_are_images_as_they_lie(kernel, planned):
    arrays = random(2, 3, 4, 5, 6), random(2, 3, *kernel)
    assert_matches_stock(ub.functions.convolution_3d, arrays)
    assert {str(entry.task.problem) for entry in entries()} == {f"3->2 {planned}"}


@pytest.mark.parametrize(
    ("shape", "dtype", "total"),
    [
        ((4, 60, 70), "f", False),
        ((40, 20, 21), "e", False),
        ((17000,), "e", False),
        ((9,) * 3, "f", True),
    ],
)
def test_all_copies_are_within_the_limit(shape, dtype, total):
    limit = 2**18
    arrays = random(1, 8, *shape, dtype=dtype), random(8, 8, *[3] * len(shape), dtype=dtype)
    x, w = map(chainer.Variable, arrays)
    gy = chainer.Variable(x.array / 64)

    def step():
        y = ub.functions.convolution_nd(x, w, pad=1)
        return y, chainer.grad([y], [x, w], [gy])

    with settings(
        **{"ub_total_workspace" if total else "ub_workspace_limit": limit},
        cudnn_deterministic=total,
    ):
        assert_matches_stock(ub.functions.convolution_nd, arrays, pad=1)
        step()  # WD imports its solver.
        with current_engine().workspace(0, 0):  # Drops the kept buffer, so that it is counted.
            pass
        tracemalloc.start()
        step()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    planned = (sum if total else max)(entry.plan.workspace for entry in entries())
    assert 0 < planned <= limit
    assert peak - 2 * x.array.nbytes <= planned + 2**17  # NumPy converts through small buffers.
    assert total or ("pieces" if len(shape) > 1 else "bands") in ub.explain()


def test_nans_stay_where_chainer_has_them():
    x, w = random(2, 32, 8, 12, 12), random(32, 32, 3, 3, 3)
    x[1, 5, 3, 0, 7] = numpy.nan
    with settings(cudnn_deterministic=True):
        ours = value_and_gradients(ub.functions.convolution_3d, [x, w], pad=1)
    assert "depth" in ub.explain()
    for pair in zip(ours, value_and_gradients(F.convolution_3d, [x, w], pad=1), strict=True):
        numpy.testing.assert_array_equal(*map(numpy.isnan, pair))


@pytest.mark.parametrize(
    ("name", "shapes", "options", "error", "message"),
    [
        ("convolution_3d", [(1, 2, 4, 4), (2, 2, 1, 1)], {}, ValueError, "3 more axes"),
        ("convolution_1d", [(1, 2, 4), (2, 2, 1, 1)], {}, InvalidType, "ndim"),
        ("convolution_1d", [(1, 3, 4), (2, 1, 1)], {"groups": 2}, TypeError, "input channels"),
        ("convolution_1d", [(1, 2, 4), (3, 1, 1)], {"groups": 2}, TypeError, "output channels"),
        ("convolution_3d", [(1, 3, 4, 4, 4), (2, 2, 3, 3, 3)], {}, ValueError, "needs x of shape"),
        ("convolution_1d", [(1, 2, 4), (2, 2, 5)], {}, ValueError, "larger than the 4 input"),
        ("convolution_1d", [(1, 2, 4), (2, 2, 1)], {"stride": 0}, ValueError, "at least 1"),
        ("deconvolution_1d", [(1, 2, 4), (2, 2, 1)], {"outsize": (9,)}, InvalidType, "Expect"),
        ("deconvolution_1d", [(1, 2, 4), (2, 2, 1)], {"pad": 2}, AssertionError, "positive"),
    ],
)
def test_errors_name_the_cause(name, shapes, options, error, message):
    with pytest.raises(error, match=message):
        getattr(ub.functions, name)(*(random(*shape) for shape in shapes), **options)


def test_an_empty_batch():
    arrays = random(0, 2, 3, 4, 5), random(3, 2, 2, 2, 2), random(3)
    y, _, gw, gb = value_and_gradients(ub.functions.convolution_3d, arrays)
    assert y.shape == (0, 3, 2, 3, 4) and not gw.any() and not gb.any()


class Doubled(L.Convolution3D):
    def forward(self, x):
        return 2 * super().forward(x)


class Network(chainer.Chain):
    def __init__(self, links):
        super().__init__()
        numpy.random.seed(0)
        with self.init_scope():
            self.down = links.Convolution3D(None, 4, 3, stride=2, pad=1)
            self.own = Doubled(4, 4, (1, 3, 3), pad=(0, 1, 1))
            self.up = links.Deconvolution3D(4, 2, 2, stride=2)
            self.flat = links.ConvolutionND(2, 2, 2, 2, stride=2, cover_all=True)
            self.long = links.Convolution1D(2, 4, 5, dilate=2)
            self.last = links.Deconvolution1D(4, 2, 4, stride=2)

    def forward(self, x):
        h = self.up(F.tanh(self.own(self.down(x)))).reshape(len(x), 2, 4, -1)
        return F.mean(self.last(self.long(self.flat(h).reshape(len(x), 2, -1))) ** 2)


@pytest.mark.parametrize("way", ["links", "convert", "patch"])
def test_the_links_train_by_kfac_as_chainers_do(way, tmp_path, timed):
    def trained(model):
        optimizer = ub.optimizers.KFAC(fisher="empirical").setup(model)
        for _ in range(2):
            optimizer.update(model, x)
        return [param.array for param in model.params()]

    x, stock = random(3, 2, 4, 6, 5), Network(L)
    stock(x)
    chainer.serializers.save_npz(tmp_path / "start.npz", stock)
    model = Network(ub.links if way == "links" else L)
    chainer.serializers.load_npz(tmp_path / "start.npz", model)
    model = pickle.loads(pickle.dumps(ub.convert(model) if way == "convert" else model))
    assert ub.tune(model, x) == 17
    timed.clear()
    with ub.patch() if way == "patch" else contextlib.nullcontext():
        ours = trained(model)
    assert not timed or way == "links"  # There, Chainer's own layer leaves a transposed output.
    assert {entry.layer for entry in entries()} | {"own"} == {
        each.name for each in model.children()
    }
    for pair in zip(ours, trained(stock), strict=True):
        assert_close(*pair, 1e-3)
