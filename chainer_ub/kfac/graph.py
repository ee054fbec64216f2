"""Finds where a graph uses given parameters, and shows those functions' backward passes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import chainer
from chainer.functions.array.reshape import Reshape
from chainer.functions.array.swapaxes import Swapaxes
from chainer.functions.array.transpose import Transpose
from chainer.functions.connection.linear import LinearFunction

from chainer_ub._arrays import Array
from chainer_ub._chainer.layouts import in_usual_order
from chainer_ub.kfac.blocks.base import Call

_REARRANGING = Reshape, Swapaxes, Transpose


def _source(node: Any) -> Any:
    """The variable node that this one only rearranges, or itself."""
    while isinstance(node.creator_node, _REARRANGING):
        node = node.creator_node.inputs[0]
    return node


class Graph:
    """Everything behind some variable nodes."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self.leaves: dict[Any, int] = {}
        """With the least rank of the functions that take each. Backward goes by falling rank."""
        self.leading_axis = 0
        """Of the array nearest to the loss: the batch size, if no layer tells it."""
        self._uses: dict[Any, list[tuple[Any, bool]]] = {}
        self._unflattened: dict[Any, int] = {}
        functions = list(dict.fromkeys(r.creator_node for r in roots if r.creator_node))
        seen = set(functions)
        for function in functions:  # It grows.
            for node in function.inputs:
                creator = node.creator_node
                if creator is None:
                    self.leaves[node] = min(function.rank, self.leaves.get(node, function.rank))
                elif creator not in seen:
                    seen.add(creator)
                    functions.append(creator)
                if not self.leading_axis and node.shape:
                    self.leading_axis = node.shape[0]
                source = _source(node)
                if source.creator_node is None and not isinstance(function, _REARRANGING):
                    is_direct = source is node and node is not function.inputs[0]
                    self._uses.setdefault(source, []).append((function, is_direct))
            if isinstance(function, Reshape):
                self._note_batch_axes(function)

    def _note_batch_axes(self, reshape: Any) -> None:
        """``n_batch_axes`` leaves one trace: the output is given its batch axes back."""
        flat, restored = reshape.inputs[0], reshape.outputs[0]()
        is_linear = isinstance(flat.creator_node, LinearFunction) and restored is not None
        if is_linear and len(restored.shape) > 2 and restored.shape[-1] == flat.shape[-1]:
            self._unflattened[flat.creator_node] = restored.shape[0]

    def calls(self, params: Sequence[Any]) -> list[Call]:
        """The functions that take the first of the parameters, each once."""
        own, calls = {param.node for param in params}, []
        for function, is_direct in dict(self._uses.get(params[0].node, ())).items():
            others = [
                (node, layout)
                for node, layout in zip(function.inputs, function.input_layouts, strict=True)
                if _source(node) not in own
            ]
            if not others or not others[0][0].shape or 0 in others[0][0].shape:
                continue
            node, layout = others[0]
            x = None if node.data is None else in_usual_order(node.data, layout)
            samples = self._unflattened.get(function, node.shape[0])
            reads_data = not node.requires_grad or _source(node).creator_node is None
            calls.append(Call(function, x, samples, is_direct, reads_data))
        return calls


class _Watcher(chainer.FunctionHook):
    def __init__(self, receive: Callable[[Any, Array], None]) -> None:
        self.receive = receive

    def backward_preprocess(self, function: Any, inputs: Any, gradients: Sequence[Array]) -> None:
        if gradients[0] is not None:
            self.receive(function, in_usual_order(gradients[0], function.output_layouts[0]))


@contextlib.contextmanager
def watching(functions: Sequence[Any], receive: Callable[[Any, Array], None]) -> Iterator[None]:
    """Inside, ``receive`` is given each of the functions with its output's gradient."""
    watcher = _Watcher(receive)
    name = f"chainer_ub.kfac-{id(watcher)}"
    for function in functions:
        function.add_hook(watcher, name)
    try:
        yield
    finally:
        for function in functions:
            function.delete_hook(name)
