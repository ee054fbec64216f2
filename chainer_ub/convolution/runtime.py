"""Runs one pass: finds its plan, tuning if need be, and remembers it."""

from __future__ import annotations

import atexit
import math
import os
import threading
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy

from chainer_ub._tables import format_bytes
from chainer_ub.convolution import executor, volumes
from chainer_ub.convolution.database import Database, default_path
from chainer_ub.convolution.division import Demand, Divider
from chainer_ub.convolution.engine import Engine
from chainer_ub.convolution.planner import (
    Option,
    Plan,
    WorkspaceLimitError,
    fastest_plan,
    pareto_front,
)
from chainer_ub.convolution.problem import Array, Operands, Pass, Problem, Task, per_channel
from chainer_ub.convolution.tuner import Constraints, Tuner
from chainer_ub.convolution.verification import Verifier
from chainer_ub.native.errors import Refusal

_REMEMBERED = 4096  # Ever-changing image sizes must not fill the memory.

_Value = TypeVar("_Value")


class Caller(NamedTuple):
    """Where a pass stands in the network."""

    name: str = ""
    identity: Hashable = None
    is_forward: bool = True
    """False for all that backpropagation runs, whatever the kind of pass."""
    is_inference: bool = False


class Request(NamedTuple):
    """A pass that a layer wants run, without its arrays."""

    engine: Engine
    task: Task
    batch: int
    settings: Constraints
    caller: Caller

    @property
    def key(self) -> Hashable:
        """What decides the options, whichever layer calls."""
        return self.engine, self.task, self.batch, self.settings

    @property
    def subject(self) -> str:
        return f"{self.caller.name or 'convolution'} ({self.task.problem})"


class Entry(NamedTuple):
    """A plan in use, as ``explain`` shows it."""

    layer: str
    task: Task
    batch: int
    plan: Plan
    settings: Constraints
    is_divided: bool
    remark: str


@dataclass
class _Choices:
    tuner: Tuner
    options: list[Option]
    plans: dict[int | None, tuple[Plan, executor.Run]] = field(default_factory=dict)
    """By WD's share."""
    entries: dict[tuple[str, int | None], Entry] = field(default_factory=dict)
    """By layer and share."""


class _Tracing(threading.local):
    calls: list[Request] | None = None
    """While this is a list, passes are added to it and write zeros."""


tracing = _Tracing()


def _remember(memory: dict[Any, _Value], key: Hashable, value: _Value) -> _Value:
    memory[key] = value
    if len(memory) > _REMEMBERED:
        del memory[next(iter(memory))]
    return value


def _check_shapes(problem: Problem, kind: Pass, operands: Operands) -> None:
    """The kernels trust these, and Chainer's own checks can be turned off."""
    x, w, y, bias = operands
    wanted = *problem.shapes(len(x)), operands[kind].shape[1:2]
    if (x.shape, w.shape, y.shape, wanted[3] if bias is None else bias.shape) == wanted:
        return
    for name, array, shape in zip(("x", "W", "y", "b"), operands, wanted, strict=True):
        if array is not None and array.shape != shape:
            raise ValueError(
                f"convolution {problem} needs {name} of shape {shape}, not {array.shape}"
            )


def _is_finite(task: Task, result: Array) -> bool:
    """A NaN among the images reaches every channel of its group, so one channel tells."""
    p = task.problem
    if task.kind is Pass.BACKWARD_FILTER:
        parts = [result[:: p.group_out], result[:, 0]]
    else:
        parts = [result[:, :: p.group_out if task.kind is Pass.FORWARD else p.group_in]]
    usual = numpy.setbufsize(512)  # NumPy 1 would take a buffer of 8,192 values, past the limit.
    try:
        return all(math.isfinite(part.max()) and math.isfinite(part.min()) for part in parts)
    finally:
        numpy.setbufsize(usual)


