"""What PyTorch models learn through each exchange, against exact DDP. It needs no MPI.

    torchrun --nproc-per-node 2 benchmarks/torch_accuracy.py

A CNN learns Fashion-MNIST (Zalando Research, MIT licence) by momentum SGD, and the example's
transformer learns Python's documentation by AdamW, clipped at 1. For one seed, all contenders get
the same first weights and batches. The rate warms up and then falls to zero.
"""

from __future__ import annotations

import argparse
import functools
import gzip
import itertools
import os
import runpy
import statistics
from pathlib import Path
from typing import Any

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

import chainer_ub.torch as ubt

FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/train_torch.py"))
# "plain" is the optimizer with look_ahead=False: gradients with error feedback alone.
CONTENDERS = "DDP", "hook int8", "hook int4", "optimizer onebit", "plain onebit", "PowerSGD 1"


@functools.cache
def fashion(part: str) -> tuple[torch.Tensor, torch.Tensor]:
    def read(name: str, header: int) -> torch.Tensor:
        data = gzip.decompress((FOLDER / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(numpy.frombuffer(data, "uint8", offset=header))

    return read("images-idx3", 16).view(-1, 1, 28, 28), read("labels-idx1", 8).long()


class Cnn:
    """Three strided convolutions with batch normalization. Its score is test accuracy in %."""

    clip = None

    def __init__(self) -> None:
        layers: list[nn.Module] = []
        for ins, outs in itertools.pairwise([1, 16, 32, 64]):
            layers += nn.Conv2d(ins, outs, 3, 2, 1, bias=False), nn.BatchNorm2d(outs), nn.ReLU(True)
        self.model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 10))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1, 0.9, fused=True)

    def loss(self, model: nn.Module) -> torch.Tensor:
        images, labels = fashion("train")
        batch = torch.randint(len(labels), (32,))
        return nn.functional.cross_entropy(model(images[batch] / 255), labels[batch])

    def score(self) -> torch.Tensor:
        parts = (each[dist.get_rank() :: dist.get_world_size()] for each in fashion("t10k"))
        images, labels = parts
        guesses = torch.cat([self.model(part / 255).argmax(1) for part in images.split(250)])
        return 100 * (guesses == labels).float().mean()


class Transformer:
    """Its score is the held-out loss, in nats a letter."""

    clip = 1
    passages = staticmethod(functools.cache(EXAMPLE["passages"]))

    def __init__(self) -> None:
        self.model = EXAMPLE["Speller"]()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01, (0.9, 0.95), fused=True)

    def loss(self, model: nn.Module) -> torch.Tensor:
        train, _ = self.passages()
        return model(train[torch.randint(len(train), (16,))])

    def score(self) -> torch.Tensor:
        return self.model(self.passages()[1][dist.get_rank() :: dist.get_world_size()])


TASKS: dict[str, Any] = {"cnn": Cnn, "transformer": Transformer}


def run(kind: Any, contender: str, seed: int, steps: int) -> float:
    torch.manual_seed(seed)
    task, (face, _, codec) = kind(), contender.partition(" ")
    model, optimizer = task.model, task.optimizer
    if face in ("optimizer", "plain"):
        options = {"look_ahead": False} if face == "plain" else {}
        optimizer = ubt.DistributedOptimizer(optimizer, model, codec, None, task.clip, **options)
    else:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if face == "hook":
        model.register_comm_hook(ubt.QuantizationState(codec), ubt.quantization_hook)
    elif face == "PowerSGD":  # PyTorch advises starting after a tenth of the run.
        state = powerSGD_hook.PowerSGDState(None, int(codec), steps // 10)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (0.05 * steps), 1 - step / steps)
    )
    torch.manual_seed(1000 * (seed + 1) + dist.get_rank())
    for _ in range(steps):
        optimizer.zero_grad()
        task.loss(model).backward()
        if task.clip and model is not task.model:
            nn.utils.clip_grad_norm_(model.parameters(), task.clip)
        optimizer.step()
        scheduler.step()
    for buffer in model.buffers():  # DDP leaves each rank with its own last batch's.
        dist.broadcast(buffer, 0)
    task.model.eval()
    with torch.no_grad():
        dist.all_reduce(score := task.score())
    return float(score) / dist.get_world_size()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--contenders", nargs="+", default=CONTENDERS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    dist.init_process_group("gloo")
    for task, contender in itertools.product(args.tasks, args.contenders):
        scores = [run(TASKS[task], contender, seed, args.steps) for seed in range(args.seeds)]
        if dist.get_rank() == 0:
            each = " ".join(f"{score:7.3f}" for score in scores)
            print(f"{task:12}{contender:18}{statistics.mean(scores):8.3f} of {each}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
