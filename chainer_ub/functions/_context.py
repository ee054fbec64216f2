"""What a forward pass runs under. Its backward passes inherit it."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import chainer

from chainer_ub import _settings
from chainer_ub.convolution.runtime import Caller
from chainer_ub.convolution.tuner import Settings


class _Running(threading.local):
    link: chainer.Link | None = None


_running = _Running()


@contextmanager
def running(link: chainer.Link) -> Iterator[None]:
    """Convolutions inside take the link's name, for errors and for ``explain``."""
    outer, _running.link = _running.link, link
    try:
        yield
    finally:
        _running.link = outer


class Context(NamedTuple):
    settings: Settings
    caller: Caller

    @classmethod
    def capture(cls, w: object) -> Context:
        config, link = chainer.config, _running.link
        limit = _settings.read(config, "ub_workspace_limit")
        settings = Settings(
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
            is_inference=not (config.enable_backprop or config._will_recompute),
        )
        return cls(settings, caller)

    def for_backward(self) -> Context:
        return Context(self.settings, self.caller._replace(is_forward=False))
