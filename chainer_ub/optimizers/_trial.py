"""Adaptive damping: compares a step's effect on its own batch with what the curvature foresaw."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import chainer
import numpy

from chainer_ub.kfac import arrays, schedule
from chainer_ub.kfac.preconditioner import Preconditioner
from chainer_ub.optimizers._running_statistics import RunningStatistics


@contextlib.contextmanager
def _seeded(device: Any, seed: int) -> Iterator[None]:
    """Gives both forward passes the same dropout."""
    with contextlib.ExitStack() as stack:
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        numpy.random.seed(seed)
        if device.xp is not numpy:
            random = device.xp.random
            stack.enter_context(chainer.using_device(device))
            stack.callback(random.set_random_state, random.get_random_state())
            random.set_random_state(random.RandomState(seed))
        yield


class Trial:
    def __init__(self, preconditioner: Preconditioner, forward: Callable[[], Any]) -> None:
        self._preconditioner, self._forward = preconditioner, forward
        self._model = preconditioner.catalog.model
        self._seed = int(numpy.random.randint(2**31))

    def forward(self) -> Any:
        with _seeded(self._model.device, self._seed):
            loss = self._forward()
        self._loss = float(loss.array)
        return loss

    def before_step(self) -> None:
        preconditioner = self._preconditioner
        self._samples = preconditioner.recorder.samples
        self._before = [
            (p, arrays.value_of(p).copy(), arrays.gradient_of(p), preconditioner.loss_scale(p))
            for p in preconditioner.catalog.trained().values()
        ]

    def _loss_now(self) -> float:
        statistics = RunningStatistics(self._model)
        reporter = chainer.Reporter()  # The trainer's must not see this pass.
        reporter.report = lambda values, observer=None: None
        with reporter, _seeded(self._model.device, self._seed), chainer.no_backprop_mode():
            loss = float(self._forward().array)
        statistics.put_back()
        return loss

    def after_step(self) -> None:
        preconditioner, steps, slope, curvature = self._preconditioner, {}, 0.0, 0.0
        for param, before, gradient, scale in self._before:
            with chainer.using_device(param.device):
                steps[id(param)] = step = arrays.value_of(param) - before
            slope += 0 if gradient is None else float(arrays.dot(gradient, step)) / scale
        for layer in preconditioner.catalog.layers:
            if layer.averages and preconditioner.owners(layer)[0] == preconditioner.rank:
                with chainer.using_device(layer.device):
                    step = layer.join([steps[id(param)] for param in layer.params])
                    curvature += layer.curvature_along(step, preconditioner.damping(layer))
        weight = float(self._samples)
        change, slope, weight, curvature = preconditioner.total(
            [weight * (self._loss_now() - self._loss), weight * slope, weight, curvature]
        )
        if weight:
            preconditioner.damping_multiplier = schedule.adapted(
                preconditioner.damping_multiplier, change / weight, slope / weight + curvature / 2
            )
