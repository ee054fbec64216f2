"""Runs one pass: finds its plan, tuning if need be, and remembers it."""

from __future__ import annotations

import os
import threading
from collections.abc import Hashable
from typing import NamedTuple, TypeVar

from chainer_ub.convolution import database, executor
from chainer_ub.convolution.division import Demand, Divider
from chainer_ub.convolution.engine import Engine
from chainer_ub.convolution.errors import WorkspaceLimitError, format_bytes
from chainer_ub.convolution.planner import Option, Plan, fastest_plan, pareto_front
from chainer_ub.convolution.problem import Operands, Pass, Problem, Task
from chainer_ub.convolution.tuner import Settings, Tuner

_REMEMBERED = 4096  # Ever-changing image sizes must not fill the memory.

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class Caller(NamedTuple):
    """Where a pass stands in the network."""

    name: str = ""
    identity: Hashable = None
    is_forward: bool = True
    """False for all that backpropagation runs, whatever the kind of pass."""
    is_inference: bool = False


class Entry(NamedTuple):
    """A plan in use, as ``explain`` shows it."""

    layer: str
    task: Task
    batch: int
    plan: Plan
    settings: Settings
    is_divided: bool


def _remember(memory: dict[_Key, _Value], key: _Key, value: _Value) -> None:
    memory[key] = value
    if len(memory) > _REMEMBERED:
        del memory[next(iter(memory))]


def _subject(name: str, task: Task) -> str:
    return f"{name or 'convolution'} ({task.problem})"


def _check_shapes(problem: Problem, kind: Pass, operands: Operands) -> None:
    """The kernels trust these, and Chainer's own checks can be turned off."""
    images, written = len(operands.x), operands[kind].shape
    wanted = problem.x_shape(images), problem.w_shape, problem.y_shape(images), written[1:2]
    for name, array, shape in zip(("x", "W", "y", "b"), operands, wanted, strict=True):
        if array is not None and array.shape != shape:
            raise ValueError(
                f"convolution {problem} needs {name} of shape {shape}, not {array.shape}"
            )


class Runtime:
    def __init__(self) -> None:
        self.entries: dict[Hashable, Entry] = {}
        self.lock = threading.RLock()
        self._options: dict[Hashable, list[Option]] = {}
        self._plans: dict[Hashable, Plan] = {}
        self._dividers: dict[Hashable, Divider] = {}
        self._database: database.Database | None = None

    def run(
        self,
        engine: Engine,
        problem: Problem,
        kind: Pass,
        operands: Operands,
        settings: Settings,
        caller: Caller,
    ) -> None:
        """Writes the pass's result into its operand."""
        _check_shapes(problem, kind, operands)
        if not (operands.x.size and operands.w.size and operands.y.size):
            bias = operands.bias
            operands[kind][...] = 0 if bias is None else bias.reshape(-1, 1, 1)
            return
        task, batch = engine.task(problem, kind, operands), len(operands.x)
        limit = settings.limit if settings.total is None else settings.total
        key = engine.key, task, batch, settings
        with self.lock:
            options = self._options.get(key)
            if options is None:
                options = self._find_options(engine, task, operands, settings, limit, caller)
                _remember(self._options, key, options)
            share = None
            if settings.total is not None:
                share = self._share(engine, task, batch, options, settings, caller)
            plan = self._plans.get((key, share))
            if plan is None:
                # A share fitted to another image size may be too small for this one.
                plan = fastest_plan(options, batch, limit if share is None else share)
                plan = plan or pareto_front(options, batch)[0]
                _remember(self._plans, (key, share), plan)
            entry = Entry(caller.name, task, batch, plan, settings, share is not None)
            _remember(self.entries, (caller.name, task, batch), entry)
        executor.execute(engine, task, plan, operands, limit)

    def _find_options(
        self,
        engine: Engine,
        task: Task,
        operands: Operands,
        settings: Settings,
        limit: int,
        caller: Caller,
    ) -> list[Option]:
        path = database.default_path().absolute()
        if self._database is None or self._database.path != path:
            self._database = database.Database(path)
        batch, subject = len(operands.x), _subject(caller.name, task)
        tuner = Tuner(engine, task, batch, settings, self._database)
        options = tuner.options(operands, limit, subject)
        if options:
            return options
        kinds = [task.kind] if caller.is_inference else list(Pass)
        needs = {
            kind: Tuner(
                engine, task._replace(kind=kind), batch, settings, self._database
            ).least_workspace()
            for kind in kinds
        }
        least = max(needs.values())
        setting = "ub_workspace_limit" if settings.total is None else "ub_total_workspace"
        message = (
            f"{setting} is {format_bytes(limit)}, but {subject} needs at least {least} bytes "
            f"({format_bytes(least)})"
        )
        if settings.policy == "undivided":
            message += f" for {batch} undivided images"
        if needs[task.kind] < least:
            message += f"; its {task.kind!s} pass alone needs {needs[task.kind]}"
        raise WorkspaceLimitError(f"{message}.", least)

    def _share(
        self,
        engine: Engine,
        task: Task,
        batch: int,
        options: list[Option],
        settings: Settings,
        caller: Caller,
    ) -> int | None:
        assert settings.total is not None
        key = engine.key, settings.total, settings.policy, settings.deterministic
        if key not in self._dividers:
            _remember(self._dividers, key, Divider(settings.total))
        divider = self._dividers[key]
        divider.notice(caller.identity, caller.is_forward, caller.is_inference)
        subject = f"{_subject(caller.name, task)} {task.kind!s}"
        return divider.claim(
            task.family, Demand(subject, batch, lambda: pareto_front(options, batch))
        )


shared = Runtime()


def _unlock_in_child() -> None:
    shared.lock = threading.RLock()  # Its holder, if any, was not forked.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)
