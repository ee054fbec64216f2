"""Adaptive damping: compares a step's effect on its own batch with what the curvature foresaw."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import chainer
import numpy

from chainer_ub._seeding import seeded
from chainer_ub.kfac import arrays, schedule
from chainer_ub.kfac.preconditioner import Preconditioner
from chainer_ub.optimizers._running_statistics import RunningStatistics


class Trial:
    def __init__(self, preconditioner: Preconditioner, forward: Callable[[], Any]) -> None:
        self._preconditioner, self._forward = preconditioner, forward
        self._model = preconditioner.catalog.model
        self._seed = int(numpy.random.randint(2**31))  # Both passes get the same dropout.

    def forward(self) -> Any:
        with seeded(self._model.device, self._seed):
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
        with reporter, seeded(self._model.device, self._seed), chainer.no_backprop_mode():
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
