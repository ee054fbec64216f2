"""Steps under look-ahead: every rank runs the optimizer, and the updates are averaged."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping
from typing import Any

import torch

from chainer_ub._arrays import Array, to_host
from chainer_ub.collectives._ahead import sums_in
from chainer_ub.collectives._pipeline import Stats
from chainer_ub.collectives._reducer import Reducer
from chainer_ub.collectives._sample import VALUES, WITNESSES, Gains, Likeness, Sample
from chainer_ub.collectives._tensors import Store
from chainer_ub.torch import _rules
from chainer_ub.torch._views import Parameters, array_of, spread, wide
from chainer_ub.torch._weights import LocalWeights


class Updates:
    """Holds the local weights of the parameters that look ahead, and what their samples teach.

    A parameter joins at its first step, and stays until it is handed back.
    """

    def __init__(
        self,
        inner: torch.optim.Optimizer,
        reducer: Reducer,
        params: Parameters,
        state: Mapping[str, Any] = {},
    ) -> None:
        self._inner, self._reducer = inner, reducer
        self.weights: dict[str, LocalWeights] = {}
        for name, each in state.get("weights", {}).items():
            if name not in params:
                raise ValueError(f"the state has unsent updates of {name!r}, which is not here")
            self.weights[name] = LocalWeights(reducer, name, params[name], each)
        self._gains = Gains(reducer.group.size)
        self._gains.squares = copy.deepcopy(state.get("gains", {}))
        self.likeness = Likeness(state.get("likeness", {}))

    def state(self) -> dict[str, Any]:
        likeness = self.likeness.state().items()
        return {
            "weights": {name: each.state() for name, each in self.weights.items()},
            "gains": copy.deepcopy(self._gains.squares),
            "likeness": {key: to_host(v) if hasattr(v, "shape") else v for key, v in likeness},
        }

    def offsets_in(self, residuals: Store) -> dict[str, Array]:
        """The local weights less the shared ones, on the host."""
        return {
            each.tensor.key: each.ahead.offset(residuals.get(each.tensor, None))
            for each in self.weights.values()
        }

    def _join(self, name: str, param: torch.Tensor) -> LocalWeights:
        if name not in self.weights or self.weights[name].param is not param:
            self._reducer.residuals.drop(name)  # An unsent gradient is no update.
            self.weights[name] = LocalWeights(self._reducer, name, param)
        return self.weights[name]

    def step(self, params: Parameters) -> Stats:
        """A collective, for those that look ahead. Any other's gradient is the mean by now."""
        inner, reducer = self._inner, self._reducer
        with reducer.group.vital():
            weights = [self._join(name, param) for name, param in params.items()]
            groups = {param: group for group in inner.param_groups for param in group["params"]}
            decays = {name: _rules.decay_of_squares(inner, groups[p]) for name, p in params.items()}
            largest = sorted(params, key=lambda name: (-params[name].numel(), name))[:WITNESSES]
            scaled = {name: decay for name, decay in decays.items() if decay is not None}
            sample = Sample(sorted({*largest, *scaled}), reducer.device)
            redirects = {
                w.param: _rules.Redirect(w.unsent(), self._gains.of(w.name)) for w in weights
            }
            operands = reducer.updates(tensors := [each.tensor for each in weights])
        exchange = reducer.exchange([*tensors, sample.tensor], [*operands, sample.operand], False)
        try:
            in_parts = _rules.step(inner, redirects)
            for name in sample.names:
                sample.take(name, array_of(wide(spread(params[name].grad, VALUES))))
            sample.seal(self.likeness.last_values(sample))
            sums = sums_in(reducer, exchange.buckets)
            for number, (each, operand) in enumerate(zip(weights, operands, strict=True)):
                each.hand_over(operand, _rules.kept_by_decay(groups[each.param]))
                each.ahead.sums, operand.fill = sums[number], in_parts.get(each.param)
            exchange.all_ready()
        except Exception as error:  # It comes out on every rank below.
            exchange.fail(error)
        stats = exchange.conclude()
        for each in weights:
            each.conclude()
        self._learn(sample, scaled)
        return stats

    def _learn(self, sample: Sample, decays: Mapping[str, float]) -> None:
        mean, squares, lagged = sample.read()
        self.likeness.learn(sample, mean, squares, lagged)
        sums = sample.names, (mean**2).sum(axis=1).tolist(), squares.tolist()
        for name, of_mean, of_own in zip(*sums, strict=True):
            if name in decays:
                # The count matters the first time only, and reading it may wait for a GPU.
                state, is_new = (
                    self._inner.state[self.weights[name].param],
                    name not in self._gains.squares,
                )
                step = int(state["step"]) if is_new else 1
                self._gains.learn(name, of_mean, of_own, decays[name], step)

    def hand_back(self, names: Collection[str]) -> Stats:
        """A collective, which ends look-ahead for these parameters and loses nothing.

        Their unsent updates are sent exactly, and their state becomes the mean of the ranks'.
        """
        reducer, moments = self._reducer, dict[str, torch.Tensor]()
        with reducer.group.agreement("stop looking ahead") as terms:
            leaving = [self.weights.pop(name) for name in sorted(names)]
            for each in leaving:
                each.unsent()  # Brings it into the parameter's present layout.
                found = _rules.moments_of(self._inner, each.param, self._gains.of(each.name))
                moments |= {f"{each.name}/{key}": moment for key, moment in found}
                self._gains.squares.pop(each.name, None)
            operands = reducer.updates(tensors := [each.tensor for each in leaving], exact=True)
            for each, operand in zip(leaving, operands, strict=True):
                each.hand_over(operand, kept=1)
            plain = {name: wide(moment).contiguous() for name, moment in moments.items()}
            terms.facts = tuple((name, moment.shape) for name, moment in moments.items())
        exchange = reducer.exchange(tensors, operands, counts=False)
        exchange.all_ready()
        stats = exchange.conclude()
        for each in leaving:
            each.conclude()
            reducer.residuals.drop(each.name)
        if moments:
            stats.add(reducer.exact_mean({n: array_of(m) for n, m in plain.items()}).conclude())
        for name, moment in moments.items():
            moment.copy_(plain[name])
        return stats
