"""Activations and arithmetic, from one table. On a GPU, Chainer's own already take one pass."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import chainer
import numpy

from chainer_ub._arrays import Array
from chainer_ub._chainer.node_fields import NOT_BY_CUDNN
from chainer_ub.functions._direct import DirectNode, formula, number
from chainer_ub.functions._fused import FusedNode, Op
from chainer_ub.native.errors import Refusal
from chainer_ub.ops.elementwise import CHECK, reference

# The fewest values that are worth a forward kernel.
_CHEAP = 2**15  # NumPy is as fast until a second thread helps.
_CURVE = 2**12
_SLOW = 2**8  # Chainer indexes by a mask, or calls a scalar routine.
_LARGEST_POWER = 8
_NORMAL_DENSITY = (2 * math.pi) ** -0.5, -0.5
_ERF_SLOPE = 2 / math.sqrt(math.pi)


class Rule(NamedTuple):
    """How one of Chainer's nodes runs as formulas of ``ops/elementwise``."""

    node: str
    """Its path in ``chainer.functions``."""
    forward: str
    gradients: Sequence[str]
    """For each input, a formula and what it reads: the inputs ``a`` and ``b``, the output ``y``,
    and that one's gradient ``g``. Chainer's node retains just what these read."""
    fewest_values: int = _CHEAP
    constants: Callable[[Any], Sequence[float]] = lambda node: ()
    base: type[_Formula] | None = None


class _Formula(DirectNode):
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


class _Binary(_Formula):
    """Either operand may be the large one."""

    def forward(self, inputs: Sequence[Array]) -> Any:
        if inputs[-1].size >= self.fewest_values > inputs[0].size:
            self.fewest_values = 0
        return super().forward(inputs)


class _Product(_Binary):
    """Takes the gradient of ``x * sigmoid(x)`` or ``x * ndtr(x)`` past the gate, in one pass."""

    def gradients(self, indexes: Sequence[int], gy: Array) -> Sequence[Array | None]:
        for own, other in ((0, 1), (1, 0)) if len(indexes) == 2 else ():
            x, gate = self.inputs[own], self.inputs[other]
            if _is_unseen_gate(gate, x):
                name = f"{gate.creator_node.rule.forward}_gate_gradient"
                arrays = self.kept_input(own), self.kept_input(other), gy
                gx = formula(name, *arrays, constants=_NORMAL_DENSITY)
                return (None, gx) if own else (gx, None)
        return super().gradients(indexes, gy)


def _is_unseen_gate(gate: Any, x: Any) -> bool:
    """Whether ``gate`` is our function of ``x``, and nothing could ask for its own gradient."""
    node = gate.creator_node
    if type(node) not in _GATES or node.inputs[0] is not x or x.creator_node is None:
        return False
    is_watched = chainer.get_function_hooks() or node.local_function_hooks
    return not is_watched and gate.get_variable_or_none() is None


class _PerChannel(_Formula):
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


class _PiecewiseLinear(_Formula):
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


def _value(node: Any) -> tuple[float]:
    return (number(node.value),)


def _exponent(node: Any) -> tuple[float]:
    exponent = number(node.value)
    if not (exponent.is_integer() and abs(exponent) <= _LARGEST_POWER):
        raise Refusal("the exponent is not a small whole number")
    return (exponent,)


def _slope(value: Any) -> tuple[float]:
    if number(value) < 0:
        raise Refusal("the slope is negative")  # The output would not show the input's sign.
    return (number(value),)


def _bound(value: Any, absent: float = math.nan) -> float:
    if value is None:
        return absent
    if isinstance(value, numpy.generic) and numpy.float32(value) != value:
        raise Refusal("a bound is a NumPy scalar that float32 rounds")  # It widens comparisons.
    return number(value)


