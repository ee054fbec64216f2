"""A PyTorch training step of 784-4096-4096-10 (80 MB): PyTorch's exchanges, ours, and none.

    OMP_NUM_THREADS=1 python benchmarks/shaped.py 1 2 benchmarks/torch_step.py

A step is forward, backward, exchange and fused momentum SGD, with 64 images a rank. Its time is the
slowest rank's. mpiexec only starts the ranks: all messages go by gloo. Other contenders are
exact, fp16, and those below with another rank or codec.
"""

from __future__ import annotations

import argparse
import statistics
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch_ddp import distributed, process_group

import chainer_ub.torch as ubt

CONTENDERS = "none", "PowerSGD 1", "hook int4", "optimizer onebit"
_UNTIMED_STEPS = 3  # DDP rebuilds its buckets after the first, and PowerSGD starts at the third.
_ALL_WIRE = 1.5  # Seconds of a step that needs no more warming up.


def contender(name: str) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    layers = nn.Linear(784, 4096), nn.Linear(4096, 4096), nn.Linear(4096, 10)
    model: Any = nn.Sequential(layers[0], nn.ReLU(True), layers[1], nn.ReLU(True), layers[2])
    optimizer = torch.optim.SGD(model.parameters(), 0.02, 0.9, fused=True)
    face, _, codec = name.partition(" ")
    if face == "optimizer":
        return model, ubt.DistributedOptimizer(optimizer, model, codec)
    if face == "hook":
        model = distributed(model, "exact", init_sync=False)
        model.register_comm_hook(ubt.QuantizationState(codec), ubt.quantization_hook)
    elif name != "none":
        model = distributed(model, name, init_sync=False)
    return model, optimizer


def step_seconds(model: nn.Module, optimizer: torch.optim.Optimizer) -> float:
    x, t = torch.rand(64, 784), torch.randint(10, (64,))
    start = time.perf_counter()
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), t).backward()
    optimizer.step()
    slowest = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return float(slowest)


def take_turns(names: list[str], rounds: int) -> dict[str, list[float]]:
    """A step each, so that all meet the same noise."""
    parts = {name: contender(name) for name in names}
    torch.manual_seed(dist.get_rank())
    for name in names:
        for _ in range(_UNTIMED_STEPS):
            if step_seconds(*parts[name]) > _ALL_WIRE and "PowerSGD" not in name:
                break
    table = [[step_seconds(*parts[name]) for name in names] for _ in range(rounds)]
    return dict(zip(names, map(list, zip(*table, strict=True)), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contenders", nargs="*", default=CONTENDERS, help="each takes 400 MB")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    with process_group():
        for name, times in take_turns(args.contenders, args.rounds).items():
            least, median, most = (1e3 * f(times) for f in (min, statistics.median, max))
            if dist.get_rank() == 0:
                print(f"{name:20}{median:6.0f} ms, from {least:.0f} to {most:.0f}")


if __name__ == "__main__":
    main()
