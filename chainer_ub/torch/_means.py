"""Averages gradients, for the hook and for the parameters that do not look ahead."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import numpy
import torch

from chainer_ub.collectives._group import Group
from chainer_ub.collectives._inputs import needing_copies
from chainer_ub.collectives._pipeline import Stats
from chainer_ub.collectives._reducer import Reducer
from chainer_ub.collectives._tensors import Tensor
from chainer_ub.torch._views import array_of, order_of, real, wide

# A gentle codec's residual is up to an eighth of the gradient that left it.
_MOST_FALL = 16


def squared_norms(tensors: Sequence[torch.Tensor]) -> list[float]:
    flats = (wide(real(t.permute(order_of(t)))).reshape(-1) for t in tensors)
    norms = [torch.dot(flat, flat).double() for flat in flats]
    return torch.stack(norms).tolist() if norms else []


def sparse_mean(group: Group, gradient: torch.Tensor) -> torch.Tensor:
    """A collective, which is exact. Every rank adds the same rows in the same order."""
    own = gradient.coalesce().cpu()
    parts = group.gather_objects((own.indices().numpy(), wide(own.values()).numpy()))
    indices = torch.from_numpy(numpy.concatenate([each for each, _ in parts], axis=1))
    values = torch.from_numpy(numpy.concatenate([each for _, each in parts])) / group.size
    mean = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=False)
    return mean.coalesce().to(gradient.device, gradient.dtype)


class Means:
    """Replaces gradients by their means. It holds each one's last squared norm on this rank.

    Gradients may carry a loss scale that is not known here. A residual that was left under a far
    larger scale, or by a step that overflowed, would swamp the next gradient. So it is dropped.
    """

    def __init__(self, reducer: Reducer, norms: Mapping[str, float] = {}) -> None:
        self._reducer, self.norms = reducer, dict(norms)

    def warms_up(self) -> bool:
        return self._reducer.steps < self._reducer.options.optimizer.get("warmup_steps", 0)

    def average(
        self,
        gradients: Mapping[str, torch.Tensor],
        *,
        exact: bool = False,
        gentle: bool = False,
        scale: float = 1,
        adopts: bool = False,
        cores_are_spare: Callable[[], bool] = lambda: True,
    ) -> Stats:
        """A collective, in place. It is no step of the schedule.

        A gradient that is zero on all ranks stays so and keeps its residual, since the parameter
        may be unused, and what is sent for it thrown away. With ``adopts``, the ranks also find
        out whether each has loaded its own state.
        """
        reducer, group = self._reducer, self._reducer.group
        with group.agreement("average gradients") as terms:
            given = [real(each.detach().permute(order_of(each))) for each in gradients.values()]
            plain = [wide(each).contiguous() for each in given]
            for index in needing_copies([array_of(each) for each in plain]):
                plain[index] = plain[index].clone()
            arrays = [array_of(each) for each in plain]
            tensors = [Tensor.of(*pair) for pair in zip(gradients, arrays, strict=True)]
            norms = [norm / scale**2 for norm in squared_norms(plain)]
            terms.facts = reducer.facts()
            for tensor, each in zip(tensors, given, strict=True):
                terms.facts += ((f"the gradient of {tensor.name}", (each.dtype, tensor.shape)),)
            # A rank that has joined no longer updates its scale.
            terms.most = {"zeros": 0 in norms, "scale": scale, **reducer.numbers()}
        if adopts:
            reducer.adopt(terms.most)
        elif terms.most["steps"] != -terms.most["-steps"]:
            raise ValueError("the ranks are at different steps: load the state on all of them")
        exact = exact or self.warms_up()
        sent = list(range(len(tensors)))
        if terms.most["zeros"]:
            unused = [norm == 0 and not each.any() for norm, each in zip(norms, plain, strict=True)]
            sent = numpy.flatnonzero(~group.gather_numbers(unused).all(axis=0)).tolist()
        with group.vital():
            for index in sent:
                self._forget_if_outgrown(tensors[index].name, norms[index])
            operands = reducer.gradients([tensors[i] for i in sent], exact, gentle=gentle)
            for index, operand in zip(sent, operands, strict=True):
                operand.array, operand.unit = arrays[index], terms.most["scale"]
        exchange = reducer.exchange([tensors[i] for i in sent], operands, counts=False)
        exchange.cores_are_spare = cores_are_spare
        exchange.all_ready()
        stats = exchange.conclude()
        for index in sent:
            if plain[index] is not given[index]:
                given[index].copy_(plain[index])
        return stats

    def _forget_if_outgrown(self, name: str, norm: float) -> None:
        last = self.norms.get(name, 0.0)
        if not math.isfinite(last) or 0 < norm * _MOST_FALL**2 < last:
            self._reducer.residuals.drop(name)
        if norm != 0 or not math.isfinite(last):
            self.norms[name] = norm
