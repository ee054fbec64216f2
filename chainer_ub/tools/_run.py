"""Runs an unchanged Chainer or ChainerMN script with our parts in place."""

from __future__ import annotations

import functools
import importlib.util
import os
import runpy
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from types import ModuleType
from typing import Any, NamedTuple

from chainer_ub import _launcher, compat
from chainer_ub.links._patch import patch
from chainer_ub.tools import _run_options
from chainer_ub.tools._profile import profile as Profile
from chainer_ub.tools._run_guard import stopping_copies
from chainer_ub.tools._run_options import NCCL
from chainer_ub.tools._run_resuming import noticing_kfac_snapshots
from chainer_ub.tools._run_summary import Summary


def _replace_in_chainermn(
    chosen: str | None, options: Mapping[str, Any], chainermn: ModuleType
) -> None:
    """Ours are imported on first use, because it may be they who are importing ChainerMN."""
    from mpi4py import MPI  # From here on, a rank that fails can end the job.

    @functools.wraps(chainermn.create_communicator)
    def create_communicator(
        communicator_name: str = NCCL, mpi_comm: Any = None, **scripts_options: Any
    ) -> Any:
        from chainer_ub import communicators

        _launcher.require_matching_world(MPI.COMM_WORLD.size)
        name, note = chosen or "auto", ""
        if communicator_name == NCCL and not chosen:
            ranks = MPI.COMM_WORLD if mpi_comm is None else mpi_comm
            if all(ranks.allgather(_run_options.nccl_can_serve())):
                name, note = NCCL, ", ChainerMN's own, as the script asks"
        given = {**scripts_options, **options} if name == communicator_name else options
        communicator = communicators.create_communicator(name, mpi_comm, **given)
        if communicator.rank == 0:
            print(f"chainer_ub: the communicator is {name!r}{note}", file=sys.stderr)
        return communicator

    for module in chainermn, chainermn.communicators:
        vars(module)["create_communicator"] = create_communicator


class Program(NamedTuple):
    """A script's path, or as with ``python -m`` a module's name."""

    name: str
    arguments: Sequence[str]
    is_module: bool = False

    def put_on_path(self) -> None:
        """As Python would. It raises if there is no such program, and imports nothing."""
        if not self.is_module:
            if not os.path.isfile(self.name):
                raise ValueError(f"there is no script {self.name!r}")
            sys.path.insert(0, os.path.dirname(os.path.realpath(self.name)))
            return
        sys.path.insert(0, os.getcwd())
        if os.path.isfile(self.name) and self.name.endswith(".py"):
            raise ValueError(f"{self.name!r} is a script: leave out -m")
        if not importlib.util.find_spec(self.name.partition(".")[0] or "?"):
            raise ValueError(f"there is no module {self.name!r}")

    def execute(self) -> int:
        sys.argv = [self.name, *self.arguments]
        try:
            if self.is_module:
                runpy.run_module(self.name, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(self.name, run_name="__main__")
        except SystemExit as leaving:
            if leaving.code is None or isinstance(leaving.code, int):
                return leaving.code or 0
            print(leaving.code, file=sys.stderr)
            return 1
        except Exception as error:  # The script's own error deserves its traceback.
            sys.excepthook(type(error), error, error.__traceback__)
            return 1
        return 0


def _conclude(summary: Summary, profile: Profile | None) -> None:
    summary.close()
    if _launcher.is_first_rank():
        sys.stderr.write(
            "\n".join([*([f"\n{profile}\n"] if profile else []), *summary.lines(), ""])
        )


def run_program(
    program: Program,
    communicator: str | None,
    options: Mapping[str, Any],
    layers: bool,
    kfac: Mapping[str, Any] | None,
    profile: Profile | None,
) -> int:
    """Returns its exit status. If that is not zero, the other ranks are ended.

    ``kfac`` has its options, or is None for the script's own optimizers.
    """
    program.put_on_path()
    with ExitStack() as parts:
        if _launcher.is_one_of_several():
            parts.enter_context(stopping_copies())
        # Otherwise MPI starts only if the script imports ChainerMN.
        if communicator is not None or options:
            name = "auto" if communicator is None else communicator
            communicator, options = _run_options.for_communicator(name, options, kfac is not None)
        replace = functools.partial(_replace_in_chainermn, communicator, options)
        compat.when_imported("chainermn", replace)
        if layers:
            parts.enter_context(patch())
        if kfac is not None:
            from chainer_ub.tools._run_kfac import kfac_in_place

            parts.enter_context(kfac_in_place(_run_options.for_kfac(kfac)))
        else:
            parts.enter_context(noticing_kfac_snapshots())
        with profile or nullcontext():
            parts.callback(_conclude, Summary(layers), profile)
            status = program.execute()
    if status and "mpi4py.MPI" in sys.modules:
        from chainer_ub.collectives.backends.mpi import abort_job

        abort_job(status)
    return status
