"""The function nodes.

Convolution is linear in each of x, w and y's gradient, so its three passes are one another's
derivatives: one ``backward`` serves them all, to any order.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import chainer
import numpy
from chainer.functions.connection import (
    convolution_2d,
    convolution_nd,
    deconvolution_2d,
    deconvolution_nd,
)
from chainer.utils import conv

from chainer_ub._arrays import Shape
from chainer_ub._chainer.layers import QuickChecks, raw_shape, settle_outsize
from chainer_ub._chainer.layouts import in_usual_order
from chainer_ub._chainer.quick import variable_of
from chainer_ub.convolution import runtime
from chainer_ub.convolution.cudnn.engine import GpuEngine
from chainer_ub.convolution.engine import Engine
from chainer_ub.convolution.problem import FLAT, Array, Axis, Operands, Pass, Problem, crossed
from chainer_ub.functions._checks import on_one_device, whole_numbers
from chainer_ub.functions._context import Context, cudnn_mode, is_unobserved, memory_pool
from chainer_ub.functions._fused import Op

_X, _W, _Y = Pass.BACKWARD_DATA, Pass.BACKWARD_FILTER, Pass.FORWARD
_INPUTS = {_Y: (_X, _W), _X: (_Y, _W), _W: (_X, _Y)}
"""The operands that each pass reads, in the order in which Chainer's nodes take them."""


class _Layer(NamedTuple):
    """What all passes of one call share."""

    problem: Problem
    context: Context
    layouts: tuple[str | None, ...]
    """Of x, w and y."""
    labels: tuple[str, str, str]
    """Chainer's names for the nodes of the three passes."""


def _run(layer: _Layer, kind: Pass, inputs: Sequence[Array], dtype: Any) -> Array:
    problem, (engine, settings, caller), layouts, _ = layer
    shape: Shape = problem.shapes(len(inputs[0]))[kind]
    if is_signal := inputs[0].ndim == 3:
        shape = shape[:2] + shape[3:]
    if layout := layouts[kind]:
        shape = raw_shape(shape, layout)
    with memory_pool(math.prod(shape) * dtype.itemsize if engine.xp is numpy else 0):
        out = engine.xp.empty(shape, dtype)
    arrays, (first, second) = [out] * 3, _INPUTS[kind]
    arrays[first], arrays[second] = inputs[:2]
    if any(layouts):
        arrays = list(map(in_usual_order, arrays, layouts))
    if is_signal:
        arrays = [array[:, :, None] for array in arrays]
    runtime.shared.run(engine, problem, kind, Operands(*arrays, *inputs[2:]), settings, caller)
    return out


def _channel_sums(engine: Engine, images: Array, dtype: Any) -> Array:
    if images.ndim != 4:
        images = images.reshape(*images.shape[:2], math.prod(images.shape[2:-1]), images.shape[-1])
    return engine.sum_channels(images).astype(dtype, copy=False)


class _PassNode(QuickChecks):
    """One of the three passes of a layer. Its derivatives are the other two."""

    layer: _Layer
    kind: Pass

    def _compute(self, inputs: Sequence[Array], dtype: Any) -> tuple[Array]:
        self.retain_inputs((0, 1))
        if self.kind is not _W:  # Chainer leaves a filter's gradient untagged, to add it up.
            self.output_layouts = (self.layer.layouts[self.kind],)
        return (_run(self.layer, self.kind, inputs, dtype),)

    def backward(
        self, indexes: Sequence[int], grads: Sequence[chainer.Variable]
    ) -> list[chainer.Variable]:
        roles = _INPUTS[self.kind]
        problem, context, layouts, labels = self.layer
        layer = _Layer(problem, context.for_backward(), layouts, labels)
        if type(grads[0].raw_array) is numpy.ndarray and is_unobserved():
            found = self._gradient_arrays(layer, indexes, grads[0].raw_array)
            return [variable_of(gradient, True) for gradient in found]
        known = {self.kind: grads[0], **dict(zip(roles, self.get_retained_inputs(), strict=True))}

        def gradient(index: int) -> Sequence[chainer.Variable]:
            if index == 2:
                dtype = self.inputs[2].dtype
                return _BiasGradient(context.engine, layouts[self.kind], dtype).apply(grads)
            node = _Gradient(layer, roles[index], known[roles[index]].dtype)
            return node.apply([known[role] for role in _INPUTS[node.kind]])

        return [gradient(index)[0] for index in indexes]

    def _gradient_arrays(self, layer: _Layer, indexes: Sequence[int], gy: Array) -> Iterator[Array]:
        """The same, without the cost of nodes."""
        roles = _INPUTS[self.kind]
        known = {self.kind: gy, roles[0]: self.kept_input(0), roles[1]: self.kept_input(1)}
        for index in indexes:
            if index == 2:
                yield _channel_sums(layer.context.engine, gy, self.inputs[2].dtype)
            else:
                inputs = [known[role] for role in _INPUTS[roles[index]]]
                yield _run(layer, roles[index], inputs, known[roles[index]].dtype)


