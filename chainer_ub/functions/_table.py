"""The table of ops, which ``patch``, the doctor and the tests read."""

from __future__ import annotations

import importlib
import pkgutil

from chainer_ub import functions
from chainer_ub.functions._fused import Op

OPS: dict[str, Op] = {}
"""By the function's name in ``chainer.functions``. Each file here ends with its own rows."""

for _file in pkgutil.iter_modules(functions.__path__, f"{functions.__name__}."):
    if _file.name != __name__:
        OPS.update(getattr(importlib.import_module(_file.name), "OPS", {}))
