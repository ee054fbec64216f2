"""The ``NStep`` links and the ``n_step_`` functions, with one node for each layer and direction.

In Chainer they are plain Python around many nodes, so they are taken over at two events. All steps
travel as one matrix. Its rows are in the order in which Chainer draws the steps' dropout masks, so
one mask for the matrix takes the same numbers.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import chainer
import chainer.functions as F
import numpy
from chainer.links.rnn.n_step_rnn import argsort_list_descent

from chainer_ub._arrays import Array, Shape
from chainer_ub._chainer import recurrent as stock
from chainer_ub._chainer.quick import variable_of
from chainer_ub.functions._context import recycling
from chainer_ub.functions._fused import kernels_for
from chainer_ub.functions._products import plain_arrays
from chainer_ub.kfac.interception import has_observers
from chainer_ub.native.kernels import Kernels, instruction_set
from chainer_ub.ops.base import KERNEL_TYPES, dense
from chainer_ub.ops.recurrent import Cell, Sweep, positions

_Variables = Sequence[chainer.Variable]


class _Regrouping(chainer.FunctionNode):
    """Between matrices of these numbers of rows, and one matrix that has their rows in an order."""

    def __init__(self, sizes: Sequence[int], order: Array | None) -> None:
        self.sizes, self.order = sizes, order


class JoinSequences(_Regrouping):
    def forward(self, inputs: Sequence[Array]) -> tuple[Array]:
        joined = numpy.concatenate(inputs)
        return (joined if self.order is None else joined.take(self.order, axis=0),)

    def backward(self, indexes: Sequence[int], grads: _Variables) -> Any:
        return SplitSequences(self.sizes, self.order).apply(grads)


class SplitSequences(_Regrouping):
    def forward(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        (joined,) = inputs
        if self.order is not None:
            joined = numpy.empty(joined.shape, joined.dtype)
            joined[self.order] = inputs[0]
        bounds = itertools.pairwise(itertools.accumulate(self.sizes, initial=0))
        return tuple([joined[start:end] for start, end in bounds])

    def backward(self, indexes: Sequence[int], grads: _Variables) -> Any:
        (joined,) = self.inputs
        whole = [
            numpy.zeros((size, joined.shape[1]), joined.dtype) if grad is None else grad
            for size, grad in zip(self.sizes, grads, strict=True)
        ]
        return JoinSequences(self.sizes, self.order).apply(whole)


class Recurrence(chainer.FunctionNode):
    """From x, the first states, the weights and the biases, to every h and the last states."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep = sweep

    def _grouped(self, inputs: Sequence[Any]) -> tuple[Any, Any, Any, Any]:
        count = 2 * self.sweep.cell.gates
        return inputs[0], inputs[1 : -2 * count], inputs[-2 * count : -count], inputs[-count:]

    @staticmethod
    def _kernels(x: Array, ws: Sequence[Array]) -> Kernels:
        return kernels_for(x, len(x) * max(ws[0].size, ws[-1].size))

    def forward(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        self.retain_inputs(tuple(range(len(inputs))))
        x, states, ws, bs = self._grouped(dense(*inputs))
        with recycling(x):
            return tuple(self.sweep.forward(self._kernels(x, ws), x, states, ws, bs))

    def backward(self, indexes: Sequence[int], grads: _Variables) -> Any:
        inputs = self.get_retained_inputs()
        if not (given := plain_arrays(*inputs, *grads)):
            return self._through_chainers_graph(inputs, indexes, grads)
        x, _, ws, _ = self._grouped(dense(*given[: len(inputs)]))
        arrays = [None if each is None else dense(each)[0] for each in given[len(inputs) :]]
        is_wanted = [index in indexes for index in range(len(inputs))]
        with recycling(x):
            found = self.sweep.backward(self._kernels(x, ws), x, ws, arrays, is_wanted)
        return [variable_of(found[index], True) for index in indexes]

    def _through_chainers_graph(
        self, inputs: _Variables, indexes: Sequence[int], grads: _Variables
    ) -> Any:
        """Gradients that can be differentiated again."""
        sweep, way = self.sweep, -1 if self.sweep.is_reversed else 1
        with chainer.force_backprop_mode():
            inputs = F.identity(*inputs)  # They may be tied, or depend on each other.
            x, *rest = self._grouped(inputs)
            xs = SplitSequences(sweep.batches, None).apply((x,))
            ys, states = stock.step_by_step(sweep.cell, xs[::way], *rest)
            outputs = F.identity(*JoinSequences(sweep.batches, None).apply(ys[::way]), *states)
        used = [index for index, grad in enumerate(grads) if grad is not None]
        return chainer.grad(
            [outputs[index] for index in used],
            [inputs[index] for index in indexes],
            [grads[index] for index in used],
            enable_double_backprop=True,
        )


def _is_watched(cell: Cell) -> bool:
    """Whether something would miss Chainer's nodes.

    K-FAC knows a weight by the linear node that reads it, and only cells of one gate have such.
    """
    is_hooked = bool(chainer.get_function_hooks())
    is_static = chainer.config.schedule_func is not None
    return is_hooked or is_static or (cell.gates == 1 and has_observers())


def _array(value: Any) -> Array:
    return value.raw_array if isinstance(value, chainer.Variable) else value


def _fits(cell: Cell, layers: int, directions: int, states: Any, ws: Any, bs: Any, xs: Any) -> bool:
    """Whether the kernels take these. Chainer raises its own errors for what is wrong.

    Each of the states, which may be None for zeros, comes with its number of sequences.
    """
    count, matrices = layers * directions, list(map(_array, xs))
    if not all(type(x) is numpy.ndarray and x.ndim == 2 and x.size for x in matrices):
        return False
    if not (matrices and 0 < count <= min(len(ws), len(bs)) and instruction_set("ops")):
        return False
    if any(len(group) != 2 * cell.gates for group in (*ws[:count], *bs[:count])):
        return False
    dtype, width, units = matrices[0].dtype, matrices[0].shape[1], len(ws[0][0])
    wanted: list[tuple[Any, Shape]] = [(x, (len(x), width)) for x in matrices]
    wanted += [(state, (count, batch, units)) for state, batch in states if state is not None]
    for index in range(count):
        below = width if index < directions else directions * units
        shapes = [(units, below)] * cell.gates + [(units, units)] * cell.gates
        wanted += [*zip(ws[index], shapes, strict=True), *((b, (units,)) for b in bs[index])]
    arrays = ((_array(value), shape) for value, shape in wanted)
    is_plain = all(type(a) is numpy.ndarray and (a.shape, a.dtype) == (s, dtype) for a, s in arrays)
    return is_plain and units > 0 and dtype in KERNEL_TYPES and not _is_watched(cell)


def _run_layers(
    cell: Cell,
    directions: int,
    dropout: float,
    states: _Variables,
    ws: Any,
    bs: Any,
    x: chainer.Variable,
    batches: Sequence[int],
) -> tuple[list[chainer.Variable], chainer.Variable]:
    """The last states, and the top layer's every h."""
    first_states, last_states = list(zip(*map(F.separate, states), strict=True)), []
    for layer in range(len(first_states) // directions):
        ys = []
        for direction in range(directions):
            index, node = (
                layer * directions + direction,
                Recurrence(Sweep(cell, batches, direction > 0)),
            )
            below = F.dropout(x, dropout) if layer else x
            y, *last = node.apply((below, *first_states[index], *ws[index], *bs[index]))
            ys.append(y)
            last_states.append(last)
        x = F.concat(ys) if directions > 1 else ys[0]
    return [F.stack(each) for each in zip(*last_states, strict=True)], x


def run_steps(proceed: Callable[..., Any], *arguments: Any) -> Any:
    """A subscriber to ``steps_run``. Its inputs and outputs are one matrix for each step."""
    if (cell := stock.cell_of_step(arguments[0])) is None:
        return proceed(*arguments)
    _, layers, dropout, hx, cx, ws, bs, xs, is_bidirectional = arguments
    states, directions = [hx, cx][: cell.states], 1 + bool(is_bidirectional)
    batches = [len(x) for x in xs]
    is_usual = batches == sorted(batches, reverse=True) and all(s is not None for s in states)
    sized = [(state, max(batches, default=0)) for state in states]
    if not (is_usual and _fits(cell, layers, directions, sized, ws, bs, xs)):
        return proceed(*arguments)
    (x,) = JoinSequences(batches, None).apply(xs)
    states, y = _run_layers(cell, directions, dropout, states, ws, bs, x, batches)
    return *(*states, None)[:2], SplitSequences(batches, None).apply((y,))


def run_link(proceed: Callable[..., Any], link: Any, states: Any, xs: Any) -> Any:
    """A subscriber to ``link_called``. Its inputs and outputs are one matrix for each sequence."""
    if (kind := stock.kind_of_link(link)) is None or not isinstance(xs, list | tuple):
        return proceed(link, states, xs)
    (cell, directions), sized = kind, [(state, len(xs)) for state in states]
    if not (
        (len(states), link.direction) == (cell.states, directions)
        and _fits(cell, link.n_layers, directions, sized, link.ws, link.bs, xs)
        and link.out_size == len(link.ws[0][0])
    ):
        return proceed(link, states, xs)
    by_length, lengths = argsort_list_descent(xs), [len(x) for x in xs]
    batches = (len(xs) - numpy.bincount(lengths).cumsum()[:-1]).tolist()
    step, sequence = positions(batches)
    order = (numpy.cumsum(lengths) - lengths)[by_length[sequence]] + step
    states = [
        link.init_hx([xs[i] for i in by_length])
        if each is None
        else F.permutate(each, by_length, 1)
        for each in states
    ]
    (x,) = JoinSequences(lengths, order).apply(xs)
    states, y = _run_layers(cell, directions, link.dropout, states, link.ws, link.bs, x, batches)
    states = [F.permutate(state, by_length, axis=1, inv=True) for state in states]
    return states, list(SplitSequences(lengths, order).apply((y,)))
