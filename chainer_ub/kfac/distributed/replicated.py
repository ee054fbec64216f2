"""The placement in which owners share their inverses at a refresh, and every rank preconditions.

A rank preconditions its own gradient, and the ordinary exchange averages the results. That is the
direction of the mean gradient, as the inverses are alike. In this order they do not magnify a
codec's error, a small batch is cheap to solve, and all ranks get the same bits whatever their BLAS.
"""

from __future__ import annotations

import chainer

from chainer_ub._arrays import Array
from chainer_ub.collectives._tensors import Tensor
from chainer_ub.kfac.arrays import Parameter, wide_type
from chainer_ub.kfac.distributed.team import Tally, Team
from chainer_ub.kfac.distributed.traffic import Parcel, Parcels, Quantity
from chainer_ub.kfac.layer import Layer
from chainer_ub.kfac.steps import Directions


class Averaged:
    """What goes by the ordinary exchange in one step. Each part is made, then all collected.

    Attributes:
        parts: The layers and the other parameters, in the order in which backward completes them.
        tensors: Each part's direction or gradient, and then a layer's gradient if that is needed.
        exact: The names of the tensors that no codec may touch.
    """

    def __init__(self, team: Team, tally: Tally) -> None:
        self._team, self._tally = team, tally
        by_name = {layer.name: layer for layer in tally.layers} | tally.others
        self.parts: dict[str, Layer | Parameter] = {name: by_name[name] for name in tally.order}
        self.tensors: list[Tensor] = []
        self.exact: set[str] = set()
        self._numbers: dict[str, range] = {}
        self._means: dict[str, Array] = {}
        self._gradients: dict[Layer, Array] = {}
        for name, part in self.parts.items():
            first = len(self.tensors)
            if isinstance(part, Layer):
                self.tensors.append(Tensor(name, part.block.matrix_shape, part.dtype.char))
                if name in team.masked or team.kind.reads == "whole":
                    self.tensors.append(self.tensors[-1]._replace(name=f"{name}'s gradient"))
                if name in team.masked:  # A residual would fill the mask's zeros.
                    self.exact.add(self.tensors[-1].name)
            else:
                self.tensors.append(Tensor(name, part.shape, wide_type(part).char))
            self._numbers[name] = range(first, len(self.tensors))

    def make(self, name: str, has_terms: bool) -> dict[int, Array]:
        """This rank's arrays for a part, by their tensors' numbers. The means replace them."""
        team, part = self._team, self.parts[name]
        if isinstance(part, Layer):
            with chainer.using_device(part.device), team.stage("solve", name):
                self._means[name] = self._solve(part, has_terms)
            arrays = [self._means[name], self._gradients.get(part)]
        else:
            self._means[name] = team.own_plain_gradient(part, self._tally, times=team.group.size)
            arrays = [self._means[name]]
        return dict(zip(self._numbers[name], arrays, strict=False))

    def _solve(self, layer: Layer, has_terms: bool) -> Array:
        team, tally = self._team, self._tally
        if team.reads(layer) or not has_terms:
            self._gradients[layer] = team.own_gradient(layer, tally, times=team.group.size)
        if has_terms:
            weight = team.group.size * tally.own_part / team.loss_scale(layer.params[0])
            direction = layer.solve_terms(weight)
        else:
            direction = layer.solve(self._gradients[layer], team.damping(layer))
        return layer.device.xp.ascontiguousarray(direction)

    def collect(self, found: Directions) -> Directions:
        team = self._team
        with team.alone():
            for layer in self._tally.layers:
                gradient = self._gradients.get(layer)
                is_mean = layer.name in team.masked or team.kind.reads != "terms"
                with chainer.using_device(layer.device):
                    direction = team.mask(layer, self._means[layer.name], gradient)
                    if team.rank == 0 or not is_mean:
                        figures = team.figures(layer, direction, gradient).items()
                        share = 1 if is_mean else team.group.size
                        found.figures.update({key: value / share for key, value in figures})
                if team.kind.reads == "whole":
                    found.wholes[layer] = gradient
                found.layers.append((layer, direction, 1.0))
            for name, param in self._tally.others.items():
                found.gradients[name] = param, self._means[name], 1.0
        return found


def directions(team: Team, tally: Tally) -> Directions:
    """A collective, after the backward pass."""
    found, arrays = team.blank_directions(tally), list[Array]()
    if tally.stale:
        _share_inverses(team, tally, found)
    with team.group.agreement("precondition its gradients"):
        averaged, with_terms = Averaged(team, tally), {layer.name for layer in team.with_terms}
        for name in averaged.parts:
            arrays += averaged.make(name, name in with_terms).values()
    with team.stage("reduce"):
        team.traffic.average(averaged.tensors, arrays, averaged.exact)
    return averaged.collect(found)


def _share_inverses(team: Team, tally: Tally, found: Directions) -> None:
    traffic, inverses = team.traffic, Parcels()
    with team.group.agreement("pack its factors"):
        parcels = team.late_factors(tally)
        load = traffic.load(parcels, team.step, may_relay=True)
    with team.group.agreement("factorize its layers"):
        with team.stage("reduce"):
            traffic.sum_to_owners(load)
        found.figures.update(team.renew(tally, parcels))
        for layer in tally.stale:
            [owner] = team.owners(layer)
            with chainer.using_device(layer.device), team.stage("factorize", layer.name):
                is_mine, empty = owner == team.rank, layer.device.xp.empty
                values = layer.pack_solver() if is_mine else empty(layer.solver_size, layer.dtype)
            inverses[layer,] = Parcel(Quantity.INVERSE, layer.name, owner, values)
        load = traffic.load(inverses, team.step, may_relay=True)
    with team.alone():
        with team.stage("gather"):
            traffic.share_from_owners(load)
        for (layer,), parcel in inverses.items():
            if parcel.owner != team.rank:
                with chainer.using_device(layer.device), team.stage("unpack"):
                    layer.adopt_solver(parcel.values, team.damping(layer))
