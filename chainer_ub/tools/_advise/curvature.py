"""Measures the stages of distributed K-FAC, on a communicator of one rank."""

from __future__ import annotations

import functools
from typing import Any

from mpi4py import MPI

from chainer_ub.communicators import create_communicator
from chainer_ub.kfac import arrays
from chainer_ub.optimizers import DistributedKFAC
from chainer_ub.tools._advise import kfac_cost
from chainer_ub.tools._advise.stopwatch import Stopwatch
from chainer_ub.tools._advise.workload import Workload


def measure(workload: Workload, watch: Stopwatch) -> kfac_cost.Model:
    """A collective. The optimizer has its defaults."""
    with watch.together():
        optimizer: Any = DistributedKFAC(create_communicator("exact", MPI.COMM_SELF))
        optimizer.setup(workload.model).update(workload.loss, workload.batch())
    preconditioner = optimizer._preconditioner
    layers = [layer for layer in preconditioner.catalog.layers if layer.schedule.refreshes]
    preconditioner.stage = watch.stage  # Its traffic is predicted apart, and so left out.

    def step(interval: int) -> None:
        for layer in layers:
            layer.schedule.interval = interval
            layer.schedule.last_step = preconditioner.step - 1
        batch = workload.batch()
        with watch.stage("rest"):
            optimizer.update(watch.stage("forward")(workload.loss), batch)

    fresh, stale = (watch.typical(functools.partial(step, n)) for n in (1, optimizer.refresh))
    traffic = optimizer._traffic
    traffic.chosen = traffic.chosen._replace(placement="replicated")
    preconditioner.recover()  # It plans anew.
    everywhere = watch.typical(functools.partial(step, optimizer.refresh))

    def unpack() -> None:
        for layer in layers:
            packed = layer.pack_solver()
            with watch.stage("unpack"):
                layer.adopt_solver(packed, preconditioner.damping(layer))

    if optimizer._skipped:
        raise ValueError("K-FAC's steps on this model are not finite: give --no-kfac")
    names = [layer.name for layer in layers]
    timings = kfac_cost.Timings(
        stale["forward", ""],
        stale["backward", ""],
        fresh["factors", ""],
        {name: max(0, fresh["factorize", name] - stale["factorize", name]) for name in names},
        {name: stale["solve", name] + stale["factorize", name] for name in names},
        {"owners": stale["rest", ""], "replicated": everywhere["rest", ""]},
        {name: everywhere["solve", name] for name in names},
        watch.typical(unpack)["unpack", ""],
    )
    others = [
        (name, param.size, arrays.wide_type(param))
        for name, param in preconditioner.uncovered(layers).items()
        if arrays.gradient_of(param) is not None
    ]
    return kfac_cost.Model(layers, others, optimizer.refresh, timings)
