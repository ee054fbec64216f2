"""Tuning ahead of a run, shared out over ranks, and a batch divided by the measurements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import chainer
import numpy

from chainer_ub import _settings
from chainer_ub.convolution import planner, runtime
from chainer_ub.convolution.problem import Operands
from chainer_ub.convolution.runtime import Request
from chainer_ub.tools._trace import replica, trace
from chainer_ub.tools._tune_peers import failing_together, gather

_MOST_IMAGES = 2**16


def _options(call: Request) -> list[planner.Option]:
    arrays = [
        call.task.empty(call.engine.xp, each) for each in call.task.problem.shapes(call.batch)
    ]
    for array in arrays:
        array.fill(0.01)
    with runtime.shared.lock:
        return runtime.shared.tune(call, Operands(*arrays))


def _family(call: Request) -> tuple[str, str]:
    return call.engine.key, call.task.family


def _work(call: Request) -> int:
    return call.task.problem.weights * call.task.problem.positions * call.batch


def deal(needs: Sequence[dict[tuple[str, str], int]]) -> dict[tuple[str, str], int]:
    """Gives each family to one of the ranks that need it: the largest to the least loaded."""
    work = {family: amount for each in needs for family, amount in each.items()}
    loads, owners = [0] * len(needs), {}
    for family in sorted(work, key=lambda family: (-work[family], family)):
        able = [rank for rank, each in enumerate(needs) if family in each]
        owners[family] = min(able, key=loads.__getitem__)
        loads[owners[family]] += work[family]
    return owners


def _tune_calls(model: chainer.Link, inputs: Sequence[Any], comm: Any) -> list[Request]:
    with failing_together(comm):
        shown = _settings.read(chainer.config, "ub_show_tuning")
    # Each rank measures other layers, so the first one's report alone would be a part.
    shown = any(gather(comm, shown))
    with failing_together(comm), chainer.using_config("ub_show_tuning", shown):
        calls = trace(model, inputs)
    needs = {_family(call): _work(call) for call in calls}
    owners, rank = deal(gather(comm, needs)), 0 if comm is None else comm.rank
    mine = {call.key: call for call in calls if owners[_family(call)] == rank}.values()
    with failing_together(comm), chainer.using_device(model.device):
        for call in mine:
            _options(call)
    runtime.shared.save()
    database = runtime.shared.database
    measured = {_family(call): database.record(*_family(call)) for call in mine}
    for records in gather(comm, measured):
        for family in (records.keys() & needs.keys()) - measured.keys():
            database.merge(*family, records[family])
    return calls


def tune(model: chainer.Link, *inputs: Any, comm: Any = None) -> int:
    """Measures the convolutions of ``model(*inputs)`` and its gradients, ahead of training.

    It uses the settings in force, and changes neither the model nor the random state. With
    ``comm``, from ChainerMN or mpi4py, every rank must call it: ranks with identical devices
    each measure a part and exchange the results, and from then on an uncaught exception on one
    rank ends the job. Returns the number of distinct passes.

    >>> model = chainer.Sequential(chainer.links.Convolution2D(3, 8, 3))
    >>> tune(model, numpy.zeros((4, 3, 16, 16), "f"))
    2
    """
    return len({call.key for call in _tune_calls(model, inputs, comm)})


def _curve(model: chainer.Link, calls: Sequence[Request], total: int) -> list[float]:
    """This device's seconds in convolution for each batch up to ``total``."""
    curves = {}
    with chainer.using_device(model.device):
        for key, call in {call.key: call for call in calls}.items():
            curves[key] = planner.seconds_by_batch(_options(call), total)
    runtime.shared.save()
    return numpy.sum([curves[call.key] for call in calls], axis=0).tolist()


def divide_batch(
    total: int, model: chainer.Link, *inputs: Any, comm: Any = None, devices: Sequence[Any] = ()
) -> list[int]:
    """Divides ``total`` images among unlike devices, so that their convolutions end together.

    Give either ``comm``, on every rank, with the model on that rank's device, or ``devices`` of
    this process, such as ``["@cupy:0", "@cupy:1"]``. ``inputs`` are a batch of about one device's
    share, on which it tunes as :func:`tune` does. Each device gets at least one image.

    >>> model = chainer.Sequential(chainer.links.Convolution2D(3, 8, 3))
    >>> sum(divide_batch(16, model, numpy.zeros((8, 3, 16, 16), "f"), devices=["@numpy"] * 2))
    16
    """
    with failing_together(comm):
        if (comm is None) == (not devices):
            raise ValueError("divide_batch takes either comm or devices")
        count = len(devices) or comm.size
        if not isinstance(total, int | numpy.integer) or not count <= total <= _MOST_IMAGES:
            raise ValueError(f"total must be from {count} to {_MOST_IMAGES} images, not {total!r}")
        if chainer.config.cudnn_deterministic:
            raise ValueError("divide_batch depends on timing: turn cudnn_deterministic off for it")
    if len(totals := set(gather(comm, int(total)))) > 1:
        raise ValueError(f"the ranks disagree on total: {sorted(totals)}")
    if comm is not None:
        calls = _tune_calls(model, inputs, comm)
        with failing_together(comm):
            curve = _curve(model, calls, total)
        return planner.balance(gather(comm, curve), total)
    curves = []
    for device in map(chainer.get_device, devices):
        placed = replica(model).to_device(device)
        curves.append(_curve(placed, trace(placed, device.send(list(inputs))), total))
    return planner.balance(curves, total)
