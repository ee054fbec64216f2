"""Runs an unchanged Chainer or ChainerMN script with our parts in place."""

from __future__ import annotations

import functools
import os
import runpy
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from chainer_ub import compat
from chainer_ub.links._patch import patch
from chainer_ub.tools._run_kfac import kfac_in_place


def _replace_in_chainermn(name: str, options: Mapping[str, Any], chainermn: ModuleType) -> None:
    """Ours are imported on first use, because it may be they who are importing ChainerMN."""
    from mpi4py import MPI  # noqa: F401  From here on, a rank that fails can end the job.

    @functools.wraps(chainermn.create_communicator)
    def create_communicator(communicator_name: str = "", mpi_comm: Any = None, **_: Any) -> Any:
        from chainer_ub import communicators

        communicator = communicators.create_communicator(name, mpi_comm, **options)
        if communicator.rank == 0:
            print(f"chainer_ub: the communicator is {name!r}", file=sys.stderr)
        return communicator

    def create_multi_node_optimizer(*args: Any, **kwargs: Any) -> Any:
        from chainer_ub import communicators

        return communicators.create_multi_node_optimizer(*args, **kwargs)

    for module in chainermn, chainermn.communicators:
        vars(module)["create_communicator"] = create_communicator
    for module in chainermn, chainermn.optimizers:
        vars(module)["create_multi_node_optimizer"] = create_multi_node_optimizer


def _check_communicator(name: str, options: Mapping[str, Any]) -> None:
    from chainer_ub.collectives._options import Options
    from chainer_ub.communicators._communicator import stock_name

    try:
        if stock_name(name) is None:
            Options.parse(name, options)
    except TypeError as error:
        raise ValueError(str(error)) from None


def _execute(script: str) -> int:
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as leaving:
        if leaving.code is None or isinstance(leaving.code, int):
            return leaving.code or 0
        print(leaving.code, file=sys.stderr)
        return 1
    except Exception as error:  # The script's own error deserves its traceback.
        sys.excepthook(type(error), error, error.__traceback__)
        return 1
    return 0


def run_script(
    script: str,
    arguments: Sequence[str],
    communicator: str | None,
    options: Mapping[str, Any],
    layers: bool,
    kfac: bool,
) -> int:
    """Returns its exit status. If that is not zero, the other ranks are ended."""
    if not os.path.isfile(script):
        raise ValueError(f"there is no script {script!r}")
    name = communicator or "auto"
    if communicator or options:  # Otherwise MPI starts only if the script imports ChainerMN.
        _check_communicator(name, options)
    compat.when_imported("chainermn", functools.partial(_replace_in_chainermn, name, options))
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    with ExitStack() as parts:
        if layers:
            parts.enter_context(patch())
        if kfac:
            parts.enter_context(kfac_in_place())
        status = _execute(script)
    if status and "mpi4py.MPI" in sys.modules:
        from chainer_ub.collectives._group import abort_job

        abort_job(status)
    return status
