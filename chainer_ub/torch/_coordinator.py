"""Keeps the replicas in step, and decides how each of the optimizer's steps is taken."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from chainer_ub.collectives import _probes
from chainer_ub.collectives._group import Facts, Group, Terms, require_same
from chainer_ub.collectives._inputs import on_host, on_stream_of
from chainer_ub.collectives._options import Options
from chainer_ub.collectives._pipeline import Stats
from chainer_ub.collectives._reducer import Reducer, require_format
from chainer_ub.collectives._tensors import Store
from chainer_ub.torch import _gradients, _passes, _replicas, _rules
from chainer_ub.torch._backward import Backward, Scaling, edit_numbers, needs_the_mean
from chainer_ub.torch._means import Means, sparse_mean
from chainer_ub.torch._scope import Scope
from chainer_ub.torch._updates import Updates
from chainer_ub.torch._views import Parameters, array_of, gpu_of, real, wide

Closure = Callable[[], Any]

STATE_FORMAT = 1
_DOUBTS = "its doubts"
_EDITED = (
    "the script changes gradients between backward and step. They are now averaged as backward "
    "ends, as under DDP. To clip by the norm and keep looking ahead, use max_grad_norm"
)
_UNSEEN = "no call of the model or of one of its modules can be seen before backward"


class Coordinator:
    """One ``DistributedOptimizer``'s work.

    A parameter's gradient is averaged at the step, unless the ``scope`` lets it look ahead. Once
    the script is seen to need the mean, all are averaged whenever a backward pass ends.

    Attributes:
        grad_norm: Of the last mean gradient, before it was clipped.
    """

    def __init__(
        self,
        inner: torch.optim.Optimizer,
        model: torch.nn.Module,
        group: Group,
        options: Options,
        max_grad_norm: float | None,
        shares_buffers: bool,
    ) -> None:
        self._inner, self._model, self._group, self._options = inner, model, group, options
        self._max_grad_norm, self._shares_buffers = max_grad_norm, shares_buffers
        self.stats, self._step_stats = Stats(), Stats()
        self.grad_norm: float | None = None
        self._passes, self._backward = _passes.Passes(), Backward()
        self._params: Parameters = {}
        self._averaged: set[str] = set()  # By the last backward pass.
        self._have_drifted = False  # The replicas are then compared at every step.
        self._has_failed = False  # The last step may have been taken in part.

    def start(self) -> None:
        """A collective. All ranks take the first one's weights, buffers and optimizer's state."""
        group, inner = self._group, self._inner
        with group.agreement("make a DistributedOptimizer") as terms:
            self._adopt(Reducer(group, self._options), {})
            everything = dict(self._model.named_parameters()) | self._params
            everything |= _replicas.buffers_of(self._model)
            if lazy := [n for n, each in everything.items() if torch.nn.parameter.is_lazy(each)]:
                raise ValueError(f"{lazy[0]} is not initialized: run a forward pass first")
            self._refresh()
            self._reducer.check_patterns(list(self._params))
            with on_stream_of(list(self._params.values())):
                terms.facts = self._facts("make a DistributedOptimizer")
            terms.most["state"] = bool(inner.state)
        with on_stream_of(list(self._params.values())):
            _replicas.synchronize(group, everything)
            if terms.most["state"]:
                self._take_first_ranks_state(Store())

    def end(self) -> None:
        self._passes.end()
        self._backward.end()

    def _adopt(self, reducer: Reducer, state: Mapping[str, Any]) -> None:
        """Nothing changes unless all of the state fits."""
        params = self._named()
        updates = Updates(self._inner, reducer, params, state.get("updates", {}))
        scope, means = (
            Scope(reducer, state.get("barred", {})),
            Means(reducer, state.get("norms", {})),
        )
        self._passes.close()
        self._reducer, self._updates, self._scope, self._means = reducer, updates, scope, means
        self._params, self._passes.weights = params, updates.weights
        self._passes.trains_in_eval = state.get("trains_in_eval", False)
        self._backward.at_end = self._after_backward if state.get("averages_early") else None

    def _named(self) -> Parameters:
        """The optimizer's parameters. One that is tied comes once, under its first name."""
        params = [param for group in self._inner.param_groups for param in group["params"]]
        if list(map(id, params)) == list(map(id, self._params.values())):
            return self._params
        names = {param: name for name, param in self._model.named_parameters()}
        if not any(param in names for param in params):
            raise ValueError("the optimizer has none of the model's parameters")
        return {names.get(param, f"#{number}"): param for number, param in enumerate(params)}

    def _refresh(self) -> None:
        """Parameters may be added, unfrozen or moved at any step."""
        self._params = self._named()
        self._reducer.device = gpu_of(self._params.values())
        for name in self._updates.weights.keys() - self._params.keys():
            del self._updates.weights[name]
        if self._group.size > 1:
            self._backward.watch(self._params)
        if self._scope.is_open() or self._updates.weights:
            self._passes.watch(self._model)

    def _buffers(self) -> _replicas.Tensors:
        shared = self._shares_buffers and self._group.size > 1
        return _replicas.buffers_of(self._model) if shared else {}

    def _facts(self, call: str) -> Facts:
        return (
            ("what to do", call),
            ("the optimizer", type(self._inner).__name__),
            ("max_grad_norm", self._max_grad_norm),
            ("broadcast_buffers", self._shares_buffers),
            *self._reducer.facts(),
            *_replicas.describe(self._params),
            ("the parameters' order", tuple(self._params)),
            *_rules.hyperparameters(self._inner),
        )

    def _account(self, stats: Stats) -> None:
        self.stats.add(stats)
        self._step_stats.add(stats)

    def step(self, closure: Closure | None, scaling: Scaling | None) -> Any:
        params = self._inner.param_groups[0]["params"][:1]
        with self._group.interruptible(), on_stream_of(params), torch.no_grad():
            try:
                loss = self._step(closure, scaling)
                _replicas.broadcast_buffers(self._group, self._buffers())
            except Exception:
                self._has_failed = True
                raise
            self._has_failed = False
            self._scope.note_weights(self._params)
        return loss

    def _step(self, closure: Closure | None, scaling: Scaling | None) -> Any:
        if closure is not None and scaling is None and not _rules.is_known(self._inner):
            # It may call the closure any number of times, as L-BFGS does.
            loss = self._inner.step(lambda: self._evaluate(closure))
        else:
            loss, ahead = self._prepare(closure, scaling or Scaling())
            if ahead is None:
                return loss
            if ahead:
                self._account(self._updates.step(ahead))
            else:
                self._inner.step()
        self._reducer.count_step(self._step_stats)
        self._step_stats = Stats()
        return loss

    def _evaluate(self, closure: Closure) -> Any:
        loss, _ = self._prepare(closure, Scaling())
        if not isinstance(self._inner, torch.optim.LBFGS):
            return loss
        return torch.tensor(self._group.gather_numbers([float(loss)]).mean())

    @torch.no_grad()
    def _prepare(self, closure: Closure | None, scaling: Scaling) -> tuple[Any, Parameters | None]:
        """A collective, up to the optimizer's own step.

        Returns the loss, and the parameters that look ahead, or None if the step is skipped.
        """
        loss, terms = self._confer(closure, scaling)
        reducer, averaged, self._averaged = self._reducer, self._averaged, set()
        everyone = terms.everyone or [dict(terms.facts)]
        if not self._settle(terms, everyone):
            return loss, None
        if terms.most["overflowed"]:
            scaling.overflow()
            return loss, None
        self._scope.bar(facts[_DOUBTS] for facts in everyone)
        trained = _gradients.complete(self._params, everyone)
        _gradients.multiply(trained, 1 / scaling.scale)
        if needs_the_mean(terms.most):
            self._average_early()
        if reducer.codec is None and (reducer.trial.over or reducer.parties == 1):
            arrays = [array_of(wide(real(param.detach()))) for param in trained.values()]
            reducer.decide(arrays, self._scope.allows(self._params))
        allowed = set() if self._means.warms_up() else self._scope.allowed(self._params)
        if leaving := self._updates.weights.keys() - allowed:
            self._account(self._updates.hand_back(leaving))
        ahead = {name: param for name, param in trained.items() if name in allowed}
        others = {name: param for name, param in trained.items() if name not in allowed}
        self._average({name: param for name, param in others.items() if name not in averaged})
        if self._max_grad_norm is not None:
            self.grad_norm = _gradients.norm_of_mean(reducer, others, ahead)
            _gradients.multiply(trained, min(self._max_grad_norm / (self.grad_norm + 1e-6), 1))
        return loss, ahead

    def _confer(self, closure: Closure | None, scaling: Scaling) -> tuple[Any, Terms]:
        with self._group.agreement("call step") as terms:
            with torch.enable_grad():
                loss = closure() if closure is not None else None
            _passes.close_all()
            self._refresh()
            written = [name for name, each in self._updates.weights.items() if each.written]
            has_run, factor = self._backward.has_run(), self._backward.factor()
            census = _gradients.census(self._params)
            if self._scope.is_open():
                self._review(has_run, written)
            terms.facts = *self._facts("step"), *_replicas.describe(self._buffers()), *census
            terms.facts += ((_DOUBTS, tuple(self._scope.doubts.items())),)
            terms.negotiable = True
            terms.most = {
                "overflowed": scaling.overflowed,
                **edit_numbers(None if self._scope.wish else factor),
                "loaded": self._passes.loaded,
                "written": bool(written),
                "suspect": self._have_drifted or self._has_failed,
                **self._reducer.numbers(),
            }
        return loss, terms

    def _review(self, has_run: bool, written: list[str]) -> None:
        """Doubts what look-ahead cannot vouch for in the script, as it is now."""
        scope, passes, params = self._scope, self._passes, self._params
        if reason := _rules.doubt_about(self._inner):
            scope.doubt(params, reason)
        if self._updates.likeness.lost and not scope.wish:
            scope.doubt(params, _probes.UNLIKE_DATA)
        modes, passes.modes = passes.modes, set()
        if modes:
            passes.trains_in_eval = True not in modes
        elif has_run and self._updates.weights and not scope.wish:
            scope.doubt(params, _UNSEEN)
        scope.doubt(passes.claim(params), "two optimizers update them")
        scope.doubt(written, "the script writes to them between forward and step")
        scope.review(params)

    def _settle(self, terms: Terms, everyone: list[dict[str, Any]]) -> bool:
        """Raises if the ranks disagree. Returns whether the gradients are of the shared weights."""
        most, reducer = terms.most, self._reducer
        require_same([{"what to do": facts["what to do"]} for facts in everyone])
        residuals = reducer.residuals
        is_own = most["steps"] == -most["-steps"] and not most["foreign"]
        # Loading on one rank brings its hyperparameters to all.
        taken = () if is_own else dict(_rules.hyperparameters(self._inner))
        free = {_gradients.MISSING, _gradients.SPARSE, _DOUBTS, *taken}
        require_same([{k: v for k, v in facts.items() if k not in free} for facts in everyone])
        if not (own := reducer.adopt(most)):
            self._take_first_ranks_state(residuals)
        loaded, self._passes.loaded = most["loaded"] or not own, False
        is_due = most["suspect"] or reducer.steps % _probes.STEPS_BETWEEN_CHECKS == 1
        if self._group.size == 1 or not (loaded or most["written"] or is_due):
            return True
        differing = _replicas.synchronize(self._group, self._params)
        if differing and loaded:
            _replicas.synchronize(self._group, dict(self._model.named_parameters()))
            what = "differed after loading, so this step only gives all ranks rank 0's"
        elif differing and not most["written"]:
            self._have_drifted = True
            what = "had drifted apart, and now follow rank 0's. Do some ranks change them alone?"
        else:
            return True
        warnings.warn(f"the ranks' copies of {differing[0]} {what}", RuntimeWarning, stacklevel=2)
        return not loaded

    def _take_first_ranks_state(self, residuals: Store) -> None:
        """Its unsent updates stand for everyone's, so that all go on from its local weights."""
        group, ours = self._group, None
        with group.agreement("pack the optimizer's state"):
            if group.rank == 0:
                offsets = self._updates.offsets_in(residuals)
                ours = on_host(self._inner.state_dict()), self._shared_state(), offsets
        inner_state, state, offsets = group.broadcast_object(ours)
        with group.agreement("take the first rank's state"):
            if group.rank:
                self._inner.load_state_dict(inner_state)
            for each in state["updates"]["weights"].values():
                each["sums"] = []
            state["updates"]["likeness"], self._reducer.residuals = {}, Store(offsets)
            self._adopt(self._reducer, state)

    def _average(self, params: Parameters) -> None:
        dense = {}
        for name, param in params.items():
            if param.grad.is_sparse:
                param.grad = sparse_mean(self._group, param.grad)
            else:
                dense[name] = param.grad
        if dense:
            # L-BFGS takes differences of gradients, in which a codec's noise would loom large.
            exact = isinstance(self._inner, torch.optim.LBFGS)
            gentle = not (self._scope.wish is False or self._options.adagrad)
            self._account(self._means.average(dense, exact=exact, gentle=gentle))

    def _average_early(self) -> None:
        self._backward.at_end = self._after_backward
        self._scope.bar([dict.fromkeys(self._params, _EDITED).items()])

    @torch.no_grad()
    def _after_backward(self) -> None:
        params = list(self._params.values())
        with self._group.interruptible(), on_stream_of(params[:1]):
            with self._group.agreement("end a backward pass") as terms:
                self._refresh()
                self._scope.doubt(self._params, _EDITED)  # For those that are new.
                terms.facts = ("what to do", "backward"), *_gradients.census(self._params)
                terms.negotiable = True
            everyone = terms.everyone or [dict(terms.facts)]
            require_same([{"what to do": facts["what to do"]} for facts in everyone])
            self._average(trained := _gradients.complete(self._params, everyone))
            self._averaged = set(trained)

    def _shared_state(self) -> dict[str, Any]:
        """What any rank can continue from."""
        return {
            "updates": self._updates.state(),
            "barred": dict(self._scope.barred),
            "norms": dict(self._means.norms),
            "trains_in_eval": self._passes.trains_in_eval,
            "averages_early": self._backward.at_end is not None,
        }

    def state(self) -> dict[str, Any]:
        exchange = self._reducer.state_dict()
        return {"format": STATE_FORMAT, "exchange": exchange, **self._shared_state()}

    def load(self, state: Mapping[str, Any] | None, load_inner: Callable[[], None]) -> None:
        """Local. At the next step the ranks find out whether each has loaded its own state."""
        reducer = Reducer(self._group, self._options)
        if state is None:  # It is from the wrapped optimizer alone.
            reducer.start_anew(self._reducer.steps)
        else:
            require_format("optimizer's state", state, STATE_FORMAT)
            reducer.load_state_dict(state.get("exchange", {}))
            Updates(self._inner, reducer, self._named(), state.get("updates", {}))
        load_inner()
        self._adopt(reducer, state or {})
        self._refresh()
        self._passes.loaded = True
