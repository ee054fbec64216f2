"""A ledger's totals as tables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from chainer_ub._tables import aligned
from chainer_ub.tools._profile.ledger import Ledger, Row, Totals
from chainer_ub.tools._profile.watch import BACKWARD, FORWARD

OTHER = "other"
_LONGEST = 12


def parts_of(totals: Totals) -> dict[str, float]:
    """The seconds of each part in one step, the longest first."""
    seconds: dict[str, float] = defaultdict(float)
    for row, each in totals.seconds.items():
        seconds[row.part] += each
    seconds[OTHER] = max(0.0, totals.elapsed - sum(seconds.values()))
    ranked = sorted(seconds, key=seconds.__getitem__, reverse=True)
    return {part: seconds[part] / (totals.steps or 1) for part in ranked}


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:9.3f}"


def _passes(totals: Totals, key: Callable[[Row], Hashable]) -> list[tuple[Any, list[float]]]:
    """Each key's forward calls, forward seconds and backward seconds in a step, longest first."""
    sums: dict[Hashable, list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
    steps = totals.steps or 1
    for row, seconds in totals.seconds.items():
        if row.part in (FORWARD, BACKWARD):
            entry = sums[key(row)]
            entry[0] += totals.calls[row] / steps if row.part == FORWARD and row.function else 0
            entry[1 if row.part == FORWARD else 2] += seconds / steps
    return sorted(sums.items(), key=lambda item: -sum(item[1][1:]))


def _table(head: Sequence[str], rows: list[tuple[Any, list[float]]], step: float) -> list[str]:
    """A row's key is its name and its remark. The short ones share a row, so nothing is lost."""
    if len(rest := rows[_LONGEST:]) > 1:
        sums = [sum(column) for column in zip(*(numbers for _, numbers in rest), strict=True)]
        rows = [*rows[:_LONGEST], ((f"({len(rest)} more)", ""), sums)]
    lines = [[head[0], "calls", "  forward", " backward", " share", head[1]]]
    for (name, remark), (calls, *seconds) in rows:
        count, share = f"{calls:5.0f}" if calls else "", f"{sum(seconds) / step:6.1%}"
        lines.append([name, count, *map(_milliseconds, seconds), share, remark])
    return [*aligned(lines), ""]


def _function(row: Row) -> tuple[str, str]:
    if not row.function:
        return "(between functions)", ""
    return row.function, f"no: {row.reason}" if row.reason else "yes"


def _headline(ledger: Ledger) -> str:
    totals = ledger.counted()
    each = f"{totals.elapsed / (totals.steps or 1) * 1e3:.3f} ms"
    if not totals.steps:
        return f"No optimizer took a step, so this is the whole block: {each}."
    if not ledger.later.steps:
        return f"One step of {each}, with all that only a first step does."
    between = f", and {ledger.between:.2f} s between steps" if ledger.between > 0.005 else ""
    steps = f"{totals.steps} step{'s' * (totals.steps > 1)}"
    return f"{steps} of {each}. Left out: {ledger.first.elapsed:.2f} s for the first{between}."


def lines(ledger: Ledger) -> Iterator[str]:
    totals = ledger.counted()
    parts, step = parts_of(totals), totals.elapsed / (totals.steps or 1)
    yield from (_headline(ledger), "")
    rows = [[name, _milliseconds(each), f"{each / step:6.1%}"] for name, each in parts.items()]
    yield from (*aligned([["part", "       ms", " share"], *rows]), "")
    if not (functions := _passes(totals, _function)):
        return
    yield from _table(("function", "ours"), functions, step)
    yield from _table(("link", ""), _passes(totals, lambda r: (r.link or "(none)", "")), step)
    for (name, remark), (_, *seconds) in functions:
        if remark.startswith("no: "):
            share = f"{sum(seconds) / step:.1%} of the time"
            yield f"The slowest function that is not ours is {name}, with {share}{remark[2:]}."
            break
