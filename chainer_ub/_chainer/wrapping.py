"""Wrappers that last for one block, where an event's subscriber would stay."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import chainer

from chainer_ub._chainer.events import Event, Subscriber

CONVERTER_CALL = chainer.dataset.convert, "_call_converter"
"""Where Chainer's updaters call a converter, which may be any function."""


def family(kind: type[Any]) -> Iterator[type]:
    """A class, and every subclass that exists by now."""
    yield kind
    for subclass in type.__subclasses__(kind):
        yield from family(subclass)


class Wrappers:
    """Holds wrappers until it is closed. Each is called as ``around(proceed, *arguments)``.

    One that somebody has wrapped in turn cannot be taken out, and from then on only proceeds.
    """

    def __init__(self) -> None:
        self._placed: dict[Any, tuple[Any, str, Any]] = {}
        self._is_open = True

    def wrap(self, owner: Any, name: str, around: Subscriber) -> None:
        """To wrap the same function again changes nothing."""
        original = getattr(owner, name)
        if original in self._placed or not self._is_open:
            return

        @functools.wraps(original)
        def wrapper(*arguments: Any, **named: Any) -> Any:
            if self._is_open:
                return around(original, *arguments, **named)
            return original(*arguments, **named)

        self._placed[wrapper] = owner, name, original
        setattr(owner, name, wrapper)

    def wrap_family(self, kind: type, name: str, around: Subscriber) -> None:
        """The method, wherever a class of the family defines it."""
        for member in family(kind):
            if inspect.isfunction(vars(member).get(name)):
                self.wrap(member, name, around)

    def wrap_event(self, event: Event, around: Subscriber) -> None:
        """Outside all its subscribers, those to come included."""
        event._install()
        self.wrap(event._owner, event._name, around)

    def close(self) -> None:
        self._is_open = False
        while self._placed:
            wrapper, (owner, name, original) = self._placed.popitem()
            if getattr(owner, name, None) is wrapper:
                setattr(owner, name, original)
