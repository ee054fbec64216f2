"""How factors, gradients and directions travel between the ranks."""

from __future__ import annotations

import dataclasses
import enum
import functools
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from chainer_ub import codecs
from chainer_ub._arrays import Array
from chainer_ub.codecs._floats import BFloat16, Exact, Float16
from chainer_ub.collectives._background import BackgroundJob
from chainer_ub.collectives._group import Group
from chainer_ub.collectives._operands import VERBATIM, Gradient
from chainer_ub.collectives._options import Options
from chainer_ub.collectives._owned import OwnedArray, OwnedCollectives
from chainer_ub.collectives._pipeline import Exchange, Stats
from chainer_ub.collectives._reducer import Reducer
from chainer_ub.collectives._tensors import Tensor
from chainer_ub.collectives._transport import transport_for
from chainer_ub.kfac.distributed.assignment import Share
from chainer_ub.kfac.distributed.relays import Handover, Handovers, relays_for

_HALF, _BYTE = codecs.get("fp16"), codecs.get("int8")


class Quantity(enum.Enum):
    FACTOR = enum.auto()
    GRADIENT = enum.auto()
    DIRECTION = enum.auto()
    INVERSE = enum.auto()


class Parcel(NamedTuple):
    quantity: Quantity
    name: str
    owner: int
    values: Array
    """Flat, and written to in place."""


Parcels = dict[tuple[Any, ...], Parcel]


class Load(NamedTuple):
    """Parcels that are ready to go: nothing is left that could fail before the first message."""

    segments: list[OwnedArray]
    arrays: list[Array]
    seed: int
    handovers: list[Handover]
    """Between the owners and their relays."""


class TrafficOptions(NamedTuple):
    """What the user chose. ``exchange`` is the communicator's, with K-FAC's own choices in it."""

    exchange: Options
    overlap: bool = True
    placement: str = "auto"

    def codec_for(
        self, quantity: Quantity, name: str, size: int, dtype: Any
    ) -> codecs.Codec | None:
        """For the messages to and from owners, which have no residuals.

        Inverses magnify errors, so nothing is coarser than this, whatever was asked for.
        """
        asked = self.exchange.codec_for(name, (size,), self.exchange.codec or VERBATIM)
        if asked is VERBATIM or dtype != "float32" or quantity is Quantity.INVERSE:
            return None
        is_coarse = quantity is Quantity.DIRECTION and not isinstance(asked, Float16 | BFloat16)
        return _BYTE if is_coarse else _HALF


def adapted(options: Options, half_precision: bool, ranks_per_host: int | None) -> Options:
    """A communicator's options as K-FAC's exchange takes them."""
    is_exact = options.codec is None or isinstance(options.codec, Exact)
    return dataclasses.replace(
        options,
        codec=_HALF if half_precision and is_exact else options.codec,
        ranks_per_host=ranks_per_host or options.ranks_per_host,
        adagrad=False,
    )


