"""What look-ahead learns from a few values of the gradients, which the ranks average exactly."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy

from chainer_ub._arrays import Array, module_on, to_host, using
from chainer_ub.collectives._ahead import spread_values
from chainer_ub.collectives._operands import VERBATIM, Gradient
from chainer_ub.collectives._tensors import Tensor

VALUES = 64
WITNESSES = 8  # So many of the largest parameters are sampled, whatever their rules.
_WINDOW = 40  # Steps.
# Later on the local weights have come apart, which adds a departure of its own.
_MOST_AT_FIRST, _MOST_LATER = 0.2, 0.4


class Sample:
    """One step's values, with a row for each name.

    It is *filled* by :meth:`take`, *sealed*, *averaged* as an operand of an exchange, and *read*.
    A sealed row ends with the products of its values with themselves and with the last step's.
    """

    def __init__(self, names: Sequence[str], device: int | None) -> None:
        self.names, self._device = list(names), device
        self._rows = {name: row for row, name in enumerate(names)}
        self.tensor = Tensor("the gradients' sample", (len(names), VALUES + 2), "f")
        self.operand = Gradient(VERBATIM, "float32", None)
        with using(device):
            self.operand.array = module_on(device).zeros(self.tensor.shape, "float32")
        self.own: Array = None

    def take(self, name: str, gradient: Array) -> None:
        if name in self._rows:
            values = spread_values(gradient, VALUES)
            self.operand.array[self._rows[name], : len(values)] = values

    def seal(self, last: Array | None) -> None:
        """``last`` is the step before's ``own``: this rank's values, as they were then."""
        rows = self.operand.array
        with using(self._device), numpy.errstate(all="ignore"):
            own = self.own = rows[:, :VALUES].copy()
            rows[:, -2] = (own * own).sum(axis=1)
            if last is not None:
                rows[:, -1] = (own * module_on(self._device).asarray(last)).sum(axis=1)

    def read(self) -> tuple[Array, Array, Array]:
        """On the host: the mean gradient's values, and the ranks' means of the two products."""
        rows = to_host(self.operand.array).astype("float64")
        return rows[:, :VALUES], rows[:, -2], rows[:, -1]


class Gains:
    """Keeps the step size of Adam and its kin, by a factor for each parameter's step.

    Such a rule divides by the RMS of the gradients that it sees. One rank's are noisier than their
    mean, so on p ranks the mean step would shrink by up to √p. The factor is the ratio of the RMS.

    Attributes:
        squares: For each parameter, running sums for the mean gradient and for a rank's own.
    """

    def __init__(self, ranks: int) -> None:
        self.squares: dict[str, list[float]] = {}
        self._most = math.sqrt(ranks)

    def of(self, name: str) -> float:
        of_mean, of_own = self.squares.get(name, (0, 0))
        return min(self._most, max(1, math.sqrt(of_own / of_mean))) if of_mean > 0 else 1

    def learn(self, name: str, of_mean: float, of_own: float, decay: float, step: int) -> None:
        """From the sums of squares at a rule's step, counted from one, and its rate of decay."""
        if math.isfinite(of_mean + of_own):
            # Earlier steps, as of a warm-up, showed the rule the mean gradient itself.
            earlier = step - 1 if decay == 1 else (1 - decay ** (step - 1)) / (1 - decay)
            old = self.squares.get(name, [earlier * of_mean] * 2)
            self.squares[name] = [decay * old[0] + of_mean, decay * old[1] + of_own]


class Likeness:
    """Finds out whether the ranks draw their batches from like data.

    If not, a rank's gradient departs from the mean in the same direction step after step, and its
    local weights run off toward its own data. All ranks come to the same verdict.

    Attributes:
        lost: Over a window of steps, such departures were too large a share of the gradients.
    """

    def __init__(self, state: Mapping[str, Any] = {}) -> None:
        self.lost, self._steps, self._shares = False, 0, 0.0
        self._names: list[str] = []
        self._own: Array | None = None
        self._mean: Array = None
        self._squares: Array = None
        vars(self).update(state)

    def last_values(self, sample: Sample) -> Array | None:
        return self._own if sample.names == self._names else None

    def learn(self, sample: Sample, mean: Array, squares: Array, lagged: Array) -> None:
        if self.last_values(sample) is not None:
            with numpy.errstate(all="ignore"):
                departure = lagged - (mean * self._mean).sum(axis=1)
                shares = departure / numpy.sqrt(squares * self._squares)
            if len(shares := shares[numpy.isfinite(shares)]):
                self._count(float(shares.mean()))
        self._names, self._own, self._mean, self._squares = sample.names, sample.own, mean, squares

    def _count(self, share: float) -> None:
        self._steps, self._shares = self._steps + 1, self._shares + share
        if self._steps % _WINDOW == 0:
            most = _MOST_AT_FIRST if self._steps == _WINDOW else _MOST_LATER
            self.lost, self._shares = self._shares / _WINDOW > most, 0.0

    def state(self) -> dict[str, Any]:
        return dict(vars(self))
