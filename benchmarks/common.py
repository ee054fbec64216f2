"""What the benchmarks share: the layers, fair timing, and a record of the machine."""

from __future__ import annotations

import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import chainer
import numpy
import threadpoolctl

from chainer_ub.convolution import runtime
from chainer_ub.convolution.cpu.engine import current_engine

T = TypeVar("T")


def pair(value: int | tuple[int, int]) -> tuple[int, int]:
    return value if isinstance(value, tuple) else (value, value)


class Layer(NamedTuple):
    name: str
    in_channels: int
    size: int
    out_channels: int
    kernel: int | tuple[int, int]
    stride: int = 1
    pad: int | tuple[int, int] = 0
    groups: int = 1

    def shapes(self, batch: int) -> tuple[tuple[int, ...], ...]:
        """Of x, W and the gradient of y."""
        kernel, pad = pair(self.kernel), pair(self.pad)
        out = [(self.size + 2 * p - k) // self.stride + 1 for k, p in zip(kernel, pad, strict=True)]
        return (
            (batch, self.in_channels, self.size, self.size),
            (self.out_channels, self.in_channels // self.groups, *kernel),
            (batch, self.out_channels, *out),
        )

    def arrays(self, batch: int) -> list[numpy.ndarray]:
        random = numpy.random.default_rng(0)
        return [random.standard_normal(shape, numpy.float32) for shape in self.shapes(batch)]

    def three_passes(self, convolution_2d: Callable[..., Any], x: Any, w: Any, gy: Any) -> Any:
        """Forward and both gradients, as (y, gx, gW)."""
        x, w = chainer.Variable(x), chainer.Variable(w)
        y = convolution_2d(x, w, stride=self.stride, pad=self.pad, groups=self.groups)
        y.grad = gy
        y.backward()
        return y.array, x.grad, w.grad


SUITE = (
    Layer("AlexNet conv1", 3, 227, 96, 11, stride=4),
    Layer("AlexNet conv2", 96, 27, 256, 5, pad=2),
    Layer("AlexNet conv3", 256, 13, 384, 3, pad=1),
    Layer("ResNet stem", 3, 224, 64, 7, stride=2, pad=3),
    *(Layer(f"ResNet 3x3, {64 << i}", 64 << i, 56 >> i, 64 << i, 3, pad=1) for i in range(4)),
    Layer("ResNet 3x3, strided", 128, 56, 128, 3, stride=2, pad=1),
    Layer("ResNet 1x1", 256, 56, 64, 1),
    Layer("VGG conv3", 256, 56, 256, 3, pad=1),
    Layer("ResNeXt", 256, 28, 256, 3, pad=1, groups=32),
    Layer("MobileNet depthwise", 128, 28, 128, 3, pad=1, groups=128),
    Layer("ResNet 1x1, wide", 512, 7, 2048, 1),
    Layer("CIFAR 3x3, 16", 16, 32, 16, 3, pad=1),
    Layer("CIFAR 3x3, 512", 512, 4, 512, 3, pad=1),
    Layer("MobileNet 1x1", 24, 56, 144, 1),
    Layer("EfficientNet 5x5", 672, 14, 672, 5, stride=2, pad=2, groups=672),
    Layer("Inception 1x7", 128, 17, 128, (1, 7), pad=(0, 3)),
    Layer("DCGAN 4x4", 128, 16, 256, 4, stride=2, pad=1),
)
ALEXNET = (
    *SUITE[:3],
    Layer("AlexNet conv4", 384, 13, 384, 3, pad=1),
    Layer("AlexNet conv5", 384, 13, 256, 3, pad=1),
)


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def interleaved(contenders: Mapping[Any, Callable[[], object]], repeats: int) -> dict[Any, float]:
    """Each contender's median seconds. They take turns, after one untimed run each."""
    times: dict[Any, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats + 1):
        for name, run in contenders.items():
            time.sleep(0.05)  # Idle BLAS threads spin for a while, at the next one's expense.
            times[name].append(seconds(run))
    return {name: statistics.median(each[1:]) for name, each in times.items()}


class Timed(runtime.Runtime):
    """Adds up the seconds of its passes, and those among them that went to finding options."""

    passes = tuning = 0.0

    def run(self, *arguments: Any) -> None:
        self.passes += seconds(lambda: runtime.Runtime.run(self, *arguments))

    def _choose(self, *arguments: Any) -> Any:
        found: list[Any] = []
        self.tuning += seconds(lambda: found.append(runtime.Runtime._choose(self, *arguments)))
        return found[0]


@contextmanager
def empty_database() -> Iterator[None]:
    """Plans come from this run's measurements alone. Child processes inherit the database."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CHAINER_UB_CACHE"] = os.path.join(folder, "measurements.sqlite")
        runtime.shared = runtime.Runtime()
        with chainer.using_config("ub_show_tuning", False):
            yield


def thread_counts() -> list[int]:
    """One, then all."""
    current_engine()  # Loads SciPy's BLAS, so that limits reach it.
    return sorted({1, max(pool["num_threads"] for pool in threadpoolctl.threadpool_info())})


def status(field: str) -> int:
    """Bytes, from Linux's account of this process."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def print_machine() -> None:
    print(f"NumPy {numpy.__version__}; {current_engine().key}")
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        if name in os.environ:
            print(f"{name} is set and may slow BLAS: run under `env -u {name}`.")
