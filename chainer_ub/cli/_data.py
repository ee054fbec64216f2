"""Fill Chainer's data cache from the four idx files of MNIST or Fashion-MNIST."""

from __future__ import annotations

import argparse
from pathlib import Path

from chainer_ub import _settings
from chainer_ub.cli._types import argument_type


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, names = parser.add_argument, _settings.one_of("mnist", "fashion-mnist")
    add("dataset", type=argument_type(names), help="the cache to fill: mnist or fashion-mnist")
    add("folder", type=Path, help="where the idx files are, gzipped or not")
    add("--force", action="store_true", help="replace what the cache holds")


def run(args: argparse.Namespace) -> int:
    from chainer_ub.tools._data import fill_cache

    print(*fill_cache(args.dataset, args.folder.expanduser(), args.force), sep="\n")
    return 0
