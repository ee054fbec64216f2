"""What our layers need of the insides of Chainer's nodes, links and settings."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import chainer
from chainer.backends import cuda
from chainer.functions.normalization import batch_normalization

from chainer_ub._arrays import Array, Shape

_REMEMBERED = 4096
_passed: set[tuple[Any, ...]] = set()


class QuickChecks(chainer.FunctionNode):
    """Runs Chainer's type checks once for each kind of call. They cost as much as a tiny layer."""

    makes_its_output = False
    """Whether that is never a view of an input, though it may be a view."""
    defers = False
    """Whether ``quick.apply`` calls ``prepare_to_defer``, when it records the graph."""

    def prepare_to_defer(self, inputs: Sequence[chainer.Variable]) -> None:
        """The coming ``forward`` may return a ``Deferred``."""

    def kept_input(self, index: int) -> Array:
        """The array that ``get_retained_inputs`` would show, without making a variable for it."""
        node = self.inputs[index]
        variable = node.get_variable_or_none()
        return node.data if variable is None else variable.raw_array

    def check_options(self) -> None:
        """Raises for options that would break the type checks. It is called before ``apply``."""

    def checked_options(self) -> Hashable:
        """All that the checks read, besides the inputs' shapes, types and layouts."""
        return None

    def check_layout_forward(self, inputs: Sequence[chainer.Variable]) -> None:
        if any(self._input_layouts):
            super().check_layout_forward(inputs)

    def _check_data_type_forward(self, arrays: Sequence[Array]) -> None:
        inputs = [None if array is None else (array.shape, array.dtype) for array in arrays]
        call = type(self), self.checked_options(), self._input_layouts, *inputs
        if call not in _passed:
            super()._check_data_type_forward(arrays)
            _remember(call)


def is_layers_output(x: chainer.Variable) -> bool:
    """Then no script fills its memory again, and a deferred array may read it later."""
    node = x.creator_node
    return isinstance(node, QuickChecks) and (node.makes_its_output or x.array.base is None)


def _remember(call: tuple[Any, ...]) -> None:
    if len(_passed) >= _REMEMBERED:
        _passed.clear()
    _passed.add(call)


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def check_stock_types(node: chainer.FunctionNode, arrays: Sequence[Array]) -> None:
    """Once for each kind of call, if the node is Chainer's and holds nothing but plain values."""
    kind = type(node)
    has_own_check = "check_type_forward" in vars(node)
    if kind.check_type_forward is chainer.FunctionNode.check_type_forward and not has_own_check:
        return
    options = tuple(vars(node).items())
    call = kind, options, *[(array.shape, array.dtype) for array in arrays]
    with contextlib.suppress(TypeError):  # An option has no hash.
        if call in _passed:
            return
    node._check_data_type_forward(arrays)
    is_stock = kind.__module__.startswith("chainer.")
    if is_stock and _is_plain(after := tuple(vars(node).items())) and after == options:
        _remember(call)


def initialize_weights(link: chainer.Link, in_channels: int) -> None:
    link._initialize_params(in_channels)


def raw_shape(shape: Shape, layout: str) -> Shape:
    return chainer.memory_layouts._transpose_shape(shape, None, layout)


def settle_outsize(deconvolution: chainer.FunctionNode, x: Array, w: Array) -> None:
    deconvolution._calc_out_size(x.shape, w.shape)


def weight_type(linear_gradient: chainer.FunctionNode) -> Any:
    return linear_gradient._w_dtype


def normalize_by(node: chainer.FunctionNode, selector: Callable[..., object]) -> None:
    """Unless the node has a selector of its own, as ChainerMN's, which exchanges statistics."""
    if node._impl_selector is batch_normalization._impl_selector:
        node._impl_selector = selector


def settle_axes(normalization: chainer.FunctionNode, x: Array, gamma: Array) -> None:
    """Sets the attributes that Chainer's forward would, for its backward."""
    axis = batch_normalization._compute_axis(x.ndim, gamma.ndim, normalization.axis)
    keys = batch_normalization._compute_key_axis(x.ndim, gamma.ndim, axis)
    normalization.axis, normalization.key_axis = axis, keys
    normalization.expander = tuple(slice(None) if i in keys else None for i in range(x.ndim))


def record_pooling(node: chainer.FunctionNode, x: Array, has_indexes: bool) -> None:
    """For Chainer's derivatives. Without indexes, they find the winners again, as after cuDNN."""
    node._in_shape, node._in_dtype = x.shape, x.dtype
    node._cudnn_pool = None if has_indexes else True


def will_recompute() -> bool:
    """Whether this is the first forward of ``F.forget``."""
    return chainer.config._will_recompute


def is_cudnn_turned_off() -> bool:
    """By ``CHAINER_CUDNN=0``."""
    return getattr(cuda, "_cudnn_disabled_by_user", False)


def cupy_import_error() -> Exception:
    return cuda._resolution_error
