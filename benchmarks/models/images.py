"""Networks for images and volumes. Each ``k`` is a kit."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


def unit(k: Any, x: Any, out: int, size: Any, stride: int = 1, groups: int = 1) -> Any:
    """A convolution that keeps the size at stride 1, and its normalization."""
    pad = size // 2 if isinstance(size, int) else tuple(side // 2 for side in size)
    return k.batch_norm(k.conv(x, out, size, stride, pad, groups=groups, bias=False))


def resnet50(k: Any, x: Any) -> Any:
    x = k.max_pool(k.relu(unit(k, x, 64, 7, 2)), 3, 2, 1)
    for stage, blocks in enumerate([3, 4, 6, 3]):
        for block in range(blocks):
            width, stride = 64 << stage, 2 if stage and not block else 1
            h = k.relu(unit(k, k.relu(unit(k, x, width, 1)), width, 3, stride))
            h = unit(k, h, 4 * width, 1)
            x = k.relu(h + (x if block else unit(k, x, 4 * width, 1, stride)))
    return k.linear(k.global_average(x), 1000)


def resnet20(k: Any, x: Any) -> Any:
    x = k.relu(unit(k, x, 16, 3))
    for width in (16, 16, 16, 32, 32, 32, 64, 64, 64):
        stride = width // x.shape[1]
        h = unit(k, k.relu(unit(k, x, width, 3, stride)), width, 3)
        x = k.relu(h + (x if stride == 1 else unit(k, x, width, 1, stride)))
    return k.linear(k.global_average(x), 10)


def densenet(k: Any, x: Any, growth: int = 24) -> Any:
    def layer(x: Any, out: int, size: int) -> Any:
        return k.conv(k.relu(k.batch_norm(x)), out, size, 1, size // 2, bias=False)

    x = k.conv(x, 2 * growth, 3, 1, 1, bias=False)
    for stage in range(3):
        if stage:
            x = k.average_pool(layer(x, x.shape[1] // 2, 1), 2, 2, 0)
        for _ in range(8):
            x = k.concat([x, layer(layer(x, 4 * growth, 1), growth, 3)])
    return k.linear(k.global_average(k.relu(k.batch_norm(x))), 10)


def _inverted_residuals(k: Any, x: Any, stages: list[Any], activation: Any, gated: bool) -> Any:
    x = activation(unit(k, x, 32, 3, 2))
    for expansion, out, blocks, first_stride, size in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            wide = x.shape[1] * expansion
            h = x if expansion == 1 else activation(unit(k, x, wide, 1))
            h = activation(unit(k, h, wide, size, stride, groups=wide))
            if gated:
                squeezed = k.global_average(h).reshape(len(h), wide, 1, 1)
                squeezed = activation(k.conv(squeezed, x.shape[1] // 4, 1))
                h = h * k.sigmoid(k.conv(squeezed, wide, 1))
            h = unit(k, h, out, 1)
            x = h + x if h.shape == x.shape else h
    return k.linear(k.dropout(k.global_average(activation(unit(k, x, 1280, 1))), 0.2), 1000)


def mobilenet(k: Any, x: Any) -> Any:
    stages = [(1, 16, 1, 1, 3), (6, 24, 2, 2, 3), (6, 32, 3, 2, 3), (6, 64, 4, 2, 3)]
    stages += [(6, 96, 3, 1, 3), (6, 160, 3, 2, 3), (6, 320, 1, 1, 3)]
    return _inverted_residuals(k, x, stages, k.relu6, gated=False)


def efficientnet(k: Any, x: Any) -> Any:
    stages = [(1, 16, 1, 1, 3), (6, 24, 2, 2, 3), (6, 40, 2, 2, 5), (6, 80, 3, 2, 3)]
    stages += [(6, 112, 3, 1, 5), (6, 192, 4, 2, 5), (6, 320, 1, 1, 3)]
    return _inverted_residuals(k, x, stages, k.silu, gated=True)


def inception(k: Any, x: Any) -> Any:
    """The third version's kinds of block, with fewer repeats."""

    def chain(x: Any, *layers: Any) -> Any:
        for layer in layers:
            x = k.relu(unit(k, x, *layer))
        return x

    def block(x: Any, pooled: int, *branches: Any) -> Any:
        last = chain(k.average_pool(x, 3, 1, 1), (pooled, 1)) if pooled else k.max_pool(x, 3, 2, 1)
        return k.concat([*(chain(x, *branch) for branch in branches), last])

    x = k.max_pool(chain(x, (32, 3, 2), (32, 3), (64, 3)), 3, 2, 0)
    x = k.max_pool(chain(x, (80, 1), (192, 3)), 3, 2, 0)
    for _ in range(2):
        x = block(x, 64, [(64, 1)], [(48, 1), (64, 5)], [(64, 1), (96, 3), (96, 3)])
    x = block(x, 0, [(384, 3, 2)], [(64, 1), (96, 3), (96, 3, 2)])
    across, down = (160, (1, 7)), (160, (7, 1))
    for _ in range(2):
        short = [(160, 1), across, (192, (7, 1))]
        x = block(x, 192, [(192, 1)], short, [(160, 1), down, across, down, (192, (1, 7))])
    x = block(x, 0, [(192, 1), (320, 3, 2)], [(192, 1), across, down, (192, 3, 2)])
    x = block(x, 192, [(320, 1)], [(384, 1), (384, (1, 3))], [(448, 1), (384, 3), (384, (3, 1))])
    return k.linear(k.dropout(k.global_average(x), 0.5), 1000)


