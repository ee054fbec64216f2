"""Lays out the kernel of pooling.h, in which each output has a few terms along each axis."""

from __future__ import annotations

import ctypes
import enum
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy

from chainer_ub._arrays import Array, Shape
from chainer_ub.native.errors import Refusal
from chainer_ub.native.kernels import Kernels, address, structs

JOBS = structs(Path(__file__).with_name("pooling.h"))
_BAND_BYTES = 2**16
_MOST_SCRATCH_BYTES = 2**24
_LONGEST_REMEMBERED = 2**14  # The tables take tens of bytes for each position of an axis.


class Kind(enum.IntEnum):
    WEIGHTED_SUM = 0
    MAXIMUM = 1
    MAXIMUM_GRADIENT = 2


class Terms(NamedTuple):
    """A sparse matrix of ``out`` by ``length``, for one axis.

    The terms are in the order of their targets, and then of their sources. The first and the last
    source of a target are never before those of the target before it.
    """

    length: int
    out: int
    targets: Array
    sources: Array
    weights: Array

    def transposed(self) -> Terms:
        order = numpy.argsort(self.sources, kind="stable")
        parts = (each[order] for each in (self.sources, self.targets, self.weights))
        return Terms(self.out, self.length, *parts)

    def matrix(self) -> Array:
        dense = numpy.zeros((self.out, self.length))
        numpy.add.at(dense, (self.targets, self.sources), self.weights)
        return dense


class Map(NamedTuple):
    """From planes of one shape to planes of another. ``make(*options)`` gives each axis's terms."""

    make: Callable[..., Sequence[Terms]]
    options: tuple[Hashable, ...]
    plane: Shape
    out: Shape
    is_transposed: bool = False

    def transposed(self) -> Map:
        return Map(self.make, self.options, self.out, self.plane, not self.is_transposed)

    def axes(self) -> list[Terms]:
        return [
            each.transposed() if self.is_transposed else each for each in self.make(*self.options)
        ]


def _three_axes(axes: list[Terms], neutral: int) -> list[Terms]:
    zero = numpy.zeros(1, numpy.int64)
    unit = Terms(1, 1, zero, zero, zero + neutral)
    axes = [a for a in axes if (a.length, a.out) != (1, 1) or a.weights.tolist() != [neutral]]
    if len(axes) > 3:
        raise Refusal("the planes have more than three axes")
    return [unit] * (3 - len(axes)) + axes


def _most_read(axis: Terms, band: int) -> int:
    cuts = numpy.searchsorted(axis.targets, numpy.arange(0, axis.out + band, band))
    starts, stops = (each[cuts[:-1] < cuts[1:]] for each in (cuts[:-1], cuts[1:]))
    return int((axis.sources[stops - 1] + 1 - axis.sources[starts]).max(initial=0))


def _band(axis: Terms, fitting: float) -> int:
    """Where neighbouring bands read the same inputs, each is several windows long."""
    overlaps = len(axis.sources) > max(axis.length, axis.out)
    least = 2 * _most_read(axis, 1) * axis.out // axis.length if overlaps else 1
    return math.ceil(axis.out / math.ceil(axis.out / max(1, least, int(fitting))))


def _job(mapping: Map, kind: Kind, planes: int, itemsize: int, vector_bytes: int) -> Any:
    is_sum = kind == Kind.WEIGHTED_SUM
    z, y, x = axes = _three_axes(mapping.axes(), int(is_sum))
    depth = int(numpy.bincount(z.targets).max(initial=0))
    fitting = _BAND_BYTES / vector_bytes / (x.out + depth * x.length * y.length / y.out)
    rows = _band(y, fitting)
    columns = _band(x, fitting * x.out) if y.length == y.out == 1 else x.out
    width = x.length if columns == x.out else _most_read(x, columns)
    scratch = rows * columns + max(columns, width) + depth * _most_read(y, rows) * width
    if scratch * vector_bytes > _MOST_SCRATCH_BYTES:
        raise Refusal("the windows of one row do not fit a cache")
    job = JOBS["Sweep"](kind, planes, scratch, (rows, columns))
    job.tables = []  # So that they outlive their addresses.
    for name, axis in zip("zyx", axes, strict=True):
        starts = numpy.searchsorted(axis.targets, numpy.arange(axis.out + 1)).astype(numpy.int64)
        weights = axis.weights.astype(f"{'f' if is_sum else 'i'}{itemsize}")
        job.tables += (tables := (starts, axis.sources.astype(numpy.int64), weights))
        positions = (each.ctypes.data_as(ctypes.POINTER(ctypes.c_int64)) for each in tables[:2])
        setattr(job, name, JOBS["Terms"](axis.length, axis.out, *positions, address(weights)))
    return job


_remembered_job = functools.lru_cache(maxsize=256)(_job)


def sweep(kernels: Kernels, mapping: Map, kind: Kind, x: Array, winners: Array = None) -> Array:
    """``x`` is dense: two axes, and then the map's plane."""
    if x.shape[2:] != mapping.plane or not x.size or min(mapping.out) < 1:
        raise Refusal("the planes are empty, or not of the expected shape")
    is_short = max(*mapping.plane, *mapping.out) <= _LONGEST_REMEMBERED
    job = (_remembered_job if is_short else _job)(
        mapping, kind, x.shape[0] * x.shape[1], x.itemsize, kernels.vector_bytes
    )
    out = numpy.empty((*x.shape[:2], *mapping.out), x.dtype)
    scratch = numpy.empty(kernels.threads * job.scratch * kernels.vector_bytes + 64, numpy.uint8)
    kernels.run("sweep_planes", job, x, out, winners, scratch)
    return out
