"""Preconditions each layer during the backward pass, and sends its direction off at once."""

from __future__ import annotations

import numpy

from chainer_ub._arrays import Array
from chainer_ub._chainer import fields
from chainer_ub.kfac.distributed.replicated import Averaged
from chainer_ub.kfac.distributed.team import Tally, Team
from chainer_ub.kfac.layer import Layer


class Overlap:
    """Holds a running exchange, for a forecast tally, and the gradients that each part awaits."""

    def __init__(self, team: Team, forecast: Tally) -> None:
        self._forecast, self._params = forecast, team.catalog.params
        self.averaged = averaged = Averaged(team, forecast)
        self._awaited = {
            name: set(map(id, part.params if isinstance(part, Layer) else [part]))
            & team.recorder.reached.keys()
            for name, part in averaged.parts.items()
        }
        self._part_of = {key: name for name, keys in self._awaited.items() for key in keys}
        self._operands = team.traffic.operands(averaged.tensors, averaged.exact)
        self._exchange = team.traffic.start_averaging(averaged.tensors, self._operands)

    def send_complete(self) -> None:
        """The parts that this rank's pass does not reach."""
        for name in [name for name, keys in self._awaited.items() if not keys]:
            self._send(name)

    def take_gradient(self, name: str, gradient: Array) -> None:
        param = self._params[name]
        if part := self._part_of.get(id(param)):
            fields.set_gradient(param, gradient, None)
            self._awaited[part].remove(id(param))
            if not self._awaited[part]:
                self._send(part)

    def _send(self, name: str) -> None:
        part = self.averaged.parts[name]
        with numpy.errstate(all="ignore"):  # The update reports a step that is not finite.
            made = self.averaged.make(name, isinstance(part, Layer) and part.terms_suffice())
        if isinstance(part, Layer):
            part.measurement.terms = None  # Or they would be probed again.
        for number, array in made.items():
            self._operands[number].array = array
        self._exchange.ready(*made)

    def foresaw(self, tally: Tally) -> bool:
        """Not if a layer turns out to be measured for the first time."""
        expected = self._forecast
        is_alike = (tally.samples, tally.layers) == (expected.samples, expected.layers)
        return is_alike and not tally.stale and tally.others.keys() == expected.others.keys()
