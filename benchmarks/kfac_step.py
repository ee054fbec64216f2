"""A K-FAC step's mean cost over a run from the start, against momentum SGD's, step by step in turn.

The run includes every refresh and factorization. The data is Fashion-MNIST.
"""

from __future__ import annotations

import argparse
import functools

import chainer
import chainer.functions as F
import chainer.links as L
import fashion
import numpy
from common import empty_database, print_machine, seconds

import chainer_ub as ub
from chainer_ub.tools._models import Residual, _normalized, global_average


def resnet(width: int = 16, depths: tuple[int, ...] = (3, 3, 3)) -> chainer.Sequential:
    """ResNet-20 for small images, with projections where the shape changes."""
    layers = [*_normalized(width, 3), F.relu]
    for stage, depth in enumerate(depths):
        for block in range(depth):
            channels, stride = width << stage, 2 if stage and not block else 1
            branch = *_normalized(channels, 3, stride), F.relu, *_normalized(channels, 3)
            shortcut = chainer.Sequential(*_normalized(channels, 1, 2)) if stride == 2 else None
            layers.append(Residual(chainer.Sequential(*branch), shortcut))
    return ub.convert(chainer.Sequential(*layers, global_average, L.Linear(None, 10)))


CASES = {
    "mlp": (functools.partial(fashion.MLP, 1000, 1000), 100, 600),
    "resnet20": (resnet, 128, 100),
    "resnet18": (functools.partial(resnet, 64, (2, 2, 2, 2)), 128, 30),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network", choices=CASES)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--device", default="@numpy", help="such as @cupy:0")
    parser.add_argument("--noise", action="store_true", help="random images, which need no files")
    args = parser.parse_args()
    (factory, batch, steps), device = CASES[args.network], chainer.get_device(args.device)
    if args.noise:
        images, labels = numpy.random.rand(2000, 1, 28, 28).astype("f"), numpy.arange(2000) % 10
    else:
        images, labels = fashion.load("train")

    def update(optimizer: chainer.Optimizer, *data: object) -> None:
        optimizer.update(optimizer.target, *data)
        optimizer.target.loss.item()  # Waits for a GPU.

    optimizers = {"SGD": chainer.optimizers.MomentumSGD(), "K-FAC": ub.optimizers.KFAC()}
    times: dict[str, list[float]] = {name: [] for name in optimizers}
    print_machine()
    with empty_database():
        for optimizer in optimizers.values():
            numpy.random.seed(0)
            optimizer.setup(model := L.Classifier(factory()))
            model.to_device(device)
        model(*device.send((images[:batch], labels[:batch]))).backward()  # Tunes the convolutions.
        for _ in range(args.steps or steps):
            rows = numpy.random.randint(len(images), size=batch)
            data = device.send((images[rows], labels[rows]))
            for name, optimizer in optimizers.items():
                times[name].append(1000 * seconds(functools.partial(update, optimizer, *data)))
    for name, each in times.items():
        print(
            f"{name:6} mean {numpy.mean(each):.1f} ms, median {numpy.median(each):.1f}, "
            f"most {max(each):.1f}; last loss {optimizers[name].target.loss.item():.2f}"
        )
    ratio = sum(times["K-FAC"]) / sum(times["SGD"])
    print(f"{args.network}, batch {batch}, {len(times['SGD'])} steps: {ratio:.2f}x")


if __name__ == "__main__":
    main()
