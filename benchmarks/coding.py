"""Encoding with error feedback, and decoding onto a sum, against ``numpy.add`` of the same arrays.

    OMP_NUM_THREADS=1 python benchmarks/coding.py
    OMP_NUM_THREADS=1 CHAINER_UB_INSTRUCTIONS=avx2 python benchmarks/coding.py

The values are real gradients of the largest weight of 784-4096-4096-10 on Fashion-MNIST. A few
batches take turns, and each codec keeps its residual. The addition is in place, so it moves the
same memory. With ``--rows 64`` the arrays stay in the cache, which shows the arithmetic's cost.
"""

from __future__ import annotations

import argparse
import statistics
from functools import partial

import chainer.links as L
import common
import fashion
import numpy

import chainer_ub as ub
from chainer_ub.codecs.cpu import native

BATCHES, SETTLING_ROUNDS = 3, 4


def real_gradients(rows: int) -> list[numpy.ndarray]:
    numpy.random.seed(0)
    (images, labels), model = fashion.load("test"), L.Classifier(fashion.MLP(4096, 4096))
    gradients = []
    for batch in numpy.arange(64 * BATCHES).reshape(BATCHES, -1):
        model.cleargrads()
        model(images[batch], labels[batch]).backward()
        gradients.append(model.predictor[1].W.grad[:rows].copy())
    return gradients


def median_seconds(name: str, gradients: list[numpy.ndarray], rounds: int) -> list[float]:
    """Of the addition, the encoding and the decoding, which take turns."""
    codec, shape = ub.codecs.get(name), gradients[0].shape
    residual, twin, total = numpy.zeros((3, *shape), "float32")
    room, times = numpy.empty(codec.max_bytes(shape), "uint8"), []

    def encode(x: numpy.ndarray) -> None:
        nonlocal payload
        payload = room[: codec._encode_into(x, residual, 0, room)]

    payload = room
    for turn in range(SETTLING_ROUNDS + rounds):
        x, other = (gradients[(turn + ahead) % BATCHES] for ahead in (0, 1))
        times.append([common.seconds(partial(numpy.add, other, twin, out=twin))])
        times[-1].append(common.seconds(partial(encode, x)))
        times[-1].append(common.seconds(partial(codec._decode_into, payload, total, 0.5, True)))
    return [statistics.median(each) for each in zip(*times[SETTLING_ROUNDS:], strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--codecs", nargs="+", default=ub.codecs.names()[1:])
    parser.add_argument("--rows", type=int, default=4096, help="of 4096 values each")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    gradients = real_gradients(args.rows)
    megabytes = gradients[0].nbytes / 1e6
    print(f"{megabytes:.1f} MB, {native.instruction_set()}, medians of {args.rounds}")
    print(f"{'':12}{'add, ms':>9}{'encode / add':>14}{'decode / add':>14}")
    for name in args.codecs:
        add, encode, decode = median_seconds(name, gradients, args.rounds)
        print(f"{name:12}{add * 1e3:9.3f}{encode / add:14.2f}{decode / add:14.2f}")


if __name__ == "__main__":
    main()
