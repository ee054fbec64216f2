"""Makes Chainer's own layers run as ours.

A node changes its class as it is applied, below every name that a script may have imported. The
subscribers come on first use, and do nothing outside a ``patch``.
"""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import chainer

from chainer_ub._chainer import events, quick, recurrent, updates
from chainer_ub.functions._accumulation import add_in_place
from chainer_ub.functions._context import memory_pool, running
from chainer_ub.functions._recurrent import run_link, run_steps
from chainer_ub.functions._reused_weights import collect
from chainer_ub.functions._table import OPS
from chainer_ub.links._convolution import CONVOLUTIONS

_OURS = {node.__bases__[-1]: node for op in OPS.values() for node in op.nodes}
_HOW_TO_START = "Write `with ub.patch():`, or `ub.patch().start()` to leave it on"


class _ThisThread(threading.local):
    depth = 0


_this_thread = _ThisThread()
_open_patches = updates.open_patches


def _switch(proceed: Callable[..., Any], node: chainer.FunctionNode, inputs: Sequence[Any]) -> Any:
    if not (_open_patches or _this_thread.depth):
        return proceed(node, inputs)
    if ours := _OURS.get(type(node)):
        node.__class__ = ours
        node.check_options()
    return quick.apply(proceed, node, inputs)


def _backward(proceed: Callable[..., None], *arguments: Any) -> None:
    return quick.backward(proceed, *arguments) if _open_patches else proceed(*arguments)


def _node_backward(proceed: Callable[..., None], *arguments: Any) -> None:
    if not _open_patches:
        return proceed(*arguments)
    return quick.node_backward(add_in_place, proceed, *arguments)


def _name_link(proceed: Callable[..., Any], link: chainer.Link, x: Any) -> Any:
    if not (_open_patches or _this_thread.depth):
        return proceed(link, x)
    with running(link):
        return proceed(link, x)


def _while_patched(subscriber: events.Subscriber) -> events.Subscriber:
    def call(proceed: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        if named or not (_open_patches or _this_thread.depth):
            return proceed(*arguments, **named)
        return subscriber(proceed, *arguments)

    return call


@functools.cache
def _subscribe() -> None:
    events.node_applied.everywhere(_switch, last=True)
    events.backward_pass.everywhere(_backward, last=True)
    events.node_backward.everywhere(_while_patched(collect), last=True)
    events.node_backward.everywhere(_node_backward, last=True)
    updates.subscribe()
    recurrent.link_called.everywhere(_while_patched(run_link))
    recurrent.steps_run.everywhere(_while_patched(run_steps))
    for stock in CONVOLUTIONS:
        events.link_forward(stock).everywhere(_name_link)


class patch:
    """Inside, Chainer's own links, functions and optimizers run as ours, in every thread.

    The large NumPy arrays that this thread makes come from the memory pool.

    It nests, and also serves as a decorator. A graph built inside keeps our backward passes.

    >>> import numpy
    >>> link = chainer.links.Convolution2D(3, 8, 3)
    >>> with patch():
    ...     y = link(numpy.ones((2, 3, 8, 8), "f"))

    Where a block is awkward, as in a notebook, ``start`` turns it on until ``stop``.

    >>> patched = patch().start()
    >>> patched.stop()
    """

    def __init__(self) -> None:
        self._pools: list[AbstractContextManager[None]] = []
        self._is_used = False

    def start(self) -> patch:
        """Turns the patch on, until ``stop`` or the end of the process."""
        self._is_used = True
        _subscribe()
        (pool := memory_pool()).__enter__()
        self._pools.append(pool)
        _open_patches.append(None)
        return self

    def stop(self) -> None:
        """Undoes ``start``."""
        if not self._pools:
            raise RuntimeError("this patch has not been started")
        _open_patches.pop()
        self._pools.pop().__exit__(None, None, None)

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, *error: object) -> None:
        self.stop()

    def __call__(self, function: Any) -> Any:
        self._is_used = True

        @functools.wraps(function)
        def patched(*arguments: Any, **named: Any) -> Any:
            with patch():  # One for each call, since threads may call at once.
                return function(*arguments, **named)

        return patched

    def __repr__(self) -> str:
        return "<ub.patch: on>" if self._pools else f"<ub.patch: off. {_HOW_TO_START}>"

    def __del__(self) -> None:
        if not self._is_used:
            warnings.warn(f"ub.patch() alone does nothing. {_HOW_TO_START}", stacklevel=2)


class patch_this_thread:
    """Like ``patch``, for this thread and without the pool. A generator would cost more."""

    def __enter__(self) -> None:
        _subscribe()
        _this_thread.depth += 1

    def __exit__(self, *error: object) -> None:
        _this_thread.depth -= 1
