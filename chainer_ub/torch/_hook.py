"""The communication hook for DistributedDataParallel.

Annotations are not postponed here, because DDP compares the hook's with the real types.
"""

import functools
import os
import queue
import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist

from chainer_ub.codecs._codec import Codec
from chainer_ub.collectives._inputs import on_stream_of, with_arrays, with_tensors
from chainer_ub.collectives._options import Options
from chainer_ub.collectives._pipeline import Stats
from chainer_ub.collectives._reducer import Reducer, require_format
from chainer_ub.collectives.backends.torch import group_of
from chainer_ub.torch._means import Means, sparse_mean
from chainer_ub.torch._views import array_of, gpu_of, real, unwrapped, wide

STATE_FORMAT = 1


@functools.cache
def _jobs(process: int) -> queue.SimpleQueue[Callable[[], None]]:
    """One thread takes all hooks' buckets in turn, which keeps their order alike on all ranks."""
    jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            jobs.get()()

    threading.Thread(target=serve, name="chainer_ub hook", daemon=True).start()
    return jobs


def _check(options: Options, has_names: bool) -> None:
    for codec in options.codec, *(codec for _, codec in options.per_parameter):
        if codec is not None and codec.needs_look_ahead:
            raise ValueError(
                f"{getattr(codec, 'name', codec)} loses accuracy without look-ahead, which a hook "
                "cannot do. Use chainer_ub.torch.DistributedOptimizer in place of DDP, or int4 here"
            )
    if given := ", ".join(sorted(options.optimizer.keys() - {"warmup_steps"})):
        raise TypeError(f"a hook has no optimizer, so it cannot take {given}")
    if options.flush == "epoch":
        raise ValueError("a hook knows no epochs: give flush a number of steps")
    if options.per_parameter and not has_names:
        raise ValueError("per_parameter needs the parameters' names: give model= too")


