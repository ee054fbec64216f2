"""Run an unchanged Chainer or ChainerMN script with our layers, communicator and optimizer."""

from __future__ import annotations

import argparse


def _option(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r:.80}: expected NAME=VALUE, as in proportion=32")
    return name.strip().lower().replace("-", "_"), value.strip()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--communicator",
        metavar="NAME",
        help="a codec, or auto (default), whatever the script asks",
    )
    add(
        "--option",
        type=_option,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="of the communicator, such as exchange=ring; may be repeated",
    )
    add("--kfac", action="store_true", help="K-FAC takes the place of the script's optimizers")
    add("--no-layers", action="store_true", help="keep Chainer's own layers")
    add("script")
    add("arguments", nargs=argparse.REMAINDER, default=[], help="the script's own").required = False


def run(args: argparse.Namespace) -> int:
    from chainer_ub.tools._run import run_script

    options = dict(args.option)
    return run_script(
        args.script, args.arguments, args.communicator, options, not args.no_layers, args.kfac
    )
