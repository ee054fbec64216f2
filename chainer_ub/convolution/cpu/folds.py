"""The copies of ../folds.py in C, on all threads, with the sums that Winograd's points need."""

from __future__ import annotations

import ctypes
import functools
import itertools
from pathlib import Path
from typing import Any

from chainer_ub.convolution.folds import Fold, Matrix, Side
from chainer_ub.convolution.problem import Array
from chainer_ub.native.kernels import Kernels, address, structs

_JOBS = structs(Path(__file__).with_suffix(".h"))


@functools.cache
def _doubles(matrix: Matrix) -> Any:
    return (ctypes.c_double * (len(matrix) * len(matrix[0])))(*itertools.chain(*matrix))


class CompiledMover:
    """Like ``Mover``, for volumes that have the piece's type, and are each dense."""

    def __init__(
        self, kernels: Kernels, fold: Fold, side: Side, piece: Array, bias: Array | None
    ) -> None:
        band, points = side.rows.kernel * side.width, len(side.matrix)
        steps = (band, points * band) if side.is_stacked else (side.channels * band, band)
        job = _JOBS["Piece"](fold.images, fold.tiles, side.channels, points, side.width, *steps)
        job.depth, job.rows, job.matrix = side.depth, side.rows, _doubles(side.matrix)
        self._job, self._piece, self._bias = job, address(piece), address(bias)
        self._load = kernels.bind("load_piece", piece.itemsize, job)
        self._store = kernels.bind("store_piece", piece.itemsize, job)

    def _aim(self, volumes: Array, band: int, tile: int) -> Any:
        job = self._job
        job.image_step, job.band, job.tile = volumes.strides[0] // volumes.itemsize, band, tile
        return address(volumes)

    def load(self, volumes: Array, band: int, tile: int) -> None:
        self._load(self._aim(volumes, band, tile), self._piece)

    def store(self, volumes: Array, band: int, tile: int) -> None:
        self._store(self._aim(volumes, band, tile), self._piece, self._bias)


def mix_filter(
    kernels: Kernels,
    matrix: Matrix,
    w: Array,
    points: Array,
    is_adjoint: bool = False,
    accumulate: bool = False,
) -> None:
    """Takes the filter's depth to the points or, as the adjoint, their gradient back."""
    pairs, taps, area = w.shape[0] * w.shape[1], w.shape[2], w.shape[3] * w.shape[4]
    steps, arrays = [(area, taps * area), (pairs * area, area)], [w, points]
    if is_adjoint:
        steps, arrays, matrix = steps[::-1], arrays[::-1], tuple(zip(*matrix, strict=True))
    shape = pairs, area, len(matrix[0]), len(matrix)
    job = _JOBS["Mix"](*shape, *steps[0], *steps[1], accumulate, _doubles(matrix))
    kernels.run("mix", job, *arrays)
