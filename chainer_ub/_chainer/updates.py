"""Runs Chainer's optimizers on the fused update. The state and the counts stay Chainer's.

Where all is known, one call updates every parameter, hooks included. Otherwise Chainer's own loop
runs, and the kernel takes the place of each known rule's arithmetic. Both give the same bits, so
ranks that differ in their hooks stay alike.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import chainer
import numpy

from chainer_ub._chainer import events, fields, stages
from chainer_ub.native import kernels as native
from chainer_ub.native.errors import Refusal
from chainer_ub.ops.copies import contiguous
from chainer_ub.ops.update import Batch, Kind, Stage

_OPTIMIZER_METHODS = (
    "reallocate_cleared_grads",
    "check_nan_in_grads",
    "is_safe_to_update",
    "call_hooks",
    "call_hook",
)
_RULE_METHODS = frozenset(("update", "update_core", "update_core_cpu", "init_state"))


class _ThisThread(threading.local):
    is_on = False


_this_thread = _ThisThread()
open_patches: list[None] = []
"""An item for each ``patch``: a counter that threads can change without a lock."""
refusals: weakref.WeakKeyDictionary[chainer.Optimizer, str | None] = weakref.WeakKeyDictionary()
"""For each optimizer whose latest update was offered to us, why it was not one fused pass.

