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

# Each works in place, and reads nothing of a parameter but what a block has.
_RULES = sgd.SGDRule, momentum_sgd.MomentumSGDRule, nesterov_ag.NesterovAGRule, adam.AdamRule
_BLOCK_VALUES = 2**15


def _update(rule: chainer.UpdateRule, param: chainer.Parameter) -> None:
    whole, update = rule.state, type(rule).update_core_cpu
    arrays = [param.array, param.grad, *whole.values()]
    if not all(isinstance(each, numpy.ndarray) and each.flags.c_contiguous for each in arrays):
        return update(rule, param)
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
        rule.update_core_cpu = functools.partial(_update, rule)
    try:
        yield
    finally:
        for rule in rules:
            del rule.update_core_cpu
