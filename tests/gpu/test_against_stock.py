"""The GPU engine against stock Chainer in float64 on the CPU."""

import copy
import itertools

import chainer
import chainer.functions as F
import chainer.links as L
import numpy
import pytest
from chainer.memory_layouts import CUDNN_CHANNEL_LAST_X
from stand_in_cupy import counting
from support import (
    algorithms_used,
    assert_close,
    axis,
    entries,
    forget_plans,
    options_of,
    pass_case,
    random,
    settings,
    square,
    value_and_gradients,
)

import chainer_ub as ub
from chainer_ub.convolution import bands, executor
from chainer_ub.convolution.executor import Setup
from chainer_ub.convolution.problem import Operands, Pass, Problem
from chainer_ub.convolution.verification import Probe
from chainer_ub.native.errors import Refusal

PROBLEMS = {
    "3x3": square(16, 8, 12, 3, pad=1),
    "5x5": square(8, 8, 13, 5, pad=2),
    "1x1": square(8, 16, 7, 1),
    "odd bytes": square(3, 5, 11, 3, stride=2),
    "groups": square(8, 12, 9, 3, groups=4, pad=1),
    "depthwise": square(8, 8, 9, 3, groups=8, stride=2),
    "dilated": Problem(4, 6, 2, axis(12, 3, 1, 2, 2), axis(10, 2, 2, 0, 3)),
    "cover_all": Problem(3, 4, 1, axis(10, 3, 2, cover_all=True), axis(9, 2, 3, 1, cover_all=True)),
}
TYPES = ["float16", "float32", "float64"]
TOLERANCE = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-12}


def on_device(device, function, arrays, **options):
    inputs = [chainer.Variable(device.put(array)) for array in arrays]
    y = function(*inputs, **options)
    y.grad = device.put(random(*y.shape, dtype="float16", seed=1).astype(y.dtype))
    y.backward()
    return [device.get(array) for array in (y.array, *(each.grad for each in inputs))]


def check(device, function, arrays, tolerance=None, **options):
    expected = value_and_gradients(getattr(F, function.__name__), arrays, "d", **options)
    actual = on_device(device, function, arrays, **options)
    assert [a.dtype for a in actual] == [a.dtype for a in (arrays[0], *arrays)]
    for a, e in zip(actual, expected, strict=True):
        assert_close(a, e, tolerance or TOLERANCE[a.dtype.name])


