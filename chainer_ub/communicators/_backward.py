"""Hands over each parameter's gradient during backward, as soon as it is complete.

No public hook sees it that early, so this wraps the private function that runs one node.
"""

from __future__ import annotations

import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import chainer
from chainer import _backprop_utils
from chainer.functions.util.forget import Forget

from chainer_ub.codecs._arrays import Array, module_of
from chainer_ub.collectives._inputs import is_plain
from chainer_ub.communicators._parameters import Parameters, zeros_for


class _ThisThread(threading.local):
    after_node: Callable[..., None] | None = None


_this_thread = _ThisThread()


@functools.cache
def _intercept() -> None:
    original = _backprop_utils.backprop_step

    def backprop_step(node: Any, indexes: Any, outputs: Any, inputs: Any, is_debug: bool) -> None:
        original(node, indexes, outputs, inputs, is_debug)
        if _this_thread.after_node is not None:
            _this_thread.after_node(node, outputs, inputs)

    _backprop_utils.backprop_step = backprop_step


def _nodes_behind(loss: chainer.Variable) -> Iterator[chainer.FunctionNode]:
    waiting, seen = [loss.creator_node], {None, loss.creator_node}
    while waiting and (node := waiting.pop()) is not None:
        yield node
        creators = {each.creator_node for each in node.inputs} - seen
        seen |= creators
        waiting += creators


def _memory(array: Array) -> int:
    return id(array if getattr(array, "base", None) is None else array.base)


class WatchedBackward:
    """One backward pass.

    Attributes:
        transparent: The graph shows every use of a parameter, which ``F.forget`` prevents.
    """

    def __init__(self, loss: chainer.Variable, params: Parameters) -> None:
        self._loss, self._params = loss, params
        by_node = {param.node: name for name, param in params.items()}
        by_memory: dict[int, list[str]] = {}
        for name, param in params.items():
            by_memory.setdefault(_memory(param.array), []).append(name)
        self._users: dict[chainer.FunctionNode, set[str]] = {}
        self.transparent = True
        for node in _nodes_behind(loss):
            self.transparent &= not isinstance(node, Forget)
            # A node that kept `W.array` as a constant also needs W unchanged until it has run.
            names = {name for each in node.inputs for name in by_memory.get(_memory(each.data), ())}
            names.update(by_node[each] for each in node.inputs if each in by_node)
            if names:
                self._users[node] = names

    def order(self) -> list[str]:
        """The names, as their gradients will be complete: backward goes by falling rank."""
        last = dict.fromkeys(self._params, float("inf"))
        for node, names in self._users.items():
            for name in names:
                last[name] = min(last[name], node.rank)
        return sorted(last, key=lambda name: -last[name])

    def run(self, on_gradient: Callable[[str, Array], None]) -> None:
        """Calls back once for each parameter, with an array that nothing else refers to."""
        uses = Counter(name for names in self._users.values() for name in names)
        handed: dict[str, Array] = {}

        def hand_over(name: str, gradient: Array | None, others: list[Array]) -> None:
            if gradient is None:
                gradient = zeros_for(self._params[name])
            shares = functools.partial(module_of(gradient).may_share_memory, gradient)
            handed[name] = (
                gradient if is_plain(gradient) and not any(map(shares, others)) else gradient.copy()
            )
            on_gradient(name, handed[name])

        def after_node(node: chainer.FunctionNode, outputs: Any, inputs: Any) -> None:
            for name in sorted(self._users.get(node, ())):
                own = self._params[name].node
                uses[name] -= 1
                if uses[name] == 0 and inputs.get(own):
                    others = [g for each in inputs if each is not own for g in inputs[each]]
                    arrays = [g.array for g in (*outputs, *others) if g is not None]
                    hand_over(name, _backprop_utils._reduce(inputs[own]).array, arrays)

        _intercept()
        for name in self._params:
            if not uses[name] and self._params[name] is not self._loss:
                hand_over(name, None, [])
        outer, _this_thread.after_node = _this_thread.after_node, after_node
        try:
            self._loss.backward()
        finally:
            _this_thread.after_node = outer
        for name, param in self._params.items():
            if name not in handed:
                hand_over(name, None if param.grad is None else param.grad.copy(), [])
            param.grad = handed[name]
