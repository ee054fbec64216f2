"""One tensor's part in an exchange: where its values come from, and where their mean goes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy

from chainer_ub._arrays import Array, module_of
from chainer_ub.codecs._codec import Codec
from chainer_ub.collectives._layout import Piece

_ADAGRAD_EPS = 1e-8


class Verbatim(Codec):
    """Exact values, in their own precision. A residual goes along, and is then zero."""

    error_feedback = False
    by_rows = False
    group_size = 16

    def _encode_into(self, x: Array, residual: Array | None, seed: int, out: Array) -> int:
        sent = out[: x.nbytes].view(x.dtype).reshape(x.shape)
        sent[...] = x
        if residual is not None:
            if residual is not x:
                sent += residual
            residual[...] = 0
        return x.nbytes

    def _decode_into(self, payload: Array, out: Array, scale: float, accumulate: bool) -> None:
        values = payload.view(out.dtype).reshape(out.shape)
        if accumulate:
            out += values if scale == 1 else values * scale
        else:
            module_of(out).multiply(values, scale, out=out)


VERBATIM = Verbatim()


def part(array: Array, piece: Piece) -> Array:
    return array.ravel()[piece.start : piece.stop].reshape(piece.shape)


class Operand:
    """Its arrays are contiguous. They may be supplied late, up to when its first bucket starts."""

    def __init__(self, codec: Codec, dtype: Any, residual: Array | None) -> None:
        self.codec, self.dtype, self.residual = codec, numpy.dtype(dtype), residual

    def take(self, piece: Piece) -> tuple[Array, Array | None]:
        """This rank's values, which the exchange may add to, and their residual."""
        raise NotImplementedError

    def complete(self, piece: Piece, total: Array, ranks: int) -> None:
        """The owner's turn, between summing and coding again."""

    def give(self, piece: Piece, payload: Array, ranks: int) -> None:
        raise NotImplementedError


class Gradient(Operand):
    """An array that is replaced by its mean.

    Attributes:
        unit: The loss scale. Codecs and residuals see the values without it.
        squares: AdaGrad's sums, if the owner applies it.
    """

    array: Array = None
    unit = 1.0
    squares: Array | None = None

    def take(self, piece: Piece) -> tuple[Array, Array | None]:
        values = part(self.array, piece).astype(self.dtype, copy=False)
        if self.unit != 1:
            values *= 1 / self.unit
        return values, None if self.residual is None else part(self.residual, piece)

    def complete(self, piece: Piece, total: Array, ranks: int) -> None:
        if self.squares is not None:
            xp, squares = module_of(total), part(self.squares, piece)
            added = squares + (total / ranks) ** 2
            squares[...] = xp.where(xp.isfinite(added), added, squares)
            total /= xp.sqrt(added) + _ADAGRAD_EPS

    def give(self, piece: Piece, payload: Array, ranks: int) -> None:
        target = part(self.array, piece)
        in_place = target.dtype == self.dtype
        out = target if in_place else module_of(target).empty(piece.shape, self.dtype)
        self.codec._decode_into(payload, out, self.unit / ranks, False)
        if not in_place:
            target[...] = out


class Update(Operand):
    """The residual holds all that this rank has not sent. The mean of what is sent is added up.

    Attributes:
        total: The float32 array that the mean is added to.
        fill: Adds this step's update to the residual, from a start to a stop, when that is due.
    """

    total: Array = None
    fill: Callable[[int, int], None] | None = None

    def take(self, piece: Piece) -> tuple[Array, Array]:
        if self.fill is not None:
            self.fill(piece.start, piece.stop)
        unsent = part(self.residual, piece)
        return unsent, unsent

    def give(self, piece: Piece, payload: Array, ranks: int) -> None:
        self.codec._decode_into(payload, part(self.total, piece), 1 / ranks, True)
