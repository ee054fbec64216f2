"""From a question about a cluster to the advice, as the plain data that ``--json`` writes."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from chainer_ub.collectives import _auto
from chainer_ub.collectives._cost import Link
from chainer_ub.collectives._group import Group
from chainer_ub.collectives._transport import transport_for
from chainer_ub.collectives.backends.mpi import group_of
from chainer_ub.tools._advise import MOST_RANKS, kfac_cost, prediction, profile, recommendation
from chainer_ub.tools._advise.profile import Profile, Subject

FORMAT = 1
_USUAL_LATENCY = 50e-6
_LINK_REPEATS = 7
Advice = dict[str, Any]


class Cluster(NamedTuple):
    """What is None is measured under mpiexec, or else has a default."""

    ranks: int | None = None
    ranks_per_host: int | None = None
    bits_per_second: float | None = None
    latency: float | None = None
    burst: int | None = None


def _sizes(cluster: Cluster, group: Group) -> tuple[int, int]:
    """The ranks, and those on a host."""
    if group.size == 1 and not (cluster.ranks and cluster.bits_per_second):
        raise ValueError(
            "give --ranks and --link, as in --ranks 64 --link 10gbit, "
            "or start it under mpiexec on two ranks or more to measure them"
        )
    ranks, hosts = cluster.ranks or group.size, group.hosts()
    per_host = cluster.ranks_per_host or (max(map(len, hosts)) if len(hosts) > 1 else 1)
    if ranks > per_host and ranks % per_host:
        raise ValueError(
            f"{ranks} ranks do not fill hosts of {per_host}: "
            "--ranks must be a multiple of --ranks-per-host"
        )
    return ranks, min(per_host, ranks)


def link_for(cluster: Cluster, group: Group, measured: Profile, ranks_per_host: int) -> Link:
    """A collective. A link that is given costs the CPU what a socket on this machine does."""
    if cluster.bits_per_second:
        link = Link(_USUAL_LATENCY, 8 / cluster.bits_per_second, measured.socket)
    else:
        link = _auto.measure_link(group, transport_for(group, None), _LINK_REPEATS)
    return link._replace(
        latency=link.latency if cluster.latency is None else cluster.latency,
        burst=link.burst if cluster.burst is None else cluster.burst,
        ranks_per_host=ranks_per_host,
    )


def _describe_cluster(cluster: Cluster, group: Group, ranks: int, link: Link) -> Advice:
    source = "measured between hosts" if len(group.hosts()) > 1 else "measured inside one host"
    return {
        "ranks": ranks,
        "ranks_per_host": link.ranks_per_host,
        "link": "given" if cluster.bits_per_second else source,
        "bits_per_second": 8 / link.seconds_per_byte,
        "latency_seconds": link.latency,
        "burst_bytes": round(link.burst),
        "cpu_seconds_per_byte": link.cpu_seconds_per_byte,
    }


def _describe_kfac(model: kfac_cost.Model) -> Advice:
    timings = model.timings
    return {
        "refresh": model.refresh,
        "passes_seconds": timings.forward + timings.backward,
        "factors_seconds": timings.factors,
        "factorize_seconds": timings.factorize,
        "solve_seconds": timings.solve,
        "rest_seconds": timings.rest["owners"],
        "replicated_solve_seconds": sum(timings.solve_own.values()),
        "replicated_rest_seconds": timings.rest["replicated"],
    }


def _describe_profile(measured: Profile) -> Advice:
    training, subject = measured.training, measured.subject
    return {
        "model": subject.model,
        "batch": subject.batch,
        "data": subject.data,
        "optimizer": subject.optimizer,
        "patched": subject.layers,
        "threads": measured.threads,
        "parameters": sum(math.prod(tensor.shape) for tensor in training.tensors),
        "forward_seconds": training.forward,
        "backward_seconds": training.backward,
        "update_seconds": training.update,
        "look_ahead_update_seconds": training.update_ahead,
        "layers": [layer._asdict() for layer in training.layers],
        "codecs": [
            {"codec": label, "looks_ahead": each.looks_ahead, **each.coding._asdict()}
            for label, each in measured.codecs.items()
        ],
        "kfac": measured.kfac and _describe_kfac(measured.kfac),
    }


def _predict(measured: Profile, ranks: int, link: Link, gain: float | None) -> Advice:
    steps = prediction.all_steps(measured, ranks, link)
    kfac = list(prediction.kfac_steps(measured, ranks, link))
    chosen = recommendation.recommend(steps, kfac, ranks, gain)
    return {
        "ranks": ranks,
        "alone_seconds": prediction.alone_seconds(measured),
        "steps": [
            {**step._asdict(), "keeps_accuracy": recommendation.keeps_accuracy(step, ranks)}
            for step in steps
        ],
        "inceptionn": [step._asdict() for step in prediction.paper_steps(measured, ranks, link)],
        "kfac": [
            {**step._asdict(), "break_even": step.seconds / chosen.first_order.seconds}
            for step in kfac
        ],
        "recommendation": {
            "optimizer": chosen.optimizer,
            "codec": chosen.step.codec,
            "exchange": getattr(chosen.step, "exchange", None),
            "seconds": chosen.step.seconds,
            "kfac_gain": gain,
            "code": chosen.code,
            "cautions": chosen.cautions,
        },
    }


def rank_counts(ranks: int, ranks_per_host: int) -> list[int]:
    """Doubling, first inside a host and then by hosts, up to the most that fill whole hosts."""
    doublings = [2**power for power in range(MOST_RANKS.bit_length())]
    counts = {count for count in doublings if count < ranks_per_host}
    counts |= {min(hosts, MOST_RANKS // ranks_per_host) * ranks_per_host for hosts in doublings}
    return sorted((counts | {ranks}) - {1})


def advise(
    subject: Subject, cluster: Cluster, kfac_gain: float | None, scaling: bool
) -> Advice | None:
    """A collective. Only the first rank gets the advice."""
    group = group_of(None)
    with group.agreement() as terms:
        terms.facts = *subject._asdict().items(), *cluster._asdict().items()
        ranks, per_host = _sizes(cluster, group)
    measured = profile.measure(subject, group, per_host)
    link = link_for(cluster, group, measured, per_host)
    if group.rank:
        return None
    counts = rank_counts(ranks, per_host) if scaling else [ranks]
    predicted = {
        count: _predict(
            measured, count, link._replace(ranks_per_host=min(per_host, count)), kfac_gain
        )
        for count in counts
    }
    return {
        "format": FORMAT,
        "cluster": _describe_cluster(cluster, group, ranks, link),
        "measured": _describe_profile(measured),
        "predicted": predicted[ranks],
        "predicted_scaling": list(predicted.values()),
    }
