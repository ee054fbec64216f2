"""How a rank waits for the others, and says for whom once it has waited long.

Each rank counts its arrivals at each series of collectives. One that has waited long calls the
roll: a thread on every rank answers with its count, whatever the script is doing there. Those that
are behind, or silent, are missing. Until then no message is sent.
"""

from __future__ import annotations

import functools
import itertools
import math
import os
import re
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy

from chainer_ub import _settings
from chainer_ub.collectives.backends import Backend, Done

_SPIN_SECONDS = 2e-3
_NAP_SECONDS = 5e-5
_LONGEST_SLEEP = 0.05
_PATIENCE = "CHAINER_UB_PATIENCE"
DEFAULT_PATIENCE = 60.0
_UNITS = {"": 1, "ms": 1e-3, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60}
_UNITS |= {"h": 3600, "hour": 3600}
_MOST_NAMES = 16
_HOST_BYTES = 257

_hosts: dict[int, str] = {}  # By rank in the job, of all that this rank has met.
_rolls: list[Roll] = []
_rolls_lock = threading.Lock()
_last_nap = 0.0


def wait_until(done: Done, spin: Callable[[], bool] = lambda: True) -> None:
    """Unlike a library's own waits, this one shares its core and lets Ctrl-C through."""
    global _last_nap
    deadline = time.monotonic() + _SPIN_SECONDS
    while not done():
        now = time.monotonic()
        if now < deadline and spin():
            os.sched_yield()
            continue
        _last_nap = now
        if _rolls and not _rolls[0].has_thread:
            _attend()
        time.sleep(_NAP_SECONDS)


class Bell:
    """Rung by a backend whose own threads move the messages, whenever some have ended."""

    def __init__(self) -> None:
        self._changed, self._rings = threading.Condition(), 0

    def ring(self) -> None:
        with self._changed:
            self._rings += 1
            self._changed.notify_all()

    def wait_until(self, done: Done) -> None:
        global _last_nap
        while True:
            heard = self._rings
            if done():
                return
            with self._changed:
                if self._rings == heard:
                    _last_nap = time.monotonic()
                    self._changed.wait(_LONGEST_SLEEP)


def wait_for(backend: Backend, done: Done, spin: Callable[[], bool] = lambda: True) -> None:
    """Asleep if the backend has a bell, which leaves the core to its threads and to backward."""
    if bell := getattr(backend, "bell", None):
        bell.wait_until(done)
    else:
        wait_until(done, spin)


def _parse_seconds(text: object) -> float:
    word = str(text).strip().lower()
    if word in ("off", "never", "none", "inf"):
        return math.inf
    number, unit = re.split(r"\s*(?=[a-z]*$)", word, maxsplit=1)
    scale = _UNITS.get(unit) or _UNITS.get(unit.removesuffix("s"), math.nan)
    if not (seconds := _settings.parse_number(number) * scale) >= 0:
        raise ValueError("expected a time such as 90, 90s or 5min, or off")
    return seconds or math.inf


def patience() -> float:
    """The seconds after which a wait is first reported."""
    text = os.environ.get(_PATIENCE, "").strip()
    return _settings.option(_PATIENCE, text, _parse_seconds) if text else DEFAULT_PATIENCE


def _report(backend: Backend, seconds: float, purpose: str, missing: Mapping[int, str]) -> None:
    """``missing`` has a remark for each of those ranks."""

    def name(rank: int) -> str:
        rank = backend.job_ranks[rank]
        return f"rank {rank} on {_hosts[rank]}" if rank in _hosts else f"rank {rank}"

    names = [name(rank) + remark for rank, remark in sorted(missing.items())]
    if len(names) > _MOST_NAMES:
        names[_MOST_NAMES:] = [f"{len(names) - _MOST_NAMES} more"]
    whom = f"for {', '.join(names)}" if names else "although all ranks have arrived"
    me = name(backend.rank)
    with suppress(OSError, ValueError):  # A closed stderr is no reason to stop.
        sys.stderr.write(f"chainer_ub: {me} has waited {seconds:.1f} s to {purpose}, {whom}\n")
        sys.stderr.flush()


def meet(parent: Backend, first_report: float) -> list[str]:
    """Every rank's host. A collective, and the first, so that no roll can be called yet."""
    _hosts[parent.job_ranks[parent.rank]] = parent.host
    mine = numpy.array([f"+{parent.host}".encode()], f"S{_HOST_BYTES}")
    table = numpy.zeros(parent.size, mine.dtype)
    # A backend that fills the table only at the end makes a report name too many, at worst.
    all_met = parent.gather(mine.view("uint8"), table.view("uint8"), one_by_one=True)
    since, due = time.monotonic(), first_report

    def all_met_or_report() -> bool:
        nonlocal due
        if not (met := bool(all_met())) and (waited := time.monotonic() - since) >= due:
            absent = {r: "" for r, entry in enumerate(table) if not entry and r != parent.rank}
            _report(parent, waited, "make a communicator", absent)
            due = 2 * waited
        return met

    wait_until(all_met_or_report)
    names = [entry[1:].decode() for entry in table]
    _hosts.update(zip(parent.job_ranks, names, strict=True))
    return names


