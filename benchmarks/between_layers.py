"""The functions between the layers, forward and backward, under ``patch`` and beside PyTorch."""

from __future__ import annotations

import argparse
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import chainer
import chainer.functions as F
import numpy
import threadpoolctl
import torch
import torch.nn.functional as T
from common import interleaved, print_machine

import chainer_ub as ub

CALLS = 8  # In a row, since the first finds the caches cold.
IMAGES, SMALL, TOKENS = (16, 64, 32, 32), (32, 512, 7, 7), (2048, 512)
WORDS = numpy.random.default_rng(0).integers(0, 10_000, 700)
PIXELS = numpy.random.default_rng(0).integers(0, 21, (4, 128, 128))
CASES: dict[str, tuple[Any, ...]] = {
    "relu": (F.relu, T.relu, IMAGES),
    "leaky relu": (F.leaky_relu, T.leaky_relu, IMAGES),
    "relu6": (F.relu6, T.relu6, IMAGES),
    "elu": (F.elu, T.elu, IMAGES),
    "tanh": (F.tanh, torch.tanh, IMAGES),
    "softplus": (F.softplus, T.softplus, IMAGES),
    "prelu": (F.prelu, T.prelu, IMAGES, (64,)),
    "x * sigmoid(x)": (lambda x: x * F.sigmoid(x), T.silu, IMAGES),
    "x * ndtr(x)": (lambda x: x * F.ndtr(x), T.gelu, TOKENS),
    "gate": (lambda x, g: x * g, torch.mul, IMAGES, (16, 64, 1, 1)),
    "gate, 7x7": (lambda x, g: x * g, torch.mul, SMALL, (32, 512, 1, 1)),
    "bias": (F.bias, torch.add, TOKENS, (512,)),
    "mean, 7x7": (partial(F.mean, axis=(2, 3)), partial(torch.mean, dim=(2, 3)), SMALL),
    "dropout": (F.dropout, T.dropout, TOKENS),
    "softmax": (partial(F.softmax, axis=2), partial(T.softmax, dim=2), (64, 128, 128)),
    "loss over words": (
        partial(F.softmax_cross_entropy, t=WORDS),
        partial(T.cross_entropy, target=torch.from_numpy(WORDS)),
        (700, 10_000),
    ),
    "loss over pixels": (
        partial(F.softmax_cross_entropy, t=PIXELS),
        partial(T.cross_entropy, target=torch.from_numpy(PIXELS)),
        (4, 21, 128, 128),
    ),
    "layer normalization": (
        F.layer_normalization,
        lambda x, *rest: T.layer_norm(x, (512,), *rest),
        *(TOKENS, (512,), (512,)),
    ),
    "group normalization": (
        lambda x, *rest: F.group_normalization(x, 8, *rest),
        lambda x, *rest: T.group_norm(x, 8, *rest),
        *(IMAGES, (64,), (64,)),
    ),
}


def passes(ours: Any, theirs: Any, *shapes: tuple[int, ...]) -> dict[Any, Callable[[], Any]]:
    arrays = [numpy.random.default_rng(0).standard_normal(shape, "f") for shape in shapes]
    gy = numpy.ones_like(ours(*map(chainer.Variable, arrays)).array)

    def in_chainer() -> None:
        first, *rest = map(chainer.Variable, arrays)
        y = ours(F.identity(first), *rest)  # As inside a model, where a layer has made it.
        y.grad = gy
        y.backward()

    def in_torch() -> None:
        tensors = [torch.from_numpy(each).requires_grad_() for each in arrays]
        theirs(*tensors).backward(torch.from_numpy(gy))

    return {run: partial(timeit.timeit, run, number=CALLS) for run in (in_chainer, in_torch)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print_machine()
    torch.set_num_threads(args.threads)
    with threadpoolctl.threadpool_limits(args.threads), ub.patch():
        for name, case in CASES.items():
            ours, theirs = interleaved(passes(*case), args.repeats).values()
            times = f"{ours / CALLS * 1e3:6.2f} ms, PyTorch {theirs / CALLS * 1e3:6.2f} ms"
            print(f"{name:20} {times}: {theirs / ours:4.1f} times")


if __name__ == "__main__":
    main()
