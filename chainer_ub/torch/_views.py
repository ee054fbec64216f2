"""PyTorch's tensors as the arrays that an exchange works on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from chainer_ub._arrays import Array
from chainer_ub.collectives._inputs import as_array

Order = tuple[int, ...]
Parameters = dict[str, torch.nn.Parameter]


def array_of(tensor: torch.Tensor) -> Array:
    """NumPy's or CuPy's view."""
    return tensor.detach().numpy() if tensor.is_cpu else as_array("a tensor", tensor)


def tensor_of(array: Array) -> torch.Tensor:
    return torch.from_numpy(array) if hasattr(array, "ctypes") else torch.from_dlpack(array)


def real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def wide(tensor: torch.Tensor) -> torch.Tensor:
    """Itself in float32 and float64, and else a float32 copy."""
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def gpu_of(tensors: Iterable[torch.Tensor]) -> int | None:
    """The one that holds them all, or None for the host."""
    devices = {tensor.device for tensor in tensors} or {torch.device("cpu")}
    if len(devices) > 1 or (device := devices.pop()).type not in ("cpu", "cuda"):
        places = " and ".join(sorted(map(str, devices or [device])))
        raise ValueError(
            f"the parameters must be on the CPU or on one CUDA device, not on {places}"
        )
    return device.index if device.type == "cuda" else None


def order_of(tensor: torch.Tensor) -> Order:
    """Its axes as they lie in memory, which for ``channels_last`` is (0, 2, 3, 1)."""
    axes = range(tensor.ndim)
    return tuple(axes if tensor.is_contiguous() else sorted(axes, key=lambda a: -tensor.stride(a)))


def inverse(order: Sequence[int]) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def spread(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """The values that ``spread_values`` takes of its array, in any type and layout."""
    flat = (tensor if tensor.is_contiguous() else tensor.permute(order_of(tensor))).reshape(-1)
    stride = flat.numel() // count | 1
    return flat[: stride * count : stride]


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """Without DDP and ``torch.compile`` around it, so that names do not depend on them."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    inner = dict(model.named_children()).get("_orig_mod")
    return model if inner is None else unwrapped(inner)
