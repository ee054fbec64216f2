"""What tuning ResNet-50 at batch 32 costs, with an empty database and with a full one."""

from __future__ import annotations

import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import chainer
import numpy
from common import empty_database, print_machine, seconds

import chainer_ub as ub
from chainer_ub.convolution import runtime

BATCH = 32


def train(steps: int) -> tuple[float, list[float]]:
    """The seconds spent finding options (checks, timing, the database), and those of each step."""
    chainer.global_config.ub_show_tuning = False
    spent, find = [], runtime.shared._choose

    def timed_find(*arguments: Any) -> Any:
        found: list[Any] = []
        spent.append(seconds(lambda: found.append(find(*arguments))))
        return found[0]

    runtime.shared._choose = timed_find
    model = ub.convert(chainer.links.ResNet50Layers(pretrained_model=None))
    optimizer = chainer.optimizers.MomentumSGD().setup(model)
    random = numpy.random.default_rng(0)
    images = random.standard_normal((BATCH, 3, 224, 224), numpy.float32)
    labels = random.integers(0, 1000, BATCH, numpy.int32)

    def loss() -> chainer.Variable:
        return chainer.functions.softmax_cross_entropy(model(images, layers=["fc6"])["fc6"], labels)

    times = [seconds(partial(optimizer.update, loss)) for _ in range(steps)]
    return sum(spent), times


def main() -> None:
    print_machine()
    with empty_database():
        for state in ("cold", "warm"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                tuning, (first, *later) = pool.submit(train, 4).result()
            step = statistics.median(later)
            print(
                f"{state}: tuning {tuning:.2f} s, or {tuning / step:.2f} steps of {step:.2f} s; "
                f"the whole first step {first:.2f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
