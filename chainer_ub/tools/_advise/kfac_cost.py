"""What a step of distributed K-FAC should take, from the times of its parts in one process."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy

from chainer_ub._arrays import Array
from chainer_ub.collectives._cost import Coding, Link
from chainer_ub.collectives._options import Options
from chainer_ub.collectives._owned import tree
from chainer_ub.kfac.distributed import ownership
from chainer_ub.kfac.distributed.assignment import plain_shares
from chainer_ub.kfac.distributed.relays import relays_for
from chainer_ub.kfac.distributed.traffic import Quantity, TrafficOptions
from chainer_ub.kfac.layer import Layer
from chainer_ub.tools._advise.volume import agreement_seconds

STAGES = "passes", "factors", "reduce", "factorize", "solve", "gather", "rest"
_AGREEMENTS = 6


class Timings(NamedTuple):
    """Seconds in a step that refreshes the curvature. Any other step has no factors' work."""

    forward: float
    backward: float
    factors: float
    """Measuring and packing them."""
    factorize: dict[str, float]
    """By layer: unpacking, averaging and inverting."""
    solve: dict[str, float]
    rest: dict[str, float]
    """By placement."""
    solve_own: dict[str, float]
    """On a rank's own gradient, which a small batch makes cheap."""
    unpack: float
    """All layers' inverses, as they come from their owners."""


class Model(NamedTuple):
    layers: Sequence[Layer]
    others: Sequence[tuple[str, int, Any]]
    """The name, size and type to compute in of each parameter that no layer covers."""
    refresh: int
    timings: Timings


class Step(NamedTuple):
    """The mean of a refresh and of the steps up to the next."""

    stages: dict[str, float]
    sent_bytes: float
    """By a rank, as the mean of all."""


class Averaging(NamedTuple):
    """The replicated placement's ordinary exchange."""

    after: float
    """Its seconds, if it starts once all is solved."""
    overlapped: float | None
    """What it adds to the passes and the solves, if it can start during the backward pass."""
    sent_bytes: float


class _Parcel(NamedTuple):
    quantity: Quantity
    name: str
    owner: int
    size: int
    dtype: Any


class _Message(NamedTuple):
    owner: int
    size: int
    encode: float
    decode: float
    handling: float


@functools.lru_cache(maxsize=4)
def _edges(ranks: int, ranks_per_host: int) -> Array:
    """Of rank 0's tree, as (depth, end, crossing, host, seat). Other owners' trees are it, rolled.

    The ends are the child's and the parent's. Crossing 0 counts all edges, 1 those between hosts.
    """
    starts = range(0, ranks, ranks_per_host)
    places = tree(tuple(tuple(range(at, at + ranks_per_host)) for at in starts), 0)
    counts = numpy.zeros((max(place.depth for place in places.values()), 2, 2, ranks))
    for rank, (depth, parent, _) in places.items():
        if parent is not None:
            crosses = rank // ranks_per_host != parent // ranks_per_host
            counts[depth - 1, [0, 1], : 1 + crosses, [rank, parent]] += 1
    return counts.reshape(*counts.shape[:3], -1, ranks_per_host)


