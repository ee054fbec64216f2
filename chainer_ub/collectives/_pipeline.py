"""Runs several buckets at once, so that one is coded while others travel."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy

from chainer_ub.collectives._bucket import BucketRun
from chainer_ub.collectives._group import Group, wait_until
from chainer_ub.collectives._layout import Bucket
from chainer_ub.collectives._operands import Operand
from chainer_ub.collectives._routes import Round
from chainer_ub.collectives._transport import Transport

_VALUES_IN_FLIGHT = 2**24


def buckets_in_flight(bucket_values: float, most: int) -> int:
    return min(most, max(2, int(_VALUES_IN_FLIGHT // (bucket_values + 1))))


@dataclass
class Stats:
    """This rank's totals since the start.

    Attributes:
        sent_bytes: The bytes handed to MPI or NCCL, framing included.
        raw_bytes: What the same messages would take without a codec.
        seconds: The time for which the caller waited on an exchange.
    """

    sent_bytes: int = 0
    raw_bytes: int = 0
    seconds: float = 0.0

    @property
    def ratio(self) -> float:
        return self.raw_bytes / self.sent_bytes if self.sent_bytes else 1.0

    def add(self, other: Stats) -> None:
        self.sent_bytes += other.sent_bytes
        self.raw_bytes += other.raw_bytes
        self.seconds += other.seconds


class Exchange:
    """Buckets start in order on every rank, each once its tensors are ready.

    Sums are taken in the order of the route, so timing has no effect on the result.
    """

    def __init__(
        self,
        group: Group,
        transport: Transport,
        rounds: Sequence[Round],
        buckets: Sequence[Bucket],
        operands: Sequence[Operand],
        seed: int,
    ) -> None:
        self.group, self.transport, self.operands, self.seed = group, transport, operands, seed
        self.buckets, self._rounds = buckets, rounds
        self.stats, self.failed = Stats(), False
        self._error: Exception | None = None
        self._marks: dict[int, Any] = {}
        self._news = threading.Event()
        self._in_background = self._awaited = False
        self._started = 0
        self._active: list[Iterator[bool]] = []
        self._tensors = [{piece.tensor for pieces in each for piece in pieces} for each in buckets]
        first = sum(p.size for pieces in buckets[0] for p in pieces) if buckets else 0
        self._window = buckets_in_flight(first, transport.most_in_flight)
        group.finish_background()  # One at a time, which keeps messages in order.

    def ready(self, *tensors: int) -> None:
        self._marks.update(dict.fromkeys(tensors, self.transport.mark()))
        self._news.set()

    def all_ready(self) -> None:
        self.ready(*range(len(self.operands)))

    def fail(self, error: Exception) -> None:
        """Gives up. The buckets still go round, empty, and every rank raises in the end."""
        self._error, self.failed = self._error or error, True
        self._news.set()

    def start(self) -> None:
        """Goes on in a thread, beside the caller."""
        self._in_background = True
        self.group.worker = threading.Thread(target=self._run, daemon=True)
        self.group.worker.start()

    def finish(self) -> None:
        """Does or awaits what is left of this rank's work, once every tensor is ready."""
        start, first, self._awaited = time.perf_counter(), not self._awaited, True
        if self._in_background:
            self.group.finish_background()
        elif first:
            self._run()
        self.stats.seconds += time.perf_counter() - start

    def conclude(self) -> Stats:
        """A collective, which raises on every rank what went wrong on any."""
        self.finish()
        start = time.perf_counter()
        with self.group.agreement() as terms:
            if self._error is not None:
                raise self._error
            terms.most["failed"] = self.failed
        if terms.most["failed"]:
            raise RuntimeError("a message of the exchange arrived empty")
        self.stats.seconds += time.perf_counter() - start
        return self.stats

    def _run(self) -> None:
        try:
            with self.transport.beside(), numpy.errstate(all="ignore"):
                while self._active or self._started < len(self.buckets):
                    if self._active:
                        wait_until(self._advance, spin=lambda: self._awaited)
                    elif not self._advance():
                        self._news.wait()
                        self._news.clear()
        except Exception as error:
            self.fail(error)

    def _advance(self) -> bool:
        """The oldest buckets come first, while their values are still in the cache."""
        worked = False
        for steps in self._active[:]:
            state = next(steps, None)
            if state is None:
                self._active.remove(steps)
            worked |= state is not False
        number = self._started
        if number == len(self.buckets) or len(self._active) >= self._window:
            return worked
        if not self.failed:
            if not all(tensor in self._marks for tensor in self._tensors[number]):
                return worked
            for tensor in self._tensors[number]:
                self.transport.follow(self._marks[tensor])
        self._active.append(BucketRun(self, self.buckets[number], number).steps(self._rounds))
        self._started += 1
        return True
