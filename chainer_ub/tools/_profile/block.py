"""The profile as users see it."""

from __future__ import annotations

import os
from pathlib import Path

from chainer_ub import _launcher
from chainer_ub._chainer import updates
from chainer_ub.tools._exchanges import traffic
from chainer_ub.tools._profile import report
from chainer_ub.tools._profile import timeline as timelines
from chainer_ub.tools._profile.ledger import Ledger
from chainer_ub.tools._profile.watch import Watch


class profile:
    """Times the training steps that this thread takes inside the block. Print it for the tables.

    It sends no message, so one rank may profile alone. Entering it again starts afresh.

    Args:
        timeline: A file to write for Perfetto. Ranks that name the same one each get a row in it.

    >>> import chainer, numpy
    >>> model = chainer.links.Classifier(chainer.links.Linear(3, 2))
    >>> optimizer = chainer.optimizers.SGD().setup(model)
    >>> with profile() as measured:
    ...     for _ in range(4):
    ...         optimizer.update(model, numpy.eye(3, dtype="f"), numpy.array([0, 1, 1]))
    >>> measured.steps, sorted(measured.parts)
    (3, ['backward', 'forward', 'other', 'update'])
    """

    def __init__(self, timeline: str | os.PathLike[str] | None = None) -> None:
        self._timeline = None if timeline is None else Path(timeline).expanduser().absolute()
        self._ledger = Ledger(keeps_spans=False)
        self._watch: Watch | None = None
        self._remarks: list[str] = []

    def __enter__(self) -> profile:
        if self._watch:
            raise RuntimeError("this profile is already open")
        if self._timeline:
            timelines.start(self._timeline)
        self._ledger, self._remarks = Ledger(keeps_spans=bool(self._timeline)), []
        self._watch = Watch(self._ledger)
        return self

    def __exit__(self, *error: object) -> None:
        watch, self._watch = self._watch, None
        assert watch
        watch.close()
        self._ledger.close()
        self._remarks = self._remarks_on(watch)
        if self._timeline:
            launch = _launcher.find()
            timelines.add(self._timeline, launch.rank if launch else 0, self._ledger.spans)

    def _remarks_on(self, watch: Watch) -> list[str]:
        totals, exchanges = self._ledger.counted(), watch.exchanges
        remarks = [f"Exchange: {exchanges.describe(c)}." for c in exchanges.communicators]
        if totals.raw_bytes:
            each = (count / (totals.steps or 1) for count in (totals.sent_bytes, totals.raw_bytes))
            remarks.append(f"In a step this rank {traffic(*each)}.")
        for optimizer in watch.optimizers.values():
            if getattr(type(optimizer), "exchanges_gradients", False):
                remarks += ["", optimizer.summary()]
            elif reason := updates.refusals.get(optimizer):
                remarks.append(f"{type(optimizer).__name__}'s update is not one pass: {reason}.")
        return remarks

    @property
    def steps(self) -> int:
        """How many count. The first does only if it is the only one."""
        return self._ledger.counted().steps

    @property
    def parts(self) -> dict[str, float]:
        """The seconds that each part took in a mean step, the longest first."""
        return report.parts_of(self._ledger.counted())

    def __repr__(self) -> str:
        if not self._ledger.counted().elapsed:
            return "Nothing has been timed yet: train inside `with ub.profile() as profile:`."
        remarks = self._remarks_on(self._watch) if self._watch else self._remarks
        return "\n".join([*report.lines(self._ledger), *remarks]).rstrip()
