"""ONNX-Chainer on a current onnx, and the converters that it has wrong or lacks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy

from chainer_ub.compat._loader import Mend

Names = list[str]
Nodes = Sequence[Any]
_WEIGHTS_ARE_NO_INPUTS = 4  # From this version of the file format on.


class _TensorTypes:
    """Stands for the table that onnx has removed."""

    def __getitem__(self, dtype: numpy.dtype[Any]) -> int:
        from onnx import helper

        return helper.np_dtype_to_tensor_dtype(dtype)


def _settle_format(model: Any) -> None:
    """A runtime refuses a format newer than itself, and folds no weight that is an input."""
    from onnx import helper

    needed = helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    model.ir_version = max(needed, _WEIGHTS_ARE_NO_INPUTS)
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [each for each in model.graph.input if each.name not in weights]
    model.graph.ClearField("input")
    model.graph.input.extend(inputs)


def _mend_tracing(export: ModuleType) -> None:
    """The tracer wraps ``FunctionNode.apply``, and so may a converted link on its first call."""
    import chainer

    tracer = export.RetainInputHook
    enter = tracer.__enter__

    def start(self: Any) -> Any:
        self.applies = applies = [self.org_apply, self.hooked_apply]
        self.hooked_apply = lambda node, inputs: applies[-1](node, inputs)
        self.watcher = chainer.FunctionHook()
        self.watcher.name = f"onnx_chainer_{id(self)}"
        self.watcher.__enter__()  # Under a hook, our layers leave the graph as Chainer makes it.
        return enter(self)

    def stop(self: Any, *error: Any) -> None:
        self.applies.pop()  # Whoever has wrapped the tracer now gets past it.
        self.watcher.__exit__(*error)
        if chainer.FunctionNode.apply is self.hooked_apply:
            chainer.FunctionNode.apply = self.org_apply
        for node, inputs in self.replaced_inputs:
            node.inputs = inputs
        chainer.LinkHook.__exit__(self, *error)

    tracer.__enter__, tracer.__exit__ = start, stop


def _window(node: Any) -> dict[str, Any]:
    if hasattr(node, "stride"):
        strides, pads, dilations = node.stride, node.pad, node.dilate
    else:
        strides, pads, dilations = (node.sy, node.sx), (node.ph, node.pw), (node.dy, node.dx)
    return {
        "kernel_shape": node.inputs[1].shape[2:],
        "strides": strides,
        "pads": tuple(pads),
        "dilations": dilations,
        "group": node.groups,
    }


def _convolution(node: Any, opset: int, inputs: Names, outputs: Names, context: Any) -> Nodes:
    from onnx_chainer.onnx_helper import make_node

    window = _window(node)
    axes = zip(window["pads"], window["strides"], strict=True)
    window["pads"] += tuple(pad + (stride - 1 if node.cover_all else 0) for pad, stride in axes)
    return [make_node("Conv", inputs, outputs, **window)]


def _deconvolution(node: Any, opset: int, inputs: Names, outputs: Names, context: Any) -> Nodes:
    """Given the output's shape, a runtime would ignore the padding and centre the result."""
    from chainer.utils.conv import get_deconv_outsize
    from onnx_chainer.onnx_helper import make_node

    window, sizes = _window(node), node.inputs[0].shape[2:]
    axes = (window[name] for name in ("kernel_shape", "strides", "pads", "dilations"))
    usual = [get_deconv_outsize(*axis, d=d) for *axis, d in zip(sizes, *axes, strict=True)]
    extra = numpy.subtract(node.outs if hasattr(node, "outs") else (node.outh, node.outw), usual)
    window["pads"] += tuple((window["pads"] - extra.clip(max=0)).tolist())
    window["output_padding"] = extra.clip(min=0).tolist()
    return [make_node("ConvTranspose", inputs, outputs, **window)]


def _resize(
    older: Callable[..., Nodes], node: Any, opset: int, inputs: Names, outputs: Names, context: Any
) -> Nodes:
    """Opset 11 is the first that can say where Chainer samples."""
    from onnx_chainer.onnx_helper import GraphBuilder

    if opset < 11:
        return older(node, opset, inputs, outputs, context)
    if node.mode == "nearest":
        grid, how = "asymmetric", {"mode": "nearest", "nearest_mode": "floor"}
    else:
        grid, how = "align_corners" if node.align_corners else "half_pixel", {"mode": "linear"}
    graph, nothing = GraphBuilder(), context.add_const(numpy.zeros(0, "f"), "nothing")
    first_two = context.add_const(numpy.array([0, 1], "int64"), "axes")
    size = context.add_const(numpy.array([node.out_H, node.out_W], "int64"), "size")
    kept = graph.op("Gather", [graph.op("Shape", inputs), first_two])
    operands = [*inputs, nothing, nothing, graph.op("Concat", [kept, size], axis=0)]
    graph.op("Resize", operands, coordinate_transformation_mode=grid, **how)
    return graph.nodes(outputs)


def _lstm(node: Any, opset: int, inputs: Names, outputs: Names, context: Any) -> Nodes:
    """One step. Chainer keeps a unit's four gates side by side."""
    from onnx_chainer.onnx_helper import GraphBuilder

    state, gates = (each.shape for each in node.inputs)
    if state[0] != gates[0]:
        raise ValueError("F.lstm exports only with a batch as large as its state's")
    graph, units = GraphBuilder(), numpy.arange(state[1], dtype="int64")
    a, i, f, o = (
        graph.op("Gather", [inputs[1], context.add_const(4 * units + n, f"gate{n}")], axis=1)
        for n in range(4)
    )
    added = graph.op("Mul", [graph.op("Tanh", [a]), graph.op("Sigmoid", [i])])
    kept = graph.op("Mul", [inputs[0], graph.op("Sigmoid", [f])])
    cell = graph.op_output_named("Add", [added, kept], outputs[:1])
    graph.op_output_named("Mul", [graph.op("Tanh", [cell]), graph.op("Sigmoid", [o])], outputs[1:])
    return graph.nodes()


def _mend_converters(mapping: ModuleType) -> None:
    converters = {
        "Convolution2DFunction": _convolution,
        "ConvolutionND": _convolution,
        "Deconvolution2DFunction": _deconvolution,
        "DeconvolutionND": _deconvolution,
        "ResizeImages": functools.partial(_resize, mapping.functions.convert_ResizeImages),
        "LSTM": _lstm,
    }
    for name, converter in converters.items():
        mapping.converters[name] = mapping.FunctionConverter(converter)


_NO_TABLE = {"from onnx.mapping import NP_TYPE_TO_TENSOR_TYPE": "pass"}
_TABLE = {"NP_TYPE_TO_TENSOR_TYPE": _TensorTypes()}
MENDS = {
    "onnx_chainer.export": Mend(
        {
            **_NO_TABLE,
            "model.ir_version = onnx.IR_VERSION": "_settle_format(model)",
            r"\'onnx<1.7.0\'": "onnx",
        },
        after=_mend_tracing,
        names={**_TABLE, "_settle_format": _settle_format},
    ),
    "onnx_chainer.context": Mend({"onnx.mapping.STORAGE_TENSOR_TYPE_TO_FIELD": "{}"}),
    "onnx_chainer.functions.array": Mend(_NO_TABLE, names=_TABLE),
    "onnx_chainer.functions.math": Mend(_NO_TABLE, names=_TABLE),
    "onnx_chainer.mapping": Mend(after=_mend_converters),
}
