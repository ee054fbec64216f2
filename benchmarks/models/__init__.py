"""Ordinary models, each written once and built in Chainer or in PyTorch by a kit.

A model is a generator. It takes a kit and a batch, and yields a loss for each update, inside the
network that the update is for. A kit makes each layer when a network first reaches it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy

from models import images, sequences


class Model(NamedTuple):
    title: str
    losses: Callable[..., Iterator[Any]]
    batch: int
    inputs: list[tuple[tuple[int, ...], int | None]]
    """Each one's shape without the batch, and its number of classes if it is not made of reals."""

    def arrays(self, seed: int = 0, dtype: str = "float32") -> list[numpy.ndarray]:
        random = numpy.random.default_rng(seed)
        return [
            random.integers(classes, size=(self.batch, *shape), dtype="int32")
            if classes
            else random.standard_normal((self.batch, *shape)).astype(dtype)
            for shape, classes in self.inputs
        ]


def _classifier(title: str, scores: Callable[..., Any], batch: int, *shape: int) -> Model:
    def losses(k: Any, x: Any, labels: Any) -> Iterator[Any]:
        with k.network("classifier"):
            yield k.cross_entropy(scores(k, x), labels)

    return Model(title, losses, batch, [(shape, None), ((), 10)])


def _language(title: str, losses: Callable[..., Any], batch: int, length: int) -> Model:
    return Model(title, losses, batch, [((length,), sequences.VOCABULARY)] * 2)


MODELS = {
    "resnet224": _classifier("ResNet-50, 224 px", images.resnet50, 4, 3, 224, 224),
    "resnet32": _classifier("ResNet-20, 32 px", images.resnet20, 128, 3, 32, 32),
    "densenet": _classifier("DenseNet-BC-52", images.densenet, 16, 3, 32, 32),
    "mobilenet": _classifier("MobileNetV2", images.mobilenet, 8, 3, 224, 224),
    "inception": _classifier("Inception", images.inception, 8, 3, 147, 147),
    "efficientnet": _classifier("EfficientNet-B0", images.efficientnet, 8, 3, 160, 160),
    "unet": Model("U-Net", images.unet, 4, [((3, 128, 128), None), ((128, 128), 8)]),
    "dcgan": Model("DCGAN", images.dcgan, 32, [((3, 64, 64), None), ((100, 1, 1), None)]),
    "cnn3d": _classifier("3-D CNN", images.cnn3d, 4, 1, 32, 32, 32),
    "cnn1d": _classifier("1-D CNN", sequences.cnn1d, 32, 12, 1024),
    "mlp": _classifier("Wide MLP", images.mlp, 128, 784),
    "lstm": _language("LSTM", sequences.lstm, 32, 35),
    "lstm_cells": _language("LSTM, cell by cell", sequences.lstm_cells, 20, 35),
    "transformer": _language("Transformer", sequences.transformer, 8, 128),
}
