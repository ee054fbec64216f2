"""Replaces a model's gradients with K-FAC's directions, in one process."""

from __future__ import annotations

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import chainer
import numpy

from chainer_ub._arrays import Array, on_device_of
from chainer_ub._chainer import fields
from chainer_ub.kfac import arrays, options
from chainer_ub.kfac.arrays import Parameter
from chainer_ub.kfac.catalog import Catalog
from chainer_ub.kfac.factors import Factor
from chainer_ub.kfac.layer import Layer, SavedLayer
from chainer_ub.kfac.recorder import Recorder
from chainer_ub.kfac.sampling import sampled_loss_for
from chainer_ub.kfac.schedule import Schedule, warmed_up
from chainer_ub.kfac.steps import Directions, NonFiniteStep, Numbers, Step

_UNTIMED = contextlib.nullcontext()
_LARGEST_SQUARE = 1e30  # Leaves room in float32 for sums over ranks and steps.


def trace_of(sums: Factor) -> Array:
    """Left on the device. No entry of a sum of outer products is larger."""
    with on_device_of(sums.chunks[0]):
        return sums.traces().sum()


class Size(NamedTuple):
    """A square that must be finite for the step to be taken."""

    what: str
    value: Array
    weight: float = 1.0


def first_non_finite(sizes: Sequence[Size], values: Sequence[float]) -> str | None:
    pairs = zip(sizes, values, strict=True)
    return next((s.what for s, value in pairs if not value * s.weight < _LARGEST_SQUARE), None)


