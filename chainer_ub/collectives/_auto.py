"""Picks the gentlest codec that pays, from timings of this link and of these values."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence

from mpi4py import MPI

from chainer_ub import codecs
from chainer_ub.codecs._arrays import Array, module_of
from chainer_ub.codecs._codec import Codec
from chainer_ub.collectives._cost import Coding, Link
from chainer_ub.collectives._group import Group, wait_until
from chainer_ub.collectives._operands import VERBATIM
from chainer_ub.collectives._transport import Transport

# The gentlest first. Snapshots hold these names.
CANDIDATES = "exact", "fp16", "int8", "int4", "onebit"
_SAMPLE_VALUES = 2**20
_LONG_ENOUGH = 0.03  # Seconds for a message whose time is all bandwidth.
_LEAST_SAVING = 1e-3  # Seconds a step.
_NEAR_ENOUGH = 1.3


def _least_seconds(work: Callable[[], object], transport: Transport) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        with transport.beside():
            work()
        times.append(time.perf_counter() - start)
    return min(times)


def measure_link(group: Group, transport: Transport) -> Link:
    """A collective. Every rank sends to the next at once, and the slowest counts."""
    after, before = (group.rank + 1) % group.size, (group.rank - 1) % group.size

    def seconds(size: int) -> float:
        with transport.beside():
            data, room = (transport.xp.zeros(size, "uint8") for _ in range(2))

        def shift() -> None:
            outgoing, arrival = transport.post([(after, data)], [(before, room)], 0)
            wait_until(arrival)
            wait_until(lambda: MPI.Request.Testall(outgoing))
            wait_until(group.comm.Ibarrier().Test)

        return group.comm.allreduce(_least_seconds(shift, transport), MPI.MAX)

    latency, size = seconds(8), 2**20
    while (elapsed := seconds(size)) < _LONG_ENOUGH and size < 2**24:
        size *= 4
    return Link(latency / 2, max(elapsed - latency, elapsed / 2) / size)


def sample_of(arrays: Sequence[Array]) -> Array:
    """The first rows of the largest array."""
    largest = max(arrays, key=lambda array: array.size)
    rows = largest.reshape(len(largest) if largest.ndim > 1 else 1, -1)
    rows = rows[: max(1, _SAMPLE_VALUES // rows.shape[1]), :_SAMPLE_VALUES]
    return rows.astype("float32", order="C")


def measure_coding(codec: Codec, sample: Array, transport: Transport) -> Coding:
    xp, lengths = module_of(sample), []
    residual = xp.zeros_like(sample) if codec.error_feedback else None
    room = xp.empty(sample.nbytes if codec is VERBATIM else codec.max_bytes(sample.shape), "uint8")
    out = xp.empty_like(sample)
    transport.follow(transport.mark())
    encode = _least_seconds(
        lambda: lengths.append(codec._encode_into(sample, residual, 0, room)), transport
    )
    decode = _least_seconds(
        lambda: codec._decode_into(room[: lengths[-1]], out, 1, False), transport
    )
    return Coding(sample.nbytes / lengths[-1], encode / sample.nbytes, decode / sample.nbytes)


def candidates(look_ahead: bool) -> dict[str, Codec]:
    """Those that keep accuracy, with or without an optimizer that looks ahead."""
    made = {name: VERBATIM if name == "exact" else codecs.get(name) for name in CANDIDATES}
    return {name: codec for name, codec in made.items() if look_ahead or not codec.needs_look_ahead}


def pick(seconds: Mapping[str, float]) -> str:
    """The first that is nearly as fast as the fastest."""
    best = min(seconds.values())
    enough = max(best * _NEAR_ENOUGH, best + _LEAST_SAVING)
    return next(name for name, time in seconds.items() if time <= enough)
