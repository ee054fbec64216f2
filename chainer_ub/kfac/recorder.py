"""Measures the layers during backward passes.

Statistics follow the gradient: passes add up as their gradients do, and are dropped when those
are cleared. So a pass that does not reach an update, such as an evaluation, leaves nothing.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import chainer
import numpy

from chainer_ub._arrays import Array
from chainer_ub.kfac import interception
from chainer_ub.kfac.arrays import Parameter, gradient_of, read
from chainer_ub.kfac.blocks.base import Call
from chainer_ub.kfac.catalog import Catalog, is_enabled
from chainer_ub.kfac.graph import Graph, watching
from chainer_ub.kfac.layer import Layer, Measurement
from chainer_ub.kfac.sampling import SampledLoss


class Listener(Protocol):
    @property
    def keeps_terms(self) -> bool: ...

    def is_due(self, layer: Layer) -> bool: ...

    def random(self, *key: int) -> numpy.random.Generator: ...

    def inputs_measured(self) -> None: ...

    def stage(self, kind: str) -> contextlib.AbstractContextManager[None]: ...


def _has_gradient(param: Parameter) -> Array:
    """Whether it has one that is not all zeros, left on the device."""
    gradient = gradient_of(param)
    with chainer.using_device(param.device):
        return gradient is not None and gradient.any()


class Recorder:
    """Fills the layers' measurements, and holds the ``samples`` and the loss scale behind them.

    It is empty after :meth:`clear`, and then adds up the passes of the thread that subscribed it.
    """

    def __init__(
        self, catalog: Catalog, listener: Listener, sampled_loss: SampledLoss | None
    ) -> None:
        self.catalog, self.listener, self.sampled_loss = catalog, listener, sampled_loss
        self.clear()
        self._is_sampling = False
        self._is_unseen = False
        interception.subscribe(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        interception.subscribe(self)

    def clear(self) -> None:
        self.samples = 0
        self.loss_scale = 1.0
        self.reached: dict[int, Parameter] = {}
        self.depths: dict[int, int] = {}
        """By the same ids. The deeper, the sooner a pass completes the gradient."""
        self._batch = self._fallback_batch = 0
        self._needs_sampling = False
        for layer in self.catalog.layers:
            layer.measurement = Measurement()

    @property
    def batch(self) -> int:
        """The samples of the latest pass, which are known as it starts."""
        return self._batch or self._fallback_batch

    @property
    def output_weight(self) -> float:
        """What turns the recorded sums for G into those of per-sample gradients.

        The passes' losses are taken to add up to a mean over all their samples.
        """
        return 1.0 if self.sampled_loss else float(self.samples) ** 2

    def is_interested(self) -> bool:
        """False once another optimizer has been set up on the model."""
        return any(map(self.catalog.is_ours, self.catalog.params.values()))

    @contextlib.contextmanager
    def unseen(self) -> Iterator[None]:
        """Encloses a pass whose gradients the script cannot mask, as the step follows at once."""
        self._is_unseen = True
        try:
            yield
        finally:
            self._is_unseen = False

    def _drop_cleared(self) -> None:
        layers = self.catalog.layers if self.reached else ()
        params = self.reached | {id(param): param for layer in layers for param in layer.params}
        is_set = dict(zip(params, read(list(map(_has_gradient, params.values()))), strict=True))
        if not any(map(is_set.get, self.reached)):
            self.clear()
        for layer in layers:
            if not any(is_set[id(param)] for param in layer.params):
                layer.measurement = Measurement()

    @contextlib.contextmanager
    def observe(self, graph: Graph, loss_scale: float | None, is_nested: bool) -> Iterator[None]:
        if not is_nested:
            self.catalog.scan()
            self._drop_cleared()
            self._batch = self._fallback_batch = 0
            self._needs_sampling = False
            self._pass_scale, self._leading_axis = float(loss_scale or 1), graph.leading_axis
        reached = [p for p in self.catalog.params.values() if p.node in graph.leaves]
        if any(map(is_enabled, reached)):
            self.reached.update({id(param): param for param in reached})
            self.depths.update({id(param): graph.leaves[param.node] for param in reached})
            self.loss_scale, self._fallback_batch = self._pass_scale, self._leading_axis or 1
        uses = self._find_uses(graph)
        self.listener.inputs_measured()
        with watching(list(uses), self._receiver(uses)):
            yield
        if not is_nested:
            self._batch = self.batch
            self.samples += self._batch
            if self._needs_sampling:
                self._sample()
            for layer in self.catalog.layers if reached and not self._is_unseen else ():
                layer.measurement.nonzeros = layer.count_nonzeros()

    def _find_uses(self, graph: Graph) -> dict[Any, list[tuple[Layer, Call]]]:
        uses: dict[Any, list[tuple[Layer, Call]]] = {}
        batches: collections.Counter[int] = collections.Counter()
        for layer in self.catalog.layers:
            found = graph.calls(layer.params)
            calls = [call for call in found if layer.block.accepts(call)]
            for call in calls:
                is_due = self.listener.is_due(layer)
                if is_due or self.listener.keeps_terms:
                    uses.setdefault(call.node, []).append((layer, call))
                if is_due and not self._is_sampling:
                    self._needs_sampling = self.sampled_loss is not None
                    # The update reports a step that is not finite.
                    with numpy.errstate(all="ignore"), self.listener.stage("factors"):
                        layer.measure_inputs(call)
            if calls:
                batches[max(call.samples for call in calls)] += 1
        if batches and not self._batch:  # Some layers see tokens or a table, so they vote.
            self._batch = min(batches, key=lambda size: (-batches[size], size))
        return uses

    def _receiver(self, uses: dict[Any, list[tuple[Layer, Call]]]) -> Callable[[Any, Array], None]:
        measures = self._is_sampling or self.sampled_loss is None
        weight = ((self._batch if self._is_sampling else 1) / self._pass_scale) ** 2

        def receive(function: Any, gy: Array) -> None:
            for layer, call in uses[function]:
                if measures and self.listener.is_due(layer):
                    with numpy.errstate(all="ignore"), self.listener.stage("factors"):
                        layer.measure_outputs(call, gy, weight)
                if self.listener.keeps_terms and not self._is_sampling:
                    layer.keep_term(call, gy)

        return receive

    def _sample(self) -> None:
        assert self.sampled_loss is not None
        model = self.catalog.model
        with chainer.force_backprop_mode(), chainer.using_device(model.device):
            loss = self.sampled_loss(model, self.listener.random(self.samples))
        if not isinstance(loss, chainer.Variable) or loss.shape != () or loss.creator is None:
            raise TypeError(
                "the fisher callback must return a scalar Variable computed from the model's "
                f"last output, but it returned {loss!r:.80}"
            )
        self._is_sampling = True
        try:
            interception.backward_for(self, loss, self._pass_scale)
        finally:
            self._is_sampling = False
