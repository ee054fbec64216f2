"""Says what to type when a snapshot comes from a run with other K-FAC flags."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import chainer

from chainer_ub import _launcher
from chainer_ub.kfac import saved_step

_COMMANDS = {
    None: "`chainer-ub run` without --kfac or --kfac-option",
    "borrowed": "`chainer-ub run --kfac`",
    "adaptive": "`chainer-ub run --kfac-option step=adaptive`",
    "natural": "`chainer-ub run --kfac-option step=natural`",
}


@contextlib.contextmanager
def comparing_flags(serializer: Any, step: str | None) -> Iterator[None]:
    """Encloses an optimizer's ``serialize``, in a run with this kind of step or with no K-FAC."""
    is_loading = isinstance(serializer, chainer.serializer.Deserializer)
    if not is_loading or (saved := saved_step.find(serializer)) == step:
        yield
        return
    advice = f"to go on as the snapshot's run did, start it by {_COMMANDS[saved]}"
    try:
        yield
    except KeyError as error:
        raise KeyError(f"the snapshot's optimizer is not this run's: {advice}") from error
    if _launcher.is_first_rank():
        print(f"chainer_ub: the steps change from here on; {advice}", file=sys.stderr)


@contextlib.contextmanager
def noticing_kfac_snapshots() -> Iterator[None]:
    """For a run without K-FAC's flags."""
    original = chainer.GradientMethod.serialize

    def serialize(optimizer: Any, serializer: Any) -> None:
        if getattr(optimizer, "exchanges_gradients", False):  # The script's own K-FAC.
            return original(optimizer, serializer)
        with comparing_flags(serializer, None):
            original(optimizer, serializer)

    chainer.GradientMethod.serialize = serialize
    try:
        yield
    finally:
        del chainer.GradientMethod.serialize  # It was inherited.
