"""A block and its state: this step's sums, the running averages and their factorization."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import chainer
import numpy

from chainer_ub._arrays import Array, to_host
from chainer_ub.kfac import arrays
from chainer_ub.kfac.blocks.base import Block, Call
from chainer_ub.kfac.blocks.linear import LinearBlock
from chainer_ub.kfac.factors import Factor, Shape
from chainer_ub.kfac.schedule import Schedule
from chainer_ub.kfac.solver import SOLVERS, CholeskySolver, Solver

_ALL_ROWS = slice(None)
_PROBE_TOLERANCE = {4: 1e-5, 8: 1e-12}


@dataclasses.dataclass
class Measurement:
    """What the backward passes since the gradient was last cleared have shown."""

    inputs: Factor | None = None
    outputs: Factor | None = None
    positions: int = 0
    terms: list[tuple[Array, Array]] | None = dataclasses.field(default_factory=list)
    """Pairs (x, gy) whose products add up to the gradient; None once they are too many to pay."""
    data_squares: Array = 0.0
    data_count: int = 0
    """Of the inputs that are data, and so come from no trained layer."""
    nonzeros: Array | None = None
    """How many values of the gradient the last pass left so, if the script may see it first."""


@dataclasses.dataclass
class SavedLayer:
    """A layer's lasting state, on the host. Only its owners have ``averages``."""

    shapes: list[list[int]]
    schedule: Schedule
    failures: int
    weight: float
    solved_damping: float | None
    averages: list[Array]


