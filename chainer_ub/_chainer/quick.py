"""Applies nodes and runs backward passes, for NumPy arrays, with less of Python than Chainer takes.

Both build the graph and the gradients that Chainer's code would, and leave to it whatever is
unusual: other devices, layouts, debug mode, static graphs, and function hooks.
"""

from __future__ import annotations

import heapq
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import chainer
import numpy
from chainer import _backprop_utils
from chainer.variable import Variable, VariableNode, _check_grad_type

from chainer_ub._arrays import Array
from chainer_ub._chainer.deferred import Deferred, deferred_in
from chainer_ub._chainer.layers import QuickChecks, check_stock_types

_GLOBAL, _LOCAL = vars(chainer.global_config), chainer.config._local
_IDLE_LAYOUT_CHECKS = chainer.FunctionNode.check_layout_forward, QuickChecks.check_layout_forward
_NO_LAYOUT = (None,)


def variable_of(array: Array, requires_grad: bool) -> Variable:
    """Of a NumPy array or a ``Deferred``."""
    variable, node = object.__new__(Variable), object.__new__(VariableNode)
    variable._requires_grad = node._requires_grad = requires_grad
    variable._loss_scale = variable._grad_var = variable._device = variable._grad = None
    variable._layout = node._layout = node.name = None
    variable._grad_valid = True
    variable._data = [array] if type(array) is numpy.ndarray else array
    variable._node, node._variable = node, weakref.ref(variable)
    node.dtype, node.shape = array.dtype, array.shape
    return variable


def _finish_as_chainer(
    proceed: Callable[..., Any], node: chainer.FunctionNode, inputs: Any, outputs: Any
) -> Any:
    """Forward has run, and may not run twice."""
    retained = node._input_indexes_to_retain, node._output_indexes_to_retain

    def forward(arrays: Any) -> Any:
        node._input_indexes_to_retain, node._output_indexes_to_retain = retained
        return outputs

    node.forward = forward
    try:
        with chainer.using_config("type_check", False):
            return proceed(node, inputs)
    finally:
        del node.forward


def apply(proceed: Callable[..., Any], node: chainer.FunctionNode, inputs: Sequence[Any]) -> Any:
    """``FunctionNode.apply``, which is ``proceed``."""
    settings = _GLOBAL | _LOCAL.__dict__
    if (
        settings["debug"]
        or settings["schedule_func"] is not None
        or node._local_function_hooks
        or chainer.get_function_hooks()
        or not inputs
    ):
        return proceed(node, inputs)
    variables, arrays, requires_grad = [], [], False
    for x in inputs:
        if type(x) is numpy.ndarray:
            x = variable_of(x, False)
        elif not isinstance(x, Variable) or x._layout is not None:
            return proceed(node, inputs)
        held = x._data
        if type(held) is not list and held.is_pending and held.serves(node):
            arrays.append(held)
        elif type(array := held[0]) is numpy.ndarray:
            arrays.append(array)
        else:
            return proceed(node, inputs)
        variables.append(x)
        requires_grad |= x._requires_grad

    given, records = tuple(arrays), settings["enable_backprop"]
    node._input_layouts = _NO_LAYOUT * len(given)
    if isinstance(node, QuickChecks):
        if settings["type_check"]:
            node._check_data_type_forward(given)
        if node.defers and records and requires_grad:
            node.prepare_to_defer(variables)
    elif settings["type_check"]:
        check_stock_types(node, given)
    if getattr(node.check_layout_forward, "__func__", None) not in _IDLE_LAYOUT_CHECKS:
        node.check_layout_forward(variables)
    node._input_indexes_to_retain = node._output_indexes_to_retain = None
    outputs = node.forward(given)

    layouts = node._output_layouts
    is_usual = type(outputs) is tuple and not (layouts and any(layouts))
    for y in outputs if is_usual else ():
        is_usual &= type(y) is numpy.ndarray or isinstance(y, Deferred)
    if not is_usual or (node.is_elementwise and (layouts or len(outputs) != 1)):
        return _finish_as_chainer(proceed, node, inputs, outputs)
    node._output_count, node._output_layouts = len(outputs), _NO_LAYOUT * len(outputs)
    results = tuple([variable_of(y, requires_grad) for y in outputs])
    if records:
        node.inputs = sources = tuple([x._node for x in variables])
        node.rank = rank = max([source._rank for source in sources])
        node.outputs = tuple([weakref.ref(y._node) for y in results])
        node.lazy_grad_sum = settings["lazy_grad_sum"]
        for y in results:
            y._node._creator_node, y._node._rank = node, rank + 1
        for index in node._input_indexes_to_retain or ():
            variables[index].retain_data()
        if (retained := node._output_indexes_to_retain) is not None:
            node._retained_output_data = tuple([outputs[index] for index in retained])
            for index in retained:
                results[index]._node._data = outputs[index]
    return results


