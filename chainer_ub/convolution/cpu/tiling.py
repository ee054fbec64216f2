"""Lays out a tiled pass for the kernels: its tiles, taps, blocks and scratch memory.

With ``n`` points an axis and ``r`` taps, a tile of ``n - r + 1`` outputs a side costs ``n * n``
matrix products, or ``n`` if the other axis has one tap. A stride's phases count as channels, which
leaves a filter of stride 1 and fewer taps: 11x11 at stride 4 is 3x3 on sixteen times the channels.
Dilation leaves several smaller images.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy

from chainer_ub.convolution.cpu.base import JOBS
from chainer_ub.convolution.problem import Axis, Pass, Task, ceil_div
from chainer_ub.native.kernels import TASKS_PER_THREAD, Kernels, odd_lines, parts_for

_STRIP, _MOST_SPLIT = 64, 2  # As in strips.h.
_CANVAS = 400  # Vectors of a strip of several rows, which then stay in the first cache level.
_BLOCK_BYTES = 2**18  # A block's points, and the next one's pixels, stay in a core's own cache.
_MOST_TILES = 1536  # In a block.
_FEWEST_TILES = 48  # In a block, to repay reading the packed filter; twice that if it is written.
_NEARLY = 0.75  # A thread still takes a block of its own that has this share of the fewest tiles.
_COPIED_FILTER_BYTES = 3 * 2**20  # Threads that each sum a larger gradient gain nothing.
_REGISTER_TILES = 6  # A block is a multiple of the rows that panels.h keeps in registers,
_NARROW_TILES, _WIDEST_VECTOR = 8, 16  # which are more against a single vector.
_PACKED_BYTES = 2**21  # A larger filter goes by chunks,
_CHUNK_TILES = 128  # with up to so many tiles in a block.
_CHUNK_BYTES = 2**19
_CHUNK_VECTORS = 4

Tiles: Any = JOBS["Tiles"]
Pair: Any = JOBS["Pair"]


def lanes_of(side: Any) -> int:
    return int(side.channels * side.phases.y * side.phases.x * side.split.y * side.split.x)


class _Walk(NamedTuple):
    """One axis, as a correlation of stride 1 between the phases of x and y."""

    grid: int
    reach: int
    x_origin: int
    y_origin: int
    first_tap: int
    tap_step: int


def _walk(axis: Axis, kind: Pass) -> _Walk:
    stride = axis.stride
    if kind is not Pass.BACKWARD_DATA:
        grid = ceil_div(axis.out, axis.dilate)
        return _Walk(grid, ceil_div(axis.kernel, stride), -axis.pad, 0, 0, stride)
    if axis.dilate > 1:
        grid = ceil_div(axis.size, axis.dilate)
        return _Walk(grid, axis.kernel, 0, axis.pad - axis.span + 1, axis.kernel - 1, -1)

    def shifted(shift: int) -> _Walk:
        pad = axis.pad - shift
        lowest = ceil_div(pad - axis.kernel + 1, stride)
        reach = (pad + stride - 1) // stride - lowest + 1
        grid = ceil_div(axis.size + shift, stride)
        return _Walk(grid, reach, -shift, lowest, pad - lowest * stride, -stride)

    # The second always needs the fewest taps; the first may need no more, on a smaller grid.
    aligned = shifted(axis.pad % stride)
    return shifted(0) if shifted(0).reach == aligned.reach and axis.kernel > 1 else aligned


def _axes(task: Task) -> list[Axis]:
    axes = task.problem.rows, task.problem.columns
    return [axis._replace(dilate=1) if axis.kernel == 1 else axis for axis in axes]


@functools.lru_cache(maxsize=1024)
def reach_of(task: Task) -> tuple[int, int]:
    """The taps of a phase, down and across. Axes that have more than one have equally many."""
    down, across = (_walk(axis, task.kind).reach for axis in _axes(task))
    return (max(down, across),) * 2 if min(down, across) > 1 else (down, across)


def area(pair: Pair) -> int:
    return int(pair.y * pair.x)


def _taps(task: Task, walks: Sequence[_Walk]) -> list[int]:
    """For each phase, each tap's index in the filter, or -1 where it has none."""
    (down, across), p = walks, task.problem
    counts = p.rows.stride, p.columns.stride, *reach_of(task)
    places = (
        (down.first_tap + y + row * down.tap_step, across.first_tap + x + column * across.tap_step)
        for y, x, row, column in itertools.product(*map(range, counts))
    )
    height, width = p.rows.kernel, p.columns.kernel
    return [y * width + x if 0 <= y < height and 0 <= x < width else -1 for y, x in places]


