"""The optimizer: Chainer's update protocol around a preconditioner."""

from __future__ import annotations

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import chainer

from chainer_ub._chainer import fields
from chainer_ub.kfac import interception, options, snapshot, summary
from chainer_ub.kfac.catalog import Catalog, is_enabled
from chainer_ub.kfac.preconditioner import Preconditioner
from chainer_ub.kfac.sampling import SampledLoss
from chainer_ub.kfac.schedule import DAMPING_CHECK_INTERVAL
from chainer_ub.kfac.steps import AdaptiveStep, BorrowedStep, NaturalStep, NonFiniteStep, Step
from chainer_ub.optimizers._rule import DirectionRule
from chainer_ub.optimizers._running_statistics import RunningStatistics, reset_non_finite
from chainer_ub.optimizers._trial import Trial
from chainer_ub.parallel._doubts import clips_by_norm

_DECAYS = {"adaptive": 0.7, "natural": 0.9}


class _Checked(chainer.optimizer.HyperparameterProxy):
    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, optimizer: Any, value: object) -> None:
        super().__set__(optimizer, options.parse(self._name, value))


def _refuse_multi_node_wrapper() -> None:
    """ChainerMN's wrapper leaves no mark on the optimizer inside it, so look at who is calling."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == "chainermn.optimizers":
            raise TypeError(
                "K-FAC cannot go inside create_multi_node_optimizer, which averages gradients but "
                "not curvature. Use chainer_ub.optimizers.DistributedKFAC(comm) on its own"
            )
        frame = frame.f_back


class KFAC(chainer.GradientMethod):
    """Natural gradient descent with Kronecker-factored approximate curvature.

    A layer's direction is ``G⁻¹ [∇W | ∇b] A⁻¹``, where A and G are damped running averages of the
    outer products of its inputs and of its output's gradients. That treats layers, positions, and
    inputs against gradients, as independent. Hooks see the direction in ``param.grad``, and
    momentum SGD then applies it.

    Args:
        lr, momentum: Of the step along the direction.
        damping: λ. The adaptive step takes it as relative to each factor.
        step: ``'adaptive'`` gives each layer's step a length in proportion to its weights, whatever
            the loss's units. ``'natural'`` is the paper's, for a mean cross-entropy.
        max_norm: The most that a natural step's direction may measure under the Fisher, or None.
        weight_decay_rate: The weights shrink by this share in each step, as in Chainer's AdamW.
        decay: What remains of the running averages at each refresh: 0.7, or 0.9 for natural steps.
        refresh: The most steps between refreshes of the curvature, or ``'adaptive'``.
        fisher: ``'empirical'``; ``'sampled'``, for an ``L.Classifier``; or a function
            ``(model, random)`` that returns the last output's loss on labels drawn from it.
        solver: ``'cholesky'``, or ``'eigen'``, which solves ``G ⊗ A + λ`` exactly.
        normalization: ``'unit_wise'``, ``'diagonal'`` or ``'full'`` blocks for scales and shifts.
        max_factor_size: Wider factors are cut into diagonal blocks.
        initial_damping, warmup_steps: The damping starts here, and settles in about so many steps.
        adaptive_damping: Scale the damping by Levenberg-Marquardt's rule.
        rescale_weights: Hold linear and convolution weights at the norm √(2 · outputs).

    The numbers up to ``refresh`` are hyperparameters, and may be changed during a run.

    >>> import numpy
    >>> model = chainer.links.Classifier(chainer.links.Linear(3, 2))
    >>> optimizer = KFAC().setup(model)
    >>> optimizer.update(model, numpy.eye(3, dtype="f"), numpy.array([0, 1, 1]))
    >>> print(optimizer.summary())
    parameter     rule               A  G  owner  refreshes  failures
    /predictor/W  Kronecker          4  2  0      1          0
    /predictor/b  Kronecker, with W
    Steps taken: 1. Skipped as non-finite: 0. Damping: 0.003.
    """

    exchanges_gradients = True
    """Tells a multi-node optimizer that averaging the gradients for this one would be wrong."""

    lr = _Checked("lr")
    momentum = _Checked("momentum")
    damping = _Checked("damping")
    max_norm = _Checked("max_norm")
    decay = _Checked("decay")
    refresh = _Checked("refresh")
    weight_decay_rate = _Checked("weight_decay_rate")

    _preconditioner: Preconditioner
    _lender: Any = None  # Under `run --kfac`, the optimizer whose rules take the steps.
    t: int

    def __init__(
        self,
        lr: float = 0.05,
        momentum: float = 0.6,
        damping: float = 0.003,
        *,
        step: str = "adaptive",
        max_norm: float | None = 1.0,
        weight_decay_rate: float = 0.0,
        decay: float | None = None,
        refresh: int | str = 20,
        fisher: str | SampledLoss = "empirical",
        solver: str = "cholesky",
        normalization: str = "unit_wise",
        max_factor_size: int = 1200,
        initial_damping: float | None = None,
        warmup_steps: int = 100,
        adaptive_damping: bool = False,
        rescale_weights: bool = False,
    ) -> None:
        super().__init__()
        self.lr, self.momentum, self.damping = lr, momentum, damping
        self.max_norm, self.refresh = max_norm, refresh
        self.weight_decay_rate = weight_decay_rate
        self._options = options.FixedOptions(
            step,
            fisher,
            solver,
            normalization,
            max_factor_size,
            initial_damping,
            warmup_steps,
            adaptive_damping,
            rescale_weights,
        ).checked()
        self.decay = _DECAYS[self._options.step] if decay is None else decay

    def __setattr__(self, name: str, value: object) -> None:
        if name in options.FIXED:
            raise AttributeError(f"{name} is fixed: give it to {type(self).__name__}() instead")
        super().__setattr__(name, value)

    def _require_setup(self) -> None:
        if self.target is None:
            raise RuntimeError("Optimizer is not set up. Call `setup` method.")

    def create_update_rule(self) -> chainer.UpdateRule:
        return self._lender.create_update_rule() if self._lender else DirectionRule(self.hyperparam)

    def _is_ours(self, param: Any) -> bool:
        rule = param.update_rule
        if self._lender:
            return rule is not None and rule.hyperparam.parent is self._lender.hyperparam
        return isinstance(rule, DirectionRule) and rule.hyperparam.parent is self.hyperparam

    def _create_preconditioner(self, catalog: Catalog, kind: Step) -> Preconditioner:
        return Preconditioner(catalog, self.hyperparam, kind)

    def _create_step(self) -> Step:
        if self._options.step == "natural":
            return NaturalStep(self.hyperparam)
        return BorrowedStep() if self._lender else AdaptiveStep()

    def setup(self, link: Any) -> KFAC:
        _refuse_multi_node_wrapper()
        if not isinstance(link, chainer.Link):
            raise TypeError("optimization target must be a link")
        catalog = Catalog(link, self._options, self._is_ours)
        preconditioner = self._create_preconditioner(catalog, self._create_step())
        if hasattr(self, "_preconditioner"):
            self._preconditioner.catalog.params = {}  # Its recorder has nothing more to watch.
        super().setup(link)
        self._preconditioner, self._skipped = preconditioner, 0
        self._statistics = RunningStatistics(link)
        catalog.scan()
        return self

    def update(self, lossfun: Callable[..., Any] | None = None, *args: Any, **kwds: Any) -> None:
        """Takes a step, from ``lossfun(*args, **kwds)`` or from the backward passes made so far."""
        self._require_setup()
        _refuse_multi_node_wrapper()
        interception.subscribe(self._preconditioner.recorder)
        try:
            self._update(None if lossfun is None else functools.partial(lossfun, *args, **kwds))
        except Exception:
            self._preconditioner.recover()
            raise

    def _update(self, forward: Callable[[], Any] | None) -> None:
        preconditioner = self._preconditioner
        with preconditioner.alone():
            self._check_hyperparameters()
            trial = self._trial(forward)
            loss = None if forward is None else (trial.forward if trial else forward)()
            preconditioner.catalog.scan()
        preconditioner.begin(runs_backward=forward is not None)
        with preconditioner.alone():
            if forward is not None:
                self._backward(loss)
                del loss
            if trial is not None:
                trial.before_step()
        non_finite = None
        try:
            moves = preconditioner.apply()
        except NonFiniteStep as error:
            moves, non_finite = False, str(error)
        with preconditioner.alone():
            if moves:
                self._take_step()
                if trial is not None:
                    trial.after_step()
                self._statistics = RunningStatistics(self.target)
            elif non_finite is not None:
                self._skip_step(non_finite)
            fields.conclude_scaling(self, non_finite is not None)
        preconditioner.end()
        if moves and trial is not None:
            trial.adapt_damping()

    def _check_hyperparameters(self) -> None:
        """A bad value has to be refused before anything has moved."""
        params = filter(self._is_ours, self._preconditioner.catalog.params.values())
        own = () if self._lender else (param.update_rule.hyperparam for param in params)
        for hyperparam in (self.hyperparam, *own):
            for name in options.HYPERPARAMETERS.keys() & vars(hyperparam).keys():
                options.read(hyperparam, name)

    def _trial(self, forward: Callable[[], Any] | None) -> Trial | None:
        if not self._options.adaptive_damping:
            return None
        if forward is None:
            raise ValueError("adaptive_damping reruns the loss, so it needs update(lossfun)")
        is_due = (self._preconditioner.step + 1) % DAMPING_CHECK_INTERVAL == 0
        return Trial(self._preconditioner, forward) if is_due else None

    def _backward(self, loss: Any) -> None:
        if not isinstance(loss, chainer.Variable):
            raise TypeError(f"lossfun must return a Variable, not {type(loss).__name__}")
        self.target.cleargrads()
        self._preconditioner.recorder.clear()
        with self._preconditioner.stage("backward"), self._preconditioner.recorder.unseen():
            self._run_backward(loss)

    def _run_backward(self, loss: Any) -> None:
        interception.backward(loss, fields.loss_scale_of(self))

    def _without_clipping(self) -> contextlib.AbstractContextManager[None]:
        """Its threshold is for the gradient's length, which adaptive steps ignore."""
        hooks, preconditioner = fields.hooks_of(self)[0], self._preconditioner
        is_idle = isinstance(preconditioner.kind, AdaptiveStep) and any(map(clips_by_norm, hooks))
        if is_idle and all(map(self._is_ours, preconditioner.catalog.trained().values())):
            return fields.only_hooks_before(self, [e for e in hooks if not clips_by_norm(e)])
        return contextlib.nullcontext()

    def _take_step(self) -> None:
        catalog = self._preconditioner.catalog
        for layer in catalog.layers if self._options.rescale_weights else ():
            layer.params[0].update_rule.target_norm = getattr(layer.block, "rescaled_norm", None)
        for param in catalog.params.values():
            if not is_enabled(param):  # Its raw gradient would count in a hook's norm, by rank.
                param.cleargrad()
        self.reallocate_cleared_grads()
        with self._without_clipping():
            self.call_hooks("pre")
        self.t += 1
        for param in catalog.params.values():  # Chainer would move a shared parameter twice.
            param.update()
        self.call_hooks("post")

    def _skip_step(self, what: str) -> None:
        self.t += 1
        self._skipped += 1
        self._statistics.put_back(only_non_finite=True)
        reset_non_finite(self.target)
        message = f"K-FAC skipped step {self.t}: {what} is not finite"
        warnings.warn(message, RuntimeWarning, stacklevel=4)

    def summary(self) -> str:
        """A table of each parameter's rule, and each block's factors, refreshes and failures."""
        self._require_setup()
        self._preconditioner.catalog.scan()
        return "\n".join([*summary.table(self._preconditioner), self._totals()])

    def _totals(self) -> str:
        preconditioner = self._preconditioner
        return (
            f"Steps taken: {preconditioner.step}. Skipped as non-finite: {self._skipped}. "
            f"Damping: {preconditioner.damping():.3g}."
        )

    def _numbers(self) -> dict[str, Any]:
        """What lasts beside the layers and the rules."""
        return {
            "step": self._preconditioner.step,
            "skipped": self._skipped,
            "has_own_rules": not self._lender,
            "masked": sorted(self._preconditioner.masked),
            "lengths": self._preconditioner.kind.state(),
            "damping_multiplier": self._preconditioner.damping_multiplier,
            "loss_scaling": list(fields.dynamic_scaling_of(self).values()),
        }

    def _adopt_numbers(self, numbers: dict[str, Any]) -> None:
        self._preconditioner.step, self._skipped = numbers["step"], numbers["skipped"]
        self._preconditioner.masked = set(numbers["masked"])
        self._preconditioner.kind.restore(numbers["lengths"])
        if self._options.adaptive_damping:
            self._preconditioner.damping_multiplier = numbers["damping_multiplier"]
        fields.restore_dynamic_scaling(self, numbers["loss_scaling"] or ())

    def serialize(self, serializer: Any) -> None:
        """Sends no message, so one rank may call it alone."""
        self._require_setup()
        preconditioner = self._preconditioner
        if not isinstance(serializer, chainer.serializer.Deserializer):
            super().serialize(serializer)
            snapshot.save(serializer["kfac"], self._numbers(), preconditioner.catalog.save())
            return
        loaded = snapshot.load(serializer["kfac"], is_needed=not self._lender)
        if self._lender and not (loaded and loaded[0]["has_own_rules"]):
            super().serialize(serializer)
        elif loaded and (self._lender or not loaded[0]["has_own_rules"]):
            # The other kind of rule's state means something else, so these start afresh.
            self.t, self.epoch = (serializer(name, 0) for name in ("t", "epoch"))
        elif loaded:
            self._check_momentum(serializer)
            super().serialize(serializer)
        if loaded:
            self._adopt_numbers(loaded[0])
            preconditioner.restore(loaded[1])
            self._statistics = RunningStatistics(self.target)

    def _check_momentum(self, deserializer: Any) -> None:
        for name, param in self.target.namedparams(include_uninit=False):
            stored = deserializer[name]("v", None) if self._is_ours(param) else None
            if stored is not None and stored.size and stored.shape != param.raw_array.shape:
                raise ValueError(
                    f"the snapshot's momentum of {name} is {stored.shape}, "
                    f"but the parameter is {param.raw_array.shape}"
                )
