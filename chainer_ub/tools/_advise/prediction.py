"""Step times on a cluster, from a profile. Pure functions."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy

from chainer_ub._arrays import Shape
from chainer_ub.collectives import _cost
from chainer_ub.collectives._cost import Link
from chainer_ub.collectives._operands import VERBATIM
from chainer_ub.collectives._routes import EXCHANGES
from chainer_ub.tools._advise import inceptionn, kfac_cost
from chainer_ub.tools._advise.coding import codec_for
from chainer_ub.tools._advise.profile import Profile
from chainer_ub.tools._advise.volume import Fill, Messages, Sent, agreement_seconds

# By placement. A coarser codec gives the traffic of the last.
KFAC_CODECS = {"owners": ("exact", "fp16", "int8"), "replicated": ("exact", "fp16", "int8", "int4")}


class Step(NamedTuple):
    codec: str
    exchange: str
    seconds: float
    sent_bytes: float


class KfacStep(NamedTuple):
    codec: str
    seconds: float
    sent_bytes: float
    stage_seconds: dict[str, float]
    placement: str = "owners"
    exchange: str = "pairwise"


class PaperStep(NamedTuple):
    scheme: str
    coder: str
    communication_seconds: float
    seconds: float


def exchanges(ranks: int, link: Link) -> tuple[str, ...]:
    """With one host, or one rank on each, a hierarchy is none."""
    return EXCHANGES if 1 < link.ranks_per_host < ranks else EXCHANGES[:2]


def steps(profile: Profile, label: str, ranks: int, link: Link) -> Iterator[Step]:
    """With our multi-node optimizer's defaults, in ``update(lossfun)``. One for each exchange."""
    training, measured = profile.training, profile.codecs[label]
    ahead, bucket_values = measured.looks_ahead, measured.options.bucket_values(ranks)
    tensors, update = training.tensors, training.update_ahead if ahead else training.update
    sizes = numpy.cumsum([math.prod(tensor.shape) for tensor in tensors])
    overlaps = training.can_overlap and sizes[-1] > bucket_values
    before, after = (update, 0.0) if ahead else (0.0, update)  # Look-ahead sends the updates.
    if overlaps:
        ready = (training.ready + before * sizes / sizes[-1]).tolist()
    else:
        tensors, ready = sorted(tensors), [training.backward + before] * len(tensors)
    sent = []
    for name, shape, dtype in tensors:
        codec = codec_for(measured.options, name, shape)
        sent.append(
            Sent(shape, codec, 8 if codec is VERBATIM and dtype == "d" and not ahead else 4)
        )
    if ahead:
        tensors, ready = [*tensors, training.gains], [*ready, ready[-1]]
        sent.append(Sent(training.gains.shape, VERBATIM, 4))
    messages = Messages(sent, ranks, bucket_values)
    buckets = [ready[number] for number in messages.last_tensors]
    rest = training.forward + after + (2 if overlaps else 3) * agreement_seconds(ranks, link)
    summed = {"pairwise": [1], "ring": range(1, ranks), "hierarchical": [link.ranks_per_host]}
    for exchange in exchanges(ranks, link):
        volume = messages.volume([measured.fill(t.name, summed[exchange], ranks) for t in tensors])
        load = _cost.load_of(volume, ranks, link.ranks_per_host, exchange)
        work = _cost.coding_seconds(load, measured.coding, profile.codecs["exact"].coding)
        seconds = max(
            rest + _cost.finish_seconds(load, link, work, buckets),
            rest + training.backward + before + work,
            load.leaving_host * link.seconds_per_byte,  # A burst is only ever earned back.
        )
        yield Step(label, exchange, seconds, load.sent)


def all_steps(profile: Profile, ranks: int, link: Link) -> list[Step]:
    return [step for label in profile.codecs for step in steps(profile, label, ranks, link)]


def _kfac_exchange(
    profile: Profile, model: kfac_cost.Model, label: str, kind: str, ranks: int, link: Link
) -> kfac_cost.Averaging:
    """The directions' exchange. Each is ready once backward and its solve are done."""
    measured, training, timings, sent = profile.codecs[label], profile.training, model.timings, []
    arrays: list[tuple[str, Shape, Any]]
    arrays = [(e.name, e.block.matrix_shape, e.dtype) for e in model.layers]
    arrays += [(name, (size,), dtype) for name, size, dtype in model.others]
    places = {tensor.name: place for place, tensor in enumerate(training.tensors)}
    arrays.sort(key=lambda each: places.get(each[0], len(places)))
    for name, shape, dtype in arrays:
        codec = codec_for(measured.options, name, shape)
        sent.append(Sent(shape, codec, dtype.itemsize if codec is VERBATIM else 4))
    messages = Messages(sent, ranks, measured.options.bucket_values(ranks))
    load = _cost.load_of(messages.volume([Fill()] * len(sent)), ranks, link.ranks_per_host, kind)
    work = _cost.coding_seconds(load, measured.coding, profile.codecs["exact"].coding)
    after = _cost.finish_seconds(load, link, work, [0.0] * len(messages.last_tensors))
    if not training.can_overlap or len(messages.last_tensors) < 2:
        return kfac_cost.Averaging(after, None, load.sent)
    shares = numpy.array([training.ready[places.get(name, -1)] for name, *_ in arrays])
    solved = numpy.cumsum([timings.solve_own.get(name, 0) for name, *_ in arrays])
    ready = (shares / training.backward * timings.backward + solved)[messages.last_tensors]
    finish = _cost.finish_seconds(load, link, work, ready.tolist())
    return kfac_cost.Averaging(after, max(work, finish - timings.backward - solved[-1]), load.sent)


def kfac_steps(profile: Profile, ranks: int, link: Link) -> Iterator[KfacStep]:
    """For each placement and codec, with its fastest exchange."""
    if (model := profile.kfac) is None:
        return
    codings = {label: each.coding for label, each in profile.codecs.items()}
    kinds = [kind for kind in exchanges(ranks, link) if kind != "ring"]  # It costs accuracy.

    def step(placement: str, label: str, kind: str) -> KfacStep:
        is_averaged, options = placement == "replicated", profile.codecs[label].options
        exchange = _kfac_exchange(profile, model, label, kind, ranks, link) if is_averaged else None
        stages, sent = kfac_cost.predict(model, ranks, link, options, codings, exchange)
        return KfacStep(label, sum(stages.values()), sent, stages, placement, kind)

    for placement, labels in KFAC_CODECS.items():
        for label in labels:
            tried = kinds if placement == "replicated" else kinds[:1]
            yield min((step(placement, label, kind) for kind in tried), key=lambda s: s.seconds)


def alone_seconds(profile: Profile) -> float:
    """A step with no exchange."""
    return profile.training.forward + profile.training.backward + profile.training.update


def paper_steps(profile: Profile, ranks: int, link: Link) -> Iterator[PaperStep]:
    """A worker is a host, whose ranks' sum is taken as free. Nothing overlaps with backward."""
    workers, coding = ranks // link.ranks_per_host, profile.codecs["inceptionn"].coding
    size = 4 * sum(math.prod(tensor.shape) for tensor in profile.training.tensors)
    models = {
        "aggregator": inceptionn.aggregator_seconds,
        "ring": inceptionn.ring_seconds,
    }
    for scheme, model in models.items() if workers > 1 else ():
        for coder in inceptionn.CODERS:
            seconds = model(size, workers, link, profile.summing, coding, coder)
            yield PaperStep(scheme, coder, seconds, seconds + alone_seconds(profile))
