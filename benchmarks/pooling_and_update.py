"""Pooling and copies, forward and backward, and Adam's update, beside PyTorch's better layout."""

from __future__ import annotations

import argparse
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import chainer
import chainer.functions as F
import numpy
import threadpoolctl
import torch
import torch.nn.functional as T
from common import print_machine

import chainer_ub as ub

Runs = Iterator[Callable[[], Any]]
"""Ours, and then PyTorch's in each layout."""

LAST_CHANNELS = {4: [torch.channels_last], 5: [torch.channels_last_3d]}


def pooling(ours: Any, theirs: Any, *steps: int) -> tuple[Any, Any]:
    return lambda x: ours(x, *steps), lambda x: theirs(x, *steps)


MAX, AVERAGE = partial(F.max_pooling_nd, cover_all=False), F.average_pooling_nd
FUNCTIONS: dict[str, tuple[Any, Any, tuple[int, ...]]] = {
    "max 3x3, stride 2": (*pooling(MAX, T.max_pool2d, 3, 2, 1), (4, 64, 112, 112)),
    "max 3x3, stride 1": (*pooling(MAX, T.max_pool2d, 3, 1, 1), (16, 192, 14, 14)),
    "max 2x2": (*pooling(MAX, T.max_pool2d, 2), (8, 64, 64, 64)),
    "max 2x2, on 8x8": (*pooling(MAX, T.max_pool2d, 2), (64, 256, 8, 8)),
    "max, 1-D": (*pooling(MAX, T.max_pool1d, 3, 2, 1), (16, 64, 2048)),
    "max, 3-D": (*pooling(MAX, T.max_pool3d, 2), (4, 16, 32, 32, 32)),
    "average 3x3": (*pooling(AVERAGE, T.avg_pool2d, 3, 1, 1), (16, 192, 17, 17)),
    "average 2x2": (*pooling(AVERAGE, T.avg_pool2d, 2), (16, 96, 32, 32)),
    "average, global": (*pooling(AVERAGE, T.avg_pool2d, 56), (8, 96, 56, 56)),
    "unpooling": (
        partial(F.unpooling_2d, ksize=2, cover_all=False),
        partial(T.interpolate, scale_factor=2.0),
        (8, 64, 32, 32),
    ),
    "bilinear": (
        partial(F.resize_images, output_shape=(64, 64)),
        partial(T.interpolate, size=(64, 64), mode="bilinear", align_corners=True),
        (8, 64, 32, 32),
    ),
    "depth2space": (*pooling(F.depth2space, T.pixel_shuffle, 2), (8, 256, 32, 32)),
    "concat": (lambda x: F.concat([x, x]), lambda x: torch.cat([x, x], 1), (8, 64, 48, 48)),
}
PARAMETERS = {
    "Adam, 300 tiny": [64] * 300,
    "Adam, 300 mixed": [64, 64, 36_864] * 100,
    "Adam, 6 large": [2**22, 2**11] * 3,
}


def made_up(*shape: int) -> Any:
    return numpy.random.default_rng(0).random(shape, "f")


def passes(ours: Any, theirs: Any, shape: tuple[int, ...]) -> Runs:
    x = made_up(*shape)
    gy = numpy.ones_like(ours(x).array)

    def in_chainer() -> None:
        y = ours(chainer.Variable(x))
        y.grad = gy
        y.backward()

    yield in_chainer
    for layout in torch.contiguous_format, *LAST_CHANNELS.get(len(shape), ()):
        a, g = (torch.tensor(each).contiguous(memory_format=layout) for each in (x, gy))
        yield partial(lambda a, g: torch.autograd.grad(theirs(a), a, g), a.requires_grad_(), g)


def updates(sizes: list[int]) -> Runs:
    model = chainer.ChainList(*(chainer.links.Bias(shape=size) for size in sizes))
    tensors = [torch.zeros(size, requires_grad=True) for size in sizes]
    for param, tensor in zip(model.params(), tensors, strict=True):
        param.grad = made_up(param.size)
        tensor.grad = torch.tensor(param.grad)
    yield chainer.optimizers.Adam().setup(model).update
    yield torch.optim.Adam(tensors, fused=True).step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=8)
    args = parser.parse_args()
    print_machine()
    torch.set_num_threads(args.threads)
    cases = {name: passes(*case) for name, case in FUNCTIONS.items()}
    cases |= {name: updates(sizes) for name, sizes in PARAMETERS.items()}
    with threadpoolctl.threadpool_limits(args.threads), ub.patch():
        for name, runs in cases.items():
            ours, *rest = (min(timeit.repeat(run, number=1, repeat=args.repeats)) for run in runs)
            times = f"{ours * 1e3:6.2f} ms, PyTorch {min(rest) * 1e3:6.2f} ms"
            print(f"{name:20} {times}: {min(rest) / ours:4.1f} times")


if __name__ == "__main__":
    main()
