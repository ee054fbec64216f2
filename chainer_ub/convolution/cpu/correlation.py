"""A pass as the shifts of its source that each phase of its target adds up."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from chainer_ub.convolution.cpu.base import JOBS
from chainer_ub.convolution.problem import Axis, Pass, Problem, ceil_div

Pair: Any = JOBS["Pair"]
Correlation: Any = JOBS["Correlation"]


class Reads(NamedTuple):
    """One axis."""

    grid: int
    source_size: int
    source_stride: int
    target_size: int
    target_stride: int
    phases: list[list[tuple[int, int]]]
    """For each phase, each tap's shift and index, in the order of the shifts."""


def reads(axis: Axis, kind: Pass) -> Reads:
    places = [(tap * axis.dilate - axis.pad, tap) for tap in range(axis.kernel)]
    if kind is not Pass.BACKWARD_DATA:
        return Reads(axis.out, axis.size, axis.stride, axis.out, 1, [places])
    stride = axis.stride
    phases = [
        [((phase - at) // stride, tap) for at, tap in places[::-1] if (phase - at) % stride == 0]
        for phase in range(min(stride, axis.size))
    ]
    return Reads(ceil_div(axis.size, stride), axis.out, 1, axis.size, stride, phases)


def correlation(p: Problem, kind: Pass, images: int) -> Correlation:
    down, across = reads(p.rows, kind), reads(p.columns, kind)
    job = Correlation(images, p.taps, grid=Pair(down.grid, across.grid))
    sides = [
        (p.group_in, p.in_channels * p.in_positions),
        (p.group_out, p.out_channels * p.positions),
    ]
    source, target = sides[::-1] if kind is Pass.BACKWARD_DATA else sides
    pairs = [Pair(*pair) for pair in zip(down[1:5], across[1:5], strict=True)]
    job.source = JOBS["Planes"](*source, *pairs[:2])
    job.target = JOBS["Planes"](*target, *pairs[2:])
    phases: list[Any] = []
    shifts: list[Any] = []
    for (y, ys), (x, xs) in itertools.product(enumerate(down.phases), enumerate(across.phases)):
        phases.append(JOBS["Phase"](Pair(y, x), len(shifts), len(ys) * len(xs)))
        for (top, row), (left, column) in itertools.product(ys, xs):
            shifts.append(JOBS["Shift"](Pair(top, left), row * p.columns.kernel + column))
    job.phases, job.phase_count = (JOBS["Phase"] * len(phases))(*phases), len(phases)
    job.shifts = (JOBS["Shift"] * len(shifts))(*shifts)
    return job
