"""Says in words which communicators a script has used, and with which codecs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from chainer_ub._chainer.wrapping import Wrappers
from chainer_ub._tables import format_bytes


def traffic(sent_bytes: float, raw_bytes: float) -> str:
    sent, raw = format_bytes(round(sent_bytes)), format_bytes(round(raw_bytes))
    return f"sent {sent}" if sent == raw else f"sent {sent} in place of {raw}"


def _name(codec: Any) -> str:
    from chainer_ub.collectives._operands import VERBATIM

    return "exact" if codec is VERBATIM else getattr(codec, "name", type(codec).__name__)


class Exchanges:
    """Holds the communicators that it was told of, and the codecs of their latest exchanges."""

    def __init__(self) -> None:
        self.communicators: list[Any] = []
        self._sizes: dict[int, int] = {}  # MPI may have ended by the time that they are needed.
        self._taken = 0, 0
        self._codecs: dict[int, set[Any]] = {}
        self._wrappers = Wrappers()

    def note(self, communicator: Any) -> None:
        if id(communicator) not in self._sizes:
            from chainer_ub.collectives._reducer import Reducer

            self.communicators.append(communicator)
            self.take_bytes()
            self._sizes[id(communicator)] = communicator.size
            self._wrappers.wrap(Reducer, "exchange", self._exchange)

    def take_bytes(self) -> tuple[int, int]:
        """Those sent since the last call or note, and what they would have been uncoded."""
        stats = [each.stats for each in self.communicators if hasattr(each, "stats")]
        sent, raw = self._taken
        self._taken = sum(each.sent_bytes for each in stats), sum(each.raw_bytes for each in stats)
        return self._taken[0] - sent, self._taken[1] - raw

    def close(self) -> None:
        self._wrappers.close()

    def _exchange(
        self,
        proceed: Callable[..., Any],
        reducer: Any,
        tensors: Any,
        operands: Sequence[Any],
        counts: bool = True,
    ) -> Any:
        if counts:
            self._codecs[id(reducer.group)] = {operand.codec for operand in operands}
        return proceed(reducer, tensors, operands, counts)

    def describe(self, communicator: Any) -> str:
        """What was asked for, and what ran where that differs, as under ``auto``."""
        size = self._sizes[id(communicator)]
        ranks = f"{size} rank{'s' * (size > 1)}"
        if not hasattr(communicator, "stats"):
            return f"ChainerMN's own {type(communicator).__name__} on {ranks}"
        codec = communicator._options.codec
        asked = "auto" if codec is None else _name(codec)
        used = {_name(each) for each in self._codecs.get(id(communicator._group), ())} or {asked}
        coded = " and ".join(sorted(used - {"exact"})) or "exact"  # Small tensors always go exact.
        return f"{asked if coded == asked else f'{asked}, last as {coded},'} on {ranks}"
