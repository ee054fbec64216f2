"""Makes Chainer's running sums of reported values 64 bits wide.

NumPy 1 widened scalars for them. NumPy 2 sums in the value's own type, where the float16 mean of
5,000 times 0.9 is 0.41 and small integers overflow.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

_WIDE = {"b": "int64", "i": "int64", "u": "int64", "f": "float64"}


def widen(value: Any, dtype: str | None = None) -> Any:
    """An array or array scalar in ``dtype`` or the widest type of its kind, on its own device."""
    if not hasattr(value, "astype") or value.dtype.kind not in _WIDE:
        return value
    import chainer

    with chainer.using_device(chainer.backend.get_device_from_array(value)):
        return value.astype(dtype or _WIDE[value.dtype.kind])


def mend_summary(reporter: ModuleType) -> None:
    add, serialize = reporter.Summary.add, reporter.Summary.serialize

    @functools.wraps(add)
    def add_wide(self: Any, value: Any, weight: Any = 1) -> None:
        add(self, widen(value, "float64"), widen(weight))

    @functools.wraps(serialize)
    def serialize_any_weight(self: Any, serializer: Any) -> None:
        if not isinstance(serializer, reporter.serializer_module.Deserializer):
            serialize(self, serializer)
            return
        # A loaded value takes the type of the one it replaces, and weights may be fractions.
        self._n = float(self._n)
        serialize(self, serializer)
        if self._n.is_integer():
            self._n = int(self._n)

    reporter.Summary.add = add_wide
    reporter.Summary.serialize = serialize_any_weight
