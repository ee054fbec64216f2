"""Cheap looks at weights, for what look-ahead cannot vouch for and for replicas that differ."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from chainer_ub._arrays import Array, module_of, read_each
from chainer_ub.collectives._ahead import spread_values

MASKED = "some weights are zero and get no gradient, as under a pruning mask"
REWRITTEN = "the script keeps writing to weights whose updates this codec holds back long"
UNLIKE_DATA = (
    "the ranks' batches differ in the same way step after step. "
    "Shuffle the data before scattering it, or insist with look_ahead=True"
)
PROBED_VALUES = 1024
STEPS_BETWEEN_CHECKS = 20
_MOST_REWRITES = 2


def fingerprint(array: Array) -> Array:
    """Two sums of its bits."""
    xp = module_of(array)
    words = xp.ascontiguousarray(array).reshape(-1).view(f"uint{8 * array.itemsize}")
    return xp.stack([words.sum(dtype="uint64"), words[::7].sum(dtype="uint64")])


def is_masked(weights: Array, gradient: Array) -> Array:
    """A coarse codec would move zeros that the script keeps by their gradient."""
    zero = spread_values(weights, PROBED_VALUES) == 0
    moved = spread_values(gradient, PROBED_VALUES) != 0
    return zero.any() & moved.any() & ~(zero & moved).any()


def _probes_of(arrays: Mapping[str, Array]) -> dict[str, bytes]:
    probes = read_each(lambda a: spread_values(a, PROBED_VALUES).astype("d"), [*arrays.values()])
    return {name: probe.tobytes() for name, probe in zip(arrays, probes, strict=True)}


class Rewrites:
    """Finds the weights that a script keeps writing to between steps, as to constrain them.

    A sparse codec holds an update back for many steps, and no constraint reaches that part.
    """

    def __init__(self) -> None:
        self._probes: dict[str, bytes] = {}
        self._counts: Counter[str] = Counter()

    def note(self, weights: Mapping[str, Array]) -> None:
        """After a step."""
        self._probes = _probes_of(weights)

    def found(self, weights: Mapping[str, Array]) -> list[str]:
        """Before the next one."""
        before, self._probes = self._probes, {}
        now = _probes_of({name: weights[name] for name in before.keys() & weights.keys()})
        self._counts.update(name for name in now if now[name] != before[name])
        return [name for name in now if self._counts[name] > _MOST_REWRITES]
