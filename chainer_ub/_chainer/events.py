"""The points inside Chainer where our parts step in.

A subscriber is called as ``subscriber(proceed, *arguments)``, and calls ``proceed(*arguments)``.
Chainer is left as it is until an event has its first subscriber.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import chainer
from chainer import _backprop, _backprop_utils

from chainer_ub._chainer.fields import replaced

Subscriber = Callable[..., Any]
_installing = threading.Lock()  # Installed twice, an event would call itself for ever.


class _ThisThread(threading.local):
    subscriber: Subscriber | None = None


class Event:
    """Calls of one function of Chainer's. Each way to subscribe states its scope.

    A thread's own subscriber is called first, and then the others, the latest first.
    """

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name = owner, name
        self._subscribers: list[Subscriber] = []
        self._original: Any = None
        self._proceed: Any = None
        self._thread = _ThisThread()

    def _install(self) -> None:
        def announce(*arguments: Any, **named: Any) -> Any:
            if self._thread.subscriber is None:
                return self._proceed(*arguments, **named)
            return self._thread.subscriber(self._proceed, *arguments, **named)

        with _installing:
            if self._proceed is None:
                self._original = self._proceed = getattr(self._owner, self._name)
                setattr(self._owner, self._name, functools.wraps(self._proceed)(announce))

    def everywhere(self, subscriber: Subscriber, last: bool = False) -> None:
        """In every thread, from now on. To subscribe again changes nothing.

        One that may do Chainer's work itself, and not proceed, has to be ``last``.
        """
        self._install()
        if subscriber not in self._subscribers:
            self._subscribers.insert(0 if last else len(self._subscribers), subscriber)
            proceed = self._original
            for each in self._subscribers:
                proceed = functools.partial(each, proceed)
            self._proceed = proceed

    def in_this_thread(self, subscriber: Subscriber) -> AbstractContextManager[None]:
        """Inside the block, and in place of an enclosing block's subscriber."""
        self._install()
        return replaced(self._thread, "subscriber", subscriber)


node_applied = Event(chainer.FunctionNode, "apply")
"""``(node, inputs)``, below every link and function."""


@functools.cache
def link_forward(link_class: type) -> Event:
    """``(link, *inputs)``, for a link class of Chainer's and those that inherit its ``forward``."""
    return Event(link_class, "forward")


backward_pass = Event(_backprop, "_backprop_to_all")
"""``(outputs, retain_grad, loss_scale)``, in ``backward``, and not in ``chainer.grad``."""

node_backward = Event(_backprop_utils, "backprop_step")
"""``(node, indexes, output gradients, input gradients, debug)``, in any kind of backward pass.

The input gradients map each input's ``VariableNode`` to a list of terms, which the node adds to.
"""

optimizer_update = Event(chainer.GradientMethod, "update")
"""``(optimizer, lossfun=None, *args, **kwds)``, unless its class has an ``update`` of its own."""

gradients_norm = Event(chainer.optimizer_hooks.gradient_clipping, "_sum_sqnorm_grads")
"""``(params)``, in ``GradientClipping``. It returns the squared norm and its device."""


@functools.cache
def rule_arithmetic(rule_class: type) -> Event:
    """``(rule, param)``, on a CPU, after the rule's hooks and with its state made."""
    return Event(rule_class, "update_core_cpu")
