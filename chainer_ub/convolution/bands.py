"""Splitting an image by rows, for one that exceeds the limit on its own.

All bands of an image are the same smaller problem, with no padding above or below: rows outside
the image are zeros in the band's copy. An image of one row is split by columns instead. A volume's
algorithms copy it in pieces anyway, so they take the count of bands as ``Task.parts``.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from chainer_ub.convolution.problem import Array, Axis, Pass, Task, ceil_div


class Bands(NamedTuple):
    task: Task
    """The problem of one band."""
    tops: range
    """Each band's first output row that is its own."""
    halo: int
    """Output rows before those, which backward-data needs to complete its input rows."""


def _rows(task: Task) -> Axis:
    return task.problem.axes[task.problem.outer]


def _rows_to_cover(task: Task) -> range:
    rows = _rows(task)
    if task.kind is Pass.BACKWARD_DATA:  # Every input row is written, read by an output or not.
        return range(rows.pad // rows.stride, ceil_div(rows.size + rows.pad, rows.stride))
    return range(rows.out)


def band_counts(task: Task) -> list[int]:
    """2, 4, 8, ... until a band is one row."""
    p = task.problem
    rows = p.depth.out * p.rows.out if p.depth else len(_rows_to_cover(task))
    return [2 << power for power in range((rows - 1).bit_length())]


def split(task: Task, count: int) -> Bands:
    """At most ``count`` bands."""
    rows, covered = _rows(task), _rows_to_cover(task)
    height = ceil_div(len(covered), count)
    halo = (rows.span - 1) // rows.stride if task.kind is Pass.BACKWARD_DATA else 0
    out = height + halo
    band = rows._replace(size=max(rows.reach(out), out * rows.stride), out=out, pad=0)
    inner = task._replace(problem=task.problem.with_outer(band), staged=(True, False, True))
    return Bands(inner, covered[::height], halo)


def _overlap(image: Array, top: int, band: Array) -> tuple[slice, slice]:
    """The rows that an image and a band laid on it at ``top`` share, in each one's numbering."""
    first = max(top, 0)
    end = max(first, min(top + band.shape[2], image.shape[2]))
    return slice(first, end), slice(first - top, end - top)


def _load(band: Array, image: Array, top: int) -> None:
    in_image, in_band = _overlap(image, top, band)
    if in_band.stop - in_band.start < band.shape[2]:
        band.fill(0)
    band[:, :, in_band] = image[:, :, in_image]


def _store(image: Array, top: int, band: Array) -> None:
    in_image, in_band = _overlap(image, top, band)
    image[:, :, in_image] = band[:, :, in_band]


def each_band(
    task: Task, bands: Bands, x: Array, y: Array, band_x: Array, band_y: Array
) -> Iterator[None]:
    """Yields with each band loaded, and stores what the caller computed from it."""
    stride, pad = _rows(task).stride, _rows(task).pad
    if task.problem.outer:
        x, y, band_x, band_y = (each.swapaxes(2, 3) for each in (x, y, band_x, band_y))
    for top in bands.tops:
        if task.kind is not Pass.BACKWARD_DATA:
            _load(band_x, x, top * stride - pad)
        if task.kind is not Pass.FORWARD:
            _load(band_y, y, top - bands.halo)
        yield
        if task.kind is Pass.FORWARD:
            _store(y, top, band_y)
        elif task.kind is Pass.BACKWARD_DATA:
            complete = slice(bands.halo * stride, (bands.halo + bands.tops.step) * stride)
            _store(x, top * stride - pad, band_x[:, :, complete])
