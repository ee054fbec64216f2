"""Gives each thread its own images, for the algorithms that work in several stages.

Threads that share each stage read what another has just written, from another core's cache. Apart,
a thread takes its pieces through all the stages. Python lines those up, which takes long and would
hold the GIL. So its calls are recorded once, on arrays that stand for any, and C replays them.
"""

from __future__ import annotations

import ctypes
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy

from chainer_ub.convolution.cpu.base import CALL_SECONDS, CpuAlgorithm
from chainer_ub.convolution.engine import Algorithm, Kernel, Series
from chainer_ub.convolution.problem import Array, Pass, Shape, Task, ceil_div
from chainer_ub.native.host import LINE_BYTES
from chainer_ub.native.kernels import Kernels, address

_FEWEST_POSITIONS = 256  # For a thread, to repay preparing its own filter.
_MOST_FILTER_BYTES = 2**22  # Of all threads together, before any transform.
_UNEVEN = 1.25  # The largest share, over the mean.
_TOGETHER = 1.2  # What sharing each stage costs.
_ARGUMENTS, _ARRAY_SHIFT = 6, 56  # As in apart.h.


class _Recorder(Kernels):
    """Kernels whose calls go into ``words``, while ``jobs`` keeps what those point to."""

    words: list[int]
    jobs: list[Any]

    def bind(self, name: str, itemsize: int, job: Any) -> Callable[..., None]:
        bound: Any = super().bind(name, itemsize, job)
        function = ctypes.c_int64.from_buffer(bound.func).value

        def record(*arguments: Any) -> None:
            copy = type(job).from_buffer_copy(job)  # It may change before the next call.
            self.jobs += job, copy
            given = [getattr(each, "value", each) or 0 for each in arguments]
            self.words += function, 1, ctypes.addressof(copy), *given
            self.words += [0] * (_ARGUMENTS - len(given))

        return record

    def run(self, name: str, job: Any, *arrays: Array) -> None:
        self.bind(name, arrays[0].itemsize, job)(*map(address, arrays))


def _stand_in(number: int, shape: Shape, dtype: str, strides: Shape | None = None) -> Array:
    """An array without memory, whose address is its number among a replay's arrays."""
    interface = {
        "version": 3,
        "shape": shape,
        "typestr": numpy.dtype(dtype).str,
        "strides": strides,
    }
    interface["data"] = number << _ARRAY_SHIFT, True
    return numpy.asarray(types.SimpleNamespace(__array_interface__=interface))


class _Share(NamedTuple):
    images: slice
    gradient: slice
    """In the workspace. Empty where the thread takes the filter itself."""
    buffers: list[slice]


