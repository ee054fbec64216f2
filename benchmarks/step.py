"""A whole training step of 784-4096-4096-10 against PyTorch DDP, and accuracy against wall time.

    OMP_NUM_THREADS=1 python benchmarks/shaped.py 1 2 benchmarks/step.py --plot docs/wall-time.png

All start from the same weights and train with momentum SGD on Fashion-MNIST, 64 images a rank.
They take turns of equal length. Accuracy is on the first 2,000 test images, and is not timed.
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import chainer
import chainer.links as L
import chainermn
import fashion
import numpy
from mpi4py import MPI
from torch_ddp import HOOKS, WORLD, distributed, process_group

import chainer_ub as ub

LEARNING_RATE, MOMENTUM = 0.02, 0.9


@dataclass
class Contender:
    step: Callable[[Any, Any], object]
    count_right: Callable[[Any, Any], int]
    seconds: list[float] = field(default_factory=list)
    curve: list[tuple[float, float]] = field(default_factory=list)


def network() -> chainer.Link:
    numpy.random.seed(0)
    return fashion.MLP(4096, 4096)


def with_chainer(name: str, patched: bool) -> Contender:
    maker, model = chainermn if name == "naive" else ub, L.Classifier(network())
    model.compute_accuracy = False
    rule = chainer.optimizers.MomentumSGD(LEARNING_RATE, MOMENTUM)
    optimizer = maker.create_multi_node_optimizer(rule, ub.create_communicator(name)).setup(model)

    def step(x: Any, t: Any) -> None:
        with ub.patch() if patched and name != "naive" else contextlib.nullcontext():
            optimizer.update(model, x, t)

    return Contender(step, lambda x, t: fashion.count_right(model.predictor, x, t))


def with_torch(hook: str) -> Contender:
    import torch

    layers: list[Any] = [torch.nn.Flatten()]
    for link in network():
        linear = torch.nn.Linear(*link.W.shape[::-1])
        linear.load_state_dict(
            {"weight": torch.tensor(link.W.array), "bias": torch.tensor(link.b.array)}
        )
        layers += [linear, torch.nn.ReLU(inplace=True)]
    local = torch.nn.Sequential(*layers[:-1])
    model = distributed(local, hook)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, MOMENTUM, fused=True)

    def step(x: Any, t: Any) -> None:
        optimizer.zero_grad()
        y = model(torch.from_numpy(x))
        torch.nn.functional.cross_entropy(y, torch.from_numpy(t).long()).backward()
        optimizer.step()

    def count_right(x: Any, t: Any) -> int:
        with torch.no_grad():
            return int((local(torch.tensor(x)).argmax(1).numpy() == t).sum())

    return Contender(step, count_right)


def take_turn(contender: Contender, seconds: float) -> None:
    (images, labels), deadline = fashion.load("train"), sum(contender.seconds) + seconds
    while sum(contender.seconds) < deadline:
        batch = numpy.random.default_rng([len(contender.seconds), WORLD.rank]).integers(
            60000, size=64
        )
        start = time.perf_counter()
        contender.step(images[batch], labels[batch])
        contender.seconds.append(WORLD.allreduce(time.perf_counter() - start, MPI.MAX))
    test = (part[WORLD.rank : 2000 : WORLD.size] for part in fashion.load("test"))
    contender.curve.append(
        (sum(contender.seconds), WORLD.allreduce(contender.count_right(*test)) / 20)
    )


def plot(contenders: dict[str, Contender], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, contender in contenders.items():
        style = "-" if name.startswith("chainer_ub") else "--"
        axes.plot(*zip(*contender.curve, strict=True), style, marker=".", label=name)
    axes.set(xlabel="Seconds of training", ylabel="Fashion-MNIST test accuracy, %", ylim=(55, 88))
    axes.grid(alpha=0.3)
    figure.legend(fontsize="small", loc="outside right center")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--codecs", nargs="*", default=["naive", "onebit", "adaptive", "int4", "inceptionn"]
    )
    parser.add_argument("--hooks", nargs="*", choices=HOOKS, default=HOOKS)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3.5, help="of a turn")
    parser.add_argument("--no-layers", action="store_true", help="ours run without ub.patch()")
    parser.add_argument("--plot", metavar="FILE")
    args = parser.parse_args()
    with process_group() if args.hooks else contextlib.nullcontext():
        contenders = {f"PyTorch {hook}": with_torch(hook) for hook in args.hooks}
        for name in args.codecs:
            library = "ChainerMN" if name == "naive" else "chainer_ub"
            contenders[f"{library} {name}"] = with_chainer(name, not args.no_layers)
        for _ in range(args.turns):
            for contender in contenders.values():
                take_turn(contender, args.seconds)
    if WORLD.rank:
        return
    medians = {name: statistics.median(each.seconds[2:]) for name, each in contenders.items()}
    best = min((medians[f"PyTorch {hook}"] for hook in args.hooks), default=numpy.nan)
    print(f"{'':24}{'ms a step':>10}{'best hook / this':>18}{'steps':>7}{'accuracy':>10}")
    for name, each in contenders.items():
        figures = f"{medians[name] * 1e3:10.0f}{best / medians[name]:18.2f}{len(each.seconds):7}"
        print(f"{name:24}{figures}{each.curve[-1][1]:9.1f}%")
    if args.plot:
        plot(contenders, args.plot)


if __name__ == "__main__":
    main()
