"""The first tuning of a pass on a CPU, for the cost of a few passes.

The cost models rank the algorithms well enough to rule most of them out. The rest are timed on a
part of the batch. What the models got wrong is found later, by a review.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from chainer_ub.convolution import samples, timing
from chainer_ub.convolution.database import Record, Timing
from chainer_ub.convolution.engine import Algorithm, Engine
from chainer_ub.convolution.executor import Setup, filter_bytes, staged_filter, workspace_bytes
from chainer_ub.convolution.problem import Array, Operands, Pass, Task, ceil_div
from chainer_ub.convolution.samples import Sample
from chainer_ub.native.errors import Failure, Refusal

_CONTENDERS = 4
_IN_CONTENTION = 1.7  # Times the best modelled cost.
_PASSES = 3.0  # What a call of each contender may cost together, if there are more than two.
_CLOSE, _WITHIN_REACH = 1.1, 1.4  # Times the best measured cost.
_TYPICAL = 1.12  # A sample's modelled cost for an image, over its algorithm's best.
_SHORTEST_SECONDS = 2e-4  # Modelled. A quicker sample would time the call itself.
_OUT_OF_LINE = 1.6  # Times the least ratio of measured to modelled time.
_PAGE_BYTES = 4096

Model = Callable[[Setup], tuple[float, float]]
"""Seconds for the setup, and for a micro-batch."""


def cost(seconds: tuple[float, float], setup: Setup, batch: int) -> float:
    return seconds[0] + seconds[1] * batch / setup.size


def shortlist(
    fitting: Mapping[Algorithm, Sequence[Setup]], model: Model, batch: int
) -> list[Setup]:
    """For each algorithm that may win, the favourite first, the least that tells its speed."""
    ranked = []
    for setups in fitting.values():
        costs = {setup: cost(model(setup), setup, batch) for setup in setups}
        best = min(costs.values())
        typical = [setup for setup in setups if costs[setup] <= _TYPICAL * best]
        typical.sort(key=lambda setup: (setup.size, -setup.bands))
        lasting = (setup for setup in typical if model(setup)[1] >= _SHORTEST_SECONDS)
        ranked.append((best, next(lasting, typical[-1])))
    ranked.sort(key=lambda pair: pair[0])
    chosen, spent = [], 0.0
    for rank, (best, setup) in enumerate(ranked[:_CONTENDERS]):
        spent += sum(model(setup))
        if best <= _IN_CONTENTION * ranked[0][0] and (rank < 2 or spent <= _PASSES * ranked[0][0]):
            chosen.append(setup)
    return chosen


def measure(
    engine: Engine,
    task: Task,
    modelled: Mapping[Setup, float],
    operands: Operands,
    record: Record,
    limit: int,
) -> set[tuple[str, int, int]]:
    """Like ``timing.measure``, for setups with their modelled seconds for the batch."""
    needs = {setup: workspace_bytes(task, setup) or 0 for setup in modelled}
    most = max(needs.values())
    # Each larger workspace is fresh pages, which cost more than a pass. So it grows in leaps.
    roomy = min(limit, 4 ** ceil_div(most.bit_length(), 2))
    try:
        with (
            engine.workspace(roomy, limit) as memory,
            staged_filter(task, operands, memory) as staged,
        ):
            _race(engine, task, modelled, staged, memory[:most], record)
    except MemoryError:
        return {max(needs, key=needs.__getitem__).key}
    return {setup.key for setup in modelled} - record.timings.keys()


def _doubtful(
    costs: Mapping[Setup, float], modelled: Mapping[Setup, float], is_cheap: bool
) -> set[Setup]:
    """Those that a disturbance may have met, and if it is cheap to ask again, all that may win."""
    if len(costs) < 2:
        return set()
    best, favourite = min(costs.values()), min(costs, key=modelled.__getitem__)
    usual = min(costs[setup] / modelled[setup] for setup in costs)
    return {
        setup
        for setup, seconds in costs.items()
        if seconds > _OUT_OF_LINE * usual * modelled[setup]
        or (setup == favourite and seconds > _CLOSE * best)
        or (is_cheap and seconds <= _WITHIN_REACH * best)
    }


def _race(
    engine: Engine,
    task: Task,
    modelled: Mapping[Setup, float],
    operands: Operands,
    memory: Array,
    record: Record,
) -> None:
    """One call each, in turns, and a second of those in doubt."""
    batch, positions = len(operands.x), task.problem.positions
    due = {setup: samples.part(Sample(task, setup, operands), len(memory)) for setup in modelled}
    # Page faults would be charged to the first.
    memory[filter_bytes(task) :: _PAGE_BYTES] = 0
    images = None if task.kind is Pass.BACKWARD_FILTER else max(setup.size for setup in modelled)
    written = operands[task.kind][:images]
    if written.flags.c_contiguous:
        written.reshape(-1)[:: _PAGE_BYTES // written.itemsize] = 0
    found: dict[Setup, Timing] = {}
    for _ in range(2):
        for setup, sample in list(due.items()):
            try:
                taken = timing.once(engine, sample, memory)
            except (MemoryError, Failure):
                del due[setup]
                continue
            except Refusal:
                taken = timing.REFUSED
            found[setup] = Timing(*map(min, taken, found.get(setup, taken)))
        costs = {s: cost((t.setup, t.per_position * positions), s, batch) for s, t in found.items()}
        share = sum(s.setup.size * s.task.problem.positions for s in due.values()) / positions
        doubtful = _doubtful(costs, modelled, is_cheap=share <= batch)
        due = {setup: sample for setup, sample in due.items() if setup in doubtful}
    record.timings.update({setup.key: time for setup, time in found.items()})
