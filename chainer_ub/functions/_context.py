"""What a forward pass runs under. Its backward passes inherit it."""

from __future__ import annotations

import functools
import math
import threading
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import chainer
import numpy
from chainer.backends import cuda

from chainer_ub import _settings
from chainer_ub._arrays import Array
from chainer_ub._chainer import fields, layers
from chainer_ub.convolution.cpu.engine import current_engine
from chainer_ub.convolution.cudnn.engine import engine_on
from chainer_ub.convolution.engine import Engine
from chainer_ub.convolution.runtime import Caller
from chainer_ub.convolution.tuner import Constraints
from chainer_ub.native import kernels, memory
from chainer_ub.native.gpu import Mode, gpu_at
from chainer_ub.native.host import host


class _Running(threading.local):
    link: chainer.Link | None = None


_running = _Running()
running = functools.partial(fields.replaced, _running, "link")
"""Given a link, a block whose convolutions take its name, for errors and for ``explain``."""
_AS_USUAL = nullcontext()


def _choice(name: str) -> str:
    value = getattr(chainer.config, name)
    if value not in ("always", "auto", "never"):
        raise ValueError(f"{name} is {value!r:.80}: expected 'always', 'auto' or 'never'")
    return str(value)


def cudnn_mode() -> Mode:
    return Mode(
        use_cudnn=_choice("use_cudnn") != "never" and not layers.is_cudnn_turned_off(),
        tensor_core=_choice("use_cudnn_tensor_core"),
        deterministic=bool(chainer.config.cudnn_deterministic),
    )


def engine_for(array: Array, multiplications: float = math.inf) -> Engine:
    if isinstance(array, cuda.ndarray):
        return engine_on(gpu_at(array.device.id, cudnn_mode()))
    return current_engine(multiplications)


def memory_pool(size: float = math.inf) -> AbstractContextManager[None]:
    """For making NumPy arrays of so many bytes."""
    if size < memory.SMALLEST_BYTES or memory.is_recycling.get():
        return _AS_USUAL
    is_wanted = _settings.read(chainer.config, "ub_memory_pool")
    return memory.recycling() if is_wanted and kernels.instruction_set("native") else _AS_USUAL


def recycling(array: Array) -> AbstractContextManager[None]:
    """The memory pool, for making arrays like this one."""
    return memory_pool(array.nbytes if isinstance(array, numpy.ndarray) else 0)


def is_recorded() -> bool:
    """Whether a backward pass must apply nodes: for second derivatives, or for a static graph."""
    return bool(chainer.config.enable_backprop or chainer.config.schedule_func is not None)


def is_unobserved() -> bool:
    """Whether a backward pass may do without nodes: no hook sees them, nor debug mode."""
    return not (is_recorded() or chainer.get_function_hooks() or chainer.is_debug())


def release_memory() -> None:
    """Returns the CPU's workspace, and the memory pool's unused pages, to the system."""
    host.drop_workspace()
    memory.trim()


class Context(NamedTuple):
    """What a convolution's passes run under, as it was when the forward pass began."""

    engine: Engine
    settings: Constraints
    caller: Caller

    @classmethod
    def capture(cls, w: Array, multiplications: int) -> Context:
        config, link = chainer.config, _running.link
        limit = _settings.read(config, "ub_workspace_limit")
        settings = Constraints(
            limit=_settings.UNLIMITED if limit is None else limit,
            total=_settings.read(config, "ub_total_workspace"),
            policy=_settings.read(config, "ub_batch_policy"),
            deterministic=bool(config.cudnn_deterministic),
            show_tuning=_settings.read(config, "ub_show_tuning"),
        )
        caller = Caller(
            name="" if link is None else vars(link).get("_ub_path") or link.name or "",
            identity=id(w if link is None else link),
            is_forward=not config.in_recomputing,
            is_inference=not (config.enable_backprop or layers.will_recompute()),
        )
        # WD divides its total among the passes of one engine.
        engine = engine_for(w, multiplications if settings.total is None else math.inf)
        return cls(engine, settings, caller)

    def for_backward(self) -> Context:
        name, identity, _, is_inference = self.caller
        return Context(self.engine, self.settings, Caller(name, identity, False, is_inference))
