"""Pooling, resizing, joining and indexing under ``patch``, against stock Chainer in float64."""

import contextlib
import itertools
from functools import partial

import chainer
import chainer.functions as F
import numpy
import pytest
from support import assert_close, random

import chainer_ub as ub
from chainer_ub.functions import _arrangement, _indexing
from chainer_ub.native import kernels as native
from chainer_ub.ops import sweeps

ODD_VALUES = [numpy.nan, numpy.inf, -numpy.inf, 0.0, 1.0]


def derivatives(function, arrays):
    """The result, its gradients, and their gradient by the result's."""
    inputs = [chainer.Variable(array) for array in arrays]
    y = function(*inputs)
    gy = chainer.Variable(numpy.asarray(random(*y.shape, dtype="e", seed=1), y.dtype))
    gxs = chainer.grad([y], inputs, [gy * 1], enable_double_backprop=True)
    ggxs = [chainer.Variable(numpy.asarray(random(*x.shape, dtype="e"), x.dtype)) for x in inputs]
    return [each.array for each in (y, *gxs, *chainer.grad(gxs, [gy], ggxs))]


@pytest.fixture
def check(monkeypatch):
    """Takes the instruction sets, the types and the thread counts in turn, with tiny bands."""
    turns = itertools.cycle(itertools.product(native.instruction_sets(), "fd", (1, 3)))
    ran, find = [], native._function
    monkeypatch.setattr(native, "_function", lambda *key: ran.append(key[1]) or find(*key))
    monkeypatch.setattr(sweeps, "_BAND_BYTES", 2**12)
    monkeypatch.setattr(sweeps, "_remembered_job", sweeps._job)
    monkeypatch.setattr(_arrangement, "_FEWEST_VALUES", 0)
    monkeypatch.setattr(_indexing, "_FEWEST_TAKEN", 0)
    for node in _arrangement.Stack, _arrangement.Pad, _indexing.GetItemGrad, _indexing.ScatterAdd:
        monkeypatch.setattr(node, "fewest_values", 0)

    def check(function, *arrays, kernel):
        """``kernel`` has to run, unless it is None."""
        (isa, dtype, threads), arrays = next(turns), [a.astype("f") for a in arrays]
        with numpy.errstate(all="ignore"):
            expected = derivatives(function, [a.astype("d") for a in arrays])
            with ub.patch(), pytest.MonkeyPatch.context() as patch:
                patch.setattr(native, "instruction_set", lambda package: isa)
                patch.setattr(native, "threads_for", lambda work=0: threads)
                ran.clear()
                actual = derivatives(function, [a.astype(dtype) for a in arrays])
        assert kernel is None or kernel in ran, function
        for ours, stock in zip(actual, expected, strict=True):
            assert ours.dtype == dtype
            is_finite = numpy.isfinite(stock)
            assert numpy.array_equal(ours[~is_finite], stock[~is_finite], equal_nan=True), function
            assert_close(ours[is_finite], stock[is_finite])

    return check


def windows(seed, count):
    """An input, a window's size, stride and pad, and a flag."""
    rng = numpy.random.default_rng(seed)
    for _ in range(count):
        axes = int(rng.integers(1, 4))
        kernel, stride, pad = (rng.integers(*r, axes) for r in ((1, 4), (1, 4), (0, 3)))
        slack = rng.choice([[0, 5, 150], [0, 3, 18], [0, 1, 4]][axes - 1], axes)
        shape = rng.choice([1, 3]), rng.choice([1, 7]), *numpy.maximum(1, kernel - 2 * pad) + slack
        x = random(*shape).round(1)
        if rng.random() < 0.3:
            x = rng.choice(ODD_VALUES, shape, p=[0.02, 0.02, 0.3, 0.33, 0.33])
        yield x, [tuple(each.tolist()) for each in (kernel, stride, pad)], bool(rng.integers(2))


def bound(function, *arguments, **named):
    return lambda x: function(x, *arguments, **named)


