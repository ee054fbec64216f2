"""The calls that a profile times, and the row that each one's time goes to."""

from __future__ import annotations

import functools
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import chainer
from chainer.backends import cuda

from chainer_ub._chainer import events, updates, wrapping
from chainer_ub.functions._table import OPS
from chainer_ub.tools._exchanges import Exchanges
from chainer_ub.tools._profile.ledger import Ledger, Row

Call = Callable[..., Any]
FORWARD, BACKWARD = "forward", "backward"
_DATA, _UPDATE, _EXCHANGE = Row("data"), Row("update"), Row("exchange")
_WAITING, _TUNING = Row("waiting for ranks"), Row("tuning")
_FACTORS, _DIRECTIONS = Row("K-FAC's factors"), Row("K-FAC's directions")
_STAGES = {"backward": Row(BACKWARD), "factors": _FACTORS, "reduce": _EXCHANGE, "gather": _EXCHANGE}
_REPLACED = {node.__bases__[-1] for op in OPS.values() for node in op.nodes}


@functools.cache
def _identify(kind: type) -> tuple[str, str]:
    """A node's name, and why it is not ours."""
    package = kind.__module__.partition(".")[0]
    if package == "chainer_ub":
        return kind.__name__, ""
    if kind in _REPLACED:
        return kind.__name__, "it ran outside ub.patch()"
    if package in ("chainer", "chainermn"):
        return kind.__name__, "we have no kernel for it"
    return kind.__name__, f"it is defined in {kind.__module__}"


def _row(part: str, node: Any, link: str) -> Row:
    kind: type = type(node.function if type(node) is chainer.FunctionAdapter else node)
    name, reason = _identify(kind)
    return Row(part, name, reason or getattr(node, "refusal", None) or "", link)


def _clock_after_gpu() -> float:
    """Kernels run after their call has returned, and would count for a later one."""
    cuda.cupy.cuda.get_current_stream().synchronize()
    return time.perf_counter()


