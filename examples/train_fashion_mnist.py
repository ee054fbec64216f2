"""Trains a CNN on Fashion-MNIST (Zalando Research, MIT licence) with Chainer's Trainer.

The data are the four idx files, as `apt-get install dataset-fashion-mnist` provides them.
"""

from __future__ import annotations

import argparse
import gzip
from pathlib import Path

import chainer
import numpy
from chainer import training
from chainer.training import extensions
from network import SmallCNN

import chainer_ub as ub


def read_idx(path: Path) -> numpy.ndarray:
    data = gzip.decompress(path.read_bytes())
    shape = numpy.frombuffer(data, ">u4", count=data[3], offset=4)
    return numpy.frombuffer(data, numpy.uint8, offset=4 + 4 * len(shape)).reshape(shape)


def dataset(folder: Path, part: str) -> chainer.datasets.TupleDataset:
    images = read_idx(folder / f"{part}-images-idx3-ubyte.gz")[:, None] / numpy.float32(255)
    labels = read_idx(folder / f"{part}-labels-idx1-ubyte.gz").astype(numpy.int32)
    return chainer.datasets.TupleDataset(images, labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--epochs", "-e", type=int, default=2)
    parser.add_argument("--batch", "-b", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stock", action="store_true", help="keep Chainer's own convolution")
    parser.add_argument("--out", "-o", default="result", help="folder for the log and the model")
    args = parser.parse_args()
    if min(args.epochs, args.batch) < 1:
        parser.error("--epochs and --batch must be at least 1")
    try:
        train, test = dataset(args.data, "train"), dataset(args.data, "t10k")
    except (OSError, EOFError, ValueError) as error:
        parser.error(f"cannot read Fashion-MNIST from --data {args.data}: {error}")

    numpy.random.seed(args.seed)
    model = chainer.links.Classifier(SmallCNN())
    if not args.stock:
        ub.convert(model)

    optimizer = chainer.optimizers.Adam().setup(model)
    batches = chainer.iterators.SerialIterator(train, args.batch)
    updater = training.StandardUpdater(batches, optimizer)
    trainer = training.Trainer(updater, (args.epochs, "epoch"), args.out)
    tests = chainer.iterators.SerialIterator(test, args.batch, repeat=False, shuffle=False)
    trainer.extend(extensions.Evaluator(tests, model))
    trainer.extend(
        extensions.LogReport(trigger=(100, "iteration"), filename="steps.json"), name="Steps"
    )
    trainer.extend(extensions.LogReport(filename="epochs.json"))
    columns = ["epoch", "main/loss", "validation/main/accuracy", "elapsed_time"]
    trainer.extend(extensions.PrintReport(columns))
    trainer.extend(extensions.ProgressBar(update_interval=50))
    trainer.run()
    chainer.serializers.save_npz(Path(args.out, "model.npz"), model)


if __name__ == "__main__":
    main()
