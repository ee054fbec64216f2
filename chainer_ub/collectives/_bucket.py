"""One bucket's way through the rounds of an exchange.

A message is one slice: the length of each piece's payload as uint32, then the payloads, each part
padded to 8 bytes. A rank that has failed goes on with empty messages, so that nobody waits for it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy
from mpi4py import MPI

from chainer_ub.codecs._arrays import Array, to_host
from chainer_ub.codecs._codec import Codec
from chainer_ub.collectives._layout import Bucket, Piece
from chainer_ub.collectives._operands import VERBATIM, Operand
from chainer_ub.collectives._routes import Cargo, Round

if TYPE_CHECKING:
    from chainer_ub.collectives._pipeline import Exchange

_TAGS = 32768  # What every MPI has.


def padded(size: int) -> int:
    return -(-size // 8) * 8


class BucketRun:
    def __init__(self, exchange: Exchange, bucket: Bucket, number: int) -> None:
        self._exchange, self._bucket, self._tag = exchange, bucket, number % _TAGS
        self._transport, self._ranks = exchange.transport, exchange.group.size
        self._sums: dict[Piece, tuple[Array, Array | None]] = {}
        self._results: dict[int, Array] = {}
        self._buffers: list[Array] = []

    def steps(self, rounds: Sequence[Round]) -> Iterator[bool]:
        """Yields whenever it could wait: whether it has worked since it last yielded."""
        rank, sending, to_decode = self._exchange.group.rank, [], []
        for each in [*rounds, Round(Cargo.RESULT, [], [])]:
            if each.cargo is Cargo.RESULT and rank not in self._results:
                self._results[rank] = self._message(rank, Cargo.RESULT)
                to_decode.append(rank)
            sends = [hop for hop in each.sends if self._bucket[hop.owner]]
            receives = [hop for hop in each.receives if self._bucket[hop.owner]]
            outgoing, arrival = self._transport.post(
                [(hop.peer, self._outgoing(hop.owner, each.cargo)) for hop in sends],
                [(hop.peer, self._room(hop.owner, each.cargo)) for hop in receives],
                self._tag,
            )
            sending += outgoing
            while to_decode:  # After posting, so that the bytes travel meanwhile.
                owner = to_decode.pop()
                self._attempt(self._give, owner, self._results[owner])
            worked = True
            while (messages := arrival()) is None:
                yield worked
                worked = False
            for hop, message in zip(receives, messages, strict=True):
                self._exchange.failed |= len(message) == 0
                if each.cargo is Cargo.RESULT:
                    self._results[hop.owner] = message
                    to_decode.append(hop.owner)
                else:
                    self._attempt(self._add, hop.owner, message, each.cargo)
        while not MPI.Request.Testall(sending):
            yield False
        self._transport.give_back(self._buffers)

    def _attempt(self, work: Callable[..., Any], owner: int, *arguments: Any) -> Any:
        if self._exchange.failed or not self._bucket[owner]:
            return None
        try:
            return work(owner, *arguments)
        except Exception as error:
            self._exchange.fail(error)

    def _parts(self, owner: int, cargo: Cargo) -> Iterator[tuple[Piece, Operand, Codec]]:
        for piece in self._bucket[owner]:
            operand = self._exchange.operands[piece.tensor]
            yield piece, operand, VERBATIM if cargo is Cargo.EXACT_PART else operand.codec

    def _header_bytes(self, owner: int) -> int:
        return padded(4 * len(self._bucket[owner]))

    def _room(self, owner: int, cargo: Cargo) -> Array:
        size = self._header_bytes(owner)
        for piece, operand, codec in self._parts(owner, cargo):
            exact = piece.size * operand.dtype.itemsize
            size += padded(exact if codec is VERBATIM else codec.max_bytes(piece.shape))
        self._buffers.append(self._transport.borrow(size))
        return self._buffers[-1][:size]

    def _sum(self, piece: Piece, operand: Operand) -> tuple[Array, Array | None]:
        if piece not in self._sums:
            self._sums[piece] = operand.take(piece)
        return self._sums[piece]

    def _outgoing(self, owner: int, cargo: Cargo) -> Array:
        message = self._results[owner] if cargo is Cargo.RESULT else self._message(owner, cargo)
        stats = self._exchange.stats
        stats.sent_bytes += len(message)
        for piece, operand, _ in self._parts(owner, cargo):
            stats.raw_bytes += piece.size * operand.dtype.itemsize
        return message

    def _message(self, owner: int, cargo: Cargo) -> Array:
        message = self._attempt(self._encode, owner, cargo)
        return self._transport.xp.empty(0, "uint8") if message is None else message

    def _encode(self, owner: int, cargo: Cargo) -> Array:
        room, lengths = self._room(owner, cargo), []
        at = self._header_bytes(owner)
        for piece, operand, codec in self._parts(owner, cargo):
            values, residual = self._sum(piece, operand)
            del self._sums[piece]
            if cargo is Cargo.RESULT:
                operand.complete(piece, values, self._ranks)
            seed = hash((self._exchange.seed, piece.tensor, piece.start)) % 2**32
            lengths.append(codec._encode_into(values, residual, seed, room[at:]))
            at += padded(lengths[-1])
        table = numpy.array(lengths, "uint32").view("uint8")
        room[: len(table)] = self._transport.xp.asarray(table)
        return room[:at]

    def _payloads(self, owner: int, message: Array) -> Iterator[Array]:
        count, at = len(self._bucket[owner]), self._header_bytes(owner)
        for length in to_host(message[: 4 * count]).view("uint32").tolist():
            yield message[at : at + length]
            at += padded(length)

    def _add(self, owner: int, message: Array, cargo: Cargo) -> None:
        payloads = self._payloads(owner, message)
        for (piece, operand, codec), payload in zip(
            self._parts(owner, cargo), payloads, strict=True
        ):
            codec._decode_into(payload, self._sum(piece, operand)[0], 1, True)

    def _give(self, owner: int, message: Array) -> None:
        for piece, payload in zip(self._bucket[owner], self._payloads(owner, message), strict=True):
            self._exchange.operands[piece.tensor].give(piece, payload, self._ranks)