_MATH, _ACTIVATION = "math.basic_math.", "activation."
_RULES = {
    "add": [
        Rule(_MATH + "Add", "add", ["identity g", "identity g"], base=_Binary),
        Rule(_MATH + "AddConstant", "plus_constant", ["identity g"], constants=_value),
    ],
    "sub": [
        Rule(_MATH + "Sub", "subtract", ["identity g", "negative g"], base=_Binary),
        Rule(_MATH + "SubFromConstant", "from_constant", ["negative g"], constants=_value),
        Rule(_MATH + "Neg", "negative", ["negative g"]),
    ],
    "mul": [
        Rule(_MATH + "Mul", "times", ["times gb", "times ga"], base=_Product),
        Rule(_MATH + "MulConstant", "times_constant", ["times_constant g"], constants=_value),
    ],
    "div": [
        Rule(_MATH + "Div", "divide", ["divide gb", "divisor_gradient abg"], base=_Binary),
        Rule(
            _MATH + "DivFromConstant",
            "under_constant",
            ["under_constant_gradient ag"],
            constants=_value,
        ),
    ],
    "pow": [Rule(_MATH + "PowVarConst", "power", ["power_gradient ag"], _CURVE, _exponent)],
    "absolute": [Rule(_MATH + "Absolute", "absolute", ["absolute_gradient ag"])],
    "square": [Rule("math.square.Square", "power", ["power_gradient ag"], constants=lambda _: [2])],
    "sqrt": [Rule("math.sqrt.Sqrt", "sqrt", ["sqrt_gradient yg"])],
    "exp": [Rule("math.exponential.Exp", "exp", ["times yg"], _CURVE)],
    "log": [Rule("math.exponential.Log", "log", ["divide ga"], _CURVE)],
    "erf": [Rule("math.erf.Erf", "erf", ["bell_gradient ag"], _SLOW, lambda _: (_ERF_SLOPE, -1))],
    "erfc": [
        Rule("math.erfc.Erfc", "erfc", ["bell_gradient ag"], _SLOW, lambda _: (-_ERF_SLOPE, -1))
    ],
    "ndtr": [
        Rule("math.ndtr.Ndtr", "ndtr", ["bell_gradient ag"], _SLOW, lambda _: _NORMAL_DENSITY)
    ],
    "relu": [
        Rule(_ACTIVATION + "relu.ReLU", "relu", ["relu_gradient yg"], _CURVE, base=_PiecewiseLinear)
    ],
    "leaky_relu": [
        Rule(
            _ACTIVATION + "leaky_relu.LeakyReLU",
            "leaky_relu",
            ["leaky_relu_gradient yg"],
            _SLOW,
            lambda node: _slope(node.slope),
            _PiecewiseLinear,
        )
    ],
    "clipped_relu": [
        Rule(
            _ACTIVATION + "clipped_relu.ClippedReLU",
            "clip",
            ["clipped_relu_gradient ag"],
            _CURVE,
            lambda node: (0, _bound(node.cap)),
            _PiecewiseLinear,
        )
    ],
    "clip": [
        Rule(
            "math.clip.Clip",
            "clip",
            ["clip_gradient ag"],
            _CURVE,
            lambda node: (_bound(node.x_min, -math.inf), _bound(node.x_max, math.inf)),
            _PiecewiseLinear,
        )
    ],
    "hard_sigmoid": [
        Rule(
            _ACTIVATION + "hard_sigmoid.HardSigmoid",
            "hard_sigmoid",
            ["hard_sigmoid_gradient ag"],
            _CURVE,
            base=_PiecewiseLinear,
        )
    ],
    "elu": [
        Rule(_ACTIVATION + "elu.ELU", "elu", ["elu_gradient yg"], _SLOW, lambda n: _slope(n.alpha))
    ],
    "sigmoid": [Rule(_ACTIVATION + "sigmoid.Sigmoid", "sigmoid", ["sigmoid_gradient yg"], _CURVE)],
    "tanh": [Rule(_ACTIVATION + "tanh.Tanh", "tanh", ["tanh_gradient yg"], _CURVE)],
    "softplus": [
        Rule(
            _ACTIVATION + "softplus.Softplus",
            "softplus",
            ["softplus_gradient ag"],
            _SLOW,
            lambda node: (node.beta, node.beta_inv),
        )
    ],
    "swish": [
        Rule(
            _ACTIVATION + "swish.Swish",
            "swish",
            ["swish_gradient abg", "swish_beta_gradient abg"],
            _CURVE,
            base=_PerChannel,
        )
    ],
    "prelu": [
        Rule(
            _ACTIVATION + "prelu.PReLUFunction",
            "prelu",
            ["prelu_gradient abg", "prelu_slope_gradient ag"],
            _SLOW,
            base=_PerChannel,
        )
    ],
}


def _node_for(rule: Rule) -> Any:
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
    return type(name, (rule.base or _Formula, stock), attributes)


OPS = {name: Op([*map(_node_for, rules)], CHECK) for name, rules in _RULES.items()}
_GATES = *OPS["sigmoid"].nodes, *OPS["ndtr"].nodes


def relu(x: Any) -> chainer.Variable:
    """:func:`chainer.functions.relu`, on all threads.

    >>> import numpy
    >>> relu(numpy.array([-1, 2], "f")).array
    array([0., 2.], dtype=float32)
    """
    return OPS["relu"].nodes[0]().apply((x,))[0]
