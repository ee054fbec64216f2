"""Messages by torch.distributed's gloo, among the ranks of a process group of any backend.

Gloo's ranks need no rules for leaving: when one ends, its sockets close, and the others raise.
"""

from __future__ import annotations

import datetime
import os
import pickle
import queue
import socket
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy
import torch
import torch.distributed as dist

from chainer_ub._arrays import Array
from chainer_ub.collectives import _waiting
from chainer_ub.collectives._group import Group
from chainer_ub.collectives.backends import Addressed, Done, Transfer

_GATHER_TAG, _NOTE_TAG, _UNUSED_TAG = range(2**20, 2**20 + 3)
_FEW_RANKS = 16
_NOTE_BYTES = 1024
_DRAIN_SECONDS = 0.5

_groups: weakref.WeakKeyDictionary[Any, dict[str, Group]] = weakref.WeakKeyDictionary()


def _lost(cause: Exception) -> RuntimeError:
    return RuntimeError(f"another rank has exited, failed or not come in time: {cause}")


@contextmanager
def _reaching_peers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise _lost(error) from None


def _tensor(array: Array) -> torch.Tensor:
    return torch.from_numpy(array if array.flags.writeable else array.copy())


class _Calls:
    """Stages of gloo's calls, such as a round's receives and then its sends.

    Some number of the stages have ended, or one has failed.
    """

    def __init__(self, *stages: list[Any]) -> None:
        self._stages, self._ended = stages, 0
        self._error: Exception | None = None

    def wait(self, bell: _waiting.Bell) -> None:
        for works in self._stages:
            try:
                for work in works:
                    work.wait()
                self._ended += 1
            except RuntimeError as error:
                self._error = error
                return
            finally:
                bell.ring()

    def have_ended(self, stages: int = 1) -> bool:
        if self._error is not None:
            raise _lost(self._error)
        return self._ended >= stages


class _Waiters:
    """Threads that wait for calls, since gloo cannot be asked whether a send or receive has ended.

    Each set of calls gets a thread to itself, as they end in any order.
    """

    def __init__(self) -> None:
        self.bell, self._under_way = _waiting.Bell(), set[_Calls]()
        self._new: queue.SimpleQueue[_Calls] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)

    def follow(self, *stages: list[Any]) -> _Calls:
        self._under_way.add(calls := _Calls(*stages))
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._serve, name="chainer_ub gloo", daemon=True).start()
        self._new.put(calls)
        return calls

    def drain(self) -> bool:
        """Returns whether all calls have ended within a moment."""
        deadline = time.monotonic() + _DRAIN_SECONDS
        while self._under_way and time.monotonic() < deadline:
            time.sleep(1e-3)
        return not self._under_way

    def _serve(self) -> None:
        while True:
            self._wait(self._new.get())
            self._idle.release()

    def _wait(self, calls: _Calls) -> None:
        calls.wait(self.bell)
        self._under_way.discard(calls)


class _Peers(NamedTuple):
    """What the channels among one process group's ranks share."""

    store: Any
    rank: int
    job_ranks: Sequence[int]
    timeout: datetime.timedelta
    waiters: _Waiters
    channels: weakref.WeakSet[Gloo]


