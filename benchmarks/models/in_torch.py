"""The models' parts in PyTorch, with its fused forms wherever it has them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy
import torch
import torch.nn.functional as F
from torch import nn

from models.kit import Kit

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_CONVOLUTIONS = {3: nn.Conv1d, 4: nn.Conv2d, 5: nn.Conv3d}
_NORMALIZATIONS = {3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}
_MAX_POOLINGS = {3: F.max_pool1d, 4: F.max_pool2d, 5: F.max_pool3d}


def _gates(link: Any) -> numpy.ndarray:
    """Chainer's cell interleaves its gates, and starts with the candidate."""
    by_gate = link.array.reshape(-1, 4, *link.shape[1:]).swapaxes(0, 1)
    return by_gate[[1, 2, 0, 3]].reshape(link.shape)


def _weights(link: Any, layer: nn.Module) -> list[numpy.ndarray]:
    """A Chainer link's, in the order of the layer's parameters."""
    if isinstance(layer, nn.LSTM):
        return [
            numpy.concatenate([getattr(each, f"{kind}{first + gate}").array for gate in range(4)])
            for each in link
            for kind in "wb"
            for first in (0, 4)
        ]
    if isinstance(layer, nn.LSTMCell):
        bias = _gates(link.upward.b)
        return [_gates(link.upward.W), _gates(link.lateral.W), bias, 0 * bias]
    found = (getattr(link, name, None) for name in ("W", "b", "gamma", "beta"))
    return [each.array for each in found if each is not None]


class TorchKit(Kit):
    """The twin of a Chainer kit that has run: it starts from that one's weights."""

    relu = staticmethod(torch.relu_)
    relu6 = staticmethod(functools.partial(F.relu6, inplace=True))
    leaky_relu = staticmethod(functools.partial(F.leaky_relu_, negative_slope=0.2))
    sigmoid = staticmethod(torch.sigmoid)
    silu = staticmethod(F.silu)
    gelu = staticmethod(F.gelu)
    tanh = staticmethod(torch.tanh)
    softplus = staticmethod(F.softplus)
    mean = staticmethod(torch.mean)
    concat = staticmethod(functools.partial(torch.cat, dim=1))
    average_pool = staticmethod(F.avg_pool2d)
    cross_entropy = staticmethod(F.cross_entropy)
    positions = staticmethod(torch.arange)
    detach = staticmethod(torch.detach)

    def __init__(self, original: Kit, channels_last: bool) -> None:
        super().__init__()
        self.original, self.channels_last = original, channels_last

    def tensor(self, array: numpy.ndarray) -> torch.Tensor:
        tensor = torch.tensor(array)
        if self.channels_last and array.ndim in _CHANNELS_LAST:
            return tensor.to(memory_format=_CHANNELS_LAST[array.ndim])
        return tensor if tensor.is_floating_point() else tensor.long()

    def layer(self, make: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        def copy() -> nn.Module:
            layer, link = make(*arguments, **named), self.original.layers[self.name][self.position]
            for parameter, array in zip(layer.parameters(), _weights(link, layer), strict=True):
                parameter.data = self.tensor(array)
            return layer

        return super().layer(copy)

    def update(self, loss: Any) -> float:
        if self.name not in self.optimizers:
            parameters = nn.ModuleList(self.layers[self.name]).parameters()
            self.optimizers[self.name] = torch.optim.Adam(parameters, fused=True)
        self.optimizers[self.name].zero_grad()
        loss.backward()
        self.optimizers[self.name].step()
        return loss.item()

    def conv(
        self,
        x: Any,
        out: int,
        size: Any,
        stride: int = 1,
        pad: Any = 0,
        groups: int = 1,
        bias: bool = True,
    ) -> Any:
        return self.layer(
            _CONVOLUTIONS[x.ndim], x.shape[1], out, size, stride, pad, 1, groups, bias
        )(x)

    def deconv(self, x: Any, out: int, size: int, stride: int, pad: int, bias: bool = True) -> Any:
        return self.layer(nn.ConvTranspose2d, x.shape[1], out, size, stride, pad, bias=bias)(x)

    def batch_norm(self, x: Any) -> Any:
        return self.layer(_NORMALIZATIONS[x.ndim], x.shape[1], eps=2e-5)(x)

    def layer_norm(self, x: Any) -> Any:
        return self.layer(nn.LayerNorm, x.shape[1], eps=1e-6)(x)

    def linear(self, x: Any, out: int) -> Any:
        return self.layer(nn.Linear, x.shape[1], out)(x)

    def embed(self, words: Any, vocabulary: int, width: int) -> Any:
        return self.layer(nn.Embedding, vocabulary, width)(words)

    def lstm(self, x: Any, layers: int, dropout: float) -> Any:
        width = x.shape[2]
        layer = self.layer(nn.LSTM, width, width, layers, batch_first=True, dropout=dropout)
        return layer.train(self.drops_out)(x)[0].reshape(-1, width)

    def lstm_cell(self, x: Any, state: Any) -> Any:
        state = self.layer(nn.LSTMCell, x.shape[1], x.shape[1])(x, state)
        return state[0], state

    def causal_attention(self, packed: Any) -> Any:
        heads = packed.permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2)

    def dropout(self, x: Any, ratio: float) -> Any:
        return F.dropout(x, ratio, self.drops_out)

    def max_pool(self, x: Any, size: int, stride: int, pad: int) -> Any:
        return _MAX_POOLINGS[x.ndim](x, size, stride, pad)

    def global_average(self, x: Any) -> Any:
        if x.ndim == 4:
            return F.adaptive_avg_pool2d(x, 1).flatten(1)
        return x.mean(list(range(2, x.ndim)))

    def double_nearest(self, x: Any) -> Any:
        return F.interpolate(x, scale_factor=2)

    def double_bilinear(self, x: Any) -> Any:
        return F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)
