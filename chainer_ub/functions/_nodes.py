"""The function nodes.

Convolution is linear in each of x, w and y's gradient, so its three passes are one another's
derivatives: one ``backward`` serves them all, to any order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import chainer
import numpy
from chainer.functions.connection import convolution_2d, deconvolution_2d
from chainer.utils import conv

from chainer_ub._arrays import Shape
from chainer_ub._chainer.layers import QuickChecks, raw_shape, settle_outsize
from chainer_ub._chainer.layouts import in_usual_order
from chainer_ub.convolution import runtime
from chainer_ub.convolution.cudnn.engine import GpuEngine
from chainer_ub.convolution.engine import Engine
from chainer_ub.convolution.problem import Array, Axis, Operands, Pass, Problem
from chainer_ub.functions._checks import on_one_device, whole_numbers
from chainer_ub.functions._context import Context, cudnn_mode, memory_pool
from chainer_ub.functions._fused import Op
from chainer_ub.native import memory

_X, _W, _Y = Pass.BACKWARD_DATA, Pass.BACKWARD_FILTER, Pass.FORWARD
_INPUTS = {_Y: (_X, _W), _X: (_Y, _W), _W: (_X, _Y)}
"""The operands that each pass reads, in the order in which Chainer's nodes take them."""


class _Layer(NamedTuple):
    """What all passes of one call share."""

    problem: Problem
    context: Context
    layouts: tuple[str | None, ...]
    """Of x, w and y."""


class _PassNode(QuickChecks):
    """One of the three passes of a layer. Its derivatives are the other two."""

    layer: _Layer
    kind: Pass

    def _compute(self, inputs: Sequence[Array], dtype: Any) -> tuple[Array]:
        self.retain_inputs((0, 1))
        (problem, (engine, settings, caller), layouts), kind = self.layer, self.kind
        shape: Shape = problem.shapes(len(inputs[0]))[kind]
        if layout := layouts[kind]:
            shape = raw_shape(shape, layout)
        if engine.xp is numpy and math.prod(shape) * dtype.itemsize >= memory.SMALLEST_BYTES:
            with memory_pool():
                out = numpy.empty(shape, dtype)
        else:
            out = engine.xp.empty(shape, dtype)
        if kind is not _W:  # Chainer leaves a filter's gradient untagged, to add it up.
            self.output_layouts = (layout,)
        arrays, (first, second) = [out] * 3, _INPUTS[kind]
        arrays[first], arrays[second] = inputs[:2]
        if any(layouts):
            arrays = list(map(in_usual_order, arrays, layouts))
        runtime.shared.run(engine, problem, kind, Operands(*arrays, *inputs[2:]), settings, caller)
        return (out,)

    def backward(
        self, indexes: Sequence[int], grads: Sequence[chainer.Variable]
    ) -> list[chainer.Variable]:
        roles = _INPUTS[self.kind]
        problem, context, layouts = self.layer
        layer = _Layer(problem, context.for_backward(), layouts)
        known = {self.kind: grads[0], **dict(zip(roles, self.get_retained_inputs(), strict=True))}

        def gradient(index: int) -> Sequence[chainer.Variable]:
            if index == 2:
                return _BiasGradient(layer.context.engine, layer.layouts[self.kind]).apply(grads)
            node = _Gradient(layer, roles[index], known[roles[index]].dtype)
            return node.apply([known[role] for role in _INPUTS[node.kind]])

        return [gradient(index)[0] for index in indexes]


class _Gradient(_PassNode):
    def __init__(self, layer: _Layer, kind: Pass, dtype: Any) -> None:
        self.layer, self.kind, self.dtype = layer, kind, dtype

    @property
    def label(self) -> str:
        return ("Deconvolution2DFunction", "Convolution2DGradW", "Convolution2DFunction")[self.kind]

    @property
    def _impl_name(self) -> str:
        return self.label  # What Chainer's profiling hooks report.

    def check_layout_forward(self, inputs: Sequence[chainer.Variable]) -> None:
        """A gradient has its variable's layout."""

    def forward(self, inputs: Sequence[Array]) -> tuple[Array]:
        return self._compute(inputs, self.dtype)


