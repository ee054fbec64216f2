"""How long a step is taken along K-FAC's directions, and what a parameter with no block gets."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from chainer_ub._arrays import Array, module_of, on_device_of, to_host
from chainer_ub.kfac import arrays, options
from chainer_ub.kfac.arrays import Parameter
from chainer_ub.kfac.layer import Layer

Numbers = dict[Any, float]


class NonFiniteStep(Exception):
    """The step must be skipped. Its message says what was not finite."""


class Directions(NamedTuple):
    """Each array comes with the number that it has yet to be multiplied by.

    Attributes:
        gradients: By name, of the parameters that have no curvature.
        figures: This rank's terms of what :meth:`Step.figures` gives for each layer.
        wholes: The layers' gradients, for a step that reads them whole.
    """

    layers: list[tuple[Layer, Array, float]]
    gradients: dict[str, tuple[Parameter, Array, float]]
    figures: dict[Any, Array]
    wholes: dict[Layer, Array]


class Step:
    """One kind of step. In an update, its methods are called in their order here.

    It is given ``ours``, the names of the parameters without curvature that follow its rule.

    Attributes:
        plain_rule: The summary's words for a parameter with no block.
        reads: What :meth:`figures` needs of a gradient: ``nothing``, any ``terms`` that add up to
            it, or the ``whole``.
    """

    plain_rule: str
    reads: str
    figure_names: tuple[str, ...]

    def figures(self, layer: Layer, direction: Array, gradient: Array) -> list[Array]:
        """Products of two of these arrays, which add up over rows. They stay on the device."""
        raise NotImplementedError

    def input_figures(self, layer: Layer) -> dict[Any, Array]:
        """Sums over a rank's batch. They stay on the device."""
        return {}

    def survey(self, found: Directions, ours: list[str], step: int) -> dict[Any, Array]:
        """Numbers about what every rank has whole. They stay on the device."""
        return {}

    def write(self, found: Directions, ours: list[str], numbers: Numbers, step: int) -> None:
        """Puts the directions in place of the gradients. ``numbers`` has those of all above."""
        raise NotImplementedError

    def state(self) -> dict[str, Any]:
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """From any kind of step's state."""


def _plain_squares(found: Directions, ours: list[str]) -> dict[Any, Array]:
    return {("plain", name): arrays.dot(*[found.gradients[name][1]] * 2) for name in ours}


class NaturalStep(Step):
    """The paper's: all directions are scaled down together, to ``max_norm`` under the Fisher."""

    plain_rule, reads, figure_names = "momentum SGD", "terms", ("product",)

    def __init__(self, hyperparam: Any) -> None:
        self._hyperparam = hyperparam

    def figures(self, layer: Layer, direction: Array, gradient: Array) -> list[Array]:
        return [arrays.dot(direction, gradient)]

    def survey(self, found: Directions, ours: list[str], step: int) -> dict[Any, Array]:
        return _plain_squares(found, ours)

    def _clipping(self, squared_norm: float) -> float:
        max_norm = options.read(self._hyperparam, "max_norm")
        if max_norm is None or squared_norm <= max_norm**2:
            return 1.0
        return float(max_norm / math.sqrt(squared_norm))

    def write(self, found: Directions, ours: list[str], numbers: Numbers, step: int) -> None:
        products = (numbers["product", layer] * scale**2 for layer, _, scale in found.layers)
        squares = (numbers["plain", name] * found.gradients[name][2] ** 2 for name in ours)
        clipping, plain_clipping = self._clipping(sum(products)), self._clipping(sum(squares))
        for layer, direction, scale in found.layers:
            layer.set_gradients(direction, scale * clipping)
        for name, (param, gradient, scale) in found.gradients.items():
            arrays.set_gradient(param, gradient, scale * (plain_clipping if name in ours else 1))


