"""Finds a pass's options: those that fit, that match the reference, and their times."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from chainer_ub.convolution import bands, timing
from chainer_ub.convolution.database import Database, Record
from chainer_ub.convolution.engine import Algorithm, Engine
from chainer_ub.convolution.executor import Setup, workspace_bytes
from chainer_ub.convolution.planner import Option, micro_batch_sizes
from chainer_ub.convolution.problem import Operands, Task
from chainer_ub.convolution.progress import announce
from chainer_ub.convolution.verification import TOLERANCE, Probe

_BAND_CHOICES = 3  # Under WR, only the tallest bands that fit are worth a look.


class Settings(NamedTuple):
    limit: int = 64 * 2**20
    total: int | None = None
    """Turns WD on, and overrides ``limit``."""
    policy: str = "power_of_two"
    deterministic: bool = False
    show_tuning: bool = True


class Tuner:
    """For one task and batch size."""

    def __init__(
        self, engine: Engine, task: Task, batch: int, settings: Settings, database: Database
    ) -> None:
        self._engine, self._task, self._batch = engine, task, batch
        self._settings, self._database = settings, database
        self._record: Record = database.record(engine.key, task.family)
        self._sizes = micro_batch_sizes(settings.policy, batch)

    def options(self, operands: Operands, limit: int, layer: str) -> list[Option]:
        for tier in self._engine.tiers(self._task):
            fitting = {s: size for each in tier for s, size in self._fitting(each, limit)}
            unchecked = [
                each
                for each in dict.fromkeys(setup.algorithm for setup in fitting)
                if each.name not in self._record.errors
            ]
            if unchecked or self._untimed(list(fitting)):
                with announce(f"{layer} {self._task.kind!s}", self._settings.show_tuning):
                    self._tune(unchecked, list(fitting), operands)
            for each in tier:
                self._warn_if_wrong(each, layer)
            options = [
                Option(setup.algorithm.name, setup.size, times[1], size, times[0], setup.bands)
                for setup, size in fitting.items()
                if self._is_trusted(setup.algorithm) and (times := self._times(setup))
            ]
            if options:
                return options
        return []

    def least_workspace(self) -> int:
        """The smallest limit under which :meth:`options` finds something."""
        sizes = [
            workspace_bytes(self._task, setup)
            for tier in self._engine.tiers(self._task)
            for each in tier
            if self._is_trusted(each)
            for setup in (Setup(each, self._sizes[0]), *self._banded(each))
        ]
        return min(size for size in sizes if size is not None)

    def _banded(self, algorithm: Algorithm) -> list[Setup]:
        counts = bands.band_counts(self._task) if self._sizes[0] == 1 else []
        return [Setup(algorithm, 1, count) for count in counts]

    def _fitting(self, algorithm: Algorithm, limit: int) -> list[tuple[Setup, int]]:
        def within(setups: Sequence[Setup]) -> Iterator[tuple[Setup, int]]:
            for setup in setups:
                size = workspace_bytes(self._task, setup)
                if size is not None and size <= limit:
                    yield setup, size

        whole = list(within([Setup(algorithm, size) for size in self._sizes]))
        if self._settings.total is not None:  # WD may want any point of the front.
            return whole + list(within(self._banded(algorithm)))
        if whole and whole[0][0].size == self._sizes[0]:
            return whole
        return list(within(self._banded(algorithm)))[:_BAND_CHOICES]

    def _is_trusted(self, algorithm: Algorithm) -> bool:
        return self._record.errors.get(algorithm.name, 0) <= TOLERANCE[self._task.dtype]

    def _warn_if_wrong(self, algorithm: Algorithm, layer: str) -> None:
        if not self._is_trusted(algorithm):
            error = self._record.errors[algorithm.name]
            warnings.warn(
                f"chainer_ub will not use {algorithm.name} for {layer} {self._task.kind!s}: its "
                f"relative error against the reference is {error:.1e}",
                RuntimeWarning,
                stacklevel=2,
            )

    def _timed_sizes(self, setup: Setup) -> list[int]:
        return [
            size
            for (name, size, count), time in self._record.timings.items()
            if time and (name, count) == (setup.algorithm.name, setup.bands)
        ]

    def _untimed(self, setups: Sequence[Setup]) -> list[Setup]:
        def is_due(setup: Setup) -> bool:
            if timing.key(setup) in timings:
                return False
            if policy == "all" or (policy == "power_of_two" and setup.size.bit_count() == 1):
                return True
            # A short or uneven batch borrows the time of a size near it.
            name = setup.algorithm.name
            return not any(
                (other, count) == (name, setup.bands) and 2 * size >= setup.size
                for other, size, count in timings
            )

        policy, timings = self._settings.policy, self._record.timings
        if self._settings.deterministic:
            return []
        return [setup for setup in setups if self._is_trusted(setup.algorithm) and is_due(setup)]

    def _tune(
        self, unchecked: Sequence[Algorithm], setups: Sequence[Setup], operands: Operands
    ) -> None:
        if unchecked:
            probe = Probe(self._engine, self._task)
            self._record.errors.update({each.name: probe.error(each) for each in unchecked})
            del probe  # Its arrays would add to the workspace below.
        if untimed := self._untimed(setups):
            timing.measure(self._engine, self._task, untimed, operands, self._record)
        self._database.save(self._engine.key, self._task.family)

    def _times(self, setup: Setup) -> tuple[float, float] | None:
        """Seconds for the setup and for a micro-batch. None for a size that was passed over."""
        if self._settings.deterministic:
            if setup.bands == 1:
                return setup.algorithm.model(self._task, setup.size)
            split = bands.split(self._task, setup.bands)
            fixed, per_band = setup.algorithm.model(split.task, 1)
            return fixed, per_band * len(split.tops) * 1.2  # Bands are copied in and out.
        name, timings = setup.algorithm.name, self._record.timings
        size = setup.size
        if not timings.get(timing.key(setup)):
            timed = self._timed_sizes(setup)
            if not timed or size not in (self._batch, self._sizes[0]):
                return None
            size = min(timed, key=lambda other: abs(math.log(other / setup.size)))
        measured = timings[name, size, setup.bands]
        assert measured is not None
        # The setup hardly depends on the size, so the least is the one with the least noise.
        fixed = min(time.setup for key, time in timings.items() if time and key[0] == name)
        return fixed, measured.per_position * self._task.problem.positions * setup.size / size
