"""Chainer's update rules: which are known, and how their own code is pointed at other arrays."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import chainer
from chainer.optimizers import (
    ada_grad,
    adam,
    corrected_momentum_sgd,
    momentum_sgd,
    nesterov_ag,
    rmsprop,
    rmsprop_graves,
    sgd,
)

from chainer_ub._arrays import Array, module_of
from chainer_ub._chainer import fields


class Scaling(NamedTuple):
    """The names in a rule that divides by the RMS of its gradients."""

    step_size: str
    decay: str  # Of the mean square. It is empty if that is a plain sum.
    squares: tuple[str, ...]


# Each is linear in the gradient, unless it has a scaling.
_KNOWN: dict[type, Scaling | None] = {
    sgd.SGDRule: None,
    momentum_sgd.MomentumSGDRule: None,
    corrected_momentum_sgd.CorrectedMomentumSGDRule: None,
    nesterov_ag.NesterovAGRule: None,
    adam.AdamRule: Scaling("alpha", "beta2", ("v", "vhat")),
    rmsprop.RMSpropRule: Scaling("lr", "alpha", ("ms",)),
    rmsprop_graves.RMSpropGravesRule: Scaling("lr", "alpha", ()),
    ada_grad.AdaGradRule: Scaling("lr", "", ("h",)),
}


def is_known(rule: chainer.UpdateRule) -> bool:
    """AdaBound is not, since a gain would move its bounds."""
    return type(rule) in _KNOWN and not (type(rule) is adam.AdamRule and rule.hyperparam.adabound)


def scaling_of(rule: chainer.UpdateRule | None) -> Scaling | None:
    return _KNOWN.get(type(rule))


def minds_delay(rule: chainer.UpdateRule | None) -> bool:
    """Whether plain error feedback with a coarse codec costs it accuracy."""
    return rule is not None and type(rule) is not sgd.SGDRule


def add_step(
    rule: chainer.UpdateRule, param: chainer.Parameter, unsent: Array, gain: float
) -> None:
    """Adds a known rule's step, times the gain, to a float32 array and not to the weights."""
    values, scaling = rule.hyperparam, scaling_of(rule)
    direct = param.dtype == unsent.dtype
    target = unsent if direct else module_of(unsent).zeros(unsent.shape, param.dtype)
    if scaling and gain != 1:
        rule.hyperparam = chainer.optimizer.Hyperparameter(values)
        setattr(rule.hyperparam, scaling.step_size, getattr(values, scaling.step_size) * gain)
    parts = {"data": target, "grad": param.grad, "dtype": target.dtype, "device": param.device}
    try:
        type(rule).update_core(rule, types.SimpleNamespace(**parts))
    finally:
        rule.hyperparam = values
    if not direct:
        unsent += target
    if type(rule) is adam.AdamRule and values.weight_decay_rate:  # It saw no weights to decay.
        unsent -= (values.eta * values.weight_decay_rate) * param.array


@contextmanager
def stepping_by(
    param: chainer.Parameter, step: Callable[[chainer.Parameter], None]
) -> Iterator[None]:
    """Inside, ``step`` takes the place of the rule's own, and the weights stay as they are."""
    rule, array = param.update_rule, param.array
    rule.update_core = step
    fields.set_master(rule, None)  # The residual has the bits that float16 lacks.
    try:
        yield
    finally:
        del rule.update_core
        fields.set_master(rule, None)
        fields.swap_array(param, array)  # A float32 update ends by making a new one.
