"""The optimizer that takes the place of DistributedDataParallel."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from chainer_ub import _settings
from chainer_ub.codecs._codec import Codec
from chainer_ub.collectives._inputs import with_arrays, with_tensors
from chainer_ub.collectives._options import Options
from chainer_ub.collectives._pipeline import Stats
from chainer_ub.collectives.backends.torch import group_of
from chainer_ub.torch._backward import Scaling
from chainer_ub.torch._coordinator import Coordinator
from chainer_ub.torch._views import unwrapped

STATE_KEY = "chainer_ub"


def _wrapped(name: str) -> Any:
    """Loading a state gives the wrapped optimizer new objects, so none is kept here."""
    return property(
        lambda self: getattr(self.optimizer, name),
        lambda self, value: setattr(self.optimizer, name, value),
    )


def _check(optimizer: object, options: Options) -> None:
    if isinstance(optimizer, DistributedOptimizer):
        raise TypeError("the optimizer is a DistributedOptimizer already")
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}"
        )
    if given := ", ".join(sorted(options.optimizer.keys() - {"look_ahead", "warmup_steps"})):
        raise TypeError(f"a DistributedOptimizer cannot take {given}, which only Chainer's has")
    if options.flush == "epoch":
        raise ValueError("a DistributedOptimizer knows no epochs: give flush a number of steps")


class DistributedOptimizer(torch.optim.Optimizer):
    """Trains one model on all ranks, in the place of DDP. With a coarse codec it looks ahead.

    Each rank then runs the optimizer on its own gradient, the ranks exchange the updates, and a
    training pass sees the shared weights plus this rank's unsent update. After a step, in
    evaluation and in ``state_dict()``, the model has the shared weights, the same on all ranks.

    Making one is a collective, which gives all ranks the first one's weights and state.

    Args:
        optimizer: Any of ``torch.optim``'s. This one has its parameter groups and state.
        model: The module that is trained. If DDP wraps it, DDP's own exchange is turned off.
        codec: A codec, its name, or ``'auto'``.
        process_group: The default one if None.
        max_grad_norm: Gradients are clipped by the norm of their mean over the ranks.
        broadcast_buffers: After each step, all ranks take the first one's buffers.
        **options: Those of :class:`~chainer_ub.collectives.Allreduce`, ``look_ahead`` and
            ``warmup_steps``.
    """

    param_groups, state, defaults = map(_wrapped, ("param_groups", "state", "defaults"))
    # Or a GradScaler would skip the step on a rank that overflowed, and leave the others waiting.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        model: torch.nn.Module,
        codec: str | Codec = "onebit",
        process_group: Any = None,
        max_grad_norm: float | None = None,
        *,
        broadcast_buffers: bool = True,
        **options: Any,
    ) -> None:
        is_ddp = isinstance(model, torch.nn.parallel.DistributedDataParallel)
        group = group_of(model.process_group if is_ddp and process_group is None else process_group)
        agreed = Options.agreed(group, codec, options)
        with group.agreement("make a DistributedOptimizer"):
            _check(optimizer, agreed)
            if max_grad_norm is not None:
                parse = _settings.parse_positive
                max_grad_norm = _settings.option("max_grad_norm", max_grad_norm, parse)
            shares = _settings.option(
                "broadcast_buffers", broadcast_buffers, _settings.parse_switch
            )
            parts = optimizer, unwrapped(model), group, agreed, max_grad_norm, shares
        self.optimizer, self._coordinator = optimizer, Coordinator(*parts)
        super().__setstate__({})  # All of __init__ but for making groups and state.
        weakref.finalize(self, self._coordinator.end).atexit = False
        self._coordinator.start()
        for module in model.modules():
            if isinstance(module, torch.nn.parallel.DistributedDataParallel):
                module.require_backward_grad_sync = module.require_forward_param_sync = False

    @property
    def stats(self) -> Stats:
        """This rank's bytes and time."""
        return self._coordinator.stats

    @property
    def grad_norm(self) -> float | None:
        """With ``max_grad_norm``, the norm of the last mean gradient before it was clipped."""
        return self._coordinator.grad_norm

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """A collective. Under a GradScaler, all ranks skip it if any has overflowed."""
        return self._coordinator.step(closure, Scaling.of(self))

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's, with this rank's unsent updates. It is no collective."""
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        state = {**self.optimizer.state_dict(), STATE_KEY: with_tensors(self._coordinator.state())}
        for hook in self._optimizer_state_dict_post_hooks.values():
            state = hook(self, state) or state
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Goes on bit for bit if each rank loads its own. Otherwise rank 0's stands for all."""
        state = dict(state_dict)
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state = hook(self, state) or state
        ours = with_arrays(state.pop(STATE_KEY, None))
        self._coordinator.load(ours, lambda: self.optimizer.load_state_dict(state))
        for hook in self._optimizer_load_state_dict_post_hooks.values():
            hook(self)

    def __getattr__(self, name: str) -> Any:
        """Methods that only the wrapped optimizer has, such as ``train``."""
        if name == "optimizer" or name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.optimizer, name)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("a DistributedOptimizer belongs to its ranks: save its state_dict()")
