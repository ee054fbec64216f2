"""Trains a CNN on Fashion-MNIST (Zalando Research, MIT licence) with K-FAC, on one rank or many.

mpiexec -n 2 python examples/train_kfac.py --codec fp16
"""

from __future__ import annotations

import argparse
from pathlib import Path

import chainer
import chainermn
from chainer import training
from chainer.training import extensions
from network import SmallCNN
from train_fashion_mnist import dataset

import chainer_ub as ub


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--epochs", "-e", type=int, default=2)
    parser.add_argument("--batch", "-b", type=int, default=256, help="of each rank")
    parser.add_argument("--codec", default="exact")
    parser.add_argument("--out", "-o", default="result", help="folder for the log and snapshots")
    parser.add_argument("--resume", "-r", help="a snapshot from a run on as many ranks")
    args = parser.parse_args()
    if min(args.epochs, args.batch) < 1:
        parser.error("--epochs and --batch must be at least 1")
    try:
        comm = ub.create_communicator(args.codec)
        train, test = dataset(args.data, "train"), dataset(args.data, "t10k")
    except (OSError, EOFError, ValueError) as error:
        parser.error(str(error))

    model = ub.convert(chainer.links.Classifier(SmallCNN(width=16)))
    optimizer = ub.optimizers.DistributedKFAC(comm).setup(model)

    train, test = (chainermn.scatter_dataset(each, comm) for each in (train, test))
    batches = chainer.iterators.SerialIterator(train, args.batch)
    tests = chainer.iterators.SerialIterator(test, args.batch, repeat=False, shuffle=False)
    updater = training.StandardUpdater(batches, optimizer)
    trainer = training.Trainer(updater, (args.epochs, "epoch"), args.out)
    trainer.extend(chainermn.create_multi_node_evaluator(extensions.Evaluator(tests, model), comm))
    trainer.extend(extensions.ExponentialShift("lr", 0.5), trigger=(1, "epoch"))
    if comm.rank == 0:
        columns = ["epoch", "main/loss", "validation/main/accuracy", "elapsed_time"]
        trainer.extend(extensions.LogReport())
        trainer.extend(extensions.PrintReport(columns))
        trainer.extend(extensions.snapshot(filename="snapshot_{.updater.epoch}"))
    if args.resume:
        chainer.serializers.load_npz(args.resume, trainer)
    trainer.run()
    if comm.rank == 0:
        print(optimizer.summary())


if __name__ == "__main__":
    main()