def test_max_pooling(check):
    for x, steps, cover_all in windows(0, 50):
        check(bound(F.max_pooling_nd, *steps, cover_all), x, kernel="sweep_planes")
        expected = F.max_pooling_nd(x, *steps, cover_all, return_indices=True)[1]
        with ub.patch():
            actual = F.max_pooling_nd(x, *steps, cover_all, return_indices=True)[1]
        numpy.testing.assert_array_equal(actual, expected, strict=True)
    check(bound(F.max_pooling_1d, 300), random(2, 9, 300), kernel="sweep_planes")


def test_average_pooling(check):
    for x, (kernel, stride, pad), skips_padding in windows(1, 50):
        if x.ndim == 4 and not skips_padding:
            check(bound(F.average_pooling_2d, kernel, stride, pad), x, kernel="sweep_planes")
        else:
            pooling = bound(F.average_pooling_nd, kernel, stride, pad, None if skips_padding else 0)
            is_ours = not skips_padding or all(p < k for p, k in zip(pad, kernel, strict=True))
            check(pooling, x, kernel="sweep_planes" if is_ours else None)
    for plane in [(7, 7), (4, 4), (70, 131)] * 4:
        check(bound(F.average_pooling_2d, plane), random(2, 3, *plane), kernel="plane_means")


def test_unpooling(check):
    for y, steps, cover_all in windows(2, 40):
        x = F.max_pooling_nd(y, *steps, cover_all).array
        check(bound(F.unpooling_nd, *steps, y.shape[2:], cover_all), x, kernel="sweep_planes")
    for options in (2,), (2, 2, 0, None, False), ((1, 3),), (3, 2, 1), (2, 2, 0, (9, 11)):
        check(bound(F.unpooling_2d, *options), random(2, 3, 5, 6), kernel="sweep_planes")
    for kernel in [(2, 2), (3, 2)] * 3:
        check(bound(F.unpooling_2d, kernel, cover_all=False), random(2, 3, 5, 19), kernel="copy")
    check(bound(F.unpooling_2d, 2, 2, 2, None, False), random(2, 3, 5, 6), kernel=None)


def test_resizing(check):
    sizes = [((5, 7), (10, 14)), ((20, 9), (7, 31)), ((1, 1), (3, 4)), ((6, 90), (1, 40))]
    ways = [("bilinear", True), ("bilinear", False), ("nearest", True)]
    for (plane, out), (mode, corners) in itertools.product(sizes, ways):
        x = random(2, 9, *plane)
        x[0, 0, 0, -1] = numpy.nan
        with chainer.using_config("type_check", False):  # Chainer takes only float32.
            check(
                bound(F.resize_images, out, mode=mode, align_corners=corners),
                x,
                kernel="sweep_planes",
            )


def test_joining_padding_and_rearranging(check):
    a, b = random(3, 18, 20), random(3, 18, 20, seed=1)
    for join in (
        F.hstack,
        F.vstack,
        *(partial(f, axis=i) for f in (F.concat, F.stack) for i in (0, 1, -1)),
    ):
        check(lambda a, b, join=join: join([a, b[::-1], a]), a, b, kernel="copy")
    check(lambda a, b: F.concat([a[:, :0], b, a[:, :5]]), a, b, kernel="copy")
    for mode, widths in itertools.product(
        ("constant", "edge", "reflect", "symmetric"), (2, (1, 2), ((0, 0), (3, 0), (1, 17)))
    ):
        check(bound(F.pad, widths, mode), a, kernel="copy")
    check(bound(F.pad, 1, "constant", constant_values=-2.5), a, kernel="copy")
    check(bound(F.pad, 5, "reflect"), a, kernel=None)
    for r in 1, 2, 2, 3:
        check(bound(F.depth2space, r), random(2, 36, 5, 21), kernel="copy")
        check(bound(F.space2depth, r), random(2, 3, 6, 42), kernel="copy")


