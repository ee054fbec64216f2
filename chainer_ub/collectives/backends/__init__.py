"""What an exchange needs of a library that carries messages. Each library has one file here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from chainer_ub._arrays import Array

Done = Callable[[], object]
"""Says at once whether some work has ended. Until then it keeps that work's arrays alive."""
Addressed = Sequence[tuple[int, Array]]
"""Bytes, each with the rank that they go to or come from."""


class Transfer(NamedTuple):
    """One round of messages under way. Call ``received`` once, when ``has_arrived`` is true."""

    has_arrived: Done
    received: Callable[[], list[Any]]
    is_sent: Done


class Backend(Protocol):
    """One channel among some ranks, for contiguous NumPy arrays. No call waits for its messages.

    Attributes:
        job_ranks: Each rank's number in the whole job, by which reports name it.
        threads_allowed: Whether several threads may make calls at once.
        bell: Optional. A ``Bell`` that it rings when calls end, so that they need no polling.
    """

    rank: int
    size: int
    host: str
    job_ranks: Sequence[int]
    threads_allowed: bool

    def duplicate(self) -> Backend:
        """A collective that may wait. The new channel's messages never meet this one's."""

    def free(self) -> None:
        """Ends a duplicate."""

    def maximum(self, numbers: Array) -> Done:
        """A collective. Each float64 number becomes its maximum over the ranks."""

    def gather(self, mine: Array, table: Array, one_by_one: bool = False) -> Done:
        """A collective. ``one_by_one`` asks for each row as its rank arrives, if that can be."""

    def broadcast(self, data: Array, root: int) -> Done:
        """A collective, in place."""

    def swap(self, sends: Addressed, rooms: Addressed, tag: int) -> Transfer:
        """Messages keep their order for each peer and tag. It receives each room's filled part.

        A message may be short or empty. A library that must know that sends the length ahead.
        """

    def tell(self, rank: int, note: object) -> None:
        """Sends a small value that the rank does not expect."""

    def notes(self) -> list[tuple[int, Any]]:
        """What ranks have told this one since the last call."""

    def abort(self, status: int) -> None:
        """Ends every process of the job, or else makes their calls raise and returns."""