class _Gradient(_PassNode):
    def __init__(self, layer: _Layer, kind: Pass, dtype: Any) -> None:
        self.layer, self.kind, self.dtype = layer, kind, dtype

    @property
    def label(self) -> str:
        return self.layer.labels[self.kind]

    @property
    def _impl_name(self) -> str:
        return self.label  # What Chainer's profiling hooks report.

    def check_layout_forward(self, inputs: Sequence[chainer.Variable]) -> None:
        """A gradient has its variable's layout."""

    def forward(self, inputs: Sequence[Array]) -> tuple[Array]:
        return self._compute(inputs, self.dtype)


class _BiasGradient(QuickChecks):
    def __init__(self, engine: Engine, layout: str | None, dtype: Any) -> None:
        self.engine, self.layout, self.dtype = engine, layout, dtype

    def check_layout_forward(self, inputs: Sequence[chainer.Variable]) -> None:
        """A gradient has its variable's layout."""

    def forward(self, inputs: Sequence[Array]) -> tuple[Array]:
        images = in_usual_order(inputs[0], self.layout)
        self.shape = images.shape
        return (_channel_sums(self.engine, images, self.dtype),)

    def backward(
        self, indexes: Sequence[int], grads: Sequence[chainer.Variable]
    ) -> list[chainer.Variable]:
        shape = 1, grads[0].size, *[1] * (len(self.shape) - 2)
        per_channel = chainer.functions.cast(grads[0], self.inputs[0].dtype).reshape(shape)
        return [chainer.functions.broadcast_to(per_channel, self.shape).as_layout(self.layout)]


class _Geometry(NamedTuple):
    """A layer's options, each with a value for every axis."""

    stride: Shape
    pad: Shape
    dilate: Shape
    groups: int
    cover_all: bool = False
    outsize: Shape | None = None
    """Set for a deconvolution."""


@functools.lru_cache(maxsize=4096)
def _problem(geometry: _Geometry, given: Shape, w_shape: Shape) -> Problem:
    """Of a layer whose input images have the ``given`` sizes."""
    stride, pad, dilate, groups, cover_all, outsize = geometry
    out_channels, group_in, *kernel = w_shape
    if out_channels % groups:
        raise ValueError(f"groups={groups} does not divide the {out_channels} rows of W")
    if outsize is not None:
        sizes, outs = outsize, given
    else:
        each_axis = zip(given, kernel, stride, pad, [cover_all] * len(given), dilate, strict=True)
        sizes, outs = given, tuple(conv.get_conv_outsize(*each) for each in each_axis)
        if min(outs) <= 0:
            raise ValueError(
                f"the {crossed(kernel)} kernel with dilate {dilate} is larger than the "
                f"{crossed(given)} input with pad {pad}"
            )
    axes = list(map(Axis, sizes, outs, kernel, stride, pad, dilate))
    problem = Problem(group_in * groups, out_channels, groups, FLAT, FLAT)
    return problem.with_axes(axes if len(axes) > 1 else [FLAT, *axes])


class LayerNode(_PassNode):
    """Stands before one of Chainer's nodes, and takes from it the arguments and type checks."""

    groups: int
    labels: tuple[str, str, str]

    def _geometry(self, x: Array, w: Array) -> _Geometry:
        raise NotImplementedError

    def forward(self, inputs: Sequence[Array]) -> tuple[Array]:
        image_layout, w_layout = self.input_layouts[:2]
        x, w = in_usual_order(inputs[0], image_layout), in_usual_order(inputs[1], w_layout)
        if not on_one_device(inputs):
            places = ", ".join(str(chainer.backend.get_device_from_array(a)) for a in inputs)
            raise ValueError(f"a convolution's x, W and b must be on one device, not on {places}")
        problem = _problem(self._geometry(x, w), x.shape[2:], w.shape)
        context = Context.capture(inputs[1], len(x) * w.size * problem.positions)
        is_special = getattr(self, "cudnn_fast", False) or image_layout or w_layout
        if is_special and not (isinstance(context.engine, GpuEngine) and cudnn_mode().use_cudnn):
            raise RuntimeError("'cudnn_fast' and its memory layouts need CuPy arrays and use_cudnn")
        self.layer = _Layer(problem, context, (image_layout, w_layout, image_layout), self.labels)
        return self._compute(inputs, x.dtype)