class _BiasGradient(QuickChecks):
    def __init__(self, engine: Engine, layout: str | None) -> None:
        self.engine, self.layout = engine, layout

    def check_layout_forward(self, inputs: Sequence[chainer.Variable]) -> None:
        """A gradient has its variable's layout."""

    def forward(self, inputs: Sequence[Array]) -> tuple[Array]:
        images = in_usual_order(inputs[0], self.layout)
        self.shape = images.shape
        return (self.engine.sum_channels(images),)

    def backward(
        self, indexes: Sequence[int], grads: Sequence[chainer.Variable]
    ) -> list[chainer.Variable]:
        per_channel = chainer.functions.reshape(grads[0], (1, grads[0].size, 1, 1))
        return [chainer.functions.broadcast_to(per_channel, self.shape).as_layout(self.layout)]


class LayerNode(_PassNode):
    """Stands before one of Chainer's nodes, and takes from it the arguments and type checks."""

    sy: int
    sx: int
    ph: int
    pw: int
    dy: int
    dx: int
    groups: int

    def check_options(self) -> None:
        self.sy, self.sx = whole_numbers("stride", (self.sy, self.sx), 1)
        self.ph, self.pw = whole_numbers("pad", (self.ph, self.pw), 0)
        self.dy, self.dx = whole_numbers("dilate", (self.dy, self.dx), 1)
        (self.groups,) = whole_numbers("groups", (self.groups,), 1)

    def checked_options(self) -> Any:
        outsize = getattr(self, "outh", None), getattr(self, "outw", None)
        return self.sy, self.sx, self.ph, self.pw, self.dy, self.dx, self.groups, outsize

    def _sizes(self, x: Array, w: Array) -> tuple[Sequence[int], Sequence[int]]:
        """The height and width of the convolution's input, and of its output."""
        raise NotImplementedError

    def _problem(self, x: Array, w: Array) -> Problem:
        if len(w) % self.groups:
            raise ValueError(f"groups={self.groups} does not divide the {len(w)} rows of W")
        (height, width), (rows, columns) = self._sizes(x, w)
        out_channels, group_in, kh, kw = w.shape
        return Problem(
            group_in * self.groups,
            out_channels,
            self.groups,
            Axis(height, rows, kh, self.sy, self.ph, self.dy),
            Axis(width, columns, kw, self.sx, self.pw, self.dx),
        )

    def forward(self, inputs: Sequence[Array]) -> tuple[Array]:
        image_layout, w_layout = self.input_layouts[:2]
        x, w = in_usual_order(inputs[0], image_layout), in_usual_order(inputs[1], w_layout)
        if not on_one_device(inputs):
            places = ", ".join(str(chainer.backend.get_device_from_array(a)) for a in inputs)
            raise ValueError(f"a convolution's x, W and b must be on one device, not on {places}")
        problem = self._problem(x, w)
        context = Context.capture(inputs[1], len(x) * w.size * problem.positions)
        is_special = getattr(self, "cudnn_fast", False) or image_layout or w_layout
        if is_special and not (isinstance(context.engine, GpuEngine) and cudnn_mode().use_cudnn):
            raise RuntimeError("'cudnn_fast' and its memory layouts need CuPy arrays and use_cudnn")
        self.layer = _Layer(problem, context, (image_layout, w_layout, image_layout))
        return self._compute(inputs, x.dtype)


# These two keep the names of Chainer's nodes, by which exporters and hooks know them.
class Convolution2DFunction(LayerNode, convolution_2d.Convolution2DFunction):
    kind = Pass.FORWARD

    def _sizes(self, x: Array, w: Array) -> tuple[Sequence[int], Sequence[int]]:
        (height, width), (kh, kw) = x.shape[2:], w.shape[2:]
        outs = (
            conv.get_conv_outsize(height, kh, self.sy, self.ph, self.cover_all, self.dy),
            conv.get_conv_outsize(width, kw, self.sx, self.pw, self.cover_all, self.dx),
        )
        if min(outs) <= 0:
            raise ValueError(
                f"the {kh}x{kw} kernel with dilate {self.dy, self.dx} is larger than the "
                f"{height}x{width} input with pad {self.ph, self.pw}"
            )
        return (height, width), outs


class Deconvolution2DFunction(LayerNode, deconvolution_2d.Deconvolution2DFunction):
    kind = Pass.BACKWARD_DATA

    def _sizes(self, x: Array, w: Array) -> tuple[Sequence[int], Sequence[int]]:
        settle_outsize(self, x, w)
        return whole_numbers("outsize", (self.outh, self.outw), 0), x.shape[2:]


OPS = {
    "convolution_2d": Op([Convolution2DFunction], None),
    "deconvolution_2d": Op([Deconvolution2DFunction], None),
}
