"""Tuning ahead of a run, shared out over ranks, and a batch divided by the measurements."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import chainer
import numpy

from chainer_ub.convolution import planner, runtime
from chainer_ub.convolution.problem import Operands
from chainer_ub.convolution.runtime import Call
from chainer_ub.tools._trace import replica, trace

_MOST_IMAGES = 2**16
_Result = TypeVar("_Result")


def from_all_ranks(comm: Any, work: Callable[[], _Result]) -> list[_Result]:
    """Every rank's result. If one rank fails, all of them raise."""
    if comm is None:
        return [work()]
    result, failure = None, None
    try:
        result = work()
    except Exception as error:
        failure = error
    mpi_comm = getattr(comm, "mpi_comm", comm)
    replies = mpi_comm.allgather((result, failure and f"{type(failure).__name__}: {failure}"))
    if failure:
        raise failure
    for rank, (_, message) in enumerate(replies):
        if message:
            raise RuntimeError(f"rank {rank} failed with {message}")
    return [result for result, _ in replies]


def _options(call: Call) -> list[planner.Option]:
    task, xp = call.task, call.engine.xp

    def filled(shape: Any) -> Any:
        array = task.dense(xp.empty(math.prod(shape) * task.itemsize, "uint8"), shape)
        array.fill(0.01)
        return array

    with runtime.shared.lock:
        return runtime.shared.tune(call, Operands(*map(filled, task.problem.shapes(call.batch))))


def _family(call: Call) -> tuple[str, str]:
    return call.engine.key, call.task.family


def _work(call: Call) -> int:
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


def _tune_calls(model: chainer.Link, inputs: Sequence[Any], comm: Any) -> list[Call]:
    calls: list[Call] = []

    def list_needs() -> dict[tuple[str, str], int]:
        calls.extend(trace(model, inputs))
        return {_family(call): _work(call) for call in calls}

    def measure_share() -> dict[tuple[str, str], Any]:
        mine = {call[:4]: call for call in calls if owners[_family(call)] == rank}.values()
        with chainer.using_device(model.device):
            for call in mine:
                _options(call)
        return {_family(call): runtime.shared.database.record(*_family(call)) for call in mine}

    rank = 0 if comm is None else comm.rank
    owners = deal(from_all_ranks(comm, list_needs))
    needed = set(map(_family, calls))
    for other, records in enumerate(from_all_ranks(comm, measure_share)):
        for family in records.keys() & needed if other != rank else ():
            runtime.shared.database.merge(*family, records[family])
    return calls


def tune(model: chainer.Link, *inputs: Any, comm: Any = None) -> int:
    """Measures the convolutions of ``model(*inputs)`` and its gradients, ahead of training.

    It uses the settings in force, and changes neither the model nor the random state. With
    ``comm``, from ChainerMN or mpi4py, every rank must call it: ranks with identical devices
    each measure a part and exchange the results. Returns the number of distinct passes.

    >>> model = chainer.Sequential(chainer.links.Convolution2D(3, 8, 3))
    >>> tune(model, numpy.zeros((4, 3, 16, 16), "f"))
    2
    """
    return len({call[:4] for call in _tune_calls(model, inputs, comm)})


def _curve(model: chainer.Link, calls: Sequence[Call], total: int) -> list[float]:
    """This device's seconds in convolution for each batch up to ``total``."""
    curves = {}
    with chainer.using_device(model.device):
        for key, call in {call[:4]: call for call in calls}.items():
            curves[key] = planner.seconds_by_batch(_options(call), total)
    return numpy.sum([curves[call[:4]] for call in calls], axis=0).tolist()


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

    def checked_total() -> int:
        if (comm is None) == (not devices):
            raise ValueError("divide_batch takes either comm or devices")
        count = len(devices) or comm.size
        if not isinstance(total, int | numpy.integer) or not count <= total <= _MOST_IMAGES:
            raise ValueError(f"total must be from {count} to {_MOST_IMAGES} images, not {total!r}")
        if chainer.config.cudnn_deterministic:
            raise ValueError("divide_batch depends on timing: turn cudnn_deterministic off for it")
        return int(total)

    if len(totals := set(from_all_ranks(comm, checked_total))) > 1:
        raise ValueError(f"the ranks disagree on total: {sorted(totals)}")
    if comm is not None:
        calls = _tune_calls(model, inputs, comm)
        return planner.balance(from_all_ranks(comm, partial(_curve, model, calls, total)), total)
    curves = []
    for device in map(chainer.get_device, devices):
        placed = replica(model).to_device(device)
        curves.append(_curve(placed, trace(placed, device.send(list(inputs))), total))
    return planner.balance(curves, total)
