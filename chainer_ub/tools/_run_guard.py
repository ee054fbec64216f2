"""Stops a script that a launcher has started several times, and whose copies never meet."""

from __future__ import annotations

import builtins
import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import chainer

from chainer_ub import _launcher, compat
from chainer_ub._chainer.wrapping import Wrappers

# They import mpi4py whether or not the script uses it. Making a communicator is the use.
_LIBRARIES = {"chainer_ub", "chainermn", "mpi4py"}
_APART = (
    "chainer-ub run: error: several copies of the script were started, but it begins to train "
    "without having used MPI, so they would train apart and overwrite each other's results. "
    "Start it once, or give it a ChainerMN communicator and multi-node optimizer."
)


@contextlib.contextmanager
def stopping_copies() -> Iterator[None]:
    """Inside, the first ``Trainer.run`` or update exits unless the script has used MPI."""
    importers: set[str] = set()
    hooks = Wrappers()

    def wrap(owner: Any, name: str, before: Callable[..., None]) -> None:
        def around(proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            before(*args, **kwargs)
            return proceed(*args, **kwargs)

        hooks.wrap(owner, name, around)

    def note_importer(name: str, globals: Any = None, *_: Any, **__: Any) -> None:
        if name.partition(".")[0] == "mpi4py" and (module := (globals or {}).get("__name__")):
            importers.add(module.partition(".")[0])

    def join(*_: Any, **__: Any) -> None:
        _launcher.require_matching_world(sys.modules["mpi4py.MPI"].COMM_WORLD.size)

    def check(*_: Any, **__: Any) -> None:
        mpi = sys.modules.get("mpi4py.MPI")
        # With no importer but mpi4py itself, the script has gone through importlib.
        imports_mpi = importers - _LIBRARIES or importers <= {"mpi4py"}
        if not (_launcher.has_joined() or (mpi and imports_mpi)):
            sys.exit(_APART)  # Which passes the script's `except Exception`.
        hooks.close()
        if mpi and mpi.Is_initialized() and not mpi.Is_finalized():
            join()

    with contextlib.closing(hooks):
        wrap(builtins, "__import__", note_importer)
        wrap(chainer.training.Trainer, "run", check)
        wrap(chainer.UpdateRule, "update", check)
        compat.when_imported("chainermn", lambda mn: wrap(mn.CommunicatorBase, "__init__", join))
        yield
