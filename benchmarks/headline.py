"""Seconds to 88% test accuracy on Fashion-MNIST, part by part.

    OMP_NUM_THREADS=1 python benchmarks/shaped.py 1 2 benchmarks/headline.py [--network wide]

Adam is tuned, and K-FAC has its defaults. Both have Adam's schedule: the rate rises over the
fraction `warm` of `images`, falls in a line to a twentieth over the rest, and stays there. A
contender may override its settings, as in `layers:alpha=0.002` or `kfac:images=1e99,warm=0`.

With one seed, all start from the same weights and see the same images in the same order. The
accuracy is checked after every 1,280 images, once a sample of the test set comes near the target.
Only the updates are timed, and convolutions are tuned beforehand.
"""

from __future__ import annotations

import argparse
import ast
import contextlib
import itertools
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import chainer
import chainer.functions as F
import chainer.links as L
import chainermn
import fashion
import numpy
import torch_ddp
from torch_ddp import WORLD

import chainer_ub as ub

sys.path.append(str(Path(__file__).resolve().parent.parent / "examples"))
from network import ResNet

TARGET, NEAR, SAMPLE = 0.88, 0.865, 2000
IMAGES_PER_CHECK, LEAST_RATE = 1280, 0.05
BATCH = 128


def wide_network() -> chainer.Sequential:
    """Two convolutions under a large dense layer, as in AlexNet and VGG: 39 MB of gradients."""
    pool = partial(F.max_pooling_2d, ksize=2, stride=2)
    return chainer.Sequential(
        *(L.Convolution2D(1, 32, 3, pad=1), F.relu, pool),
        *(L.Convolution2D(32, 64, 3, pad=1), F.relu, pool),
        *(L.Linear(3136, 3072), F.relu, L.Linear(3072, 10)),
    )


class Case(NamedTuple):
    network: Callable[[], chainer.Link]
    adam: dict[str, float]
    codec: str
    """For Adam. K-FAC's is int4."""


CASES = {
    "resnet": Case(
        ResNet, {"alpha": 0.008, "beta1": 0.6, "beta2": 0.99, "images": 30720, "warm": 0.2}, "int4"
    ),
    "wide": Case(
        wide_network,
        {"alpha": 0.004, "beta1": 0.6, "beta2": 0.99, "images": 32000, "warm": 0.2},
        "onebit",
    ),
}
PARTS = "stock", "layers", "codec", "kfac", "torch"


class Learner(NamedTuple):
    step: Callable[[Any, Any, float], object]
    """Takes images, labels, and the fraction of the full learning rate."""
    count_right: Callable[[Any, Any], int]


def with_chainer(network: Any, name: str, codec: str = "", **options: Any) -> Learner:
    model = chainer.links.Classifier(network)
    model.compute_accuracy = False
    comm = ub.create_communicator(codec) if codec else chainermn.create_communicator("naive")
    if name == "kfac":
        optimizer = ub.optimizers.DistributedKFAC(comm, **options)
    else:
        maker = ub if codec else chainermn
        optimizer = maker.create_multi_node_optimizer(chainer.optimizers.Adam(**options), comm)
    optimizer.setup(model)
    rate_name = "lr" if name == "kfac" else "alpha"
    full_rate = getattr(optimizer, rate_name)

    def step(x: Any, t: Any, rate: float) -> None:
        setattr(optimizer, rate_name, full_rate * rate)
        with contextlib.nullcontext() if name == "stock" else ub.patch():
            optimizer.update(model, x, t)

    return Learner(step, ub.patch()(lambda x, t: fashion.count_right(network, x, t)))


def with_torch(
    network: Any,
    alpha: float,
    hook: str = "exact",
    channels_last: bool = True,
    beta1: float = 0.9,
    beta2: float = 0.999,
) -> Learner:
    import torch
    from torch_twin import small_resnet_twin, twin

    layout = torch.channels_last if channels_last else torch.contiguous_format
    local = small_resnet_twin(network) if isinstance(network, ResNet) else twin(network)
    local = local.to(memory_format=layout)
    model = torch_ddp.distributed(local, hook)
    optimizer = torch.optim.Adam(model.parameters(), alpha, (beta1, beta2), fused=True)

    def step(x: Any, t: Any, rate: float) -> None:
        optimizer.param_groups[0]["lr"] = alpha * rate
        optimizer.zero_grad()
        y = model(torch.from_numpy(x).contiguous(memory_format=layout))
        torch.nn.functional.cross_entropy(y, torch.from_numpy(t).long()).backward()
        optimizer.step()

    def count_right(x: Any, t: Any) -> int:
        with torch.no_grad():
            scores = torch.cat([local.eval()(part) for part in torch.tensor(x).split(100)])
        local.train()
        return int((scores.argmax(1).numpy() == t).sum())

    return Learner(step, count_right)


