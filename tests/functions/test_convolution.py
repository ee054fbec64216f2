import chainer
import chainer.functions as F
import numpy
import pytest
from chainer import gradient_check
from hypothesis import given
from hypothesis import strategies as st
from support import (
    assert_close,
    assert_matches_stock,
    entries,
    options_of,
    problems,
    random,
    settings,
    value_and_gradients,
)

import chainer_ub as ub

U = ub.functions
TYPES = ["float16", "float32", "float64"]
LAYOUTS = {
    "dense": lambda a: a,
    "fortran": numpy.asfortranarray,
    "reversed": lambda a: a[::-1],
    "spaced": lambda a: numpy.repeat(a, 2, axis=-1)[..., ::2],
    "broadcast": lambda a: numpy.broadcast_to(a[:1], a.shape),
    "unaligned": lambda a: numpy.frombuffer(b"0" + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
}


def draw_arrays(data, x_shape, w_shape, channels):
    x_type, w_type = (data.draw(st.sampled_from(TYPES)) for _ in "xw")
    arrays = [random(*x_shape, dtype=x_type), random(*w_shape, dtype=w_type, seed=2)]
    arrays += [random(channels, dtype=x_type)] * data.draw(st.booleans())
    return [LAYOUTS[data.draw(st.sampled_from(list(LAYOUTS)))](a) for a in arrays]


@given(problems(), st.integers(1, 5), st.data())
def test_convolution(problem, batch, data):
    arrays = draw_arrays(data, problem.x_shape(batch), problem.w_shape, problem.out_channels)
    assert_matches_stock(U.convolution_2d, arrays, **options_of(problem))


@given(problems(), st.integers(1, 5), st.data())
def test_deconvolution(problem, batch, data):
    arrays = draw_arrays(data, problem.y_shape(batch), problem.w_shape, problem.in_channels)
    options = options_of(problem)
    del options["cover_all"]
    assert_matches_stock(U.deconvolution_2d, arrays, outsize=problem.x_shape(1)[2:], **options)


@pytest.mark.parametrize("outsize", [None, (None, None), (9, None), [8, 12]])
def test_deconvolution_works_out_missing_sizes(outsize):
    arrays = random(2, 4, 4, 6), random(4, 3, 4, 4), random(3)
    assert_matches_stock(U.deconvolution_2d, arrays, stride=2, pad=1, outsize=outsize)


def test_deconvolution_that_covers_all_on_one_axis_only():
    """Stock Chainer's backward fails here, so the oracle is the numerical gradient."""
    arrays = random(1, 2, 4, 4, dtype="d"), random(2, 2, 3, 3, dtype="d")
    gradient_check.check_backward(
        lambda x, w: U.deconvolution_2d(x, w, stride=2, outsize=(8, 10)),
        arrays,
        random(1, 2, 8, 10, dtype="d"),
    )


def test_deconvolution_backward_from_a_raw_array():
    x, w = random(2, 4, 5, 5), chainer.Variable(random(4, 3, 3, 3))
    y = U.deconvolution_2d(x, w, stride=2)
    y.grad = random(*y.shape, dtype="float16", seed=1).astype("f")
    y.backward()
    assert_close(w.grad, value_and_gradients(F.deconvolution_2d, (x, w.array), "d", stride=2)[2])


@pytest.mark.parametrize("cover_all", [False, True])
def test_dilated(cover_all):
    arrays = random(3, 4, 12, 11), random(5, 4, 3, 2), random(5)
    options = {"stride": 2, "pad": (1, 2), "dilate": (2, 3), "cover_all": cover_all}
    assert_matches_stock(U.dilated_convolution_2d, arrays, **options)


@pytest.mark.parametrize("multiplier", [1, 3])
def test_depthwise(multiplier):
    arrays = random(3, 4, 12, 11), random(multiplier, 4, 3, 2), random(4 * multiplier)
    assert_matches_stock(U.depthwise_convolution_2d, arrays, stride=(2, 1), pad=1)


@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        ("convolution_2d", [(3, 8, 8, 7), (8, 4, 3, 3), (8,)], {"pad": 1, "groups": 2}),
        ("convolution_2d", [(2, 3, 8, 9), (4, 3, 2, 2), (4,)], {"stride": 3, "cover_all": True}),
        ("deconvolution_2d", [(2, 4, 5, 4), (4, 3, 3, 3), (3,)], {"stride": 2, "dilate": 2}),
        ("depthwise_convolution_2d", [(2, 3, 6, 6), (2, 3, 3, 3), (6,)], {}),
    ],
)
def test_higher_derivatives(name, shapes, options):
    def derivatives(function):
        inputs = [chainer.Variable(random(*shape, dtype="d") / 4) for shape in shapes]
        loss, results = F.sum(F.tanh(function(*inputs, **options))), []
        for _ in range(3):
            grads = chainer.grad([loss], inputs, enable_double_backprop=True)
            loss = sum(F.sum(grad**2) for grad in grads)
            results += [grad.array for grad in grads]
        return results

    for ours, stock in zip(*(derivatives(getattr(m, name)) for m in (U, F)), strict=True):
        assert_close(ours, stock, 1e-11)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (U.convolution_2d, [(0, 3, 6, 6), (4, 3, 3, 3), (4,)]),
        (U.convolution_2d, [(2, 0, 6, 6), (4, 0, 3, 3), (4,)]),
        (U.convolution_2d, [(2, 3, 6, 6), (0, 3, 3, 3), (0,)]),
        (U.convolution_2d, [(2, 3, 0, 6), (4, 3, 1, 1), (4,)]),
        (U.deconvolution_2d, [(0, 4, 6, 6), (4, 3, 3, 3), (3,)]),
        (U.depthwise_convolution_2d, [(0, 3, 6, 6), (2, 3, 3, 3), (6,)]),
    ],
)
def test_empty_arrays(function, shapes):
    assert_matches_stock(function, [random(*shape) for shape in shapes], pad=1)