class QuantizationState:
    """What :func:`quantization_hook` keeps for one model: a residual for each parameter.

    It is unconnected until its first bucket, so it can be made before ``init_process_group``.

    Args:
        codec: One that needs no look-ahead, its name, or ``'auto'``.
        process_group: DDP's; the default one if None.
        model: Gives the parameters their names, which ``per_parameter`` needs.
        grad_scaler: Its scale is taken out before coding, which ``inceptionn``'s bound needs.
        **options: Those of :class:`~chainer_ub.collectives.Allreduce`, and ``warmup_steps``.

    Attributes:
        stats: This rank's bytes, and the seconds for which the hook's thread worked and waited.
    """

    def __init__(
        self,
        codec: str | Codec = "int4",
        process_group: Any = None,
        *,
        model: "torch.nn.Module | None" = None,
        grad_scaler: Any = None,
        **options: Any,
    ) -> None:
        _check(Options.parse(codec, options), model is not None)
        self._codec, self._options, self._scaler = codec, options, grad_scaler
        self.process_group, self.stats = process_group, Stats()
        named = () if model is None else unwrapped(model).named_parameters()
        # Buckets are rebuilt, so a parameter without a name is numbered when it first comes.
        self._names: dict[torch.Tensor, str] = {param: name for name, param in named}
        self._reducer: Reducer | None = None
        self._loaded: Mapping[str, Any] | None = None
        self._step = Stats()

    def _connect(self) -> Reducer:
        group = group_of(self.process_group, "hooks")
        reducer = Reducer(group, Options.agreed(group, self._codec, self._options))
        with group.agreement("load the hook's state"):
            reducer.check_patterns(list(self._names.values()))
            self._load(reducer, self._loaded)
        return reducer

    def _load(self, reducer: Reducer, state: Mapping[str, Any] | None) -> None:
        if state is not None:
            reducer.load_state_dict(state["exchange"])
        self._means, self._loaded = Means(reducer, state["norms"] if state else {}), None

    def _average(
        self, gradients: dict[str, torch.Tensor], is_last: bool, scale: float
    ) -> "torch.Tensor | None":
        """In place, but for a sparse gradient, which is alone in its bucket and is returned."""
        reducer = self._reducer = self._reducer or self._connect()
        reducer.device, (some, *_), mean = gpu_of(gradients.values()), gradients.values(), None
        if some.is_sparse:
            mean = sparse_mean(reducer.group, some)
        else:
            stats = self._means.average(
                gradients,
                scale=scale,
                adopts=True,
                cores_are_spare=lambda: self._backward_has_ended,
            )
            self._step.add(stats)
            self.stats.add(stats)
        if is_last:
            reducer.count_step(self._step)
            self._step = Stats()
            if reducer.codec is None and reducer.trial.over:
                arrays = [array_of(wide(real(each.detach()))) for each in self._names]
                reducer.decide(arrays, look_ahead=False)
        return mean

    def _start(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        flat = bucket.buffer()
        names = [self._names.setdefault(p, f"#{len(self._names)}") for p in bucket.parameters()]
        gradients = dict(zip(names, [flat] if flat.is_sparse else bucket.gradients(), strict=True))
        is_last = self._backward_has_ended = bucket.is_last()
        scale = 1.0 if self._scaler is None else self._scaler.get_scale()
        stream = torch.cuda.current_stream(flat.device) if flat.is_cuda else None
        filled = None if stream is None else stream.record_event()
        future = torch.futures.Future(devices=[flat.device] if flat.is_cuda else None)

        def work() -> None:
            try:
                with _beside(flat.device, filled), on_stream_of([flat]), torch.no_grad():
                    mean = self._average(gradients, is_last, scale)
                    future.set_result(flat if mean is None else mean)
            except Exception as error:
                future.set_exception(error)

        # DDP would take an exception that is set from Python for the result.
        raising = future.then(lambda done: done.value())
        _jobs(os.getpid()).put(work)
        return raising

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's residuals, which ``torch.load`` takes. Call it between steps."""
        if self._reducer is None:
            return with_tensors(self._loaded or {"format": STATE_FORMAT})
        exchange, norms = self._reducer.state_dict(), dict(self._means.norms)
        return with_tensors({"format": STATE_FORMAT, "exchange": exchange, "norms": norms})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The residuals go on if each rank loads its own; otherwise they start from zero."""
        require_format("hook's state", state, STATE_FORMAT)
        if state.keys() not in ({"format"}, {"format", "exchange", "norms"}):
            raise ValueError(f"this is no hook's state: it has {', '.join(state)}")
        loaded = with_arrays(state) if "exchange" in state else None
        if self._reducer is None:
            self._loaded = loaded
        elif loaded is None:  # It was saved before the first step.
            self._reducer.start_anew(0)
        else:
            self._load(self._reducer, loaded)

    def __getstate__(self) -> dict[str, Any]:
        """A copy is unconnected, and on the default process group, as that cannot be pickled."""
        state = self.state_dict()
        loaded = with_arrays(state) if "exchange" in state else None
        unconnected = {"process_group": None, "_reducer": None, "_means": None, "_loaded": loaded}
        names = {param: name for param, name in self._names.items() if name[0] != "#"}
        return {**vars(self), **unconnected, "_names": names}


_side_stream = functools.cache(torch.cuda.Stream)


def _beside(device: torch.device, filled: Any) -> Any:
    """On a GPU the exchange has a stream of its own, so that backward does not hold it up."""
    if filled is None:
        return nullcontext()
    _side_stream(device).wait_event(filled)
    return torch.cuda.stream(_side_stream(device))


def quantization_hook(
    state: QuantizationState, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """Averages a bucket of gradients in fewer bytes, while backward goes on.

    1. Each rank adds its residuals, and codes a slice of the bucket for each rank.
    2. A slice's owner sums what it gets, and codes that.
    3. All ranks decode the same bytes, and divide by their number.

    Register it by ``ddp.register_comm_hook(QuantizationState("int4"), quantization_hook)``.
    """
    if not isinstance(state, QuantizationState):
        raise TypeError(f"the hook's state must be a QuantizationState, not {state!r:.80}")
    return state._start(bucket)
