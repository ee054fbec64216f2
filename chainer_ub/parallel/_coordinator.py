"""Keeps the replicas in step, and decides how each update is taken."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import chainer

from chainer_ub._chainer import fields, snapshots, updates
from chainer_ub._chainer.seeding import seeded
from chainer_ub.collectives._group import Facts, require_same
from chainer_ub.collectives._tensors import Store
from chainer_ub.parallel import _hooks, _replicas
from chainer_ub.parallel._backward import WatchedBackward
from chainer_ub.parallel._doubts import clips_by_norm
from chainer_ub.parallel._look_ahead import inside_update
from chainer_ub.parallel._parameters import (
    Gradients,
    Parameters,
    agree_on_gradients,
    describe,
    parameters_of,
)
from chainer_ub.parallel._scope import Scope
from chainer_ub.parallel._steps import Steps, Turn
from chainer_ub.parallel._ties import Tie, names_in
from chainer_ub.parallel._update_steps import UpdateSteps

SNAPSHOT_FORMAT = 2
SNAPSHOT_KEY = "ub_multi_node"


class OptimizerOptions(NamedTuple):
    double_buffering: bool = False
    zero_fill: bool = True
    look_ahead: bool | None = None
    overlap: bool = True
    warmup_steps: int = 0


class _Accord(NamedTuple):
    """What the ranks have settled for one update.

    Attributes:
        in_step: Forward ran on the shared weights. Otherwise the update only synchronizes.
        last_hooks: Some rank has hooks that follow the update.
        seed: For hooks that may draw random numbers, if the ranks' generators differ.
    """

    in_step: bool
    overlap: bool
    last_hooks: bool
    seed: int | None


class Coordinator:
    """One multi-node optimizer's work. It is apart from the wrapper, which has no attributes.

    Its ``steps`` average gradients at first. They average updates for as long as its ``scope``
    lets some parameters look ahead.
    """

    def __init__(
        self,
        inner: chainer.Optimizer,
        communicator: Any,
        settings: OptimizerOptions,
        as_chainermn: bool,
    ) -> None:
        """With ``as_chainermn``, an update that meets new parameters only synchronizes them."""
        self._as_chainermn = as_chainermn
        self.inner, self.communicator, self.settings = inner, communicator, settings
        self.group = communicator._group
        self._replicas = _replicas.Replicas(self.group, inner)
        self.reset()

    def reset(self) -> None:
        self.reducer = self.communicator._new_reducer()
        self.scope = Scope(self.reducer, self.settings.look_ahead, self.communicator._say_once)
        self.steps = self._new_steps(look_ahead=False)
        self._order: list[str] = []
        self._names: list[str] | None = None  # Of the initialized parameters, at the last update.
        self._checked: Facts | None = None  # The parameters, when last found to be in step.
        if self.inner.target is not None:
            self._replicas.synchronize_weights()
            if self.scope.is_open():
                self.scope.passes.watch(list(self.inner.target.params()))

    def _new_steps(self, look_ahead: bool) -> Steps:
        parts = self.inner, self.reducer, self.communicator._account
        self.scope.passes.weights = {}
        return UpdateSteps(*parts, self.scope.passes) if look_ahead else Steps(*parts)

    def update(self, lossfun: Callable[..., Any] | None, *args: Any, **kwds: Any) -> None:
        inner, loss = self.inner, None
        if inner.target is None:
            raise RuntimeError("the optimizer is not set up: call setup(model) first")
        self.steps.forget_weights()
        if lossfun is not None:
            with inside_update():
                loss = lossfun(*args, **kwds)
            fields.clear_gradients(inner)
        self.steps.land()
        accord, params, backward = self._confer(loss)
        update = functools.partial(self._update_inner, accord.seed, args, kwds)
        plain = self.settings.look_ahead is False or self.reducer.options.adagrad
        turn = Turn(update, self._warming_up(), gentle=not plain)
        with updates.fused_in_this_thread():
            if accord.in_step and accord.overlap and backward is not None:
                self._overlapped(backward, params, turn)
            else:
                if loss is not None:  # Even out of step, for backward's collectives.
                    loss.backward(loss_scale=fields.loss_scale_of(inner))
                del loss, backward
                if not (accord.in_step and self._after_backward(params, turn)):
                    return
        self.scope.note_weights(params, self.steps.ahead)
        if accord.last_hooks and isinstance(self.steps, UpdateSteps):
            self._call_last_hooks(self.steps, params, turn, accord.seed)

    def _drawing_alike(self, seed: int | None) -> AbstractContextManager[None]:
        """Hooks that draw random numbers would otherwise drive the replicas apart."""
        if seed is None:
            return nullcontext()
        return seeded(next(self.inner.target.params()).device, seed)

    def _update_inner(self, seed: int | None, args: Any, kwds: Any) -> None:
        with self._drawing_alike(seed):
            self.inner.update(None, *args, **kwds)

    def _warming_up(self) -> bool:
        return self.reducer.steps < self.settings.warmup_steps

    def _ties_ahead(self, params: Parameters) -> list[Tie]:
        return [] if self._warming_up() else self.scope.ties_ahead(params)

    def _can_overlap(self, params: Parameters) -> bool:
        """Under loss scaling, nothing may change before all gradients are known to be finite."""
        settings, reducer, steps = self.settings, self.reducer, self.steps
        possible = (
            settings.overlap
            and settings.zero_fill
            and not settings.double_buffering
            and self.group.size > 1
            and not (reducer.codec is None and reducer.trial.over)
            and fields.loss_scale_of(self.inner) is None
            and not chainer.is_debug()
            and self.group.threads_allowed
            and not (self.scope.doubts or steps.pending)
            and sum(p.size for p in params.values())
            > reducer.options.bucket_values(self.group.size)
        )
        if not possible or names_in(ties := self._ties_ahead(params)) != steps.ahead:
            return False
        if isinstance(steps, UpdateSteps):
            steps.bind(params, ties)
        return steps.can_overlap()

    def _hook_numbers(self, params: Parameters) -> dict[str, float]:
        """The ranks may differ in their hooks, as when the first alone has one that logs."""
        before, after = fields.hooks_of(self.inner)
        rules = [p.update_rule for p in params.values() if p.update_rule is not None]
        after += [
            hook for rule in rules if fields.hook_names(rule) for hook in fields.hooks_of(rule)[1]
        ]
        clips = sum(map(clips_by_norm, before))
        draws = self.group.size > 1 and _hooks.may_draw(self.inner, params.values())
        state = _hooks.random_state_digest() if draws else 0
        return {
            "last hooks": len(after),
            "clips": clips,
            "-clips": -clips,
            "random": state,
            "-random": -state,
        }

    def _confer(self, loss: Any) -> tuple[_Accord, Parameters, WatchedBackward | None]:
        """A collective, between forward and backward."""
        with self.group.agreement("call update") as terms:
            params, backward = parameters_of(self.inner.target), None
            facts = describe(self.reducer, params)
            self.scope.review(self.inner, params)
            if isinstance(self.steps, UpdateSteps) and self.steps.likeness.lost:
                self.scope.doubt_the_data(params)
            if loss is not None and self._can_overlap(params):
                backward = WatchedBackward(loss, params)
            rules = {name: param.update_rule for name, param in params.items()}
            frozen = tuple(name for name, rule in rules.items() if not (rule and rule.enabled))
            terms.facts = *facts, ("the frozen parameters", frozen)
            terms.facts += (("the tied parameters", self.scope.tied_names()),)
            terms.negotiable = True
            terms.most = {
                "changed": facts != self._checked,
                "new names": list(params) != self._names,
                "no overlap": not (backward and backward.transparent),
                "t": self.inner.t,
                "-t": -self.inner.t,
                **self._hook_numbers(params),
                **self.reducer.numbers(),
            }
        most, differing, drift = terms.most, False, None
        unsettled = bool(most["changed"] or terms.everyone)
        residuals = self.reducer.residuals
        own = self.reducer.adopt(most) and most["t"] == -most["-t"]
        if unsettled:
            differing = bool(self._replicas.synchronize_weights())
        elif self._replicas.is_due(self.reducer.steps):
            differing = bool(drift := self._replicas.check())
        if terms.everyone and not differing:
            require_same(terms.everyone)
        if not own:
            self._take_first_ranks_state(residuals)
        elif differing and not self.steps.ahead:
            self._replicas.synchronize_state(self.inner.serialize)  # Moments drift along.
        if differing or not own:
            self.steps.forget_weights()
        if drift:
            warnings.warn(drift, RuntimeWarning, stacklevel=4)
        if most["clips"] != -most["-clips"]:
            self.scope.doubt(dict.fromkeys(params, "only some ranks clip their gradients"))
        self._checked = facts
        # CuPy's generators cannot be compared.
        apart = most["random"] and (
            most["random"] != -most["-random"] or self.reducer.device is not None
        )
        seed = int(most["random"] + 2 * most["t"]) % 2**32 if apart else None
        overlap = own and not most["no overlap"]
        in_step = not (differing and unsettled) and not (self._as_chainermn and most["new names"])
        self._names = list(params)
        return _Accord(in_step, overlap, bool(most["last hooks"]), seed), params, backward

    def _take_first_ranks_state(self, residuals: Store) -> None:
        """Its unsent updates stand for everyone's, so that all go on from its local weights."""
        self._replicas.synchronize_state(self.inner.serialize)
        ours = None if self.group.rank else (self._shared_state(), self.steps.unsent_in(residuals))
        state, unsent = self.group.broadcast_object(ours)
        self.reducer.residuals = Store(unsent)
        self._restore_shared({**state, "steps": {**state["steps"], "sums": {}}}, own=False)

    def _overlapped(self, backward: WatchedBackward, params: Parameters, turn: Turn) -> None:
        if set(self._order) != set(params):
            self._order = self.group.broadcast_object(backward.order())
        self.steps.during_backward(backward, {name: params[name] for name in self._order}, turn)

    def _after_backward(self, params: Parameters, turn: Turn) -> bool:
        """Returns whether it took a step."""
        review = functools.partial(self.scope.review_gradients, params)
        gradients = agree_on_gradients(
            self.reducer, self.inner.target, self.settings.zero_fill, review
        )
        if gradients.overflowed:
            message = "a gradient is not finite under loss scaling, so all ranks skip the step"
            warnings.warn(message, RuntimeWarning, stacklevel=4)
            self.inner.t += 1
            fields.conclude_scaling(self.inner, overflowed=True)
            return False
        if gradients.flagged:
            self.scope.share()
        if self.reducer.codec is None:
            self.reducer.decide(gradients.arrays(), self.scope.allows(params))
        self._choose_steps(params, turn, gradients)
        take = self.steps.deferred if self.settings.double_buffering else self.steps.after_backward
        take(gradients, turn)
        return True

    def _choose_steps(self, params: Parameters, turn: Turn, gradients: Gradients) -> None:
        """A collective, which lets the parameters look ahead that may, and no others."""
        ties = self._ties_ahead(params)
        names, steps = names_in(ties), self.steps
        if steps.pending and (names != steps.ahead or not self.settings.double_buffering):
            kept = gradients.arrays()
            steps.apply_pending(turn)
            for param, array in zip(gradients.params.values(), kept, strict=True):
                fields.set_gradient(param, array, gradients.loss_scale)
        if isinstance(steps, UpdateSteps) and (leaving := (steps.ahead - names) & params.keys()):
            steps.hand_back(frozenset(leaving))
        if bool(ties) != isinstance(steps, UpdateSteps):
            self.steps = self._new_steps(bool(ties))
        if isinstance(self.steps, UpdateSteps):
            self.steps.bind(params, ties)

    def _call_last_hooks(
        self, steps: UpdateSteps, params: Parameters, turn: Turn, seed: int | None
    ) -> None:
        """A collective. A hook that turns out to need the mean gradient gets it from now on."""
        with self.group.agreement("run its hooks") as terms:
            with self._drawing_alike(None if seed is None else (seed + 1) % 2**32):
                read = steps.call_last_hooks()
            self.scope.doubt(dict.fromkeys(read, "a hook reads their gradients after the update"))
            terms.most["read"] = bool(read)
        if differing := self._replicas.synchronize_weights():
            self.scope.doubt(dict.fromkeys(differing, "a hook acts on them by a rank's own state"))
        if differing or terms.most["read"]:
            self.scope.share()

    def _shared_state(self) -> dict[str, Any]:
        """What Chainer's own snapshot omits, and any rank can continue from."""
        rules = {
            name: p.update_rule for name, p in self.inner.target.namedparams() if p.update_rule
        }
        masters = {name: fields.master_of(rule) for name, rule in rules.items()}
        return {
            "look_ahead": isinstance(self.steps, UpdateSteps),
            "steps": self.steps.state(),
            "order": self._order,
            "barred": self.scope.barred,
            "train_values": sorted(self.scope.passes.train_values),
            "loss_scaling": fields.dynamic_scaling_of(self.inner),
            "masters": {name: array for name, array in masters.items() if array is not None},
        }

    def _restore_shared(self, state: dict[str, Any], own: bool) -> None:
        self.steps = self._new_steps(state["look_ahead"])
        self.steps.restore(state["steps"], own)
        self._order, self.scope.barred = state["order"], state["barred"]
        self.scope.passes.train_values = set(state["train_values"])
        fields.restore_dynamic_scaling(self.inner, state["loss_scaling"].values())
        for name, param in self.inner.target.namedparams():
            if param.update_rule is not None:
                master = state["masters"].get(name)
                fields.set_master(
                    param.update_rule, None if master is None else param.device.send(master)
                )

    def save(self, serializer: chainer.Serializer) -> None:
        state = {
            **self._shared_state(),
            "shapes": {name: p.shape for name, p in parameters_of(self.inner.target).items()},
            "exchange": self.reducer.state_dict(),
            "random": snapshots.random_state(self.inner.target.device),
        }
        snapshots.save(serializer, SNAPSHOT_KEY, SNAPSHOT_FORMAT, state)

    def load(self, serializer: chainer.Deserializer) -> None:
        """Local. At the next update the ranks find out whether each has loaded its own state."""
        state = snapshots.load(serializer, SNAPSHOT_KEY, SNAPSHOT_FORMAT)
        self._checked = None
        if state is None:  # The snapshot is from ChainerMN's optimizer, or from a single process.
            self.reducer.start_anew(self.inner.t)
            self.steps = self._new_steps(look_ahead=False)
            return
        state = _from_format_1(state) if state["format"] == 1 else state
        own = self.reducer.load_state_dict(state["exchange"])
        self._restore_shared(state, own)
        self._names = list(state["shapes"])
        if own:
            # Lazy parameters draw random numbers when the model loads, which is after this.
            for name, param in self.inner.target.namedparams():
                if param.array is None and name in state["shapes"]:
                    param.initialize(tuple(state["shapes"][name]))
            snapshots.restore_random_state(state["random"], self.inner.target.device)


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """There all parameters looked ahead or none did, and did so whenever ``train`` was on."""
    ties = {name: {name: None} for name in state["shapes"]}
    steps = {**state["steps"], "ties": ties, "held": {}, "likeness": {}}
    return {**state, "steps": steps, "barred": {}, "train_values": [True]}
