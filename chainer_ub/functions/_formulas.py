"""Makes a node from a rule, which names the formulas of its forward and backward passes."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import chainer
import numpy

from chainer_ub._arrays import Array
from chainer_ub._chainer.node_fields import NOT_BY_CUDNN
from chainer_ub.functions._direct import DirectNode, formula
from chainer_ub.functions._fused import FusedNode
from chainer_ub.native.errors import Refusal
from chainer_ub.ops.elementwise import reference


class Rule(NamedTuple):
    """How one of Chainer's nodes runs as formulas of ``ops/elementwise``."""

    node: str
    """Its path in ``chainer.functions``."""
    forward: str
    gradients: Sequence[str]
    """For each input, a formula and what it reads: the inputs ``a`` and ``b``, the output ``y``,
    and that one's gradient ``g``. Chainer's node retains just what these read."""
    fewest_values: int = 2**15
    """For a forward kernel. With plain arithmetic, NumPy is as fast until a second thread helps."""
    constants: Callable[[Any], Sequence[float]] = lambda node: ()
    base: type[FormulaNode] | None = None


class FormulaNode(DirectNode):
    """A node that follows its class's rule. The other attributes spell that rule out."""

    rule: Rule
    gradient_formulas: list[tuple[str, str]]
    inputs_read: tuple[int, ...]
    is_output_read: bool

    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        y = formula(self.rule.forward, *inputs, constants=self.rule.constants(self))
        if self.inputs_read:
            self.retain_inputs(self.inputs_read)
        if self.is_output_read:
            self.retain_outputs((0,))
        return (y,)

    def kept(self, letter: str) -> Array:
        return self.kept_output() if letter == "y" else self.kept_input("ab".index(letter))

    def gradient(self, index: int, gy: Array, shape: Any) -> Array:
        name, letters = self.gradient_formulas[index]
        if name == "identity" and gy.shape == shape:
            return gy
        constants = self.rule.constants(self)
        arrays = [gy if letter == "g" else self.kept(letter) for letter in letters]
        return formula(name, *arrays, constants=constants, sum_to=shape)

    def gradients(self, indexes: Sequence[int], gy: Array) -> Sequence[Array | None]:
        return [self.gradient(index, gy, self.inputs[index].shape) for index in indexes]


class Binary(FormulaNode):
    """Either operand may be the large one."""

    def forward(self, inputs: Sequence[Array]) -> Any:
        if inputs[-1].size >= self.fewest_values > inputs[0].size:
            self.fewest_values = 0
        return super().forward(inputs)


class PerChannel(FormulaNode):
    """The second input is a parameter, whose axes line up with the first's from axis 1 on."""

    def lined_up(self, x_ndim: int, w: Array) -> Array:
        return w.reshape(1, *w.shape, *(1,) * (x_ndim - w.ndim - 1))

    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        x, w = inputs
        if x.shape[1 : 1 + w.ndim] != w.shape or not x.ndim:
            raise Refusal("the parameter would be broadcast")
        return super().fused((x, self.lined_up(x.ndim, w)))

    def kept(self, letter: str) -> Array:
        array = super().kept(letter)
        return self.lined_up(len(self.inputs[0].shape), array) if letter == "b" else array

    def gradient(self, index: int, gy: Array, shape: Any) -> Array:
        summed_to = self.kept("b").shape if index else shape
        return super().gradient(index, gy, summed_to).reshape(shape)


class PiecewiseLinear(FormulaNode):
    """Its slopes are constants, so a gradient penalty's passes can be fused too."""

    def recorded_backward(self, indexes: Sequence[int], grads: Sequence[chainer.Variable]) -> Any:
        name, letters = self.gradient_formulas[0]
        if self.refusal:
            return super().recorded_backward(indexes, grads)
        return Slopes(name, self.kept(letters[0]), self.rule.constants(self)).apply(grads)


class Slopes(FusedNode):
    """Multiplies a gradient by a piecewise linear function's slopes. It is its own derivative."""

    def __init__(self, name: str, kept: Array, constants: Sequence[float]) -> None:
        self.arguments = name, kept, constants

    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        name, kept, constants = self.arguments
        return (formula(name, kept, inputs[0], constants=constants),)

    def forward_cpu(self, inputs: Sequence[Array]) -> tuple[Array]:
        name, kept, constants = self.arguments
        return (numpy.asarray(reference(name, (kept, inputs[0]), constants), inputs[0].dtype),)

    def backward(self, indexes: Sequence[int], grads: Sequence[chainer.Variable]) -> Any:
        return Slopes(*self.arguments).apply(grads)


def node_for(rule: Rule) -> Any:
    module, _, name = rule.node.rpartition(".")
    stock = getattr(importlib.import_module(f"chainer.functions.{module}"), name)
    formulas = [tuple(each.split()) for each in rule.gradients]
    read = "".join(letters for _, letters in formulas)
    attributes = {
        **NOT_BY_CUDNN,
        "__module__": __name__,
        "rule": rule,
        "fewest_values": rule.fewest_values,
        "gradient_formulas": formulas,
        "inputs_read": tuple(index for index, letter in enumerate("ab") if letter in read),
        "is_output_read": "y" in read,
    }
    return type(name, (rule.base or FormulaNode, stock), attributes)
