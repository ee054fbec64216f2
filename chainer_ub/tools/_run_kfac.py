"""Makes the optimizers of an unchanged script take K-FAC's steps.

The script keeps its own optimizer object, with its attributes, hooks and schedules. That object's
``setup``, ``update`` and ``serialize`` drive a K-FAC, which hands its directions to the script's
own rules. Given an option of its own rule, it takes that, at a rate that follows the script's.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import chainer

import chainer_ub
from chainer_ub import compat
from chainer_ub._chainer import fields, updates
from chainer_ub.optimizers import KFAC, DistributedKFAC
from chainer_ub.tools._run_resuming import comparing_flags

_OF_ITS_OWN_RULE = {"step", "lr", "momentum", "max_norm", "weight_decay_rate", "rescale_weights"}


def _rate(optimizer: Any) -> float | None:
    """Adam's ``lr`` is derived from its ``alpha``, and AdaDelta has no rate at all."""
    values = optimizer.hyperparam.get_dict()
    if "beta1" in values and "alpha" in values:
        return float(values["alpha"] * values.get("eta", 1))
    return float(values["lr"]) if "lr" in values else None


def _listed(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())


class _StandIn:
    def __init__(self, scripts: Any, given: Mapping[str, Any], communicator: Any = None) -> None:
        self.scripts, self._given = scripts, given
        self.kfac = KFAC() if communicator is None else DistributedKFAC(communicator)
        if _OF_ITS_OWN_RULE.isdisjoint(given) and given.get("placement") != "owners":
            self.kfac._lender = scripts
        self._default_lr, self._reference = self.kfac.lr, _rate(scripts) or 0.0
        self._is_quiet = communicator is not None and communicator.rank > 0

    def setup(self, link: Any) -> None:
        scripts = self.scripts
        self.kfac.use_fp32_update(fields.updates_in_float32(scripts))
        self.kfac.setup(link)
        chainer.Optimizer.setup(scripts, link)
        fields.share_hooks(scripts, self.kfac)

    def take_over(self, earlier: _StandIn) -> None:
        """For a script that wraps its optimizer after ``setup``, and perhaps after loading it."""
        link, self._reference = earlier.kfac.target, earlier._reference
        state = chainer.serializers.npz.serialize(earlier.kfac)
        rules = [(param, param.update_rule) for param in link.params()]
        self.kfac.setup(link)
        fields.share_hooks(self.scripts, self.kfac)
        for param, rule in rules:
            if rule is not None and rule.hyperparam.parent is earlier.kfac.hyperparam:
                fields.set_parent(rule.hyperparam, self.kfac.hyperparam)
            param.update_rule = rule
        KFAC.serialize(self.kfac, chainer.serializers.NpzDeserializer(state))

    def _announce(self) -> None:
        kfac, kind = self.kfac, type(self.scripts).__name__
        settings = {**kfac.hyperparam.get_dict(), **kfac._options._asdict()}
        if isinstance(kfac, DistributedKFAC):
            settings |= {"overlap": kfac._chosen.overlap, "placement": kfac._chosen.placement}
        words = f"{type(kfac).__name__} takes the place of {kind}"
        if kfac._lender:
            settings = {k: v for k, v in settings.items() if k not in _OF_ITS_OWN_RULE}
            kept = _listed(self.scripts.hyperparam.get_dict())
            words += f", whose step sizes and decay it keeps ({kept})"
        print(f"chainer_ub: {words}: {_listed(settings)}", file=sys.stderr)

    def _follow_schedule(self) -> None:
        scripts = self.scripts.hyperparam
        if (rate := _rate(self.scripts)) is not None:
            # The script may set its rate after `setup`, or warm up from a low one, or from zero.
            if self.scripts.t == 0 or not self._reference:
                self._reference = max(self._reference, rate)
            self.kfac.lr = self._default_lr * rate / (self._reference or 1)
        if hasattr(scripts, "weight_decay_rate") and "weight_decay_rate" not in self._given:
            self.kfac.weight_decay_rate = scripts.weight_decay_rate * getattr(scripts, "eta", 1)

    def update(self, *args: Any, **kwargs: Any) -> None:
        if not self.kfac._lender:
            self._follow_schedule()
        if not self._is_quiet:
            self._is_quiet = True
            self._announce()
        with self._sharing_state():
            self.kfac.update(*args, **kwargs)

    def serialize(self, serializer: Any) -> None:
        step = "borrowed" if self.kfac._lender else self.kfac._options.step
        with comparing_flags(serializer, step), self._sharing_state():
            self.kfac.serialize(serializer)
        with contextlib.suppress(KeyError):  # A snapshot of a run that named K-FAC itself.
            self._reference = serializer("kfac_reference_rate", self._reference)

    @contextlib.contextmanager
    def _sharing_state(self) -> Iterator[None]:
        fields.copy_progress(self.scripts, self.kfac)
        try:
            yield
        finally:
            fields.copy_progress(self.kfac, self.scripts)


