"""The advisor's predictions against real training on Fashion-MNIST, over a shaped link.

    python benchmarks/shaped.py GBIT 2 benchmarks/advise.py [--network wide] [--rounds 3]

Each round first measures as `chainer-ub advise` does under mpiexec. That times the link, and each
rank on its own: it runs no exchange between ranks. The round then trains with each contender.
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
import time
from collections import defaultdict
from typing import Any
from unittest import mock

import chainer
import fashion
import numpy
from common import empty_database, print_machine
from kfac_ranks import batch_for, say
from kfac_step import resnet
from mpi4py import MPI

import chainer_ub as ub
from chainer_ub.collectives._options import Options
from chainer_ub.collectives.backends.mpi import group_of
from chainer_ub.tools._advise import advice, prediction, profile

WORLD = MPI.COMM_WORLD


def wide() -> chainer.Link:
    """7 MB of gradients, in one bucket."""
    return fashion.MLP(1000, 1000)


def large() -> chainer.Link:
    """40 MB, in three buckets that overlap with backward."""
    return fashion.MLP(2048, 2048, 2048)


def convolutional() -> chainer.Link:
    """5 MB, in a ResNet-8 of 64 to 256 channels."""
    return resnet(64, (1, 1, 1))


def data() -> chainer.datasets.TupleDataset:
    return chainer.datasets.TupleDataset(*fashion.load("train"))


class Contender:
    def __init__(self, name: str, args: argparse.Namespace) -> None:
        numpy.random.seed(0)
        self.model, self.batch = chainer.links.Classifier(globals()[args.network]()), args.batch
        placement, _, codec = name.rpartition("-")  # K-FAC's are such as owners-int8.
        self.comm = ub.create_communicator(codec, exchange=args.exchange)
        self.optimizer: Any
        if placement:
            self.optimizer = ub.optimizers.DistributedKFAC(self.comm, placement=placement)
            self.length = self.optimizer.refresh  # Any so many steps hold one refresh.
        else:
            inner = chainer.optimizers.MomentumSGD()
            self.optimizer, self.length = (
                ub.create_multi_node_optimizer(inner, self.comm),
                args.steps,
            )
        self.optimizer.setup(self.model)
        self.steps = 0
        self.run(2)
        if placement:  # Skips the first 30 steps' more frequent refreshes.
            for layer in self.optimizer._preconditioner.catalog.layers:
                layer.schedule.interval = self.length

    def run(self, steps: int) -> tuple[float, float]:
        """The mean seconds of a step, and its mean bytes from a rank."""
        batches = [batch_for(self.steps + step, self.batch) for step in range(steps + 1)]
        self.optimizer.update(self.model, *batches.pop())  # Leaves the link as training does.
        WORLD.Barrier()
        start, before = time.perf_counter(), self.comm.stats.sent_bytes
        for batch in batches:
            self.optimizer.update(self.model, *batch)
        self.steps += steps + 1
        seconds = WORLD.allreduce(time.perf_counter() - start, MPI.MAX)
        sent = WORLD.allreduce(self.comm.stats.sent_bytes - before)
        return seconds / steps, sent / steps / WORLD.size


def predict(args: argparse.Namespace) -> dict[str, tuple[float, float]]:
    group = group_of(MPI.COMM_SELF if args.given else None)
    kfac = any("-" in name for name in args.contenders)
    subject = profile.Subject(
        f"__main__:{args.network}",
        args.batch,
        data="__main__:data",
        layers=args.patch,
        kfac=kfac,
        seconds=0.5,
    )
    cluster = advice.Cluster()
    if args.given:  # shaped.py's bucket holds 1 MiB for all the ranks.
        cluster = advice.Cluster(bits_per_second=args.given * 1e9, burst=2**20 // WORLD.size)
    measured = profile.measure(subject, group, 1)
    link = advice.link_for(cluster, group, measured, 1)
    steps = prediction.all_steps(measured, WORLD.size, link)
    found = {s.codec: (s.seconds, s.sent_bytes) for s in steps if s.exchange == args.exchange}
    for step in prediction.kfac_steps(measured, WORLD.size, link):
        found[f"{step.placement}-{step.codec}"] = step.seconds, step.sent_bytes
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    contenders = ["exact", "int8", "onebit", "inceptionn", "owners-exact", "owners-int8"]
    parser.add_argument("--network", choices=("wide", "large", "convolutional"), default="wide")
    parser.add_argument("--batch", type=int, default=128, help="of each rank")
    parser.add_argument("--contenders", nargs="+", default=contenders)
    parser.add_argument("--exchange", choices=("pairwise", "ring"), default="pairwise")
    parser.add_argument(
        "--given", type=float, metavar="GBIT", help="measure in one process, as with --link"
    )
    parser.add_argument("--patch", action="store_true", help="both sides run in ub.patch()")
    parser.add_argument("--bucket", type=int, help="its values, so that a small network overlaps")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=10, help="in a round; K-FAC takes 20")
    args = parser.parse_args()
    if WORLD.size < 2:
        parser.error("it needs two ranks or more")
    if WORLD.rank == 0:
        print_machine()
    if args.bucket:  # For the advisor too, which knows only the default.
        mock.patch.object(Options, "bucket_values", lambda *_: args.bucket).start()
    rounds = defaultdict(list)
    with empty_database(), ub.patch() if args.patch else contextlib.nullcontext():
        running = {name: Contender(name, args) for name in args.contenders}
        for _ in range(args.rounds):
            predicted = None if args.given and WORLD.rank else predict(args)
            idle = WORLD.Ibarrier()
            while not idle.Test():
                time.sleep(0.01)
            predicted = WORLD.bcast(predicted)
            for name, contender in running.items():
                rounds[name].append((*predicted[name], *contender.run(contender.length)))
    say(f"{'':16}{'predicted ms':>13}{'run':>8}{'error':>8}{'predicted MB':>14}{'counted':>9}")
    for name, each in rounds.items():
        expected, expected_bytes, seconds, sent = map(statistics.median, zip(*each, strict=True))
        say(
            f"{name:16}{expected * 1e3:13.1f}{seconds * 1e3:8.1f}{expected / seconds - 1:+8.0%}"
            f"{expected_bytes / 1e6:14.3f}{sent / 1e6:9.3f}"
        )


if __name__ == "__main__":
    main()