class Preconditioner:
    """Holds the ``catalog`` of layers, their ``recorder``, and the ``kind`` of step.

    Between updates it records. An update calls ``begin``, ``apply`` and ``end``. The host waits for
    a GPU twice in that: before anything changes, and for the lengths. A refresh waits once more.
    """

    rank = 0

    def __init__(self, catalog: Catalog, hyperparam: Any, kind: Step) -> None:
        self.catalog, self.hyperparam, self.kind = catalog, hyperparam, kind
        self.masked: set[str] = set()
        """The layers of whose gradients the script has zeroed a part, in any step so far."""
        self.step = 0
        """Steps taken, without the skipped ones."""
        self.damping_multiplier = 1.0
        sampled_loss = sampled_loss_for(catalog.model, catalog.options.fisher)
        self.recorder = Recorder(catalog, self, sampled_loss)

    def stage(self, kind: str, name: str = "") -> contextlib.AbstractContextManager[None]:
        """Encloses one kind of work, for the named layer. To time them, assign a stopwatch's."""
        return _UNTIMED

    @property
    def keeps_terms(self) -> bool:
        return True

    def setting(self, name: str) -> Any:
        return options.read(self.hyperparam, name)

    def damping(self, layer: Layer | None = None) -> float:
        own = layer and layer.params[0].update_rule.hyperparam
        hyperparam = own if hasattr(own, "damping") else self.hyperparam
        fixed, target = self.catalog.options, options.read(hyperparam, "damping")
        current = warmed_up(target, fixed.initial_damping, self.step, fixed.warmup_steps)
        return current * self.damping_multiplier

    def is_due(self, layer: Layer) -> bool:
        return not layer.averages or layer.schedule.is_due(self.step, self.setting("refresh"))

    def random(self, *key: int) -> numpy.random.Generator:
        """Depends on the step alone, so that a resumed run draws the same."""
        return numpy.random.default_rng([self.step, self.rank, *key])

    def begin(self, runs_backward: bool) -> None:
        """Once in each update: after the forward pass, if it runs one, and before the backward."""

    def inputs_measured(self) -> None:
        """A backward pass is about to start, and its A factors are known."""

    def end(self) -> None:
        """Once in each update, after all the work that may fail."""

    def recover(self) -> None:
        """An update has raised, perhaps half way."""

    def alone(self) -> contextlib.AbstractContextManager[None]:
        """Encloses work that may fail in this process alone."""
        return contextlib.nullcontext()

    def total(self, values: Sequence[float]) -> list[float]:
        """Sums over the ranks."""
        return list(values)

    def owners(self, layer: Layer) -> Sequence[int]:
        return (0,)

    def restore(self, layers: dict[str, SavedLayer]) -> None:
        self.catalog.restore(layers)
        self.recorder.clear()

    def loss_scale(self, param: Parameter) -> float:
        # F.forget does not pass the scale on to the parameters inside it.
        return float(fields.loss_scale_of(param) or self.recorder.loss_scale)

    def sizes(self) -> list[Size]:
        found = [
            Size(f"the gradient of {name}", arrays.dot(gradient, gradient))
            for name, param in self.catalog.trained().items()
            if (gradient := arrays.gradient_of(param)) is not None
        ]
        for layer in self.catalog.layers:
            seen = layer.measurement
            for sums, weight in ((seen.inputs, 1.0), (seen.outputs, self.recorder.output_weight)):
                if sums is not None and layer.has_gradient:
                    found.append(Size(f"the curvature of {layer.name}", trace_of(sums), weight))
        return found

    def note_failures(self, layer: Layer, failures: int) -> None:
        if failures and not layer.failures:
            warnings.warn(
                f"K-FAC could not factorize the curvature of {layer.name} at damping "
                f"{self.damping(layer):.3g}, and damped it more. summary() counts such failures.",
                RuntimeWarning,
                stacklevel=2,
            )
        layer.failures += failures

    def uncovered(self, layers: Sequence[Layer]) -> dict[str, Parameter]:
        covered = {id(param) for layer in layers for param in layer.params}
        return {name: p for name, p in self.catalog.trained().items() if id(p) not in covered}

    def _refresh(self, layer: Layer) -> Array | None:
        """Returns the averages' change, if the layer was measured."""
        seen = layer.measurement
        sums = [each for each in (seen.inputs, seen.outputs) if each is not None]
        if not seen.positions or len(sums) < len(layer.shapes):
            return None
        if not layer.averages:
            layer.schedule = Schedule()
        with chainer.using_device(layer.device):
            sums[-1].scale(self.recorder.output_weight)
            return layer.refresh(sums, self.recorder.samples, seen.positions, self.setting("decay"))

    def _make_ready(self, layers: Sequence[Layer]) -> None:
        changes = {e: change for e in layers if (change := self._refresh(e)) is not None}
        flags = {e: e.factorize(self.damping(e)) for e in layers if e.averages}
        moves, *verdicts = arrays.read_each(list(changes.values()), *flags.values())
        for layer, change in zip(changes, moves, strict=True):
            layer.schedule.advance(
                self.step, self.setting("refresh"), change, layer.measurement.positions
            )
        for layer, verdict in zip(flags, verdicts, strict=True):
            self.note_failures(layer, layer.confirm(verdict))

    def reads(self, layer: Layer) -> bool:
        """Whether its gradient is needed for more than its direction."""
        return layer.name in self.masked or self.kind.reads != "nothing"

    def mask(self, layer: Layer, direction: Array, gradient: Array) -> Array:
        """Weights whose gradient the script has zeroed get no step from the others' either."""
        return direction * (gradient != 0) if layer.name in self.masked else direction

    def figures(self, layer: Layer, direction: Array, gradient: Array) -> dict[Any, Array]:
        found = self.kind.figures(layer, direction, gradient)
        return {(name, layer): e for name, e in zip(self.kind.figure_names, found, strict=True)}

    def inspect(self, sizes: Sequence[Size]) -> tuple[str | None, set[Layer]]:
        """What is not finite, and the layers whose terms suffice. It also notes the masked ones."""
        layers = [layer for layer in self.catalog.layers if layer.has_gradient]
        values, have_terms, zeroed = arrays.read_each(
            [size.value for size in sizes],
            [layer.terms_suffice() for layer in layers],
            [layer.was_zeroed() for layer in layers],
        )
        if not (culprit := first_non_finite(sizes, values)):
            self.masked.update(layer.name for layer in itertools.compress(layers, zeroed))
        return culprit, set(itertools.compress(layers, have_terms))

    def directions(self) -> Directions | None:
        """None if this step has nothing to apply."""
        culprit, with_terms = self.inspect(self.sizes())
        if culprit:
            raise NonFiniteStep(culprit)
        layers = [layer for layer in self.catalog.layers if layer.has_gradient]
        self._make_ready(layers)
        found = Directions([], {}, {}, {})
        for layer in layers:
            if layer.averages:
                has_terms = layer in with_terms
                with chainer.using_device(layer.device):
                    gradient = layer.gradient() if self.reads(layer) or not has_terms else None
                    if has_terms:
                        direction = layer.solve_terms()
                    else:
                        direction = layer.solve(gradient, self.damping(layer))
                    direction = self.mask(layer, direction, gradient)
                    found.figures.update(self.figures(layer, direction, gradient))
                if self.kind.reads == "whole":
                    found.wholes[layer] = gradient
                found.layers.append((layer, direction, 1 / self.loss_scale(layer.params[0])))
        for name, param in self.uncovered([layer for layer, *_ in found.layers]).items():
            if (gradient := arrays.gradient_of(param)) is not None:
                found.gradients[name] = param, gradient, 1 / self.loss_scale(param)
        return found

    def gather(self, terms: dict[Any, Array], whole: Callable[[], dict[Any, Array]]) -> Numbers:
        """On the host: the sums over the ranks of ``terms``, and the first rank's ``whole``."""
        both = terms | whole()
        return dict(zip(both, arrays.read(list(both.values())), strict=True))

    def apply(self) -> bool:
        """Returns whether there is a step to take. Raises NonFiniteStep with nothing changed."""
        try:
            with numpy.errstate(all="ignore"):
                if (found := self.directions()) is None:
                    return False
                ours = [n for n, (p, *_) in found.gradients.items() if self.catalog.is_ours(p)]
                for layer, *_ in found.layers:
                    found.figures.update(self.kind.input_figures(layer))
                numbers = self.gather(
                    found.figures, lambda: self.kind.survey(found, ours, self.step)
                )
                if not math.isfinite(sum(numbers.values())):
                    raise NonFiniteStep("the direction")
                with self.alone():
                    self.kind.write(found, ours, numbers, self.step)
            self.step += 1
        finally:
            self.recorder.clear()
        return True