class Apart(CpuAlgorithm):
    """An algorithm in two forms: one for a thread alone, and one for what cannot be shared out.

    Each micro-batch is a series of its own in both, so that their times compare. On one thread,
    the algorithm must touch its arrays through kernels only.
    """

    def __init__(self, kernels: Kernels, make: Callable[[Kernels], Algorithm]) -> None:
        super().__init__(kernels)
        self._make, self._recorder = make, _Recorder(*kernels._replace(threads=1))
        self._together, self._alone = make(kernels), make(self._recorder)
        self.name, self.is_speculative = self._alone.name, self._alone.is_speculative
        self.calls_blas = self._alone.calls_blas

    def on(self, kernels: Kernels) -> CpuAlgorithm:
        return Apart(kernels, self._make)

    def spreads(self, task: Task) -> bool:
        return self._together.spreads(task)

    def tolerance(self, task: Task) -> float:
        return self._together.tolerance(task)

    def is_promising(self, task: Task) -> bool:
        return self._together.is_promising(task)

    def _is_apart(self, task: Task, size: int) -> bool:
        p, threads = task.problem, self.kernels.threads
        if p.depth and (task.staged[0] or task.staged[2]):  # Array code copies those.
            return False
        return threads == 1 or (
            task.parts == 1
            and ceil_div(size, threads) * threads <= _UNEVEN * size
            and size // threads * p.positions >= _FEWEST_POSITIONS
            and threads * p.weights * task.itemsize <= _MOST_FILTER_BYTES
        )

    def _shares(self, task: Task, size: int) -> Iterator[_Share]:
        """None at all, if the algorithm cannot run one of them."""
        threads, first, end = self.kernels.threads, 0, 0
        sizes = [ceil_div(size - thread, threads) for thread in range(threads)]
        own = {each: self._alone.buffers(task, each) for each in set(sizes)}
        gradient = task.problem.weights * task.itemsize * (task.kind is Pass.BACKWARD_FILTER)
        for each in () if None in own.values() else sizes:
            places = []
            for length in gradient * (first > 0), *(own[each] or ()):
                places.append(slice(end, end + length))
                end += ceil_div(length, LINE_BYTES) * LINE_BYTES
            yield _Share(slice(first, first + each), places[0], places[1:])
            first += each

    def buffers(self, task: Task, size: int) -> Sequence[int] | None:
        if not self._is_apart(task, size):
            return self._together.buffers(task, size)
        return [share.buffers[-1].stop for share in self._shares(task, size)][-1:] or None

    def model(self, task: Task, size: int) -> tuple[float, float]:
        threads = self.kernels.threads
        if self._is_apart(task, size):
            return 0.0, CALL_SECONDS + sum(self._alone.model(task, ceil_div(size, threads)))
        return 0.0, sum(self._together.model(task, size)) * (_TOGETHER if threads > 1 else 1)

    @functools.lru_cache(maxsize=1024)  # noqa: B019  Algorithms last as long as the process.
    def _record(
        self, task: Task, size: int, strides: tuple[Shape, Shape], has_bias: bool, accumulate: bool
    ) -> tuple[Callable[..., None], list[slice], list[Any]]:
        """A whole series of one micro-batch. The workspace's lock guards the recorder."""
        shapes, shares = task.problem.shapes(size), list(self._shares(task, size))
        x, w, y = map(
            _stand_in, (1, 2, 3), shapes, [task.dtype] * 3, (strides[0], None, strides[1])
        )
        bias = _stand_in(4, shapes[task.kind][1:2], task.dtype) if has_bias else None
        memory = _stand_in(5, (shares[-1].buffers[-1].stop,), "uint8")
        words = self._recorder.words = [0] * (len(shares) + 1)
        self._recorder.jobs = []
        for index, (images, gradient, places) in enumerate(shares):
            words[index], buffers = len(words), [memory[place] for place in places]
            own = task.dense(memory[gradient], w.shape) if len(memory[gradient]) else w
            series = Series(task, len(x[images]), own, bias, buffers, accumulate and own is w)
            with self._alone.open(series) as kernel:
                kernel(x[images], y[images])
        words[len(shares)] = len(words)
        replay = self.kernels.bind("replay", task.itemsize, (ctypes.c_int64 * len(words))(*words))
        gradients = [s.gradient for s in shares if s.gradient.stop > s.gradient.start]
        return replay, gradients, self._recorder.jobs

    def open(self, series: Series) -> AbstractContextManager[Kernel]:
        task, size, w, bias, buffers, accumulate = series
        is_gradient = task.kind is Pass.BACKWARD_FILTER

        def together(x: Array, y: Array) -> None:
            nonlocal accumulate
            with self._together.open(series._replace(accumulate=accumulate)) as kernel:
                kernel(x, y)
            accumulate = is_gradient

        def apart(x: Array, y: Array) -> None:
            nonlocal accumulate
            strides, memory = (x.strides, y.strides), buffers[0]
            replay, gradients, _ = self._record(task, size, strides, bias is not None, accumulate)
            replay(*map(address, (x, w, y, bias, memory)))
            for place in gradients:
                numpy.add(w, task.dense(memory[place], w.shape), out=w)
            accumulate = is_gradient

        return nullcontext(apart if self._is_apart(task, size) else together)
