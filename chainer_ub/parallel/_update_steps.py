"""Steps under look-ahead: every rank runs the optimizer, and the updates are averaged."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import chainer

from chainer_ub._arrays import Array, using
from chainer_ub._chainer import fields
from chainer_ub.collectives._ahead import sums_in
from chainer_ub.collectives._pipeline import Exchange, Stats
from chainer_ub.collectives._reducer import Reducer
from chainer_ub.collectives._sample import WITNESSES, Gains, Likeness, Sample
from chainer_ub.collectives._tensors import Store, Tensor
from chainer_ub.parallel import _hooks, _rules
from chainer_ub.parallel._backward import WatchedBackward
from chainer_ub.parallel._doubts import clips_by_norm
from chainer_ub.parallel._look_ahead import LocalWeights, Passes
from chainer_ub.parallel._parameters import Gradients, Parameters, check_in_debug_mode
from chainer_ub.parallel._steps import Steps, Turn
from chainer_ub.parallel._ties import Tie, Window, names_in


def _is_enabled(param: chainer.Parameter) -> bool:
    return bool(param.update_rule and param.update_rule.enabled)


def sampled_names(params: Parameters) -> list[str]:
    largest = sorted(params, key=lambda name: (-params[name].size, name))[:WITNESSES]
    return sorted({*largest, *(n for n, p in params.items() if _rules.scaling_of(p.update_rule))})


class _Handover:
    """One step's updates, on their way from the residuals into an exchange."""

    def __init__(
        self,
        reducer: Reducer,
        weights: Sequence[LocalWeights],
        likeness: Likeness,
        background: bool,
        last: bool = False,
    ) -> None:
        """The ``last`` one is exact, has no sample, and is no step of the schedule."""
        self.weights, self._background = {each.name: each for each in weights}, background
        members = (pair for each in weights for pair in each.members.items())
        self.params = {name: param for name, param in members if _is_enabled(param)}
        self.sample = Sample([] if last else sampled_names(self.params), reducer.device)
        self._last_values = likeness.last_values(self.sample)
        self.totals: dict[str, Array] = {}  # The means that are not added in place.
        self._numbers = {name: number for number, name in enumerate(self.weights)}
        tensors = [Tensor.of(each.name, each.shared) for each in weights]
        self._operands = reducer.updates(tensors, exact=last)
        self.exchange = reducer.exchange(
            [*tensors, self.sample.tensor], [*self._operands, self.sample.operand], not last
        )
        self._left = len(weights)
        self._sums = sums_in(reducer, self.exchange.buckets)

    def send(self, *names: str) -> None:
        """Once their steps are in the residuals."""
        for name in names:
            weights, number = self.weights[name], self._numbers[name]
            total = weights.hand_over(self._operands[number], self._background)
            if total is not None:
                self.totals[name] = total
            weights.ahead.sums = self._sums[number]
        self._left -= len(names)
        numbers = [self._numbers[name] for name in names]
        if not self._left:
            self.sample.seal(self._last_values)
            numbers.append(len(self._numbers))
        self.exchange.ready(*numbers)


