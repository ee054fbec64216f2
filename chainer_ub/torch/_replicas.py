"""Finds out whether the ranks hold the same weights and buffers, and makes them."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from chainer_ub._arrays import read_each
from chainer_ub.collectives._group import Facts, Group, require_same
from chainer_ub.collectives._probes import fingerprint
from chainer_ub.torch._views import array_of, order_of, real

Tensors = Mapping[str, torch.Tensor]

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SMALL_VALUES = 4096


def describe(tensors: Tensors) -> Facts:
    """The order of the axes in memory counts, since values are sent in it."""
    return tuple(
        (name, (each.dtype, tuple(each.shape), *(() if each.is_contiguous() else [order_of(each)])))
        for name, each in tensors.items()
    )


def buffers_of(model: torch.nn.Module) -> Tensors:
    return {name: each for name, each in model.named_buffers() if each.layout == torch.strided}


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """A view, writes to which autograd does not see."""
    data = real(tensor.data.permute(order_of(tensor)))
    return data.view(_INTEGERS[data.element_size()])


def synchronize(group: Group, tensors: Tensors) -> list[str]:
    """A collective. All ranks take the first one's values. Returns the names that differed."""
    with group.agreement("compare weights") as terms:
        arrays = {name: array_of(_bits(each)) for name, each in tensors.items()}
        prints = []
        for on_host in True, False:  # A model on a GPU may have buffers on the host.
            names = [name for name, each in tensors.items() if each.is_cpu == on_host]
            sums = read_each(fingerprint, [arrays[name] for name in names])
            prints += [(name, tuple(each.tolist())) for name, each in zip(names, sums, strict=True)]
        terms.facts = *describe(tensors), ("their bits", tuple(prints))
        terms.negotiable = True
    everyone = [dict(facts.pop("their bits")) for facts in terms.everyone]
    require_same(terms.everyone)
    differing = [name for name in sorted(tensors) if len({each[name] for each in everyone}) > 1]
    for name in differing:
        group.broadcast(arrays[name])
    return differing


def broadcast_buffers(group: Group, buffers: Tensors) -> None:
    """A collective, on buffers whose shapes are agreed. The large ones are seldom changed."""
    if large := {name: each for name, each in buffers.items() if each.numel() > _SMALL_VALUES}:
        synchronize(group, large)
    by_device: dict[str, list[torch.Tensor]] = {}
    # The widest come first, so that each is aligned.
    for name, each in sorted(buffers.items(), key=lambda pair: -pair[1].element_size()):
        if each.numel() and name not in large:
            by_device.setdefault(each.device.type, []).append(_bits(each))
    for small in by_device.values():
        parts = [each.contiguous().view(-1).view(torch.uint8) for each in small]
        group.broadcast_bytes(array_of(joined := torch.cat(parts).cpu()))
        received = (
            joined.to(small[0].device).split([len(part) for part in parts]) if group.rank else ()
        )
        for each, part in zip(small, received, strict=False):
            each.copy_(part.view(each.dtype).view(each.shape))
