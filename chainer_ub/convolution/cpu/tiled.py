"""Winograd's algorithms, on a filter that is packed once a pass or, if large, a chunk at a time.

Backward-data is forward with the filter flipped and transposed. Backward-filter is the adjoint
of forward: it sums over micro-batches among the points, and transforms back once.

Nothing packed outlives its pass, so a filter that Chainer updates in place cannot go stale.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from chainer_ub.convolution.cpu.base import (
    CALL_SECONDS,
    CYCLE_SECONDS,
    CpuAlgorithm,
)
from chainer_ub.convolution.cpu.tiling import (
    Tiles,
    additions,
    area,
    busy_share,
    lanes_of,
    lay_out,
    reach_of,
)
from chainer_ub.convolution.engine import Kernel, Series
from chainer_ub.convolution.problem import Array, Pass, Task, ceil_div
from chainer_ub.native.kernels import address

_FEWEST_LANES = 4  # Per group. With fewer, the transforms outweigh the products.
_WORTHWHILE = 0.8  # The share of the multiplications that may remain.
_WORTH_ROUNDING = 0.85  # Likewise, of wide tiles against narrow ones.


def _moving_cycles(job: Tiles, side: Any, is_read: bool, lanes: int) -> float:
    """Between one group's images and the points. Most strides move a value at a time."""
    is_singly = side.stride.x > (2 if is_read else 1)
    pixel = 3 + (1.5 if is_singly else 0.5) * lanes
    tile = 3 * area(job.points) + pixel * area(job.tile)
    return float(job.count * ceil_div(lanes_of(side), lanes) * tile)


def _filter_cycles(job: Tiles, task: Task, lanes: int) -> float:
    """For one row of one panel."""
    is_flipped = task.kind is Pass.BACKWARD_DATA
    moved = ceil_div(task.problem.taps, lanes) * lanes if is_flipped else task.problem.taps
    if area(job.target.phases) > 1:
        return float(area(job.points) * (3 + lanes))
    return float(3 * area(job.points) + 8 * moved / area(job.source.phases))


class _Tiled(CpuAlgorithm):
    points: int
    most_additions = 4096
    """Among the points, where rounding is amplified. Then the sums move on to the gradient."""

    def _suits(self, task: Task) -> bool:
        raise NotImplementedError

    def buffers(self, task: Task, size: int) -> Sequence[int] | None:
        if not self._suits(task):
            return None
        job = lay_out(self.kernels, task, size, self.points)
        copies = job.shares if task.kind is Pass.BACKWARD_FILTER else 1
        if task.kind is Pass.BACKWARD_FILTER and additions(job) > self.most_additions:
            return None
        workers = self.kernels.threads if job.team == 1 and job.groups * job.shares > 1 else 1
        filters = job.team if job.filter.chunk_vectors else copies * job.groups
        sizes = filters * job.filter.group_step, workers * job.thread_step
        return [each * task.itemsize for each in sizes]

    def model(self, task: Task, size: int) -> tuple[float, float]:
        job = lay_out(self.kernels, task, size, self.points)
        lanes = self.kernels.vector_bytes // task.itemsize
        rows, points = lanes_of(job.source), area(job.points)
        vectors = ceil_div(lanes_of(job.target), lanes)
        cycles = job.count * points * busy_share(job) * vectors * (0.6 * rows + 3)
        cycles += _moving_cycles(job, job.source, True, lanes)
        cycles += _moving_cycles(job, job.target, task.kind is Pass.BACKWARD_FILTER, lanes)
        setup = rows * vectors * _filter_cycles(job, task, lanes)
        if job.filter.chunk_vectors:
            setup, cycles = 0, cycles + setup * ceil_div(job.count, job.block)
        scale = job.groups * CYCLE_SECONDS / self.kernels.threads
        return CALL_SECONDS + setup * scale, CALL_SECONDS + cycles * scale

    @contextmanager
    def open(self, series: Series) -> Iterator[Kernel]:
        task, size, w, bias, buffers, accumulate = series
        job, bind = lay_out(self.kernels, task, size, self.points), self.kernels.bind
        packed, scratch, weights, offset = map(address, (*buffers, w, bias))
        if task.kind is Pass.BACKWARD_FILTER:
            add = bind("tiled_gradient", task.itemsize, job)
            if job.filter.chunk_vectors:
                has_sums = itertools.chain([accumulate], itertools.repeat(True))
                yield lambda x, y: add(
                    address(x), address(y), weights, packed, scratch, next(has_sums)
                )
                return
            unpack = bind("unpack_gradient", task.itemsize, job)
            calls, most_calls = 0, self.most_additions // additions(job)

            def backward_filter(x: Array, y: Array) -> None:
                nonlocal calls, accumulate
                if calls == most_calls:
                    unpack(weights, packed, accumulate)
                    calls, accumulate = 0, True
                add(address(x), address(y), weights, packed, scratch, calls > 0)
                calls += 1

            yield backward_filter
            unpack(weights, packed, accumulate)
            return
        if not job.filter.chunk_vectors:
            bind("pack_filter", task.itemsize, job)(weights, packed)
        correlate = bind("tiled", task.itemsize, job)
        if task.kind is Pass.FORWARD:
            yield lambda x, y: correlate(address(x), address(y), weights, packed, scratch, offset)
        else:
            yield lambda x, y: correlate(address(y), address(x), weights, packed, scratch, offset)