def test_nans_stay_in_their_image():
    x, w = random(4, 8, 9, 9), random(8, 8, 3, 3)
    x[1, 2, 3, 4] = numpy.nan
    y = U.convolution_2d(x, w).array
    assert numpy.isnan(y[1, :, 1:4, 2:5]).all()
    assert numpy.isfinite(y[[0, 2, 3]]).all()


@pytest.mark.parametrize("function", [U.convolution_2d, U.deconvolution_2d])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dilate": 0}, ValueError, "[Dd]ilate"),
        ({"stride": -1}, ValueError, "stride must be at least 1, but it is -1"),
        ({"stride": (1, 0)}, ValueError, r"stride .* \(1, 0\)"),
        ({"pad": -1}, ValueError, "pad must be at least 0"),
        ({"pad": 1.5}, TypeError, "pad must be a whole number"),
        ({"groups": 0}, ValueError, "groups"),
        ({"dilation": 2}, TypeError, "dilation"),
    ],
)
def test_bad_arguments(function, options, error, message):
    with pytest.raises(error, match=message):
        function(random(1, 4, 5, 5), random(4, 4, 3, 3), **options)


def test_bad_shapes():
    x = random(1, 4, 5, 5)
    with pytest.raises(ValueError, match=r"7x3 kernel .* larger than the 5x5 input"):
        U.convolution_2d(x, random(4, 4, 7, 3))
    with pytest.raises(ValueError, match="groups=2 does not divide the 3 rows"):
        U.convolution_2d(x, random(3, 2, 3, 3), groups=2)
    with pytest.raises(ValueError, match=r"needs b of shape \(2,\)"):
        U.deconvolution_2d(x, random(4, 2, 3, 3), random(4))
    with pytest.raises(chainer.utils.type_check.InvalidType):
        U.convolution_2d(x, random(4, 9, 3, 3))
    with settings(type_check=False), pytest.raises(ValueError, match=r"x of shape \(1, 9, 5, 5\)"):
        U.convolution_2d(x, random(4, 9, 3, 3))


def test_backward_obeys_the_settings_of_its_forward():
    x, w = chainer.Variable(random(6, 8, 20, 20)), chainer.Variable(random(8, 8, 3, 3))
    with settings(ub_workspace_limit="100KiB", ub_batch_policy="all", cudnn_deterministic=True):
        loss = F.sum(U.convolution_2d(x, w) ** 2)
    with settings(ub_workspace_limit=1, ub_batch_policy="undivided"):
        (gx,) = chainer.grad([loss], [x], enable_double_backprop=True)
        F.sum(gx**2).backward()
    assert len({entry.task.kind for entry in entries()}) == 3
    assert {entry.settings for entry in entries()} == {(100 * 1024, None, "all", True, False)}


def test_a_changed_filter_is_seen_at_once():
    x, w = random(4, 16, 12, 12), random(16, 16, 3, 3)
    first = U.convolution_2d(x, w).array
    w *= 2
    assert_close(U.convolution_2d(x, w).array, 2 * first)


def test_profiling_hooks_see_chainers_names():
    with chainer.function_hooks.TimerHook() as hook:
        value_and_gradients(U.convolution_2d, (random(2, 3, 5, 5), random(4, 3, 3, 3)))
    assert set(hook.summary()) == {
        "Convolution2DFunction",
        "Deconvolution2DFunction",
        "Convolution2DGradW",
    }


def test_explain():
    assert ub.explain() == "No convolution has been planned yet."
    with settings(ub_batch_policy="undivided"):
        value_and_gradients(U.convolution_2d, (random(6, 3, 9, 8), random(4, 3, 3, 3)), stride=2)
    header, *rows = ub.explain().splitlines()
    assert header.split()[3:7] == ["pass", "micro-batches", "workspace", "time"]
    for row, kind in zip(rows, ["forward", "backward-data", "backward-filter"], strict=True):
        assert all(part in row for part in ("3->4 3x3 stride 2 on 9x8", kind, "(6)", "KiB", " ms"))
