"""Finds a pass's options: those that fit, that match the reference, and their times."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from chainer_ub.convolution import bands, survey, timing
from chainer_ub.convolution.database import Database, Record, Timing
from chainer_ub.convolution.engine import Algorithm, Engine
from chainer_ub.convolution.executor import Setup, inner_task, workspace_bytes
from chainer_ub.convolution.planner import Option, Plan, micro_batch_sizes, pareto_front
from chainer_ub.convolution.problem import Operands, Task
from chainer_ub.convolution.progress import announce
from chainer_ub.convolution.verification import BROKEN, Verifier
from chainer_ub.native.errors import Refusal, warn

_BAND_CHOICES = 3  # Under WR, only the tallest bands that fit are worth a look.
_WORTH_A_LOOK, _WORTH_A_REVIEW = 2.2, 4.0  # Times the best modelled cost, on a CPU.
_REVIEWED = 6  # Algorithms at most, besides those that have times.
_PASSES_UNTIL_REVIEW = 16, 128, 2048, 16384  # By the record's trust.
_SAME_PLAN = 1.15  # A review that changes the pass's time by less bears the record out.
_STALE = 2.0  # A stored time that a review misses by more no longer holds.


class Constraints(NamedTuple):
    limit: int = 64 * 2**20
    total: int | None = None
    """Turns WD on, and overrides ``limit``."""
    policy: str = "power_of_two"
    deterministic: bool = False
    show_tuning: bool = True

    @property
    def ceiling(self) -> int:
        """The most that any one pass may take."""
        return self.limit if self.total is None else self.total


class Tuner:
    """Holds the record of one task and batch size, and what this process has had to rule out."""

    def __init__(
        self,
        engine: Engine,
        task: Task,
        batch: int,
        settings: Constraints,
        database: Database,
        verifier: Verifier,
    ) -> None:
        self._engine, self._task, self._batch = engine, task, batch
        self._settings, self._database, self._verifier = settings, database, verifier
        self._models: dict[Setup, tuple[float, float]] = {}
        self._workspaces: dict[Setup, int | None] = {}
        self.record: Record = database.record(engine.key, task.family)
        self._sizes = micro_batch_sizes(settings.policy, batch)
        self.limit = settings.ceiling
        self.dropped: set[tuple[str, int, int]] = set()
        """What failed in this process, for want of memory or in a real pass."""
        self.remark = ""
        """For ``explain``: what :meth:`options` could not use, and why."""

    def options(
        self, operands: Operands, layer: str, thorough: bool = False, contained: bool = False
    ) -> list[Option]:
        """Empty, unless some of them add up to the batch. ``contained`` ones spread no NaNs."""
        remarks, options, settings = [self._engine.remark], [], self._settings
        # WD wants every point of the front, and no model knows cuDNN.
        thorough |= (
            settings.total is not None or settings.policy == "all" or self._engine.is_erratic
        )
        find = self._study if thorough or settings.deterministic else self._survey
        for tier in self._engine.tiers(self._task):
            offered = [each for each in tier if not (contained and each.spreads(self._task))]
            fitting = find(offered, operands, f"{layer} {self._task.kind!s}")
            algorithms = list(dict.fromkeys(setup.algorithm for setup in fitting))
            remarks += [self._complain(each, layer) for each in algorithms if self._is_wrong(each)]
            remarks += [f"{each.name} failed" for each in algorithms if self._has_failed(each)]
            options += self._options(fitting)
            if self._add_up(options):
                self.remark = self.remark if contained else "; ".join(filter(None, remarks))
                return options
            if tier:
                remarks.append(f"fell back: {self._engine.name} offers nothing that works here")
        return []

    def _options(self, fitting: Mapping[Setup, int]) -> list[Option]:
        return [option for pair in fitting.items() if (option := self._option(*pair))]

    def _add_up(self, options: Sequence[Option]) -> bool:
        is_divisor = any(self._batch % option.size == 0 for option in options)
        return is_divisor or bool(pareto_front(options, self._batch))

    def _study(
        self, tier: Sequence[Algorithm], operands: Operands, subject: str
    ) -> dict[Setup, int]:
        """Checks every algorithm, and times every setup, that the record lacks."""
        fitting = self._candidates(tier)
        algorithms = dict.fromkeys(setup.algorithm for setup in fitting)
        unchecked = [each for each in algorithms if each.name not in self.record.errors]
        if unchecked or self._untimed(list(fitting)):
            # Comparing a new build of kernels that have their times is over at once.
            timed = {name for name, _, _ in self.record.timings}
            is_slow = not unchecked or any(each.name not in timed for each in unchecked)
            with announce(subject, self._settings.show_tuning and is_slow):
                self._check(unchecked)
                if untimed := self._untimed(list(fitting)):
                    self.record.trust = self.record.trust if timed else 1
                    self.dropped |= timing.measure(
                        self._engine, self._task, untimed, operands, self.record
                    )
                self._database.save_soon(self._engine.key, self._task.family)
        return fitting

    def _survey(
        self, tier: Sequence[Algorithm], operands: Operands, subject: str
    ) -> dict[Setup, int]:
        """Times the few that the models favour, and checks the fastest, until one passes."""
        record, tried = self.record, {}
        before = len(record.timings), len(record.errors)
        with contextlib.ExitStack() as stack:
            is_announced = False
            while fitting := self._plausible([each for each in tier if each not in tried]):
                shortlist = survey.shortlist(fitting, self._modelled, self._batch)
                if due := [setup for setup in shortlist if not self._can_borrow(setup)]:
                    if not is_announced:
                        stack.enter_context(announce(subject, self._settings.show_tuning))
                    is_announced, record.trust = True, record.trust if record.timings else 1
                    modelled = {setup: self._cost(self._modelled, setup) for setup in due}
                    failed = survey.measure(
                        self._engine, self._task, modelled, operands, record, self.limit
                    )
                    self.dropped |= failed
                    if failed:
                        continue
                setups = [setup for each in fitting.values() for setup in each]
                fastest = min(setups, key=lambda setup: self._cost(self._measured, setup)).algorithm
                self._check([fastest] * (fastest.name not in record.errors))
                tried[fastest] = fitting[fastest]
                if self._add_up(self._options(dict(self._within(tried[fastest])))):
                    break
        if before != (len(record.timings), len(record.errors)):
            self._database.save_soon(self._engine.key, self._task.family)
        checked = {each: setups for each, setups in fitting.items() if each.name in record.errors}
        return dict(self._within([s for setups in (checked | tried).values() for s in setups]))

    def _plausible(self, tier: Sequence[Algorithm]) -> dict[Algorithm, list[Setup]]:
        """Some sizes of the algorithms that have times, or that the models do not rule out.

        Laying out a job for every size would take longer than timing does.
        """
        timed = {(name, size) for (name, size, _), time in self.record.timings.items() if time}
        names, few = {name for name, _ in timed}, {*self._sizes[::-2], self._sizes[0]}

        def usable(setups: Iterable[Setup]) -> Iterator[Setup]:
            return (setup for setup, _ in self._within(setups) if setup.key not in self.dropped)

        def sizes(each: Algorithm) -> list[Setup]:
            setups = [s for s in self._whole(each) if s.size in few or s.key[:2] in timed]
            if (whole := list(usable(setups))) and whole[0].size == self._sizes[0]:
                return whole
            return whole + list(usable(self._banded(each)))[:_BAND_CHOICES]

        rough = {}
        for each in tier:
            if each.is_promising(self._task):
                largest = next(usable(self._whole(each)[-1:]), None)
                is_offered = largest or self._workspace(self._whole(each)[0]) is not None
                if setups := [largest] if largest else sizes(each) if is_offered else []:
                    rough[each] = min(self._cost(self._modelled, setup) for setup in setups)
        most = _WORTH_A_LOOK * min(rough.values(), default=0)
        return {a: sizes(a) for a, cost in rough.items() if cost <= most or a.name in names}

    def _cost(self, seconds: survey.Model, setup: Setup) -> float:
        return survey.cost(seconds(setup), setup, self._batch)

    def _can_borrow(self, setup: Setup) -> bool:
        """A short or uneven batch borrows the time of a size near it."""
        return setup.key in self.record.timings or any(
            time and (name, count) == (setup.algorithm.name, setup.bands) and 2 * size > setup.size
            for (name, size, count), time in self.record.timings.items()
        )

    def count_pass(self) -> bool:
        """Whether a review is due. Each waits longer, so that all cost little of a run."""
        record = self.record
        if self._settings.deterministic:
            return False
        record.passes += 1
        wait = _PASSES_UNTIL_REVIEW[min(record.trust, len(_PASSES_UNTIL_REVIEW) - 1)]
        return record.passes > max(record.reviewed_at + wait, 4 * record.reviewed_at)

    def review(self, operands: Operands, before: Sequence[Option]) -> bool:
        """Measures afresh, in case a disturbance has hidden a better plan. False if it cannot.

        The pass's output is used as scratch.
        """
        record = self.record
        old, record.timings, record.reviewed_at = record.timings, {}, record.passes
        after: list[Option] = []
        try:
            for tier in self._engine.tiers(self._task):
                fitting = self._worth_reviewing(self._candidates(tier), old)
                algorithms = dict.fromkeys(setup.algorithm for setup in fitting)
                self._check([each for each in algorithms if each.name not in record.errors])
                if untimed := self._untimed(list(fitting)):
                    timing.measure(self._engine, self._task, untimed, operands, record)
                for key in (setup.key for setup in untimed):
                    new, stored = record.timings.get(key), old.get(key)
                    if new and stored and new.per_position <= _STALE * stored.per_position:
                        record.timings[key] = Timing(*map(min, new, stored))
                if self._add_up(options := self._options(fitting)):
                    after = options
                    break
        finally:
            if not after:
                record.timings = old
        if after:
            seconds = [pareto_front(each, self._batch)[-1].seconds for each in (before, after)]
            record.trust = record.trust + 1 if max(seconds) <= _SAME_PLAN * min(seconds) else 1
            self._database.save(self._engine.key, self._task.family, replace=True)
        return bool(after)

    def _worth_reviewing(
        self, fitting: dict[Setup, int], timed: Iterable[tuple[str, int, int]]
    ) -> dict[Setup, int]:
        if self._engine.is_erratic or self._settings.total is not None:
            return fitting
        costs = {setup: self._cost(self._modelled, setup) for setup in fitting}
        most = _WORTH_A_REVIEW * min(costs.values(), default=0)
        ranked = (
            s.algorithm.name for s in sorted(costs, key=costs.__getitem__) if costs[s] <= most
        )
        names = {key[0] for key in timed}.union(list(dict.fromkeys(ranked))[:_REVIEWED])
        return {setup: size for setup, size in fitting.items() if setup.algorithm.name in names}

    def revisit(self, plan: Plan) -> list[Option]:
        """The options of a plan for another image size of the family, if all of them still fit."""
        setups = [Setup.of(self._engine, self._task, s.option, self._batch) for s in plan.segments]
        options = [option for pair in self._within(setups) if (option := self._option(*pair))]
        return options if len(options) == len(setups) else []

    def least_workspace(self) -> int | None:
        """The smallest limit under which :meth:`options` finds something, if there is one."""
        sizes = [
            workspace_bytes(self._task, setup)
            for tier in self._engine.tiers(self._task)
            for each in tier
            if each.is_promising(self._task) and not self._is_wrong(each)
            for setup in (self._whole(each)[0], *self._banded(each))
        ]
        return min((size for size in sizes if size is not None), default=None)

    def _candidates(self, tier: Sequence[Algorithm]) -> dict[Setup, int]:
        promising = [each for each in tier if each.is_promising(self._task)]
        return {setup: size for each in promising for setup, size in self._fitting(each)}

    def _whole(self, algorithm: Algorithm) -> list[Setup]:
        return [Setup(algorithm, size, alone=size == self._batch) for size in self._sizes]

    def _banded(self, algorithm: Algorithm) -> list[Setup]:
        counts = bands.band_counts(self._task) if self._sizes[0] == 1 else []
        return [Setup(algorithm, 1, count) for count in counts]

    def _workspace(self, setup: Setup) -> int | None:
        if setup not in self._workspaces:
            self._workspaces[setup] = workspace_bytes(self._task, setup)
        return self._workspaces[setup]

    def _within(self, setups: Iterable[Setup]) -> Iterator[tuple[Setup, int]]:
        for setup in setups:
            size = self._workspace(setup)
            if size is not None and size <= self.limit:
                yield setup, size

    def _fitting(self, algorithm: Algorithm) -> list[tuple[Setup, int]]:
        whole = list(self._within(self._whole(algorithm)))
        if self._settings.total is not None:  # WD may want any point of the front.
            return whole + list(self._within(self._banded(algorithm)))
        if whole and whole[0][0].size == self._sizes[0]:
            return whole
        return whole + list(self._within(self._banded(algorithm)))[:_BAND_CHOICES]

    def _is_wrong(self, algorithm: Algorithm) -> bool:
        return self.record.errors.get(algorithm.name, 0) > algorithm.tolerance(self._task)

    def _has_failed(self, algorithm: Algorithm) -> bool:
        is_unchecked = algorithm.name not in self.record.errors
        return is_unchecked or any(name == algorithm.name for name, _, _ in self.dropped)

    def _is_usable(self, setup: Setup) -> bool:
        is_checked = setup.algorithm.name in self.record.errors
        return is_checked and not self._is_wrong(setup.algorithm) and setup.key not in self.dropped

    def _check(self, algorithms: Sequence[Algorithm]) -> None:
        """One that cannot run the probe stays unchecked, and so unused."""
        compare = self._verifier.comparer(self._engine, self._task, self.limit)
        for algorithm in algorithms:
            with contextlib.suppress(MemoryError, Refusal):
                if (error := compare(algorithm)) is not None:
                    self.record.errors[algorithm.name] = error

    def _complain(self, algorithm: Algorithm, layer: str) -> str:
        error = self.record.errors[algorithm.name]
        if error > BROKEN and not algorithm.is_speculative:
            warn(
                f"will not use {algorithm.name} for {layer} {self._task.kind!s}: its "
                f"relative error against the reference is {error:.1e}"
            )
        return f"{algorithm.name} is off by {error:.0e}"

    def _untimed(self, setups: Sequence[Setup]) -> list[Setup]:
        def is_due(setup: Setup) -> bool:
            if setup.key in timings:
                return False
            if policy == "all" or (policy == "power_of_two" and setup.size.bit_count() == 1):
                return True
            # A short or uneven batch borrows the time of a size near it.
            return not any(
                (name, count) == (setup.algorithm.name, setup.bands) and 2 * size >= setup.size
                for name, size, count in timings
            )

        policy, timings = self._settings.policy, self.record.timings
        if self._settings.deterministic:
            return []
        return [setup for setup in setups if self._is_usable(setup) and is_due(setup)]

    def _option(self, setup: Setup, workspace: int) -> Option | None:
        if not self._is_usable(setup):
            return None
        fixed, each = (self._modelled if self._settings.deterministic else self._measured)(setup)
        if math.isinf(each):
            return None
        return Option(setup.algorithm.name, setup.size, each, workspace, fixed, setup.bands)

    def _modelled(self, setup: Setup) -> tuple[float, float]:
        if setup not in self._models:
            split, inner = inner_task(self._task, setup)
            fixed, each = setup.algorithm.model(inner, setup.size)
            # Bands are copied in and out.
            self._models[setup] = fixed, each * len(split.tops) * 1.2 if split else each
        return self._models[setup]

    def _measured(self, setup: Setup) -> tuple[float, float]:
        """Seconds for the setup and for a micro-batch; infinite if refused or passed over."""
        timed = {
            (size, count): time
            for (name, size, count), time in self.record.timings.items()
            if time and name == setup.algorithm.name
        }
        sizes = [size for size, count in timed if count == setup.bands]
        # Every batch needs a plan, so the smallest size and the whole may borrow a time.
        if not sizes or setup.size not in (*sizes, self._batch, self._sizes[0]):
            return 0.0, math.inf
        size = min(sizes, key=lambda other: abs(math.log(other / setup.size)))
        seconds = timed[size, setup.bands].per_position * self._task.problem.positions
        near = Setup(setup.algorithm, size, setup.bands)
        if size == setup.size or self._engine.is_erratic or self._workspace(near) is None:
            seconds *= setup.size / size
        else:
            seconds *= self._modelled(setup)[1] / self._modelled(near)[1]
        # The setup hardly depends on the size, so the least is the one with the least noise.
        fixed = min(time.setup for time in timed.values())
        return fixed, seconds
