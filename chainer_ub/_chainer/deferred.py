"""A variable's array that is computed only if something reads it."""

from __future__ import annotations

from typing import Any

import chainer

from chainer_ub._arrays import Array, Shape


class Deferred:
    """Stands for the one-item list in which a ``Variable`` keeps its array.

    It is pending until the array is first read or set. While it is, a node that it ``serves`` is
    given this object in place of the array. Only ``quick.apply`` takes one from a ``forward``.
    """

    def __init__(self, shape: Shape, dtype: Any) -> None:
        self.shape, self.dtype, self.ndim = shape, dtype, len(shape)
        self.is_pending = True
        self._array: Array = None

    def compute(self) -> Array:
        raise NotImplementedError

    def serves(self, node: chainer.FunctionNode) -> bool:
        """It may change the node's class."""
        return False

    def __getitem__(self, index: int) -> Array:
        if self.is_pending:
            self[index] = self.compute()
        return self._array

    def __setitem__(self, index: int, array: Array) -> None:
        self._array, self.is_pending = array, False


def deferred_in(variable: chainer.Variable) -> Deferred | None:
    """What stands for its array, while that is pending."""
    held = variable._data
    return held if type(held) is not list and held.is_pending else None
