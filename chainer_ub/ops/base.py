"""What the ops share: dense inputs, and the comparison of a kernel with its reference."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy

from chainer_ub._arrays import Array, to_host
from chainer_ub.native.errors import Refusal, warn
from chainer_ub.native.gpu import Gpu
from chainer_ub.native.kernels import Kernels
from chainer_ub.ops.copies import contiguous

Device = Kernels | Gpu
Pairs = Iterable[tuple[Array, Array]]
KERNEL_TYPES = numpy.dtype("float32"), numpy.dtype("float64")
TOLERANCE = 1e-5


def dense(*arrays: Array) -> list[Array]:
    """In one type that the kernels have, copied only where necessary."""
    dtype = arrays[0].dtype
    if dtype in KERNEL_TYPES and all(a.dtype is dtype and a.flags.carray for a in arrays):
        return list(arrays)
    widest = max(array.itemsize for array in arrays)
    if widest > 8:
        raise Refusal("the kernels compute in float64 at most")
    copies = [contiguous(array, KERNEL_TYPES[widest > 4]) for array in arrays]
    return [array if array.flags.aligned else array.copy() for array in copies]


def made_up(*shape: int) -> Array:
    return numpy.random.default_rng(shape).standard_normal(shape, numpy.float32)


class Check(NamedTuple):
    """An op's small example. The doctor runs it, and a GPU does before its first use."""

    name: str
    pairs: Callable[[Any, Any], Pairs]
    """Given a device and its array module, each of the device's results with the reference's."""
    has_cudnn: bool = False

    def error(self, device: Device) -> float:
        """The worst in relative L2; NaN if any result holds one."""
        norm, xp = numpy.linalg.norm, device.cupy if isinstance(device, Gpu) else numpy
        flat = ((to_host(found).ravel(), right.ravel()) for found, right in self.pairs(device, xp))
        return float(numpy.max([norm(found - right) / norm(right) for found, right in flat]))

    @functools.cache  # noqa: B019  A check is a value.
    def trusts(self, gpu: Gpu) -> bool:
        try:
            if not (error := self.error(gpu)) <= TOLERANCE:
                raise Refusal(f"it is off by {error:.1e}")
        except Refusal as reason:
            warn(f"will not use cuDNN's {self.name}: {reason}")
            return False
        return True
