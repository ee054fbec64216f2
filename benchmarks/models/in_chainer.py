"""The models' parts, as a user of stock Chainer writes them."""

from __future__ import annotations

import math
from typing import Any

import chainer
import chainer.functions as F
import chainer.links as L
import numpy

from models.kit import Kit

_CONVOLUTIONS = {3: L.Convolution1D, 4: L.Convolution2D, 5: L.Convolution3D}
_MAX_POOLINGS = {3: F.max_pooling_1d, 4: F.max_pooling_2d, 5: F.max_pooling_3d}


class ChainerKit(Kit):
    relu = staticmethod(F.relu)
    sigmoid = staticmethod(F.sigmoid)
    tanh = staticmethod(F.tanh)
    softplus = staticmethod(F.softplus)
    leaky_relu = staticmethod(F.leaky_relu)
    mean = staticmethod(F.mean)
    concat = staticmethod(F.concat)
    average_pool = staticmethod(F.average_pooling_2d)
    cross_entropy = staticmethod(F.softmax_cross_entropy)

    def update(self, loss: Any) -> float:
        if self.name not in self.optimizers:
            network = chainer.ChainList(*self.layers[self.name])
            self.optimizers[self.name] = chainer.optimizers.Adam().setup(network)
        self.optimizers[self.name].update(lambda: loss)
        return float(loss.array)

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
        make = _CONVOLUTIONS[x.ndim]
        return self.layer(make, x.shape[1], out, size, stride, pad, not bias, groups=groups)(x)

    def deconv(self, x: Any, out: int, size: int, stride: int, pad: int, bias: bool = True) -> Any:
        return self.layer(L.Deconvolution2D, x.shape[1], out, size, stride, pad, not bias)(x)

    def batch_norm(self, x: Any) -> Any:
        return self.layer(L.BatchNormalization, x.shape[1])(x)

    def layer_norm(self, x: Any) -> Any:
        return self.layer(L.LayerNormalization, x.shape[1])(x)

    def linear(self, x: Any, out: int) -> Any:
        return self.layer(L.Linear, x.shape[1], out)(x)

    def embed(self, words: Any, vocabulary: int, width: int) -> Any:
        return self.layer(L.EmbedID, vocabulary, width)(words)

    def lstm(self, x: Any, layers: int, dropout: float) -> Any:
        link = self.layer(L.NStepLSTM, layers, x.shape[2], x.shape[2], dropout)
        link.dropout = dropout * self.drops_out
        return F.concat(link(None, None, list(F.separate(x)))[2], axis=0)

    def lstm_cell(self, x: Any, state: Any) -> Any:
        c, h = self.layer(L.StatelessLSTM, x.shape[1], x.shape[1])(*(state or (None, None)), x)
        return h, (c, h)

    def causal_attention(self, packed: Any) -> Any:
        """From (batch, time, 3, heads, width) to (batch, time, heads, width)."""
        queries, keys, values = F.separate(packed.transpose(2, 0, 3, 1, 4))
        length, width = keys.shape[2:]
        mask = numpy.triu(numpy.full((length, length), -1e9, keys.dtype), 1)
        scores = F.matmul(queries, keys, transb=True) / math.sqrt(width) + mask
        return F.matmul(F.softmax(scores, axis=3), values).transpose(0, 2, 1, 3)

    def dropout(self, x: Any, ratio: float) -> Any:
        return F.dropout(x, ratio * self.drops_out)

    def positions(self, length: int) -> Any:
        return numpy.arange(length, dtype="int32")

    def relu6(self, x: Any) -> Any:
        return F.clip(x, 0.0, 6.0)

    def silu(self, x: Any) -> Any:
        return x * F.sigmoid(x)

    def gelu(self, x: Any) -> Any:
        return x * F.ndtr(x)

    def max_pool(self, x: Any, size: int, stride: int, pad: int) -> Any:
        return _MAX_POOLINGS[x.ndim](x, size, stride, pad, cover_all=False)

    def global_average(self, x: Any) -> Any:
        return F.average_pooling_nd(x, x.shape[2:]).reshape(x.shape[:2])

    def double_nearest(self, x: Any) -> Any:
        return F.unpooling_2d(x, 2, cover_all=False)

    def double_bilinear(self, x: Any) -> Any:
        return F.resize_images(x, (2 * x.shape[2], 2 * x.shape[3]))

    def detach(self, x: Any) -> Any:
        return x.array