def test_a_reshape_copies_only_when_numpy_does(check):
    x = random(4, 6, 20)
    shapes = (-1,), (24, -1), (4, -1), (2, 2, 1, -1, 2), (-1, 6, 2, 1, 2), (6, 2, -1)
    views = x.transpose(1, 0, 2), x.T, x[:, :, :4], x[::2], x[:, None, :, ::5]
    for view, shape in itertools.product(views, shapes):
        with ub.patch():
            y, expected = F.reshape(view, shape).array, view.reshape(shape)
        assert numpy.array_equal(y, expected)
        assert numpy.shares_memory(y, x) == numpy.shares_memory(expected, x)


def test_indexing(check):
    x, index, rows = random(4, 5, 20), numpy.s_, numpy.array([[3, -1], [0, 3]])
    by_kernel = {
        "copy": [index[1:, ::-2], index[..., None, 3], index[-1, 2:4]],
        "add_rows": [
            *(index[rows], index[:, [4, 4, -5]], index[..., rows], index[rows, ..., :]),
            *(index[range(4), [0, 1, 0, 1]], index[2, rows], index[:, rows, rows[0]]),
            *(index[x[..., 0] > 0], index[..., x[0] > 0], index[x[:, 0, 0] != 0, [1]]),
        ],
        None: [index[rows, :, 1], index[1:, rows], index[None, rows], index[[]], index[1, 2, 3]],
    }
    for kernel, slices in ((k, each) for k, many in by_kernel.items() for each in many):
        check(bound(F.get_item, slices), x, kernel=kernel)
        values = numpy.asarray(random(*x[slices].shape))
        check(lambda a, b, at=slices: F.scatter_add(a, at, b), x, values, kernel=kernel)
    for label, dtype in itertools.product((None, -1, 3), ("i1", "i8")):
        embed = partial(F.embed_id, rows.astype(dtype), ignore_label=label)
        check(embed, x[0], kernel="take_rows")


def test_the_gradients_of_parts_add_up_in_place_and_spare_what_others_hold(monkeypatch):
    words, made = numpy.array([[1, 1], [-1, 3]]), []
    for node in _indexing.GetItem, _indexing.EmbedIDFunction:
        monkeypatch.setattr(node, "backward", lambda *a, f=node.backward: made.append(1) or f(*a))

    def gradients():
        x = chainer.Variable(random(4, 6), grad=(earlier := random(4, 6, seed=1)))
        parts = [x[0], x[1:3, ::-1], x[[2, 2]], F.embed_id(words, x, 3), F.embed_id(words, x)]
        y = F.concat([x, *(part.reshape(-1, 6) for part in parts)], axis=-2)
        y.grad = given = random(*y.shape)
        y.backward()
        return x.grad, earlier, given

    expected = gradients()
    with ub.patch():
        for ours, stock in zip(gradients(), expected, strict=True):
            assert_close(ours, stock)
    assert not made


@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.embed_id(numpy.array([0, 4]), x[:, 0, 0]),
        lambda x: F.scatter_add(x, [0, -5], x[:2]),
        lambda x: F.scatter_add(x, [0, 1], x[:1]),
        lambda x: F.scatter_add(x, numpy.ones(3, bool), x[:3]),
        lambda x: F.average_pooling_2d(x, 9),
        lambda x: F.average_pooling_2d(x, 2.0),
        lambda x: F.unpooling_2d(x, 2, outsize=(5, 5)),
        lambda x: F.concat([x, x[1:]]),
        lambda x: F.stack([x, x[1:]]),
        lambda x: F.depth2space(x, 2),
        lambda x: F.pad(x, -1, "constant"),
    ],
)
@pytest.mark.parametrize("type_check", [True, False])
def test_bad_calls_end_as_in_chainer(check, call, type_check):
    endings = []
    for block in contextlib.nullcontext(), ub.patch():
        with block, chainer.using_config("type_check", type_check):
            try:
                endings.append(call(random(4, 3, 6, 6)).shape)
            except Exception as error:
                endings.append((type(error), str(error)))
    assert endings[0] == endings[1]
