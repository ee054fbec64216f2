"""The examples' network, in plain Chainer."""

from __future__ import annotations

import chainer
import chainer.functions as F
import chainer.links as L
import numpy


class SmallCNN(chainer.Chain):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        he = chainer.initializers.HeNormal()
        with self.init_scope():
            self.conv1 = L.Convolution2D(1, width, 3, pad=1, initialW=he)
            self.conv2 = L.Convolution2D(width, width, 3, pad=1, initialW=he)
            self.conv3 = L.Convolution2D(width, 2 * width, 3, pad=1, initialW=he)
            self.conv4 = L.Convolution2D(2 * width, 2 * width, 3, pad=1, initialW=he)
            self.scores = L.Linear(None, 10)

    def forward(self, x: numpy.ndarray) -> chainer.Variable:
        h = F.max_pooling_2d(F.relu(self.conv2(F.relu(self.conv1(x)))), 2)
        h = F.max_pooling_2d(F.relu(self.conv4(F.relu(self.conv3(h)))), 2)
        return self.scores(h)
