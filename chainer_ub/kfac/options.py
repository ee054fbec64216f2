"""The optimizers' options, checked at once and in any spelling."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from chainer_ub import _settings


def _plain(value: object) -> str:
    return re.sub(r"[\s_-]", "", str(value)).lower()


def choice(name: str, value: object, choices: Sequence[str]) -> str:
    for each in choices:
        if _plain(each) == _plain(value):
            return each
    raise ValueError(f"{name} is {value!r:.80}: expected one of {', '.join(map(repr, choices))}")


def _number(name: str, value: Any, wanted: str, holds: Callable[[float], bool]) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not (math.isfinite(number) and holds(number)):
        raise ValueError(f"{name} is {value!r:.80}: expected {wanted}")
    return number


def not_negative(name: str, value: object) -> float:
    return _number(name, value, "a number, zero or more", lambda x: x >= 0)


def positive(name: str, value: object) -> float:
    return _number(name, value, "a number above zero", lambda x: x > 0)


def fraction(name: str, value: object) -> float:
    return _number(name, value, "a number from 0 up to but not including 1", lambda x: 0 <= x < 1)


def count(name: str, value: object, wanted: str = "a whole number, 1 or more") -> int:
    return int(_number(name, value, wanted, lambda x: x >= 1 and x.is_integer()))


def optional_positive(name: str, value: object) -> float | None:
    return None if _plain(value) in ("none", "inf") else positive(name, value)


def switch(name: str, value: object) -> bool:
    try:
        return _settings.parse_switch(value)
    except ValueError as error:
        raise ValueError(f"{name} is {value!r:.80}: {error}") from None


def _refresh(name: str, value: object) -> int | str:
    if _plain(value) == "adaptive":
        return "adaptive"
    return count(name, value, "a whole number of steps, 1 or more, or 'adaptive'")


HYPERPARAMETERS: dict[str, Callable[[str, Any], Any]] = {
    "lr": not_negative,
    "momentum": fraction,
    "damping": positive,
    "max_norm": optional_positive,
    "decay": fraction,
    "refresh": _refresh,
}
"""What may change during a run, and the check of each."""


def read(hyperparam: object, name: str) -> Any:
    """A clean value, however it was set. A NumPy scalar would widen float32 arrays."""
    return HYPERPARAMETERS[name](name, getattr(hyperparam, name))


class Options(NamedTuple):
    """What is fixed for an optimizer's life."""

    fisher: Any
    solver: str
    normalization: str
    max_factor_size: int
    initial_damping: float | None
    warmup_steps: int
    adaptive_damping: bool
    rescale_weights: bool

    def checked(self) -> Options:
        fisher = self.fisher
        return Options(
            fisher if callable(fisher) else choice("fisher", fisher, ("empirical", "sampled")),
            choice("solver", self.solver, ("cholesky", "eigen")),
            choice("normalization", self.normalization, ("unit_wise", "diagonal", "full")),
            count("max_factor_size", self.max_factor_size),
            optional_positive("initial_damping", self.initial_damping),
            count("warmup_steps", self.warmup_steps),
            switch("adaptive_damping", self.adaptive_damping),
            switch("rescale_weights", self.rescale_weights),
        )
