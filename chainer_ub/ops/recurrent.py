"""One direction of one recurrent layer: a product for all steps' inputs, and the time loop in C.

Rows are in time order: every sequence's first step, and then the second step of those that have
one. The longest sequence comes first.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy

from chainer_ub._arrays import Array
from chainer_ub.native.host import LINE_BYTES
from chainer_ub.native.kernels import Kernels, odd_lines, structs
from chainer_ub.ops import lstm
from chainer_ub.ops.base import Check, Pairs, made_up
from chainer_ub.ops.matmul import column_sums, matmul

_Recurrence = structs(Path(__file__).with_suffix(".h"))["Recurrence"]
_SMALLEST_PART = 2**18  # Multiplications in one step. Fewer do not pay for the threads meeting.


class Cell(NamedTuple):
    """A kind of cell. Its weights and biases are the gates' for the input, and then for h."""

    number: int
    """In recurrent.h."""
    states: int
    saved_slots: int
    recurrent_slots: tuple[int, ...]
    """The slot to which each gate's recurrent term is added. Its input's goes to its own."""

    @property
    def gates(self) -> int:
        return len(self.recurrent_slots)


LSTM, GRU = Cell(0, 2, 5, (0, 1, 2, 3)), Cell(1, 1, 4, (0, 1, 3))
TANH, RELU = Cell(2, 1, 1, (0,)), Cell(3, 1, 1, (0,))


def positions(batches: Sequence[int]) -> tuple[Array, Array]:
    """Each row's step and sequence, given how many sequences each step has."""
    step = numpy.repeat(numpy.arange(len(batches)), batches)
    return step, numpy.arange(len(step)) - (numpy.cumsum(batches) - batches)[step]


@functools.lru_cache(4)
def _schedule(batches: tuple[int, ...], is_reversed: bool) -> tuple[Array, Array, Array]:
    """The steps' rows as they run, each row's successor, and each sequence's first row.

    A sequence's last row is succeeded by a row of its own past the end.
    """
    step, sequence = positions(batches)
    starts, counts = numpy.cumsum([0, *batches]), numpy.array([*batches, 0])
    following = step + (-1 if is_reversed else 1)
    successors = numpy.where(sequence < counts[following], starts[following], len(step)) + sequence
    first = numpy.arange(batches[0])
    steps = numpy.stack([starts, counts], axis=1)[:-1]
    if is_reversed:
        steps, first = steps[::-1], first + starts[numpy.bincount(sequence) - 1]
    return steps.astype("int64", order="C"), successors.astype("int64"), first