def _redirected(
    name: str, original: Callable[..., Any], given: Mapping[str, Any]
) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if name == "setup" and not isinstance(optimizer, KFAC):
            if "_stand_in" not in vars(optimizer):
                optimizer._stand_in = _StandIn(optimizer, given)
            optimizer._stand_in.setup(*args, **kwargs)
            return optimizer
        if "_stand_in" in vars(optimizer):
            return getattr(optimizer._stand_in, name)(*args, **kwargs)
        return original(optimizer, *args, **kwargs)

    return method


def _multi_node(
    given: Mapping[str, Any], actual_optimizer: Any, communicator: Any, *_: Any, **__: Any
) -> Any:
    """Double buffering and the wrapper's other options have no meaning for K-FAC."""
    if isinstance(actual_optimizer, KFAC) or not isinstance(
        actual_optimizer, chainer.GradientMethod
    ):
        kind = type(actual_optimizer).__name__
        raise TypeError(f"--kfac cannot take the place of a {kind} in a multi-node optimizer")
    earlier = vars(actual_optimizer).get("_stand_in")
    actual_optimizer._stand_in = _StandIn(actual_optimizer, given, communicator)
    actual_optimizer.actual_optimizer = actual_optimizer
    actual_optimizer.communicator = communicator
    if earlier is not None and earlier.kfac.target is not None:
        actual_optimizer._stand_in.take_over(earlier)
    return actual_optimizer


def _imposing(original: Callable[..., None], options: Mapping[str, Any]) -> Callable[..., None]:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def init(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        call.arguments.update({k: v for k, v in options.items() if k in signature.parameters})
        original(*call.args, **call.kwargs)

    return init


@contextlib.contextmanager
def kfac_in_place(options: Mapping[str, Any] = {}) -> Iterator[None]:
    """Inside, every ``GradientMethod`` that is set up is K-FAC, and each K-FAC has these options.

    Enter it after any other replacement of ``create_multi_node_optimizer``, so that it wins.
    """
    undo, is_open = contextlib.ExitStack(), True
    multi_node = functools.partial(_multi_node, options)

    def replace(owner: Any, name: str, value: Any) -> None:
        if name in vars(owner):
            undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            undo.callback(delattr, owner, name)
        setattr(owner, name, value)

    def replace_wrapper(chainermn: ModuleType) -> None:
        for module in (chainermn, chainermn.optimizers) if is_open else ():
            replace(module, "create_multi_node_optimizer", multi_node)

    updates.subscribe()  # Inside, the event would be undone with our replacement.
    with undo:
        for name in ("setup", "update", "serialize"):
            original = getattr(chainer.GradientMethod, name)
            replace(chainer.GradientMethod, name, _redirected(name, original, options))
        replace(chainer_ub, "create_multi_node_optimizer", multi_node)
        for kind in (KFAC, DistributedKFAC) if options else ():
            replace(kind, "__init__", _imposing(kind.__init__, options))
        compat.when_imported("chainermn", replace_wrapper)
        try:
            yield
        finally:
            is_open = False