class Runtime:
    """A process's plans, behind one lock. ``entries`` is what ``explain`` shows.

    A request is new, or has its options in ``_choices``. A new one takes the plan of a precedent,
    which differs only in image size, or else is tuned. It then runs its plan until that fails or a
    review is due, and either renews its options. Under WD, a divider gives it a share.
    """

    def __init__(self) -> None:
        self.entries: dict[Hashable, Entry] = {}
        self.lock = threading.RLock()
        self._choices: dict[Hashable, _Choices] = {}
        self._precedents: dict[tuple[Hashable, ...], tuple[Plan, str]] = {}
        self._dividers: dict[Hashable, Divider] = {}
        self._database: Database | None = None
        self._verifier = Verifier()

    @property
    def database(self) -> Database:
        path = default_path().absolute()
        if self._database is None or self._database.path != path:
            self.save()
            self._database = Database(path)
        return self._database

    def save(self) -> None:
        """Writes the measurements that are still waiting."""
        if self._database:
            self._database.flush()

    def save_passes(self) -> None:
        self.save()
        if self._database:
            self._database.save_passes()

    def run(
        self,
        engine: Engine,
        problem: Problem,
        kind: Pass,
        operands: Operands,
        settings: Constraints,
        caller: Caller,
    ) -> None:
        """Writes the pass's result into its operand."""
        _check_shapes(problem, kind, operands)
        if not (operands.x.size and operands.w.size and operands.y.size):
            bias = operands.bias
            operands[kind][...] = 0 if bias is None else per_channel(bias, operands[kind])
            return
        if problem.depth:
            engine, problem, operands = volumes.simplest(engine, problem, operands)
        call = Request(
            engine, engine.task(problem, kind, operands), len(operands.x), settings, caller
        )
        if tracing.calls is not None:
            tracing.calls.append(call)
            operands[kind].fill(0)
            return
        with self.lock:
            choices = self._choices.get(call.key) or self._choose(call, operands)
            if choices.tuner.count_pass():
                choices = self._review(call, operands, choices)
            if self._database and self._database.waiting:
                self._database.flush_if_due()
            share = None if settings.total is None else self._share(call, choices.options)
            plan, execute = self._plan(call, choices, share)
        while True:
            try:
                return execute(operands, choices.tuner.limit)
            except (MemoryError, Refusal) as error:
                with self.lock:
                    if not self._replace(call, operands, choices, plan, error):
                        raise
                    plan, execute = self._plan(call, choices, share)

    def _review(self, call: Request, operands: Operands, choices: _Choices) -> _Choices:
        if not choices.tuner.review(operands, choices.options):
            return choices
        tuner = choices.tuner
        self._choices = {
            k: v for k, v in self._choices.items() if v.tuner.record is not tuner.record
        }
        family = self._kin(call)[:2]
        self._precedents = {k: v for k, v in self._precedents.items() if k[:2] != family}
        for divider in self._dividers.values():
            divider.reconsider()
        choices = _Choices(tuner, self._options(call, operands, tuner))
        return _remember(self._choices, call.key, choices)

    def _replace(
        self, call: Request, operands: Operands, choices: _Choices, plan: Plan, error: Exception
    ) -> bool:
        """Rules out a plan that was measured with more memory free, or for a nearby shape."""
        if isinstance(error, MemoryError) and plan.workspace:
            choices.tuner.limit = plan.workspace - 1
        else:
            choices.tuner.dropped |= {segment.option.key for segment in plan.segments}
        if options := choices.tuner.options(operands, call.subject):
            choices.options, choices.plans, choices.entries = options, {}, {}
        else:
            self._choices.pop(call.key, None)  # The next call starts afresh.
        return bool(options)

    def tune(self, call: Request, operands: Operands) -> list[Option]:
        """All of a pass's options, for one who has the time. Some add up to its batch."""
        return self._options(call, operands, self._tuner(call, call.task), thorough=True)

    def _options(
        self, call: Request, operands: Operands, tuner: Tuner, thorough: bool = False
    ) -> list[Option]:
        return tuner.options(operands, call.subject, thorough) or self._refuse(call)

    def _tuner(self, call: Request, task: Task) -> Tuner:
        return Tuner(call.engine, task, call.batch, call.settings, self.database, self._verifier)

    def _choose(self, call: Request, operands: Operands) -> _Choices:
        tuner, options = self._tuner(call, call.task), []
        # Weighing every option again for each new image size would cost more than it gains.
        if precedent := self._precedents.get(self._kin(call)):
            options, tuner.remark = tuner.revisit(precedent[0]), precedent[1]
        choices = _Choices(tuner, options or self._options(call, operands, tuner))
        return _remember(self._choices, call.key, choices)

    def _kin(self, call: Request) -> tuple[Hashable, ...]:
        return call.engine, call.task.family, call.batch, call.settings

    def _plan(
        self, call: Request, choices: _Choices, share: int | None
    ) -> tuple[Plan, executor.Run]:
        engine, task, batch, settings, caller = call
        remark = choices.tuner.remark
        if share not in choices.plans:
            limit = settings.ceiling if share is None else share
            # A share fitted to another image size may be too small for this one.
            plan = fastest_plan(choices.options, batch, limit)
            plan = plan or pareto_front(choices.options, batch)[0]
            execute = executor.prepare(engine, task, plan, batch)
            if any(engine.algorithm(task, s.option.algorithm).spreads(task) for s in plan.segments):
                execute = partial(self._contain, call, choices.tuner, limit, execute)
            choices.plans[share] = plan, execute
            if settings.total is None and not settings.deterministic:
                _remember(self._precedents, self._kin(call), (plan, remark))
        plan, execute = choices.plans[share]
        if not (entry := choices.entries.get((caller.name, share))):
            entry = Entry(caller.name, task, batch, plan, settings, share is not None, remark)
            _remember(choices.entries, (caller.name, share), entry)
        _remember(self.entries, (caller.name, task, batch), entry)
        return plan, execute

    def _contain(
        self,
        call: Request,
        tuner: Tuner,
        share: int,
        run: executor.Run,
        operands: Operands,
        limit: int,
    ) -> None:
        """Runs the pass again by other algorithms, if this one may have spread a NaN."""
        run(operands, limit)
        engine, task, batch = call[:3]
        if _is_finite(task, operands[task.kind]):
            return
        with self.lock:
            options = tuner.options(operands, call.subject, contained=True)
        front = pareto_front(options, batch)
        if plan := fastest_plan(options, batch, share) or next(iter(front), None):
            run = executor.prepare(engine, task, plan, batch)
        run(operands, limit)

    def _share(self, call: Request, options: list[Option]) -> int | None:
        engine, task, batch, settings, caller = call
        if settings.total is None:
            return None
        key = engine.device, settings.total, settings.policy, settings.deterministic
        divider = self._dividers.get(key) or _remember(self._dividers, key, Divider(settings.total))
        divider.notice(caller.identity, caller.is_forward, caller.is_inference)
        front = partial(pareto_front, options, batch)
        return divider.claim(task.family, Demand(f"{call.subject} {task.kind!s}", batch, front))

    def _refuse(self, call: Request) -> NoReturn:
        _, task, batch, settings, caller = call
        kinds = [task.kind] if caller.is_inference else list(Pass)
        needs = {k: self._tuner(call, task._replace(kind=k)).least_workspace() for k in kinds}
        undivided = f" for {batch} undivided images" if settings.policy == "undivided" else ""
        own = needs[task.kind]
        if own is None or own <= settings.ceiling:
            raise RuntimeError(
                f"no algorithm can run the {task.kind!s} pass of {call.subject}{undivided}: each "
                "refused its size, ran out of memory or failed the comparison with the reference"
            )
        least = max(size for size in needs.values() if size is not None)
        setting = "ub_workspace_limit" if settings.total is None else "ub_total_workspace"
        alone = f"; its {task.kind!s} pass alone needs {own}" if own < least else ""
        raise WorkspaceLimitError(
            f"{setting} is {format_bytes(settings.ceiling)}, but {call.subject} needs at least "
            f"{least} bytes ({format_bytes(least)}){undivided}{alone}.",
            least,
        )


shared = Runtime()
atexit.register(shared.save_passes)
# The lock's holder, if any, is not forked.
os.register_at_fork(after_in_child=lambda: setattr(shared, "lock", threading.RLock()))
