"""PyTorch's optimizers: which can look ahead, and how their own code is pointed at residuals."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import optim

from chainer_ub.collectives._group import Facts

ParamGroup = dict[str, Any]
State = dict[torch.Tensor, dict[str, Any]]

# Each is linear in the gradient, but for dividing by an RMS.
_KNOWN = optim.SGD, optim.Adam, optim.NAdam, optim.RMSprop, optim.Adagrad
_SQUARES = "exp_avg_sq", "max_exp_avg_sq", "square_avg", "sum"
_COMPARED = "lr", "momentum", "dampening", "nesterov", "betas", "alpha", "eps", "weight_decay"
_LARGE_VALUES = 2**19
_GAINS_IN_AN_OCTAVE = 16  # Parameters with the same gain are stepped in one batch.


def _kind_of(optimizer: optim.Optimizer) -> type | None:
    """A subclass counts if it keeps the step, as AdamW does."""
    step = inspect.unwrap(type(optimizer).step)
    return next((kind for kind in _KNOWN if inspect.unwrap(kind.step) is step), None)


def is_known(optimizer: optim.Optimizer) -> bool:
    return _kind_of(optimizer) is not None


def doubt_about(optimizer: optim.Optimizer) -> str | None:
    if not is_known(optimizer) or optimizer.defaults.get("differentiable"):
        return f"the step of {type(optimizer).__name__} is not known to be linear in the gradient"
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return "the wrapped optimizer has step hooks. Register them on the DistributedOptimizer"
    return None


def decay_of_squares(optimizer: optim.Optimizer, group: ParamGroup) -> float | None:
    """At which the mean square forgets, or None for a rule that has none."""
    kind = _kind_of(optimizer)
    if kind in (optim.Adam, optim.NAdam):
        return float(group["betas"][1])
    return float(group["alpha"]) if kind is optim.RMSprop else 1 if kind is optim.Adagrad else None


def _plain(value: object) -> object:
    if isinstance(value, (tuple, list)):
        return tuple(map(_plain, value))
    return float(value) if isinstance(value, (int, float, torch.Tensor)) else str(value)


def hyperparameters(optimizer: optim.Optimizer) -> Facts:
    return tuple(
        (f"{key} of parameter group {number}", _plain(group[key]))
        for number, group in enumerate(optimizer.param_groups)
        for key in _COMPARED
        if key in group
    )


def _decays_apart(group: ParamGroup) -> bool:
    return bool(group.get("decoupled_weight_decay"))


def kept_by_decay(group: ParamGroup) -> float:
    """The share of the weights that decoupled weight decay leaves at a step."""
    return 1 - float(group["lr"]) * float(group["weight_decay"]) if _decays_apart(group) else 1


class Redirect(NamedTuple):
    """A parameter's step, times the gain, is added to the float32 tensor and not to the weights."""

    unsent: torch.Tensor
    gain: float


def _with_gain(group: ParamGroup, gain: float, params: list[torch.Tensor]) -> ParamGroup:
    decay = group["weight_decay"] / gain if _decays_apart(group) else group["weight_decay"]
    return {**group, "params": params, "lr": group["lr"] * gain, "weight_decay": decay}


def _step_twin(optimizer: optim.Optimizer, groups: list[ParamGroup], state: State) -> None:
    """The optimizer's own code, without the hooks around it, on other tensors."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), param_groups=groups, state=state)
    inspect.unwrap(type(optimizer).step)(twin)


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided([tensor.numel()], [1])


class StepInParts:
    """A large parameter's step, each part of which is taken when the exchange gets to it.

    The link is then busy meanwhile, and a part is coded while it is still in the cache.
    """

    def __init__(
        self, optimizer: optim.Optimizer, group: ParamGroup, param: torch.Tensor, to: Redirect
    ) -> None:
        self._optimizer, self._group, self._gain = optimizer, group, to.gain
        self._unsent, self._gradient = _flat(to.unsent), _flat(param.grad)
        self._state = state = optimizer.state[param]
        self._moments = {key: _flat(each) for key, each in state.items() if each.ndim}
        self._counts = {key: each.clone() for key, each in state.items() if not each.ndim}

    @staticmethod
    def suits(optimizer: optim.Optimizer, group: ParamGroup, param: torch.Tensor) -> bool:
        """Not at the first step, in which the optimizer makes its state."""
        if not (param.is_cpu and param.dtype == torch.float32 and param.numel() >= _LARGE_VALUES):
            return False
        if not (state := optimizer.state[param]):
            return _kind_of(optimizer) is optim.SGD and not group["momentum"]
        tensors = all(isinstance(each, torch.Tensor) for each in state.values())
        return tensors and all(each.stride() in ((), param.stride()) for each in state.values())

    def __call__(self, start: int, stop: int) -> None:
        part = self._unsent[start:stop]
        part.grad = self._gradient[start:stop]
        counts = {key: each.clone() for key, each in self._counts.items()}
        state = {key: each[start:stop] for key, each in self._moments.items()} | counts
        _step_twin(self._optimizer, [_with_gain(self._group, self._gain, [part])], {part: state})
        self._state.update({key: state[key] for key in counts})


def step(
    optimizer: optim.Optimizer, redirects: Mapping[torch.Tensor, Redirect]
) -> dict[torch.Tensor, StepInParts]:
    """A known optimizer's step, but for the parts that it returns. Others are stepped as ever."""
    groups, state, stand_ins, in_parts = [], {}, {}, {}
    for group in optimizer.param_groups:
        by_gain: dict[float, list[torch.Tensor]] = {}
        for param in (each for each in group["params"] if each.grad is not None):
            target, gain = param, 1.0
            if to := redirects.get(param):
                # The rule decays what it is given, which lacks the shared weights.
                if group["weight_decay"] and not _decays_apart(group):
                    sign = -1 if group.get("maximize") else 1
                    param.grad.add_(param, alpha=sign * float(group["weight_decay"]))
                if StepInParts.suits(optimizer, group, param):
                    in_parts[param] = StepInParts(optimizer, group, param, to)
                    continue
                target = to.unsent if param.dtype == torch.float32 else torch.zeros_like(param)
                stand_ins[param], target.grad = target, param.grad
                gain = 2 ** (round(_GAINS_IN_AN_OCTAVE * math.log2(to.gain)) / _GAINS_IN_AN_OCTAVE)
            by_gain.setdefault(gain, []).append(target)
            state[target] = optimizer.state[param]
        groups += [_with_gain(group, gain, params) for gain, params in by_gain.items()]
    _step_twin(optimizer, groups, state)
    optimizer._opt_called = True  # Or a scheduler that was made on it would warn.
    for param, stand_in in stand_ins.items():
        if stand_in is not (unsent := redirects[param].unsent):
            unsent.add_(stand_in)
    return in_parts


def moments_of(
    optimizer: optim.Optimizer, param: torch.Tensor, gain: float
) -> Iterator[tuple[str, torch.Tensor]]:
    """Those in which the ranks differ. Squares become what the mean gradient would have left."""
    state = optimizer.state[param]
    for key in sorted(state.keys() - {"step", "mu_product"}):
        if isinstance(state[key], torch.Tensor):
            # A centred mean square must stay above the square of the mean.
            if key in _SQUARES and "grad_avg" not in state:
                state[key] /= gain**2
            yield key, state[key]
