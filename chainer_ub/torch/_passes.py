"""Tells a model's training passes from its other uses, and shows them the local weights.

Forward hooks are global ones, so that the model can still be copied, pickled and exported.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import Module

from chainer_ub.collectives._inputs import on_stream_of
from chainer_ub.torch._views import Parameters
from chainer_ub.torch._weights import LocalWeights

_watching: list[Passes] = []
_global_hooks: list[Any] = []
_owners: weakref.WeakValueDictionary[int, Passes] = weakref.WeakValueDictionary()


class _StateHook:
    """Before a module's state is read or loaded. A copy of the module gets one that is idle."""

    def __init__(self, passes: Passes, loads: bool) -> None:
        self._passes, self._loads = passes, loads

    def __call__(self, *arguments: object) -> None:
        self._passes.close()
        self._passes.loaded |= self._loads

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, ("", "format")  # It takes any arguments, and loads without this package.


class Passes:
    """One optimizer's view of its model. A training pass is *open* from its forward to the step.

    While it is, the local weights are shown, except to an evaluation in its midst. Only the
    outermost call of a module decides which of the two a call is.

    Attributes:
        weights: Of the parameters that look ahead, by name.
        modes: The values of ``training`` in calls with gradients, since the last step.
        trains_in_eval: The script trains with ``training`` off.
        loaded: Weights have been loaded since the last step.
    """

    def __init__(self) -> None:
        self.weights: dict[str, LocalWeights] = {}
        self.modes: set[bool] = set()
        self.trains_in_eval = self.loaded = self._is_open = False
        self._modules: dict[int, Module] = {}
        self._handles: list[Any] = []
        self._owned: set[int] = set()
        self._outermost: Module | None = None

    def watch(self, model: Module) -> None:
        for module in model.modules():
            if id(module) not in self._modules:
                self._modules[id(module)] = module
                self._handles += [
                    Module.register_state_dict_pre_hook(module, _StateHook(self, loads=False)),
                    Module.register_load_state_dict_pre_hook(module, _StateHook(self, loads=True)),
                ]
        if self not in _watching:
            _watching.append(self)
        if not _global_hooks:
            hooks = torch.nn.modules.module
            _global_hooks.append(hooks.register_module_forward_pre_hook(_before_forward))
            _global_hooks.append(
                hooks.register_module_forward_hook(_after_forward, always_call=True)
            )

    def end(self) -> None:
        self.close()
        if self in _watching:
            _watching.remove(self)
        for handles in self._handles, [] if _watching else _global_hooks:
            while handles:
                handles.pop().remove()

    def claim(self, params: Parameters) -> list[str]:
        """At a step. Returns those that another optimizer has stepped since this one's last."""
        mine = {name: id(param) for name, param in params.items()}
        others = {name: key for name, key in mine.items() if _owners.get(key) is not self}
        _owners.update(dict.fromkeys(others.values(), self))
        before, self._owned = self._owned, set(mine.values())
        return [name for name, key in others.items() if key in before]

    @contextmanager
    def _swapping(self) -> Iterator[list[LocalWeights]]:
        weights = [w for w in self.weights.values() if _owners.get(id(w.param), self) is self]
        with torch.inference_mode(False), on_stream_of([each.param for each in weights[:1]]):
            yield weights
        torch.clear_autocast_cache()  # It knows a parameter by identity, whatever its data.

    def _show(self) -> None:
        with self._swapping() as weights:
            for each in weights:
                each.show()

    def close(self) -> None:
        if self._is_open:
            with self._swapping():
                for each in self.weights.values():
                    each.forget()
        self._is_open, self._outermost = False, None

    def enter(self, module: Module) -> None:
        inner = module._modules.get("_orig_mod", module)  # Of what torch.compile returns.
        if self._outermost is not None or id(inner) not in self._modules:
            return
        # A reentrant checkpoint runs without gradients, in a Function, and again in backward.
        in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        has_gradients = torch.is_grad_enabled() or in_function
        if has_gradients:
            self.modes.add(inner.training)
        self._outermost, self._evaluates = module, False
        if has_gradients and (inner.training or self.trains_in_eval):
            if not self._is_open:
                self._is_open = True
                self._show()
        elif self._is_open and torch._C._current_graph_task_id() == -1:
            self._evaluates = True
            with self._swapping() as weights:
                for each in weights:
                    each.hide()

    def leave(self, module: Module) -> None:
        if module is self._outermost:
            self._outermost = None
            if self._evaluates:
                self._show()


def close_all() -> None:
    """After any step the script sees shared weights only, as of a GAN's other network."""
    for passes in _watching[:]:
        passes.close()


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()


def _before_forward(module: Module, inputs: object) -> None:
    for passes in () if _is_traced() else _watching[:]:
        passes.enter(module)


def _after_forward(module: Module, inputs: object, output: object) -> None:
    for passes in () if _is_traced() else _watching[:]:
        passes.leave(module)
