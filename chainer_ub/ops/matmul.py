"""Matrix products of arrays with any strides, batched and broadcast as in ``numpy.matmul``."""

from __future__ import annotations

import functools
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy

from chainer_ub._arrays import Array, Shape
from chainer_ub.native.errors import Refusal
from chainer_ub.native.kernels import TASKS_PER_THREAD, Kernels, parts_for, structs
from chainer_ub.ops.base import Check, Pairs, made_up
from chainer_ub.ops.products import product

_JOBS = structs(Path(__file__).with_suffix(".h"))
_TILE_ROWS = 6
_BATCH_AXES = 3
_Layout = tuple[Shape, Shape]  # An array's shape and strides.
_MOST_DOTTED = 4  # With more rows, it pays to transpose B.
_MOST_FLIPPED_VECTORS = 4  # With more rows, transposing B is a small part of the time.
_MOST_KEPT_BYTES = 2**17
_LONG_SIDE = 512


class _Sizes(NamedTuple):
    """For the smallest caches that come with a vector width."""

    tile_vectors: int
    near_bytes: int
    """Of a block of B that stays in the first cache level."""
    far_bytes: int
    """Of one that stays in the second."""


_WIDE, _NARROW = _Sizes(4, 2**15, 3 * 2**17), _Sizes(2, 2**14, 2**17)