def _aligned(rows: int, pitch: int, like: Array) -> Array:
    spare = numpy.empty(rows * pitch + LINE_BYTES // like.itemsize, like.dtype)
    start = -spare.ctypes.data % LINE_BYTES // like.itemsize
    return spare[start : start + rows * pitch].reshape(rows, pitch)


class Sweep:
    """A pass through the sequences. It is new, or has run forward and holds what backward needs.

    All arrays are dense and of one of the kernels' types.
    """

    def __init__(self, cell: Cell, batches: Sequence[int], is_reversed: bool) -> None:
        self.cell, self.batches, self.is_reversed = cell, tuple(batches), is_reversed

    def _slots(self, rows: int, count: int, like: Array) -> tuple[Array, list[Array]]:
        """Rows of so many slots, and each slot's units. The padding is zero."""
        units, line = like.shape[1], LINE_BYTES // like.itemsize
        padded = math.ceil(units / line) * line
        whole = _aligned(rows, odd_lines(count * padded, like.itemsize), like)
        slots = [whole[:, slot * padded :][:, :padded] for slot in range(count)]
        for slot in slots if units < padded else ():
            slot[:, units:] = 0
        return whole, [slot[:, :units] for slot in slots]

    def _state(self, values: Array | None, like: Array) -> tuple[Array, Array]:
        whole, (state,) = self._slots(self.batches[0], 1, like)
        state[...] = 0 if values is None else values
        return whole, state

    def _job(self, kernels: Kernels, w: Array, gradients_pitch: int) -> tuple[Any, Array]:
        """With room for the packed weights."""
        units, gates, line = len(w), self.cell.gates, LINE_BYTES // w.itemsize
        padded = math.ceil(units / line) * line
        work = gates * w.size * max(self.batches[len(self.batches) // 2], 8)
        parts = max(1, min(kernels.threads, padded // line, work // _SMALLEST_PART))
        pitches = self._gates.shape[1], gradients_pitch, self._h.shape[1]
        sizes = gates, units, padded, len(self.batches), parts
        return _Recurrence(self.cell.number, *sizes, *pitches), _aligned(gates * units, padded, w)

    def forward(
        self,
        kernels: Kernels,
        x: Array,
        states: Sequence[Array],
        ws: Sequence[Array],
        bs: Sequence[Array],
    ) -> list[Array]:
        """Every row's h, and then each sequence's last states."""
        cell, like, rows = self.cell, states[0], len(x)
        steps, successors, first = _schedule(self.batches, self.is_reversed)
        self._gates, slots = self._slots(rows, cell.saved_slots, like)
        for gate, slot in enumerate(cell.recurrent_slots):
            bias = bs[cell.gates + gate]
            if slot != gate:
                slots[slot][...], bias = bias, 0
            matmul(kernels, x, ws[gate].T, bs[gate] + bias, slots[gate])
        self._h, (h,) = self._slots(rows + len(like), 1, like)
        h[first] = states[0]
        whole_c, c = self._state(states[-1], like)
        y, us = numpy.empty((rows, like.shape[1]), x.dtype), ws[cell.gates :]
        job, packed = self._job(kernels, us[0], 0)
        arrays = self._gates, self._h, whole_c, y, packed, steps, successors
        kernels.run("recurrent", job, *arrays, *us, *[None] * (4 - len(us)))
        return [y, *(state.copy() for state in (h[rows:], c)[: cell.states])]

    def backward(
        self,
        kernels: Kernels,
        x: Array,
        ws: Sequence[Array],
        gradients: Sequence[Array | None],
        is_wanted: Sequence[bool],
    ) -> list[Array | None]:
        """From those of forward's results to those of its arrays, in their order, if wanted."""
        cell, us, (gy, *g_states) = self.cell, ws[self.cell.gates :], gradients
        steps, like = _schedule(self.batches, self.is_reversed)[0], us[0]
        whole, slots = self._slots(len(x), cell.recurrent_slots[-1] + 1, like)
        (whole_gh, gh), (whole_gc, gc) = (self._state(g_states[i], like) for i in (0, -1))
        job, packed = self._job(kernels, like, whole.shape[1])
        arrays = self._gates, whole, whole_gh, whole_gc, gy, packed, self._h, steps
        kernels.run("recurrent_gradient", job, *arrays, *us, *[None] * (4 - len(us)))

        gx = None
        for gate in range(cell.gates if is_wanted[0] else 0):
            gx = matmul(kernels, slots[gate], ws[gate], gx, gx)
        results = [gx, *(state.copy() for state in (gh, gc)[: cell.states])]
        order, h = [*range(cell.gates), *cell.recurrent_slots], self._h[: len(x), : len(like)]
        for index, slot in enumerate(order):
            source = x if index < cell.gates else h
            wanted = is_wanted[len(results)]
            results.append(matmul(kernels, slots[slot].T, source) if wanted else None)
        sums = [column_sums(kernels, slot) for slot in slots]
        return results + [sums[slot].copy() for slot in order]


def reference(
    cell: Cell, xs: Array, states: Sequence[Array], ws: Sequence[Array], bs: Sequence[Array]
) -> Array:
    """Every step's h, for sequences of one length."""
    h, c, ys = states[0], states[-1], []
    for x in xs:
        sources = [x] * cell.gates + [h] * cell.gates
        terms = [v @ w.T + b for v, w, b in zip(sources, ws, bs, strict=True)]
        sums = [terms[gate] + terms[cell.gates + gate] for gate in range(cell.gates)]
        if cell == LSTM:
            c, h = lstm.reference(c, sums[2], sums[0], sums[1], sums[3])
        elif cell == GRU:
            r, z = map(lstm.sigmoid, sums[:2])
            h = (1 - z) * numpy.tanh(terms[2] + r * terms[5]) + z * h
        else:
            h = numpy.tanh(sums[0]) if cell == TANH else numpy.maximum(sums[0], 0)
        ys.append(h)
    return numpy.concatenate(ys)


def _pairs(kernels: Kernels, xp: object) -> Pairs:
    pairs, xs = list(lstm.CHECK.pairs(kernels, xp)), made_up(3, 5, 19)
    for cell in LSTM, GRU, TANH, RELU:
        weights = made_up(2 * cell.gates, 19, 19) / 5, made_up(2 * cell.gates, 19)
        arrays = made_up(cell.states, 5, 19), *weights
        y = Sweep(cell, [5] * 3, False).forward(kernels, xs.reshape(15, 19), *arrays)[0]
        pairs.append((y, reference(cell, xs, *arrays)))
    return pairs


CHECK = Check("recurrent cells", _pairs)
