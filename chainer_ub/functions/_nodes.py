"""The function nodes.

Convolution is linear in each of x, w and y's gradient, so its three passes are one another's
derivatives: one ``backward`` serves them all, to any order.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import chainer
from chainer.functions.connection import convolution_2d, deconvolution_2d
from chainer.utils import conv

from chainer_ub.convolution import runtime
from chainer_ub.convolution.cpu.engine import current_engine
from chainer_ub.convolution.problem import Array, Axis, Operands, Pass, Problem
from chainer_ub.functions._context import Context

_X, _W, _Y = Pass.BACKWARD_DATA, Pass.BACKWARD_FILTER, Pass.FORWARD
_INPUTS = {_Y: (_X, _W), _X: (_Y, _W), _W: (_X, _Y)}
"""The operands that each pass reads, in the order in which Chainer's nodes take them."""


class _PassNode(chainer.FunctionNode):
    problem: Problem
    kind: Pass
    context: Context

    def _compute(self, inputs: Sequence[Array], dtype: Any) -> tuple[Array]:
        self.retain_inputs((0, 1))
        problem, images, engine = self.problem, len(inputs[0]), current_engine()
        shape = (problem.x_shape(images), problem.w_shape, problem.y_shape(images))[self.kind]
        arrays = dict(zip(_INPUTS[self.kind], inputs, strict=False))
        out = arrays[self.kind] = engine.xp.empty(shape, dtype)
        operands = Operands(arrays[_X], arrays[_W], arrays[_Y], *inputs[2:])
        runtime.shared.run(engine, problem, self.kind, operands, *self.context)
        return (out,)

    def _backward(self, indexes: Sequence[int], grad: chainer.Variable) -> list[chainer.Variable]:
        roles, context = _INPUTS[self.kind], self.context.for_backward()
        known = {self.kind: grad, **dict(zip(roles, self.get_retained_inputs(), strict=True))}

        def gradient(index: int) -> Sequence[chainer.Variable]:
            if index == 2:
                return _BiasGradient().apply((grad,))
            kind = roles[index]
            node = _Gradient(self.problem, kind, context, known[kind].dtype)
            return node.apply([known[role] for role in _INPUTS[kind]])

        return [gradient(index)[0] for index in indexes]


class _Gradient(_PassNode):
    def __init__(self, problem: Problem, kind: Pass, context: Context, dtype: Any) -> None:
        self.problem, self.kind, self.context, self.dtype = problem, kind, context, dtype

    @property
    def label(self) -> str:
        return ("Deconvolution2DFunction", "Convolution2DGradW", "Convolution2DFunction")[self.kind]

    @property
    def _impl_name(self) -> str:
        return self.label  # What Chainer's profiling hooks report.

    def forward(self, inputs: Sequence[Array]) -> tuple[Array]:
        return self._compute(inputs, self.dtype)

    def backward(
        self, indexes: Sequence[int], grads: Sequence[chainer.Variable]
    ) -> list[chainer.Variable]:
        return self._backward(indexes, grads[0])


class _BiasGradient(chainer.FunctionNode):
    def forward(self, inputs: Sequence[Array]) -> tuple[Array]:
        return (current_engine().sum_channels(inputs[0]),)

    def backward(
        self, indexes: Sequence[int], grads: Sequence[chainer.Variable]
    ) -> list[chainer.Variable]:
        per_channel = chainer.functions.reshape(grads[0], (1, grads[0].size, 1, 1))
        return [chainer.functions.broadcast_to(per_channel, self.inputs[0].shape)]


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
        x, w = inputs[:2]
        if len(w) % self.groups:
            raise ValueError(f"groups={self.groups} does not divide the {len(w)} rows of W")
        sizes, outs = self._sizes(x, w)
        steps = (self.sy, self.sx), (self.ph, self.pw), (self.dy, self.dx)
        axes = map(Axis, sizes, outs, w.shape[2:], *steps)
        self.problem = Problem(w.shape[1] * self.groups, len(w), self.groups, *axes)
        self.context = Context.capture(w)
        if isinstance(x, chainer.backends.cuda.ndarray):
            return self.forward_gpu(inputs)
        if getattr(self, "cudnn_fast", False) or any(self.input_layouts):
            raise RuntimeError("'cudnn_fast' and its memory layouts need CuPy arrays")
        return self._compute(inputs, x.dtype)

    def backward(
        self, indexes: Sequence[int], grads: Sequence[chainer.Variable]
    ) -> list[chainer.Variable]:
        if isinstance(grads[0].raw_array, chainer.backends.cuda.ndarray):
            return self.stock.backward(self, indexes, grads)
        return self._backward(indexes, grads[0])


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
