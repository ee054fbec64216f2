"""K-FAC's step over ranks, in the placement that the plan has chosen."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from chainer_ub._arrays import Array
from chainer_ub.kfac.distributed import on_owners, replicated
from chainer_ub.kfac.distributed.overlap import Overlap
from chainer_ub.kfac.distributed.team import Team
from chainer_ub.kfac.steps import Directions


class DistributedPreconditioner(Team):
    """Also holds the directions that set out during the backward pass, until the step takes them.

    They set out only if ``begin`` has found that they may, and every rank's pass is ``watched``.
    """

    _overlap: Overlap | None = None
    _is_watched = False

    def begin(self, runs_backward: bool) -> None:
        self._drop_overlap()
        super().begin(runs_backward)

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Encloses a backward pass that gives each gradient to :meth:`take_gradient`."""
        self._is_watched = True
        try:
            yield
        finally:
            self._is_watched = False

    def inputs_measured(self) -> None:
        may_overlap, self.may_overlap = self.may_overlap, False
        super().inputs_measured()
        if may_overlap and (tally := self.forecast(self._is_watched)):
            with self.group.vital():
                self._overlap = Overlap(self, tally)
            self._overlap.send_complete()

    def take_gradient(self, name: str, gradient: Array) -> None:
        if self._overlap:
            self._overlap.take_gradient(name, gradient)

    def directions(self) -> Directions | None:
        if (tally := self.take_stock()) is None:
            return None
        if self._overlap and self._overlap.foresaw(tally):
            averaged, self._overlap = self._overlap.averaged, None
            return averaged.collect(self.blank_directions(tally))
        self._drop_overlap()
        return (replicated if self.is_replicated else on_owners).directions(self, tally)

    def end(self) -> None:
        self._drop_overlap()
        super().end()

    def _drop_overlap(self) -> None:
        """The residuals have a part of directions that are not taken, and may be huge."""
        if self._overlap:
            self._overlap = None
            self.traffic.forget_exchange()