@functools.lru_cache(maxsize=64)
def _idle(taps: tuple[int, ...], points: tuple[int, ...], reach: tuple[int, int]) -> list[int]:
    """For each point, a bit for each phase whose filter is zero there, unless all are.

    The first point of an axis sees the first tap alone, and the last point the last.
    """
    is_tap = numpy.reshape(taps, (-1, *reach)) >= 0
    seen = [[slice(1), *[slice(None)] * (n - 2), slice(-1, None)][:n] for n in points]
    busy = (is_tap[:, y, x].any(axis=(1, 2)) for y, x in itertools.product(*seen))
    return [int(~each @ 2 ** numpy.arange(len(each))) if each.any() else 0 for each in busy]


def _geometry(task: Task, size: int, most_points: int, lanes: int) -> Tiles:
    p, (rows, columns), reach = task.problem, _axes(task), reach_of(task)
    down, across = walks = _walk(rows, task.kind), _walk(columns, task.kind)
    points = tuple(most_points if taps > 1 else 1 for taps in reach)
    tile = Pair(*(n - taps + 1 for n, taps in zip(points, reach, strict=True)))
    job = Tiles(images=size, groups=p.groups, points=Pair(*points), tile=tile)
    job.grid = Pair(ceil_div(down.grid, tile.y), ceil_div(across.grid, tile.x))
    job.dilate = Pair(rows.dilate, columns.dilate)
    job.count = size * area(job.dilate) * area(job.grid)
    x = JOBS["Side"](p.group_in, p.in_channels * p.in_positions, p.taps)
    x.plane, x.origin = Pair(rows.size, columns.size), Pair(down.x_origin, across.x_origin)
    stride, one = Pair(rows.stride, columns.stride), Pair(1, 1)
    splits = p.group_in % lanes == 0 and max(stride.y, stride.x) <= _MOST_SPLIT
    is_plain = splits or area(stride) == 1
    x.stride, x.phases, x.split = (job.dilate, one, stride) if is_plain else (stride, stride, one)
    row = tile.y * area(x.split) * (job.grid.x * tile.x + reach[1] - 1)
    job.strip = Pair(max(1, _CANVAS // row), _STRIP // (tile.x * x.split.x))
    y = JOBS["Side"](p.group_out, p.out_channels * p.positions, p.terms)
    y.plane, y.origin = Pair(rows.out, columns.out), Pair(down.y_origin, across.y_origin)
    y.stride, y.phases, y.split = job.dilate, one, one
    job.source, job.target = (y, x) if task.kind is Pass.BACKWARD_DATA else (x, y)
    taps = _taps(task, walks)
    idle = _idle(tuple(taps), points, reach) if area(x.split) > 1 else [0] * math.prod(points)
    job.filter = JOBS["Filter"](p.taps, p.group_out * p.terms)
    job.filter.taps, job.filter.idle = ((ctypes.c_int64 * len(a))(*a) for a in (taps, idle))
    return job


def _divide(job: Tiles, task: Task, threads: int) -> int:
    """Where it can, each thread takes whole blocks, which then stay in its own cache.

    Returns the tiles to make room for. A part of an image, which tuning times, never needs more.
    """
    is_gradient, tiles = task.kind is Pass.BACKWARD_FILTER, job.count
    tile_bytes = area(job.points) * (lanes_of(job.source) + lanes_of(job.target)) * task.itemsize
    filter_bytes = job.groups * job.filter.group_step * task.itemsize
    least = _FEWEST_TILES * (2 if is_gradient else 1)
    block = min(max(_BLOCK_BYTES // tile_bytes, least), _MOST_TILES)
    wanted = parts_for(job.groups, threads)
    is_private = tiles >= wanted * int(min(block, least) * _NEARLY)
    if is_gradient and wanted > 1 and filter_bytes > _COPIED_FILTER_BYTES:
        is_private = False
    job.team = 1 if is_private else threads
    parts = wanted if is_private else 1
    blocks = max(1, round(tiles / (block * parts))) * parts
    unit = _NARROW_TILES if lanes_of(job.target) <= _WIDEST_VECTOR else _REGISTER_TILES
    job.block = min(tiles, ceil_div(tiles, blocks * unit) * unit)
    blocks = ceil_div(tiles, job.block)
    job.shares = min(blocks, parts if is_gradient else parts * TASKS_PER_THREAD)
    job.parts = ceil_div(TASKS_PER_THREAD * job.team, area(job.points)) if job.team > 1 else 1
    return int(min(tiles, ceil_div(3 * block, 2 * unit) * unit))


def _size_filter(job: Tiles, rows: int, vectors: int, lanes: int, itemsize: int) -> None:
    packed = job.filter
    packed.vector_step = odd_lines(rows * lanes, itemsize)
    packed.point_step = odd_lines(vectors * packed.vector_step, itemsize)
    packed.group_step = area(job.points) * packed.point_step


def _use_chunks(job: Tiles, threads: int, lanes: int, itemsize: int) -> None:
    """All threads take one block, and share out the target's vectors."""
    rows = lanes_of(job.source) // area(job.source.split)
    vectors = ceil_div(lanes_of(job.target) // area(job.target.split), lanes)
    width = _CHUNK_VECTORS
    while width > 1 and ceil_div(vectors, width) < threads:
        width //= 2
    fitting = _CHUNK_BYTES / (area(job.points) * width * lanes * itemsize)
    depth = ceil_div(rows, max(1, round(rows / fitting)) * lanes) * lanes
    job.filter.chunk_lanes, job.filter.chunk_vectors = depth, width
    _size_filter(job, depth, width, lanes, itemsize)
    job.team, job.shares, job.parts = threads, 1, 1
    job.block = ceil_div(job.count, ceil_div(job.count, _CHUNK_TILES))


@functools.lru_cache(maxsize=1024)
def lay_out(kernels: Kernels, task: Task, size: int, points: int) -> Tiles:
    itemsize, lanes = task.itemsize, kernels.vector_bytes // task.itemsize
    job = _geometry(task, size, points, lanes)
    _size_filter(job, lanes_of(job.source), ceil_div(lanes_of(job.target), lanes), lanes, itemsize)
    if job.filter.group_step * itemsize > _PACKED_BYTES:
        _use_chunks(job, kernels.threads, lanes, itemsize)
        room = min(job.count, _CHUNK_TILES)
    else:
        room = _divide(job, task, kernels.threads)
    for side in (job.source, job.target):
        side.start = job.thread_step
        side.point_step = odd_lines(max(room, job.block) * lanes, itemsize)
        side.vector_step = odd_lines(area(job.points) * side.point_step, itemsize)
        job.thread_step += ceil_div(lanes_of(side), lanes) * side.vector_step
    return job


def additions(job: Tiles) -> int:
    """How many blocks one call adds to each share's gradient, among the points."""
    return 1 if job.filter.chunk_vectors else ceil_div(job.count, job.block * job.shares)


def busy_share(job: Tiles) -> float:
    parts, points = area(job.source.split) * area(job.target.split), area(job.points)
    return float(1 - sum(bits.bit_count() for bits in job.filter.idle[:points]) / (parts * points))
