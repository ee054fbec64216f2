"""What the ranks do together in either placement: plan, count, and keep the curvature on owners.

Every rank applies the same bits in the end, so the momentum is everywhere.

No rank waits for one that has failed: all work between two collectives is inside an agreement, or
inside ``alone``, which tells its error to the agreement that the others come to next.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import chainer

from chainer_ub._arrays import Array, device_of
from chainer_ub.collectives._group import Facts
from chainer_ub.kfac import arrays, options
from chainer_ub.kfac.arrays import Parameter, weighted
from chainer_ub.kfac.catalog import Catalog
from chainer_ub.kfac.distributed import ownership, placement
from chainer_ub.kfac.distributed.assignment import Share
from chainer_ub.kfac.distributed.traffic import Parcel, Parcels, Quantity, Traffic
from chainer_ub.kfac.factors import Factor
from chainer_ub.kfac.layer import Layer, Measurement
from chainer_ub.kfac.preconditioner import Preconditioner, Size, trace_of
from chainer_ub.kfac.steps import Directions, NonFiniteStep, Numbers, Step

_SECONDS_TO_TELL = 10


class Replicas(Protocol):
    """The state that every rank has in full."""

    def facts(self) -> Facts: ...

    def synchronize(self) -> bool:
        """A collective that makes them alike. Returns whether they were."""

    def is_due(self, step: int) -> bool: ...

    def check(self) -> str | None:
        """A collective that mends weights that have drifted apart, and says so."""


class Tally(NamedTuple):
    """What the ranks saw in this step, taken together."""

    samples: int
    own_part: float
    """This rank's fraction of the samples."""
    layers: list[Layer]
    """Those to precondition."""
    positions: dict[Layer, int]
    """Of those to refresh."""
    late: list[Layer]
    """Those with an A that has not yet been sent."""
    stale: list[Layer]
    """Those to refresh, and those for which some rank has no current inverses."""
    others: dict[str, Parameter]
    order: list[str]
    """The names of the layers and the others, as a backward pass completes their gradients."""


