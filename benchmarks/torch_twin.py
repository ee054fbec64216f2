"""The built-in models as PyTorch modules, with the same layers and weights."""

from __future__ import annotations

from functools import partial
from typing import Any

import chainer
import chainer.functions as F
import chainer.links as L
import torch
from torch import nn

from chainer_ub.tools import _models


class Residual(nn.Module):
    def __init__(self, block: _models.Residual) -> None:
        super().__init__()
        self.branch = twin(block.branch)
        self.shortcut = nn.Identity() if block.shortcut is None else twin(block.shortcut)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu_(self.branch(x) + self.shortcut(x))


def _with_weights(module: nn.Module, *params: chainer.Parameter | None) -> nn.Module:
    with torch.no_grad():
        for theirs, ours in zip(module.parameters(), params, strict=False):
            theirs.copy_(torch.from_dlpack(ours.array))
    return module


def twin(layer: Any) -> nn.Module:
    """``layer`` must have run once, so that its shapes are known."""
    if isinstance(layer, chainer.Sequential):
        return nn.Sequential(*map(twin, layer))
    if isinstance(layer, _models.Residual):
        return Residual(layer)
    if isinstance(layer, L.Convolution2D):
        out, channels, *kernel = layer.W.shape
        module = nn.Conv2d(channels, out, kernel, layer.stride, layer.pad, bias=layer.b is not None)
        return _with_weights(module, layer.W, layer.b)
    if isinstance(layer, L.BatchNormalization):
        return nn.BatchNorm2d(layer.gamma.size, layer.eps)
    if isinstance(layer, L.Linear):
        linear = nn.Linear(*reversed(layer.W.shape))
        return nn.Sequential(nn.Flatten(), _with_weights(linear, layer.W, layer.b))
    if isinstance(layer, partial) and layer.func is F.max_pooling_2d:
        return nn.MaxPool2d(layer.keywords["ksize"], layer.keywords["stride"], ceil_mode=True)
    return {F.relu: nn.ReLU(inplace=True), _models.global_average: nn.AdaptiveAvgPool2d(1)}[layer]
