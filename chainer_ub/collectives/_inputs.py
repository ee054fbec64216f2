"""Makes users' arrays fit for an exchange, which works in place on contiguous memory."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy

from chainer_ub._arrays import Array, address_of, module_of

_DLPACK_HOST = 1, 3  # Plain and pinned memory.


def is_tensor(value: object) -> bool:
    """Whether it is PyTorch's, which is never imported here."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _mapped(value: Any, is_leaf: Callable[[Any], bool], change: Callable[[Any], Any]) -> Any:
    if isinstance(value, Mapping):
        return {key: _mapped(each, is_leaf, change) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mapped(each, is_leaf, change) for each in value)
    return change(value) if is_leaf(value) else value


def with_tensors(state: Any) -> Any:
    """A state as ``torch.load`` takes it, which refuses NumPy's arrays."""
    return _mapped(
        state,
        lambda value: isinstance(value, numpy.ndarray),
        lambda array: sys.modules["torch"].from_numpy(array),
    )


def with_arrays(state: Any) -> Any:
    return _mapped(state, is_tensor, lambda tensor: tensor.numpy(force=True))


def on_host(state: Any) -> Any:
    return _mapped(state, is_tensor, lambda tensor: tensor.cpu())


@contextmanager
def on_stream_of(tensors: Sequence[Any]) -> Iterator[None]:
    """Where PyTorch's tensors are on a GPU, CuPy works there, and on PyTorch's current stream."""
    device = next((each.device for each in tensors if is_tensor(each) and each.is_cuda), None)
    if device is None:
        yield
        return
    try:
        import cupy
    except ImportError as error:
        raise ImportError("coding on a GPU needs CuPy: add the cuda12 or cuda13 extra") from error
    stream = sys.modules["torch"].cuda.current_stream(device)
    with cupy.cuda.Device(device.index), cupy.cuda.Stream.from_external(stream):
        yield


def widened(value: Any) -> Any:
    """A float32 copy of a bfloat16 tensor, since NumPy has no such type. Else the value."""
    is_narrow = is_tensor(value) and value.dtype == sys.modules["torch"].bfloat16
    return value.detach().float() if is_narrow else value


def as_array(name: str, value: Any) -> Array:
    """A writable NumPy or CuPy view."""
    if is_tensor(value):
        value = value.detach()
    if not isinstance(value, numpy.ndarray):
        if not hasattr(value, "__dlpack_device__"):
            kind = type(value).__name__
            raise TypeError(f"{name!r} is a {kind}; it must be a NumPy, CuPy or DLPack array")
        if value.__dlpack_device__()[0] not in _DLPACK_HOST:
            import cupy

            return value if isinstance(value, cupy.ndarray) else cupy.from_dlpack(value)
        view = numpy.from_dlpack(value)
        if not view.flags.writeable:
            # Before DLPack 1.0 NumPy cannot tell, and exporters refuse what is read-only.
            value.__dlpack__()
            interface = {**view.__array_interface__, "data": (view.ctypes.data, False)}
            view = numpy.asarray(types.SimpleNamespace(__array_interface__=interface, owner=view))
        return view
    if not value.flags.writeable:
        raise ValueError(f"{name!r} is read-only, but its mean is written in place")
    return value


def is_plain(array: Array) -> bool:
    flags = array.flags
    on_gpu = module_of(array) is not numpy
    return bool(flags.c_contiguous and (on_gpu or (flags.writeable and flags.aligned)))


def needing_copies(arrays: Sequence[Array]) -> list[int]:
    """Which are not plain, or share memory with another. Those left can be changed one by one."""
    needing, end = [index for index, array in enumerate(arrays) if not is_plain(array)], 0
    plain = set(range(len(arrays))).difference(needing)
    if len(plain) < 2:
        return needing
    for start, index in sorted((address_of(arrays[index]), index) for index in plain):
        if start < end:
            needing.append(index)
        else:
            end = start + arrays[index].nbytes
    return needing
