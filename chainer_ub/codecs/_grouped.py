"""What the built-in codecs share: values are coded group by group, on the fastest path at hand."""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy

from chainer_ub import _settings
from chainer_ub._arrays import Array, Shape, module_of, on_device_of, read_numbers
from chainer_ub.codecs import _reference
from chainer_ub.codecs._codec import as_shape, values_to_encode
from chainer_ub.codecs.cpu import native
from chainer_ub.codecs.cuda import launch


def _backend_for(array: Array) -> ModuleType:
    if module_of(array) is not numpy:
        return launch
    return native if native.instruction_set() else _reference


class GroupedCodec(_reference.ArrayCode):
    """A subclass gives the reference for its groups. The kernels are in cpu/ and cuda/."""

    def __init__(self, *, error_feedback: bool | str | None = None) -> None:
        if error_feedback is None:
            error_feedback = type(self).error_feedback
        self.error_feedback = _settings.option(
            "error_feedback", error_feedback, _settings.parse_switch
        )

    def max_bytes(self, shape: int | Sequence[int]) -> int:
        return self._frame(as_shape(shape)).most_bytes

    def quantize(self, values: Array, seed: int) -> Array:
        return self.encode(values, None, seed)

    def dequantize(self, payload: Array, shape: Shape) -> Array:
        return self.decode(payload, shape)

    def encode(self, x: Array, residual: Array | None = None, seed: int = 0) -> Array:
        with on_device_of(x):
            values = values_to_encode(x, residual)
            if residual is not None and values is residual:
                values = values.copy()
            kept = residual if residual is None or residual.flags.c_contiguous else residual.copy()
            out = module_of(x).empty(self.max_bytes(x.shape), "uint8")
            (size,) = read_numbers([self._encode_into(values, kept, seed, out)])
            if residual is not None and kept is not residual:
                residual[...] = kept
            return out if size == len(out) else out[:size].copy()

    def _encode_into(self, x: Array, residual: Array | None, seed: int, out: Array) -> Any:
        return _backend_for(x).encode(self, x, residual, int(seed) % 2**32, out)

    def _decode_into(self, payload: Array, out: Array, scale: float, accumulate: bool) -> None:
        _backend_for(out).decode(self, payload, out, scale, accumulate)
