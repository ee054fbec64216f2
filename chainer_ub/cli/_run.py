"""Run an unchanged Chainer or ChainerMN script with our layers, communicator and optimizer."""

from __future__ import annotations

import argparse

from chainer_ub.cli import _options
from chainer_ub.cli._types import argument_type


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--communicator",
        metavar="NAME",
        help="a codec or auto, whatever the script asks; by default auto, but pure_nccl stays",
    )
    add(
        "--option",
        type=argument_type(_options.name_and_value),
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="of the codec, the exchange or the optimizer, such as exchange=ring; may be repeated",
    )
    add("--kfac", action="store_true", help="K-FAC takes the place of the script's optimizers")
    add(
        "--kfac-option",
        type=argument_type(_options.name_and_value),
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="of K-FAC, such as refresh=50; implies --kfac, and may be repeated",
    )
    add("--no-layers", action="store_true", help="keep Chainer's own layers")
    add("--profile", action="store_true", help="print where the steps' time went")
    add("--timeline", metavar="FILE", help="write a timeline for Perfetto; implies --profile")
    add("-m", action="store_true", dest="is_module", help="the script is a module, as for python")
    add("script")
    add("arguments", nargs=argparse.REMAINDER, default=[], help="the script's own").required = False


def run(args: argparse.Namespace) -> int:
    from chainer_ub.tools._profile import profile
    from chainer_ub.tools._run import Program, run_program

    options = _options.collect(args.option)
    kfac = dict(args.kfac_option) if args.kfac or args.kfac_option else None
    program = Program(args.script, args.arguments, args.is_module)
    measured = profile(args.timeline) if args.profile or args.timeline else None
    return run_program(program, args.communicator, options, not args.no_layers, kfac, measured)
