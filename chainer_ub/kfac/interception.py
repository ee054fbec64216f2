"""Shows a backward pass to the living recorders that belong to its thread.

Link hooks would not do instead: they miss links that define ``__call__``, and they travel with a
model's copies and pickles.
"""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import chainer

from chainer_ub._chainer import events, fields
from chainer_ub.kfac.graph import Graph


class Observer(Protocol):
    def is_interested(self) -> bool: ...

    def observe(
        self, graph: Graph, loss_scale: float | None, is_nested: bool
    ) -> contextlib.AbstractContextManager[None]:
        """Encloses a pass. ``F.forget`` runs passes of its own, which are nested."""


class _Running(threading.local):
    observers: list[Observer] | None = None
    kept: dict[Any, Callable[[], None]] | None = None  # What puts each leaf's gradient back.


@dataclasses.dataclass
class _Subscription:
    thread: threading.Thread
    passes: int = 0
    """Since the observer last subscribed."""
    patience: int = 16


_threads: weakref.WeakKeyDictionary[Observer, _Subscription] = weakref.WeakKeyDictionary()
_running = _Running()


def _collect_discarded(thread: threading.Thread) -> None:
    """Chainer's optimizers refer to themselves, so a discarded one lives until a full collection.

    A training loop may never cause one. One that is only idle waits ever longer for the next.
    """
    is_due = False
    for each in list(_threads.values()):
        each.passes += each.thread is thread
        if each.passes > each.patience:
            is_due, each.patience = True, 16 * each.patience
    if is_due and gc.isenabled():
        gc.collect()


def _observe(proceed: Callable[..., None], outputs: Any, retain: bool, scale: float | None) -> None:
    observers = outer = _running.observers
    if observers is None:
        here = threading.current_thread()
        _collect_discarded(here)
        mine = [observer for observer, each in list(_threads.items()) if each.thread is here]
        observers = [observer for observer in mine if observer.is_interested()]
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, _running, "observers", outer)
        _running.observers = observers
        if observers:
            graph = Graph([node for node, _ in outputs])
            if (kept := _running.kept) is not None:
                kept.update({n: fields.keep_gradient(n) for n in graph.leaves if n not in kept})
            for observer in observers:
                stack.enter_context(observer.observe(graph, scale, outer is not None))
        proceed(outputs, retain, scale)


def subscribe(observer: Observer) -> None:
    """To this thread's passes alone, until the observer dies or another thread subscribes it."""
    events.backward_pass.everywhere(_observe)
    here = threading.current_thread()
    subscription = _threads.setdefault(observer, _Subscription(here))
    subscription.thread, subscription.passes = here, 0


def has_observers() -> bool:
    return bool(_threads)


def backward(loss: Any, loss_scale: float | None) -> None:
    with chainer.using_device(loss.device):  # Chainer applies the scale on the current device.
        loss.backward(loss_scale=loss_scale)


def backward_for(observer: Observer, loss: Any, loss_scale: float | None) -> None:
    """A nested pass that only this observer sees, and that leaves no gradient behind."""
    outer, _running.observers, _running.kept = _running.observers, [observer], {}
    try:
        backward(loss, loss_scale)
    finally:
        for put_back in _running.kept.values():
            put_back()
        _running.observers, _running.kept = outer, None
