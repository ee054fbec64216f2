"""Runs Chainer's common update rules on blocks that fit in a cache, for the same bits.

On a whole large array each makes several passes and temporaries, which take longer than a
quantized exchange does.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import chainer
import numpy
from chainer.optimizers import adam, momentum_sgd, nesterov_ag, sgd

from chainer_ub.codecs._arrays import Array

# Each works in place, and reads nothing of a parameter but what a block has.
_RULES = sgd.SGDRule, momentum_sgd.MomentumSGDRule, nesterov_ag.NesterovAGRule, adam.AdamRule
_BLOCK_VALUES = 2**15


def _update(rule: chainer.UpdateRule, target: Array | None, param: chainer.Parameter) -> None:
    whole, update = rule.state, type(rule).update_core_cpu
    arrays = [param.array if target is None else target, param.grad, *whole.values()]
    if not all(isinstance(each, numpy.ndarray) and each.flags.c_contiguous for each in arrays):
        return update(rule, param if target is None else chainer.Variable(target, grad=param.grad))
    flat = [array.reshape(-1) for array in arrays]
    try:
        for start in range(0, param.size, _BLOCK_VALUES):
            data, grad, *state = (array[start : start + _BLOCK_VALUES] for array in flat)
            rule._state = dict(zip(whole, state, strict=True))
            update(rule, types.SimpleNamespace(data=data, grad=grad, dtype=data.dtype))
    finally:
        rule._state = whole


@contextmanager
def blockwise(params: Iterable[chainer.Parameter]) -> Iterator[None]:
    rules = {
        param.update_rule
        for param in params
        if type(param.update_rule) in _RULES and param.size > 2 * _BLOCK_VALUES
    }
    for rule in rules:
        rule.update_core_cpu = functools.partial(_update, rule, None)
    try:
        yield
    finally:
        for rule in rules:
            del rule.update_core_cpu


def redirect(rule: chainer.UpdateRule, target: Array) -> bool:
    """Inside :func:`blockwise`, makes a step that ignores the weights add to another array."""
    possible = (
        "update_core_cpu" in vars(rule)
        and isinstance(target, numpy.ndarray)
        and not getattr(rule.hyperparam, "weight_decay_rate", 0)
        and not (rule._hookable._pre_update_hooks or rule._hookable._post_update_hooks)
    )
    if possible:
        rule.update_core_cpu = functools.partial(_update, rule, target)
    return possible
