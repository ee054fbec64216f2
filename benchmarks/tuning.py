"""What the first tuning of a model costs and finds, beside timing every option as ``tune`` does."""

from __future__ import annotations

import argparse
from unittest import mock

from common import Timed, empty_database, print_machine, seconds
from models import MODELS, Model
from whole_steps import our_step

from chainer_ub.convolution import runtime
from chainer_ub.convolution.tuner import Tuner


def compare(model: Model, repeats: int) -> None:
    step, first, thorough = our_step(model), Timed(), Timed()
    with empty_database(), mock.patch.object(Tuner, "count_pass", lambda self: False):
        runtime.shared = first
        step()
        with empty_database(), mock.patch.object(Tuner, "_survey", Tuner._study):
            runtime.shared = thorough
            step()
            steps, passes = [], {first: [], thorough: []}
            for runtime.shared in [first, thorough] * repeats:
                runtime.shared.passes = 0.0
                steps.append(seconds(step))
                passes[runtime.shared].append(runtime.shared.passes)
    cells = (f"{each.tuning / min(steps):14.1f}{min(passes[each]) * 1e3:10.1f}" for each in passes)
    print(f"{model.title:20}", *cells, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = ["resnet224", "densenet", "efficientnet", "unet", "cnn3d", "cnn1d"]
    parser.add_argument("--models", nargs="+", choices=MODELS, default=default)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print_machine()
    print("Steps spent tuning, and then the milliseconds of a step's convolutions")
    print(f"{'':20} {'first tuning':>24} {'every option':>24}")
    for name in args.models:
        compare(MODELS[name], args.repeats)


if __name__ == "__main__":
    main()
