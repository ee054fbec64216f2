"""What the two libraries' kits share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Kit:
    """Holds each network's layers, in the order in which the model reaches them."""

    def __init__(self) -> None:
        self.layers: dict[str, list[Any]] = {}
        self.optimizers: dict[str, Any] = {}
        self.name, self.position = "", 0
        self.drops_out = True

    @contextmanager
    def network(self, name: str) -> Iterator[None]:
        """Starts again at that network's first layer."""
        outer, self.name, self.position = (self.name, self.position), name, 0
        self.layers.setdefault(name, [])
        yield
        self.name, self.position = outer

    def layer(self, make: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        layers = self.layers[self.name]
        if self.position == len(layers):
            layers.append(make(*arguments, **named))
        self.position += 1
        return layers[self.position - 1]
