"""The function nodes.

Convolution is linear in each of x, w and y's gradient, so its three passes are one another's
derivatives: one ``backward`` serves them all, to any order.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import chainer
from chainer import memory_layouts
from chainer.functions.connection import convolution_2d, deconvolution_2d
from chainer.utils import conv

from chainer_ub.convolution import runtime
from chainer_ub.convolution.cudnn.engine import GpuEngine
from chainer_ub.convolution.engine import Engine
from chainer_ub.convolution.problem import Array, Axis, Operands, Pass, Problem
from chainer_ub.functions._context import Context, cudnn_mode

_X, _W, _Y = Pass.BACKWARD_DATA, Pass.BACKWARD_FILTER, Pass.FORWARD
_INPUTS = {_Y: (_X, _W), _X: (_Y, _W), _W: (_X, _Y)}
"""The operands that each pass reads, in the order in which Chainer's nodes take them."""


class _Layer(NamedTuple):
    """What all passes of one call share."""

    problem: Problem
    context: Context
    layouts: Mapping[Pass, str | None]


def _in_usual_order(raw: Array, layout: str | None) -> Array:
    return memory_layouts._transpose_array(raw, layout, None) if layout else raw


class _PassNode(chainer.FunctionNode):
    layer: _Layer
    kind: Pass

    def _compute(self, inputs: Sequence[Array], dtype: Any) -> tuple[Array]:
        self.retain_inputs((0, 1))
        problem, (engine, settings, caller), layouts = self.layer
        shape = problem.shapes(len(inputs[0]))[self.kind]
        out = engine.xp.empty(
            memory_layouts._transpose_shape(shape, None, layouts[self.kind]), dtype
        )
        if self.kind is not _W:  # Chainer leaves a filter's gradient untagged, to add it up.
            self.output_layouts = (layouts[self.kind],)
        raw = {self.kind: out, **dict(zip(_INPUTS[self.kind], inputs, strict=False))}
        x, w, y = (_in_usual_order(raw[role], layouts[role]) for role in (_X, _W, _Y))
        operands = Operands(x, w, y, *inputs[2:])
        runtime.shared.run(engine, problem, self.kind, operands, settings, caller)
        return (out,)

    def backward(
        self, indexes: Sequence[int], grads: Sequence[chainer.Variable]
    ) -> list[chainer.Variable]:
        roles = _INPUTS[self.kind]
        layer = self.layer._replace(context=self.layer.context.for_backward())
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


class _BiasGradient(chainer.FunctionNode):
    def __init__(self, engine: Engine, layout: str | None) -> None:
        self.engine, self.layout = engine, layout

    def check_layout_forward(self, inputs: Sequence[chainer.Variable]) -> None:
        """A gradient has its variable's layout."""

    def forward(self, inputs: Sequence[Array]) -> tuple[Array]:
        images = _in_usual_order(inputs[0], self.layout)
        self.shape = images.shape
        return (self.engine.sum_channels(images),)

    def backward(
        self, indexes: Sequence[int], grads: Sequence[chainer.Variable]
    ) -> list[chainer.Variable]:
        per_channel = chainer.functions.reshape(grads[0], (1, grads[0].size, 1, 1))
        return [chainer.functions.broadcast_to(per_channel, self.shape).as_layout(self.layout)]


def _whole(name: str, values: Sequence[Any], least: int) -> list[int]:
    shown = values[0] if len(set(map(repr, values))) == 1 else tuple(values)
    try:
        numbers = [operator.index(value) for value in values]
    except TypeError:
        raise TypeError(f"{name} must be a whole number, but it is {shown!r}") from None
    if min(numbers) < least:
        raise ValueError(f"{name} must be at least {least}, but it is {shown!r}")
    return numbers


class LayerNode(_PassNode):
    """Stands before one of Chainer's nodes, and takes from it the arguments and type checks."""

    stock: type[chainer.FunctionNode]
    sy: int
    sx: int
    ph: int
    pw: int
    dy: int
    dx: int
    groups: int

    def apply(self, inputs: Sequence[Any]) -> Any:
        self.sy, self.sx = _whole("stride", (self.sy, self.sx), 1)
        self.ph, self.pw = _whole("pad", (self.ph, self.pw), 0)
        self.dy, self.dx = _whole("dilate", (self.dy, self.dx), 1)
        (self.groups,) = _whole("groups", (self.groups,), 1)
        return chainer.FunctionNode.apply(self, inputs)

    def _sizes(self, x: Array, w: Array) -> tuple[Sequence[int], Sequence[int]]:
        """The height and width of the convolution's input, and of its output."""
        raise NotImplementedError

    def forward(self, inputs: Sequence[Array]) -> tuple[Array]:
        image_layout, w_layout = self.input_layouts[:2]
        x, w = _in_usual_order(inputs[0], image_layout), _in_usual_order(inputs[1], w_layout)
        if len(w) % self.groups:
            raise ValueError(f"groups={self.groups} does not divide the {len(w)} rows of W")
        sizes, outs = self._sizes(x, w)
        steps = (self.sy, self.sx), (self.ph, self.pw), (self.dy, self.dx)
        axes = map(Axis, sizes, outs, w.shape[2:], *steps)
        problem = Problem(w.shape[1] * self.groups, len(w), self.groups, *axes)
        context = Context.capture(inputs[1])
        is_special = getattr(self, "cudnn_fast", False) or image_layout or w_layout
        if is_special and not (isinstance(context.engine, GpuEngine) and cudnn_mode().use_cudnn):
            raise RuntimeError("'cudnn_fast' and its memory layouts need CuPy arrays and use_cudnn")
        self.layer = _Layer(problem, context, {_X: image_layout, _W: w_layout, _Y: image_layout})
        return self._compute(inputs, x.dtype)


# These two keep the names of Chainer's nodes, by which exporters and hooks know them.
class Convolution2DFunction(LayerNode, convolution_2d.Convolution2DFunction):
    stock = convolution_2d.Convolution2DFunction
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
    stock = deconvolution_2d.Deconvolution2DFunction
    kind = Pass.BACKWARD_DATA

    def _sizes(self, x: Array, w: Array) -> tuple[Sequence[int], Sequence[int]]:
        self._calc_out_size(x.shape, w.shape)
        return _whole("outsize", (self.outh, self.outw), 0), x.shape[2:]