class Layer:
    """A block with this step's ``measurement``, the running ``averages`` and their solver.

    It is unmeasured (no averages, as on a rank that does not own it), then averaged by ``refresh``,
    then ready to ``solve`` after ``factorize`` and ``confirm``. A refresh makes it averaged again.
    With ``adopt_solver`` it is ready and unmeasured.
    """

    def __init__(self, name: str, block: Block, solver: str, is_unit_free: bool) -> None:
        self._is_unit_free = is_unit_free
        self.name, self.block, self._solver_class = name, block, SOLVERS[solver]
        self.params = list(block.params.values())
        self.device, self.dtype = self.params[0].device, arrays.wide_type(self.params[0])
        self.shapes = [each for each in (block.input_shape, block.output_shape) if each]
        self.schedule, self.measurement, self.failures = Schedule(), Measurement(), 0
        self.forget_averages()

    def forget_averages(self) -> None:
        self.averages: list[Factor] = []
        """A and G, or G alone."""
        self._weight = 0.0
        self._solver: Solver | None = None
        self._resumed_damping: float | None = None
        self._is_news = False  # The solver's failures have yet to be counted.

    def zeros(self, shape: Shape) -> Factor:
        return Factor.zeros(shape, self.device.xp, self.dtype)

    def measure_inputs(self, call: Call) -> None:
        seen, shape = self.measurement, self.block.input_shape
        if shape is not None:
            with chainer.using_device(self.device):
                seen.inputs = seen.inputs or self.zeros(shape)
                self.block.measure_inputs(call, seen.inputs)
                if self._is_unit_free and call.reads_data and call.x.dtype.kind == "f":
                    seen.data_squares = seen.data_squares + arrays.dot(call.x, call.x)
                    seen.data_count += call.x.size

    def measure_outputs(self, call: Call, gy: Array, weight: float) -> None:
        seen = self.measurement
        with chainer.using_device(self.device):
            seen.outputs = seen.outputs or self.zeros(self.block.output_shape)
            seen.positions += self.block.measure_outputs(call, gy, seen.outputs, weight)

    def keep_term(self, call: Call, gy: Array) -> None:
        """A linear layer's gradient has the batch's rank, and a small batch is cheaper to solve."""
        seen = self.measurement
        if seen.terms is None:
            return
        seen.terms.append((call.x, gy))
        is_exact = type(self.block) is LinearBlock and gy.dtype == self.dtype
        is_cheaper = self.cost_through_terms() <= self.solve_cost / 1.5
        if not (is_exact and is_cheaper and self._solver_class is CholeskySolver):
            seen.terms = None

    def cost_through_terms(self) -> int:
        """Multiplications in preconditioning this step's gradient."""
        rank = sum(len(x) for x, _ in self.measurement.terms or ())
        entries = sum(shape.entries for shape in self.shapes) + math.prod(self.block.matrix_shape)
        return rank * entries or self.solve_cost

    @property
    def solve_cost(self) -> int:
        """Multiplications in one dense preconditioning."""
        return math.prod(self.block.matrix_shape) * sum(
            shape.entries // (shape.groups * shape.size) for shape in self.shapes
        )

    @property
    def factorization_cost(self) -> int:
        return sum(shape.entries * min(shape.size, shape.widest) for shape in self.shapes)

    @property
    def has_gradient(self) -> bool:
        return any(arrays.gradient_of(param) is not None for param in self.params)

    def count_nonzeros(self) -> Array:
        """Left on the device."""
        with chainer.using_device(self.device):
            gradients = (arrays.gradient_of(param) for param in self.params)
            return sum(
                self.device.xp.count_nonzero(each != 0) for each in gradients if each is not None
            )

    def was_zeroed(self) -> Array:
        """Whether a part of the gradient has been, since the last pass. Left on the device."""
        with chainer.using_device(self.device):
            before = self.measurement.nonzeros
            return before is not None and self.count_nonzeros() < before

    def join(self, parts: Sequence[Array | None]) -> Array:
        """The parameters' arrays as the block's matrix. A missing one counts as zeros."""
        whole = [
            self.device.xp.zeros(param.shape, self.dtype) if part is None else part
            for param, part in zip(self.params, parts, strict=True)
        ]
        return self.block.join(whole).astype(self.dtype, copy=False)

    def gradient(self) -> Array:
        return self.join([arrays.gradient_of(param) for param in self.params])

    def set_gradients(self, matrix: Array, scale: float) -> None:
        with chainer.using_device(self.device):
            for param, part in zip(self.params, self.block.split(matrix), strict=True):
                arrays.set_gradient(param, part, scale)

    def squared_length(self, direction: Array) -> Array:
        """Left on the device. A bias counts as a weight on an input of the others' size."""
        assert self._solver is not None
        square = arrays.dot(direction, direction)
        if not self.block.has_bias:
            return square
        bias = arrays.dot(direction[:, :, -1], direction[:, :, -1])
        return self.device.xp.maximum(square - bias, 0) + self._solver.bias_weight * bias

    def refresh(self, sums: Sequence[Factor], samples: int, positions: int, decay: float) -> Array:
        """Takes a step's sums, with per-sample gradients in G's, into the running averages.

        Returns the fraction by which those moved, left on the device.
        """
        sums[0].scale(1 / samples)
        if len(sums) > 1:
            sums[1].scale(1 / positions)
        # Steps count by their samples, so the first needs no correction and a short one is light.
        self._weight = decay * self._weight + samples
        self._solver = self._resumed_damping = None
        if not self.averages:
            self.averages = list(sums)
            return 0.0
        pairs = zip(self.averages, sums, strict=True)
        moves = [average.move_towards(new, samples / self._weight) for average, new in pairs]
        return functools.reduce(self.device.xp.maximum, moves)

    def _factors(self) -> tuple[Factor | None, Factor]:
        return self.averages[0] if len(self.averages) > 1 else None, self.averages[-1]

    def _make_solver(self, damping: float, is_hasty: bool) -> Solver:
        self._solver = None  # Never hold both.
        solver = self._solver_class(damping, self._is_unit_free, is_hasty)
        with chainer.using_device(self.device):
            solver.prepare(*self._factors(), self.block.has_bias)
        return solver

    def is_ready(self, damping: float) -> bool:
        return self._solver is not None and self._solver.serves(damping * self.block.damping_scale)

    @property
    def solver_size(self) -> int:
        return sum(self._solver_class.packed_sizes(self.shapes))

    def pack_solver(self) -> Array:
        assert self._solver is not None
        return self._solver.pack()

    def adopt_solver(self, packed: Array, damping: float) -> None:
        self._solver = self._solver_class(damping * self.block.damping_scale, self._is_unit_free)
        self._solver.unpack(self.shapes, packed)

    def factorize(self, damping: float) -> list[Array]:
        """Makes the solver current. Returns flags on the GPU, to be read for ``confirm``."""
        damping, is_hasty = damping * self.block.damping_scale, self.device.xp is not numpy
        if self._resumed_damping is not None:
            self._solver = self._make_solver(self._resumed_damping, is_hasty)
            self._resumed_damping = None
        if self._solver is None or not self._solver.serves(damping):
            self._solver, self._is_news = self._make_solver(damping, is_hasty), True
        return self._solver.unchecked

    def confirm(self, flags: Sequence[float]) -> int:
        """Returns how many of the new factorizations failed at first."""
        assert self._solver is not None
        if not all(flags):
            self._solver = self._make_solver(self._solver.damping, is_hasty=False)
        self._solver.unchecked = []
        is_news, self._is_news = self._is_news, False
        return self._solver.failures * is_news

    def solve(self, gradient: Array, damping: float, rows: slice = _ALL_ROWS) -> Array:
        assert self._solver is not None
        return self._solver.solve(gradient, damping * self.block.damping_scale, rows)

    def terms_suffice(self) -> Array:
        """Whether the kept terms add up to the gradient, left on the device.

        The user, or a penalty in the loss, may have added to the gradient, so it is probed.
        """
        terms = self.measurement.terms
        parts: list[Array] = [arrays.gradient_of(param) for param in self.params] if terms else []
        if not terms or any(part is None for part in parts):
            return False
        xp, (weight, *bias) = self.device.xp, parts
        with chainer.using_device(self.device):
            probe = xp.cos(xp.arange(self.block.matrix_shape[2], dtype=self.dtype) ** 1.5)
            head, last = probe[: terms[0][0].shape[1]], probe[-1] if bias else 0
            actual = weight @ head + bias[0] * last if bias else weight @ head
            error = actual - sum((x @ head + last) @ gy for x, gy in terms)
            # Rounding goes with the terms' own size, however much they cancel under the probe.
            size = sum((x * x).sum(axis=1) @ (gy * gy).sum(axis=1) for x, gy in terms)
            tolerance = _PROBE_TOLERANCE[self.dtype.itemsize]
            return error @ error <= tolerance**2 * (actual @ actual + size / 2)

    def solve_terms(self, weight: float = 1.0) -> Array:
        """As ``solve`` of the gradient times the weight, if ``terms_suffice``."""
        assert isinstance(self._solver, CholeskySolver)
        xp, terms = self.device.xp, self.measurement.terms or ()
        rows, gys = (xp.concatenate(each) for each in zip(*terms, strict=True))
        if len(self.params) > 1:
            rows = xp.concatenate([rows, xp.ones_like(rows[:, :1])], axis=1)
        return self._solver.solve_product((weight * gys).T[None], rows[None])

    def curvature_along(self, step: Array, damping: float) -> Array:
        """stepᵀ (F + λ) step, left on the device."""
        inputs, outputs = self._factors()
        product = outputs.times(step if inputs is None else inputs.after(step))
        return arrays.dot(step, product + damping * self.block.damping_scale * step)

    def save(self) -> SavedLayer:
        with chainer.using_device(self.device):
            packed = [to_host(average.pack()) for average in self.averages]
        damping = self._resumed_damping if self._solver is None else self._solver.damping
        shapes: list[Any] = [list(shape) for shape in self.shapes]
        schedule = dataclasses.replace(self.schedule)
        return SavedLayer(shapes, schedule, self.failures, self._weight, damping, packed)

    def restore(self, saved: SavedLayer) -> None:
        """State of other shapes is left out, so the layer is measured afresh."""
        self.forget_averages()
        self.schedule, self.failures = Schedule(), saved.failures
        if [Shape(*each).chunk_shapes for each in saved.shapes] != [
            shape.chunk_shapes for shape in self.shapes
        ]:
            return
        self.schedule = dataclasses.replace(saved.schedule)
        if saved.averages:
            with chainer.using_device(self.device):
                self.averages = [
                    Factor.unpack(shape, self.device.xp.asarray(packed, self.dtype))
                    for shape, packed in zip(self.shapes, saved.averages, strict=True)
                ]
            self._weight, self._resumed_damping = saved.weight, saved.solved_damping