class BorrowedStep(Step):
    """For another optimizer's rules, which then set the length as they would for the gradient.

    They get the gradient plus a direction that is as long. The direction alone would starve the
    steepest directions, on which a rule with a small rate makes most of its progress.
    """

    plain_rule, reads, figure_names = "the script's rule", "whole", ("square", "own")

    def figures(self, layer: Layer, direction: Array, gradient: Array) -> list[Array]:
        return [arrays.dot(direction, direction), arrays.dot(gradient, gradient)]

    def write(self, found: Directions, ours: list[str], numbers: Numbers, step: int) -> None:
        for layer, direction, scale in found.layers:
            square = numbers["square", layer]
            with on_device_of(direction):
                direction *= math.sqrt(numbers["own", layer] / square) if square else 0
                direction += found.wholes[layer]
            layer.set_gradients(direction, scale)
        for param, gradient, scale in found.gradients.values():
            arrays.set_gradient(param, gradient, scale)


_LENGTH = 3.5  # Times lr, the RMS of a steady step as a share of the weights' size.
_WARM_UP_STEPS = 5
_RANK_PER_POSITION = 2.0
_LEAST_OUTPUT = 0.3  # Weights count as large enough to give outputs of this RMS.
_LEAST_EMBEDDING = 0.1
_GROWTH_SHARE = 0.6  # Weights that have grown count as at least this share of their growth.
_WALK_MARGIN = 2.0  # So many times the length of a random walk is not taken for growth.
_STEPS_PER_LOOK = 10
_VECTOR = 0.1  # The size of scales, shifts and biases, which start at one or at zero.
_PLAIN_SHARE = 0.5  # Of a layer's length, for a parameter with no block.
_SQUARE_DECAY = 0.999
_MOST_RATIO = 100.0  # It binds only where a gradient's square is too small for float32.
_NOISE = 1e-7  # A gradient this far below the largest is rounding error, and gets no full step.


