"""The shapes that Chainer's nodes note in private, in forward, for their derivatives."""

from __future__ import annotations

import chainer
import numpy

from chainer_ub._arrays import Array, Shape


def note_input(node: chainer.FunctionNode, x: Array) -> None:
    node._in_shape, node._in_dtype = x.shape, x.dtype


def input_shape(node: chainer.FunctionNode) -> Shape:
    return node._in_shape


def note_table(embedding: chainer.FunctionNode, table: Array) -> None:
    embedding._w_shape = table.shape


def table_shape(embedding: chainer.FunctionNode) -> Shape:
    return embedding._w_shape


def note_widths(pooling: chainer.FunctionNode) -> None:
    """How much of each window of an average pooling misses the padding."""
    pooling.width = pooling._get_pooling_width(numpy, pooling._in_shape[2:], pooling._in_dtype)
