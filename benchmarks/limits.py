"""Plots the time of AlexNet's convolutions against the limit, for undivided, WR and WD."""

from __future__ import annotations

import argparse
import contextlib
from functools import partial
from typing import Any

import chainer
from common import ALEXNET, empty_database, interleaved, print_machine
from matplotlib.figure import Figure

import chainer_ub as ub

LIMITS = 8, 64, 512
PASSES = 3 * len(ALEXNET)


def contenders(limit: int) -> dict[str, dict[str, Any]]:
    return {
        "undivided": {"ub_workspace_limit": limit, "ub_batch_policy": "undivided"},
        "WR": {"ub_workspace_limit": limit},
        "WD, total = limit": {"ub_total_workspace": limit},
        f"WD, total = {PASSES} passes x limit": {"ub_total_workspace": PASSES * limit},
    }


def step(arrays: list[list[Any]], settings: dict[str, Any]) -> None:
    """All forward passes, then all backward passes, as in a network."""
    outputs = []
    with contextlib.ExitStack() as stack:
        for name, value in settings.items():
            stack.enter_context(chainer.using_config(name, value))
        for layer, (x, w, gy) in zip(ALEXNET, arrays, strict=True):
            inputs = chainer.Variable(x), chainer.Variable(w)
            y = ub.functions.convolution_2d(*inputs, stride=layer.stride, pad=layer.pad)
            y.grad = gy
            outputs.append((y, inputs))
    for y, _ in reversed(outputs):
        y.backward()


def plot(times: dict[tuple[str, int], float], batch: int, path: str) -> None:
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, marker in zip(contenders(0), "so^v", strict=True):
        axes.plot(LIMITS, [times[name, limit] * 1e3 for limit in LIMITS], marker=marker, label=name)
    axes.set(xscale="log", xlabel="workspace limit (MiB)", ylabel="ms, forward and backward")
    axes.set(title=f"AlexNet's convolutions, batch {batch}", ylim=(0, None))
    axes.set_xticks(LIMITS, map(str, LIMITS))
    axes.minorticks_off()
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--out", default="limits.png")
    args = parser.parse_args()
    print_machine()
    arrays = [layer.arrays(args.batch) for layer in ALEXNET]
    runs = {
        (name, limit): partial(step, arrays, settings)
        for limit in LIMITS
        for name, settings in contenders(limit * 2**20).items()
    }
    with empty_database():
        for run in runs.values():
            run()  # Tunes. The next step, which is also untimed, divides.
        times = interleaved(runs, args.repeats)
    print(f"{'ms':32}" + "".join(f"{limit:>6} MiB" for limit in LIMITS))
    for name in contenders(0):
        print(f"{name:32}" + "".join(f"{times[name, limit] * 1e3:10.0f}" for limit in LIMITS))
    plot(times, args.batch, args.out)


if __name__ == "__main__":
    main()
