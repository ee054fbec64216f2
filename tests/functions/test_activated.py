"""Normalization fused with its activation, against stock Chainer in float64."""

import contextlib
import copy

import chainer
import chainer.functions as F
import chainer.links as L
import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, random

import chainer_ub as ub
from chainer_ub.functions import _activated

ACTIVATIONS = {
    "relu": F.relu,
    "leaky": F.leaky_relu,
    "falling": lambda y: F.leaky_relu(y, -0.5),
    "relu6": lambda y: F.clipped_relu(y, 0.75),
    "clip": lambda y: F.clip(y, -0.25, 1),
}


def scaled_in_place(y):
    y.array *= 2
    return F.relu(y)


OTHER_USES = {
    "none": lambda y: y,
    "tanh": F.tanh,
    "twice": lambda y: F.relu(y) + F.relu(y),
    "also bare": lambda y: F.relu(y) * y,
    "half open": lambda y: F.clip(y, None, 0.5),
    "changed": scaled_in_place,
    "joined": lambda y: F.concat([F.relu(y), F.leaky_relu(y)])[:, 1 : 1 + y.shape[1]],
}
USES = ACTIVATIONS | OTHER_USES


def layer(channels, dtype):
    link = L.BatchNormalization(channels, dtype=numpy.dtype(dtype))
    link.gamma.array[:], link.beta.array[:] = random(2, channels, dtype="f", seed=5)
    return link


def results(link, array, use, second=False):
    x = chainer.Variable(array)
    link.cleargrads()
    z = use(link(x + x))
    loss = F.sum(z * random(*z.shape, dtype="f", seed=1).astype(z.dtype))
    if second:
        loss = F.sum(F.square(chainer.grad([loss], [x], enable_double_backprop=True)[0]))
    loss.backward()
    return z.array, x.grad, link.gamma.grad, link.avg_var.copy()


@given(
    st.lists(st.sampled_from(sorted(USES)), min_size=1, max_size=3),
    st.sampled_from([(40, 37), (6, 5, 3, 3), (5, 3, 7, 7), (3, 2, 16), (2, 2, 50, 50)]),
    st.sampled_from(["float32", "float64"]),
    st.booleans(),
)
def test_whatever_follows_from_step_to_step(names, shape, dtype, second):
    ours, stock, x = layer(shape[1], dtype), layer(shape[1], "d"), random(*shape, dtype=dtype)
    for name in names:
        with ub.patch():
            found = results(ours, x, USES[name], second)
        for each, right in zip(
            found, results(stock, x.astype("d"), USES[name], second), strict=True
        ):
            assert each.dtype == dtype
            assert_close(each, right)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_nothing_between_is_computed_and_the_bits_stay(monkeypatch, name):
    link, x = layer(3, "f"), random(4, 3, 9, 9, dtype="f")
    x[0, 0, 0, 0] = numpy.nan
    apart = copy.deepcopy(link)
    with ub.patch():
        with chainer.FunctionHook():
            expected = results(apart, x, USES[name])
        for deferred in _activated.Output, _activated.Gradient:
            monkeypatch.setattr(deferred, "compute", None)
        first = results(link, x, USES[name])
        monkeypatch.setattr(_activated.Output, "again", None)
        later = results(link, x, USES[name])
    for found in first, later:
        for each, right in zip(found[:3], expected, strict=False):
            numpy.testing.assert_array_equal(each, right)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_gradient_at_a_bend_is_chainers(name):
    gradients = []
    for mode in ub.patch(), contextlib.nullcontext():
        link = L.BatchNormalization(5, initial_gamma=0)
        link.beta.array[:] = 0, 0.75, -0.25, 1, numpy.nan
        with mode:
            results(link, random(4, 5, 20, dtype="f"), USES[name])
        gradients.append(link.beta.grad)
    numpy.testing.assert_allclose(*gradients, rtol=1e-5)


def test_an_output_read_late_has_the_values_of_its_time():
    link, batch = layer(3, "f"), random(4, 3, 20, dtype="f")
    expected = [link(x).array for x in (batch, batch + batch)]
    with ub.patch():
        x = chainer.Variable(batch)
        kept = [link(F.reshape(x, x.shape)), link(x + x)]
    batch[:] = link.gamma.array[:] = link.beta.array[:] = 7
    for y, right in zip(kept, expected, strict=True):
        assert_close(y.array, right)