def unet(k: Any, x: Any, labels: Any) -> Iterator[Any]:
    def twice(x: Any, out: int) -> Any:
        return k.relu(unit(k, k.relu(unit(k, x, out, 3)), out, 3))

    with k.network("segmenter"):
        skips = []
        for width in (24, 48, 96):
            skips.append(twice(x, width))
            x = k.max_pool(skips[-1], 2, 2, 0)
        x = twice(x, 192)
        ways_up = k.double_nearest, k.double_bilinear, lambda x: k.deconv(x, 24, 2, 2, 0)
        for skip, up in zip(reversed(skips), ways_up, strict=True):
            x = twice(k.concat([skip, up(x)]), skip.shape[1])
        yield k.cross_entropy(k.conv(x, 8, 1), labels)


def dcgan(k: Any, real: Any, x: Any) -> Iterator[Any]:
    def score(x: Any) -> Any:
        with k.network("discriminator"):
            x = k.leaky_relu(k.conv(x, 48, 4, 2, 1))
            for width in (96, 192, 384):
                x = k.leaky_relu(k.batch_norm(k.conv(x, width, 4, 2, 1, bias=False)))
            return k.conv(x, 1, 4)

    with k.network("generator"):
        x = k.relu(k.batch_norm(k.deconv(x, 384, 4, 1, 0, bias=False)))
        for width in (192, 96, 48):
            x = k.relu(k.batch_norm(k.deconv(x, width, 4, 2, 1, bias=False)))
        fake = k.tanh(k.deconv(x, 3, 4, 2, 1))
        with k.network("discriminator"):
            yield k.mean(k.softplus(-score(real)) + k.softplus(score(k.detach(fake))))
        yield k.mean(k.softplus(-score(fake)))


def cnn3d(k: Any, x: Any) -> Any:
    for width in (16, 32, 64):
        x = k.leaky_relu(unit(k, k.leaky_relu(unit(k, x, width, 3)), width, 3))
        x = k.max_pool(x, 2, 2, 0)
    return k.linear(k.global_average(k.leaky_relu(unit(k, x, 128, 3, 2))), 10)


def mlp(k: Any, x: Any) -> Any:
    for _ in range(3):
        x = k.dropout(k.relu(k.linear(x, 2048)), 0.2)
    return k.linear(x, 10)