class Gloo:
    """The ``Backend`` of one gloo context. It is connected, until an error or :meth:`abort`."""

    threads_allowed = True

    def __init__(self, peers: _Peers) -> None:
        self._peers, self.rank, self.job_ranks = peers, peers.rank, peers.job_ranks
        self.size, self.host = len(peers.job_ranks), socket.gethostname()
        # The store counts, because it may outlive this process and its keys must be new.
        number = peers.store.add(f"chainer_ub/channels of {self.rank}", 1)
        store = dist.PrefixStore(f"chainer_ub/{number}", peers.store)
        self._gloo = dist.ProcessGroupGloo(store, self.rank, self.size, peers.timeout)
        self._others = [rank for rank in range(self.size) if rank != self.rank]
        self.bell = peers.waiters.bell
        self._telling: list[Any] = []
        self._listening: dict[int, tuple[Array, Any]] = {}
        peers.channels.add(self)

    def duplicate(self) -> Gloo:
        return Gloo(self._peers)

    def free(self) -> None:
        """The sockets close along with this object."""

    def _collective(self, works: list[Any]) -> Done:
        return self._peers.waiters.follow(works).have_ended

    def maximum(self, numbers: Array) -> Done:
        """By a gather, which takes half the round trips of gloo's allreduce."""
        table = numpy.empty((self.size, len(numbers)))
        gathered = self.gather(numbers, table)
        return lambda: gathered() and table.max(axis=0, out=numbers) is numbers

    def gather(self, mine: Array, table: Array, one_by_one: bool = False) -> Done:
        """Among few ranks each row goes straight, in one trip, where gloo's ring takes many."""
        rows, own = table.reshape(self.size, -1), _tensor(mine)
        if self.size > _FEW_RANKS:
            return self._collective([self._gloo.allgather([list(_tensor(rows))], [own])])
        rows[self.rank] = mine
        with _reaching_peers():
            works = [self._gloo.recv([_tensor(rows[r])], r, _GATHER_TAG) for r in self._others]
            works += [self._gloo.send([own], rank, _GATHER_TAG) for rank in self._others]
        return self._collective(works)

    def broadcast(self, data: Array, root: int) -> Done:
        return self._collective([self._gloo.broadcast(_tensor(data), root)])

    def swap(self, sends: Addressed, rooms: Addressed, tag: int) -> Transfer:
        """Gloo lets a message be shorter than its room, but does not tell its length."""
        gloo, incoming, outgoing = self._gloo, [], []
        lengths = numpy.zeros((len(rooms), 1), "int64")
        with _reaching_peers():
            for (peer, room), length in zip(rooms, lengths, strict=True):
                incoming += [gloo.recv([_tensor(each)], peer, tag) for each in (length, room)]
            for peer, data in sends:
                parts = numpy.array([len(data)], "int64"), data
                outgoing += [gloo.send([_tensor(each)], peer, tag) for each in parts]
        calls = self._peers.waiters.follow(incoming, outgoing)
        return Transfer(
            calls.have_ended,
            lambda: [room[:length] for (_, room), (length,) in zip(rooms, lengths, strict=True)],
            lambda: calls.have_ended(2),
        )

    def tell(self, rank: int, note: object) -> None:
        data = numpy.frombuffer(pickle.dumps(note).ljust(_NOTE_BYTES, b"+"), "uint8")
        with suppress(RuntimeError):  # A rank that is gone is reported as silent.
            self._telling.append(self._gloo.send([_tensor(data)], rank, _NOTE_TAG))

    def notes(self) -> list[tuple[int, Any]]:
        """A wait that timed out would close the channel, so a note's last byte shows it is in."""
        found = []
        for rank in self._others:
            with suppress(RuntimeError):
                if rank in self._listening and self._listening[rank][0][-1]:
                    room, work = self._listening.pop(rank)
                    work.wait()
                    found.append((rank, pickle.loads(room.data)))
                if rank not in self._listening:
                    room = numpy.zeros(_NOTE_BYTES, "uint8")
                    self._listening[rank] = room, self._gloo.recv([_tensor(room)], rank, _NOTE_TAG)
        return found

    def abort(self, status: int) -> None:
        """Closes all channels, so that every rank raises, and can still save its work."""
        for channel in list(self._peers.channels):
            for rank in channel._others:
                with suppress(RuntimeError):  # Gloo's one way to close is a wait that times out.
                    never = channel._gloo.recv([torch.empty(1)], rank, _UNUSED_TAG)
                    never.wait(datetime.timedelta(milliseconds=1))

    def finish(self) -> None:
        """At exit gloo would wait for calls that are under way, as after Ctrl-C.

        A thread that came back from one while Python shuts down would crash the process.
        """
        if not self._peers.waiters.drain():
            self.abort(1)
            self._peers.waiters.drain()


def _leave(group: Group, channel: Gloo, process: int) -> None:
    """When the process group is gone, or at exit. A forked process is no rank."""
    if os.getpid() == process:
        group.roll.close()
        channel.finish()


def _new_group(process_group: Any) -> Group:
    library = process_group._get_backend(process_group._device_types[0])
    first = Gloo(
        _Peers(
            process_group.get_group_store(),
            process_group.rank(),
            dist.get_process_group_ranks(process_group),
            library.options._timeout,
            _Waiters(),
            weakref.WeakSet(),
        )
    )
    group = Group(first, lambda cause: first.abort(1))
    weakref.finalize(process_group, _leave, group, first, os.getpid())
    with group.agreement("make a communicator"):
        _waiting.patience()
    return group


def group_of(process_group: Any, use: str = "script") -> Group:
    """A collective the first time for each process group, None being the default one.

    Threads that do not wait for each other need groups of their own, and so name another ``use``.
    """
    if not dist.is_initialized():
        raise RuntimeError("call torch.distributed.init_process_group first")
    process_group = dist.group.WORLD if process_group is None else process_group
    if process_group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"rank {dist.get_rank()} is no member of this process group")
    if not isinstance(process_group, dist.ProcessGroup):
        raise TypeError(f"process_group must be torch.distributed's, not {process_group!r:.80}")
    groups = _groups.setdefault(process_group, {})
    if use not in groups:
        groups[use] = _new_group(process_group)
    return groups[use]
