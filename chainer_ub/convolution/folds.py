"""A volume's convolution as one of images: the geometry, and the copies in array code.

The depth is cut into tiles of output planes, and each tile becomes an image. There are two ways.

- Stacked. A tile is one plane. The planes under the depth's taps become further channels, which is
  how the filter already lies in memory.
- With ``n`` points, by Winograd's algorithm along the depth. A tile is ``n - taps + 1`` planes, and
  each point is a further group, whose planes and filter are sums of the volume's.

A pass copies a piece of the volume at a time: some images, some tiles of one, or some rows of one
tile. The array that it writes takes the adjoint of that copy.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy

from chainer_ub.convolution.problem import FLAT, Array, Axis, Problem, ceil_div, per_channel
from chainer_ub.convolution.reference import reads

Matrix = tuple[tuple[float, ...], ...]

_FINITE_POINTS = {4: (0, 1, -1), 6: (0, 0.625, -0.625, 1.5, -1.5)}  # As in cpu/points.h.
POINT_COUNTS = tuple(_FINITE_POINTS)
_WHOLE_ROWS = 12  # Whole tiles of the images' algorithms.
_CALL_TILES = 0.25  # What one more piece costs, in tiles.


class Side(NamedTuple):
    """How x or y goes into pieces. Each axis maps the volume's ``size`` to ``out`` steps.

    A step of ``depth`` is a tile, whose points are ``matrix`` times the planes under its taps. A
    step of ``rows`` is a band, whose rows are those under its taps.
    """

    channels: int
    depth: Axis
    rows: Axis
    width: int
    matrix: Matrix
    is_stacked: bool


class Fold(NamedTuple):
    """A piece is a band of ``tiles`` tiles of each of ``images`` images: a batch of ``problem``."""

    problem: Problem
    images: int
    tiles: int
    x: Side
    y: Side
    filter: Matrix | None
    """From the taps to the points."""

    @property
    def size(self) -> int:
        return self.images * self.tiles

    def pieces(self, images: int) -> Iterator[tuple[int, int, int]]:
        """Each one's first image, its band and its first tile."""
        tiles = range(0, self.y.depth.out, self.tiles)
        return itertools.product(range(0, images, self.images), range(self.y.rows.out), tiles)

    def count(self, images: int) -> int:
        return images // self.images * self.y.rows.out * ceil_div(self.y.depth.out, self.tiles)


def _frozen(matrix: Array) -> Matrix:
    return tuple(map(tuple, numpy.asarray(matrix, float).tolist()))


@functools.cache
def _matrices(taps: int, points: int) -> tuple[Matrix, Matrix, Matrix | None]:
    """Those of x, y and the filter. The last point is infinity."""
    if not points:
        return _frozen(numpy.eye(taps)), ((1.0,),), None
    finite = numpy.array(_FINITE_POINTS[points], float)
    vanishing = [numpy.poly(numpy.delete(finite, index)) for index in range(len(finite))]
    spread = [*(numpy.append(each[::-1], 0) for each in vanishing), numpy.poly(finite)[::-1]]
    scales = [*map(numpy.polyval, vanishing, finite), 1]

    def powers(count: int) -> Array:
        return numpy.vstack([numpy.vander(finite, count, increasing=True), numpy.eye(count)[-1]])

    return _frozen(spread), _frozen(powers(points - taps + 1)), _frozen((powers(taps).T / scales).T)


def _even(total: int, most: int, unit: int, overhead: float) -> int:
    """The length of equal runs that cover ``total`` with the least waste."""
    lengths = range(unit, most + 1, unit) or range(1, most + 1)
    return min(reversed(lengths), key=lambda n: ceil_div(total, n) * (n + overhead))


def plane_problem(p: Problem, points: int) -> Problem:
    """The images' problem, before any cut into bands."""
    if points:
        counts = p.in_channels * points, p.out_channels * points, p.groups * points
    else:
        counts = p.in_channels * (p.depth or FLAT).kernel, p.out_channels, p.groups
    return Problem(*counts, p.rows, p.columns)


def tile_count(depth: Axis, points: int) -> int:
    return ceil_div(depth.out, points - depth.kernel + 1 if points else 1)


def fold(p: Problem, points: int, size: int, most_rows: int) -> Fold:
    """Of ``size`` images, in pieces of at most so many output rows. No points means stacked."""
    depth, inner = p.depth or FLAT, plane_problem(p, points)
    count, rows = tile_count(depth, points), p.rows
    x_depth, y_depth = depth, Axis(depth.out, count, 1)
    if points:
        tile = points - depth.kernel + 1
        x_depth = Axis(depth.size, count, points, tile, depth.pad)
        y_depth = Axis(depth.out, count, tile, tile)
    x_rows, y_rows = (Axis(n, 1, n, n) for n in (rows.size, rows.out))
    images, tiles = 1, 1
    if most_rows >= count * rows.out:
        most = min(size, most_rows // (count * rows.out))
        images, tiles = next(n for n in range(most, 0, -1) if size % n == 0), count
    elif most_rows >= rows.out:
        tiles = _even(count, most_rows // rows.out, 1, _CALL_TILES)
    else:
        height = _even(rows.out, max(1, most_rows), _WHOLE_ROWS, 2)
        bands = ceil_div(rows.out, height)
        x_rows = Axis(rows.size, bands, rows.reach(height), height * rows.stride, rows.pad)
        y_rows = Axis(rows.out, bands, height, height)
        inner = inner._replace(rows=rows._replace(size=x_rows.kernel, out=height, pad=0))
    x_matrix, y_matrix, filter_matrix = _matrices(depth.kernel, points)
    x = Side(p.in_channels, x_depth, x_rows, p.columns.size, x_matrix, not points)
    y = Side(p.out_channels, y_depth, y_rows, p.columns.out, y_matrix, not points)
    return Fold(inner, images, tiles, x, y, filter_matrix)


class Mover:
    """Copies between a stacked side's volumes, of any type and strides, and its dense piece."""

    def __init__(self, fold: Fold, side: Side, piece: Array, bias: Array | None) -> None:
        self._fold, self._side, self._bias = fold, side, bias
        shape = fold.images, fold.tiles, side.channels, side.depth.kernel, side.rows.kernel, -1
        self._piece = piece.reshape(shape).transpose(3, 0, 2, 1, 4, 5)

    def _shared(self, volumes: Array, band: int, tile: int) -> Iterator[tuple[Array, Array]]:
        """For each tap, the views of the volumes and of the piece that hold the same values."""
        depth, rows = self._side.depth, self._side.rows
        count = min(self._fold.tiles, depth.out - tile)
        top = band * rows.stride - rows.pad
        first = max(top, 0)
        end = max(first, min(top + rows.kernel, rows.size))
        own = depth._replace(out=count, pad=depth.pad - tile * depth.stride)
        for tap, tiles, planes in reads(own):
            in_piece = self._piece[tap, :, :, tiles, first - top : end - top]
            yield volumes[:, :, planes, first:end], in_piece

    def load(self, volumes: Array, band: int, tile: int) -> None:
        pairs = list(self._shared(volumes, band, tile))
        if sum(part.size for _, part in pairs) < self._piece.size:
            self._piece.fill(0)
        for in_volume, in_piece in pairs:
            in_piece[...] = in_volume

    def store(self, volumes: Array, band: int, tile: int) -> None:
        """The first piece of some volumes starts them at the bias, and each adds its part."""
        if not (band or tile):
            volumes[...] = 0 if self._bias is None else per_channel(self._bias, volumes)
        for in_volume, in_piece in self._shared(volumes, band, tile):
            in_volume += in_piece
