"""The graph and the gradients under ``patch`` are those that Chainer's own code makes."""

import contextlib

import chainer
import chainer.functions as F
import numpy
import pytest
import threadpoolctl
from hypothesis import given
from hypothesis import strategies as st
from support import random

import chainer_ub as ub
from chainer_ub._chainer.terms import spare_array

STEPS = [
    lambda a, b: a + b,
    lambda a, b: F.add(a, b, a),
    lambda a, b: F.flipud(a) - F.identity(b),
    lambda a, b: F.reshape(F.reshape(a, (8,)), (2, 4)),
    lambda a, b: F.concat([F.split_axis(a, 2, 1)[1], b[:, :2]]),
    lambda a, b: F.forget(lambda c: c + c, a),
    lambda a, b: a + b.array,
    lambda a, b: F.transpose(F.transpose(a)),
]


def fields(each):
    kinds = {name: type(value) for name, value in vars(each).items() if value is not None}
    return kinds, {name: v for name, v in vars(each).items() if type(v) in (int, bool)}


def test_variables_and_nodes_have_chainers_fields():
    made = []
    for mode in ub.patch(), contextlib.nullcontext():
        with mode:
            y = F.arctan2(F.sin(chainer.Variable(random(3))), random(3))
        made.append([*map(fields, (y, y.node, y.creator, *y.creator.inputs)), set(vars(y))])
    assert made[0] == made[1]


@given(st.lists(st.tuples(*[st.integers(0, 7)] * 3), min_size=1, max_size=12), st.booleans())
def test_any_graph_gives_the_same_gradients_and_spoils_no_array(program, lazy):
    found = []
    for mode in ub.patch(), contextlib.nullcontext():
        made = [chainer.Variable(random(2, 4, dtype="d", seed=seed)) for seed in range(2)]
        made[0].grad = earlier = numpy.ones((2, 4))
        with mode, chainer.using_config("lazy_grad_sum", lazy):
            for step, a, b in program:
                made.append(STEPS[step](made[a % len(made)], made[-1 - b % len(made)]))
            made[-1].grad = seed = random(2, 4, dtype="d", seed=9)
            made[-1].backward()
        found.append([earlier, seed, *(each.array for each in made), made[0].grad, made[1].grad])
    numpy.testing.assert_equal(*found)


def test_only_a_term_that_nothing_else_reaches_is_spare():
    def spare(array):
        terms = [chainer.Variable(array)]
        del array
        return spare_array(terms, 0) is not None

    held = numpy.ones(4)
    terms = [chainer.Variable(numpy.ones(4)), chainer.Variable(numpy.ones(4).reshape(2, 2))]
    assert spare_array(terms, 0) is not None and spare_array(terms, 1) is not None
    assert not spare(held) and not spare(held[:2]) and not spare(numpy.frombuffer(bytearray(8)))
    variable, array = terms[0], terms[1].array
    assert spare_array(terms, 0) is None and spare_array(terms, 1) is None
    del variable, array


class Returning(chainer.FunctionNode):
    calls = 0

    def __init__(self, outputs, gradient=None):
        self.given, self.gradient = outputs, gradient

    def forward(self, inputs):
        self.calls += 1
        self.retain_inputs((0,))
        return self.given

    def backward(self, indexes, gys):
        return (chainer.Variable(self.gradient),)


def test_a_faulty_node_gets_chainers_errors():
    x = chainer.Variable(numpy.ones(3))
    with ub.patch():
        with pytest.raises(TypeError, match="must be a tuple"):
            Returning([x.array]).apply((x,))
        with pytest.raises(ValueError, match="Shape of data and grad"):
            F.sum(Returning((x.array,), numpy.ones(2)).apply((x,))[0]).backward()
        for _ in range(2):
            F.expand_dims(x, 0)
            with pytest.raises(chainer.utils.type_check.InvalidType):
                F.expand_dims(x, 5)
        y, nothing = (node := Returning((x.array, None))).apply((x,))
    assert nothing.array is None and node.calls == 1 and y.creator.get_retained_inputs()[0] is x


@pytest.mark.parametrize("dtype", ["f", "d", "e"])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_large_terms_of_any_strides_are_added(axis, dtype):
    array, gy = random(5, 7, 1999, dtype=dtype), random(2, 5, 7, 1999, dtype=dtype, seed=1)
    with ub.patch(), threadpoolctl.threadpool_limits(2):
        y = F.concat([x := chainer.Variable(array), -x], axis)
        y.grad = numpy.concatenate(gy, axis)
        y.backward()
    numpy.testing.assert_array_equal(x.grad, gy[0] - gy[1])


def test_a_function_hook_sees_chainers_nodes_in_both_passes():
    class Names(chainer.FunctionHook):
        def forward_preprocess(self, node, inputs):
            seen[-1].append(type(node).__name__)

    seen, (x, w) = [], random(2, 200, 200)
    for mode in ub.patch(), contextlib.nullcontext():
        seen.append([])
        with mode, Names():
            h = F.linear(chainer.Variable(x), chainer.Variable(w))
            F.mean(F.dropout(h * F.sigmoid(h)) + F.softmax(F.matmul(h, h))).backward()
    assert seen[0] == seen[1] and "SigmoidGrad" in seen[0]
