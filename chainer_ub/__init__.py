"""Faster Chainer training.

This module runs at every interpreter start, so it loads its public names on first use and
imports neither Chainer nor NumPy.
"""

from __future__ import annotations

from chainer_ub import compat as _compat

TYPE_CHECKING = False  # Importing typing would cost more than the rest of the start-up.
if TYPE_CHECKING:
    from types import ModuleType

    from chainer_ub import codecs as codecs
    from chainer_ub import collectives as collectives
    from chainer_ub import extensions as extensions
    from chainer_ub import functions as functions
    from chainer_ub import links as links
    from chainer_ub import optimizers as optimizers
    from chainer_ub.communicators import create_communicator as create_communicator
    from chainer_ub.communicators import create_multi_node_optimizer as create_multi_node_optimizer
    from chainer_ub.convolution.planner import WorkspaceLimitError as WorkspaceLimitError
    from chainer_ub.functions._context import release_memory as release_memory
    from chainer_ub.functions._explain import explain as explain
    from chainer_ub.links._convert import convert as convert
    from chainer_ub.links._patch import patch as patch
    from chainer_ub.tools._profile import profile as profile
    from chainer_ub.tools._tune import divide_batch as divide_batch
    from chainer_ub.tools._tune import tune as tune

__version__ = "0.1.0"
_SUBPACKAGES = ("codecs", "collectives", "extensions", "functions", "links", "optimizers")
_HOMES = {
    "WorkspaceLimitError": "convolution.planner",
    "convert": "links._convert",
    "create_communicator": "communicators",
    "create_multi_node_optimizer": "communicators",
    "divide_batch": "tools._tune",
    "explain": "functions._explain",
    "patch": "links._patch",
    "profile": "tools._profile",
    "release_memory": "functions._context",
    "tune": "tools._tune",
}
__all__ = sorted([*_SUBPACKAGES, *_HOMES])


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name in _SUBPACKAGES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__} - {"TYPE_CHECKING", "annotations"})


def _register_settings(configuration: ModuleType) -> None:
    from chainer_ub import _settings

    _settings.register(configuration.global_config)


_compat.install()
_compat.when_imported("chainer.configuration", _register_settings)