def convolution_case(problem, images, dtype="float32"):
    shapes = problem.x_shape(images), problem.w_shape, (problem.out_channels,)
    return [random(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", PROBLEMS)
def test_every_trusted_algorithm_in_micro_batches_and_bands(device, name, dtype):
    engine, problem = device.engine(), PROBLEMS[name]
    for kind in Pass:
        arrays, expected = pass_case(problem, kind, 6, dtype)
        operands = Operands(*map(device.put, arrays))
        task, ran = engine.task(problem, kind, operands), set()
        probe = Probe(engine, task)
        for algorithm in itertools.chain(*engine.tiers(task)):
            try:
                error = probe.error(algorithm, 2**26)
            except Refusal:
                continue
            if error is None or error > algorithm.tolerance(task):
                continue
            split = Setup(algorithm, 1, bands.band_counts(task)[0])
            for setup in (
                Setup(algorithm, 1),
                Setup(algorithm, 3),
                Setup(algorithm, 6, 1, True),
                split,
            ):
                if executor.workspace_bytes(task, setup) is not None:
                    operands[kind].fill(numpy.nan)
                    with counting() as counts:
                        executor.run_once(engine, task, setup, operands)
                    assert not counts.other["matmul copy"]
                    assert_close(device.get(operands[kind]), expected, TOLERANCE[dtype])
                    ran.add(algorithm.name)
        assert "im2col" in ran and len(ran) > 1


@pytest.mark.parametrize("use_cudnn", ["auto", "never"])
@pytest.mark.parametrize("name", PROBLEMS)
def test_convolution_and_deconvolution(device, name, use_cudnn):
    problem, options = PROBLEMS[name], options_of(PROBLEMS[name])
    with settings(use_cudnn=use_cudnn):
        check(device, ub.functions.convolution_2d, convolution_case(problem, 5), **options)
        del options["cover_all"]
        arrays = random(*problem.y_shape(5)), random(*problem.w_shape), random(problem.in_channels)
        check(
            device, ub.functions.deconvolution_2d, arrays, outsize=problem.x_shape(1)[2:], **options
        )
    assert (algorithms_used() == {"im2col"}) == (use_cudnn == "never")


@pytest.mark.parametrize(
    ("sizes", "kernel", "options", "dtype", "limit"),
    [
        ((41,), (5,), {"stride": 2, "dilate": 2, "cover_all": True}, "f", "64MiB"),
        ((5, 6, 7), (3, 3, 3), {"pad": 1, "groups": 2}, "e", "64MiB"),
        ((6, 6, 7), (3, 2, 2), {"stride": 2, "cover_all": True}, "d", "64MiB"),
        ((4, 5, 6), (3, 1, 1), {"pad": (1, 0, 0)}, "f", "64MiB"),
        ((3, 13, 11), (2, 3, 3), {"pad": 1}, "f", "8KiB"),
    ],
)
def test_signals_and_volumes(device, sizes, kernel, options, dtype, limit):
    x = random(2, 2 * options.get("groups", 1), *sizes, dtype=dtype)
    w, b = random(4, 2, *kernel, dtype=dtype), random(4, dtype=dtype)
    y = random(*F.convolution_nd(x, w, **options).shape, dtype=dtype)
    back = {name: value for name, value in options.items() if name != "cover_all"}
    with settings(ub_workspace_limit=limit):
        check(device, ub.functions.convolution_nd, (x, w, b), **options)
        check(device, ub.functions.deconvolution_nd, (y, w, b[: x.shape[1]]), outsize=sizes, **back)
    assert algorithms_used() - {"im2col"}
    assert ("pieces" in ub.explain()) == (limit == "8KiB")


@pytest.mark.parametrize(("x_type", "w_type"), ["ee", "ef", "fe", "fd", "dd"])
def test_types(device, x_type, w_type):
    x, w, b = convolution_case(PROBLEMS["3x3"], 4, "float16")
    arrays = x.astype(x_type), w.astype(w_type), b.astype(x_type)
    check(device, ub.functions.convolution_2d, arrays, pad=1)


@pytest.mark.parametrize("view", [numpy.s_[1:], numpy.s_[::-1], numpy.s_[:, :, ::2], numpy.s_[:0]])
def test_views_and_empty_batches(device, view):
    x, w, b = convolution_case(PROBLEMS["odd bytes"], 4)
    expected = F.convolution_2d(x[view].astype("d"), w.astype("d"), b.astype("d")).array
    y = ub.functions.convolution_2d(device.put(x)[view], device.put(w), device.put(b))
    assert_close(device.get(y.array), expected)


def test_double_backward(device):
    def second_derivatives(function, put, get):
        inputs = [
            chainer.Variable(put(a / 4)) for a in convolution_case(PROBLEMS["groups"], 3, "d")
        ]
        y = function(*inputs, groups=4)
        grads = chainer.grad([F.sum(y * y)], inputs, enable_double_backprop=True)
        return [get(g.array) for g in chainer.grad([sum(F.sum(g * g) for g in grads)], inputs)]

    ours = second_derivatives(ub.functions.convolution_2d, device.put, device.get)
    stock = second_derivatives(F.convolution_2d, numpy.asarray, numpy.asarray)
    for actual, expected in zip(ours, stock, strict=True):
        assert_close(actual, expected, 1e-11)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_cudnn_fast_layouts(device, dtype):
    x, w, b = convolution_case(PROBLEMS["3x3"], 4, dtype)
    with settings(compute_mode="cudnn_fast", dtype=dtype):
        link = ub.links.Convolution2D(None, 8, 3, pad=1, initialW=w, initial_bias=b)
    link.to_device(device.place)
    link.cleargrads()
    last = chainer.Variable(device.put(x.transpose(0, 2, 3, 1).copy()), layout=CUDNN_CHANNEL_LAST_X)
    y = link(last)
    assert (y.layout, y.raw_array.shape) == (CUDNN_CHANNEL_LAST_X, (4, 12, 12, 8))
    y = y.as_layout(None)
    y.grad = device.put(random(*y.shape, dtype="float16", seed=1).astype(dtype))
    y.backward()
    gx, gw = (each.grad_var.raw_array.transpose(0, 3, 1, 2) for each in (last, link.W))
    expected = value_and_gradients(F.convolution_2d, (x, w, b), "d", pad=1)
    for a, e in zip((y.array, gx, gw, link.b.grad), expected, strict=True):
        assert_close(device.get(a), e, TOLERANCE[dtype])
    assert entries()[0].task.channels_last
    chainer.optimizers.SGD(0.5).setup(link).update()
    stepped = device.get(link.W.raw_array).transpose(0, 3, 1, 2)
    assert_close(stepped, w - 0.5 * expected[2], TOLERANCE[dtype])
    with settings(use_cudnn="never"), pytest.raises(RuntimeError, match="cudnn_fast"):
        link(last)


@pytest.mark.parametrize("kind", Pass, ids=str)
def test_channels_last_needs_no_copies(device, kind):
    engine, problem = device.engine(), PROBLEMS["cover_all"]
    arrays, expected = pass_case(problem, kind, 4)
    last = [device.put(a.transpose(0, 2, 3, 1).copy()).transpose(0, 3, 1, 2) for a in arrays[:3]]
    operands = Operands(*last, device.put(arrays.bias))
    task = engine.task(problem, kind, operands)
    assert task.channels_last and not any(task.staged)
    general = "implicit_precomp_gemm/fma" if kind is Pass.FORWARD else "algo_1/fma"
    for name in (general, "im2col"):
        operands[kind].fill(numpy.nan)
        executor.run_once(engine, task, Setup(engine.algorithm(task, name), 2), operands)
        assert_close(device.get(operands[kind]), expected)


def test_tensor_cores_are_for_float32_only_on_request(device):
    arrays = convolution_case(square(32, 32, 8, 3), 4)
    check(device, ub.functions.convolution_2d, arrays)
    assert all(name.endswith("/fma") for name in algorithms_used())
    with settings(use_cudnn_tensor_core="always"):
        check(device, ub.functions.convolution_2d, arrays, tolerance=2e-3)
    forget_plans()
    with settings(use_cudnn_tensor_core="never"):
        check(device, ub.functions.convolution_2d, [array.astype("e") for array in arrays])
    assert all(name.endswith("/fma") or name == "im2col" for name in algorithms_used())


@pytest.mark.parametrize("name", ["3x3", "dilated"])
def test_deterministic_runs_repeat(device, name, timed):
    arrays, options = convolution_case(PROBLEMS[name], 16), options_of(PROBLEMS[name])
    with settings(cudnn_deterministic=True):
        check(device, ub.functions.convolution_2d, arrays, **options)
        runs = [on_device(device, ub.functions.convolution_2d, arrays, **options) for _ in "ab"]
    numpy.testing.assert_equal(*runs)
    assert timed == []
    assert not any(name.startswith(("algo_0", "algo_3")) for name in algorithms_used())


def test_float16_sums_keep_their_accuracy_over_many_micro_batches(device):
    engine, problem, kind = device.engine(), square(8, 8, 4, 3), Pass.BACKWARD_FILTER
    x, y = numpy.ones(problem.x_shape(301), "e"), numpy.full(problem.y_shape(301), 2.25, "e")
    operands = Operands(*map(device.put, (x, numpy.empty(problem.w_shape, "e"), y)))
    task = engine.task(problem, kind, operands)
    for name in ("algo_1/tensor", "im2col"):
        executor.run_once(engine, task, Setup(engine.algorithm(task, name), 1), operands)
        assert (device.get(operands.w) == numpy.float16(9 * 301)).all()


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shape", [(3, 5, 1, 1), (5, 3, 7, 9), (2, 700, 15, 15), (0, 2, 3, 3)])
def test_channel_sums(device, shape, dtype):
    images = random(*shape, dtype=dtype) + 0.125
    last = device.put(images.transpose(0, 2, 3, 1).copy()).transpose(0, 3, 1, 2)
    for array in (device.put(images), last, device.put(images)[::-1]):
        sums = device.get(device.engine().sum_channels(array))
        assert_close(sums, images.astype("d").sum(axis=(0, 2, 3)))


@pytest.mark.parametrize(
    "config", [{"ub_workspace_limit": "40KiB"}, {"ub_total_workspace": "200KiB"}]
)
def test_training_follows_stock(device, config):
    numpy.random.seed(0)
    stock = chainer.Sequential(
        L.Convolution2D(3, 8, 3, pad=1),
        F.tanh,
        L.DepthwiseConvolution2D(8, 1, 3, 2),
        L.Deconvolution2D(8, 4, 4, 2),
        F.square,
        F.mean,
    )
    model = ub.convert(copy.deepcopy(stock)).to_device(device.place)
    for each, put in ((stock, numpy.asarray), (model, device.put)):
        optimizer = chainer.optimizers.MomentumSGD(0.1).setup(each)
        with settings(**config):
            for seed in range(4):
                optimizer.update(each, put(random(6, 3, 12, 12, seed=seed)))
    for ours, theirs in zip(model.params(), stock.params(), strict=True):
        assert_close(device.get(ours.array), theirs.array, 1e-4)
    assert max(entry.plan.workspace for entry in entries()) <= 200 * 1024
