"""What happens to gradients from backward to the step: a script's changes, and loss scaling."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy
import torch

from chainer_ub.torch._views import Parameters, spread

_VALUES = 64
_SAME_FACTOR = 1e-4
_ROUNDING = 1e-2  # Of a gradient in bfloat16 that is multiplied.


class Backward:
    """Holds a few values of each gradient, as backward left them, until :meth:`factor`.

    Attributes:
        at_end: If set, it is called when a backward pass ends, and no values are taken.
    """

    def __init__(self) -> None:
        self.at_end: Callable[[], None] | None = None
        self._handles: dict[torch.Tensor, Any] = {}
        self._values: dict[torch.Tensor, torch.Tensor] = {}
        self._tasks: set[int] = set()

    def watch(self, params: Parameters) -> None:
        for param in params.values():
            if param.requires_grad and param not in self._handles:
                self._handles[param] = param.register_post_accumulate_grad_hook(self._note)

    def end(self) -> None:
        while self._handles:
            self._handles.popitem()[1].remove()

    def _note(self, param: torch.Tensor) -> None:
        if self.at_end is None:
            if _is_plain(param.grad):
                self._values[param] = spread(param.grad.detach(), _VALUES).clone()
        elif (task := torch._C._current_graph_task_id()) not in self._tasks:
            self._tasks.add(task)
            torch.autograd.Variable._execution_engine.queue_callback(self.at_end)

    def has_run(self) -> bool:
        return bool(self._values)

    def factor(self) -> float | None:
        """By which the script has multiplied the gradients since, on average.

        It is NaN if the script has changed one in another way, and None if there is no telling.
        """
        values, self._values, self._tasks = self._values, {}, set()
        params = [param for param in values if _is_plain(param.grad)]
        if not params:
            return None
        then = torch.cat([values[param] for param in params])
        now = torch.cat([spread(param.grad, _VALUES) for param in params])
        if torch.equal(then, now):
            return 1.0
        a, b = then.double().numpy(force=True), now.double().numpy(force=True)
        starts = numpy.cumsum([0, *(len(values[param]) for param in params[:-1])])
        with numpy.errstate(all="ignore"):
            aa, ab, bb = map(
                functools.partial(numpy.add.reduceat, indices=starts), (a * a, a * b, b * b)
            )
            telling = numpy.isfinite(aa + bb) & (aa > 0) & (bb > 0)  # Zeroing is linear too.
            if (ab**2 < (1 - _ROUNDING**2) * aa * bb)[telling].any():
                return math.nan
            return float((ab / aa)[telling].mean()) if telling.any() else None


def edit_numbers(factor: float | None) -> dict[str, float]:
    """For an agreement. Hand the maxima to :func:`needs_the_mean`."""
    if factor is None or math.isnan(factor):
        return {"edited": factor is not None, "factor": -math.inf, "-factor": -math.inf}
    return {"edited": False, "factor": factor, "-factor": -factor}


def needs_the_mean(most: Mapping[str, float]) -> bool:
    """Not if all ranks have only multiplied their gradients, and by the same number."""
    highest, lowest = most["factor"], -most["-factor"]
    return bool(most["edited"]) or highest - lowest > _SAME_FACTOR * abs(highest)


def _is_plain(gradient: torch.Tensor | None) -> bool:
    if gradient is None:
        return False
    return (
        gradient.layout == torch.strided and gradient.is_floating_point() and gradient.numel() > 0
    )


class Scaling(NamedTuple):
    """What a GradScaler says of one step.

    Attributes:
        scale: That the gradients still carry.
        verdicts: The scaler's own flags of overflow, by which it will update its scale.
    """

    scale: float = 1.0
    overflowed: bool = False
    verdicts: tuple[torch.Tensor, ...] = ()

    @classmethod
    def of(cls, optimizer: torch.optim.Optimizer) -> Scaling | None:
        """Inside ``scaler.step``, which hands over copies only. So the scaler is looked up."""
        found, scale = (vars(optimizer).get(name) for name in ("found_inf", "grad_scale"))
        if found is None:
            return None
        frame, verdicts = inspect.currentframe(), ()
        while frame and not verdicts:
            if frame.f_code is torch.amp.GradScaler.step.__code__:
                verdicts = tuple(frame.f_locals["optimizer_state"]["found_inf_per_device"].values())
            frame = frame.f_back
        return cls(1.0 if scale is None else float(scale), bool(found), verdicts)

    def overflow(self) -> None:
        """Some rank's has, so this one's scaler backs off too and the scales stay alike."""
        for verdict in self.verdicts:
            verdict.fill_(1)
