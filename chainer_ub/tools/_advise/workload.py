"""A model with its batches and its loss."""

from __future__ import annotations

import inspect
import math
from collections.abc import Sequence, Sized
from typing import Any

import chainer
import chainer.functions as F
import numpy

from chainer_ub.tools import _models

_MOST_INPUT_VALUES = 2**31


def _takes_labels(model: chainer.Link) -> bool:
    if isinstance(model, chainer.Sequential):
        return False
    parameters = inspect.signature(getattr(model, "forward", model)).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
    return len(required) > 1 or any(each.kind is each.VAR_POSITIONAL for each in required)


class Workload:
    """A link that returns a scalar gives its own loss. Any other output is taken for scores."""

    def __init__(
        self, name: str, batch: int, image: Sequence[int] | None, data: str | None, seed: int
    ) -> None:
        recipe = _models.find(name)
        self._batch, self._image = batch, image or recipe.image or ()
        self._random = numpy.random.default_rng(seed)
        if not (data or self._image):
            raise ValueError(f"give --image for {name}, such as --image 3x224x224, or --data")
        if batch * math.prod(self._image) > _MOST_INPUT_VALUES:
            raise ValueError(f"a batch of {batch} such images has over 2**31 values")
        self._data: Any = _models.load(data, "the data")() if data else None
        if data and not (isinstance(self._data, Sized) and len(self._data)):
            raise ValueError(f"{data} must return a dataset with examples in it")
        self.model = recipe.make(name)
        if not list(self.model.params()):
            raise ValueError(f"{name} has no parameters")

    def batch(self) -> list[Any]:
        if self._data is None:
            images = self._random.random((self._batch, *self._image), numpy.float32)
            return [images.astype(chainer.get_dtype(), copy=False)]
        rows = self._random.integers(len(self._data), size=self._batch).tolist()
        fields = chainer.dataset.concat_examples([self._data[row] for row in rows])
        if isinstance(fields, dict):
            return list(fields.values())
        return list(fields) if isinstance(fields, tuple) else [fields]

    def loss(self, batch: Sequence[Any]) -> chainer.Variable:
        model = self.model
        if isinstance(model, chainer.links.Classifier) and len(batch) == 1:
            model = model.predictor
        y = model(*batch) if _takes_labels(model) else model(batch[0])
        if not isinstance(y, chainer.Variable):
            raise ValueError(f"the model returned a {type(y).__name__}, not scores or a loss")
        if y.ndim == 0:
            return y
        if y.ndim == 1 or y.shape[1] == 1 or (len(batch) > 1 and batch[-1].dtype.kind == "f"):
            target = batch[-1] if len(batch) > 1 else self._random.standard_normal(y.shape)
            return F.mean_squared_error(y, target.astype(y.dtype).reshape(y.shape))
        if len(batch) > 1:
            return F.softmax_cross_entropy(y, batch[-1].astype("int32"))
        labels = self._random.integers(y.shape[1], size=(len(y), *y.shape[2:]), dtype="int32")
        return F.softmax_cross_entropy(y, labels)
