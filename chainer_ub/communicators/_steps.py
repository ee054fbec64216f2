"""The two ways to take a step together: average the gradients, or average the updates."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import chainer

from chainer_ub.codecs._arrays import Array
from chainer_ub.collectives._pipeline import Exchange
from chainer_ub.collectives._reducer import Reducer
from chainer_ub.communicators._backward import WatchedBackward
from chainer_ub.communicators._communicator import QuantizingCommunicator
from chainer_ub.communicators._look_ahead import LocalWeights, showing
from chainer_ub.communicators._parameters import Gradients, Parameters, parameters_of, tensors_of


class Steps:
    """Attributes:
    pending: Under double buffering, the means from the last step, which the next applies.
    """

    def __init__(
        self, inner: chainer.Optimizer, communicator: QuantizingCommunicator, reducer: Reducer
    ) -> None:
        self._inner, self._communicator, self._reducer = inner, communicator, reducer
        self.pending: dict[str, Any] = {}
        self._in_flight: Exchange | None = None

    def training(self) -> AbstractContextManager[None]:
        """Where forward and backward run."""
        return nullcontext()

    def forget_weights(self) -> None:
        """The shared weights or the residuals may have changed."""

    def can_overlap(self) -> bool:
        return True

    def after_backward(self, gradients: Gradients, update: Callable[[], None], exact: bool) -> None:
        raise NotImplementedError

    def deferred(self, gradients: Gradients, update: Callable[[], None], exact: bool) -> None:
        raise NotImplementedError

    def during_backward(
        self, backward: WatchedBackward, params: Parameters, update: Callable[[], None], exact: bool
    ) -> None:
        raise NotImplementedError

    def apply_pending(self, update: Callable[[], None]) -> None:
        raise NotImplementedError

    def state(self) -> dict[str, Any]:
        """What a snapshot needs, once the exchange in flight has ended on this rank."""
        if self._in_flight is not None:
            self._in_flight.finish()
        return {"pending": self.pending}

    def restore(self, state: dict[str, Any], own: bool) -> None:
        self.pending = state["pending"]

    def land(self) -> None:
        """A collective, which concludes the exchange in flight."""
        exchange, self._in_flight = self._in_flight, None
        if exchange is not None:
            self._conclude(exchange)

    def _launch(self, exchange: Exchange) -> None:
        self._in_flight = exchange
        exchange.start()

    def _conclude(self, exchange: Exchange) -> None:
        self._communicator._account(exchange.conclude())

    @contextmanager
    def _beside(self, exchange: Exchange) -> Iterator[None]:
        if len(exchange.buckets) > 1:
            exchange.start()
        try:
            yield
        except Exception as error:
            exchange.fail(error)  # No waiting: the others may be in a collective of backward's.
            raise
        self._conclude(exchange)


class GradientSteps(Steps):
    """Every rank runs the optimizer on the same mean gradient."""

    def after_backward(self, gradients: Gradients, update: Callable[[], None], exact: bool) -> None:
        self._conclude(gradients.exchange(self._reducer, exact))
        self._communicator._check_in_debug_mode(gradients.arrays())
        update()

    def deferred(self, gradients: Gradients, update: Callable[[], None], exact: bool) -> None:
        arrays = dict(zip(gradients.params, gradients.arrays(), strict=True))
        self._launch(gradients.exchange(self._reducer, exact))
        self.apply_pending(update)
        self.pending = {"means": arrays, "loss_scale": gradients.loss_scale}

    def apply_pending(self, update: Callable[[], None]) -> None:
        pending, self.pending = self.pending, {}
        for name, param in parameters_of(self._inner.target).items():
            mean = pending.get("means", {}).get(name)
            param.grad = None if mean is None else param.device.send(mean)
            param._loss_scale = pending.get("loss_scale")
        if pending:
            update()

    def during_backward(
        self, backward: WatchedBackward, params: Parameters, update: Callable[[], None], exact: bool
    ) -> None:
        tensors, numbers = tensors_of(params), {name: n for n, name in enumerate(params)}
        operands = self._reducer.gradients(tensors, exact)
        exchange = self._reducer.exchange(tensors, operands)

        def on_gradient(name: str, gradient: Array) -> None:
            operands[numbers[name]].array = gradient
            exchange.ready(numbers[name])

        with self._beside(exchange):
            backward.run(on_gradient)
        update()


class UpdateSteps(Steps):
    """Every rank runs the optimizer on its own gradient, at its own local weights."""

    def __init__(
        self, inner: chainer.Optimizer, communicator: QuantizingCommunicator, reducer: Reducer
    ) -> None:
        super().__init__(inner, communicator, reducer)
        self._weights: dict[str, LocalWeights] = {}

    def _all_weights(self) -> dict[str, LocalWeights]:
        known, self._weights = self._weights, {}
        for name, param in parameters_of(self._inner.target).items():
            same = name in known and known[name].param is param
            self._weights[name] = known[name] if same else LocalWeights(self._reducer, name, param)
        return self._weights

    def _trained(self) -> dict[str, LocalWeights]:
        return {name: each for name, each in self._all_weights().items() if each.is_ahead()}

    def training(self) -> AbstractContextManager[None]:
        return showing(list(self._trained().values()))

    def forget_weights(self) -> None:
        for each in self._all_weights().values():
            each.fresh = False

    def can_overlap(self) -> bool:
        """Parameters then update one by one, which has to be all that the optimizer does."""
        inner, params = self._inner, list(self._inner.target.params())
        hooks = (
            *inner._hookable._pre_update_hooks.values(),
            *inner._hookable._post_update_hooks.values(),
        )
        return (
            type(inner).update is chainer.GradientMethod.update
            and all(getattr(hook, "call_for_each_param", False) for hook in hooks)
            and len(set(map(id, params))) == len(params)
        )

    def _step_locally(
        self, update: Callable[[], None], in_place: bool
    ) -> tuple[Exchange, dict[str, Array]]:
        trained = self._trained()
        tensors = tensors_of({name: each.param for name, each in trained.items()})
        operands = self._reducer.updates(tensors)
        with showing(list(trained.values())):
            for each in trained.values():
                each.before_step()
            update()
        totals = {
            name: each.after_step(operand, in_place)
            for (name, each), operand in zip(trained.items(), operands, strict=True)
        }
        exchange = self._reducer.exchange(tensors, operands)
        exchange.ready(*range(len(tensors)))
        return exchange, totals

    def _add(self, totals: dict[str, Array | None]) -> None:
        for name, total in totals.items():
            if total is not None and name in self._weights:
                self._weights[name].add(total)

    def after_backward(self, gradients: Gradients, update: Callable[[], None], exact: bool) -> None:
        exchange, totals = self._step_locally(update, in_place=True)
        self._conclude(exchange)
        self._add(totals)
        self._communicator._check_in_debug_mode([p.array for p in gradients.params.values()])

    def deferred(self, gradients: Gradients, update: Callable[[], None], exact: bool) -> None:
        self.apply_pending(update)
        exchange, self.pending = self._step_locally(update, in_place=False)
        for name in self.pending:
            self._weights[name].pinned = True
        self._launch(exchange)

    def apply_pending(self, update: Callable[[], None]) -> None:
        pending, self.pending = self.pending, {}
        self._add(pending)

    def during_backward(
        self, backward: WatchedBackward, params: Parameters, update: Callable[[], None], exact: bool
    ) -> None:
        trained, hookable = self._trained(), self._inner._hookable
        numbers = {name: n for n, name in enumerate(name for name in params if name in trained)}
        tensors = tensors_of({name: params[name] for name in numbers})
        operands, totals = self._reducer.updates(tensors), {}
        exchange = self._reducer.exchange(tensors, operands)

        def on_gradient(name: str, gradient: Array) -> None:
            param = params[name]
            param.grad, param._loss_scale = gradient, None
            if name in trained:
                trained[name].before_step()
            for hook in hookable._pre_update_hooks.values():
                hook(param.update_rule, param)
            param.update()
            for hook in hookable._post_update_hooks.values():
                hook(param.update_rule, param)
            if name in trained:
                totals[name] = trained[name].after_step(operands[numbers[name]], in_place=True)
                exchange.ready(numbers[name])

        with self._beside(exchange), self.training():
            backward.run(on_gradient)
        self._add(totals)
        self._inner.t += 1
        for param in self._inner.target.params():
            if param.array is None:
                param.update()  # Its rule counts the steps even so.

    def state(self) -> dict[str, Any]:
        pinned = {name: each.array for name, each in self._weights.items() if each.pinned}
        return {**super().state(), "local": pinned}

    def restore(self, state: dict[str, Any], own: bool) -> None:
        """Lazy parameters get their arrays later, when the model is loaded."""
        super().restore(state, own)
        self._weights, params = {}, dict(self._inner.target.namedparams())
        names = {key.rpartition(":")[0] for key in self._reducer.residuals} | set(self.pending)
        for name in names & set(params):
            each = self._weights[name] = LocalWeights(self._reducer, name, params[name])
            if own and name in state["local"]:
                each.array, each.pinned = state["local"][name], True
