"""Keeps the whole gradient of a parameter that is used both inside ``F.forget`` and after it.

The inner backward pass leaves its part in the parameter. The outer one, which had already begun
that parameter's sum, would overwrite it.
"""

from __future__ import annotations

import threading
from types import ModuleType
from typing import Any


class _ThisThread(threading.local):
    inner_passes = 0


_this_thread = _ThisThread()


def count_inner_pass() -> None:
    _this_thread.inner_passes += 1


def mend_table(module: ModuleType) -> None:
    table = module.GradTable
    begin, pop = table.__init__, table.pop

    def begin_counting(self: Any, *arguments: Any, **named: Any) -> None:
        begin(self, *arguments, **named)
        self.inner_passes = _this_thread.inner_passes

    def pop_whole(self: Any, node: Any) -> Any:
        has_forgotten = self.inner_passes != _this_thread.inner_passes and self._load_if_new
        if has_forgotten and node in self.grads and node.creator_node is None:
            self.grads[node] += module._pure(module._grad_var_from_alive_node(node))
        return pop(self, node)

    table.__init__, table.pop = begin_counting, pop_whole
