"""Micro-batched convolution on arrays. Private; it never imports Chainer."""
