"""Makes Chainer's own convolutions run as ours.

The switch sits in the nodes' ``apply``, below every name that a script may have imported. It is
put there on first use, and does nothing outside a ``patch``.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import chainer

from chainer_ub.functions import _nodes
from chainer_ub.functions._context import running
from chainer_ub.links._convolution import REPLACEMENTS


class _ThisThread(threading.local):
    depth = 0


_this_thread = _ThisThread()
_open_patches: list[None] = []  # A counter that threads can change without a lock.


def _is_active() -> bool:
    return bool(_open_patches or _this_thread.depth)


def _switch_node(ours: type[_nodes.LayerNode]) -> None:
    def apply(node: chainer.FunctionNode, inputs: Sequence[Any]) -> Any:
        if type(node) is ours.stock and _is_active():
            node.__class__ = ours
            return node.apply(inputs)
        return super(ours.stock, node).apply(inputs)

    ours.stock.apply = apply


def _name_link(stock: type[chainer.Link]) -> None:
    original = stock.forward

    @functools.wraps(original)
    def forward(link: chainer.Link, x: Any) -> Any:
        if not _is_active():
            return original(link, x)
        with running(link):
            return original(link, x)

    stock.forward = forward


@functools.cache
def _install() -> None:
    _switch_node(_nodes.Convolution2DFunction)
    _switch_node(_nodes.Deconvolution2DFunction)
    for stock in REPLACEMENTS:
        _name_link(stock)


@contextmanager
def patch() -> Iterator[None]:
    """Inside, Chainer's own convolution links and functions run as ours, in every thread.

    It nests, and also serves as a decorator. A graph built inside keeps our backward passes.

    >>> import numpy
    >>> link = chainer.links.Convolution2D(3, 8, 3)
    >>> with patch():
    ...     y = link(numpy.ones((2, 3, 8, 8), "f"))
    """
    _install()
    _open_patches.append(None)
    try:
        yield
    finally:
        _open_patches.pop()


@contextmanager
def patch_this_thread() -> Iterator[None]:
    _install()
    _this_thread.depth += 1
    try:
        yield
    finally:
        _this_thread.depth -= 1
