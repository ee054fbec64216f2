"""What an exchange should take. Pure formulas, with sizes in uncoded bytes."""

from __future__ import annotations

from typing import NamedTuple


class Link(NamedTuple):
    latency: float
    seconds_per_byte: float


class Coding(NamedTuple):
    ratio: float
    encode_seconds_per_byte: float
    decode_seconds_per_byte: float


def sent_bytes(size: float, ranks: int, ratio: float = 1.0) -> float:
    """By each rank, pairwise or in a ring: every slice but one, to be summed and to be shared."""
    return 2 * (ranks - 1) / ranks * size / ratio


def exchange_seconds(
    size: float, ranks: int, link: Link, coding: Coding, exchange: str, buckets: int
) -> float:
    """For a hierarchy, ``ranks`` counts hosts, and the work inside a host is left out."""
    wire = sent_bytes(size, ranks, coding.ratio) * link.seconds_per_byte
    # Each value is coded once. A rank decodes the others' parts of its slice, and every result.
    work = size * (
        coding.encode_seconds_per_byte + (2 - 1 / ranks) * coding.decode_seconds_per_byte
    )
    rounds = 2 * (ranks - 1) if exchange == "ring" else ranks
    # The shorter of the two hides behind the longer, except for one bucket's worth.
    return rounds * link.latency + max(wire, work) + min(wire, work) / buckets