class AdaptiveStep(Step):
    """Each layer's direction gets an RMS in proportion to its weights', whatever the loss's units.

    The weights' size is that at their first step. It follows only such growth as a random walk
    cannot explain, which would feed on itself. So a layer reaches targets of any size. A parameter
    with no block has each value divided by its gradient's running RMS, as under Adam.
    """

    plain_rule, reads, figure_names = "Adam-like", "nothing", ("square",)

    def __init__(self) -> None:
        self._sizes: dict[str, float] = {}
        self._walks: dict[str, float] = {}  # The sums of the layers' steps' mean squares.
        self._squares: dict[str, tuple[Array, int]] = {}  # With how many steps they have seen.

    def figures(self, layer: Layer, direction: Array, gradient: Array) -> list[Array]:
        return [layer.squared_length(direction)]

    def input_figures(self, layer: Layer) -> dict[Any, Array]:
        if layer.name in self._sizes:
            return {}
        seen = layer.measurement
        return {("data squares", layer): seen.data_squares, ("data count", layer): seen.data_count}

    def survey(self, found: Directions, ours: list[str], step: int) -> dict[Any, Array]:
        params = {layer.name: layer.params[0] for layer, *_ in found.layers}
        params |= {name: found.gradients[name][0] for name in ours}
        new = {name: param.raw_array for name, param in params.items() if name not in self._sizes}
        if step % _STEPS_PER_LOOK == 0:
            new |= {layer.name: layer.params[0].raw_array for layer, *_ in found.layers}
        squares = {("weights", name): arrays.dot(each, each) for name, each in new.items()}
        return squares | _plain_squares(found, ours)

    def _length(self, name: str, param: Parameter, least: float, numbers: Numbers) -> float:
        if name not in self._sizes:
            rms = math.sqrt(numbers["weights", name] / param.size) if param.ndim > 1 else 0
            self._sizes[name] = max(rms, least)
        momentum: float = options.read(param.update_rule.hyperparam, "momentum")
        return _LENGTH * self._sizes[name] * (1 - momentum)

    def _follow_growth(self, layer: Layer, length: float, numbers: Numbers) -> None:
        name, weight = layer.name, layer.params[0]
        walk, hyperparam = self._walks.get(name, 0.0), weight.update_rule.hyperparam
        if weight.ndim > 1 and ("weights", name) in numbers:
            growth = numbers["weights", name] / weight.size - _WALK_MARGIN**2 * walk
            self._sizes[name] = max(self._sizes[name], _GROWTH_SHARE * math.sqrt(max(growth, 0)))
        lr, momentum = (options.read(hyperparam, each) for each in ("lr", "momentum"))
        self._walks[name] = walk + (lr * length / (1 - momentum)) ** 2

    def _layer_length(self, layer: Layer, numbers: Numbers) -> float:
        inputs, shape = layer.block.matrix_shape[2], layer.block.input_shape
        if shape is None:
            least = _VECTOR
        elif getattr(layer.block, "has_diagonal_inputs", False):
            least = _LEAST_EMBEDDING
        else:  # Data may come in any units. What other layers give will soon be of size one.
            squares, count = (numbers.get((e, layer), 0) for e in ("data squares", "data count"))
            least = _LEAST_OUTPUT / math.sqrt(inputs * (squares / count if squares else 1))
        # Few positions give a step of low rank, which changes their outputs all the more.
        rank = _RANK_PER_POSITION * layer.schedule.positions or inputs
        length = self._length(layer.name, layer.params[0], least, numbers)
        return length * math.sqrt(min(1, rank / inputs))

    def write(self, found: Directions, ours: list[str], numbers: Numbers, step: int) -> None:
        rms: Numbers = {
            layer: scale * math.sqrt(numbers["square", layer] / math.prod(layer.block.matrix_shape))
            for layer, _, scale in found.layers
        }
        for name, (param, _, scale) in found.gradients.items():
            if param.size and ("plain", name) in numbers:
                rms[name] = scale * math.sqrt(numbers["plain", name] / param.size)
        noise = max(_NOISE * max(rms.values(), default=0), arrays.TINY)
        warm = min(1, (step + 1) / _WARM_UP_STEPS)
        for layer, direction, scale in found.layers:
            length = warm * self._layer_length(layer, numbers)
            layer.set_gradients(direction, scale * length / (rms[layer] + noise))
            self._follow_growth(layer, length, numbers)
        for name, (param, gradient, scale) in found.gradients.items():
            if name in rms:
                inputs = math.prod(param.shape[1:])
                least = _LEAST_OUTPUT / math.sqrt(inputs) if param.ndim > 1 else _VECTOR
                with on_device_of(gradient):
                    gradient = arrays.weighted(gradient, scale, arrays.wide_type(param))
                    self._normalize(name, gradient, noise)
                scale = warm * _PLAIN_SHARE * self._length(name, param, least, numbers)
            arrays.set_gradient(param, gradient, scale)

    def _normalize(self, name: str, gradient: Array, noise: float) -> None:
        xp, (squares, count) = module_of(gradient), self._squares.get(name, (None, 0))
        if squares is None or squares.shape != gradient.shape:
            squares, count = xp.zeros_like(gradient), 0
        squares, count = self._squares[name] = arrays.beside(squares, gradient), count + 1
        squares += (1 - _SQUARE_DECAY) / (1 - _SQUARE_DECAY**count) * (gradient**2 - squares)
        gradient /= xp.maximum(xp.sqrt(squares), abs(gradient) / _MOST_RATIO) + noise

    def state(self) -> dict[str, Any]:
        squares = {name: (to_host(each), count) for name, (each, count) in self._squares.items()}
        return {"sizes": self._sizes, "walks": self._walks, "squares": squares}

    def restore(self, state: dict[str, Any]) -> None:
        self._sizes, self._squares = dict(state.get("sizes", {})), dict(state.get("squares", {}))
        self._walks = dict(state.get("walks", {}))
