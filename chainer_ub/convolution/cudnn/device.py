"""One GPU, as the engine sees it through CuPy."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy

from chainer_ub.convolution.cudnn.binding import Cudnn, Owned
from chainer_ub.convolution.problem import Array, ceil_div

_BLOCK = 256
_MOST_BLOCKS = 2**16  # Each thread loops over what is left.
KERNEL_TYPES = {"float16": "__half", "float32": "float", "float64": "double"}


def kernel_source(dtype: str) -> str:
    wide = "double" if dtype == "float64" else "float"
    body = Path(__file__).with_name("kernels.cu").read_text()
    return (
        f"#include <cuda_fp16.h>\ntypedef {KERNEL_TYPES[dtype]} Real;\ntypedef {wide} Wide;\n{body}"
    )


class Device:
    """Its methods expect it to be the current device, as it is inside a Chainer function."""

    def __init__(self, cupy: ModuleType, index: int) -> None:
        self.cupy = cupy
        properties = cupy.cuda.runtime.getDeviceProperties(index)
        self.description = (
            f"{properties['name'].decode()}; sm_{properties['major']}{properties['minor']}; "
            f"{properties['multiProcessorCount']} multiprocessors; "
            f"CUDA {cupy.cuda.runtime.runtimeGetVersion()}; CuPy {cupy.__version__}"
        )
        self._local = threading.local()
        self._kernel = functools.cache(self._compile)

    def pointer(self, array: Array) -> int:
        return int(array.data.ptr)

    def synchronize(self) -> None:
        self.cupy.cuda.get_current_stream().synchronize()

    def handle(self, cudnn: Cudnn) -> Owned:
        """This thread's handle, set to CuPy's current stream."""
        if not hasattr(self._local, "handle"):
            self.cupy.cuda.runtime.free(0)  # Makes sure that the device's context exists.
            self._local.handle = cudnn.create_handle()
        cudnn.call("cudnnSetStream", self._local.handle, self.cupy.cuda.get_current_stream().ptr)
        return self._local.handle

    def _compile(self, name: str, dtype: str) -> Any:
        return self.cupy.RawKernel(kernel_source(dtype), name)

    def launch(
        self, name: str, count: int, images: Array, out: Array, sizes: Sequence[int]
    ) -> None:
        """Runs a kernel of kernels.cu over ``count`` elements."""
        steps = [stride // images.itemsize for stride in images.strides]
        numbers = map(numpy.int64, (count, *images.shape, *steps, *sizes))
        blocks = min(ceil_div(count, _BLOCK), _MOST_BLOCKS)
        self._kernel(name, images.dtype.name)((blocks,), (_BLOCK,), (images, out, *numbers))
