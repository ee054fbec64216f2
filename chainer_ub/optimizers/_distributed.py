"""The optimizer over ranks. MPI is imported when one is made, so ``KFAC`` works without it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import chainer

from chainer_ub._chainer import fields, snapshots
from chainer_ub.collectives._group import Facts
from chainer_ub.kfac import options
from chainer_ub.kfac.catalog import Catalog
from chainer_ub.kfac.distributed.preconditioner import DistributedPreconditioner
from chainer_ub.kfac.distributed.traffic import Traffic, TrafficOptions, adapted
from chainer_ub.kfac.preconditioner import Preconditioner
from chainer_ub.kfac.steps import Step
from chainer_ub.optimizers._kfac import KFAC
from chainer_ub.parallel._backward import WatchedBackward
from chainer_ub.parallel._replicas import Replicas


class _Replicas(Replicas):
    _optimizer: KFAC

    def facts(self) -> Facts:
        return (("the optimizer's hooks", fields.hook_names(self._optimizer)),)

    def synchronize(self) -> bool:
        optimizer, differing = self._optimizer, self.synchronize_weights()
        with self._group.agreement("compare steps") as terms:
            terms.facts, terms.negotiable = (("step", optimizer._preconditioner.step),), True
        self.synchronize_state(functools.partial(chainer.Optimizer.serialize, optimizer))
        optimizer._adopt_numbers(self._group.broadcast_object(optimizer._numbers()))
        return not (differing or terms.everyone)


class DistributedKFAC(KFAC):
    """:class:`KFAC` over the ranks of a communicator, as one process would do on the joined batch.

    It exchanges gradients itself, so it is not wrapped in a multi-node optimizer. Making one, and
    each ``update``, is a collective. If the ranks' weights differ at the first update, that update
    only broadcasts them.

    Args:
        comm: One of ChainerMN's communicators, or ours.
        half_precision: Send factors, gradients and directions as scaled float16.
        overlap: In ``update(lossfun)``, send A factors or directions during the backward pass.
        placement: Who preconditions: a layer's ``'owners'``, or with ``'replicated'`` every rank.
            ``'auto'`` counts what each would cost.
        ranks_per_host: So many consecutive ranks count as a host, whatever their host names.
        *args: Those of :class:`KFAC`.
        **kwargs: Those of :class:`KFAC`.
    """

    def __init__(
        self,
        comm: Any,
        *args: Any,
        half_precision: bool = False,
        overlap: bool = True,
        placement: str = "auto",
        ranks_per_host: int | None = None,
        **kwargs: Any,
    ) -> None:
        from chainer_ub.communicators._communicator import quantizing

        self.communicator, self._ours = comm, quantizing(comm)
        group, exchange = self._ours._group, self._ours._options
        with group.agreement() as terms:
            super().__init__(*args, **kwargs)
            given = {
                "half_precision": half_precision,
                "ranks_per_host": ranks_per_host,
                "overlap": overlap,
                "placement": placement,
            }
            half, per_host, *rest = parsed = [options.parse(*each) for each in given.items()]
            fixed = self._options._asdict()
            fixed["fisher"] = "a function" if callable(fixed["fisher"]) else fixed["fisher"]
            terms.facts = *fixed.items(), *zip(given, parsed, strict=True)
        self._chosen = TrafficOptions(adapted(exchange, half, per_host), *rest)

    def _create_preconditioner(self, catalog: Catalog, kind: Step) -> Preconditioner:
        self._traffic = Traffic(self._ours._group, self._chosen)
        self._ours._reducers.add(self._traffic.reducer)
        replicas = _Replicas(self._ours._group, self)
        return DistributedPreconditioner(catalog, self.hyperparam, kind, self._traffic, replicas)

    def _run_backward(self, loss: Any) -> None:
        team: Any = self._preconditioner
        params = team.catalog.trained() if team.may_overlap else {}
        is_plain = fields.loss_scale_of(self) is None and not any(p.layout for p in params.values())
        if not (params and is_plain and (watched := WatchedBackward(loss, params)).transparent):
            return super()._run_backward(loss)
        with team.watched():
            watched.run(team.take_gradient)
        for param in params.values():
            if id(param) not in team.recorder.reached:  # It has been given zeros.
                param.cleargrad()

    def _totals(self) -> str:
        team: Any = self._preconditioner
        placement = "replicated" if team.is_replicated else "owners"
        return super()._totals() + f" Placement: {placement}." * bool(team.shares)

    def update(self, lossfun: Callable[..., Any] | None = None, *args: Any, **kwds: Any) -> None:
        """A collective. A rank that has no data for this step clears its gradients and calls it."""
        with self._ours._group.interruptible():
            super().update(lossfun, *args, **kwds)
        self._ours._account(self._traffic.take_stats())

    def serialize(self, serializer: Any) -> None:
        """Sends no message, so one rank may call it alone. A rank saves the factors it owns."""
        super().serialize(serializer)
        seat, device = [self._ours.rank, self._ours.size], self.target.device
        reducer = self._traffic.reducer
        if not isinstance(serializer, chainer.serializer.Deserializer):
            own = {"seat": seat, "random": snapshots.random_state(device)}
            snapshots.save(serializer, "kfac_rank", 2, own | {"exchange": reducer.state_dict()})
            return
        found = snapshots.load(serializer, "kfac_rank", 2) or {}
        if found.get("seat") == seat:
            snapshots.restore_random_state(found["random"], device)
        if "exchange" in found:
            reducer.load_state_dict(found["exchange"])
        else:
            reducer.start_anew(0)
