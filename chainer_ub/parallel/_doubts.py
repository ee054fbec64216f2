"""Finds what in a script look-ahead cannot vouch for.

Under look-ahead, a rule and the hooks before it see one rank's gradient. The mean of the ranks'
steps is the script's step only if they are linear in it, or are known to be put right.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import chainer
from chainer import optimizer_hooks

from chainer_ub._arrays import read_each
from chainer_ub._chainer import fields
from chainer_ub.collectives._probes import MASKED, is_masked
from chainer_ub.parallel import _rules
from chainer_ub.parallel._parameters import Parameters
from chainer_ub.parallel._ties import Tie

Doubts = dict[str, str]
"""For each parameter's name, why it must not look ahead."""

_LINEAR_HOOKS = optimizer_hooks.WeightDecay, optimizer_hooks.Lasso
_UPDATE_METHODS = "update", "call_hooks", "call_hook"


def _is(hook: fields.Hook, kinds: Iterable[type]) -> bool:
    """A subclass counts only if it keeps the call."""
    return any(type(hook).__call__ is kind.__call__ for kind in kinds)


def is_linear(hook: fields.Hook) -> bool:
    return _is(hook, _LINEAR_HOOKS) or getattr(hook, "linear_in_gradient", False) is True


def clips_by_norm(hook: fields.Hook) -> bool:
    return _is(hook, [optimizer_hooks.GradientClipping])


def _about_hooks(hooks: Iterable[fields.Hook]) -> str | None:
    for hook in hooks:
        if not is_linear(hook):
            name = getattr(hook, "name", getattr(hook, "__name__", type(hook).__name__))
            return (
                f"the hook {name} is not known to be linear in the gradient. If it is, "
                "set its attribute linear_in_gradient to True"
            )
    return None


def _about_optimizer(optimizer: chainer.Optimizer) -> str | None:
    kind = type(optimizer)
    if any(getattr(kind, n) is not getattr(chainer.GradientMethod, n) for n in _UPDATE_METHODS):
        return f"{kind.__name__} has its own way to update"
    before, _ = fields.hooks_of(optimizer)
    clip = next(filter(clips_by_norm, before), None)
    return _about_hooks(hook for hook in before if hook is not clip)


def _about_rule(rule: chainer.UpdateRule | None) -> str | None:
    if rule is None:
        return None
    if not _rules.is_known(rule):
        return f"the step of {type(rule).__name__}, as it is set, is not linear in the gradient"
    return _about_hooks(fields.hooks_of(rule)[0]) if fields.hook_names(rule) else None


def about_script(optimizer: chainer.Optimizer, params: Parameters, ties: Iterable[Tie]) -> Doubts:
    if reason := _about_optimizer(optimizer):
        return dict.fromkeys(params, reason)
    doubts = {name: why for name, p in params.items() if (why := _about_rule(p.update_rule))}
    for tie in ties:
        if tie.whole is None:
            doubts |= dict.fromkeys(tie.windows, "tied weights overlap, and none contains the rest")
    return doubts


def with_ties(doubts: Mapping[str, str], ties: Iterable[Tie]) -> Doubts:
    """Tied parameters are exchanged in one way."""
    spread = dict(doubts)
    for tie in ties:
        for name in tie.windows.keys() & doubts.keys():
            spread = dict.fromkeys(tie.windows, doubts[name]) | spread
    return spread


def about_masks(params: Parameters) -> Doubts:
    """After backward."""
    gradients = {name: param.grad for name, param in params.items() if param.grad is not None}
    masked = read_each(is_masked, [params[name].array for name in gradients], gradients.values())
    return {name: MASKED for name, found in zip(gradients, masked, strict=True) if found}
