"""One parameter's local weights, which take the shared ones' place during a training pass."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from chainer_ub._arrays import Array
from chainer_ub.collectives._ahead import Ahead
from chainer_ub.collectives._operands import VERBATIM, Update
from chainer_ub.collectives._reducer import Reducer
from chainer_ub.collectives._tensors import Tensor
from chainer_ub.torch._views import array_of, gpu_of, inverse, order_of, spread, tensor_of, wide

_PROBED_VALUES = 64


class LocalWeights:
    """They are *hidden*, and the parameter's data is the shared weights, or *shown* in their place.

    Its arrays have the parameter's axes in the order of memory, so they are contiguous.

    Attributes:
        differs: They may differ from the shared weights, as after a coded exchange.
        written: The script has written to them while they were shown.
    """

    def __init__(
        self, reducer: Reducer, name: str, param: torch.Tensor, state: Mapping[str, Any] = {}
    ) -> None:
        self._reducer, self.name, self.param, self.ahead = reducer, name, param, Ahead()
        self._order = tuple(state.get("order", order_of(param)))
        self.differs, self.written = state.get("differs", False), False
        self.ahead.sums = state.get("sums", ())
        self._local: torch.Tensor | None = None
        self._shared: torch.Tensor | None = None  # While it is not the parameter's data.
        self._master: torch.Tensor | None = None  # During an exchange.
        self._total: Array | None = None

    def state(self) -> dict[str, Any]:
        return {"order": self._order, "differs": self.differs, "sums": list(self.ahead.sums)}

    @property
    def tensor(self) -> Tensor:
        return Tensor(self.name, tuple(self.param.shape[axis] for axis in self._order), "f")

    def _unsent(self) -> Array:
        """The residual, which follows the parameter to another device or memory format."""
        residuals, gpu = self._reducer.residuals, gpu_of([self.param])
        unsent = residuals.get(self.tensor, gpu)
        if (order := order_of(self.param)) != self._order:
            moved = unsent.transpose(inverse(self._order)).transpose(order)
            residuals.drop(self.name)
            self._order, self.ahead.sums = order, ()
            unsent = residuals.get(self.tensor, gpu)
            unsent[...] = moved
        return unsent

    def _like_param(self, array: Array) -> torch.Tensor:
        return tensor_of(array).as_strided(self.param.shape, self.param.stride())

    def unsent(self) -> torch.Tensor:
        """In float32, and laid out as the parameter is."""
        return self._like_param(self._unsent())

    def _worked_out(self, shared: torch.Tensor) -> torch.Tensor:
        unsent = self._unsent()
        self.ahead.forget()
        local = self.ahead.local(array_of(wide(shared).permute(self._order)), unsent)
        return self._like_param(local).to(shared.dtype)

    def show(self) -> None:
        param = self.param
        if self._shared is not None or not (self.differs and param.requires_grad):
            return
        if self._local is None:
            self._local = self._worked_out(param.data)
        self._version = param._version
        # Writes through .data leave the version alone. A GPU's probe would cost a wait.
        self._probe = spread(self._local, _PROBED_VALUES).clone() if param.is_cpu else None
        self._shared, param.data = param.data, self._local

    def hide(self) -> None:
        """What the script has written meanwhile goes to the shared weights."""
        param, shared, local = self.param, self._shared, self._local
        if shared is None or local is None:
            return
        self._shared = None
        if param.data_ptr() != local.data_ptr():  # As by model.to(), whose result has to stay.
            self.written, self._local = True, None
            return
        param.data = shared
        intact = self._probe is None or torch.equal(spread(local, _PROBED_VALUES), self._probe)
        if param._version != self._version or not intact:
            self.written, self._local, local = True, None, local.clone()
            changed = local != self._worked_out(shared)
            shared.copy_(torch.where(changed, local, shared))
            self.unsent().masked_fill_(changed, 0)

    def forget(self) -> None:
        """Hides them until they are worked out anew, since the shared weights may now change."""
        self.hide()
        self._local = None

    def hand_over(self, operand: Update, kept: float) -> None:
        """Says where the mean update goes. Weight decay keeps that share of the shared weights.

        All ranks can apply the decay alike, so it need not be sent.
        """
        self.differs, self._master = operand.codec is not VERBATIM, wide(self.param.data)
        if kept != 1:
            self._master.mul_(kept)
        self._total = self.ahead.hand_over(operand, self._master_array(), background=False)

    def _master_array(self) -> Array:
        assert self._master is not None
        return array_of(self._master.permute(self._order))

    def conclude(self) -> None:
        """Once the exchange has ended."""
        master, shared = self._master, self.param.data
        if self._total is not None:
            self.ahead.add(self._total, self._master_array(), self._unsent())
        if master is not None and master.dtype != shared.dtype:
            shared.copy_(master)
            self.unsent().add_(master.sub_(shared))  # What rounding drops is sent again.
        self._master = self._total = None
