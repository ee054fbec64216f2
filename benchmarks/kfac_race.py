"""K-FAC's defaults against tuned AdamW, SOAP and Muon, over whole schedules on eight problems.

    OMP_NUM_THREADS=1 python benchmarks/kfac_race.py

Every rate warms up for ten steps and falls to zero in a line. Each rival gets the best of five
rates by the validation split. Scores are test losses, as the mean over the seeds. To find how soon
K-FAC reaches AdamW's score, it runs ever shorter whole schedules until one misses it, and
the share of steps is interpolated. SOAP and Muon need torch and pytorch-optimizer.
"""

from __future__ import annotations

import argparse
import gc
import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import chainer
import numpy
from common import empty_database, print_machine
from kfac_problems import CHOOSING, UNSEEN, Problem

import chainer_ub as ub

PROBLEMS = CHOOSING | UNSEEN
SHARES = 1, 0.7, 0.5, 0.35, 0.25, 0.18, 0.12
RATES = 1 / 9, 1 / 3, 1, 3, 9
WARM_UP, WEIGHT_DECAY = 10, 0.01
Step = Callable[[Callable[[], chainer.Variable], float, int], None]
"""Takes a step on a loss, at a share of the full rate, as the step of that number."""


def kfac(model: chainer.Link, rate: float | None) -> Step:
    optimizer = ub.optimizers.KFAC(*[rate] if rate else []).setup(model)
    full = optimizer.lr

    def step(loss: Any, share: float, number: int) -> None:
        optimizer.lr = full * share  # It has a warm-up of its own.
        optimizer.update(loss)

    return step


def adamw(model: chainer.Link, rate: float) -> Step:
    optimizer = chainer.optimizers.AdamW(rate, weight_decay_rate=WEIGHT_DECAY * rate).setup(model)

    def step(loss: Any, share: float, number: int) -> None:
        optimizer.eta = share * min(1, (number + 1) / WARM_UP)
        optimizer.update(loss)

    return step


def by_torch(model: chainer.Link, rate: float, make: Callable[[list[Any]], list[Any]]) -> Step:
    """PyTorch's optimizers work on views of Chainer's arrays, with filters as matrices."""
    import torch

    def view(array: numpy.ndarray) -> Any:
        return torch.from_numpy(array.reshape(len(array), -1) if array.ndim > 1 else array)

    params = list(model.params())
    tensors = [view(param.array) for param in params]
    optimizers = make(tensors)

    def step(loss: Any, share: float, number: int) -> None:
        model.cleargrads()
        loss().backward()
        for param, tensor in zip(params, tensors, strict=True):
            tensor.grad = view(numpy.ascontiguousarray(param.grad))
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = rate * share * min(1, (number + 1) / WARM_UP)
            optimizer.step()

    return step


def soap(model: chainer.Link, rate: float) -> Step:
    from pytorch_optimizer import SOAP

    return by_torch(model, rate, lambda tensors: [SOAP(tensors, weight_decay=WEIGHT_DECAY)])


def muon(model: chainer.Link, rate: float) -> Step:
    """For the matrices, with its rate in AdamW's units. Vectors take AdamW."""
    from torch import optim

    def make(tensors: list[Any]) -> list[Any]:
        matrices, vectors = ([t for t in tensors if t.ndim == ndim] for ndim in (2, 1))
        ours = optim.Muon(matrices, weight_decay=WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw")
        return [ours, optim.AdamW(vectors, weight_decay=WEIGHT_DECAY)]

    return by_torch(model, rate, make)


RIVALS = {"AdamW": adamw, "SOAP": soap, "Muon": muon}


class Result(NamedTuple):
    validation: float
    test: float
    seconds: float


def run(problem: Problem, make: Any, rate: float | None, share: float, seed: int) -> Result:
    data, steps = problem.split("train"), round(share * problem.steps)
    gc.collect()  # Or the collection of an earlier K-FAC would be timed.
    problem.model()  # Any training that it needs first draws its own random numbers.
    numpy.random.seed(seed)
    model = problem.model()
    with chainer.no_backprop_mode(), chainer.using_config("train", False):
        problem.loss(model, *(array[:2] for array in data))  # Initializes lazy links.
    step, seconds = make(model, rate), 0.0
    batches = numpy.random.default_rng(seed).integers(len(data[0]), size=(steps, problem.batch))
    for number, rows in enumerate(batches):
        batch, start = [array[rows] for array in data], time.process_time()
        step(lambda batch=batch: problem.loss(model, *batch), 1 - number / steps, number)
        seconds += time.process_time() - start
    scores = (problem.score(model, split) for split in ("validation", "test"))
    return Result(*(score if math.isfinite(score) else math.inf for score in scores), seconds)


def mean_of(results: list[Result]) -> Result:
    return Result(*map(statistics.mean, zip(*results, strict=True)))


def tuned(problem: Problem, make: Any, seeds: int) -> tuple[float, Result]:
    tried = {problem.rate * each: run(problem, make, problem.rate * each, 1, 0) for each in RATES}
    rate = min(tried, key=lambda each: tried[each].validation)
    more = [run(problem, make, rate, 1, seed) for seed in range(1, seeds)]
    return rate, mean_of([tried[rate], *more])


def to_reach(problem: Problem, goal: Result, seeds: int) -> tuple[Result, float, float]:
    """K-FAC's whole run, and its shares of the goal's steps and time. NaN if it misses."""
    results: list[Result] = []
    for share in SHARES:
        results.append(mean_of([run(problem, kfac, problem.lr, share, s) for s in range(seeds)]))
        if results[-1].test > goal.test:
            break
    if results[0].test > goal.test:
        return results[0], math.nan, math.nan
    scores = [math.log(each.test) for each in results]
    last = slice(len(results) - 2, len(results))
    steps, seconds = (
        numpy.interp(math.log(goal.test), scores[last], list(values)[last])
        for values in (SHARES, (each.seconds / goal.seconds for each in results))
    )
    return results[0], steps, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--rivals", nargs="*", choices=["SOAP", "Muon"], default=["SOAP", "Muon"])
    parser.add_argument("--seeds", type=int, default=3)
    args, shares = parser.parse_args(), []
    chainer.global_config.ub_show_tuning = False
    print_machine()
    with empty_database(), ub.patch(), numpy.errstate(all="ignore"):
        for name in args.problems:
            problem = PROBLEMS[name]
            run(problem, adamw, problem.rate, 0.05, 0)  # Tunes the convolutions.
            best = {e: tuned(problem, RIVALS[e], args.seeds) for e in ("AdamW", *args.rivals)}
            whole, *share = to_reach(problem, best["AdamW"][1], args.seeds)
            shares.append(share)
            cells = [
                f"{e} {r.test:.4g} at {rate:.2g}, {r.seconds:.1f} s"
                for e, (rate, r) in best.items()
            ]
            cells.append(f"K-FAC {whole.test:.4g}, {whole.seconds:.1f} s")
            cells.append(
                "AdamW's score in {:.0%} of its steps and {:.0%} of its time".format(*share)
            )
            print(f"{name}: {'; '.join(cells)}", flush=True)
    reached = [share for share in shares if math.isfinite(share[0])]
    means = map(statistics.geometric_mean, zip(*reached, strict=True))
    print(f"Reached on {len(reached)} of {len(shares)}:", *(f"{mean:.0%}" for mean in means))


if __name__ == "__main__":
    main()
