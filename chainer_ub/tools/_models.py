"""Models by name: a few standard ImageNet networks, or a user's ``module:factory``."""

from __future__ import annotations

import os
import pkgutil
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import chainer
import chainer.functions as F
import chainer.links as L
from chainer import Sequential

from chainer_ub._settings import plain_name


class Residual(chainer.Chain):
    def __init__(self, branch: Sequential, shortcut: Sequential | None) -> None:
        super().__init__()
        with self.init_scope():
            self.branch, self.shortcut = branch, shortcut

    def forward(self, x: chainer.Variable) -> chainer.Variable:
        return F.relu(self.branch(x) + (x if self.shortcut is None else self.shortcut(x)))


def global_average(x: chainer.Variable) -> chainer.Variable:
    return F.average(x, axis=(2, 3))


def _pool(size: int) -> Callable[..., Any]:
    return partial(F.max_pooling_2d, ksize=size, stride=2)


def _classifier() -> list[Any]:
    return [L.Linear(None, 4096), F.relu, L.Linear(4096, 4096), F.relu, L.Linear(4096, 1000)]


def _alexnet() -> Sequential:
    """In one tower, without local response normalization or dropout."""
    layers = [L.Convolution2D(3, 96, 11, 4), F.relu, _pool(3)]
    layers += [L.Convolution2D(96, 256, 5, pad=2), F.relu, _pool(3)]
    for channels in ((256, 384), (384, 384), (384, 256)):
        layers += [L.Convolution2D(*channels, 3, pad=1), F.relu]
    return Sequential(*layers, _pool(3), *_classifier())


def _vgg16() -> Sequential:
    layers = []
    for width, depth in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(depth):
            layers += [L.Convolution2D(None, width, 3, pad=1), F.relu]
        layers.append(_pool(2))
    return Sequential(*layers, *_classifier())


def _normalized(channels: int, kernel: int, stride: int = 1) -> list[Any]:
    convolution = L.Convolution2D(None, channels, kernel, stride, kernel // 2, nobias=True)
    return [convolution, L.BatchNormalization(channels)]


def _resnet(depths: tuple[int, ...], bottleneck: bool) -> Sequential:
    """As first published and as in ``L.ResNet50Layers``: a block's first layer has the stride."""
    layers = [*_normalized(64, 7, 2), F.relu, _pool(3)]
    for stage, depth in enumerate(depths):
        width = 64 << stage
        out = 4 * width if bottleneck else width
        for block in range(depth):
            stride = 2 if stage and not block else 1
            branch = [*_normalized(width, 1 if bottleneck else 3, stride), F.relu]
            branch += _normalized(width, 3)
            if bottleneck:
                branch += [F.relu, *_normalized(out, 1)]
            projects = not block and (stage or bottleneck)
            shortcut = Sequential(*_normalized(out, 1, stride)) if projects else None
            layers.append(Residual(Sequential(*branch), shortcut))
    return Sequential(*layers, global_average, L.Linear(None, 1000))


class Recipe(NamedTuple):
    factory: Callable[[], chainer.Link]
    image: tuple[int, ...] | None

    def make(self, name: str) -> chainer.Link:
        model = self.factory()
        if not isinstance(model, chainer.Link):
            raise ValueError(f"{name} returned a {type(model).__name__}, not a chainer.Link")
        return model


BUILT_IN = {
    "alexnet": Recipe(_alexnet, (3, 227, 227)),
    "resnet18": Recipe(partial(_resnet, (2, 2, 2, 2), bottleneck=False), (3, 224, 224)),
    "resnet50": Recipe(partial(_resnet, (3, 4, 6, 3), bottleneck=True), (3, 224, 224)),
    "vgg16": Recipe(_vgg16, (3, 224, 224)),
}


def load(name: str, what: str) -> Callable[[], Any]:
    """A user's ``module:factory``."""
    sys.path.insert(0, os.getcwd())  # As `python -m` does.
    try:
        factory = pkgutil.resolve_name(name.strip().replace(".py:", ":"))
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise ValueError(f"cannot load {what} {name!r}: {error}") from error
    if not callable(factory) or isinstance(factory, chainer.Link):
        raise ValueError(f"{name} must be a function that makes {what}, as in module:factory")
    return factory


def find(name: str) -> Recipe:
    if ":" in name:
        return Recipe(load(name, "the model"), None)
    recipe = BUILT_IN.get(plain_name(name))
    if recipe is None:
        raise ValueError(f"no model {name!r}: give {', '.join(BUILT_IN)} or module:factory")
    return recipe