class Team(Preconditioner):
    """Also holds each layer's ``shares``, and the A factors that went ahead in this step.

    It is unplanned at first, after an error, and when the layers change. The next update then makes
    the replicas alike and gives out the layers, and it is planned.
    """

    def __init__(
        self, catalog: Catalog, hyperparam: Any, kind: Step, traffic: Traffic, replicas: Replicas
    ) -> None:
        super().__init__(catalog, hyperparam, kind)
        self.is_replicated = False
        self.with_terms: set[Layer] = set()
        """The layers that this rank may solve through its batch in this step."""
        self.may_overlap = False
        """Whether directions may travel during the backward pass that is to come."""
        self.traffic, self.group, self.replicas = traffic, traffic.group, replicas
        self.rank, self.overlap = self.group.rank, traffic.chosen.overlap and self.group.size > 1
        self.shares: dict[Layer, list[Share]] = {}
        self._planned_for: tuple[int, int | str] | None = None
        self._promised: list[Layer] | None = None
        self._early: Parcels = {}
        self._early_sizes: list[Size] = []

    @property
    def _needs_plan(self) -> bool:
        return self._planned_for != (self.catalog.version, self.setting("refresh"))

    @property
    def keeps_terms(self) -> bool:
        return self.is_replicated or self._needs_plan

    def is_due(self, layer: Layer) -> bool:
        # Until there is a plan, any layer may turn out to lack its averages.
        return self._needs_plan or layer.schedule.is_due(self.step, self.setting("refresh"))

    def owners(self, layer: Layer) -> Sequence[int]:
        return [share.rank for share in self.shares.get(layer, ())]

    def total(self, values: Sequence[float]) -> list[float]:
        return self.group.gather_numbers(values).sum(axis=0).tolist()

    def _totals(self, counts: Numbers) -> Numbers:
        """Sums over the ranks, which must all have the same keys in the same order."""
        return dict(zip(counts, self.total(list(counts.values())), strict=True))

    def begin(self, runs_backward: bool) -> None:
        self._promised, self._early, self._early_sizes = None, {}, []
        self.may_overlap = False
        with self.group.agreement("finish the forward pass") as terms:
            self.traffic.finish()
            terms.facts = self.replicas.facts()
            terms.facts += tuple((name, self.setting(name)) for name in options.HYPERPARAMETERS)
            is_late = self._needs_plan or not (self.overlap and runs_backward)
            terms.most = {"late": is_late, "after": is_late or not self._gains_from_overlap()}
            due = [] if is_late else list(filter(self.is_due, self.catalog.layers))
        if not terms.most["late"]:
            self._promised = [layer for layer in due if layer.block.input_shape]
        self.may_overlap = not terms.most["after"]

    def _gains_from_overlap(self) -> bool:
        """A refresh needs the whole pass first. On a GPU, each layer's probe would be a wait."""
        reducer, layers = self.traffic.reducer, self.catalog.layers
        if not self.is_replicated or reducer.codec is None or reducer.device is not None:
            return False
        values = sum(param.size for param in self.catalog.trained().values())
        refreshes = any(layer.schedule.refreshes and self.is_due(layer) for layer in layers)
        return values > reducer.options.bucket_values(self.group.size) and not refreshes

    def end(self) -> None:
        with self.group.agreement("finish K-FAC's step"):
            pass

    def recover(self) -> None:
        self._planned_for = None

    def inputs_measured(self) -> None:
        """Sends the promised A factors while the backward pass runs."""
        promised, self._promised = self._promised, None
        if not promised:
            return
        with self.group.agreement("measure the layers' inputs"):
            for layer in promised:
                sums, layer.measurement.inputs = layer.measurement.inputs, None
                if sums is not None:
                    self._early_sizes.append(Size(f"the curvature of {layer.name}", trace_of(sums)))
                self._early.update(self._factor_parcels(layer, 0, sums, 1.0))
            load = self.traffic.load(self._early, self.step, may_relay=self.is_replicated)
        self.traffic.start_summing(load)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        def tell(error: Exception) -> None:
            with contextlib.suppress(Exception), self.group.agreement():
                raise error

        try:
            yield
        except NonFiniteStep:  # All ranks find that.
            raise
        except Exception as error:
            if not self.traffic.give_up(error, _SECONDS_TO_TELL):
                raise
            with contextlib.suppress(Exception):  # Then the others have an error to tell as well.
                self.inputs_measured()
                self.traffic.finish()
            # The others may be stuck in another collective, until this error ends the job.
            self.group.start_background(functools.partial(tell, error)).wait(_SECONDS_TO_TELL)
            raise

    def forecast(self, is_watched: bool) -> Tally | None:
        """A collective, as the backward pass starts. None unless all can precondition during it."""
        with self.group.agreement("start the backward pass") as terms:
            self.traffic.finish()
            terms.most = {"after": self._needs_plan or not is_watched}
            terms.most |= self.traffic.reducer.numbers()
            census = self._census(is_forecast=True)
        self.traffic.reducer.adopt(terms.most)
        if terms.most["after"]:
            return None
        tally = self._tally_of(census["samples"], self._totals(census))
        return None if tally.stale else tally

    def take_stock(self) -> Tally | None:
        """A collective, after the backward pass. None if this step only synchronizes."""
        with self.alone():  # As on the ranks that come to it in their backward pass.
            self.inputs_measured()
        with self.group.agreement("finish the backward pass") as terms:
            culprit, self.with_terms = self.inspect(self.sizes() + self._early_sizes)
            with self.stage("reduce"):
                self.traffic.conclude()
            terms.most = {"plan": self._needs_plan, "bad": bool(culprit) * (self.rank + 1)}
            terms.most |= self.traffic.reducer.numbers()
            census = self._census()
        self.traffic.reducer.adopt(terms.most)
        if terms.most["plan"]:
            if not self._make_plan():
                return None
            with self.group.agreement():
                census = self._census()
        elif self.replicas.is_due(self.step) and (drift := self.replicas.check()):
            raise RuntimeError(drift)
        if terms.most["bad"]:
            raise NonFiniteStep(culprit or f"a statistic on rank {terms.most['bad'] - 1:.0f}")
        self._tally = self._tally_of(census["samples"], self._totals(census))
        return self._tally

    def gather(self, terms: dict[Any, Array], whole: Callable[[], dict[Any, Array]]) -> Numbers:
        """Ranks may round a product differently, so the first one's stands for all."""
        with self.group.agreement("measure the directions"):
            own = super().gather(terms, whole)
            own |= dict.fromkeys(own.keys() - terms.keys() if self.rank else (), 0.0)
        numbers, refresh = self._totals(own), self.setting("refresh")
        with self.alone():
            for layer in self.catalog.layers:
                if positions := self._tally.positions.get(layer):
                    layer.schedule.advance(self.step, refresh, numbers["change", layer], positions)
                self.note_failures(layer, int(numbers.get(("failures", layer), 0)))
        return numbers

    def _make_plan(self) -> bool:
        """Returns whether the replicas were alike, without which the gradients are of no use."""
        were_alike, self._early = self.replicas.synchronize(), {}
        with self.group.agreement() as terms:
            self.catalog.scan()
            device = device_of([param.raw_array for param in self.catalog.trained().values()])
            terms.facts = (("the device", "a CPU" if device is None else "a GPU"),)
            terms.facts += ownership.layout(self.catalog)
            terms.most["solving"] = sum(e.cost_through_terms() for e in self.catalog.layers)
        with self.group.agreement():
            self.traffic.use_device(device)
            refresh = self.setting("refresh")
            problem = self.catalog.layers, self.group.size, refresh
            # Only that placement brings the whole gradient to every rank.
            self.is_replicated = self.kind.reads == "whole" or placement.is_replicated(
                *problem, self.traffic.chosen, terms.most["solving"]
            )
            self.shares = ownership.plan(*problem, self.is_replicated)
        ownership.hand_over(self.group, self.shares)
        self._planned_for = self.catalog.version, refresh
        return were_alike

    def _census(self, is_forecast: bool = False) -> Numbers:
        counts, recorder, has_any = Numbers(), self.recorder, False
        for name, param in self.catalog.trained().items():
            is_set = arrays.gradient_of(param) is not None
            counts["gradient", name] = id(param) in recorder.reached if is_forecast else is_set
            counts["depth", name] = recorder.depths.get(id(param), 0)
            has_any |= bool(counts["gradient", name])
        counts["samples"] = max(recorder.batch if is_forecast else recorder.samples, 1) * has_any
        for layer in self.catalog.layers:
            seen = layer.measurement if layer.has_gradient else Measurement()
            counts["positions", layer], counts["unsent", layer] = seen.positions, bool(seen.inputs)
            counts["stale", layer] = not layer.is_ready(self.damping(layer))
            counts["masked", layer] = layer.name in self.masked
        return counts

    def _tally_of(self, own: float, totals: Numbers) -> Tally:
        layers, samples = self.catalog.layers, int(totals["samples"])
        counts, unsent = ({e: int(totals[k, e]) for e in layers} for k in ("positions", "unsent"))
        reached = {id(p) for n, p in self.catalog.trained().items() if totals["gradient", n]}
        with_inputs = {key[0] for key in self._early} | set(filter(unsent.get, layers))
        positions = {
            layer: counts[layer]
            for layer in filter(self.is_due, layers)
            if counts[layer] and (layer in with_inputs or layer.block.input_shape is None)
        }
        solved = [
            layer
            for layer in layers
            if any(id(param) in reached for param in layer.params)
            and (layer in positions or layer.schedule.refreshes)
        ]
        others = {name: p for name, p in self.uncovered(solved).items() if id(p) in reached}
        late = list(filter(unsent.get, positions))
        stale = [layer for layer in solved if layer in positions or totals["stale", layer]]
        self.masked.update(layer.name for layer in layers if totals["masked", layer])
        names = {id(param): name for name, param in self.catalog.params.items()}
        firsts = {layer.name: layer.params[0] for layer in solved} | others
        depths = {name: totals["depth", names[id(param)]] for name, param in firsts.items()}
        order = sorted(depths, key=lambda name: (-depths[name], name))
        return Tally(samples, own / max(samples, 1), solved, positions, late, stale, others, order)

    def to_each_owner(self, layer: Layer, key: Any, quantity: Quantity, values: Array) -> Parcels:
        with chainer.using_device(layer.device):
            return {
                (layer, key, o): Parcel(quantity, layer.name, o, values.copy() if i else values)
                for i, o in enumerate(self.owners(layer))
            }

    def _factor_parcels(
        self, layer: Layer, key: int, sums: Factor | None, weight: float
    ) -> Parcels:
        """The key is the factor's index in the layer's shapes: 0 for A and -1 for G."""
        triangles = self.traffic.has_triangles
        with chainer.using_device(layer.device), self.stage("factors"):
            if sums is None or not weight:
                size = layer.shapes[key].packed_size(triangles)
                packed = layer.device.xp.zeros(size, layer.dtype)
            else:
                packed = sums.pack(triangles)
                packed *= weight
            return self.to_each_owner(layer, key, Quantity.FACTOR, packed)

    def blank_directions(self, tally: Tally) -> Directions:
        """With a zero for each figure, since all ranks must list the same."""
        names = *self.kind.figure_names, "change", "failures"
        return Directions([], {}, dict.fromkeys(itertools.product(names, tally.layers), 0.0), {})

    def late_factors(self, tally: Tally) -> Parcels:
        """The sums that have not gone ahead."""
        parcels = Parcels()
        for layer in tally.layers:
            seen, counts = layer.measurement, float(layer.has_gradient)
            if layer in tally.late:
                parcels.update(self._factor_parcels(layer, 0, seen.inputs, counts))
            if layer in tally.positions:
                weight = counts * self.recorder.output_weight
                parcels.update(self._factor_parcels(layer, -1, seen.outputs, weight))
        return parcels

    def own_gradient(self, layer: Layer, tally: Tally, times: int = 1) -> Array:
        """A new matrix, weighted by this rank's part of the batch."""
        with chainer.using_device(layer.device):
            weight = times * tally.own_part / self.loss_scale(layer.params[0])
            return weighted(layer.gradient(), weight, layer.dtype)

    def own_plain_gradient(self, param: Parameter, tally: Tally, times: int = 1) -> Array:
        with chainer.using_device(param.device):
            gradient, dtype = arrays.gradient_of(param), arrays.wide_type(param)
            if gradient is None:
                return param.xp.zeros(param.shape, dtype)
            return weighted(gradient, times * tally.own_part / self.loss_scale(param), dtype)

    def _summed_factors(self, layer: Layer, parcels: Parcels) -> list[Factor]:
        factors = []
        for key in (0, -1)[-len(layer.shapes) :]:
            found = (each.get((layer, key, self.rank)) for each in (self._early, parcels))
            first, *late = [parcel.values for parcel in found if parcel is not None]
            packed = first + late[0] if late else first
            factors.append(Factor.unpack(layer.shapes[key], packed, self.traffic.has_triangles))
        return factors

    def renew(self, tally: Tally, parcels: Parcels) -> Numbers:
        """Makes this rank's layers ready. Their first owners report their changes and failures."""
        mine, report = [e for e in tally.layers if self.rank in self.owners(e)], Numbers()
        numbers = arrays.read_each(*(self._renew(layer, tally, parcels) for layer in mine))
        for layer, (change, *flags) in zip(mine, numbers, strict=True):
            failures = layer.confirm(flags)
            if self.owners(layer)[0] == self.rank:
                report["change", layer], report["failures", layer] = change, failures
        self._early = {}
        return report

    def _renew(self, layer: Layer, tally: Tally, parcels: Parcels) -> list[Array]:
        """Refreshes and factorizes as is due. Returns the change, then the flags to confirm."""
        change = 0.0
        if layer in tally.positions:
            with chainer.using_device(layer.device), self.stage("factorize", layer.name):
                sums, positions = self._summed_factors(layer, parcels), tally.positions[layer]
                change = layer.refresh(sums, tally.samples, positions, self.setting("decay"))
        with self.stage("factorize", layer.name):
            return [change, *layer.factorize(self.damping(layer))]
