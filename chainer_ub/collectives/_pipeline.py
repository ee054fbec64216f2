"""Runs several buckets at once, so that one is coded while others travel."""

from __future__ import annotations

import queue
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from chainer_ub.codecs.cpu.native import one_thread_until
from chainer_ub.collectives._background import BackgroundJob
from chainer_ub.collectives._bucket import BucketRun, BucketSum, Shared
from chainer_ub.collectives._group import Group
from chainer_ub.collectives._layout import Bucket
from chainer_ub.collectives._operands import VERBATIM, Gradient, Operand
from chainer_ub.collectives._outcome import Outcome
from chainer_ub.collectives._routes import Round
from chainer_ub.collectives._transport import NcclTransport, Transport
from chainer_ub.collectives._waiting import wait_for

_VALUES_IN_FLIGHT = 2**24


def buckets_in_flight(bucket_values: float, most: int) -> int:
    return min(most, max(2, int(_VALUES_IN_FLIGHT // (bucket_values + 1))))


@dataclass
class Stats:
    """This rank's totals since the start.

    Attributes:
        sent_bytes: The bytes handed to the backend, framing included.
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


def _is_only_summed(operand: Operand) -> bool:
    """Whether it is uncoded, and its owner has nothing to do."""
    has_adagrad = isinstance(operand, Gradient) and operand.squares is not None
    return operand.codec is VERBATIM and not has_adagrad


class Exchange:
    """Buckets start in order on every rank, each once its tensors are ready.

    It is made, runs in ``start`` or else in ``finish``, and is concluded, which raises what went
    wrong on the way. Sums are taken in the order of the route, so timing has no effect on the
    result. Where nothing is coded and NCCL serves, each bucket is one ``ncclAllReduce``.

    Attributes:
        outcome: Whether it has failed, as far as this rank knows.
        cores_are_spare: For a caller that waits for it while another thread computes.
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
        self.group, self.transport, self.operands = group, transport, operands
        self.buckets, self._rounds = buckets, rounds
        self._marks: dict[int, Any] = {}
        self._job: BackgroundJob | None = None
        self._awaited = False
        self.cores_are_spare: Callable[[], bool] = lambda: True
        self._started, self._window = 0, 1
        self._active: list[Iterator[bool]] = []
        self._tensors: list[set[int]] = []
        self._unready: set[int] = set()
        self._sums: list[BucketSum] = []
        with group.vital():
            self.stats, self.outcome = Stats(), Outcome(group)
            self._shared = Shared(transport, operands, self.outcome, seed)
            self._news: queue.SimpleQueue[None] = queue.SimpleQueue()
            group.finish_background()  # One at a time, which keeps messages in order.
            if isinstance(transport, NcclTransport) and all(map(_is_only_summed, operands)):
                self._sums = [BucketSum(self._shared, transport, bucket) for bucket in buckets]
        self.outcome.attempt(self._plan)
        if isinstance(transport, NcclTransport) and self._sums:
            transport.reserve(max(each.nbytes for each in self._sums))

    def _plan(self) -> None:
        self._tensors = [{p.tensor for pieces in each for p in pieces} for each in self.buckets]
        self._unready.update(*self._tensors)
        first = sum(p.size for pieces in self.buckets[0] for p in pieces) if self.buckets else 0
        self._window = buckets_in_flight(first, self.transport.most_in_flight)

    def ready(self, *tensors: int) -> None:
        if (mark := self.outcome.attempt(self.transport.mark)) is not None:
            self._marks.update(dict.fromkeys(tensors, mark))
        self._unready.difference_update(tensors)
        self._news.put(None)

    def all_ready(self) -> None:
        self.ready(*range(len(self.operands)))

    def fail(self, error: Exception) -> None:
        """Gives up. The buckets still go round, empty, and every rank raises in the end."""
        self.outcome.fail(error)
        self._news.put(None)

    def start(self) -> None:
        """Goes on in a thread, beside the caller."""
        self._job = self.group.start_background(self._run)

    def has_ended(self, seconds: float) -> bool:
        """Waits so long at most for what ``start`` began."""
        return self._job is None or self._job.wait(seconds)

    def finish(self) -> None:
        """Does or awaits what is left of this rank's work, once every tensor is ready."""
        start, first, self._awaited = time.perf_counter(), not self._awaited, True
        if self._job:
            self.group.finish_background(self._job)
        elif first:
            self._run()
        self.stats.seconds += time.perf_counter() - start

    def conclude(self) -> Stats:
        """A collective, which raises on every rank what went wrong on any."""
        self.finish()
        start = time.perf_counter()
        with self.group.agreement("conclude an exchange") as terms:
            if self.outcome.error is not None:
                raise self.outcome.error
            terms.most["failed"] = self.outcome.failed
        if terms.most["failed"]:
            raise RuntimeError("a message of the exchange arrived empty")
        self.stats.seconds += time.perf_counter() - start
        return self.stats

    def _run(self) -> None:
        # This rank has arrived once its tensors are ready, and waits until the GPU is done too.
        with (
            ExitStack() as waiting,
            self.outcome.guarding(self.transport.beside),
            one_thread_until(lambda: self._awaited and self.cores_are_spare()),
        ):
            self._work(until=lambda: self.outcome.failed or not self._unready)
            waiting.enter_context(self.group.waiting("exchange arrays", polls=True))
            self._work(until=lambda: not self._active and self._started == len(self.buckets))
        self.stats.add(Stats(self.outcome.sent_bytes, self.outcome.raw_bytes))

    def _work(self, until: Callable[[], bool]) -> None:
        while not until():
            if self._active:
                backend = self.group.backend
                wait_for(backend, lambda: self._advance() or until(), lambda: self._awaited)
            elif not self._advance():
                self._news.get()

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
        if not self.outcome.failed:
            if not self._unready.isdisjoint(self._tensors[number]):
                return worked
            for mark in {self._marks[t] for t in self._tensors[number] & self._marks.keys()}:
                self.outcome.attempt(self.transport.follow, mark)
        if self._sums:
            self._active.append(self._sums[number].steps())
        else:
            run = BucketRun(self._shared, self.buckets[number], number)
            self._active.append(run.steps(self._rounds))
        self._started += 1
        return True
