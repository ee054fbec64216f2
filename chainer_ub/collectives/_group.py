"""The ranks of one backend: how they agree, share values and fail together."""

from __future__ import annotations

import builtins
import functools
import hashlib
import itertools
import pickle
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy

from chainer_ub._arrays import Array, module_of, on_device_of, to_host
from chainer_ub.collectives import _waiting
from chainer_ub.collectives._background import BackgroundJob
from chainer_ub.collectives._waiting import wait_for
from chainer_ub.collectives.backends import Backend, Done

Facts = tuple[tuple[str, Hashable], ...]

_BROADCAST_BYTES = 2**26
GRACE_SECONDS = 10.0  # For which an interrupted rank waits on the others.
_MOST_NUMBERS = 32
_moments = itertools.count()


@dataclass
class Terms:
    """What a rank brings to an agreement, and what it learns.

    Attributes:
        facts: Labelled values that must be the same on all ranks.
        most: Numbers, each of which is replaced by its maximum over the ranks.
        negotiable: Differing facts are no error. ``everyone`` then has each rank's.
    """

    facts: Facts = ()
    most: dict[str, float] = field(default_factory=dict)
    negotiable: bool = False
    everyone: list[dict[str, Any]] = field(default_factory=list)


@functools.lru_cache(maxsize=64)
def _digest(facts: Facts) -> float:
    return float(int(hashlib.sha256(repr(facts).encode()).hexdigest()[:13], 16))


def require_same(everyone: Sequence[dict[str, Any]]) -> None:
    for rank, facts in enumerate(everyone):
        for label in {**everyone[0], **facts}:
            first, other = (each.get(label, "nothing") for each in (everyone[0], facts))
            if first != other:
                raise ValueError(
                    f"the ranks disagree on {label}: rank 0 has {first}, rank {rank} has {other}"
                )


def _describe(error: Exception) -> tuple[str, str]:
    kinds = (kind.__name__ for kind in type(error).__mro__)
    known = "ValueError", "TypeError", "MemoryError", "OSError"
    return next((kind for kind in kinds if kind in known), "RuntimeError"), str(error)


def _numbers(terms: Terms, failed: bool = False, leaving: bool = False) -> Array:
    """What a rank brings. The maxima of a digest and of its negative show if all are equal."""
    if len(terms.most) > _MOST_NUMBERS:
        raise ValueError(f"an agreement carries at most {_MOST_NUMBERS} numbers")
    digest, numbers = _digest(terms.facts), numpy.zeros(4 + _MOST_NUMBERS)
    numbers[: 4 + len(terms.most)] = digest, -digest, failed, leaving, *terms.most.values()
    return numbers


def _gather(channel: Backend, value: object) -> list[Any]:
    data, lengths = pickle.dumps(value), numpy.empty(channel.size, "int64")
    wait_for(channel, channel.gather(numpy.array([len(data)], "int64"), lengths))
    table = numpy.empty((channel.size, longest := lengths.max()), "uint8")
    wait_for(channel, channel.gather(numpy.frombuffer(data.ljust(longest), "uint8"), table))
    return [pickle.loads(row.data) for row in table]  # A pickle ends by itself.


class _OnError(NamedTuple):
    """Around a block, whose error goes on after the action. It costs less than a generator."""

    kinds: tuple[type[BaseException], ...]
    action: Callable[[BaseException], None]

    def __enter__(self) -> None: ...

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, self.kinds):
            self.action(error)