class Watch:
    """Fills a ledger from the calls of the thread that made it, until it is closed.

    A step is one ``Updater.update``. Without an updater it ends with each update of the optimizer
    that was updated first.

    Attributes:
        optimizers: Those that have been updated, by their identity.
    """

    def __init__(self, ledger: Ledger) -> None:
        self.exchanges = Exchanges()
        self.optimizers: dict[int, Any] = {}
        self._ledger, self._thread = ledger, threading.get_ident()
        self._wrappers = wrappers = wrapping.Wrappers()
        self._paths: weakref.WeakKeyDictionary[chainer.Link, str] = weakref.WeakKeyDictionary()
        self._link = ""
        self._in_backward = self._in_update = self._in_updater = self._has_updater = False
        updates.subscribe()  # Inside, the event would be undone with our wrapper.
        wrappers.wrap_event(events.node_applied, self._apply)
        wrappers.wrap_event(events.node_backward, self._node_backward)
        wrappers.wrap_event(events.backward_pass, self._backward_pass)
        wrappers.wrap(chainer.Link, "__call__", self._call_link)
        wrappers.wrap(*wrapping.CONVERTER_CALL, self._timer(_DATA))
        wrappers.wrap(chainer.dataset.Converter, "__call__", self._timer(_DATA))
        self._wrap_classes()

    def close(self) -> None:
        self._wrappers.close()
        self.exchanges.close()

    def _wrap_classes(self) -> None:
        """Those that exist by now. A script may define or import more until its first steps."""
        timer = self._timer
        for module, kind, method, around in (
            ("chainer.training", "Updater", "update", self._step),
            ("chainer", "Optimizer", "update", self._update),
            ("chainer.dataset", "Iterator", "__next__", timer(_DATA)),
            ("chainer.dataset", "Iterator", "next", timer(_DATA)),
            ("chainermn", "CommunicatorBase", "multi_node_mean_grad", self._mean_gradients),
            ("chainermn.optimizers", "_MultiNodeOptimizer", "update", self._update),
            ("chainermn.optimizers", "_DoubleBufferingOptimizer", "update", self._update),
            ("chainer_ub.parallel._optimizer", "MultiNodeOptimizer", "update", self._update),
            ("chainer_ub.collectives._pipeline", "Exchange", "finish", timer(_EXCHANGE)),
            ("chainer_ub.collectives._group", "Group", "finish_background", timer(_EXCHANGE)),
            ("chainer_ub.collectives._waiting", "Roll", "waiting", self._waiting),
            ("chainer_ub.convolution.tuner", "Tuner", "options", timer(_TUNING)),
            ("chainer_ub.kfac.preconditioner", "Preconditioner", "apply", timer(_DIRECTIONS)),
            ("chainer_ub.kfac.preconditioner", "Preconditioner", "stage", self._stage),
        ):
            if module in sys.modules:
                self._wrappers.wrap_family(getattr(sys.modules[module], kind), method, around)

    def _is_elsewhere(self) -> bool:
        return threading.get_ident() != self._thread

    def _timer(self, row: Row) -> Call:
        return functools.partial(self._time, row)

    def _time(self, row: Row, proceed: Call, /, *arguments: Any, **named: Any) -> Any:
        if self._is_elsewhere():
            return proceed(*arguments, **named)
        entered = self._ledger.enter()
        try:
            return proceed(*arguments, **named)
        finally:
            self._ledger.leave(entered, row)

    @contextmanager
    def _timing(self, row: Row, block: AbstractContextManager[None]) -> Iterator[None]:
        entered = None if self._is_elsewhere() else self._ledger.enter()
        try:
            with block:
                yield
        finally:
            if entered:
                self._ledger.leave(entered, row)

    def _apply(self, proceed: Call, node: Any, inputs: Any) -> Any:
        if self._in_backward or self._is_elsewhere():
            return proceed(node, inputs)
        node._ub_link, entered = self._link, self._ledger.enter()
        try:
            return proceed(node, inputs)
        finally:
            self._ledger.leave(entered, _row(FORWARD, node, self._link))

    def _node_backward(self, proceed: Call, node: Any, *arguments: Any) -> Any:
        """The nodes that it applies count as its own work."""
        if self._is_elsewhere():
            return proceed(node, *arguments)
        outer, self._in_backward, entered = self._in_backward, True, self._ledger.enter()
        try:
            return proceed(node, *arguments)
        finally:
            self._in_backward = outer
            self._ledger.leave(entered, _row(BACKWARD, node, getattr(node, "_ub_link", "")))

    def _backward_pass(self, proceed: Call, *arguments: Any) -> Any:
        if not (self._ledger.first.steps or self._is_elsewhere()):
            self._wrap_classes()
        return self._time(Row(BACKWARD), proceed, *arguments)

    def _name_links(self, model: chainer.Link, prefix: str) -> None:
        self._paths.update({link: prefix + path.rstrip("/") for path, link in model.namedlinks()})
        if any(isinstance(link.device, chainer.backend.GpuDevice) for link in model.links()):
            self._ledger.clock = _clock_after_gpu

    def _call_link(self, proceed: Call, link: Any, /, *arguments: Any, **named: Any) -> Any:
        if self._in_backward or self._is_elsewhere():
            return proceed(link, *arguments, **named)
        outer = self._link
        if link not in self._paths and hasattr(link, "name"):  # Or Chainer says what it lacks.
            self._name_links(link, f"{outer}/{link.name or type(link).__name__}".lstrip("/"))
        self._link = self._paths.get(link, outer)
        try:
            return self._time(Row(FORWARD, link=self._link), proceed, link, *arguments, **named)
        finally:
            self._link = outer

    def _end_step(self) -> None:
        if not self._ledger.first.steps:
            self._wrap_classes()
        step = self._ledger.current
        step.sent_bytes, step.raw_bytes = self.exchanges.take_bytes()
        self._ledger.end_step()

    def _step(self, proceed: Call, /, *arguments: Any, **named: Any) -> Any:
        if self._in_updater or self._is_elsewhere():
            return proceed(*arguments, **named)
        self._ledger.begin_step()
        self._in_updater = self._has_updater = True
        try:
            result = proceed(*arguments, **named)
        finally:
            self._in_updater = False
        self._end_step()
        return result

    def _update(self, proceed: Call, optimizer: Any, /, *arguments: Any, **named: Any) -> Any:
        if self._is_elsewhere():
            return proceed(optimizer, *arguments, **named)
        if id(optimizer) not in self.optimizers and optimizer.target is not None:
            self.optimizers[id(optimizer)] = optimizer
            self._name_links(optimizer.target, type(optimizer.target).__name__)
            held = vars(optimizer)  # DistributedKFAC has one of ours beside the script's.
            if "_stand_in" not in held and (comm := held.get("_ours", held.get("communicator"))):
                self.exchanges.note(comm)
        if self._in_update:
            return self._time(_UPDATE, proceed, optimizer, *arguments, **named)
        if arguments and callable(lossfun := arguments[0]):
            arguments = functools.partial(self._time, Row(FORWARD), lossfun), *arguments[1:]
        self._in_update = True
        try:
            result = self._time(_UPDATE, proceed, optimizer, *arguments, **named)
        finally:
            self._in_update = False
        if not self._has_updater and self._sets_the_pace(optimizer):
            self._end_step()
        return result

    def _sets_the_pace(self, optimizer: Any) -> bool:
        """By its model, since a wrapper may be seen only after the optimizer inside it."""
        return optimizer.target is next(iter(self.optimizers.values())).target

    def _mean_gradients(self, proceed: Call, comm: Any, /, *arguments: Any, **named: Any) -> Any:
        self.exchanges.note(comm)
        return self._time(_EXCHANGE, proceed, comm, *arguments, **named)

    def _waiting(self, proceed: Call, *arguments: Any) -> AbstractContextManager[None]:
        """A wait that polls is an exchange at work. The others are for a rank to arrive."""
        wait = proceed(*arguments)
        return self._timing(_EXCHANGE if wait.polls else _WAITING, wait)

    def _stage(self, proceed: Call, owner: Any, kind: str, *rest: Any) -> Any:
        return self._timing(_STAGES.get(kind, _DIRECTIONS), proceed(owner, kind, *rest))
