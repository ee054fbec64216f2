"""Where Chainer's recurrent layers can be taken over, and their own graph for one direction."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import chainer
import chainer.functions as F
import chainer.links as L
from chainer.functions.rnn import n_step_gru, n_step_lstm, n_step_rnn
from chainer.links.rnn.n_step_rnn import NStepRNNBase

from chainer_ub._chainer.events import Event
from chainer_ub.ops.recurrent import GRU, LSTM, RELU, TANH, Cell

link_called = Event(NStepRNNBase, "_call")
"""``(link, states, sequences)``, below the ``forward`` of every ``NStep`` link."""

steps_run = Event(n_step_rnn, "n_step_rnn_impl")
"""``(step, layers, dropout, hx, cx, ws, bs, xs, is_bidirectional)``, in every ``F.n_step_``
function that does not go to cuDNN or ChainerX. ``step`` is the function for one cell."""

_LINKS = {
    link.rnn: (cell, directions)
    for cell, *links in [
        (LSTM, L.NStepLSTM, L.NStepBiLSTM),
        (GRU, L.NStepGRU, L.NStepBiGRU),
        (TANH, L.NStepRNNTanh, L.NStepBiRNNTanh),
        (RELU, L.NStepRNNReLU, L.NStepBiRNNReLU),
    ]
    for directions, link in enumerate(links, 1)
}


def _plain_step(activation: Any, x: Any, h: Any, c: None, w: Any, b: Any) -> tuple[Any, None]:
    return activation(F.linear(x, w[0], b[0]) + F.linear(h, w[1], b[1])), None


_STEPS = {
    LSTM: n_step_lstm._lstm,
    GRU: n_step_gru._gru,
    TANH: functools.partial(_plain_step, F.tanh),
    RELU: functools.partial(_plain_step, F.relu),
}


def kind_of_link(link: chainer.Link) -> tuple[Cell, int] | None:
    """Its cell and its number of directions, unless it has an ``rnn`` of its own."""
    return _LINKS.get(getattr(link.rnn, "__func__", None))


def cell_of_step(step: Callable[..., Any]) -> Cell | None:
    """None for a user's function."""
    if inspect.isfunction(step) and step.__globals__ is vars(n_step_rnn):
        activation = inspect.getclosurevars(step).nonlocals["activation"]
        return TANH if activation == "tanh" else RELU
    return next((cell for cell, each in _STEPS.items() if each is step), None)


def step_by_step(
    cell: Cell, xs: Sequence[Any], states: Sequence[Any], ws: Sequence[Any], bs: Sequence[Any]
) -> tuple[list[chainer.Variable], list[chainer.Variable]]:
    """Each step's h, and the last states."""
    h, c = (*states, None)[:2]
    h, c, ys = n_step_rnn._one_directional_loop(_STEPS[cell], xs, h, c, ws, bs)
    return ys, [h, c][: cell.states]
