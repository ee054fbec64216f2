"""The copy of Chainer that the build puts beside this package. Any other copy wins over it."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from importlib.machinery import ModuleSpec

FOLDER = "chainer_ub_vendor"


def put_last_on_path() -> None:
    """The .pth file lists the folder ahead of later site folders, and may not have run at all."""
    listed = [entry for entry in sys.path if os.path.basename(entry) == FOLDER]
    beside = (os.path.abspath(os.path.join(entry, FOLDER)) for entry in sys.path)
    folders = listed or [folder for folder in beside if os.path.isdir(folder)]
    sys.path[:] = [entry for entry in sys.path if entry not in folders] + folders


def prefer_users_copy(specs: Iterable[ModuleSpec | None]) -> ModuleSpec | None:
    """The first spec that is not ours. An editable Chainer's finder comes after ``sys.path``."""
    fallback = None
    for spec in filter(None, specs):
        if spec.origin and FOLDER not in spec.origin.split(os.sep):
            return spec
        fallback = fallback or spec
    return fallback