None if it was.
"""


def _isa() -> str:
    if not (isa := native.instruction_set("ops")):
        raise Refusal("there are no kernels")
    return isa


def _sealed(batch: Batch, may_overlap: bool = False) -> native.Kernels:
    """Returns the kernels to run it with."""
    work = (
        batch.seal(native.Kernels("ops", _isa(), 1), may_overlap) * native.MULTIPLICATIONS_PER_VALUE
    )
    return native.Kernels("ops", _isa(), native.threads_for(work))


class _Gathering:
    """The parameters of one step, in a batch. It makes missing states and gradients, and no more.

    Rules that are alike share a program, so most parameters cost a few look-ups.
    """

    def __init__(self, params: Sequence[chainer.Parameter], hooked: bool) -> None:
        first = next((p._data[0] for p in params if p._data[0] is not None), None)
        if type(first) is not numpy.ndarray:
            raise Refusal("the weights are not NumPy's")
        for kind in set(map(type, params)):
            stages.require_stock(kind, "update")
        self.batch = Batch(first.dtype)
        self.rules: list[chainer.UpdateRule] = []
        self._programs: dict[Any, tuple[tuple[int, int], tuple[str, ...]]] = {}
        for param in params:
            self._add(param, hooked)
        if len(set(map(id, self.rules))) < len(self.rules):
            raise Refusal("some parameters share a rule")

    def _program(self, rule: Any) -> tuple[tuple[int, int], tuple[str, ...]]:
        kind, values, hooks = type(rule), rule.hyperparam, rule._hookable
        if not _RULE_METHODS.isdisjoint(own := vars(rule)) or hooks._post_update_hooks:
            raise Refusal("a rule has a method of its own, or a hook after its update")
        before = (
            tuple(map(stages.stage_of, pre.values())) if (pre := hooks._pre_update_hooks) else ()
        )
        is_plain = type(values) is chainer.optimizer.Hyperparameter
        likeness = tuple(vars(values).items()) if is_plain else id(values)
        key = kind, rule.t, own.get("initial_alpha"), before, likeness
        try:
            return self._programs[key]
        except KeyError:
            pass
        except TypeError:
            raise Refusal("a hyperparameter is not a number") from None
        if kind not in stages.RULES:
            raise Refusal(f"the rule {kind.__name__} has no kernel of its own")
        stages.require_stock(kind, *_RULE_METHODS)
        with fields.replaced(rule, "t", rule.t + 1):
            stage, keys = stages.step_of(kind, rule)
        return self._programs.setdefault(key, (self.batch.program([*before, stage]), keys))

    def _add(self, param: Any, hooked: bool) -> None:
        weights, rule = param._data[0], param.update_rule
        if param._layout or param._loss_scale is not None or not param._grad_valid:
            raise Refusal("a gradient is scaled, was never cleared, or has its own layout")
        if weights is not None and type(weights) is not numpy.ndarray:
            raise Refusal("the weights are not NumPy's")
        if (gradient := fields.raw_gradient(param)) is None and weights is not None:
            param._set_grad_without_check(gradient := numpy.zeros_like(weights))
        if rule is None or not rule.enabled:
            if hooked and weights is not None:
                self.batch.add((gradient, weights))
            return
        program, keys = self._program(rule)
        self.rules.append(rule)
        if weights is None:
            return
        if rule._state is None:
            if weights.dtype != self.batch.dtype:  # A float32 update would want another state.
                raise Refusal("the weights are not all of one type")
            rule._init_states(param)
        if not (gradient.flags.c_contiguous or hooked or program[1] > 1):
            gradient = contiguous(gradient)
        self.batch.add((gradient, weights, *map(rule._state.get, keys)), program)


def _update_at_once(params: Sequence[chainer.Parameter], hooks: Sequence[fields.Hook]) -> None:
    """The hooks and the rules. A refusal comes before either has run."""
    cut = next((i for i, hook in enumerate(hooks) if stages.clips_norm(hook)), len(hooks))
    shared, later = (list(map(stages.stage_of, part)) for part in (hooks[:cut], hooks[cut + 1 :]))
    gathered = _Gathering(params, bool(hooks))
    batch, kernels = gathered.batch, _sealed(gathered.batch)
    if cut < len(hooks):
        rate = hooks[cut].threshold / numpy.sqrt(batch.squared_norm(kernels, shared))
        scaling = Stage(Kind.SCALE, (float(rate),), keeps_denormals=True)
        shared = later if rate >= 1 else [scaling, *later]
    batch.run(kernels, shared)
    for rule in gathered.rules:
        rule.t += 1


def _step(optimizer: Any) -> str | None:
    """All that follows backward. Returns why it was not one fused pass."""
    before, _ = fields.hooks_of(optimizer)
    optimizer.check_nan_in_grads()
    try:
        _update_at_once(list(optimizer.target.params()), before)
        optimizer.t += 1
        reason = None
    except Refusal as refusal:
        reason = str(refusal)
    if reason:
        optimizer.reallocate_cleared_grads()
        optimizer.call_hooks("pre")
        optimizer.t += 1
        if not (before and _try_rules(optimizer)):
            for param in optimizer.target.params():
                param.update()
            optimizer.reallocate_cleared_grads()
    optimizer.call_hooks("post")
    return reason


def _try_rules(optimizer: chainer.Optimizer) -> bool:
    """It may have been a hook alone that stood in the way."""
    try:
        _update_at_once(list(optimizer.target.params()), ())
    except Refusal:
        return False
    return True


def _require_known(optimizer: Any, update: Callable[..., None]) -> None:
    if not stages.is_stock(update) or not vars(optimizer).keys().isdisjoint(_OPTIMIZER_METHODS):
        raise Refusal("a method of the optimizer has been replaced")
    stages.require_stock(type(optimizer), *_OPTIMIZER_METHODS, "update_loss_scale")
    if optimizer._hookable is None or optimizer._loss_scale is not None:
        raise Refusal("the loss is scaled, or the optimizer is not set up")
    _isa()


def _update(proceed: Any, self: Any, /, lossfun: Any = None, *args: Any, **kwds: Any) -> None:
    if not (open_patches or _this_thread.is_on):
        return proceed(self, lossfun, *args, **kwds)
    try:
        _require_known(self, proceed)
    except Refusal as refusal:
        refusals[self] = str(refusal)
    else:
        if lossfun is not None:
            loss = lossfun(*args, **kwds)
            fields.clear_gradients(self)
            loss.backward(loss_scale=None)
            del loss
        refusals[self] = _step(self)
        return None
    return proceed(self, lossfun, *args, **kwds)


def _update_one(kind: type, proceed: Any, rule: chainer.UpdateRule, param: Any) -> None:
    """``param`` may be any object with ``data`` and ``grad``."""
    if (open_patches or _this_thread.is_on) and stages.is_stock(proceed):
        weights, gradient = param.data, param.grad
        try:
            if type(weights) is type(gradient) is numpy.ndarray:
                batch, (stage, keys) = Batch(weights.dtype), stages.step_of(kind, rule)
                state = map((rule.state or {}).get, keys)
                batch.add((_readable(gradient), weights, *state), batch.program([stage]))
                return batch.run(_sealed(batch))
        except Refusal:
            pass
    return proceed(rule, param)


def _readable(gradient: Any) -> Any:
    if gradient.flags.carray:
        return gradient
    return gradient.copy() if gradient.flags.c_contiguous else contiguous(gradient)


def _squared_norm(proceed: Any, params: Sequence[chainer.Parameter]) -> Any:
    """BLAS's sum would depend on the processor and the threads."""
    if (open_patches or _this_thread.is_on) and params:
        gradients = [param.grad for param in params]
        try:
            if all(type(each) is numpy.ndarray for each in gradients):
                batch = Batch(gradients[0].dtype)
                for gradient in gradients:
                    batch.add((_readable(gradient),))
                return batch.squared_norm(_sealed(batch, may_overlap=True)), params[0].device
        except Refusal:
            pass
    return proceed(params)


@functools.cache
def subscribe() -> None:
    events.optimizer_update.everywhere(_update, last=True)
    events.gradients_norm.everywhere(_squared_norm)
    for kind in stages.RULES:
        events.rule_arithmetic(kind).everywhere(functools.partial(_update_one, kind))


def fused_in_this_thread() -> AbstractContextManager[None]:
    subscribe()
    return fields.replaced(_this_thread, "is_on", True)