class Winograd(_Tiled):
    name = "winograd"
    points = 6
    taps: Sequence[int] = 2, 3, 4, 5
    """A side, in each phase."""

    def spreads(self, task: Task) -> bool:
        return True

    def _work(self, task: Task, points: int) -> float:
        job = lay_out(self.kernels, task, 1, points)
        return float(job.count * area(job.points) * busy_share(job))

    def _suits(self, task: Task) -> bool:
        p = task.problem
        reach, phases = reach_of(task), p.rows.stride * p.columns.stride
        work = math.prod(
            self.points / (self.points - taps + 1) for taps in reach if 1 < taps < self.points
        )
        return (
            max(reach) in self.taps
            and (phases == 1 or p.rows.dilate == p.columns.dilate == 1)
            and min(p.group_in * phases, p.group_out) >= _FEWEST_LANES
            and phases * work <= _WORTHWHILE * p.taps
        )


class SmallWinograd(Winograd):
    """Tiles of two, for three taps on the smallest images."""

    name = "winograd4"
    points = 4
    taps = (3,)

    def is_promising(self, task: Task) -> bool:
        return not self._suits(task) or self._work(task, 4) < self._work(task, 6)


class NarrowWinograd(Winograd):
    """Tiles of four for two taps, which 3x3 has at stride 2. They fit small images better."""

    name = "winograd5"
    points = 5
    taps = (2,)


class WideWinograd(Winograd):
    """Larger tiles. They round four times as much."""

    name = "winograd8"
    points = 8
    taps: Sequence[int] = 2, 3, 4, 5, 6, 7
    most_additions = 192
    is_speculative = True

    def tolerance(self, task: Task) -> float:
        return 0.7 * super().tolerance(task)  # A real pass has longer sums than the probe.

    def _suits(self, task: Task) -> bool:
        """Tiles of six by six round too much."""
        return super()._suits(task) and (self.points, *reach_of(task)) != (8, 3, 3)

    def is_promising(self, task: Task) -> bool:
        """Below four taps, only where these tiles fit the image much better than narrower ones."""
        taps = max(reach_of(task))
        if not self._suits(task) or taps > 3:
            return True
        own, narrow = (self._work(task, points) for points in (self.points, taps + 3))
        return own <= _WORTH_ROUNDING * narrow


class MiddleWinograd(WideWinograd):
    """Tiles of five for three taps. They cover 13 to 15 pixels with a quarter less work."""

    name = "winograd7"
    points = 7
    taps = 2, 3
