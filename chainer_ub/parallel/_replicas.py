"""Finds out whether the ranks hold the same weights and state, and makes them."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import chainer
import numpy
from chainer.serializers import npz

from chainer_ub._arrays import read_each
from chainer_ub._chainer import fields
from chainer_ub.collectives._group import Group, require_same
from chainer_ub.collectives._probes import STEPS_BETWEEN_CHECKS, fingerprint
from chainer_ub.collectives._tensors import Tensor
from chainer_ub.parallel._parameters import parameters_of


def _synchronize_weights(group: Group, model: chainer.Link) -> list[str]:
    """A collective. The first rank that has a parameter gives it to all. Returns what differed."""
    with group.agreement("compare weights") as terms:
        known = dict(model.namedparams())
        arrays = {name: param.array for name, param in parameters_of(model).items()}
        prints = [tuple(each.tolist()) for each in read_each(fingerprint, list(arrays.values()))]
        held = {n: (Tensor.of(n, a), p) for (n, a), p in zip(arrays.items(), prints, strict=True)}
        terms.facts = tuple((name, held.get(name)) for name in sorted(known))
        terms.negotiable = True
    require_same([dict.fromkeys(facts, "such a parameter") for facts in terms.everyone])
    differing = {}
    for name in sorted(known) if terms.everyone else ():
        values = [facts[name] for facts in terms.everyone]
        if len(set(values)) > 1:
            root = next(rank for rank, value in enumerate(values) if value)
            differing[name] = root, values[root][0].shape
            require_same([{name: (value or values[root])[0]} for value in values])
    if differing:
        with group.agreement("make room for weights"):
            for name, (_, shape) in differing.items():
                if known[name].array is None:
                    known[name].initialize(shape)
    for name, (root, _) in differing.items():
        group.broadcast(known[name].array, root)
    return list(differing)


class Replicas:
    """One optimizer's copies on all ranks. Each of its methods but :meth:`is_due` is a collective.

    They are trusted between checks until one check has found them apart, and never after that.
    """

    def __init__(self, group: Group, optimizer: chainer.Optimizer) -> None:
        self._group, self._optimizer, self._have_drifted = group, optimizer, False

    def is_due(self, step: int) -> bool:
        """At the second step already, since a difference in hooks or rates shows at once."""
        return self._have_drifted or step % STEPS_BETWEEN_CHECKS == 1

    def synchronize_weights(self) -> list[str]:
        """Returns the names of those that differed."""
        with fields.any_layout():
            return _synchronize_weights(self._group, self._optimizer.target)

    def check(self) -> str | None:
        """For weights that should be alike. If they were not, says so, having mended them."""
        if not (differing := self.synchronize_weights()):
            return None
        self._have_drifted = True
        return (
            f"the ranks' copies of {differing[0]} had drifted apart, and now follow rank 0's. "
            "Do they differ in hyperparameters, hooks or random seeds for hooks, or change "
            "weights outside update()?"
        )

    def synchronize_state(self, serialize: Callable[[Any], None]) -> None:
        """All ranks take the first one's moments and counts, as far as ``serialize`` has them."""
        group, part = self._group, types.SimpleNamespace(serialize=serialize)
        with group.agreement("pack the optimizer's state"):
            state = None if group.rank else npz.serialize(part)
        state = group.broadcast_object(state)
        with group.agreement("take the first rank's state"):
            for param in self._optimizer.target.params() if group.rank else ():
                if param.update_rule is not None:
                    fields.set_state(param.update_rule, None)
            if group.rank:
                writable = {key: numpy.array(value) for key, value in state.items()}
                npz.NpzDeserializer(writable, strict=False).load(part)
