"""Look-ahead: a rank trains at the shared weights plus its own unsent update.

Between updates a parameter's array is the shared one. The local weights take its place inside
``update``. A training forward outside ``update`` gets them through a node in the graph.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import chainer
from chainer.functions.util.forget import Forget

from chainer_ub.codecs._arrays import Array, module_of
from chainer_ub.collectives._inputs import is_plain
from chainer_ub.collectives._operands import Update
from chainer_ub.collectives._reducer import Reducer, Tensor, device_of
from chainer_ub.communicators._blockwise import redirect


class _Substitute(chainer.FunctionNode):
    def __init__(self, array: Array) -> None:
        self._array = array

    def forward(self, inputs: Any) -> tuple[Array]:
        return (self._array,)

    def backward(self, indexes: Any, gradients: Any) -> Any:
        return gradients


class _ThisThread(threading.local):
    forgetting = False  # F.forget runs its part of a training forward without backprop.


_this_thread = _ThisThread()
_by_parameter: weakref.WeakValueDictionary[int, LocalWeights] = weakref.WeakValueDictionary()


@functools.cache
def _intercept() -> None:
    """Below every link and function, so that no way of using a parameter is missed."""
    original, config = chainer.FunctionNode.apply, chainer.config

    @functools.wraps(original)
    def apply(node: chainer.FunctionNode, inputs: Sequence[Any]) -> Any:
        outer = _this_thread.forgetting
        if not ((config.enable_backprop or outer) and config.train and _by_parameter):
            return original(node, inputs)
        inputs = list(inputs)
        for index, each in enumerate(inputs):
            weights = _by_parameter.get(id(each))
            if weights is not None and not weights.shown and weights.is_ahead():
                (inputs[index],) = original(_Substitute(weights.for_forward()), (each,))
                weights.last_use = weakref.ref(inputs[index].node)
        _this_thread.forgetting = outer or isinstance(node, Forget)
        try:
            return original(node, tuple(inputs))
        finally:
            _this_thread.forgetting = outer

    chainer.FunctionNode.apply = apply


class LocalWeights:
    """One parameter. The reducer's residual is the unsent update, and the truth about it.

    The local array is only worked out from that, so users may change the shared weights freely.
    """

    def __init__(self, reducer: Reducer, name: str, param: chainer.Parameter) -> None:
        self._reducer, self.name, self.param = reducer, name, param
        self.rule = param.update_rule
        self.array: Array = None
        self.fresh = False
        self.pinned = False  # The residual is in use by an exchange in the background.
        self.last_use: Any = lambda: None
        # Where the residual is that of a sum over many ranks: (start, stop, how many). Only a
        # rank's share of it is looked ahead to, since the whole would lead this rank far astray.
        self.sums: Sequence[Sequence[int]] = ()
        self._shared: Array = None
        self._direct = False
        _by_parameter[id(param)] = self
        _intercept()

    @property
    def shown(self) -> bool:
        return self._shared is not None

    def is_ahead(self) -> bool:
        """Not if the parameter is frozen, or another optimizer has taken it over."""
        ours = self.rule is not None and self.rule is self.param.update_rule
        return ours and self.param.array is not None and bool(self.rule.enabled)

    def _unsent(self) -> Array:
        self._reducer.device = device_of([self.param.array])
        return self._reducer.residual(Tensor.of(self.name, self.param.array))

    def _point_ahead(self, shared: Array, out: Array) -> Array:
        unsent = self._unsent()
        module_of(out).add(shared, unsent, out=out, casting="same_kind")
        flat, unsent = (shared.reshape(-1), unsent.reshape(-1))
        for start, stop, ranks in self.sums:
            out.reshape(-1)[start:stop] = flat[start:stop] + unsent[start:stop] / ranks
        return out

    def _refresh(self) -> None:
        shared = self.param.array
        xp = module_of(shared)
        if self.array is not None and module_of(self.array) is not xp:
            self.array = self.param.device.send(self.array)
        if not (self.fresh or self.pinned):
            if self.array is None or (self.array.shape, self.array.dtype) != (
                shared.shape,
                shared.dtype,
            ):
                self.array = xp.empty(shared.shape, shared.dtype)
            self._point_ahead(shared, self.array)
            self.fresh = True

    def for_forward(self) -> Array:
        self.fresh &= self.last_use() is not None  # Once for each graph.
        self._refresh()
        return self.array

    def show(self) -> None:
        self._refresh()
        self._shared, self.param.array = self.param.array, self.array

    def hide(self) -> None:
        if self.shown:
            self.array, self.param.array, self._shared = self.param.array, self._shared, None

    def _adds_in_place(self, shared: Array) -> bool:
        return shared.dtype == "float32" and is_plain(shared)

    def _has_master(self) -> bool:
        return bool(self.param.update_rule._use_fp32_update and self.param.dtype == "float16")

    def before_step(self, direct: bool) -> None:
        """While shown. If ``direct``, the step may go straight to the residual, saving a pass."""
        direct = direct and self._adds_in_place(self._shared)
        self._direct = direct and redirect(self.param.update_rule, self._unsent())
        if self._has_master():  # It has the bits that float16 lacks from the residual.
            master = self._point_ahead(
                self._shared, module_of(self.array).empty_like(self._unsent())
            )
            self.param.update_rule._fp32_param = chainer.Parameter(master, name=self.param.name)

    def after_step(self, operand: Update, in_place: bool) -> Array | None:
        """Hides the local weights and fills in the operand. May return a total to add later."""
        self.hide()
        self.fresh = False
        shared, unsent = self.param.array, self._unsent()
        if self._direct:
            operand.total = shared
            return None
        if in_place and self._adds_in_place(shared) and is_plain(self.array):
            for start, stop, ranks in self.sums:
                self.array.reshape(-1)[start:stop] += unsent.reshape(-1)[start:stop] * (
                    1 - 1 / ranks
                )
            operand.local, operand.total = self.array, shared
            return None
        after = self.param.update_rule._fp32_param.array if self._has_master() else self.array
        unsent += after - self._point_ahead(
            shared, module_of(after).empty(after.shape, after.dtype)
        )
        operand.total = module_of(shared).zeros(shared.shape, "float32")
        return operand.total

    def add(self, total: Array) -> None:
        shared = self.param.array
        precise = shared + self.param.device.send(total)
        shared[...] = precise
        if shared.dtype == "float16":  # What rounding drops is sent again.
            self._unsent()[...] += precise - shared
        self.fresh = self.pinned = False


@contextmanager
def showing(weights: Sequence[LocalWeights]) -> Iterator[None]:
    try:
        for each in weights:
            each.show()
        yield
    finally:
        for each in weights:
            each.hide()
