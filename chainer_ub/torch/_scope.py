"""Decides, alike on all ranks, which parameters look ahead."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping

import torch

from chainer_ub._arrays import Array, read_each
from chainer_ub.codecs._codec import Codec
from chainer_ub.codecs._sparse import _Sparse
from chainer_ub.collectives import _probes
from chainer_ub.collectives._reducer import Reducer
from chainer_ub.collectives._tensors import Tensor
from chainer_ub.torch._views import Parameters, array_of, order_of, spread, wide

Doubts = dict[str, str]
"""For each parameter's name, why it must not look ahead."""


def _probe(tensor: torch.Tensor) -> Array:
    return array_of(wide(spread(tensor.detach(), _probes.PROBED_VALUES)))


def _about_memory(params: Parameters) -> Doubts:
    """One Parameter under several names is no trouble: it is listed once."""
    doubts, end, last = {}, 0, ""
    for name, param in sorted(params.items(), key=lambda pair: pair[1].data_ptr()):
        if param.is_complex() or not param.permute(order_of(param)).is_contiguous():
            doubts[name] = "they are complex, or have gaps in memory"
        if param.numel():
            if param.data_ptr() < end:
                doubts |= dict.fromkeys([last, name], "different parameters share their memory")
            span = 1 + sum((n - 1) * by for n, by in zip(param.shape, param.stride(), strict=True))
            end, last = max((end, last), (param.data_ptr() + span * param.element_size(), name))
    return doubts


class Scope:
    """A rank's *doubts* about a parameter become, through :meth:`bar`, a bar on all ranks.

    A bar lasts, so that a parameter does not go back and forth.
    """

    def __init__(self, reducer: Reducer, barred: Mapping[str, str] = {}) -> None:
        self._reducer, self.barred, self._told = reducer, dict(barred), set(barred)
        self.wish: bool | None = reducer.options.optimizer.get("look_ahead")
        self.doubts: Doubts = {}
        self._places: list[int] = []
        self._rewrites = _probes.Rewrites()

    def is_open(self) -> bool:
        """Whether the options allow look-ahead, now or once ``auto`` has picked."""
        reducer = self._reducer
        if reducer.parties == 1 or reducer.options.adagrad or self.wish is not None:
            return reducer.parties > 1 and bool(self.wish)
        return any(codec is None or codec.needs_look_ahead for codec in self._codecs())

    def _codecs(self) -> list[Codec | None]:
        return [self._reducer.codec, *(codec for _, codec in self._reducer.options.per_parameter)]

    def doubt(self, names: Iterable[str], reason: str) -> None:
        self.doubts = {name: reason for name in names if name not in self.barred} | self.doubts

    def _codec_of(self, name: str, param: torch.Tensor) -> Codec:
        return self._reducer.codec_for(Tensor(name, tuple(param.shape), "f"))

    def _is_coarse(self, name: str, param: torch.Tensor) -> bool:
        return bool(self.wish) or self._codec_of(name, param).needs_look_ahead

    def _held_back(self, params: Parameters) -> dict[str, Array]:
        if not any(isinstance(codec, _Sparse) for codec in self._codecs()):
            return {}
        free = {n: p for n, p in params.items() if n not in self.barred and n not in self.doubts}
        return {n: _probe(p) for n, p in free.items() if isinstance(self._codec_of(n, p), _Sparse)}

    def note_weights(self, params: Parameters) -> None:
        """After a step."""
        self._rewrites.note(self._held_back(params) if self.is_open() else {})

    def review(self, params: Parameters) -> None:
        """Looks at the weights and their gradients, before a step."""
        if (places := [param.data_ptr() for param in params.values()]) != self._places:
            self._places = places
            for name, reason in _about_memory(params).items():
                self.doubt([name], reason)
        self.doubt(self._rewrites.found(self._held_back(params)), _probes.REWRITTEN)
        trained = {n: p for n, p in params.items() if p.grad is not None and n not in self.barred}
        self.doubt((n for n, p in trained.items() if p.grad.is_sparse), "the gradients are sparse")
        coded = {
            name: param
            for name, param in trained.items()
            if name not in self.doubts and self._codec_of(name, param).needs_look_ahead
        }
        gradients = [_probe(param.grad) for param in coded.values()]
        masked = read_each(_probes.is_masked, [_probe(p) for p in coded.values()], gradients)
        self.doubt((name for name, yes in zip(coded, masked, strict=True) if yes), _probes.MASKED)

    def bar(self, everyone: Iterable[Iterable[tuple[str, str]]]) -> None:
        """With each rank's doubts."""
        for doubts in everyone:
            self.barred = dict(doubts) | self.barred
        self.doubts = {}

    def allows(self, params: Parameters) -> bool:
        """Whether ``auto`` may count on look-ahead, as it may for most of the values."""
        barred = sum(param.numel() for name, param in params.items() if name in self.barred)
        return self.is_open() and 2 * barred < sum(param.numel() for param in params.values())

    def allowed(self, params: Parameters) -> set[str]:
        """Where look-ahead pays for one parameter, all that may do so go in the one exchange."""
        if not self.is_open() or self._reducer.codec is None:
            return set()
        self._tell(params)
        free = params.keys() - self.barred.keys()
        return free if any(self._is_coarse(name, params[name]) for name in free) else set()

    def _tell(self, params: Parameters) -> None:
        news, by_reason = self.barred.keys() - self._told, dict[str, list[str]]()
        self._told |= news
        for name, param in params.items() if news else ():
            if name in news and self._is_coarse(name, param):
                by_reason.setdefault(self.barred[name], []).append(name)
        for reason, names in by_reason.items() if self._reducer.group.rank == 0 else ():
            which = names[0] + f" and {len(names) - 1} more" * (len(names) > 1)
            print(
                f"chainer_ub: {which}: gradients go by a gentle codec, with no look-ahead, "
                f"as {reason}",
                file=sys.stderr,
            )
