"""The gradients of one step: which exist, their means, and clipping by the norm of the mean."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import torch

from chainer_ub._arrays import to_host
from chainer_ub.collectives import _sketch
from chainer_ub.collectives._group import Facts
from chainer_ub.collectives._reducer import Reducer
from chainer_ub.torch._means import squared_norms
from chainer_ub.torch._views import Parameters, array_of, order_of, wide

MISSING, SPARSE = "the missing gradients", "the sparse gradients"


def census(params: Parameters) -> Facts:
    """Which gradients this rank has. Each is first laid out as its parameter is."""
    missing, sparse = [], []
    for name, param in params.items():
        if param.grad is None:
            missing.append(name)
        elif param.grad.is_sparse:
            sparse.append(name)
        elif param.grad.stride() != param.stride():
            param.grad = torch.empty_like(param).copy_(param.grad)
    return (MISSING, tuple(missing)), (SPARSE, tuple(sparse))


def complete(params: Parameters, everyone: Sequence[Mapping[str, Any]]) -> Parameters:
    """Those with a gradient on some rank, by each one's census. It is zero on the others."""
    missing = set.intersection(*(set(facts[MISSING]) for facts in everyone))
    trained = {name: param for name, param in params.items() if name not in missing}
    for name in set().union(*(facts[MISSING] + facts[SPARSE] for facts in everyone)) - missing:
        param = params[name]
        is_sparse = all(name in facts[MISSING] + facts[SPARSE] for facts in everyone)
        if param.grad is None:
            param.grad = (
                torch.zeros_like(param).to_sparse(1) if is_sparse else torch.zeros_like(param)
            )
        elif param.grad.is_sparse and not is_sparse:
            param.grad = torch.zeros_like(param).add_(param.grad)
    return trained


def multiply(params: Parameters, factor: float) -> None:
    for param in params.values() if factor != 1 else ():
        param.grad.mul_(factor)


def norm_of_mean(reducer: Reducer, averaged: Parameters, own: Parameters) -> float:
    """A collective. The ranks' ``own`` gradients count by a sketch, to about 1%."""
    with reducer.group.vital():
        gradients = (param.grad for param in averaged.values())
        values = [each.coalesce().values() if each.is_sparse else each for each in gradients]
        arrays = ((array_of(wide(p.grad.permute(order_of(p)))), 1.0) for p in own.values())
        bins = to_host(_sketch.sketch(arrays, reducer.steps, reducer.device)) if own else []
        # It is shared as well, since processors of different kinds round a long sum differently.
        numbers = numpy.append(bins, math.sqrt(sum(squared_norms(values))))
    table = reducer.group.gather_numbers(numbers, "float32")
    with numpy.errstate(all="ignore"):
        return math.hypot(*table.mean(axis=0, dtype="float64").tolist())