class _Answer(NamedTuple):
    arrivals: int  # At the series that was asked about.
    purpose: str | None  # Of the collective that the rank is in.
    idle: bool  # It waits there, and does not work.


@dataclass(eq=False, slots=True)
class _Wait:
    """Around a blocking call, during which it is among a roll's ``waits``."""

    waits: list[_Wait]
    purpose: str
    series: str
    arrival: int
    ranks: Sequence[int] | None
    polls: bool
    since: float
    due: float  # How long it will have lasted at the next report.
    call: int | None = None  # The roll call under way.
    called_at: float = 0.0
    answers: dict[int, _Answer] = field(default_factory=dict)

    def __enter__(self) -> None:
        self.waits.append(self)

    def __exit__(self, *error: object) -> None:
        self.waits.remove(self)


class Roll:
    """One group's waits on this rank, and the calls and answers about them.

    A wait is quiet until it is due. It then has a call under way until all have answered or the
    time for that is up, is reported, and is quiet again for as long as it has lasted.
    """

    def __init__(self, backend: Backend, first_report: float) -> None:
        self._backend, self._first_report = backend, first_report
        self._others = [rank for rank in range(backend.size) if rank != backend.rank]
        self._arrivals: Counter[str] = Counter()
        self._waits: list[_Wait] = []
        self._calls = itertools.count()
        self.tick = min(1.0, max(0.01, first_report / 10))
        self.has_thread = backend.threads_allowed  # If not, only ranks that poll ask and answer.
        if self._others:
            _rolls.append(self)
            if self.has_thread:
                _start_clerk()

    def waiting(self, purpose: str, series: str, ranks: Sequence[int] | None, polls: bool) -> _Wait:
        self._arrivals[series] += ranks is None
        arrival, since = self._arrivals[series], time.monotonic()
        return _Wait(self._waits, purpose, series, arrival, ranks, polls, since, self._first_report)

    def close(self) -> None:
        """After this, the thread makes no call to the backend."""
        with _rolls_lock:
            if self in _rolls:
                _rolls.remove(self)
                self._backend.notes()

    def attend(self) -> None:
        """A note has a call's number, and either the series that it asks about or the answer."""
        for rank, (call, content) in self._backend.notes():
            if isinstance(content, str):
                self._backend.tell(rank, (call, self._answer(content)))
                continue
            for wait in self._waits[:]:
                if wait.call == call:
                    wait.answers[rank] = content
        for wait in self._waits[:]:
            self._follow_up(wait, time.monotonic())

    def _answer(self, series: str) -> _Answer:
        waits = [wait for roll in _rolls for wait in roll._waits[:]]
        latest = max(waits, key=lambda wait: wait.since, default=None)
        naps = time.monotonic() - _last_nap < 2 * self.tick + 0.2
        idle = latest is not None and (naps or not latest.polls)
        return _Answer(self._arrivals[series], latest.purpose if latest else None, idle)

    def _follow_up(self, wait: _Wait, now: float) -> None:
        if wait.call is None:
            if now - wait.since >= wait.due:
                wait.call, wait.called_at, wait.answers = next(self._calls), now, {}
                for rank in self._others:
                    self._backend.tell(rank, (wait.call, wait.series))
        elif len(wait.answers) == len(self._others) or now - wait.called_at > 1 + 8 * self.tick:
            missing, others_wait = self._missing(wait), any(a.idle for a in wait.answers.values())
            is_awaited = others_wait and not self._answer(wait.series).idle
            if missing or not is_awaited:
                _report(self._backend, now - wait.since, wait.purpose, missing)
            wait.call, wait.due = None, 2 * (now - wait.since)

    def _missing(self, wait: _Wait) -> dict[int, str]:
        """Those that hold the others up, before those that are held up themselves."""
        busy, elsewhere, working = {}, {}, {}
        for rank in self._others if wait.ranks is None else wait.ranks:
            answer = wait.answers.get(rank)
            if answer is None:
                busy[rank] = " (does not answer)"
            elif wait.ranks is None and answer.arrivals >= wait.arrival:
                if answer.purpose and not answer.idle:
                    working[rank] = " (still at work)"
            elif answer.idle:
                elsewhere[rank] = f" (waits to {answer.purpose})"
            else:
                busy[rank] = ""
        return busy or elsewhere or working


def _attend() -> None:
    with _rolls_lock:
        for roll in _rolls:
            roll.attend()


@functools.cache
def _start_clerk() -> None:
    def attend_forever() -> None:
        while True:
            time.sleep(min((roll.tick for roll in _rolls[:]), default=1.0))
            _attend()

    with suppress(RuntimeError):  # With no thread to be had, the job does without reports.
        threading.Thread(target=attend_forever, name="chainer_ub roll", daemon=True).start()