def _held(gradient: Variable) -> Array:
    return deferred_in(gradient) or gradient.raw_array


def node_backward(
    add: Callable[[list[Variable]], None],
    proceed: Callable[..., None],
    node: chainer.FunctionNode,
    indexes: tuple[int, ...],
    gys: tuple[Variable | None, ...],
    terms: dict[VariableNode, list[Variable]],
    is_debug: bool,
) -> None:
    """Chainer's step, which is ``proceed``. ``add`` may replace two terms by their sum."""
    accumulates = type(node).backward_accumulate is not chainer.FunctionNode.backward_accumulate
    if is_debug or accumulates or node.stack or "backward_accumulate" in vars(node):
        return proceed(node, indexes, gys, terms, is_debug)
    gxs, inputs = node.backward(indexes, gys), node.inputs
    if len(gxs) == len(inputs):
        gxs = [gxs[index] for index in indexes]
    elif len(gxs) != len(indexes):
        counts = " or ".join(map(str, sorted({len(inputs), len(indexes)}, reverse=True)))
        wrong = f"number of gradients returned from backward is incorrect: {len(gxs)}"
        raise ValueError(node._get_error_message(f"{wrong} != expected {counts}"))
    for index, gx in zip(indexes, gxs, strict=True):
        if gx is not None and _held(gx) is not None:
            terms[inputs[index]].append(gx)
    gx = gxs = None  # Only a term that nothing else holds can take the sum.
    for each in () if node.lazy_grad_sum else terms.values():
        if len(each) > 1:
            add(each)
            _backprop_utils._reduce(each)


def _step_with_care(node: chainer.FunctionNode, *arguments: Any) -> None:
    """On the node's device, and between its hooks."""
    arrays = tuple([x.data for x in node.inputs])
    gradients = tuple([None if gy is None else gy.raw_array for gy in arguments[1]])
    hooks = list((node._local_function_hooks or {}).values())
    with chainer.using_device(chainer.backend.get_device_from_array(*arrays, *gradients)):
        for hook in hooks:
            hook.backward_preprocess(node, arrays, gradients)
        _backprop_utils.backprop_step(node, *arguments)
        for hook in hooks:
            hook.backward_postprocess(node, arrays, gradients)


def _is_on_host(array: Array) -> bool:
    return array is None or type(array) is numpy.ndarray or isinstance(array, Deferred)


def _step(node: chainer.FunctionNode, table: Any) -> list[VariableNode]:
    """Runs one node backward, and returns the inputs that have a gradient."""
    inputs, gys, is_usual = node.inputs, [], not node._local_function_hooks
    for reference in node.outputs:
        y = reference()
        gys.append(gy := None if y is None or y._creator_node is None else table.pop(y))
        is_usual &= gy is None or _is_on_host(_held(gy))
    indexes, terms = [], {}
    for index, x in enumerate(inputs):
        is_usual &= _is_on_host(x._data)
        if x._requires_grad:
            indexes.append(index)
            terms[x] = table.get_as_list(x)
    if indexes:
        run = _backprop_utils.backprop_step if is_usual else _step_with_care
        run(node, tuple(indexes), tuple(gys), terms, False)
    for x, gxs in terms.items():
        for gx in gxs:
            if gx is not None and not (
                is_usual
                and _is_on_host(array := _held(gx))
                and (array.shape, array.dtype, None) == (x.shape, x.dtype, x._layout)
            ):
                _check_grad_type(node, x, True, gx.raw_array)
    return [x for x, gxs in terms.items() if gxs]


def backward(proceed: Callable[..., None], outputs: Any, retain: bool, scale: Any) -> None:
    """Chainer's backward pass, which is ``proceed``. Nodes run in its order: by falling rank."""
    if retain or chainer.is_debug() or chainer.get_function_hooks():
        return proceed(outputs, retain, scale)
    table = _backprop_utils.GradTable(accumulate_grad_inputs=True)
    waiting: list[tuple[int, int, chainer.FunctionNode]] = []
    seen: set[chainer.FunctionNode] = set()
    leaves = set()
    for y, gy in outputs:
        table.accumulate(y, gy)
    reached = [y for y, _ in outputs]
    while True:
        for x in reached:
            if (creator := x._creator_node) is None:
                leaves.add(x)
            elif creator not in seen:
                heapq.heappush(waiting, (-creator.rank, len(seen), creator))
                seen.add(creator)
        if not waiting:
            break
        reached = _step(heapq.heappop(waiting)[2], table)
    for leaf in leaves:
        gradient = table.pop(leaf)
        if (variable := leaf.get_variable_or_none()) is not None:
            variable._set_grad_var_without_check(gradient)
            variable._loss_scale = scale
    table.assert_no_grads()
