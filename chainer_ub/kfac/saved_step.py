"""Tells which kind of step a snapshot was made with, without importing the rest of K-FAC."""

from __future__ import annotations

from typing import Any

from chainer_ub._chainer import snapshots

FORMAT = 2


def find(deserializer: Any) -> str | None:
    """``adaptive``, ``natural`` or ``borrowed``. None for another optimizer's snapshot."""
    try:
        header = snapshots.load(deserializer["kfac"], "header", FORMAT, partial=True)
    except ValueError:  # As HDF5 says of a missing group. Loading itself reports any damage.
        return None
    if header is None:
        return None
    if not header["numbers"].get("has_own_rules", True):
        return "borrowed"
    return "adaptive" if header["numbers"].get("lengths") else "natural"
