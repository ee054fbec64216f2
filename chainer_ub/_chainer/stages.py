"""Chainer's update rules and hooks as stages of the fused update."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import chainer
import numpy
from chainer import optimizer_hooks
from chainer.optimizers import adam, corrected_momentum_sgd, momentum_sgd, nesterov_ag, rmsprop, sgd

from chainer_ub._chainer.fields import Hook
from chainer_ub.native.errors import Refusal
from chainer_ub.ops.update import Kind, Stage

_STOCK = "chainer.", "chainer_ub.compat.", "chainer_ub._chainer.events"
_NUMBERS = float, int, numpy.floating, numpy.integer
_HIDES_DENORMALS = 1e-10  # Added to such an eps, the root of what is flushed would round away.
_LEAST_EPS = 1e-37  # Chainer has an error for one that rounds to zero.


@functools.lru_cache(maxsize=256)
def is_stock(function: Any) -> bool:
    """Whether it is Chainer's own, at most wrapped by a mend or an event."""
    if not getattr(function, "__globals__", {}).get("__name__", "").startswith(_STOCK):
        return False
    return not hasattr(function, "__wrapped__") or is_stock(function.__wrapped__)


def require_stock(kind: type, *methods: str) -> None:
    for name in methods:
        if not is_stock(getattr(kind, name)):
            raise Refusal(f"{kind.__name__} has its own {name}")


def _numbers(*values: Any) -> tuple[float, ...]:
    if not all(isinstance(each, _NUMBERS) and each == each for each in values):
        raise Refusal("a hyperparameter is not a number")
    return tuple(map(float, values))


def _dividing(kind: Kind, eps: float, *k: float) -> Stage:
    if 0 < abs(eps) < _LEAST_EPS:
        raise Refusal("eps is too small")
    return Stage(kind, k, keeps_denormals=eps < _HIDES_DENORMALS)


Step = tuple[Stage, tuple[str, ...]]
"""A rule's stage, and the keys of the state that it takes."""


def _sgd(rule: Any, values: Any) -> Step:
    return Stage(Kind.SGD, _numbers(values.lr)), ()


def _momentum(rule: Any, values: Any) -> Step:
    return Stage(Kind.MOMENTUM, _numbers(values.momentum, values.lr, 1)), ("v",)


def _corrected_momentum(rule: Any, values: Any) -> Step:
    return Stage(Kind.MOMENTUM, _numbers(values.momentum, 1, values.lr)), ("v",)


def _nesterov(rule: Any, values: Any) -> Step:
    momentum, lr = _numbers(values.momentum, values.lr)
    return Stage(Kind.NESTEROV, (momentum, lr, momentum * momentum, (1 + momentum) * lr)), ("v",)


def _rmsprop(rule: Any, values: Any) -> Step:
    alpha, lr, eps = _numbers(values.alpha, values.lr, values.eps)
    places = (eps, 0) if values.eps_inside_sqrt else (0, eps)
    return _dividing(Kind.RMSPROP, eps, alpha, 1 - alpha, lr, *places), ("ms",)


def _adam(rule: Any, values: Any) -> Step:
    beta1, beta2, eps, eta, decay = _numbers(
        values.beta1, values.beta2, values.eps, values.eta, values.weight_decay_rate
    )
    alpha, *bounds = _numbers(
        rule.alpha_t, *(rule.bounds if values.adabound else (-math.inf, math.inf))
    )
    k = 1 - beta1, 1 - beta2, alpha, eps, *bounds, 1 - eta * decay, -eta
    return _dividing(Kind.ADAM, eps, *k), ("m", "v", "vhat") if values.amsgrad else ("m", "v")


RULES: dict[type, Callable[[Any, Any], Step]] = {
    sgd.SGDRule: _sgd,
    momentum_sgd.MomentumSGDRule: _momentum,
    corrected_momentum_sgd.CorrectedMomentumSGDRule: _corrected_momentum,
    nesterov_ag.NesterovAGRule: _nesterov,
    rmsprop.RMSpropRule: _rmsprop,
    adam.AdamRule: _adam,
}


def step_of(kind: type, rule: chainer.UpdateRule) -> Step:
    """For a rule whose ``t`` already counts this step."""
    try:
        return RULES[kind](rule, rule.hyperparam)
    except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
        raise Refusal(f"the hyperparameters give no step: {error}") from None


def _calls_like(hook: Hook, kind: type) -> bool:
    return type(hook).__call__ is kind.__call__ and is_stock(kind.__call__)


def clips_norm(hook: Hook) -> bool:
    is_whole = not getattr(hook, "call_for_each_param", False)
    return is_whole and _calls_like(hook, optimizer_hooks.GradientClipping)


def stage_of(hook: Hook) -> Stage:
    """For a hook that acts on one parameter. It gives Chainer's bits, denormals included."""
    if getattr(hook, "call_for_each_param", False):
        if _calls_like(hook, optimizer_hooks.WeightDecay):
            return Stage(Kind.DECAY, _numbers(hook.rate), keeps_denormals=True)
        if _calls_like(hook, optimizer_hooks.GradientHardClipping):
            bounds = _numbers(hook.lower_bound, hook.upper_bound)
            return Stage(Kind.CLIP, bounds, keeps_denormals=True)
    raise Refusal(f"the hook {getattr(hook, '__name__', type(hook).__name__)} has no kernel")