def make(name: str, seed: int, case: Case, **settings: Any) -> Learner:
    numpy.random.seed(seed)
    if name == "torch":
        return with_torch(case.network(), **settings)
    return with_chainer(case.network(), name, **settings)


def batches(size: int, seed: int) -> Iterator[tuple[Any, Any]]:
    """This rank's part of each."""
    (images, labels), random = fashion.load("train"), numpy.random.default_rng(seed)
    while True:
        order = random.permutation(len(images))
        for rows in order[: len(order) // size * size].reshape(-1, size):
            yield images[mine := rows[WORLD.rank :: WORLD.size]], labels[mine]


def accuracy(learner: Learner, count: int) -> float:
    mine = (part[WORLD.rank : count : WORLD.size] for part in fashion.load("test"))
    return WORLD.allreduce(learner.count_right(*mine)) / count


def rates(steps: float, warm: float) -> Iterator[float]:
    for step in itertools.count():
        rising = (step + 1) / (warm * steps) if warm else 1.0
        yield min(1.0, rising, max(LEAST_RATE, (1 - step / steps) / (1 - warm)))


def to_target(
    name: str,
    seed: int,
    most: int,
    batch: int = BATCH,
    images: float = math.inf,
    warm: float = 0,
    **settings: Any,
) -> tuple[int, float, bool]:
    """Steps, seconds, and whether ``most`` images were enough."""
    warming = make(name, seed, **settings)
    for x, t in itertools.islice(batches(batch, seed), 3):
        warming.step(x, t, 1.0)
    learner, elapsed = make(name, seed, **settings), 0.0
    data = zip(batches(batch, seed), rates(images / batch, warm), strict=True)
    between = max(1, IMAGES_PER_CHECK // batch)
    for steps in range(between, most // batch + 1, between):
        WORLD.Barrier()
        start = time.perf_counter()
        for (x, t), rate in itertools.islice(data, between):
            learner.step(x, t, rate)
        WORLD.Barrier()
        elapsed += time.perf_counter() - start
        if accuracy(learner, SAMPLE) >= NEAR and accuracy(learner, 10_000) >= TARGET:
            return steps, elapsed, True
    return most // batch // between * between, elapsed, False


def parse(contender: str, case: Case) -> tuple[str, dict[str, Any]]:
    name, _, given = contender.partition(":")
    settings: dict[str, Any] = dict(case.adam)
    if name == "kfac":
        settings = {"codec": "int4", "images": settings["images"], "warm": settings["warm"]}
    if name == "codec":
        settings["codec"] = case.codec
    for key, text in (each.split("=") for each in given.split(",") if each):
        settings[key] = text if key in ("codec", "hook") else ast.literal_eval(text)
    return name, {"case": case, **settings}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("contenders", nargs="*", default=list(PARTS))
    parser.add_argument("--network", choices=CASES, default="resnet")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--most", type=int, default=240_000, help="images before giving up")
    args = parser.parse_args()
    chainer.global_config.ub_show_tuning = False
    times: dict[str, list[float]] = {contender: [] for contender in args.contenders}
    has_torch = any(contender.startswith("torch") for contender in times)
    with torch_ddp.process_group() if has_torch else contextlib.nullcontext():
        for seed, contender in itertools.product(args.seeds, times):
            name, settings = parse(contender, CASES[args.network])
            steps, seconds, arrived = to_target(name, seed, args.most, **settings)
            times[contender].append(seconds if arrived else math.inf)
            if WORLD.rank == 0:
                result = f"{steps} steps, {seconds:.1f} s{'' if arrived else ', missed'}"
                print(f"{contender}, seed {seed}: {result}", flush=True)
    for contender, each in times.items() if WORLD.rank == 0 else ():
        print(f"{contender}: median {statistics.median(each):.1f} s")


if __name__ == "__main__":
    main()
