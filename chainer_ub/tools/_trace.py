"""Lists the convolution passes of a training step, without computing them."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import chainer
import numpy

from chainer_ub._chainer.fields import replaced
from chainer_ub._chainer.seeding import seeded
from chainer_ub.convolution import runtime
from chainer_ub.links._convert import convert
from chainer_ub.links._patch import patch_this_thread


def replica(model: chainer.Link) -> chainer.Link:
    """A deep copy that leaves out kept graphs, and takes the lambdas that Sequential refuses."""
    memo: dict[int, Any] = {}
    sequences = [link for link in model.links() if isinstance(link, chainer.Sequential)]
    for link in sequences:
        memo[id(link)] = object.__new__(type(link))
    for link in model.links():
        memo.update({id(kept): kept for kept in _results(list(vars(link).values()))})
    for link in sequences:
        vars(memo[id(link)]).update(copy.deepcopy(vars(link), memo))
    return copy.deepcopy(model, memo)


def _results(value: Any) -> Iterator[chainer.Variable]:
    if isinstance(value, chainer.Variable) and value.creator:
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _results(each)


def trace(model: chainer.Link, inputs: Sequence[Any]) -> list[runtime.Request]:
    """Runs a copy, so that the model's statistics, gradients and lazy shapes stay as they are."""
    if not isinstance(model, chainer.Link):
        raise TypeError(f"the model must be a chainer.Link, not {type(model).__name__}")
    calls: list[runtime.Request] = []
    with ExitStack() as stack:
        stack.enter_context(chainer.using_device(model.device))
        stack.enter_context(seeded(model.device, 0))
        stack.enter_context(patch_this_thread())
        stack.enter_context(chainer.using_config("debug", False))  # Zeros may turn into NaNs.
        stack.enter_context(numpy.errstate(all="ignore"))
        traced, reporter = convert(replica(model)), chainer.Reporter()
        reporter.add_observers("", traced.namedlinks())
        stack.enter_context(reporter.scope({}))  # What the model reports goes nowhere.
        stack.enter_context(replaced(runtime.tracing, "calls", calls))
        outputs = list(_results(traced(*inputs)))
        for y in outputs:
            y.grad_var = chainer.Variable(y.xp.zeros_like(y.raw_array), layout=y.layout)
        chainer.backward(outputs)
    if not calls:
        raise ValueError("the model ran no convolution of one to three dimensions")
    return calls