class Group:
    """Holds the ranks' channels, whose messages never meet the user's, and one background job.

    It is in step at first. An interruption puts it out of step until the ranks agree again, and
    it is closed for good once a rank has left. Making one is a collective: see ``_job.join``.

    Attributes:
        backend: The channel for agreements and arrays.
        interruption: Kept, as its frames hold the buffers that the backend may still write to.
    """

    def __init__(self, parent: Backend, end_job: Callable[[BaseException], None]) -> None:
        self.rank, self.size, self._end_job = parent.rank, parent.size, end_job
        self.threads_allowed = parent.threads_allowed
        self.transports: dict[Any, Any] = {}
        self.interruption: BaseException | None = None
        self._background: BackgroundJob | None = None
        self._closed, patience = False, _waiting.DEFAULT_PATIENCE
        self._told = f"_told_to_group_{next(_moments)}"  # On an error, when all ranks got it.
        self._vital = _OnError((Exception,), self._give_up)
        self._interruptible = _OnError((KeyboardInterrupt, SystemExit), self._interrupt)
        with suppress(ValueError):  # It is raised once it can reach every rank.
            patience = _waiting.patience()
        with self.vital():
            self.host_names = _waiting.meet(parent, patience)
            self.backend = parent.duplicate()
            self._verdicts = parent.duplicate()  # The background uses it while the caller agrees.
            self._exit = parent.duplicate()  # No collective until the end, so never out of step.
            self.roll = _waiting.Roll(self._exit, patience)

    def hosts(self, ranks_per_host: int | None = None) -> tuple[tuple[int, ...], ...]:
        """The ranks of each host."""
        members: dict[object, list[int]] = {}
        for rank, name in enumerate(self.host_names):
            members.setdefault(rank // ranks_per_host if ranks_per_host else name, []).append(rank)
        return tuple(map(tuple, members.values()))

    def start_background(self, work: Callable[[], None]) -> BackgroundJob:
        """Starts the work once the job before it is done, which keeps messages in order."""
        self.finish_background()
        self._background = BackgroundJob(work, self.threads_allowed, self._give_up)
        return self._background

    def finish_background(self, job: BackgroundJob | None = None) -> None:
        """Waits until nothing runs in the background. Then it raises the given job's error."""
        if self._background is not None:
            if not self._background.wait(GRACE_SECONDS if self.interruption else None):
                raise RuntimeError("an exchange was interrupted, and cannot be finished")
            self._background = None
        if job is not None:
            job.raise_error()

    def waiting(
        self, purpose: str, ranks: Sequence[int] | None = None, polls: bool = False
    ) -> AbstractContextManager[None]:
        """Around a blocking call. If that lasts long, stderr says which ranks are missing.

        Args:
            purpose: Completes "has waited 60 s to ...". All ranks give the same for a collective.
            ranks: For a call that is no collective, the peers.
            polls: The block works too, and waits only in ``wait_until``.
        """
        return self.roll.waiting(purpose, purpose, ranks, polls)

    def interruptible(self) -> AbstractContextManager[None]:
        """Around a series of messages. If Ctrl-C or an exit cuts it short, leaving ends the job."""
        return self._interruptible

    def vital(self) -> AbstractContextManager[None]:
        """Around what the others wait for, and cannot be told about. An error ends the job."""
        return self._vital

    def _interrupt(self, cause: BaseException) -> None:
        self.interruption = cause if self.size > 1 else None

    def _give_up(self, cause: BaseException) -> None:
        if self.size > 1:
            self._end_job(cause)

    @contextmanager
    def agreement(self, purpose: str = "agree on the next step") -> Iterator[Terms]:
        """A collective. If the block raises on one rank, or facts differ, it raises on all.

        ``purpose`` completes "has waited 60 s to ...". ``most`` takes up to 32 numbers.
        """
        terms, begun = Terms(), next(_moments)
        with self.interruptible():
            try:
                yield terms
                numbers = _numbers(terms)
            except Exception as error:
                # What an agreement inside the block raised, every rank has, in it or past it.
                if vars(error).get(self._told, -1) < begun:
                    self._agree(Terms(), None, error, purpose)
                raise
            self._agree(terms, numbers, None, purpose)
        self.interruption = None

    def share(self, error: Exception | None, purpose: str) -> None:
        """A collective, apart from the agreements. It raises on all ranks if one has an error."""
        self._settle(self._verdicts, Terms(), None, error, purpose)

    def _agree(self, terms: Terms, numbers: Array, error: Exception | None, purpose: str) -> None:
        try:
            self._settle(self.backend, terms, numbers, error, purpose)
        except Exception as shared:
            vars(shared)[self._told] = next(_moments)
            raise

    def _settle(
        self, channel: Backend, terms: Terms, numbers: Array, error: Exception | None, purpose: str
    ) -> None:
        """Raises unless the ranks agree: this rank's own error if it has one."""
        series, failures = "agreement" if channel is self.backend else "verdict", []
        with self.vital(), self.roll.waiting(purpose, series, None, False):
            numbers = _numbers(terms, error is not None) if numbers is None else numbers
            if not self._closed:
                wait_for(channel, channel.maximum(numbers))
            digest, negated, failed, leaving, *most = numbers[: 4 + len(terms.most)].tolist()
            if self._closed or leaving:
                self._closed = True
            elif failed:
                failures = _gather(channel, None if error is None else _describe(error))
            elif digest != -negated:
                terms.everyone = _gather(channel, dict(terms.facts))
        if self._closed:
            raise RuntimeError("another rank has exited, so the exchange cannot take place")
        if error is not None:
            raise error
        if failures:
            rank, (kind, text) = next(each for each in enumerate(failures) if each[1])
            raise getattr(builtins, kind)(f"on rank {rank}: {text}")
        if terms.everyone and not terms.negotiable:
            require_same(terms.everyone)
            raise ValueError("the ranks list the same arrays in different orders")
        terms.most = dict(zip(terms.most, most, strict=True))

    def broadcast(self, array: Array, root: int = 0) -> None:
        """In place, for an array of any size, layout and device."""
        purpose = "broadcast an array"
        with self.agreement(purpose) as terms, on_device_of(array):
            terms.facts = ("the bytes to broadcast", array.nbytes), ("the root", root)
            if not 0 <= root < self.size:
                raise ValueError(f"the root is {root}, but there are {self.size} ranks")
            if self.rank == root:
                host = numpy.ascontiguousarray(to_host(array))
            elif module_of(array) is numpy and array.flags.c_contiguous and array.flags.writeable:
                host = array
            else:
                host = numpy.empty(array.shape, array.dtype)
            data = host.reshape(-1).view("uint8")
        self.broadcast_bytes(data, root)
        with self.agreement(purpose), on_device_of(array):
            if self.rank != root and host is not array:
                array[...] = module_of(array).asarray(host)

    def broadcast_bytes(self, data: Array, root: int = 0) -> None:
        """A collective, in place, for bytes on the host whose number the ranks have agreed on."""
        with self.interruptible(), self.vital(), self.waiting("broadcast an array"):
            for start in range(0, len(data), _BROADCAST_BYTES):
                part = data[start : start + _BROADCAST_BYTES]
                wait_for(self.backend, self.backend.broadcast(part, root))

    def broadcast_object(self, value: Any, root: int = 0) -> Any:
        """A collective. The root's value, of any size, which the other ranks get a copy of."""
        with self.agreement("broadcast a value") as terms:
            pickled = pickle.dumps(value, 5) if self.rank == root else b""
            terms.most["bytes"] = len(pickled)
        with self.agreement("broadcast a value"):
            data = numpy.frombuffer(pickled or bytearray(int(terms.most["bytes"])), "uint8")
            self.broadcast(data, root)
            return value if self.rank == root else pickle.loads(data.data)

    def gather_objects(self, value: Any) -> list[Any]:
        """A collective. Every rank's small, plain value."""
        with self.interruptible(), self.vital(), self.waiting("gather every rank's values"):
            return _gather(self.backend, value)

    def gather_numbers(self, numbers: Sequence[float] | Array, dtype: str = "float64") -> Array:
        """A collective. Every rank's numbers, as the rows of an array."""
        with self.interruptible(), self.vital(), self.waiting("gather every rank's numbers"):
            table = numpy.empty((self.size, len(numbers)), dtype)
            wait_for(self.backend, self.backend.gather(numpy.array(numbers, dtype), table))
        return table

    def start_leaving(self) -> Done:
        """Answers the next agreement, so that ranks that go on do not wait for this one."""
        calls = []
        if not (self._closed or self.interruption):
            self.finish_background()
            self._closed = True
            calls.append(self.backend.maximum(_numbers(Terms(), leaving=True)))
        calls.append(self._exit.maximum(numpy.zeros(1)))
        return lambda: all(done() for done in calls)

    def free(self) -> None:
        self.finish_background()
        self.roll.close()
        for channel in self.backend, self._verdicts, self._exit:
            channel.free()
