"""Spreads an owner's large arrays over all ranks, so that its link does not hold the others up.

A tree takes the whole array through the owner's link several times, while most links are idle.
With relays, it passes that link once, in slices. Each slice has another rank as its tree's root.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy

from chainer_ub._arrays import Array
from chainer_ub.collectives._owned import FAN_OUT, OwnedArray, OwnedCollectives, Place
from chainer_ub.kfac.distributed.assignment import Share, even_slices

_LEAST_SLICE = 2**15


def busiest_by_trees(owned: numpy.ndarray) -> float:
    """The bytes that hold up a V collective, given each owner's: a mean rank's, or a tree's."""
    ranks = len(owned)
    levels = math.ceil(math.log(ranks, FAN_OUT + 1))
    return float(
        max(owned.sum() * (ranks - 1) / ranks, owned.max() * min(FAN_OUT, ranks - 1) * levels)
    )


def busiest_by_relays(owned: numpy.ndarray) -> float:
    return float((owned.sum() + owned.max()) * (len(owned) - 1) / len(owned))


def relays_for(arrays: Sequence[tuple[int, int]], ranks: int) -> list[list[Share]]:
    """The roots of the slices of each array, which is given as its owner and its size."""
    owned, turns = numpy.zeros(ranks), itertools.cycle(range(ranks))
    for owner, size in arrays:
        owned[owner] += size
    most = ranks if ranks > 2 and busiest_by_relays(owned) < busiest_by_trees(owned) else 1
    shares = []
    for owner, size in arrays:
        cuts = even_slices(size, min(most, 1 + size // _LEAST_SLICE))
        shares.append([Share(next(turns) if len(cuts) > 1 else owner, cut) for cut in cuts])
    return shares


class Handover(NamedTuple):
    """An array that goes from the entry's owner to one other rank."""

    entry: OwnedArray
    values: Array
    receiver: int


class Handovers(OwnedCollectives):
    """An AllGatherV whose trees are single edges."""

    def run(self, handovers: Sequence[Handover], seed: int) -> None:
        """A collective."""
        if handovers:
            entries, arrays, self._receivers = zip(*handovers, strict=True)
            self.all_gather(entries, arrays, seed)

    def _height(self, entries: Sequence[OwnedArray]) -> int:
        return 1

    def _pieces(self, entries: Sequence[OwnedArray], arrays: Sequence[Array]) -> Iterator[Any]:
        for entry, array, receiver in zip(entries, arrays, self._receivers, strict=True):
            ends = {entry.owner: Place(0, None, [receiver]), receiver: Place(1, entry.owner, [])}
            if place := ends.get(self.group.rank):
                yield from (e._replace(place=place) for e in super()._pieces([entry], [array]))
