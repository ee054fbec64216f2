"""Moves byte arrays between ranks: by MPI, through host memory for a GPU, or by NCCL."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy
from mpi4py import MPI

from chainer_ub.codecs._arrays import Array
from chainer_ub.collectives._group import Group, wait_until

Parcel = tuple[int, Array]  # A peer, and the bytes for it or the room for its bytes.
# Polled until it gives the received arrays, each cut to its true length.
Arrival = Callable[[], "list[Array] | None"]


class Transport:
    """Host arrays, by MPI."""

    name = "mpi"
    xp: Any = numpy
    most_in_flight = 8

    def __init__(self, group: Group) -> None:
        self.comm = group.comm
        self._spare: dict[int, list[Array]] = defaultdict(list)

    def borrow(self, size: int) -> Array:
        """Buffers are kept, since fresh pages cost more than coding does."""
        capacity = 1 << max(12, (size - 1).bit_length())
        spare = self._spare[capacity]
        return spare.pop() if spare else self.xp.empty(capacity, "uint8")

    def give_back(self, buffers: Sequence[Array]) -> None:
        for buffer in buffers:
            self._spare[len(buffer)].append(buffer)

    def post(
        self, sends: Sequence[Parcel], receives: Sequence[Parcel], tag: int
    ) -> tuple[list[MPI.Request], Arrival]:
        """Starts one round. The requests complete when the sent arrays may be used again."""
        incoming = [self.comm.Irecv(room, peer, tag) for peer, room in receives]
        outgoing = [self.comm.Isend(data, peer, tag) for peer, data in sends]
        statuses = [MPI.Status() for _ in incoming]

        def arrival() -> list[Array] | None:
            if not MPI.Request.Testall(incoming, statuses):
                return None
            return [room[: s.Get_count()] for (_, room), s in zip(receives, statuses, strict=True)]

        return outgoing, arrival

    def mark(self) -> Any:
        """Stands for the work that this thread has queued on the device so far."""

    def follow(self, mark: Any) -> None:
        """Makes this thread's further work wait for a mark."""

    def beside(self) -> AbstractContextManager[None]:
        """Where the exchange works, in whichever thread. All of it is done on leaving."""
        return nullcontext()


class StagedTransport(Transport):
    """CuPy arrays, by an MPI that need know nothing of CUDA. Only coded bytes reach the host."""

    name = "mpi through host memory"

    def __init__(self, group: Group, cupy: Any, device: int) -> None:
        super().__init__(group)
        self.xp, self._device = cupy, device
        with cupy.cuda.Device(device):
            self._stream = cupy.cuda.Stream(non_blocking=True)

    def post(
        self, sends: Sequence[Parcel], receives: Sequence[Parcel], tag: int
    ) -> tuple[list[MPI.Request], Arrival]:
        rooms = [(peer, numpy.empty(len(room), "uint8")) for peer, room in receives]
        outgoing, on_host = super().post([(peer, data.get()) for peer, data in sends], rooms, tag)

        def arrival() -> list[Array] | None:
            arrived = on_host()
            return None if arrived is None else [self.xp.asarray(data) for data in arrived]

        return outgoing, arrival

    def mark(self) -> Any:
        with self.xp.cuda.Device(self._device):
            return self.xp.cuda.get_current_stream().record()

    def follow(self, mark: Any) -> None:
        self._stream.wait_event(mark)

    @contextmanager
    def beside(self) -> Iterator[None]:
        with self.xp.cuda.Device(self._device), self._stream:
            try:
                yield
            finally:
                self._stream.synchronize()


class NcclTransport(StagedTransport):
    """CuPy arrays, by NCCL. It has no tags and no short messages, so lengths go ahead by MPI."""

    name = "nccl"
    most_in_flight = 1  # Every rank must issue its calls in one order.

    def __init__(self, group: Group, cupy: Any, device: int) -> None:
        super().__init__(group, cupy, device)
        self._nccl = cupy.cuda.nccl
        identity = group.comm.bcast(None if group.rank else self._nccl.get_unique_id())
        with cupy.cuda.Device(device):
            self._peers = self._nccl.NcclCommunicator(group.size, identity, group.rank)

    def post(
        self, sends: Sequence[Parcel], receives: Sequence[Parcel], tag: int
    ) -> tuple[list[MPI.Request], Arrival]:
        lengths = numpy.zeros((len(receives), 1), "int64")
        incoming = [
            self.comm.Irecv(n, peer, tag) for (peer, _), n in zip(receives, lengths, strict=True)
        ]
        outgoing = [
            self.comm.Isend(numpy.array([len(data)], "int64"), peer, tag) for peer, data in sends
        ]
        wait_until(lambda: MPI.Request.Testall(incoming + outgoing))
        filled = [
            (peer, room[: int(n[0])]) for (peer, room), n in zip(receives, lengths, strict=True)
        ]
        self._nccl.groupStart()
        for call, parcels in (self._peers.send, sends), (self._peers.recv, filled):
            for peer, data in parcels:
                if len(data):
                    call(data.data.ptr, len(data), self._nccl.NCCL_UINT8, peer, self._stream.ptr)
        self._nccl.groupEnd()
        return [], lambda: [data for _, data in filled]  # The stream keeps what follows in order.


def _nccl_serves(group: Group, cupy: Any, device: int) -> bool:
    """NCCL refuses two ranks on one GPU."""
    from cupy.cuda import nccl

    seat = group.host_names[group.rank], cupy.cuda.Device(device).pci_bus_id
    seats = group.comm.allgather(seat if nccl.available else None)
    return group.size > 1 and None not in seats and len(set(seats)) == group.size


def transport_for(group: Group, device: int | None) -> Transport:
    """For a GPU's number, or None for the host. A collective the first time for a GPU."""
    if device not in group.transports:
        if device is None:
            group.transports[device] = Transport(group)
        else:
            import cupy

            kind = NcclTransport if _nccl_serves(group, cupy, device) else StagedTransport
            group.transports[device] = kind(group, cupy, device)
    return group.transports[device]
