"""Spans as a file in Chrome's trace format, which Perfetto opens.

Each rank adds its own to the one file, under a lock. So no rank ever waits for another.
"""

from __future__ import annotations

import fcntl
import json
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from chainer_ub.tools._profile.ledger import Span


def start(path: Path) -> None:
    """Empties the file."""
    path.write_bytes(b"")


def _event(span: Span, rank: int, epoch: float) -> dict[str, Any]:
    # Rounded alike, a span still ends inside the one that encloses it.
    row, start, end = span.row, round((epoch + span.start) * 1e6), round((epoch + span.end) * 1e6)
    details = {name: value for name, value in row._asdict().items() if value}
    name = row.function or row.link or row.part
    place = {"pid": rank + 1, "tid": rank + 1, "ts": start, "dur": end - start}
    return {"name": name, "cat": row.part, "ph": "X", **place, "args": details}


def add(path: Path, rank: int, spans: Sequence[Span]) -> None:
    """The file is a whole JSON list after every rank's turn."""
    epoch, name = time.time() - time.perf_counter(), {"name": f"rank {rank}"}
    events = [{"name": "process_name", "ph": "M", "pid": rank + 1, "args": name}]
    # Of two that begin together, a viewer takes the first for the outer one.
    ordered = sorted(spans, key=lambda span: (span.start, -span.end))
    events += [_event(span, rank, epoch) for span in ordered]
    text = json.dumps(events, separators=(",", ":")).encode()
    with path.open("ab") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        if size := os.fstat(file.fileno()).st_size:
            file.truncate(size - len("]"))
            text = b"," + text.removeprefix(b"[")
        file.write(text)
        file.flush()
