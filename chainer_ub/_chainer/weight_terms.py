"""Looks at a gradient's term without computing it."""

from __future__ import annotations

import chainer

from chainer_ub._chainer.deferred import Deferred


def deferred_in(term: chainer.Variable) -> Deferred | None:
    """What stands for its array, while that is pending."""
    held = term._data
    return held if isinstance(held, Deferred) and held.is_pending else None
