"""A PyTorch training step of 784-4096-4096-10 (80 MB): PyTorch's exchanges, ours, and none.

    OMP_NUM_THREADS=1 python benchmarks/shaped.py 1 2 benchmarks/torch_step.py

A step is forward, backward, exchange and fused momentum SGD, with 64 images a rank. Its time is the
slowest rank's. mpiexec only starts the ranks: all messages go by gloo.
"""

from __future__ import annotations

import argparse
import statistics
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch_ddp import HOOKS, distributed, process_group

import chainer_ub.torch as ubt

OURS = "hook int8", "hook int4", "optimizer onebit", "optimizer adaptive"
_UNTIMED_STEPS = 3  # DDP rebuilds its buckets after the first, and PowerSGD starts at the third.


def contender(name: str) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    layers = nn.Linear(784, 4096), nn.Linear(4096, 4096), nn.Linear(4096, 10)
    model: Any = nn.Sequential(layers[0], nn.ReLU(True), layers[1], nn.ReLU(True), layers[2])
    optimizer = torch.optim.SGD(model.parameters(), 0.02, 0.9, fused=True)
    face, _, codec = name.partition(" ")
    if face == "optimizer":
        return model, ubt.DistributedOptimizer(optimizer, model, codec)
    if face == "hook":
        model = distributed(model, "exact")
        model.register_comm_hook(ubt.QuantizationState(codec), ubt.quantization_hook)
    elif name != "none":
        model = distributed(model, name)
    return model, optimizer


def median_seconds(name: str, seconds: float) -> tuple[float, int]:
    (model, optimizer), times = contender(name), []
    torch.manual_seed(dist.get_rank())
    while len(times) < _UNTIMED_STEPS + 1 or sum(times[_UNTIMED_STEPS:]) < seconds:
        x, t = torch.rand(64, 784), torch.randint(10, (64,))
        start = time.perf_counter()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), t).backward()
        optimizer.step()
        slowest = torch.tensor(time.perf_counter() - start)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        times.append(float(slowest))
    return statistics.median(times[_UNTIMED_STEPS:]), len(times) - _UNTIMED_STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contenders", nargs="*", default=["none", *HOOKS, *OURS])
    parser.add_argument("--seconds", type=float, default=1.5, help="of timed steps for each")
    args = parser.parse_args()
    with process_group():
        for name in args.contenders:
            seconds, steps = median_seconds(name, args.seconds)
            if dist.get_rank() == 0:
                print(f"{name:20}{1e3 * seconds:8.0f} ms, the median of {steps}", flush=True)


if __name__ == "__main__":
    main()
