"""Turns a parser of settings into an argument's type."""

from __future__ import annotations

import argparse
from collections.abc import Callable


def argument_type(parse: Callable[[str], object]) -> Callable[[str], object]:
    def convert(text: str) -> object:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text!r:.80}: {error}") from None

    return convert
