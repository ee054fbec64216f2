"""The exchange for plain arrays."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from chainer_ub import _launcher, codecs
from chainer_ub._arrays import device_of, using
from chainer_ub.codecs._codec import Codec
from chainer_ub.collectives import _inputs
from chainer_ub.collectives._group import Group
from chainer_ub.collectives._options import Options
from chainer_ub.collectives._pipeline import Stats
from chainer_ub.collectives._reducer import Reducer
from chainer_ub.collectives._tensors import Tensor


class Allreduce:
    """Averages arrays over the ranks, in fewer bytes. Every rank gets the same bits.

    What a codec loses is kept, and sent with later calls. Making one is a collective. Under
    MPI, an uncaught exception on one rank ends the job from then on.

    Args:
        codec: A codec, its name, or ``'auto'`` to time the first calls and pick one.
        mpi_comm: An mpi4py communicator; ``COMM_WORLD`` by default.
        process_group: One of torch.distributed's, in its place. The default one serves if it has
            been initialized and no MPI launcher started the ranks.
        exchange: ``'pairwise'``, ``'ring'`` or ``'hierarchical'``.
        ranks_per_host: So many consecutive ranks count as a host, whatever their host names.
        per_parameter: Codecs by patterns of names, such as ``{'*/embed/W': 'int8'}``.
        min_size: Arrays of fewer values go exactly; 4,096 by default.
        bucket_size: Arrays are fused, or cut, into buckets of so many uncoded bytes.
        flush: Every so many calls, the exchange is exact and takes the residuals along.
        adagrad: The result is AdaGrad's direction, taken before it is coded.
        **options: The codec's own, such as ``proportion`` or ``error_bound``.

    Attributes:
        stats: A :class:`Stats` of bytes and time.

    >>> import numpy
    >>> allreduce = Allreduce("onebit")
    >>> gradient = numpy.ones((100, 100), "float32")
    >>> allreduce.mean({"weight": gradient})
    """

    def __init__(
        self,
        codec: str | Codec = "auto",
        mpi_comm: Any = None,
        *,
        process_group: Any = None,
        **options: Any,
    ) -> None:
        group, self._saves_tensors = _group_for(mpi_comm, process_group)
        self._reducer = Reducer(group, Options.agreed(group, codec, options))
        if self._reducer.options.flush == "epoch":
            raise ValueError("an Allreduce knows no epochs: call mean(arrays, flush=True) at each")
        if given := ", ".join(self._reducer.options.optimizer):
            raise TypeError(f"an Allreduce has no optimizer, so it cannot take {given}")
        self.stats = Stats()

    @property
    def codec(self) -> Codec | None:
        """The codec in use. With ``'auto'``, None before the first call, and exact for five."""
        return self._reducer.codec or (codecs.get("exact") if self._reducer.steps else None)

    def mean(self, arrays: Iterable[Any] | Mapping[str, Any], flush: bool = False) -> None:
        """Replaces each NumPy, CuPy, PyTorch or DLPack array by the ranks' mean. A collective.

        A residual belongs to an array's name and shape, and a name keeps those of its latest
        shapes, up to eight times the largest. In a list the position is the name, so use a mapping
        if arrays come and go. ``flush`` makes this call exact and clears them.
        """
        with self._reducer.group.interruptible(), ExitStack() as stack:
            self._mean(arrays, flush, stack)

    def _mean(
        self, arrays: Iterable[Any] | Mapping[str, Any], flush: bool, stack: ExitStack
    ) -> None:
        reducer = self._reducer
        with reducer.group.agreement("call mean") as terms:
            named = _by_name(arrays)
            stack.enter_context(_inputs.on_stream_of(list(named.values())))
            wide = {name: _inputs.widened(value) for name, value in named.items()}
            narrow = tuple(name for name in named if wide[name] is not named[name])
            views = [_inputs.as_array(name, value) for name, value in wide.items()]
            self._saves_tensors |= any(map(_inputs.is_tensor, named.values()))
            tensors = [Tensor.of(name, view) for name, view in zip(named, views, strict=True)]
            reducer.device = device_of(views)
            terms.facts = *reducer.facts(), *((f"array {t.name!r}", t) for t in tensors)
            terms.facts += (("the bfloat16 arrays", narrow),)
            reducer.flush_due |= bool(flush)
            terms.most = reducer.numbers()
            with using(reducer.device):
                copies = {index: views[index].copy() for index in _inputs.needing_copies(views)}
            reducer.check_patterns(list(named))
        reducer.adopt(terms.most)
        reducer.decide(views, look_ahead=False)
        operands = reducer.gradients(tensors)
        for index, operand in enumerate(operands):
            operand.array = copies.get(index, views[index])
        exchange = reducer.exchange(tensors, operands)
        exchange.all_ready()
        self.stats.add(exchange.conclude())
        for index, copy in copies.items():
            with using(reducer.device):
                views[index][...] = copy
        for name in narrow:
            named[name].detach().copy_(wide[name])

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's residuals and of ``'auto'``'s choice, in plain types and arrays.

        With a process group, or once it has been given PyTorch's tensors, the arrays are tensors.
        """
        state = self._reducer.state_dict()
        return _inputs.with_tensors(state) if self._saves_tensors else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continues bit for bit if each rank loads its own; otherwise with zero residuals."""
        self._reducer.load_state_dict(_inputs.with_arrays(state))
        self._saves_tensors |= any(map(_inputs.is_tensor, state["residuals"].values()))


def _group_for(mpi_comm: Any, process_group: Any) -> tuple[Group, bool]:
    """And whether it is torch.distributed's."""
    if mpi_comm is not None and process_group is not None:
        raise TypeError("an Allreduce takes mpi_comm or process_group, not both")
    if isinstance(mpi_comm, Group):
        return mpi_comm, False
    dist: Any = sys.modules.get("torch.distributed")
    if isinstance(mpi_comm, getattr(dist, "ProcessGroup", ())):
        mpi_comm, process_group = None, mpi_comm
    has_default = hasattr(dist, "is_initialized") and dist.is_initialized()
    if process_group is not None or (mpi_comm is None and has_default and not _is_mpi_job()):
        from chainer_ub.collectives.backends import torch

        return torch.group_of(process_group), True
    from chainer_ub.collectives.backends import mpi  # Starts MPI.

    return mpi.group_of(mpi_comm), False


def _is_mpi_job() -> bool:
    """A launcher may also have started one torchrun on each host, or ranks that have no MPI."""
    if "TORCHELASTIC_RUN_ID" in os.environ or _launcher.as_rank() is None:
        return False
    return importlib.util.find_spec("mpi4py") is not None


def _by_name(arrays: Iterable[Any] | Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(arrays, Mapping):
        named = {str(name): arrays[name] for name in sorted(arrays, key=str)}
        if len(named) < len(arrays):
            raise ValueError("two of the arrays' names are the same as text")
        return named
    if hasattr(arrays, "shape"):
        return {"0": arrays}
    return {str(position): array for position, array in enumerate(arrays)}
