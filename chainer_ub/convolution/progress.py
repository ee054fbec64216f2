"""Tells the user why the first step is slow."""

from __future__ import annotations

import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def announce(subject: str, show: bool) -> Iterator[None]:
    """On a terminal, a line that lasts as long as the work; in a log, a line when it is done."""
    stream, line = sys.stderr, f"chainer_ub: tuning {subject}"
    if not show or stream is None:
        yield
    elif stream.isatty():
        print(line[: shutil.get_terminal_size().columns - 1], end="\r", file=stream, flush=True)
        try:
            yield
        finally:
            print("\x1b[K", end="", file=stream, flush=True)
    else:
        start = time.perf_counter()
        yield
        stream.write(f"{line} took {time.perf_counter() - start:.2f} s\n")
