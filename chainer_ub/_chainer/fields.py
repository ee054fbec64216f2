"""Chainer's private fields, by name."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import chainer
from chainer import _backprop_utils

from chainer_ub._arrays import Array
from chainer_ub.compat import _loss_scale

Hook = Any  # A callable, which may have attributes.
_DYNAMIC_SCALING = "_loss_scale", "_loss_scaling_isnan_ever"
_GRADIENT = "_grad_var", "_grad", "_loss_scale"
any_layout = chainer.variable._AllowArrayAccessWithNonstandardLayout
"""Inside this context, ``param.array`` shows a channels-last array too."""
raw_gradient = _loss_scale.gradient


class replaced:
    """Inside, the attribute has this value. Every layer enters one, so it is no generator."""

    def __init__(self, owner: Any, name: str, value: Any) -> None:
        self._owner, self._name, self._value = owner, name, value

    def __enter__(self) -> None:
        self._outer = getattr(self._owner, self._name)
        setattr(self._owner, self._name, self._value)

    def __exit__(self, *error: object) -> None:
        setattr(self._owner, self._name, self._outer)


def hooks_of(owner: Any) -> tuple[list[Hook], list[Hook]]:
    """An optimizer's or a rule's hooks before the update, and those after it."""
    table = owner._hookable
    return list(table._pre_update_hooks.values()), list(table._post_update_hooks.values())


def hook_names(owner: Any) -> tuple[str, ...]:
    return *owner._hookable._pre_update_hooks, *owner._hookable._post_update_hooks


@contextmanager
def only_hooks_before(owner: Any, hooks: Sequence[Hook]) -> Iterator[None]:
    """Inside, an optimizer or a rule has these hooks before the update, and none after it."""
    table, before = owner._hookable, OrderedDict(enumerate(hooks))
    with replaced(table, "_pre_update_hooks", before), replaced(table, "_post_update_hooks", {}):
        yield


def loss_scale_of(holder: Any) -> float | None:
    """An optimizer's loss scale, or the one by which a parameter's gradient is multiplied."""
    return holder._loss_scale


def set_gradient(param: chainer.Parameter, gradient: Array, loss_scale: float | None) -> None:
    if gradient is not param.grad:
        param.grad = gradient
    param._loss_scale = loss_scale


def set_raw_gradient(param: chainer.Parameter, raw: Array) -> None:
    """It is free of any loss scale."""
    param._set_grad_without_check(raw)
    param._loss_scale = None


def keep_gradient(node: chainer.variable.VariableNode) -> Callable[[], None]:
    """Returns what puts its variable's gradient back as it is now."""
    state = vars(node.get_variable())
    return functools.partial(state.update, {name: state[name] for name in _GRADIENT})


def dynamic_scaling_of(optimizer: chainer.Optimizer) -> dict[str, Any]:
    """The state of dynamic loss scaling, which Chainer's snapshots omit."""
    names = _DYNAMIC_SCALING if optimizer._loss_scaling_is_dynamic else ()
    return {name: getattr(optimizer, name) for name in names}


def restore_dynamic_scaling(optimizer: chainer.Optimizer, values: Iterable[Any]) -> None:
    """From the values of :func:`dynamic_scaling_of`, in their order."""
    if optimizer._loss_scaling_is_dynamic:
        vars(optimizer).update(zip(_DYNAMIC_SCALING, values, strict=False))


def conclude_scaling(optimizer: chainer.Optimizer, overflowed: bool) -> None:
    """A dynamic scale moves as after a step of Chainer's own."""
    optimizer._loss_scaling_isnan = overflowed
    if overflowed:
        optimizer._loss_scaling_isnan_ever = True
    optimizer.update_loss_scale()


def copy_progress(source: chainer.Optimizer, target: chainer.Optimizer) -> None:
    """The counts, and all that there is of loss scaling."""
    names = "t", "epoch", *_DYNAMIC_SCALING, "_loss_scaling_is_dynamic", "_loss_scaling_multiplier"
    vars(target).update({name: vars(source)[name] for name in names if name in vars(source)})


def share_hooks(source: chainer.Optimizer, target: chainer.Optimizer) -> None:
    target._hookable = source._hookable


def updates_in_float32(optimizer: chainer.Optimizer) -> bool:
    return bool(optimizer._use_fp32_update)


def set_parent(hyperparam: Any, parent: Any) -> None:
    hyperparam._parent = parent


def running_statistics(link: chainer.Link) -> list[str]:
    """The names of those that it has and that are initialized."""
    names = ("avg_mean", "avg_var") if "avg_var" in link._persistent else ()
    return [name for name in names if getattr(link, name, None) is not None]


def normalized_input(node: Any, xp: Any, x: Array) -> Array:
    """As a node of layer normalization has it, before the scale and the shift."""
    return node._compute(xp, x)[-1]


def clear_gradients(optimizer: chainer.Optimizer) -> None:
    """In the way that ``use_cleargrads`` chose."""
    if getattr(optimizer, "_use_cleargrads", True):
        optimizer.target.cleargrads()
    else:
        optimizer.target.zerograds()


def master_of(rule: chainer.UpdateRule) -> Array | None:
    """The float32 weights that a rule keeps for a float16 parameter."""
    return None if rule._fp32_param is None else rule._fp32_param.array


def set_master(rule: chainer.UpdateRule, array: Array | None) -> None:
    """With None, the rule's next update makes them from the parameter."""
    rule._fp32_param = None if array is None else chainer.Parameter(array)


def set_state(rule: chainer.UpdateRule, state: dict[str, Any] | None) -> None:
    rule._state = state


def give_own_configuration(communicator: Any) -> None:
    """ChainerMN's is shared by all communicators."""
    communicator._configs = {}


def has_nccl(chainermn_nccl: Any) -> bool:
    return bool(chainermn_nccl._available)


def swap_array(variable: chainer.Variable, array: Array) -> Array:
    """Returns the array that it had. The two must be alike, since nothing is checked."""
    before, variable._data[0] = variable._data[0], array
    return before


def sum_of_terms(terms: list[chainer.Variable]) -> chainer.Variable:
    """A gradient from ``node_backward``. The list then holds the sum alone."""
    return _backprop_utils._reduce(terms)