def _steps(layout: _Layout, ndim: int, itemsize: int) -> list[int]:
    """In elements, and zero along the axes that are broadcast."""
    steps = [stride // itemsize if size > 1 else 0 for size, stride in zip(*layout, strict=True)]
    return [0] * (ndim - len(steps)) + steps


def _merged(axes: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Each axis is its size, and then each operand's step."""
    kept: list[tuple[int, ...]] = []
    for size, *steps in axes:
        if kept and list(kept[-1][1:]) == [size * step for step in steps]:
            size *= kept.pop()[0]
        if size > 1:
            kept.append((size, *steps))
    return kept


class _Blocks(NamedTuple):
    """The fields of ``Matmul`` in matmul.h that say how one thread goes through its part."""

    block_m: int
    block_n: int
    block_k: int
    packs_a: bool = False
    packs_b: bool = False
    fetches_a: bool = False
    fetches_b: bool = False
    takes_dots: bool = False
    flips: bool = False


def _evenly(total: int, most: int, unit: int) -> int:
    """The size, in whole units, of the fewest equal blocks."""
    return math.ceil(total / math.ceil(total / max(unit, most - most % unit)) / unit) * unit


def _blocks(vector_bytes: int, itemsize: int, shape: Shape, a: Shape, b: Shape) -> _Blocks:
    """``a`` and ``b`` are the steps from row to row and from column to column."""
    (m, n, k), lanes = shape, vector_bytes // itemsize
    sizes = _WIDE if vector_bytes == 64 else _NARROW
    tile = sizes.tile_vectors * lanes
    if a[1] == b[0] == 1 and min(m, n) <= _MOST_DOTTED and k >= 2 * lanes:
        return _Blocks(m, n, k, takes_dots=True)
    if m <= _TILE_ROWS and b[1] == 1:  # B is used once, so a few of its rows stream past.
        return _Blocks(m, _evenly(n, 16 * tile, tile), min(k, 8 * max(m, 2)), fetches_b=m > 2)
    padded = math.ceil(m / lanes) * lanes
    fills_vectors = 2 * lanes <= padded <= min(1.125 * m, _MOST_FLIPPED_VECTORS * lanes)
    if b[0] == 1 != b[1] and fills_vectors and n >= 2 * m and k >= 8 * padded:
        depth = min(1024, sizes.far_bytes // (padded * itemsize))
        return _Blocks(m, n, _evenly(k, depth, lanes), flips=True)
    # A's values for one tile lie in a cache line each, and far apart those share few cache sets.
    packs_a = a[0] == 1 and k * abs(a[1]) * itemsize > 2**16 and n > tile
    packs_b = b[1] != 1 or abs(b[0]) > tile
    depth = sizes.near_bytes // (tile * itemsize)
    if m * depth * itemsize <= _MOST_KEPT_BYTES:  # A stays in the cache, and B passes through.
        depth = min(k, _evenly(k, depth, lanes))
        columns = _evenly(n, sizes.near_bytes // (depth * itemsize), tile)
        return _Blocks(m, columns, depth, packs_a, packs_b, fetches_b=True)
    depth = min(k, _evenly(k, 128 if packs_a else 256, lanes))
    columns = _evenly(n, sizes.far_bytes // (depth * itemsize), tile)
    return _Blocks(8 * _TILE_ROWS, columns, depth, packs_a, packs_b, fetches_a=True)


def _parts(m: int, n: int, parts: int) -> tuple[int, int]:
    """Each cut down the rows packs B again, and each cut across reads A again."""
    down = min(
        (down for down in range(1, parts + 1) if parts % down == 0),
        key=lambda down: 2 * n * down + m * (parts // down),
    )
    return down, parts // down


def _shares(m: int, n: int, matrices: int, threads: int) -> tuple[int, int]:
    """Where more cuts cost nothing, a thread that is held up leaves its parts to the others."""
    down, across = _parts(m, n, parts_for(matrices, threads))
    while threads > 1 and matrices * down * across < TASKS_PER_THREAD * threads:
        if n // across >= 2 * _LONG_SIDE:
            across *= 2
        elif m // down >= 2 * _LONG_SIDE:
            down *= 2
        else:
            break
    return down, across


@functools.lru_cache(4096)
def _plan(kernels: Kernels, itemsize: int, *layouts: _Layout) -> Any:
    """The job for these layouts of A, B, C and the addend."""
    shape, (m, k) = layouts[2][0], layouts[0][0][-2:]
    if k != layouts[1][0][-2] or not k or 0 in shape:
        raise Refusal("the matrices are empty, or do not fit each other")
    steps = [_steps(layout, len(shape), itemsize) for layout in layouts]
    n, rows = shape[-1], [steps[0][-2], 0, steps[2][-2], steps[3][-2]]
    batch = _merged(list(zip(shape[:-2], *steps, strict=False)))
    if batch and len(folded := _merged([batch[-1], (m, *rows)])) == 1 and not folded[0][2]:
        (m, *rows), batch = folded[0], batch[:-1]  # These matrices share their B.
    if len(batch) > _BATCH_AXES:
        raise Refusal(f"the batch has more than {_BATCH_AXES} separate axes")
    sizes, *batch_steps = zip(*[(1, 0, 0, 0, 0)] * (_BATCH_AXES - len(batch)), *batch, strict=True)
    a, b = (rows[0], steps[0][-1]), (steps[1][-2], steps[1][-1] if n > 1 else 1)
    vectors = math.ceil(n / (lanes := kernels.vector_bytes // itemsize))
    down, across = map(min, _shares(m, n, math.prod(sizes), kernels.threads), (m, vectors))
    part = math.ceil(m / down), min(n, math.ceil(vectors / across) * lanes), k
    blocks = _blocks(kernels.vector_bytes, itemsize, part, a, b)
    operands = zip((a, b, (rows[2], 1), (rows[3], 1)), batch_steps, strict=True)
    return _JOBS["Matmul"](m, n, k, *sizes, down, across, *blocks, *[x + y for x, y in operands])


def _suits_blas(a: Array, b: Array) -> bool:
    """Where we have only the baseline, BLAS may have wider vectors."""
    is_large = a.ndim == b.ndim == 2 and min(*a.shape, *b.shape) >= 32
    return is_large and a.flags.forc and b.flags.forc


def matmul(
    kernels: Kernels, a: Array, b: Array, addend: Array | None = None, out: Array | None = None
) -> Array:
    """``a @ b + addend``, of aligned arrays of one of the kernels' types.

    ``out`` and the addend, which may be the same array, must have adjacent columns.
    """
    if kernels.isa == "baseline" and out is None and _suits_blas(a, b):
        out = product(kernels, a, b)
        return out if addend is None else numpy.add(out, addend, out=out)
    if out is None:
        if (batch := a.shape[:-2]) != b.shape[:-2]:
            try:
                batch = numpy.broadcast_shapes(batch, b.shape[:-2])
            except ValueError:
                raise Refusal("the batches do not fit each other") from None
        out = numpy.empty((*batch, a.shape[-2], b.shape[-1]), a.dtype)
    added = ((), ()) if addend is None else (addend.shape, addend.strides)
    layouts = (a.shape, a.strides), (b.shape, b.strides), (out.shape, out.strides), added
    kernels.run("matmul", _plan(kernels, a.itemsize, *layouts), a, b, out, addend)
    return out


def column_sums(kernels: Kernels, matrix: Array) -> Array:
    if matrix.size < 2**15:
        return numpy.add.reduce(matrix)
    sums = numpy.empty(matrix.shape[1], matrix.dtype)
    matmul(kernels, numpy.ones((1, len(matrix)), matrix.dtype), matrix, out=sums[None])
    return sums


def _pairs(kernels: Kernels, xp: object) -> Pairs:
    a, b, bias = made_up(2, 9, 40), made_up(2, 70, 40).swapaxes(1, 2), made_up(70)
    return [(matmul(kernels, x, b, bias), x @ b + bias) for x in (a, a[:, :2])]


CHECK = Check("matrix products", _pairs)
