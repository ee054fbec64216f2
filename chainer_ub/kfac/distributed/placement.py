"""Picks a placement by counting bytes and multiplications, so that a run can be repeated."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy

from chainer_ub.codecs._floats import BFloat16, Exact, Float16
from chainer_ub.collectives._operands import VERBATIM
from chainer_ub.collectives._reducer import GENTLE
from chainer_ub.kfac.distributed import ownership
from chainer_ub.kfac.distributed.relays import busiest_by_relays, busiest_by_trees
from chainer_ub.kfac.distributed.traffic import Quantity, TrafficOptions
from chainer_ub.kfac.layer import Layer

_MULTIPLICATIONS_PER_BYTE = 32  # What a core does while a 10 Gb/s link carries one.


def is_replicated(
    layers: Sequence[Layer],
    ranks: int,
    refresh: int | str,
    chosen: TrafficOptions,
    solving: float,
) -> bool:
    """If so, a rank does ``solving`` multiplications."""
    if chosen.placement != "auto" or ranks == 1:
        return chosen.placement == "replicated"
    codec = chosen.exchange.codec or VERBATIM

    def size(layer: Layer, quantity: Quantity, count: int) -> int:
        used = chosen.codec_for(quantity, layer.name, count, layer.dtype)
        return used.max_bytes(count) if used else count * layer.dtype.itemsize

    gradients, directions, solves, inverses = numpy.zeros((4, ranks))
    exchanged = 0.0
    for layer, shares in ownership.plan(layers, ranks, refresh).items():
        count = math.prod(layer.block.matrix_shape)
        for owner, _ in shares:
            gradients[owner] += size(layer, Quantity.GRADIENT, count)
            directions[owner] += size(layer, Quantity.DIRECTION, count) / len(shares)
            solves[owner] += layer.solve_cost / len(shares)
        inverses[shares[0].rank] += size(layer, Quantity.INVERSE, layer.solver_size)
        used = chosen.exchange.codec_for(layer.name, (count,), codec)
        used = GENTLE if used.needs_look_ahead else used
        exchanged += count * layer.dtype.itemsize if used is VERBATIM else used.max_bytes((count,))
    to_owners = busiest_by_trees(gradients) + busiest_by_trees(directions)
    to_all = 2 * (ranks - 1) / ranks * exchanged
    sharing = min(busiest_by_trees(inverses), busiest_by_relays(inverses))
    to_all += sharing / ownership.interval_of(refresh)
    if not isinstance(codec, Exact | Float16 | BFloat16) and codec is not VERBATIM:
        return to_all < to_owners  # Whoever picks such a codec is short of bytes.
    more_work = (solving - solves.max()) / _MULTIPLICATIONS_PER_BYTE
    return bool(to_all + more_work < to_owners)
