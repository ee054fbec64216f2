"""Our models as PyTorch modules with the same weights."""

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
    def __init__(self, branch: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, shortcut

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
        return Residual(twin(layer.branch), twin(layer.shortcut or chainer.Sequential()))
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


def _normalized(block: chainer.Chain, number: int) -> list[nn.Module]:
    return [twin(block[f"conv{number}"]), twin(block[f"bn{number}"])]


def _block(block: chainer.Chain, depth: int) -> Residual:
    """The convolution after the branch's, if there is one, is the shortcut's."""
    branch = [m for i in range(depth) for m in (twin(F.relu), *_normalized(block, i + 1))][1:]
    shortcut = _normalized(block, depth + 1) if hasattr(block, f"bn{depth + 1}") else []
    return Residual(nn.Sequential(*branch), nn.Sequential(*shortcut))


def small_resnet_twin(model: chainer.Chain) -> nn.Module:
    """Of the examples' ``ResNet``."""
    blocks = [_block(block, 2) for block in model.blocks]
    stem = *_normalized(model, 1), twin(F.relu)
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), twin(model.out))