class _Collective:
    """A ReduceScatterV or an AllGatherV: a round for each level of the owners' trees."""

    def __init__(self, messages: Sequence[_Message], ranks: int, link: Link, gathers: bool) -> None:
        edges, by_owner = _edges(ranks, link.ranks_per_host), numpy.zeros((ranks, 4))
        for owner, *costs in messages:
            by_owner[owner] += costs
        # Rolling the tree to every owner and adding up is a circular convolution.
        owned = numpy.fft.rfft2(by_owner.T.reshape(4, 1, 1, 1, *edges.shape[3:]))
        size, encode, decode, handling = numpy.fft.irfft2(
            owned * numpy.fft.rfft2(edges), edges.shape[3:]
        )
        moving = size[:, :, 0].sum(axis=1) / 2 * link.cpu_seconds_per_byte
        moving += handling[:, :, 0].sum(axis=1) / 2
        if gathers:  # Owners code once, and everybody decodes at the end.
            self._coding = by_owner[:, 1].max() + by_owner[:, 2].sum()
        else:
            self._coding = (encode[:, 0, 0] + decode[:, 1, 0]).max(axis=(1, 2)).sum()
        self._moving = moving.max(axis=(1, 2))
        self._wire = size[:, :, 1].sum(axis=3).max(axis=(1, 2)) * link.seconds_per_byte
        self._link = link
        self.cpu_seconds = float(self._coding + self._moving.sum())
        self.sent_bytes = by_owner[:, 0].sum() * (ranks - 1) / ranks

    def seconds(self, rested: float) -> float:
        """After the link has been idle for so long, and for the time of the coding."""
        head_start = min(rested + self._coding, self._link.burst * self._link.seconds_per_byte)
        travel = max(self._moving.sum(), numpy.maximum(self._moving, self._wire).sum() - head_start)
        return float(self._coding + travel + len(self._wire) * self._link.latency)


