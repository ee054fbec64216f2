"""Times candidates on a pass's own arrays, and stops where more timing would not pay."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence

from chainer_ub.convolution.database import Record, Timing
from chainer_ub.convolution.engine import Engine
from chainer_ub.convolution.errors import Refusal
from chainer_ub.convolution.executor import (
    Setup,
    filter_bytes,
    micro_batches,
    staged_filter,
    workspace_bytes,
)
from chainer_ub.convolution.problem import Array, Operands, Task

_SAMPLE_SECONDS = 5e-4  # Quicker calls are timed several at once.
_ENOUGH_SECONDS = 0.06  # No more samples of one candidate after this.
_LONG_CALL_SECONDS = 0.25  # A larger micro-batch has nothing left to amortize.
_ODD_SIZES_SECONDS = 2.0  # What the 'all' policy may spend beyond the powers of two.
_HOPELESS = 1.5  # Times the best cost, for an algorithm that has stopped improving.


def _time(engine: Engine, task: Task, setup: Setup, operands: Operands, memory: Array) -> Timing:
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
            if now - opened > _ENOUGH_SECONDS:
                break
            calls = min(8, 1 + int(_SAMPLE_SECONDS / max(best, 1e-9)))
    return Timing(opened - opening + engine.clock() - now, best / task.problem.positions)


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
    if not smaller:
        return True
    last = smaller[-1]
    if own[last] * last / batch > _LONG_CALL_SECONDS:
        return False
    best = min(min(each.values()) for each in costs.values())
    improving = len(smaller) < 2 or own[last] < 0.9 * own[smaller[-2]]
    return improving or min(own.values()) < _HOPELESS * best or (engine.is_erratic and setup.alone)


def measure(
    engine: Engine, task: Task, setups: Sequence[Setup], operands: Operands, record: Record
) -> set[tuple[str, int, int]]:
    """Gives each setup an entry in the record, but for those returned, which lacked memory.

    The pass's output is used as scratch.
    """
    needs = {setup: workspace_bytes(task, setup) or 0 for setup in setups}
    for most in sorted(set(needs.values()), reverse=True):
        # Only taking the workspace can raise this; if it does, the largest setups drop out.
        with contextlib.suppress(MemoryError), engine.workspace(most, 0) as memory:
            with staged_filter(task, operands, memory) as staged:
                fitting = {setup: size for setup, size in needs.items() if size <= most}
                _measure_in(engine, task, fitting, staged, memory, record)
            break
    return {setup.key for setup in setups} - record.timings.keys()


def _measure_in(
    engine: Engine,
    task: Task,
    setups: Mapping[Setup, int],
    operands: Operands,
    memory: Array,
    record: Record,
) -> None:
    def is_odd(setup: Setup) -> bool:
        return not setup.alone and setup.size.bit_count() > 1

    batch, odd_seconds, touched = len(operands.x), 0.0, filter_bytes(task)
    operands[task.kind].fill(0)  # Page faults would be charged to whoever came first.
    for setup in sorted(setups, key=lambda setup: (is_odd(setup), setup.size, setup.bands)):
        costs = _costs(record, task, batch)
        if odd_seconds > _ODD_SIZES_SECONDS or not _worth_timing(engine, setup, costs, batch):
            record.timings[setup.key] = None
            continue
        # Likewise, but only as far as needed: with no limit, the whole may exceed the machine.
        memory[touched : setups[setup]].fill(0)
        touched = max(touched, setups[setup])
        start = engine.clock()
        try:
            record.timings[setup.key] = _time(engine, task, setup, operands, memory)
        except Refusal:
            record.timings[setup.key] = Timing(math.inf, math.inf)
        except MemoryError:
            pass  # Not recorded: the next run may have more.
        odd_seconds += engine.clock() - start if is_odd(setup) else 0
