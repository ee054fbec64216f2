"""Who sends what to whom. A bucket has a slice for each rank, and that rank owns it.

All three exchanges are one scheme. A slice is summed exactly onto one delegate in each host,
travels coded to its owner, directly or round a ring, and is coded once more. Those bytes go round
the ring of hosts unchanged, so all ranks decode the same. Without a hierarchy each rank is a host.
"""

from __future__ import annotations

import enum
import functools
from collections import defaultdict
from typing import NamedTuple

EXCHANGES = "pairwise", "ring", "hierarchical"
Hosts = tuple[tuple[int, ...], ...]


class Cargo(enum.Enum):
    EXACT_PART = enum.auto()
    CODED_PART = enum.auto()
    RESULT = enum.auto()


class Hop(NamedTuple):
    peer: int
    owner: int


class Round(NamedTuple):
    cargo: Cargo
    sends: list[Hop]
    receives: list[Hop]


@functools.lru_cache(maxsize=64)
def route(rank: int, hosts: Hosts, exchange: str) -> list[Round]:
    """This rank's rounds. Between two ranks, both ends list their messages in the same order."""
    if exchange != "hierarchical":
        hosts = tuple((each,) for each in range(sum(map(len, hosts))))
    count = len(hosts)
    home = next(index for index, members in enumerate(hosts) if rank in members)
    others = [member for member in hosts[home] if member != rank]
    sends: dict[tuple[Cargo, int], list[Hop]] = defaultdict(list)
    receives: dict[tuple[Cargo, int], list[Hop]] = defaultdict(list)

    def hop(host: int, seat: int, owner: int) -> Hop:
        members = hosts[host % count]
        return Hop(members[seat % len(members)], owner)

    for ahead in range(count):  # The next host first, so that no owner hears from all at once.
        behind = -ahead % count
        for seat, owner in enumerate(hosts[(home + ahead) % count]):
            delegate = hop(home, seat, owner)
            before, after = hop(home - 1, seat, owner), hop(home + 1, seat, owner)
            if delegate.peer != rank:
                sends[Cargo.EXACT_PART, 0].append(delegate)
                receives[Cargo.RESULT, count].append(delegate)
                continue
            receives[Cargo.EXACT_PART, 0] += [Hop(other, owner) for other in others]
            sends[Cargo.RESULT, count] += [Hop(other, owner) for other in others]
            if exchange == "ring":
                if behind:
                    sends[Cargo.CODED_PART, behind].append(after)
                if behind != 1 and count > 1:
                    receives[Cargo.CODED_PART, (behind - 1) % count].append(before)
            elif behind:
                sends[Cargo.CODED_PART, 0].append(Hop(owner, owner))
            else:
                receives[Cargo.CODED_PART, 0] += [
                    hop(home - s, seat, owner) for s in range(1, count)
                ]
            if behind < count - 1:
                sends[Cargo.RESULT, behind].append(after)
            if behind:
                receives[Cargo.RESULT, behind - 1].append(before)

    def by_pair(hops: list[Hop]) -> list[Hop]:
        first = {each.peer: index for index, each in reversed(list(enumerate(hops)))}
        return sorted(hops, key=lambda each: (first[each.peer], each.owner))

    steps = sorted({*sends, *receives}, key=lambda step: (step[0].value, step[1]))
    rounds = [Round(step[0], by_pair(sends[step]), by_pair(receives[step])) for step in steps]
    return [each for each in rounds if each.sends or each.receives]


@functools.lru_cache(maxsize=64)
def ranks_summed(rank: int, hosts: Hosts, exchange: str) -> list[int]:
    """For each owner's slice, how many ranks' values are in it when this rank codes it."""
    size = sum(map(len, hosts))
    if exchange == "ring":
        return [(rank - owner - 1) % size + 1 for owner in range(size)]
    summed = [1] * size
    for each in route(rank, hosts, exchange):
        for hop in each.receives if each.cargo is Cargo.EXACT_PART else ():
            summed[hop.owner] += 1
    summed[rank] = size
    return summed
