"""Ours at three limits beside undivided cuDNN, stock Chainer and PyTorch, in true float32.

Ours at 64 MiB and PyTorch also run with TF32, which is PyTorch's default for convolution. Prints a
JSON object for each case as it finishes; gpu_check.py makes them a table. `undivided` is the
fastest single cuDNN call that fits the limit. `--device cpu --batch 2` is a dry run.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import importlib.util
import json
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import chainer
import chainer.functions as F
from common import ALEXNET, SUITE, Layer, empty_database

import chainer_ub as ub
from chainer_ub.convolution import runtime, tuner
from chainer_ub.tools import _models

LIMITS = 512, 64, 8  # The largest first: the others then reuse its measurements.
NETWORKS = {"alexnet": 256, "resnet18": 128, "resnet50": 64}
SAMPLE_SECONDS = 0.02
# The batch, the channels in and out, the input's sizes, the kernel's side and the stride.
OTHER_DIMENSIONS = {
    "1-D, 7 taps": (256, 64, 64, (1024,), 7, 1),
    "3-D 3x3x3": (16, 32, 32, (32, 32, 32), 3, 1),
    "3-D 3x3x3, strided": (16, 32, 64, (32, 32, 32), 3, 2),
}

Step = Callable[[], Any]


def load_torch() -> Any:
    import torch

    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.matmul.allow_tf32 = False  # Its default, and CuPy's.
    return torch


def layer_steps(
    device: Any, layers: Sequence[Layer], batch: int
) -> tuple[Step, Callable[[], Step]]:
    random = device.xp.random.default_rng(0)
    cases = [
        (layer, [random.standard_normal(shape, dtype="float32") for shape in layer.shapes(batch)])
        for layer in layers
    ]

    def step() -> Any:
        return [layer.three_passes(F.convolution_2d, *arrays)[0] for layer, arrays in cases][-1]

    def make_torch_step() -> Step:
        torch = load_torch()

        def three_passes(layer: Layer, arrays: list[Any]) -> Any:
            x, w, gy = arrays
            y = torch.conv2d(x, w, None, layer.stride, layer.pad, 1, layer.groups)
            torch.autograd.grad(y, (x, w), gy)
            return y.detach()

        shared = [
            (layer, [torch.from_dlpack(a).requires_grad_() for a in arrays])
            for layer, arrays in cases
        ]
        return lambda: [three_passes(*case) for case in shared][-1]

    return step, make_torch_step


def nd_steps(device: Any, shape: Sequence[Any], batch: int) -> tuple[Step, Callable[[], Step]]:
    channels, filters, sizes, side, stride = shape
    outs, pad = [(size - 1) // stride + 1 for size in sizes], side // 2
    shapes = (batch, channels, *sizes), (filters, channels, *[side] * len(sizes))
    random = device.xp.random.default_rng(0)
    arrays = [
        random.standard_normal(s, dtype="float32") for s in (*shapes, (batch, filters, *outs))
    ]

    def step() -> Any:
        x, w, gy = map(chainer.Variable, arrays)
        y = F.convolution_nd(x, w, stride=stride, pad=pad)
        chainer.grad([y], [x, w], [gy])
        return y.array

    def make_torch_step() -> Step:
        torch = load_torch()
        x, w, gy = (torch.from_dlpack(a).requires_grad_() for a in arrays)

        def torch_step() -> Any:
            y = getattr(torch, f"conv{len(sizes)}d")(x, w, None, stride, pad)
            torch.autograd.grad(y, (x, w), gy)
            return y.detach()

        return torch_step

    return step, make_torch_step


def network_steps(device: Any, name: str, batch: int) -> tuple[Step, Callable[[], Step]]:
    """With a learning rate of zero, so that every contender sees the same weights."""
    recipe = _models.find(name)
    model = recipe.factory().to_device(device)
    x = device.xp.random.default_rng(0).standard_normal((batch, *recipe.image), dtype="float32")
    labels = device.xp.arange(batch, dtype="int32")
    model(x[:2])
    optimizer = chainer.optimizers.MomentumSGD(0).setup(model)

    def step() -> Any:
        model.cleargrads()
        scores = model(x)
        F.softmax_cross_entropy(scores, labels).backward()
        optimizer.update()
        return scores.array

    def make_torch_step() -> Step:
        from torch_twin import twin

        torch = load_torch()
        images, targets = torch.from_dlpack(x), torch.from_dlpack(labels).long()
        module = twin(model).to(images.device)
        sgd = torch.optim.SGD(module.parameters(), lr=0, momentum=0.9)

        def torch_step() -> Any:
            sgd.zero_grad()
            scores = module(images)
            torch.nn.functional.cross_entropy(scores, targets).backward()
            sgd.step()
            return scores.detach()

        return torch_step

    return step, make_torch_step


def ours(step: Step, limit: int, policy: str, tensor_core: str = "auto") -> Any:
    with (
        ub.patch(),
        chainer.using_config("ub_workspace_limit", limit * 2**20),
        chainer.using_config("ub_batch_policy", policy),
        chainer.using_config("use_cudnn_tensor_core", tensor_core),
    ):
        return step()


def in_torch(step: Step, tf32: bool) -> Any:
    load_torch().backends.cudnn.allow_tf32 = tf32
    return step()


def compare(
    device: Any, step: Step, make_torch_step: Callable[[], Step], repeats: int
) -> dict[str, Any]:
    """Median milliseconds, with the contenders taking turns. One that fails is left out."""
    xp, row = device.xp, {"ms": {}, "difference": {}, "errors": {}, "plans": {}}

    def timed(run: Step, calls: int) -> float:
        wait = xp.cuda.runtime.deviceSynchronize if hasattr(xp, "cuda") else lambda: None
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        wait()
        return (time.perf_counter() - start) / calls

    @contextlib.contextmanager
    def surviving(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            row["errors"][name] = f"{type(error).__name__}: {error}"[:400]

    runs: dict[str, Step] = {"stock": step}
    for limit in LIMITS:
        runs[f"ours {limit}"] = partial(ours, step, limit, "power_of_two")
        runs[f"undivided {limit}"] = partial(ours, step, limit, "undivided")
    runs["ours 64 tf32"] = partial(ours, step, 64, "power_of_two", "always")
    if importlib.util.find_spec("torch"):
        with surviving("torch"):
            torch_step = make_torch_step()
            runs["torch"] = partial(in_torch, torch_step, False)
            runs["torch tf32"] = partial(in_torch, torch_step, True)
    calls, first = {}, None
    for name, run in runs.items():
        with surviving(name):
            runtime.shared.entries.clear()
            output = run()[:2]
            output = xp.from_dlpack(output) if name.startswith("torch") else output
            first = output.copy() if first is None else first
            row["difference"][name] = float(xp.abs(output - first).max() / xp.abs(first).max())
            row["plans"][name] = ub.explain().splitlines()[1:]
            calls[name] = 1 + min(20, int(SAMPLE_SECONDS / timed(run, 1)))
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(repeats):
        for name in calls.keys() - row["errors"].keys():
            with surviving(name):
                samples[name].append(timed(runs[name], calls[name]))
    row["ms"] = {name: statistics.median(each) * 1e3 for name, each in samples.items() if each}
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["layers", "networks"])
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu")
    parser.add_argument("--batch", type=int, help="in place of each case's own")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    device = chainer.get_device("@cupy:0" if args.device == "gpu" else "@numpy")
    if args.part == "layers":
        groups = {"AlexNet convolutions": ALEXNET, **{layer.name: [layer] for layer in SUITE}}
        cases = [
            (name, args.batch or 256, partial(layer_steps, device, g)) for name, g in groups.items()
        ]
        cases[1:1] = [  # Early, since the check may run out of time.
            (name, args.batch or batch, partial(nd_steps, device, shape))
            for name, (batch, *shape) in OTHER_DIMENSIONS.items()
        ]
    else:
        cases = [
            (n, args.batch or b, partial(network_steps, device, n)) for n, b in NETWORKS.items()
        ]
    tuner.Tuner.count_pass = lambda self: False  # No tuning is timed, so none of its reviews.
    with empty_database():
        for name, batch, make in cases:
            try:
                row = compare(device, *make(batch), args.repeats)
            except Exception as error:
                row = {"ms": {}, "errors": {"set-up": f"{type(error).__name__}: {error}"[:400]}}
            print(json.dumps({"case": name, "batch": batch, **row}), flush=True)
            gc.collect()
            if args.device == "gpu":  # CuPy's pool would keep it from PyTorch.
                device.xp.get_default_memory_pool().free_all_blocks()


if __name__ == "__main__":
    main()
