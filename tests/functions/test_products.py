"""Linear layers, products and the LSTM cell under ``patch``, against stock Chainer in float64."""

import itertools
import os
from pathlib import Path

import chainer
import chainer.functions as F
import chainer.links as L
import numpy
import pytest
from support import assert_close, random, run_python, value_and_gradients

import chainer_ub as ub
from chainer_ub._chainer.graph import nodes_behind
from chainer_ub.functions import _linear, _lstm, _matmul, _reused_weights

NODES = [node for op in (_linear.OPS | _lstm.OPS | _matmul.OPS).values() for node in op.nodes]


def assert_as_stock(function, *shapes, dtypes=("f",), is_fused=True):
    pairs = enumerate(zip(shapes, itertools.cycle(dtypes)))
    arrays = [random(*shape, dtype=dtype, seed=seed) for seed, (shape, dtype) in pairs]
    expected, types = (value_and_gradients(function, arrays, each) for each in ("d", None))
    with ub.patch():
        actual = value_and_gradients(function, arrays)
        nodes = list(nodes_behind(function(*map(chainer.Variable, arrays))))
    assert {node.refusal is None for node in nodes if type(node) in NODES} == {is_fused}
    for ours, stock, typed in zip(actual, expected, types, strict=True):
        assert ours.dtype == typed.dtype
        assert_close(ours, stock, 2e-3 if "e" in dtypes else 1e-5)


@pytest.mark.parametrize("dtypes", ["f", "e", "efe", "fdf"])
def test_linear(dtypes):
    assert_as_stock(F.linear, (70, 5, 7), (500, 35), (500,), dtypes=dtypes)
    assert_as_stock(lambda x, w: F.linear(x.T, w[::2]), (9, 4), (6, 9), dtypes=dtypes)
    assert_as_stock(lambda *a: F.linear(*a, n_batch_axes=2), (3, 5, 7), (9, 7), dtypes=dtypes)


@pytest.mark.parametrize(("transa", "transb"), list(itertools.product([False, True], repeat=2)))
def test_matmul(transa, transb):
    def function(a, b):
        return F.matmul(a, b, transa, transb)

    a, b = (9, 12)[:: -1 if transa else 1], (12, 17)[:: -1 if transb else 1]
    for of_a, of_b in [((), ()), ((2, 3), ()), ((), (3,)), ((2, 1), (3,)), ((2, 3), (2, 3))]:
        assert_as_stock(function, of_a + a, of_b + b)
    assert_as_stock(function, (2, *a), (12,))
    assert_as_stock(function, (12,), (2, *b))
    assert_as_stock(function, (70,), (70,))
    assert_as_stock(function, a, b, dtypes="ed")
    assert_as_stock(function, (2, 1, 2, 1, *a), (2, 1, 2, *b), is_fused=False)


@pytest.mark.parametrize(
    ("subscripts", "is_fused"),
    [
        ("ij,kj", True),
        ("bij,jk->kbi", True),
        ("...ij,...kj->...ki", True),
        ("...j,kj->...k", True),
        ("ijk,kj->i", True),
        ("ijk,kij->", True),
        ("bi,bk->bik", True),
        ("ii,ik->k", False),
        ("ij,jk->k", False),
        ("bi,bi->b", False),
    ],
)
def test_einsum(subscripts, is_fused):
    sizes = {"b": 3, "i": 9, "j": 5, "k": 11, ".": 2}
    shapes = [[sizes[letter] for letter in each] for each in subscripts.split("-")[0].split(",")]
    assert_as_stock(lambda a, b: F.einsum(subscripts, a, b), *shapes, is_fused=is_fused)


def test_tensordot():
    for axes, b in [(0, (3,)), (2, (5, 6, 3)), ((1, 0), (5, 2, 3)), (((2, 0), (0, 2)), (6, 3, 4))]:
        assert_as_stock(lambda a, b, axes=axes: F.tensordot(a, b, axes), (4, 5, 6), b)


@pytest.mark.parametrize("shapes", [[(40, 130), (33, 520)], [(3, 5, 3, 7), (2, 20, 3, 7)]])
def test_the_lstm_cell(shapes):
    for pick in (lambda c, h: c), (lambda c, h: h), (lambda c, h: F.concat([c, h], 0)):
        assert_as_stock(lambda c, x, pick=pick: pick(*F.lstm(c, 4 * x)), *shapes)


def test_second_derivatives():
    def function(c, x, w, v):
        y = F.lstm(c, F.linear(x, w))[1] @ v
        gradients = chainer.grad([y * y], [x, w, v], enable_double_backprop=True)
        return F.concat([each.reshape(-1) for each in gradients], 0)

    assert_as_stock(function, (5, 9), (5, 7), (36, 7), (9, 8), dtypes="d")


@pytest.mark.parametrize("batches", [[4] * 30, [60, 9, 9, 5, 1], [3, 3]])
def test_a_weight_that_a_loop_reuses(monkeypatch, batches):
    """It has other uses and an earlier gradient, and the second layer's weight is computed."""
    products, multiply = [], _reused_weights.matmul
    monkeypatch.setattr(_reused_weights, "matmul", lambda *a: products.append(1) or multiply(*a))

    def gradients(dtype):
        with chainer.using_config("dtype", numpy.dtype(dtype)):
            numpy.random.seed(0)
            link, loss = L.LSTM(70, 80), 0
        earlier = link.upward.W.grad = random(320, 70).astype(dtype)
        link.lateral.cleargrads(), link.upward.b.cleargrad()
        w = F.tanh(link.lateral.W)
        for step, batch in enumerate(batches):
            loss += F.sum(F.linear(link(random(batch, 70, seed=step).astype(dtype)), w) ** 2)
            if step == 1:
                loss += F.sum(link.upward.W**2)
        loss.backward()
        assert (earlier == random(320, 70)).all()
        return [param.grad for param in link.params()]

    expected = gradients("d")
    with ub.patch():
        for ours, stock in zip(gradients("f"), expected, strict=True):
            assert type(ours) is numpy.ndarray
            assert_close(ours, stock)
    assert 0 < len(products) <= 15


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="needs Linux")
def test_blas_threads_stay_asleep():
    script = """
import os, time, chainer, chainer.functions as F, chainer.links as L, numpy, chainer_ub as ub
def woken():
    time.sleep(0.05)
    return sum(int(open(f"/proc/self/task/{t}/schedstat").read().split()[2]) for t in blas)
def step(x):
    y = F.linear(F.einsum("ij,kj->ik", x, x)[::2], F.tensordot(x, x, 1)) @ x
    y = link(None, [y])[1][0]
    F.sum(F.linear(F.cast(y, "d"), x) @ F.cast(x[0], "d")).backward()
ub.patch().start().stop()
blas = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
x, link = chainer.Variable(numpy.ones((256, 256), "f")), L.NStepGRU(1, 256, 256, 0)
counts = [woken()]
with ub.patch():
    step(x)
counts.append(woken())
x.array @ x.array
print(*numpy.diff([*counts, woken()]))
"""
    threads = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "2")
    environment = os.environ | threads | {"OPENBLAS_THREAD_TIMEOUT": "4"}
    patched, stock = map(int, run_python("-c", script, env=environment).stdout.split())
    if not stock:
        pytest.skip("BLAS has no threads here")
    assert patched == 0
