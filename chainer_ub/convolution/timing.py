"""Times candidates on a pass's own arrays, and stops where more timing would not pay.

A disturbance only ever adds time. So the least of several samples counts, and a sample is believed
only once another bears it out.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence

from chainer_ub.convolution import samples
from chainer_ub.convolution.database import Record, Timing
from chainer_ub.convolution.engine import Engine
from chainer_ub.convolution.executor import (
    Setup,
    filter_bytes,
    micro_batches,
    staged_filter,
    workspace_bytes,
)
from chainer_ub.convolution.problem import Array, Operands, Task
from chainer_ub.convolution.samples import Sample
from chainer_ub.native.errors import Failure, Refusal

_SAMPLE_SECONDS = 5e-4  # Quicker calls are timed several at once.
_ENOUGH_SECONDS = 0.06  # No more samples of one candidate after this.
_LONG_CALL_SECONDS = 0.25  # A larger micro-batch has nothing left to amortize.
_ODD_SIZES_SECONDS = 2.0  # What the 'all' policy may spend beyond the powers of two.
_HOPELESS = 1.5  # Times the best cost, for an algorithm that has stopped improving.
_HOPELESS_ON_A_PATCH = 2.0
_AGREEMENT = 1.25  # Samples within this ratio bear each other out.
_LARGE_PASSES = 5.0  # What timing on large images may cost.
REFUSED = Timing(math.inf, math.inf)


def _time(
    engine: Engine, task: Task, setup: Setup, operands: Operands, memory: Array, enough: float
) -> Timing:
    slots = len(operands.x) // setup.size
    opening = engine.clock()
    with micro_batches(task, setup, operands, memory) as run:
        opened = now = engine.clock()
        best, calls, done = math.inf, 1, 0
        for _ in range(4):
            start = now
            for call in range(done, done + calls):
                run(call % slots * setup.size)  # Moving on keeps the images cold, as in a pass.
            now, done = engine.clock(), done + calls
            best = min(best, (now - start) / calls)
            if now - opened >= enough:
                break
            calls = min(8, 1 + int(_SAMPLE_SECONDS / max(best, 1e-9)))
    return Timing(opened - opening + engine.clock() - now, best / task.problem.positions)


def once(engine: Engine, sample: Sample, memory: Array) -> Timing:
    return _time(engine, *sample, memory, 0)


def _costs(record: Record, task: Task, batch: int) -> dict[str, dict[int, float]]:
    """Seconds for the batch by algorithm and size, were all of it run in that one way."""
    costs: dict[str, dict[int, float]] = {}
    for (name, size, bands), timing in record.timings.items():
        if timing and bands == 1 and timing.per_position < math.inf:
            calls = timing.per_position * task.problem.positions * batch / size
            costs.setdefault(name, {})[size] = timing.setup + calls
    return costs


def _worth_timing(
    engine: Engine, setup: Setup, costs: Mapping[str, Mapping[int, float]], batch: int
) -> bool:
    own = costs.get(setup.algorithm.name, {})
    smaller = sorted(size for size in own if size < setup.size)
    if len(smaller) < 2:
        return True
    last, before = own[smaller[-1]], own[smaller[-2]]
    if min(last, before) * smaller[-1] / batch > _LONG_CALL_SECONDS:
        return False
    best = min(min(each.values()) for each in costs.values())
    is_level = 0.9 * before <= last <= _HOPELESS * before  # A leap may be a disturbance.
    if not is_level or (engine.is_erratic and setup.alone):
        return True
    return min(own.values()) < _HOPELESS * best


def measure(
    engine: Engine, task: Task, setups: Sequence[Setup], operands: Operands, record: Record
) -> set[tuple[str, int, int]]:
    """Gives each setup an entry in the record, but for those returned, which failed.

    The pass's output is used as scratch.
    """
    needs = {setup: workspace_bytes(task, setup) or 0 for setup in setups}
    for most in sorted(set(needs.values()), reverse=True):
        # Only taking the workspace can raise this; if it does, the largest setups drop out.
        with contextlib.suppress(MemoryError), engine.workspace(most, 0) as memory:
            with staged_filter(task, operands, memory) as staged:
                fitting = [setup for setup, size in needs.items() if size <= most]
                _Bench(engine, task, staged, memory, record).measure(fitting)
            break
    return {setup.key for setup in setups} - record.timings.keys()


def _is_odd(setup: Setup) -> bool:
    return not setup.alone and setup.size.bit_count() > 1


class _Bench:
    """One pass's arrays and workspace, while its setups are timed into the record.

    First each new algorithm gets a preview, which also warms it up. Then the setups are timed from
    the smallest size up. A rate is seconds for one output position of one image.
    """

    def __init__(
        self, engine: Engine, task: Task, operands: Operands, memory: Array, record: Record
    ) -> None:
        self._engine, self._task, self._operands = engine, task, operands
        self._memory, self._record, self._batch = memory, record, len(operands.x)
        self._is_large = not engine.is_erratic and samples.is_large(task.problem)
        self._touched = filter_bytes(task)
        self._previews: dict[str, float] = {}
        self._openings: dict[str, float] = {}  # The previews' setup, which hardly varies.
        self._spent = 0.0  # Seconds. Only large images have a budget.

    def measure(self, setups: Iterable[Setup]) -> None:
        ordered = sorted(setups, key=lambda setup: (_is_odd(setup), setup.size, setup.bands))
        self._operands[self._task.kind].fill(0)  # Page faults would be charged to the first.
        start = self._engine.clock()
        self._preview(ordered)
        self._spent = self._engine.clock() - start
        if self._is_large:
            ordered.sort(key=lambda setup: (_is_odd(setup), setup.size, self._behind(setup)))
        timings, odd_seconds = self._record.timings, 0.0
        for setup in ordered:
            costs = _costs(self._record, self._task, self._batch)
            if odd_seconds > _ODD_SIZES_SECONDS or not _worth_timing(
                self._engine, setup, costs, self._batch
            ):
                timings[setup.key] = None
            elif self._is_large and not self._is_affordable(setup):
                timings[setup.key] = self._estimate(setup)
            else:
                start = self._engine.clock()
                if timing := self._confirmed(setup):
                    timings[setup.key] = timing
                odd_seconds += self._engine.clock() - start if _is_odd(setup) else 0

    def _try(self, sample: Sample, enough: float) -> Timing | None:
        """None after a failure, which is not recorded: the next run may have more memory."""
        # Page faults again, but only as far as needed: with no limit, all may exceed the machine.
        needed = workspace_bytes(sample.task, sample.setup) or 0
        self._memory[self._touched : needed].fill(0)
        self._touched = max(self._touched, needed)
        try:
            return _time(self._engine, *sample, self._memory, enough)
        except (MemoryError, Failure):
            return None
        except Refusal:
            return REFUSED

    def _preview(self, ordered: Sequence[Setup]) -> None:
        """The algorithms take turns, so that one disturbance does not meet all samples of one."""
        firsts = {setup.algorithm.name: setup for setup in reversed(ordered)}
        due = {
            name: Sample(self._task, setup, self._operands)
            for name, setup in firsts.items()
            if math.isinf(self._rate(name))
        }
        if self._is_large:
            due = {name: samples.patch(whole, len(self._memory)) for name, whole in due.items()}
        for _ in range(3 if self._is_large else 1):
            for name, sample in list(due.items()):
                timing = self._try(sample, 0) or REFUSED
                self._openings[name] = min(timing.setup, self._openings.get(name, math.inf))
                rate = timing.per_position / sample.setup.size
                earlier = self._previews.get(name, math.inf)
                self._previews[name] = min(rate, earlier)
                if max(rate, earlier) <= _AGREEMENT * self._previews[name]:
                    del due[name]

    def _rate(self, name: str | None = None) -> float:
        """The best in the record, of one algorithm or of all."""
        timings = self._record.timings.items()
        rates = (t.per_position / size for (n, size, _), t in timings if t and name in (n, None))
        return min(rates, default=math.inf)

    def _expected(self, setup: Setup) -> float:
        name = setup.algorithm.name
        return min(self._rate(name), self._previews.get(name, math.inf))

    def _sample(self, setup: Setup) -> Sample:
        whole = Sample(self._task, setup, self._operands)
        return samples.two_bands(whole) if self._is_large else whole

    def _confirmed(self, setup: Setup) -> Timing | None:
        """Timed again if it is slower than expected, or if the preview was far off."""
        sample, expected = self._sample(setup), self._expected(setup)
        is_first = math.isinf(self._rate())
        enough = _ENOUGH_SECONDS
        if not self._engine.is_erratic:
            one_pass = self._pass_seconds(min(expected, self._rate()))
            enough = min(enough, one_pass / 16 if self._is_large else one_pass + _SAMPLE_SECONDS)
        start, found = self._engine.clock(), [self._try(sample, enough)]
        seconds = self._engine.clock() - start
        if found[0] is None or found[0] is REFUSED:
            return found[0]
        rate = found[0].per_position / setup.size
        self._spent += min(seconds, self._pass_seconds(expected)) if is_first else seconds
        is_alone = math.isinf(self._rate(setup.algorithm.name))
        is_doubtful = rate > _AGREEMENT * expected or (is_alone and _HOPELESS * rate < expected)
        if is_doubtful and (not self._is_large or is_first or self._has_time(seconds)):
            found.append(self._try(sample, enough))
            self._spent += self._engine.clock() - start - seconds
        found.append(Timing(self._openings.get(setup.algorithm.name, math.inf), math.inf))
        return Timing(*map(min, zip(*filter(None, found), strict=True)))

    def _pass_seconds(self, rate: float) -> float:
        return rate * self._task.problem.positions * self._batch

    def _has_time(self, seconds: float) -> bool:
        return self._spent + seconds <= _LARGE_PASSES * self._pass_seconds(self._rate())

    def _behind(self, setup: Setup) -> float:
        """How many times the best preview its algorithm's took; 1 without one."""
        own = self._previews.get(setup.algorithm.name, math.inf)
        return own / min(self._previews.values()) if 0 < own < math.inf else 1.0

    def _is_affordable(self, setup: Setup) -> bool:
        best, own = self._rate(), self._rate(setup.algorithm.name)
        if math.isinf(max(best, self._expected(setup))):
            return True  # There is nothing to compare.
        if self._behind(setup) > _HOPELESS_ON_A_PATCH:
            return False
        if setup.size > 1 and own < math.inf and self._expected(setup) > _HOPELESS * best:
            return False
        rate = own if own < math.inf else self._behind(setup) * best
        return self._has_time(rate * self._sample(setup).task.problem.positions * setup.size)

    def _estimate(self, setup: Setup) -> Timing | None:
        """A lower limit may leave no other choice, so each way to split an image needs a time."""
        name, best = setup.algorithm.name, self._rate()
        if any(
            t and (n, b) == (name, setup.bands) for (n, _, b), t in self._record.timings.items()
        ):
            return None
        own = self._rate(name)
        rate = own if own < math.inf else self._behind(setup) * best
        # With a margin, so that it does not beat what was measured.
        return Timing(self._openings.get(name, 0.0), _AGREEMENT * rate * setup.size)
