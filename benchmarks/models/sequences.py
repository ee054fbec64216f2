"""Networks for signals and text. Each ``k`` is a kit."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from models.images import unit

VOCABULARY = 4000


def cnn1d(k: Any, x: Any) -> Any:
    x = k.max_pool(k.relu(unit(k, x, 64, 15, 2)), 3, 2, 1)
    for width in (64, 64, 128, 128, 256):
        stride = width // x.shape[1]
        h = unit(k, k.dropout(k.relu(unit(k, x, width, 7, stride)), 0.1), width, 5)
        x = k.relu(h + (x if stride == 1 else unit(k, x, width, 1, stride)))
    return k.linear(k.global_average(x), 10)


def lstm(k: Any, words: Any, following: Any) -> Iterator[Any]:
    with k.network("language"):
        h = k.lstm(k.dropout(k.embed(words, VOCABULARY, 384), 0.3), layers=2, dropout=0.3)
        yield k.cross_entropy(k.linear(k.dropout(h, 0.3), VOCABULARY), following.reshape(-1))


def lstm_cells(k: Any, words: Any, following: Any) -> Iterator[Any]:
    """A loop in Python over the time steps, as in Chainer's ptb example."""
    loss, states = 0, [None, None]
    for time in range(words.shape[1]):
        with k.network("language"):
            h = k.embed(words[:, time], VOCABULARY, 256)
            for layer, state in enumerate(states):
                h, states[layer] = k.lstm_cell(k.dropout(h, 0.3), state)
            scores = k.linear(k.dropout(h, 0.3), VOCABULARY)
            loss = loss + k.cross_entropy(scores, following[:, time])
    with k.network("language"):
        yield loss


def transformer(k: Any, words: Any, following: Any, width: int = 256) -> Iterator[Any]:
    batch, length = words.shape
    with k.network("language"):
        x = k.embed(words, VOCABULARY, width) + k.embed(k.positions(length), length, width)
        x = x.reshape(batch * length, width)
        for _ in range(4):
            packed = k.linear(k.layer_norm(x), 3 * width).reshape(batch, length, 3, 4, -1)
            x = x + k.dropout(k.linear(k.causal_attention(packed).reshape(x.shape), width), 0.1)
            x = x + k.dropout(k.linear(k.gelu(k.linear(k.layer_norm(x), 4 * width)), width), 0.1)
        yield k.cross_entropy(k.linear(k.layer_norm(x), VOCABULARY), following.reshape(-1))
