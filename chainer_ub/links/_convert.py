"""Swaps a model's links for ours."""

from __future__ import annotations

import functools
import types
from typing import Any, SupportsIndex, TypeVar

import chainer
import chainer.links as L

from chainer_ub.functions._context import running
from chainer_ub.links._convolution import CONVOLUTIONS, SHORTHANDS
from chainer_ub.links._normalization import BatchNormalization
from chainer_ub.links._patch import patch_this_thread

_Model = TypeVar("_Model")
_OURS = {**CONVOLUTIONS, **SHORTHANDS, L.BatchNormalization: BatchNormalization}


class _UsersLink(chainer.Link):
    """Runs a user's subclass under a patch, since its ``forward`` may call Chainer in any way."""

    _users_class: type

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with patch_this_thread(), running(self):
            return super().__call__(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with patch_this_thread(), running(self):
            return super().forward(*args, **kwargs)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        # Pickle cannot find a class made at run time, so it stores the user's.
        make, arguments, *state = super().__reduce_ex__(2)
        if arguments == (type(self),):
            make, arguments = _rebuild, (self._users_class,)
        return make, arguments, *state


@functools.cache
def _converted_class(cls: type) -> type:
    if issubclass(cls, tuple(_OURS.values())):
        return cls
    if cls in _OURS:
        return _OURS[cls]
    ours = next(_OURS[base] for base in cls.__mro__ if base in _OURS)
    members = {"_users_class": cls, "__module__": cls.__module__, "__doc__": cls.__doc__}
    return types.new_class(cls.__name__, (_UsersLink, cls, ours), {}, lambda ns: ns.update(members))


def _rebuild(users_class: type) -> Any:
    """Pickles refer to this name."""
    return object.__new__(_converted_class(users_class))


def convert(model: _Model) -> _Model:
    """Makes each convolution and batch normalization link ours, in place, and returns ``model``.

    The links and their parameters stay the same objects, so shared links stay shared, and an
    optimizer may be set up before or after. A subclass of yours keeps its own ``forward``.

    >>> model = convert(chainer.Sequential(chainer.links.Convolution2D(3, 8, 3)))
    >>> type(model[0]).__module__
    'chainer_ub.links._convolution'
    """
    if not isinstance(model, chainer.Link):
        raise TypeError(f"convert takes a chainer.Link or Chain, not {type(model).__name__}")
    for path, link in model.namedlinks():
        if issubclass(link.__class__, tuple(_OURS)):
            link.__class__ = _converted_class(link.__class__)
            link._ub_path = path.lstrip("/")
    return model