class _Node2D(LayerNode):
    labels = "Deconvolution2DFunction", "Convolution2DGradW", "Convolution2DFunction"
    sy: int
    sx: int
    ph: int
    pw: int
    dy: int
    dx: int

    def check_options(self) -> None:
        positive = self.sy, self.sx, self.dy, self.dx, self.groups
        is_plain = {*map(type, positive), type(self.ph), type(self.pw)} == {int}
        if is_plain and min(positive) > 0 <= min(self.ph, self.pw):
            return  # The usual case, which a tiny layer would notice.
        self.sy, self.sx = whole_numbers("stride", (self.sy, self.sx), 1)
        self.ph, self.pw = whole_numbers("pad", (self.ph, self.pw), 0)
        self.dy, self.dx = whole_numbers("dilate", (self.dy, self.dx), 1)
        (self.groups,) = whole_numbers("groups", (self.groups,), 1)

    def checked_options(self) -> Any:
        outsize = getattr(self, "outh", None), getattr(self, "outw", None)
        return self.sy, self.sx, self.ph, self.pw, self.dy, self.dx, self.groups, outsize

    def _steps(self) -> tuple[Shape, Shape, Shape, int]:
        return (self.sy, self.sx), (self.ph, self.pw), (self.dy, self.dx), self.groups


class _NodeND(LayerNode):
    labels = "DeconvolutionND", "ConvolutionNDGradW", "ConvolutionND"
    stride: Shape
    pad: Shape
    dilate: Shape

    def check_options(self) -> None:
        if not 1 <= self.ndim <= 3:
            self.__class__ = type(self).__bases__[-1]  # Chainer's own.
            return
        self.stride = whole_numbers("stride", self.stride, 1)
        self.pad = whole_numbers("pad", self.pad, 0)
        self.dilate = whole_numbers("dilate", self.dilate, 1)
        (self.groups,) = whole_numbers("groups", (self.groups,), 1)

    def checked_options(self) -> Any:
        outs = getattr(self, "outs", None)
        return self.stride, self.pad, self.dilate, self.groups, outs is None or tuple(outs)

    def _check_groups(self, channels: int, side: str) -> None:
        if channels % self.groups:  # Chainer's own error.
            raise TypeError(f"The number of groups must be a divisor of that of {side} channels")


# These keep the names of Chainer's nodes, by which exporters and hooks know them.
class Convolution2DFunction(_Node2D, convolution_2d.Convolution2DFunction):
    kind = Pass.FORWARD

    def _geometry(self, x: Array, w: Array) -> _Geometry:
        return _Geometry(*self._steps(), bool(self.cover_all))


class Deconvolution2DFunction(_Node2D, deconvolution_2d.Deconvolution2DFunction):
    kind = Pass.BACKWARD_DATA

    def _geometry(self, x: Array, w: Array) -> _Geometry:
        settle_outsize(self, x, w)
        return _Geometry(
            *self._steps(), outsize=whole_numbers("outsize", (self.outh, self.outw), 0)
        )


class ConvolutionND(_NodeND, convolution_nd.ConvolutionND):
    kind = Pass.FORWARD

    def _geometry(self, x: Array, w: Array) -> _Geometry:
        self._check_groups(x.shape[1], "input")
        self._check_groups(len(w), "output")
        return _Geometry(self.stride, self.pad, self.dilate, self.groups, bool(self.cover_all))


class DeconvolutionND(_NodeND, deconvolution_nd.DeconvolutionND):
    kind = Pass.BACKWARD_DATA
    outs: Shape | None

    def _geometry(self, x: Array, w: Array) -> _Geometry:
        self._check_groups(x.shape[1], "input")
        if self.outs is None:
            axes = map(
                Axis, x.shape[2:], x.shape[2:], w.shape[2:], self.stride, self.pad, self.dilate
            )
            outs = [axis.reach(axis.out) - 2 * axis.pad for axis in axes]
            if min(outs) <= 0:  # Chainer's own error.
                raise AssertionError(f"Output sizes should be positive, but they are {outs}")
            self.outs = tuple(outs)
        outsize = whole_numbers("outsize", self.outs, 0)
        return _Geometry(self.stride, self.pad, self.dilate, self.groups, outsize=outsize)


OPS = {
    "convolution_2d": Op([Convolution2DFunction], None),
    "deconvolution_2d": Op([Deconvolution2DFunction], None),
    "convolution_nd": Op([ConvolutionND], None),
    "deconvolution_nd": Op([DeconvolutionND], None),
}
