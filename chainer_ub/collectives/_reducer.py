"""What lasts from one exchange of a set of tensors to the next: residuals, layout and codec."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from chainer_ub import codecs
from chainer_ub._arrays import Array, device_of, using
from chainer_ub.codecs._codec import Codec
from chainer_ub.collectives import _auto
from chainer_ub.collectives._group import Facts, Group
from chainer_ub.collectives._layout import Bucket, lay_out
from chainer_ub.collectives._operands import VERBATIM, Gradient, Operand, Update
from chainer_ub.collectives._options import Options
from chainer_ub.collectives._pipeline import Exchange, Stats
from chainer_ub.collectives._routes import route
from chainer_ub.collectives._tensors import Store, Tensor
from chainer_ub.collectives._transport import transport_for

STATE_FORMAT = 1
GENTLE = codecs.get("int4")
"""Takes the place of a codec that needs look-ahead, where there is none."""
_MOST_LAYOUTS = 16


class Reducer:
    """Makes the exchanges of one set of tensors, and holds what lasts between them.

    With ``auto`` it is first on trial: :attr:`codec` is None, and the exchanges are exact. After
    loading another rank's state it is foreign, until :meth:`adopt` has all ranks start afresh.

    Attributes:
        parties: How many send coded values: the ranks, or in a hierarchy the hosts.
        steps: The exchanges that have counted for the schedule.
        choice: The name of the codec that ``auto`` picked.
        device: The GPU that the tensors are on, or None for the host.
    """

    def __init__(self, group: Group, options: Options) -> None:
        self.group, self.options = group, options
        self.hosts = group.hosts(options.ranks_per_host)
        self.parties = len(self.hosts) if options.exchange == "hierarchical" else group.size
        self.steps = 0
        self.flush_due = False
        self.choice: str | None = None
        self.device: int | None = None
        self.residuals, self._squares = Store(), Store()
        self.trial = _auto.Trial()
        self._foreign = False
        self._facts = options.facts()
        self._chosen: Codec | None = None
        self._layouts: dict[object, list[Bucket]] = {}

    def facts(self) -> Facts:
        return *self._facts, ("the device", "the host" if self.device is None else "a GPU")

    def numbers(self) -> dict[str, float]:
        """What ranks may differ in after loading state. Hand the maxima to :meth:`adopt`."""
        choice = _auto.CANDIDATES.index(self.choice) + 1 if self.choice else 0
        return {
            "steps": self.steps,
            "-steps": -self.steps,
            "foreign": self._foreign,
            "choice": choice,
            "flush": self.flush_due,
            "trial over": self.trial.over,
        }

    def adopt(self, most: Mapping[str, float]) -> bool:
        """Returns whether each rank's state is its own. If not, all start without residuals."""
        own = not most["foreign"] and most["steps"] == -most["-steps"]
        if not own:
            self.residuals, self._squares, self._foreign = Store(), Store(), False
        self.steps, self.flush_due = int(most["steps"]), bool(most["flush"])
        self.trial.over = bool(most["trial over"])
        if most["choice"]:
            self._choose(_auto.CANDIDATES[int(most["choice"]) - 1])
        return own

    @property
    def codec(self) -> Codec | None:
        """None until 'auto' has picked."""
        return self.options.codec or self._chosen

    def codec_for(self, tensor: Tensor, gentle: bool = False) -> Codec:
        if self.parties == 1 or self.codec is None:
            return VERBATIM
        codec = self.options.codec_for(tensor.name, tensor.shape, self.codec)
        return GENTLE if gentle and codec.needs_look_ahead else codec

    def _choose(self, name: str) -> None:
        if name != self.choice:
            self.choice, self._chosen = name, codecs.get(name)

    def decide(self, arrays: Sequence[Array], look_ahead: bool) -> None:
        """A collective, which makes the choice for ``auto`` once its trial is over."""
        if self.codec is not None:
            return
        large = [array for array in arrays if array.size >= max(1, self.options.min_size)]
        if self.parties == 1:
            self._choose("exact")
        elif large and self.trial.over:
            self.group.finish_background()
            job = transport_for(self.group, self.device), self.options, self.parties, large
            self._choose(self.trial.choose(self.group, lambda: _auto.predict(*job, look_ahead)))
            self._share_squares()

    def _share_squares(self) -> None:
        """AdaGrad's sums lie with their owners, and a new codec cuts the slices elsewhere."""
        squares = {t.key: self._squares.get(t, self.device) for t in self._squares.tensors()}
        if squares:
            with using(self.device):
                for array in squares.values():
                    array *= self.group.size
            self.exact_mean(dict(sorted(squares.items()))).conclude()

    def residual(self, tensor: Tensor) -> Array:
        return self.residuals.get(tensor, self.device)

    def start_anew(self, steps: int) -> None:
        """After loading what holds no state of ours."""
        self.group.finish_background()
        self.residuals, self._squares, self.steps, self._foreign = Store(), Store(), steps, True

    def _flushes_now(self) -> bool:
        every = self.options.flush
        return self.flush_due or (isinstance(every, int) and (self.steps + 1) % every == 0)

    def gradients(
        self,
        tensors: Sequence[Tensor],
        exact: bool = False,
        stateless: bool = False,
        gentle: bool = False,
    ) -> list[Gradient]:
        """``exact`` sends the residuals along. ``stateless`` is exact, and leaves them alone."""
        operands, exact = [], exact or stateless or self._flushes_now()
        for tensor in tensors:
            codec = VERBATIM if exact else self.codec_for(tensor, gentle)
            wide = codec is VERBATIM and tensor.dtype == "d"
            keeps = codec.error_feedback or (codec is VERBATIM and tensor in self.residuals)
            residual = self.residual(tensor) if keeps and not stateless else None
            operands.append(Gradient(codec, "float64" if wide else "float32", residual))
            if self.options.adagrad and not stateless:
                operands[-1].squares = self._squares.get(tensor, self.device)
        return operands

    def updates(self, tensors: Sequence[Tensor], exact: bool = False) -> list[Update]:
        exact = exact or self._flushes_now()
        return [
            Update(VERBATIM if exact else self.codec_for(tensor), "float32", self.residual(tensor))
            for tensor in tensors
        ]

    def exact_mean(self, arrays: Mapping[str, Array]) -> Exchange:
        """A ready exchange of contiguous arrays, in place, which changes no state."""
        tensors = [Tensor.of(name, array) for name, array in arrays.items()]
        operands = self.gradients(tensors, stateless=True)
        for operand, array in zip(operands, arrays.values(), strict=True):
            operand.array = array
        self.device = device_of(list(arrays.values()))
        exchange = self.exchange(tensors, operands, counts=False)
        exchange.all_ready()
        return exchange

    def _layout(self, tensors: Sequence[Tensor], operands: Sequence[Operand]) -> list[Bucket]:
        # AdaGrad's sums live with a value's owner, who must then never change.
        alone = self.options.adagrad
        used = [
            self.codec_for(t) if alone else o.codec for t, o in zip(tensors, operands, strict=True)
        ]
        key = tuple(tensors), tuple(map(id, used))
        if key not in self._layouts:
            if len(self._layouts) >= _MOST_LAYOUTS:
                self._layouts.clear()
            items = [(number, tensors[number].shape, codec) for number, codec in enumerate(used)]
            ranks, values = self.group.size, self.options.bucket_values(self.group.size)
            runs = [[item] for item in items] if alone else [items]
            self._layouts[key] = [bucket for run in runs for bucket in lay_out(run, ranks, values)]
        return self._layouts[key]

    def exchange(
        self, tensors: Sequence[Tensor], operands: Sequence[Operand], counts: bool = True
    ) -> Exchange:
        """Every rank has agreed on the tensors. ``counts`` makes it a step of the schedule."""
        group, seed = self.group, self.steps * self.group.size + self.group.rank
        rounds = route(group.rank, self.hosts, self.options.exchange)
        transport = transport_for(group, self.device)
        exchange = Exchange(
            group, transport, rounds, self._layout(tensors, operands), operands, seed
        )
        if counts:
            self.count_step(exchange.stats)
        return exchange

    def count_step(self, stats: Stats) -> None:
        """Moves the schedule on. ``stats`` has, or will have, the time of the step's exchanges."""
        self.steps, self.flush_due = self.steps + 1, False
        if self.codec is None:
            self.trial.begin_step(stats)

    def check_patterns(self, names: Sequence[str]) -> None:
        """Before the first exchange, warns of ``per_parameter`` patterns that match no name."""
        if not self._layouts:
            self.options.warn_of_idle_patterns(names)

    def state_dict(self) -> dict[str, Any]:
        self.group.finish_background()
        return {
            "format": STATE_FORMAT,
            "rank": -1 if self._foreign else self.group.rank,
            "size": self.group.size,
            "steps": self.steps,
            "flush_due": self.flush_due,
            "choice": self.choice,
            "residuals": self.residuals.saved(),
            "squares": self._squares.saved(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> bool:
        """Returns whether this rank saved it, in a job of this size."""
        require_format("state", state, STATE_FORMAT)
        try:
            own = (state["rank"], state["size"]) == (self.group.rank, self.group.size)
            stores = Store(state["residuals"]), Store(state["squares"] if own else {})
            steps, flush_due = int(state["steps"]), bool(state["flush_due"])
            choice = state["choice"]
        except KeyError as error:
            raise ValueError(f"the state lacks {error}") from None
        if choice not in (None, *_auto.CANDIDATES):
            raise ValueError(f"the state's choice of codec, {choice!r:.80}, is unknown")
        self.group.finish_background()
        self.residuals, self._squares = stores
        self.steps, self.flush_due, self._foreign = steps, flush_due, not own
        if choice and self.options.codec is None:
            self._choose(choice)
        return own


def require_format(what: str, state: object, expected: int) -> None:
    found = state.get("format") if isinstance(state, Mapping) else None
    if found != expected:
        raise ValueError(f"the {what} has format {found}; this release reads format {expected}")
