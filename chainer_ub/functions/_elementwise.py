"""Activations and arithmetic, from one table. On a GPU, Chainer's own already take one pass."""

from __future__ import annotations

import math
from typing import Any

import chainer
import numpy

from chainer_ub.functions._direct import number
from chainer_ub.functions._formulas import Binary, PerChannel, PiecewiseLinear, Rule, node_for
from chainer_ub.functions._fused import Op
from chainer_ub.functions._gates import NORMAL_DENSITY, Gate, Product, SigmoidGate
from chainer_ub.native.errors import Refusal
from chainer_ub.ops.elementwise import CHECK

# The fewest values that are worth a forward kernel.
_CURVE = 2**12
_SLOW = 2**8  # Chainer indexes by a mask, or calls a scalar routine.
_LARGEST_POWER = 8
_ERF_SLOPE = 2 / math.sqrt(math.pi)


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
        Rule(_MATH + "Add", "add", ["identity g", "identity g"], base=Binary),
        Rule(_MATH + "AddConstant", "plus_constant", ["identity g"], constants=_value),
    ],
    "sub": [
        Rule(_MATH + "Sub", "subtract", ["identity g", "negative g"], base=Binary),
        Rule(_MATH + "SubFromConstant", "from_constant", ["negative g"], constants=_value),
        Rule(_MATH + "Neg", "negative", ["negative g"]),
    ],
    "mul": [
        Rule(_MATH + "Mul", "times", ["times gb", "times ga"], base=Product),
        Rule(_MATH + "MulConstant", "times_constant", ["times_constant g"], constants=_value),
    ],
    "div": [
        Rule(_MATH + "Div", "divide", ["divide gb", "divisor_gradient abg"], base=Binary),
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
        Rule("math.ndtr.Ndtr", "ndtr", ["bell_gradient ag"], _SLOW, lambda _: NORMAL_DENSITY, Gate)
    ],
    "relu": [
        Rule(_ACTIVATION + "relu.ReLU", "relu", ["relu_gradient yg"], _CURVE, base=PiecewiseLinear)
    ],
    "leaky_relu": [
        Rule(
            _ACTIVATION + "leaky_relu.LeakyReLU",
            "leaky_relu",
            ["leaky_relu_gradient yg"],
            _SLOW,
            lambda node: _slope(node.slope),
            PiecewiseLinear,
        )
    ],
    "clipped_relu": [
        Rule(
            _ACTIVATION + "clipped_relu.ClippedReLU",
            "clip",
            ["clipped_relu_gradient ag"],
            _CURVE,
            lambda node: (0, _bound(node.cap)),
            PiecewiseLinear,
        )
    ],
    "clip": [
        Rule(
            "math.clip.Clip",
            "clip",
            ["clip_gradient ag"],
            _CURVE,
            lambda node: (_bound(node.x_min, -math.inf), _bound(node.x_max, math.inf)),
            PiecewiseLinear,
        )
    ],
    "hard_sigmoid": [
        Rule(
            _ACTIVATION + "hard_sigmoid.HardSigmoid",
            "hard_sigmoid",
            ["hard_sigmoid_gradient ag"],
            _CURVE,
            base=PiecewiseLinear,
        )
    ],
    "elu": [
        Rule(_ACTIVATION + "elu.ELU", "elu", ["elu_gradient yg"], _SLOW, lambda n: _slope(n.alpha))
    ],
    "sigmoid": [
        Rule(
            _ACTIVATION + "sigmoid.Sigmoid",
            "sigmoid",
            ["sigmoid_gradient yg"],
            _CURVE,
            base=SigmoidGate,
        )
    ],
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
            base=PerChannel,
        )
    ],
    "prelu": [
        Rule(
            _ACTIVATION + "prelu.PReLUFunction",
            "prelu",
            ["prelu_gradient abg", "prelu_slope_gradient ag"],
            _SLOW,
            base=PerChannel,
        )
    ],
}


OPS = {name: Op([*map(node_for, rules)], CHECK) for name, rules in _RULES.items()}


def relu(x: Any) -> chainer.Variable:
    """:func:`chainer.functions.relu`, on all threads.

    >>> import numpy
    >>> relu(numpy.array([-1, 2], "f")).array
    array([0., 2.], dtype=float32)
    """
    return OPS["relu"].nodes[0]().apply((x,))[0]
