"""Average pooling, unpooling and resizing. Chainer's nodes keep the checks."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import chainer
from chainer.functions.array import resize_images
from chainer.functions.pooling import (
    average_pooling_2d,
    average_pooling_nd,
    unpooling_2d,
    unpooling_nd,
)
from chainer.utils import conv

from chainer_ub._arrays import Array, Shape
from chainer_ub._chainer import shapes
from chainer_ub.functions._context import memory_pool
from chainer_ub.functions._fused import FusedNode, Op, kernels_for
from chainer_ub.native.errors import Refusal
from chainer_ub.native.kernels import MULTIPLICATIONS_PER_VALUE
from chainer_ub.ops.pooling import Window
from chainer_ub.ops.resampling import CHECK, averaging, resample, resizing, unpooling
from chainer_ub.ops.sweeps import Map

Steps = tuple[Shape, Shape, Shape]
"""A window's size, stride and pad."""


def _whole(numbers: Iterable[Any]) -> Shape:
    try:
        return tuple(map(operator.index, numbers))
    except TypeError:
        raise Refusal("an option is not a whole number") from None


def _steps_2d(node: Any) -> Steps:
    return _whole((node.kh, node.kw)), _whole((node.sy, node.sx)), _whole((node.ph, node.pw))


def _steps_nd(node: Any) -> Steps:
    return _whole(node.ksize), _whole(node.stride), _whole(node.pad)


@functools.lru_cache(maxsize=1024)
def _window(plane: Shape, steps: Steps, cover_all: bool = False) -> Window:
    kernel, stride, pad = steps
    if len(plane) != len(kernel) or min(*plane, *kernel, *stride) < 1 or min(pad) < 0:
        raise Refusal("a size or a step is out of range")
    out = tuple(conv.get_conv_outsize(*axis, cover_all) for axis in zip(plane, *steps, strict=True))
    if min(out) < 1:
        raise Refusal("the window is larger than the padded input")
    return Window(plane, out, *steps)


def _unpooling(plane: Shape, steps: Steps, outs: Iterable[Any], cover_all: bool) -> Map:
    """``outs`` has None for a size that follows from the rest."""
    sizes = (
        conv.get_deconv_outsize(*axis, cover_all) if out is None else out
        for out, *axis in zip(outs, plane, *steps, strict=False)
    )
    return unpooling(_window(_whole(sizes), steps, bool(cover_all)))


class _Linear(FusedNode):
    mapping: Map | None = None
    """The one that ``fused`` applied."""

    def run(self, mapping: Map, x: Array) -> tuple[Array]:
        if x.dtype.kind != "f":
            raise Refusal("the input is not floating")
        values = math.prod(x.shape[:2]) * max(math.prod(mapping.plane), math.prod(mapping.out))
        with memory_pool():  # The input may be small, and the result large.
            y = resample(kernels_for(x, 2 * values * MULTIPLICATIONS_PER_VALUE), mapping, x)
        self.mapping = mapping
        return (y,)

    def gradient(self, node: _Gradient, grads: Sequence[chainer.Variable]) -> Any:
        node.of = self.mapping
        return node.apply(grads)


class _Gradient(_Linear):
    of: Map | None = None
    """None if Chainer's own code ran the forward pass."""

    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        if self.of is None:
            raise Refusal("the forward pass was Chainer's")
        return self.run(self.of.transposed(), inputs[0])


class AveragePooling2D(_Linear, average_pooling_2d.AveragePooling2D):
    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        (x,) = inputs
        shapes.note_input(self, x)
        return self.run(averaging(_window(x.shape[2:], _steps_2d(self))), x)

    def backward(self, indexes: Sequence[int], grads: Sequence[chainer.Variable]) -> Any:
        return self.gradient(AveragePooling2DGrad(self), grads)


class AveragePooling2DGrad(_Gradient, average_pooling_2d.AveragePooling2DGrad):
    pass


class AveragePoolingND(_Linear, average_pooling_nd.AveragePoolingND):
    def checked_options(self) -> Any:
        return self.ndim

    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        (x,) = inputs
        window = _window(x.shape[2:], _steps_nd(self), bool(self.cover_all))
        shapes.note_input(self, x)
        return self.run(averaging(window, self.pad_value is not None), x)

    def backward(self, indexes: Sequence[int], grads: Sequence[chainer.Variable]) -> Any:
        return self.gradient(AveragePoolingNDGrad(self), grads)


class AveragePoolingNDGrad(_Gradient, average_pooling_nd.AveragePoolingNDGrad):
    def forward_cpu(self, inputs: Sequence[Array]) -> Any:
        """Chainer's reads the windows' widths, and divides the incoming gradient in place."""
        if self.func.pad_value is None:
            shapes.note_widths(self.func)
            inputs = [inputs[0].copy()]
        return super().forward_cpu(inputs)


class Unpooling2D(_Linear, unpooling_2d.Unpooling2D):
    outh: int | None
    outw: int | None

    def checked_options(self) -> Any:
        steps = self.kh, self.kw, self.sy, self.sx, self.ph, self.pw
        return repr((steps, self.outh, self.outw, self.cover_all))

    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        (x,), steps = inputs, _steps_2d(self)
        kernel, stride, pad = steps
        if (any(pad) or kernel != stride) and kernel == stride[::-1]:
            raise Refusal("Chainer has a way of its own for this window")
        mapping = _unpooling(x.shape[2:], steps, (self.outh, self.outw), self.cover_all)
        outputs = self.run(mapping, x)
        self.outh, self.outw = mapping.out
        return outputs

    def backward(self, indexes: Sequence[int], grads: Sequence[chainer.Variable]) -> Any:
        return self.gradient(Unpooling2DGrad(self), grads)


class Unpooling2DGrad(_Gradient, unpooling_2d.Unpooling2DGrad):
    pass


class UnpoolingND(_Linear, unpooling_nd.UnpoolingND):
    outs: Shape | None

    def checked_options(self) -> Any:
        return repr((self.ksize, self.stride, self.pad, self.outs, self.cover_all))

    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        (x,), outs = inputs, [None] * self.ndim if self.outs is None else self.outs
        mapping = _unpooling(x.shape[2:], _steps_nd(self), outs, self.cover_all)
        outputs = self.run(mapping, x)
        self.outs = mapping.out
        return outputs

    def backward(self, indexes: Sequence[int], grads: Sequence[chainer.Variable]) -> Any:
        return self.gradient(UnpoolingNDGrad(self), grads)


class UnpoolingNDGrad(_Gradient, unpooling_nd.UnpoolingNDGrad):
    pass


class ResizeImages(_Linear, resize_images.ResizeImages):
    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        (x,), out = inputs, _whole((self.out_H, self.out_W))
        if x.ndim != 4:
            raise Refusal("the images are not two-dimensional")
        return self.run(resizing(x.shape[2:], out, self.mode, bool(self.align_corners)), x)

    def backward(self, indexes: Sequence[int], grads: Sequence[chainer.Variable]) -> Any:
        options = (self.out_H, self.out_W), self.mode, self.align_corners
        return self.gradient(ResizeImagesGrad(self.inputs[0].shape, *options), grads)


class ResizeImagesGrad(_Gradient, resize_images.ResizeImagesGrad):
    pass


OPS = {
    "average_pooling_2d": Op([AveragePooling2D], CHECK),
    "average_pooling_nd": Op([AveragePoolingND], CHECK),
    "unpooling_2d": Op([Unpooling2D], CHECK),
    "unpooling_nd": Op([UnpoolingND], CHECK),
    "resize_images": Op([ResizeImages], CHECK),
}
