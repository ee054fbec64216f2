"""Max pooling. Chainer's nodes keep the checks and the second derivative."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import chainer
import numpy
from chainer.functions.pooling import max_pooling_nd as stock
from chainer.utils import conv

from chainer_ub._arrays import Array, Shape
from chainer_ub._chainer.layers import record_pooling
from chainer_ub.functions._checks import whole_numbers
from chainer_ub.functions._fused import FusedNode, Op, device_for
from chainer_ub.native.errors import Refusal
from chainer_ub.ops.base import Device
from chainer_ub.ops.pooling import CHECK, Window, max_pool, max_pool_gradient, winning_taps

_IntOrPair = int | Sequence[int]


@functools.lru_cache(maxsize=1024)
def _window(sizes: Shape, ksize: Shape, stride: Shape, pad: Shape, cover_all: bool) -> Window:
    axes = zip(sizes, ksize, stride, pad, strict=True)
    out = tuple(conv.get_conv_outsize(*axis, cover_all) for axis in axes)
    if min(out) <= 0:
        window, plane = ("x".join(map(str, each)) for each in (ksize, sizes))
        raise ValueError(f"the {window} window is larger than the {plane} input with pad {pad}")
    return Window(sizes, out, ksize, stride, pad)


class MaxPoolingND(FusedNode, stock.MaxPoolingND):
    ksize: Shape
    stride: Shape
    pad: Shape
    ran_on: Device | None = None
    """None if Chainer's own code ran the forward pass."""

    @functools.cached_property
    def indexes(self) -> Array:
        """For ``return_indices``, and for Chainer's second derivative."""
        return winning_taps(self.winners, self.y_shape)

    def checked_options(self) -> Any:
        return self.ndim

    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        (x,) = inputs
        if self.ndim != x.ndim - 2:
            raise Refusal("the images have not as many axes as the window")
        if (self.return_indices or self.ndim != 2) and type(x) is not numpy.ndarray:
            raise Refusal("cuDNN is used only for 2-D windows, and does not tell which tap won")
        self.ksize = whole_numbers("ksize", self.ksize, 1)
        self.stride = whole_numbers("stride", self.stride, 1)
        self.pad = whole_numbers("pad", self.pad, 0)
        self.window = _window(x.shape[2:], self.ksize, self.stride, self.pad, bool(self.cover_all))
        y, self.winners = max_pool(device := device_for(x, CHECK), x, self.window)
        self.ran_on, self.y_shape = device, y.shape
        record_pooling(self, x, has_indexes=self.winners is not None)
        if self.winners is None:
            self.retain_inputs((0,))
            self.retain_outputs((0,))
        else:
            self.__dict__.pop("indexes", None)  # A static graph runs a node again.
        return (y,)

    def backward(self, indexes: Sequence[int], grads: Sequence[chainer.Variable]) -> Any:
        return (MaxPoolingNDGrad if self.ran_on else stock.MaxPoolingNDGrad)(self).apply(grads)


class MaxPoolingNDGrad(FusedNode, stock.MaxPoolingNDGrad):
    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        (gy,), pooling = inputs, self.func
        if gy.shape != (shape := pooling.y_shape):
            raise ValueError(f"max pooling needs a gradient of shape {shape}, not {gy.shape}")
        kept = [pooling.winners]
        if pooling.winners is None:
            kept = [pooling.inputs[0].data, pooling.output_data[0]]
        return (max_pool_gradient(pooling.ran_on, gy, pooling.window, *kept),)

    def forward_gpu(self, inputs: Sequence[Array]) -> Any:
        """cuDNN has refused, and kept no winners, so Chainer's kernel finds them first."""
        ours = self.func
        pooling = stock.MaxPoolingND(2, ours.ksize, ours.stride, ours.pad, ours.cover_all)
        pooling.forward([ours.inputs[0].data])
        return stock.MaxPoolingNDGrad(pooling).forward(inputs)


def max_pooling_2d(
    x: Any,
    ksize: _IntOrPair,
    stride: _IntOrPair | None = None,
    pad: _IntOrPair = 0,
    cover_all: bool = True,
    return_indices: bool = False,
) -> Any:
    """:func:`chainer.functions.max_pooling_2d`, without a copy of every window.

    ``x`` is (images, channels, height, width). With ``return_indices``, the result comes with each
    window's winning position.

    >>> max_pooling_2d(numpy.ones((8, 16, 7, 7), "f"), 2).shape
    (8, 16, 4, 4)
    """
    if len(x.shape) != 4:
        raise ValueError(f"x must be (images, channels, height, width), but it is {x.shape}")
    node = MaxPoolingND(2, ksize, stride, pad, cover_all, return_indices)
    (y,) = node.apply((x,))
    return (y, node.indexes) if return_indices else y


OPS = {
    "max_pooling_2d": Op([MaxPoolingND], CHECK),
    "max_pooling_nd": Op([MaxPoolingND], CHECK._replace(name="N-D max pooling", has_cudnn=False)),
}