class _Relayed(_Collective):
    """The same for slices, which also go between their owners and the roots of their trees."""

    def __init__(
        self, slices: Sequence[tuple[int, _Message]], ranks: int, link: Link, gathers: bool
    ) -> None:
        super().__init__([message for _, message in slices], ranks, link, gathers)
        work, crossing = numpy.zeros(ranks), numpy.zeros((2, ranks // link.ranks_per_host))
        for owner, (root, size, encode, decode, handling) in slices:
            if root != owner:
                ends = [owner, root] if gathers else [root, owner]
                work[ends] += (size * link.cpu_seconds_per_byte + handling) / 2
                work[ends] += encode + decode, decode
                hosts = [end // link.ranks_per_host for end in ends]
                crossing[[0, 1], hosts] += size * (hosts[0] != hosts[1])
                self.sent_bytes += size / ranks
        if work.any():
            self._moving = numpy.append(self._moving, work.max())
            self._wire = numpy.append(self._wire, crossing.max() * link.seconds_per_byte)
            self.cpu_seconds += work.max()


class _Network(NamedTuple):
    """``options`` are the communicator's. ``codings`` has ``exact``, ``fp16`` and ``int8``."""

    ranks: int
    link: Link
    options: Options
    codings: Mapping[str, Coding]
    may_relay: bool

    def collective(self, parcels: Sequence[_Parcel], gathers: bool = False) -> _Collective:
        if not self.may_relay:
            messages = [self._message(parcel, parcel.owner, parcel.size) for parcel in parcels]
            return _Collective(messages, self.ranks, self.link, gathers)
        roots = relays_for([(parcel.owner, parcel.size) for parcel in parcels], self.ranks)
        slices = [
            (parcel.owner, self._message(parcel, root, cut.stop - cut.start))
            for parcel, shares in zip(parcels, roots, strict=True)
            for root, cut in shares
        ]
        return _Relayed(slices, self.ranks, self.link, gathers)

    def _message(self, parcel: _Parcel, root: int, count: int) -> _Message:
        quantity, name, _, size, dtype = parcel
        raw, chosen = count * numpy.dtype(dtype).itemsize, TrafficOptions(self.options)
        codec: Any = chosen.codec_for(quantity, name, size, dtype) if self.ranks > 1 else None
        _, encode, decode, handling = self.codings[codec.name if codec else "exact"]
        if codec is None:  # It travels from its own memory, and what is shared arrives in place.
            encode, decode = 0, decode * (quantity in (Quantity.FACTOR, Quantity.GRADIENT))
        coded = codec.max_bytes(count) if codec else raw
        return _Message(root, coded, encode * raw, decode * raw, handling)


def predict(
    model: Model,
    ranks: int,
    link: Link,
    options: Options,
    codings: Mapping[str, Coding],
    exchange: Averaging | None = None,
) -> Step:
    """With an ``exchange``, it is for the replicated placement."""
    timings, network = model.timings, _Network(ranks, link, options, codings, bool(exchange))
    inputs, outputs, gradients, directions = [], [], [], []
    solving, factorizing = numpy.zeros((2, ranks))
    for layer, shares in ownership.plan(model.layers, ranks, model.refresh, bool(exchange)).items():
        groups, height, columns = layer.block.matrix_shape
        sizes = [shape.packed_size(triangles=True) for shape in layer.shapes]
        for owner, rows in shares:
            make = functools.partial(_Parcel, name=layer.name, owner=owner, dtype=layer.dtype)
            inputs += [make(Quantity.FACTOR, size=size) for size in sizes[:-1]]
            outputs.append(make(Quantity.FACTOR, size=sizes[-1]))
            factorizing[owner] += timings.factorize[layer.name]
            if exchange:
                directions.append(make(Quantity.INVERSE, size=layer.solver_size))
                continue
            gradients.append(make(Quantity.GRADIENT, size=groups * height * columns))
            own = rows.stop - rows.start
            directions.append(make(Quantity.DIRECTION, size=groups * own * columns))
            solving[owner] += timings.solve[layer.name] * own / height
    for number, (name, size, dtype) in enumerate(() if exchange else model.others):
        for owner, cut in plain_shares(number, size, ranks):
            gradients.append(_Parcel(Quantity.GRADIENT, name, owner, cut.stop - cut.start, dtype))
            directions.append(gradients[-1])

    early, late, reduce = map(network.collective, (inputs, outputs + gradients, gradients))
    gather = network.collective(directions, gathers=True)
    passes, solve = timings.forward + timings.backward, float(solving.max())
    overlaps = exchange is not None and exchange.overlapped is not None
    rest = timings.rest["replicated" if exchange else "owners"]
    rest += _bookkeeping_seconds(model, ranks, link, overlaps)
    factorize = float((solving + factorizing).max()) - solve
    # The A factors travel during backward, and take their work from the same core.
    spare = timings.backward + early.cpu_seconds - early.seconds(rest + timings.forward)
    with_factors = early.cpu_seconds + max(0, -spare) + late.seconds(max(0, spare))
    stale = passes, 0, reduce.seconds(rest + passes), 0, solve, gather.seconds(solve), rest
    after_factorizing = gather.seconds(solve + factorize)
    fresh = passes, timings.factors, with_factors, factorize, solve, after_factorizing, rest
    extra = early.sent_bytes + late.sent_bytes - reduce.sent_bytes
    sent = reduce.sent_bytes + gather.sent_bytes + extra / model.refresh
    if exchange:
        solve, sharing = sum(timings.solve_own.values()), after_factorizing + timings.unpack
        averaging = exchange.after if exchange.overlapped is None else exchange.overlapped
        stale = passes, 0, averaging, 0, solve, 0, rest
        with_factors += exchange.after
        fresh = passes, timings.factors, with_factors, factorize, solve, sharing, rest
        sent = exchange.sent_bytes + (extra + gather.sent_bytes) / model.refresh
    means = numpy.average([fresh, stale], axis=0, weights=[1, model.refresh - 1])
    return Step(dict(zip(STAGES, means.tolist(), strict=True)), float(sent))


def _bookkeeping_seconds(model: Model, ranks: int, link: Link, overlaps: bool) -> float:
    """The agreements, and the allgathers of every rank's census and of its figures.

    Overlap takes a census before the backward pass too, in place of an agreement after it.
    """
    census = sum(4 + 2 * len(layer.params) for layer in model.layers) + 2 * len(model.others) + 1
    figures = 3 * len(model.layers) + len(model.others)
    size = 8 * ((1 + overlaps) * census + figures) * (ranks - link.ranks_per_host)
    wire = max(0, size - link.burst) * link.seconds_per_byte
    return (_AGREEMENTS + 2) * agreement_seconds(ranks, link) + wire
