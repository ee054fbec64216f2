"""Trains a CNN on Fashion-MNIST (Zalando Research, MIT licence) over a quantized exchange.

    chainer-ub data fashion-mnist /usr/share/datasets/fashion-mnist
    mpiexec -n 2 python examples/train_multi_node.py --codec adaptive

Each rank keeps a snapshot of its own, from which a stopped run goes on when started again.
"""

from __future__ import annotations

import argparse

import chainer
import chainermn
from chainer import training
from chainer.training import extensions
from network import SmallCNN

import chainer_ub as ub


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--codec", default="onebit", help="a codec's name, or auto")
    parser.add_argument("--epochs", "-e", type=int, default=2)
    parser.add_argument("--batch", "-b", type=int, default=64, help="on each rank")
    parser.add_argument("--out", "-o", default="result")
    args = parser.parse_args()

    comm = ub.create_communicator(args.codec)
    model = chainer.links.Classifier(ub.convert(SmallCNN()))
    optimizer = ub.create_multi_node_optimizer(chainer.optimizers.Adam(), comm).setup(model)

    parts = chainer.datasets.get_fashion_mnist(ndim=3) if comm.rank == 0 else (None, None)
    train, test = (chainermn.scatter_dataset(part, comm, shuffle=True, seed=0) for part in parts)
    updater = training.StandardUpdater(
        chainer.iterators.SerialIterator(train, args.batch), optimizer
    )
    trainer = training.Trainer(updater, (args.epochs, "epoch"), args.out)
    once = chainer.iterators.SerialIterator(test, args.batch, repeat=False, shuffle=False)
    trainer.extend(chainermn.create_multi_node_evaluator(extensions.Evaluator(once, model), comm))
    trainer.extend(extensions.snapshot(filename=f"snapshot-rank{comm.rank}", autoload=True))
    if comm.rank == 0:
        columns = "main/loss", "validation/main/accuracy", "comm/ratio", "comm/time", "elapsed_time"
        trainer.extend(extensions.LogReport())
        trainer.extend(extensions.PrintReport(["epoch", *columns]))
    trainer.run()


if __name__ == "__main__":
    main()
