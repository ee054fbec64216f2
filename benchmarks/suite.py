"""Forward and both gradients of each layer, beside PyTorch in the faster of its layouts."""

from __future__ import annotations

import argparse
import statistics
from functools import partial

import chainer
import numpy
import threadpoolctl
import torch
from common import SUITE, Layer, empty_database, interleaved, print_machine, thread_counts

import chainer_ub as ub

STOCK, OURS = chainer.functions.convolution_2d, ub.functions.convolution_2d


def torch_passes(layer: Layer, x: torch.Tensor, w: torch.Tensor, gy: torch.Tensor) -> None:
    x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
    torch.conv2d(x, w, None, layer.stride, layer.pad, 1, layer.groups).backward(gy)


def worst_error(layer: Layer, arrays: list[numpy.ndarray]) -> float:
    """Relative L2 against stock Chainer in float64."""
    exact = layer.three_passes(STOCK, *(array.astype(numpy.float64) for array in arrays))
    pairs = zip(layer.three_passes(OURS, *arrays), exact, strict=True)
    return max(float(numpy.linalg.norm(a - e) / numpy.linalg.norm(e)) for a, e in pairs)


def run_suite(args: argparse.Namespace) -> None:
    print_machine()
    print(f"{'ms':21}{'PyTorch':>9}{'ours':>9}{'ratio':>7}")
    ratios = []
    for layer in SUITE:
        arrays, runs = layer.arrays(args.batch), {}
        for layout in torch.contiguous_format, torch.channels_last:  # The change is not timed.
            tensors = [torch.from_numpy(array).contiguous(memory_format=layout) for array in arrays]
            runs[layout] = partial(torch_passes, layer, *tensors)
        runs["ours"] = partial(layer.three_passes, OURS, *arrays)
        *theirs, ours = interleaved(runs, args.repeats).values()
        ratios.append(min(theirs) / ours)
        error = f"{worst_error(layer, arrays):9.1e}" if args.errors else ""
        print(f"{layer.name:21}{min(theirs) * 1e3:9.1f}{ours * 1e3:9.1f}{ratios[-1]:7.2f}{error}")
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, nargs="+", help="default: one, then all")
    parser.add_argument("--errors", action="store_true", help="against stock Chainer in float64")
    args = parser.parse_args()
    for threads in args.threads or thread_counts():
        torch.set_num_threads(threads)
        with threadpoolctl.threadpool_limits(threads), empty_database():
            run_suite(args)


if __name__ == "__main__":
    main()
