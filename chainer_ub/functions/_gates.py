"""``x * sigmoid(x)`` and ``x * ndtr(x)``, which is how swish and GELU are written.

The product's backward pass goes past the gate, straight to x. Where it has done so before, a
sigmoid defers its output, and the product then takes one pass over x and stores no gate. Whatever
else reads that output gets the array, computed then, and the place is forgotten.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import chainer

from chainer_ub._arrays import Array
from chainer_ub._chainer.deferred import Deferred
from chainer_ub._chainer.layers import is_layers_output
from chainer_ub.functions._context import recycling
from chainer_ub.functions._direct import formula
from chainer_ub.functions._formulas import Binary, FormulaNode

NORMAL_DENSITY = (2 * math.pi) ** -0.5, -0.5
"""p and q, in p exp(q x x)."""
_REMEMBERED = 4096
_swishes: set[Hashable] = set()


def _place_of(x: Any) -> Hashable:
    """Tells a layer's input from others, and is the same at the next step."""
    return x.rank, x.shape, x.dtype


class _PendingSigmoid(Deferred):
    def __init__(self, x: Array, place: Hashable) -> None:
        super().__init__(x.shape, x.dtype)
        self.x, self.place = x, place

    def compute(self) -> Array:
        _swishes.discard(self.place)
        with recycling(self.x):
            return formula("sigmoid", self.x)

    def serves(self, node: chainer.FunctionNode) -> bool:
        return isinstance(node, Product)


class Gate(FormulaNode):
    """A node that a product's backward pass may go past."""


class SigmoidGate(Gate):
    defers = True
    place: Hashable = None
    """Its input's, if it defers. It then retains that input instead of its output."""

    def prepare_to_defer(self, inputs: Sequence[chainer.Variable]) -> None:
        x = inputs[0]
        is_fresh = is_layers_output(x) and x.array.flags.aligned
        if is_fresh and x.size >= self.fewest_values and (place := _place_of(x)) in _swishes:
            self.place = place

    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        if self.place is None:
            return super().fused(inputs)
        self.retain_inputs((0,))
        return (_PendingSigmoid(inputs[0], self.place),)

    def backward(self, indexes: Sequence[int], grads: Sequence[chainer.Variable]) -> Any:
        if self.place is None:
            return super().backward(indexes, grads)
        _swishes.discard(self.place)
        y = chainer.functions.sigmoid(*self.get_retained_inputs())
        return (grads[0] * y * (1 - y),)


class Product(Binary):
    pending: tuple[int, _PendingSigmoid] | None = None
    """The gate's index and output, while it is not retained."""

    def forward(self, inputs: Sequence[Any]) -> Any:
        for index, gate in enumerate(inputs):
            if type(gate) is _PendingSigmoid:
                if gate.x is not inputs[1 - index]:
                    return super().forward([x[0] if isinstance(x, Deferred) else x for x in inputs])
                self.pending = index, gate
                self.retain_inputs((1 - index,))
                with recycling(gate.x):
                    return (formula("silu", gate.x),)
        return super().forward(inputs)

    def retain_gate(self) -> None:
        if self.pending:
            (index, gate), self.pending = self.pending, None
            self.inputs[index].data = gate[0]
            self.retain_inputs((0, 1))

    def stock_backward(self, indexes: Sequence[int], grads: Sequence[chainer.Variable]) -> Any:
        self.retain_gate()
        return super().stock_backward(indexes, grads)

    def gradients(self, indexes: Sequence[int], gy: Array) -> Sequence[Array | None]:
        for own in (0, 1) if len(indexes) == 2 else ():
            if _is_unseen_gate(self.inputs[1 - own], self.inputs[own]):
                gx = self.past_gate(own, gy)
                return (None, gx) if own else (gx, None)
        self.retain_gate()
        return super().gradients(indexes, gy)

    def past_gate(self, own: int, gy: Array) -> Array:
        x, gate = self.kept_input(own), self.inputs[1 - own].creator_node
        if not isinstance(gate, SigmoidGate):
            arrays = x, self.kept_input(1 - own), gy
            return formula("ndtr_gate_gradient", *arrays, constants=NORMAL_DENSITY)
        gx = formula("silu_gradient", x, gy)
        if len(_swishes) >= _REMEMBERED:
            _swishes.clear()
        _swishes.add(_place_of(self.inputs[own]))
        return gx


def _is_unseen_gate(gate: Any, x: Any) -> bool:
    """Whether ``gate`` is a function of ``x``, and nothing could ask for its own gradient."""
    node = gate.creator_node
    if not isinstance(node, Gate) or node.inputs[0] is not x or x.creator_node is None:
        return False
    is_watched = chainer.get_function_hooks() or node.local_function_hooks
    return not is_watched and gate.get_variable_or_none() is None