class UpdateSteps(Steps):
    """The rules of the parameters in ``ahead`` add to the residuals, which are then exchanged.

    Any other parameter's gradient is averaged first. Hooks that follow an update wait for
    :meth:`call_last_hooks`, so that they act on the shared weights.
    """

    def __init__(
        self,
        inner: chainer.Optimizer,
        reducer: Reducer,
        account: Callable[[Stats], None],
        passes: Passes,
    ) -> None:
        super().__init__(inner, reducer, account)
        self._passes, self._gains = passes, Gains(reducer.group.size)
        self._weights: dict[str, LocalWeights] = {}
        self.likeness = Likeness()
        self._unread: _Handover | None = None
        self._alone = False  # Each parameter looks ahead, and is tied to no other.

    def bind(self, params: Parameters, ties: Sequence[Tie]) -> None:
        """These ties look ahead from now on."""
        known, self._weights = self._weights, {}
        for tie in ties:
            name = str(tie.whole)
            if name not in self.ahead:
                self._reducer.residuals.drop(name)  # An unsent gradient is no update.
            self._weights[name] = known.get(name) or LocalWeights(self._reducer, name)
            self._weights[name].bind(tie, params)
        self.ahead = names_in(ties)
        self._alone = len(self._weights) == len(params)
        self._publish()

    def _publish(self) -> None:
        everyone = self._weights.values()
        self._passes.weights = {id(p): each for each in everyone for p in each.members.values()}

    def hand_back(self, names: frozenset[str]) -> None:
        """A collective, which ends look-ahead for these parameters and loses nothing.

        Their unsent updates are sent exactly, and their rules take the mean of the ranks' states.
        """
        leaving = [each for each in self._weights.values() if each.members.keys() & names]
        handover = _Handover(self._reducer, leaving, self.likeness, background=False, last=True)
        self._exchange_after(handover, lambda: None)
        states: dict[str, Array] = {}
        with (
            self._reducer.group.agreement("stop looking ahead") as terms,
            using(self._reducer.device),
        ):
            for weights in leaving:
                self._reducer.residuals.drop(self._weights.pop(weights.name).name)
                self.ahead -= weights.members.keys()
                for name, param in weights.members.items():
                    states |= self._states_of(name, param)
            terms.facts = tuple((name, array.shape) for name, array in states.items())
            self._publish()
        if states:
            self._account(self._reducer.exact_mean(states).conclude())

    def _states_of(self, name: str, param: chainer.Parameter) -> dict[str, Array]:
        """With the squares that the mean gradient would have left."""
        rule, states = param.update_rule, {}
        gain, scaling = self._gains.of(name), _rules.scaling_of(rule)
        self._gains.squares.pop(name, None)
        for key in sorted(rule.state or ()) if rule and _rules.is_known(rule) else ():
            array = param.device.send(rule.state[key]).copy()
            states[f"{name}/{key}"] = rule.state[key] = array
            if scaling and key in scaling.squares:
                array /= gain**2
        return states

    def forget_weights(self) -> None:
        for each in self._weights.values():
            each.ahead.forget()

    def can_overlap(self) -> bool:
        """Parameters then update one by one, which has to be all that the optimizer does."""
        before, _ = fields.hooks_of(self._inner)
        return (
            self._alone
            and all(getattr(hook, "call_for_each_param", False) for hook in before)
            and len(list(self._inner.target.params(False))) == len(self._weights)
        )

    def _handover(self, order: Iterable[str], background: bool) -> _Handover:
        trained = (each for name in order if (each := self._weights.get(name)) and each.trains())
        self._unread = _Handover(self._reducer, list(trained), self.likeness, background)
        return self._unread

    def _step(self, sample: Sample, weights: LocalWeights, name: str, param: Any) -> None:
        """``param`` is a float32 copy if the rule keeps one."""
        rule = weights.members[name].update_rule
        _rules.add_step(rule, param, weights.part(name, weights.unsent), self._gains.of(name))
        sample.take(name, param.grad)

    @contextmanager
    def _stepping_locally(self, handover: _Handover) -> Iterator[None]:
        with ExitStack() as stack:
            for weights in handover.weights.values():
                for name, param in weights.members.items():
                    if name not in handover.params:
                        continue
                    step = functools.partial(self._step, handover.sample, weights, name)
                    stack.enter_context(_rules.stepping_by(param, step))
                    if fields.hook_names(rule := param.update_rule):
                        stack.enter_context(
                            fields.only_hooks_before(rule, fields.hooks_of(rule)[0])
                        )
            yield

    def _update_locally(self, handover: _Handover, update: Callable[[], None]) -> None:
        before, _ = fields.hooks_of(self._inner)
        clippings = []
        for index, hook in enumerate(before):
            if clips_by_norm(hook):
                before[index] = _hooks.MeanClipping(self._reducer, hook.threshold)
                clippings.append(before[index])
        try:
            with self._stepping_locally(handover), fields.only_hooks_before(self._inner, before):
                update()
        except Exception as error:
            for clipping in clippings:
                clipping.give_up(error)
            raise
        for clipping in clippings:
            self._account(clipping.stats)

    def _exchange_after(self, handover: _Handover, work: Callable[[], None]) -> None:
        """An error comes out, on every rank, when the exchange is concluded."""
        try:
            work()
            handover.send(*handover.weights)
        except Exception as error:
            handover.exchange.fail(error)
        self._conclude(handover.exchange)
        self._add(handover.totals)

    def _average_the_others(self, gradients: Gradients, turn: Turn) -> None:
        if others := {n: p for n, p in gradients.params.items() if n not in self.ahead}:
            exchange = gradients._replace(params=others).exchange(
                self._reducer, turn.exact, turn.gentle, counts=False
            )
            self._account(exchange.conclude())

    def _learn(self) -> None:
        """From the sample of the exchange that has just ended."""
        handover, self._unread = self._unread, None
        if handover is None or not handover.sample.names:
            return
        mean, squares, lagged = handover.sample.read()
        self.likeness.learn(handover.sample, mean, squares, lagged)
        sums = handover.sample.names, (mean**2).sum(axis=1).tolist(), squares.tolist()
        for name, of_mean, of_own in zip(*sums, strict=True):
            rule = handover.params[name].update_rule
            if scaling := _rules.scaling_of(rule):
                decay = float(getattr(rule.hyperparam, scaling.decay)) if scaling.decay else 1
                self._gains.learn(name, of_mean, of_own, decay, rule.t)

    def _conclude(self, exchange: Exchange) -> None:
        super()._conclude(exchange)
        self._learn()

    def _add(self, totals: dict[str, Array]) -> None:
        for name, total in totals.items():
            if name in self._weights:
                self._weights[name].add(total)

    def after_backward(self, gradients: Gradients, turn: Turn) -> None:
        self._average_the_others(gradients, turn)
        handover = self._handover(self._weights, background=False)
        self._exchange_after(handover, lambda: self._update_locally(handover, turn.update))
        check_in_debug_mode(param.array for param in handover.params.values())

    def deferred(self, gradients: Gradients, turn: Turn) -> None:
        self.apply_pending(turn)
        self._average_the_others(gradients, turn)
        handover = self._handover(self._weights, background=True)
        with self._reducer.group.agreement("take its step"):
            self._update_locally(handover, turn.update)
            handover.send(*handover.weights)
        self.pending = handover.totals
        self._launch(handover.exchange)

    def apply_pending(self, turn: Turn) -> None:
        pending, self.pending = self.pending, {}
        self._add(pending)

    def during_backward(self, backward: WatchedBackward, params: Parameters, turn: Turn) -> None:
        handover, (before, _) = self._handover(params, False), fields.hooks_of(self._inner)

        def on_gradient(name: str, gradient: Array) -> None:
            param = params[name]
            fields.set_gradient(param, gradient, None)
            for hook in before:
                hook(param.update_rule, param)
            array = param.array
            param.update()
            fields.swap_array(param, array)
            if name in handover.weights:
                handover.send(name)

        with self._beside(handover.exchange), self._stepping_locally(handover):
            backward.run(on_gradient)
        self._add(handover.totals)
        self._inner.t += 1
        for param in self._inner.target.params():
            if param.array is None:
                param.update()  # Its rule counts the steps even so.

    def call_last_hooks(self) -> list[str]:
        """Those that follow an update. Returns the parameters whose own gradient they read."""
        params = {n: p for each in self._weights.values() for n, p in each.members.items()}
        ahead = set(map(id, params.values()))
        with _hooks.noting_reads(params.values()) as read:
            for param in self._inner.target.params():
                if id(param) in ahead and _is_enabled(param):
                    with chainer.using_device(param.device):
                        for hook in fields.hooks_of(param.update_rule)[1]:
                            hook(param.update_rule, param)
            for hook in fields.hooks_of(self._inner)[1]:
                chainer.Optimizer.call_hook(self._inner, hook)  # The base leaves gradients alone.
        return [name for name, param in params.items() if id(param) in read]

    def unsent_in(self, residuals: Store) -> dict[str, Array]:
        kept = [each for each in residuals.tensors() if each.name in self._weights]
        return {
            each.key: self._weights[each.name].ahead.offset(residuals.get(each, None))
            for each in kept
        }

    def state(self) -> dict[str, Any]:
        state, weights = super().state(), self._weights.items()
        self._learn()
        return {
            **state,
            "ties": {name: each.tie.windows for name, each in weights},
            "held": {n: each.ahead.held for n, each in weights if each.ahead.held is not None},
            "local": {n: each.was_local for n, each in weights if each.was_local is not None},
            "sums": {name: each.ahead.sums for name, each in weights},
            "gains": self._gains.squares,
            "likeness": self.likeness.state(),
        }

    def restore(self, state: dict[str, Any], own: bool) -> None:
        """It needs no arrays, since the model may be loaded later."""
        super().restore(state, own)
        params = dict(self._inner.target.namedparams())
        self._gains.squares, self._unread = state["gains"], None
        self.likeness = Likeness(state["likeness"] if own else {})
        ties = [
            Tie(whole, {name: each and Window(*each) for name, each in windows.items()})
            for whole, windows in state["ties"].items()
            if windows.keys() <= params.keys()
        ]
        self.ahead = names_in(ties)
        self.bind(params, ties)
        for name, each in self._weights.items():
            each.ahead.sums = state["sums"].get(name, ())
            if own:
                each.ahead.held, each.was_local = state["held"].get(name), state["local"].get(name)
