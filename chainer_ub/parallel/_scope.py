"""Decides, alike on all ranks, which parameters look ahead."""

from __future__ import annotations

from collections.abc import Callable

import chainer

from chainer_ub.codecs._codec import Codec
from chainer_ub.codecs._sparse import _Sparse
from chainer_ub.collectives._probes import REWRITTEN, UNLIKE_DATA, Rewrites
from chainer_ub.collectives._reducer import Reducer
from chainer_ub.collectives._tensors import Tensor
from chainer_ub.parallel import _doubts
from chainer_ub.parallel._look_ahead import Passes
from chainer_ub.parallel._parameters import Parameters
from chainer_ub.parallel._ties import Tie, ties_among


class Scope:
    """A rank's *doubts* about a parameter become, through :meth:`share`, a *bar* on all ranks.

    A bar lasts, so that a parameter does not go back and forth.

    Attributes:
        barred: Why each parameter may not look ahead.
        doubts: The same, for what this rank alone knows so far.
    """

    def __init__(self, reducer: Reducer, wish: bool | None, say: Callable[[str], None]) -> None:
        self._reducer, self._wish, self._say = reducer, wish, say
        self.passes = Passes()
        self.barred: _doubts.Doubts = {}
        self.doubts: _doubts.Doubts = {}
        self._arrays: list[tuple[str, object]] = []
        self._ties: list[Tie] = []
        self._told = 0
        self._rewrites = Rewrites()

    def is_open(self) -> bool:
        """Whether the options allow look-ahead, now or once ``auto`` has picked."""
        reducer = self._reducer
        if reducer.parties == 1 or reducer.options.adagrad or self._wish is not None:
            return reducer.parties > 1 and bool(self._wish)
        return any(codec is None or codec.needs_look_ahead for codec in self._codecs())

    def _codecs(self) -> list[Codec | None]:
        return [self._reducer.codec, *(codec for _, codec in self._reducer.options.per_parameter)]

    def doubt(self, doubts: _doubts.Doubts) -> None:
        self.doubts |= {name: why for name, why in doubts.items() if name not in self.barred}

    def review(self, optimizer: chainer.Optimizer, params: Parameters) -> None:
        """Looks at the script as it is now. Hooks and ties may come at any step."""
        arrays = [(name, param.array) for name, param in params.items()]
        if [(n, id(a)) for n, a in arrays] != [(n, id(a)) for n, a in self._arrays]:
            self._arrays, self._ties = arrays, ties_among(dict(arrays))
        if not self.is_open():
            self.passes.watch(())
            return
        taken = self.passes.watch(list(optimizer.target.params()))
        self.doubt(_doubts.about_script(optimizer, params, self._ties))
        self.doubt(dict.fromkeys(self._rewrites.found(dict(arrays)), REWRITTEN))
        reason = "two optimizers update them"
        self.doubt({name: reason for name, param in params.items() if id(param) in taken})
        if self.barred or self.doubts:
            self.doubt(_doubts.with_ties(self.barred | self.doubts, self._ties))

    def note_weights(self, params: Parameters, ahead: frozenset[str]) -> None:
        """After a step, and before the hooks that follow it."""
        if any(isinstance(codec, _Sparse) for codec in self._codecs()):
            coded = {n: self._codec_of(n, p) for n, p in params.items() if n in ahead}
            self._rewrites.note(
                {n: params[n].array for n in coded if isinstance(coded[n], _Sparse)}
            )

    def doubt_the_data(self, params: Parameters) -> None:
        if not self._wish:
            self.doubt(dict.fromkeys(params, UNLIKE_DATA))

    def tied_names(self) -> tuple[tuple[str, ...], ...]:
        return tuple(tuple(tie.windows) for tie in self._ties if len(tie.windows) > 1)

    def review_gradients(self, params: Parameters) -> bool:
        """Returns whether this rank has doubts to share."""
        if self.is_open():
            coded = {
                n: p for n, p in params.items() if n not in self.barred and self._is_coarse(n, p)
            }
            self.doubt(_doubts.about_masks(coded))
        return bool(self.doubts)

    def share(self) -> None:
        """A collective."""
        with self._reducer.group.agreement("say what may look ahead") as terms:
            terms.facts, terms.negotiable = tuple(sorted(self.doubts.items())), True
        for doubts in terms.everyone or [self.doubts]:
            self.barred = _doubts.with_ties(doubts, self._ties) | self.barred
        self.doubts = {}

    def _codec_of(self, name: str, param: chainer.Parameter) -> Codec:
        return self._reducer.codec_for(Tensor.of(name, param.array))

    def _is_coarse(self, name: str, param: chainer.Parameter) -> bool:
        return self._codec_of(name, param).needs_look_ahead

    def allows(self, params: Parameters) -> bool:
        """Whether ``auto`` may count on look-ahead, as it may for most of the values."""
        barred = sum(param.size for name, param in params.items() if name in self.barred)
        return self.is_open() and 2 * barred < sum(param.size for param in params.values())

    def ties_ahead(self, params: Parameters) -> list[Tie]:
        """Where look-ahead pays for one parameter, all that may do so go in the one exchange."""
        if not self.is_open() or self._reducer.codec is None:
            return []
        if len(self.barred) > self._told:
            self._tell(params)
        free = (name for name in params if name not in self.barred)
        if not any(self._wish or self._is_coarse(name, params[name]) for name in free):
            return []
        return [tie for tie in self._ties if not tie.windows.keys() & self.barred.keys()]

    def _tell(self, params: Parameters) -> None:
        self._told, by_reason = len(self.barred), dict[str, list[str]]()
        for name, param in params.items():
            if name in self.barred and (self._wish or self._is_coarse(name, param)):
                by_reason.setdefault(self.barred[name], []).append(name)
        for reason, names in by_reason.items():
            which = names[0] + f" and {len(names) - 1} more" * (len(names) > 1)
            self._say(f"{which}: gradients go by a gentle codec, with no look-ahead, as {reason}")
