"""Look-ahead's arithmetic: a rank trains at the shared weights plus its own unsent update."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy

from chainer_ub._arrays import Array, device_of, module_of
from chainer_ub.collectives._inputs import is_plain
from chainer_ub.collectives._layout import Bucket
from chainer_ub.collectives._operands import Update
from chainer_ub.collectives._reducer import Reducer
from chainer_ub.collectives._routes import ranks_summed

_PROBED_VALUES = 64
_FEW_RANKS = 4  # A sum's residual does no harm up to here, and scaling it costs two passes.


def spread_values(array: Array, count: int) -> Array:
    """At most so many, from all over it. The stride is odd, so that it meets every column."""
    flat = array.reshape(-1)
    return flat[:: len(flat) // count | 1][:count]


def sums_in(reducer: Reducer, buckets: Sequence[Bucket]) -> dict[int, list[tuple[int, int, int]]]:
    """``Ahead.sums`` after an exchange, for any number of one of its tensors."""
    sums = defaultdict(list)
    summed = ranks_summed(reducer.group.rank, reducer.hosts, reducer.options.exchange)
    for owner, ranks in enumerate(summed):
        for bucket in buckets if ranks > _FEW_RANKS else ():
            for piece in bucket[owner]:
                sums[piece.tensor].append((piece.start, piece.stop, ranks))
    return sums


class Ahead:
    """One array's local weights. They are only ever worked out, so writes to the shared ones hold.

    The unsent update is the exchange's residual. The local weights are *stale* until
    :meth:`local` has worked them out, and *fresh* until :meth:`forget`, or until the shared
    weights are seen to change. While an exchange in the background uses the residual, they are
    *held*: they come from a copy of it. An update is best added to the residual itself.

    Attributes:
        sums: Where the residual is that of a sum over many ranks: (start, stop, how many). A rank
            looks ahead by its share of that only, since the whole would lead it far astray.
        held: That copy, with the shares taken.
    """

    def __init__(self) -> None:
        self.sums: Sequence[Sequence[int]] = ()
        self.held: Array | None = None
        self._local: Array = None
        self._source: tuple[int, bytes] | None = None  # Of fresh weights: the array, and a probe.

    def forget(self) -> None:
        self._source = None

    def offset(self, unsent: Array) -> Array:
        """The local weights less the shared ones, as a new array."""
        offset = unsent.copy()
        for start, stop, ranks in self.sums:
            offset.reshape(-1)[start:stop] /= ranks
        return offset

    def local(self, shared: Array, unsent: Array) -> Array:
        """Contiguous. On a GPU, where a probe would wait for the device, call :meth:`forget`."""
        xp, local = module_of(shared), self._local
        probe = spread_values(shared, _PROBED_VALUES).tobytes() if xp is numpy else b""
        if self._source == (id(shared), probe):
            return local
        place = shared.shape, shared.dtype, device_of([shared])
        if local is None or (local.shape, local.dtype, device_of([local])) != place:
            local = self._local = xp.empty(shared.shape, shared.dtype)
        if self.held is not None:
            xp.add(shared, self.held, out=local, casting="same_kind")
        else:
            xp.add(shared, unsent, out=local, casting="same_kind")
            for start, stop, ranks in self.sums:
                span = slice(start, stop)
                local.reshape(-1)[span] = (
                    shared.reshape(-1)[span] + unsent.reshape(-1)[span] / ranks
                )
        self._source = id(shared), probe
        return local

    def hand_over(self, operand: Update, shared: Array, background: bool) -> Array | None:
        """Says where the mean update goes. Returns that array, unless it is the shared weights."""
        self.forget()
        if background:
            self.held = self.offset(operand.residual)
        elif shared.dtype == "float32" and is_plain(shared):
            operand.total = shared
            return None
        operand.total = module_of(shared).zeros(shared.shape, "float32")
        return operand.total

    def add(self, total: Array, shared: Array, unsent: Array) -> None:
        """What :meth:`hand_over` returned, once the exchange has ended."""
        precise = shared + total
        shared[...] = precise
        if shared.dtype == "float16":  # What rounding drops is sent again.
            unsent += precise - shared
        self.held = None
        self.forget()