class Traffic:
    """Holds the collectives, once ``use_device`` has chosen them, and the latest background job.

    Its ``reducer`` has the residuals of what goes by the ordinary exchange. One that runs beside
    the backward pass is under way from ``start_averaging`` until ``conclude``.
    """

    has_triangles = True

    def __init__(self, group: Group, chosen: TrafficOptions) -> None:
        self.group, self.chosen, self.reducer = group, chosen, Reducer(group, chosen.exchange)
        self._stats = Stats()
        self._job: BackgroundJob | None = None
        self._under_way: Exchange | None = None

    def use_device(self, device: int | None) -> None:
        """A collective."""
        transport = transport_for(self.group, device)
        self.collectives = OwnedCollectives(self.group, transport, self.reducer.hosts)
        self._handovers = Handovers(self.group, transport, self.reducer.hosts)
        self.reducer.device = device

    def load(self, parcels: Parcels, seed: int, may_relay: bool = False) -> Load:
        """They will travel after the work that is queued now."""
        transport, load = self.collectives.transport, Load([], [], seed, [])
        sizes = [(parcel.owner, parcel.values.size) for parcel in parcels.values()]
        whole = [[Share(owner, slice(None))] for owner, _ in sizes]
        roots = relays_for(sizes, self.group.size) if may_relay else whole
        for (quantity, name, owner, values), shares in zip(parcels.values(), roots, strict=True):
            codec = self.chosen.codec_for(quantity, name, values.size, values.dtype)
            for root, cut in shares:
                part = values[cut]
                entry = OwnedArray(
                    root, part.size, part.dtype, codec if self.group.size > 1 else None
                )
                load.segments.append(entry)
                load.arrays.append(part)
                if root != owner:
                    sender, receiver = (
                        (root, owner) if quantity is Quantity.FACTOR else (owner, root)
                    )
                    load.handovers.append(Handover(entry._replace(owner=sender), part, receiver))
        transport.follow(transport.mark())
        return load

    def _wait_for(self, work: Callable[..., None], *arguments: Any) -> None:
        start = time.perf_counter()
        work(*arguments)
        self._stats.seconds += time.perf_counter() - start

    def _sum(self, load: Load) -> None:
        self.collectives.reduce_scatter(load.segments, load.arrays, load.seed)
        self._handovers.run(load.handovers, load.seed)

    def sum_to_owners(self, load: Load) -> None:
        self._wait_for(self._sum, load)

    def share_from_owners(self, load: Load) -> None:
        self._wait_for(self._handovers.run, load.handovers, load.seed)
        self._wait_for(self.collectives.all_gather, load.segments, load.arrays, load.seed)

    def operands(self, tensors: Sequence[Tensor], exact: Collection[str]) -> list[Gradient]:
        """For the ordinary exchange. The tensors of these names go exactly."""
        make = functools.partial(self.reducer.gradients, gentle=True)
        return [make([tensor], stateless=tensor.name in exact)[0] for tensor in tensors]

    def average(
        self, tensors: Sequence[Tensor], arrays: Sequence[Array], exact: Collection[str]
    ) -> None:
        """In place, by the ordinary exchange."""
        coded = [a for tensor, a in zip(tensors, arrays, strict=True) if tensor.name not in exact]
        self.reducer.decide(coded, look_ahead=False)
        with self.group.agreement("make room for residuals"):
            operands = self.operands(tensors, exact)
            for operand, array in zip(operands, arrays, strict=True):
                operand.array = array
        exchange = self.reducer.exchange(tensors, operands)
        exchange.all_ready()
        self._stats.add(exchange.conclude())

    def start_averaging(self, tensors: Sequence[Tensor], operands: Sequence[Gradient]) -> Exchange:
        """Beside the caller, who tells the exchange of each array."""
        self._under_way = self.reducer.exchange(tensors, operands)
        self._under_way.start()
        return self._under_way

    def conclude(self) -> None:
        """As ``finish``, and a collective if an exchange is under way."""
        exchange, self._under_way = self._under_way, None
        if exchange:
            self._stats.add(exchange.conclude())
        self.finish()

    def give_up(self, error: Exception, seconds: float) -> bool:
        """Fails the exchange under way. Returns whether it has ended, which takes all ranks."""
        if self._under_way:
            self._under_way.fail(error)
        return self._under_way is None or self._under_way.has_ended(seconds)

    def forget_exchange(self) -> None:
        """And all residuals with it."""
        self._under_way = None
        self.reducer.start_anew(self.reducer.steps)

    def start_summing(self, load: Load) -> None:
        """As ``sum_to_owners``, beside the caller, until ``finish``."""
        self._job = self.group.start_background(functools.partial(self._sum, load))

    def finish(self) -> None:
        self._wait_for(self.group.finish_background, self._job)

    def take_stats(self) -> Stats:
        stats, self._stats = self._stats, Stats()
        for each in (self.collectives, self._handovers) if hasattr(self, "collectives") else ():
            stats.add(each.stats)
            each.stats = Stats()
        return stats
