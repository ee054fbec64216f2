"""Adds up the time of nested calls, step by step."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

MOST_SPANS = 200_000  # Some 40 MB of timeline for each rank.


class Row(NamedTuple):
    """What a stretch of time went to.

    Attributes:
        part: Of a step, such as ``forward`` or ``exchange``.
        function: The name of a node's class, or nothing for the code between nodes.
        reason: Why that node did not run as ours, if it did not.
        link: The path of the innermost link that was being called in the forward pass.
    """

    part: str
    function: str = ""
    reason: str = ""
    link: str = ""


class Span(NamedTuple):
    row: Row
    start: float
    end: float


class Totals:
    """Of some steps. A row's ``seconds`` leave out those of the calls inside it."""

    def __init__(self) -> None:
        self.steps, self.elapsed = 0, 0.0
        self.seconds: Counter[Row] = Counter()
        self.calls: Counter[Row] = Counter()
        self.sent_bytes = self.raw_bytes = 0

    def add(self, other: Totals) -> None:
        self.steps, self.elapsed = self.steps + other.steps, self.elapsed + other.elapsed
        self.seconds.update(other.seconds)
        self.calls.update(other.calls)
        self.sent_bytes += other.sent_bytes
        self.raw_bytes += other.raw_bytes


class Ledger:
    """Holds the totals of the ``current`` step, of the ``first``, and of all ``later`` ones.

    The first is apart because it tunes and allocates. A step runs from the end of the one before,
    unless it is begun: the time up to then is ``between`` steps, as a trainer's extensions are.
    """

    def __init__(self, keeps_spans: bool) -> None:
        self.clock: Callable[[], float] = time.perf_counter
        self.current, self.first, self.later = Totals(), Totals(), Totals()
        self.between = 0.0
        self.spans: list[Span] = []
        self._room = MOST_SPANS if keeps_spans else 0
        self._inside = 0.0  # What the calls inside the innermost open one have taken.
        self._since = self.clock()

    def enter(self) -> tuple[float, float]:
        """Returns what ``leave`` needs."""
        beside, self._inside = self._inside, 0.0
        return beside, self.clock()

    def leave(self, entered: tuple[float, float], row: Row) -> None:
        (beside, start), end, step = entered, self.clock(), self.current
        step.seconds[row] += end - start - self._inside  # type: ignore[assignment]
        step.calls[row] += 1
        self._inside = beside + end - start
        if len(self.spans) < self._room:
            self.spans.append(Span(row, start, end))

    def _cut(self, name: str) -> Totals:
        done, self.current, now = self.current, Totals(), self.clock()
        if len(self.spans) < self._room:
            self.spans.append(Span(Row(name), self._since, now))
        done.elapsed, self._since = now - self._since, now
        return done

    def begin_step(self) -> None:
        elapsed = self._cut("between steps").elapsed
        self.between += elapsed if self.first.steps else 0

    def end_step(self) -> None:
        (done := self._cut("step")).steps = 1
        (self.later if self.first.steps else self.first).add(done)

    def close(self) -> None:
        if not self.first.steps:
            self.first = self._cut("block")

    def counted(self) -> Totals:
        """The later steps, or failing that the first, or with no step the whole block."""
        return self.later if self.later.steps else self.first
