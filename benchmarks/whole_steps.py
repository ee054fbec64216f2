"""Whole Adam steps under ``patch``, beside a PyTorch twin in the faster of its layouts.

Instead of that race, ``--stock`` compares time and peak memory with stock Chainer's, ``--follow``
the losses of 20 steps, ``--cold`` gives what tuning costs, and ``--profile`` the time by node.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import chainer
import numpy
import threadpoolctl
from common import (
    Timed,
    empty_database,
    in_new_process,
    interleaved,
    print_machine,
    seconds,
    status,
    thread_counts,
)
from models import MODELS, Model
from models.in_chainer import ChainerKit

import chainer_ub as ub
from chainer_ub._chainer import events
from chainer_ub.convolution import runtime
from chainer_ub.native.host import host


def step(model: Model, kit: Any, inputs: list[Any]) -> float:
    return sum(kit.update(loss) for loss in model.losses(kit, *inputs))


def our_step(model: Model, kit: ChainerKit | None = None) -> Callable[[], float]:
    return ub.patch()(partial(step, model, kit or ChainerKit(), model.arrays()))


def race(model: Model, args: argparse.Namespace) -> float:
    import torch
    from models.in_torch import TorchKit

    torch.set_num_threads(host.threads())
    kit, arrays, runs = ChainerKit(), model.arrays(), {}
    kit.drops_out = False
    with ub.patch():
        ours = [float(loss.array) for loss in model.losses(kit, *arrays)]
    for channels_last in {False, arrays[0].ndim > 3}:
        twin = TorchKit(kit, channels_last)
        inputs, twin.drops_out = list(map(twin.tensor, arrays)), False
        theirs = [loss.item() for loss in model.losses(twin, *inputs)]
        if not numpy.allclose(ours, theirs, rtol=1e-4):
            raise RuntimeError(f"the twins' losses differ: {ours} and {theirs}")
        kit.drops_out = twin.drops_out = True
        runs[channels_last] = partial(step, model, twin, inputs)
    times = interleaved({"ours": our_step(model, kit), **runs}, args.repeats)
    took = times.pop("ours")
    layouts = " and ".join(f"{each * 1e3:.0f}" for each in times.values())
    print(f"{took * 1e3:6.0f} ms, PyTorch {layouts:>13} ms", end="")
    return min(times.values()) / took


def time_and_memory(title: str, batch: int, threads: int, patched: bool) -> tuple[float, int]:
    model = next(each for each in MODELS.values() if each.title == title)._replace(batch=batch)
    run = our_step(model) if patched else partial(step, model, ChainerKit(), model.arrays())
    with threadpoolctl.threadpool_limits(threads), chainer.using_config("ub_show_tuning", False):
        return min(seconds(run) for _ in range(2)), status("VmHWM") >> 20


def beside_stock(model: Model, args: argparse.Namespace) -> float:
    """The peak is the process's, and includes tuning."""
    measure = partial(in_new_process, time_and_memory, model.title, model.batch, host.threads())
    (ours, our_peak), (stock, stock_peak) = measure(True), measure(False)
    print(f"{ours * 1e3:6.0f} ms {our_peak:5} MiB, stock {stock * 1e3:6.0f} {stock_peak:5}", end="")
    return stock / ours


def follow(model: Model, args: argparse.Namespace) -> float:
    """The largest relative difference between the losses, on a new batch at each step."""
    curves = []
    for mode in ub.patch(), contextlib.nullcontext():
        numpy.random.seed(0)
        kit = ChainerKit()
        unchecked = chainer.using_config("type_check", False)  # Or resizing takes only float32.
        with mode, unchecked, chainer.using_config("dtype", numpy.dtype(args.follow)):
            curves.append([step(model, kit, model.arrays(i, args.follow)) for i in range(20)])
    apart = abs(numpy.divide(*curves) - 1)
    print(f"ends at {curves[0][-1]:9.5f}, stock {curves[1][-1]:9.5f}; first {apart[0]:.0e}", end="")
    return float(apart.max())


def cold(model: Model, args: argparse.Namespace) -> float:
    """The time spent tuning, in steps."""
    run, runtime.shared = our_step(model), Timed()
    later = min(seconds(run) for _ in range(4))
    print(f"tuning {runtime.shared.tuning:5.2f} s, a step {later:6.3f} s", end="")
    return runtime.shared.tuning / later


def profile(model: Model, args: argparse.Namespace) -> float:
    run, spent, calls, inner = our_step(model), collections.Counter(), collections.Counter(), [0.0]
    run(), run()

    def timed(prefix: str, proceed: Callable[..., Any], node: Any, *arguments: Any) -> Any:
        inner.append(0.0)
        start, result = time.perf_counter(), proceed(node, *arguments)
        took, is_ours = time.perf_counter() - start, "chainer_ub." in type(node).__module__
        name = prefix + type(node).__name__ + " (stock)" * (not is_ours)
        name += f" (refused: {node.refusal})" if getattr(node, "refusal", None) else ""
        spent[name] += took - inner.pop()
        calls[name] += 1
        inner[-1] += took
        return result

    with (
        events.node_applied.in_this_thread(partial(timed, "")),
        events.node_backward.in_this_thread(partial(timed, "around the backward of ")),
    ):
        total = seconds(run)
    spent["the update, and Python between the nodes"] = total - inner[0]
    for name, took in spent.most_common(14):
        print(f"\n{took * 1e3:8.1f} ms {took / total:4.0%} {calls[name]:5}  {name}", end="")
    print("\nms in all", end="")
    return total * 1e3


def draw(results: dict[int, dict[str, float]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 5.5), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(results)
    for index, (threads, ratios) in enumerate(results.items()):
        places = numpy.arange(len(ratios)) + (index + 0.5) * height - 0.4
        label = f"{threads} thread{'s' * (threads > 1)}"
        bars = axes.barh(places, list(ratios.values()), height, label=label)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.set_xlabel("Speed of a whole Adam step on a CPU, as a multiple of PyTorch's")
    figure.legend(loc="outside upper center", ncols=len(results))
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--threads", type=int, nargs="+", help="default: one, then all")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--batch", type=int, help="in place of each model's own")
    parser.add_argument("--keep-database", action="store_true", help="use earlier measurements")
    parser.add_argument("--out", help="where to draw the chart")
    parser.add_argument("--follow", choices=["float32", "float64"])
    for flag, measure in {"stock": beside_stock, "cold": cold, "profile": profile}.items():
        parser.add_argument(f"--{flag}", dest="measure", action="store_const", const=measure)
    args, results = parser.parse_args(), {}
    measure = follow if args.follow else args.measure or race
    for threads in args.threads or thread_counts():
        figures = results[threads] = {}
        with threadpoolctl.threadpool_limits(threads):
            print_machine()
            for model in map(MODELS.__getitem__, args.models):
                print(f"{model.title:20}", end="")
                kept = chainer.using_config("ub_show_tuning", False)
                with kept if args.keep_database else empty_database():
                    figure = measure(model._replace(batch=args.batch or model.batch), args)
                figures[model.title] = figure
                print(f" {figure:8.3g}", flush=True)
                ub.release_memory()
        least, most = min(figures.values()), max(figures.values())
        mean = statistics.geometric_mean(figures.values()) if least > 0 else 0
        print(f"geometric mean {mean:.3g}, from {least:.3g} to {most:.3g}")
    if args.out:
        draw(results, args.out)


if __name__ == "__main__":
    main()
