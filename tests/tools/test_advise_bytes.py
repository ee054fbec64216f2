"""The advisor's bytes, against those that real ranks count."""

import functools
from unittest import mock

import chainer
import chainer.functions as F
import chainer.links as L
import numpy
import pytest
from mpi4py import MPI
from ranks import on_ranks

import chainer_ub as ub
from chainer_ub.collectives._auto import measure_link
from chainer_ub.collectives._cost import Link
from chainer_ub.collectives._options import Options
from chainer_ub.collectives._transport import Transport
from chainer_ub.collectives._waiting import wait_until
from chainer_ub.collectives.backends.mpi import group_of
from chainer_ub.tools import _models
from chainer_ub.tools._advise import advice, prediction, profile
from chainer_ub.tools._advise.workload import Workload

WORLD = MPI.COMM_WORLD
# How far the bytes of a codec whose payloads follow the values may be off.
VARYING = dict.fromkeys(("threshold", "adaptive", "adaptive/16", "inceptionn"), 0.03)


class Network(chainer.Chain):
    """Its names sort in another order than backward's, and K-FAC has no block for ``mix``."""

    def __init__(self):
        super().__init__()
        numpy.random.seed(0)
        with self.init_scope():
            self.conv, self.norm = L.Convolution2D(4, 8, 3), L.BatchNormalization(8)
            self.wide, self.out = L.Linear(128, 301), L.Linear(230, 20)
            self.mix = chainer.Parameter(chainer.initializers.LeCunNormal(), (301, 230))

    def forward(self, x):
        return self.out(F.relu(self.wide(F.relu(self.norm(self.conv(x)))) @ self.mix))


def subject(optimizer="momentum"):
    return profile.Subject("network", 16, optimizer=optimizer, layers=False, seconds=0)


with_network = mock.patch.dict(_models.BUILT_IN, network=_models.Recipe(Network, (4, 6, 6)))


def predicted(predict):
    """By the first rank, as on one machine."""
    found = None if WORLD.rank else predict()
    wait_until(WORLD.Ibarrier().Test)
    return WORLD.bcast(found)


@functools.cache
@with_network
def measured(optimizer="momentum"):
    return profile.measure(subject(optimizer), group_of(MPI.COMM_SELF), 1)


@with_network
def counted(comm, optimizer, steps):
    """A rank's mean bytes in each step."""
    workload, totals = Workload(*subject()[:4], seed=WORLD.rank), [0]
    optimizer.setup(workload.model)
    for _ in range(steps):
        optimizer.update(workload.loss, workload.batch())
        totals.append(comm.stats.sent_bytes)
    everyone = numpy.diff(totals) / WORLD.size
    wait_until(WORLD.Iallreduce(MPI.IN_PLACE, everyone).Test)
    return everyone


def check(steps, optimizer=chainer.optimizers.MomentumSGD, per_host=2):
    assert steps
    for step in steps:
        name, options = profile.codec_arguments(step.codec)
        comm = ub.create_communicator(
            name, exchange=step.exchange, ranks_per_host=per_host, **options
        )
        wrapped = ub.create_multi_node_optimizer(optimizer(), comm)
        sent = counted(comm, wrapped, 5 if step.codec in VARYING else 2)[-1]
        assert step.sent_bytes == pytest.approx(sent, rel=VARYING.get(step.codec, 1e-12)), step


def all_steps(optimizer="momentum", per_host=2):
    link = Link(1e-5, 1e-9, ranks_per_host=per_host)
    return predicted(lambda: prediction.all_steps(measured(optimizer), WORLD.size, link))


@on_ranks(2, 4)
def test_every_codec_in_one_bucket():
    check([step for step in all_steps() if step.exchange == "pairwise"])


@on_ranks(4)
def test_every_exchange_in_buckets_that_overlap_with_backward():
    with mock.patch.object(Options, "bucket_values", lambda *_: 50_000):
        for per_host, kinds in (2, ("exact", "onebit", "inceptionn")), (1, ("onebit",)):
            check([s for s in all_steps(per_host=per_host) if s.codec in kinds], per_host=per_host)


@on_ranks(4)
def test_a_job_on_several_hosts_gives_the_cluster_its_shape():
    group = group_of(WORLD.Dup())
    group.host_names = list("aabb")
    assert measure_link(group, Transport(group), 1).ranks_per_host == 2
    assert advice._sizes(advice.Cluster(), group) == (4, 2)
    assert advice._sizes(advice.Cluster(ranks=64), group) == (64, 2)


@on_ranks(2)
def test_adam_sends_its_gains_too():
    check([s for s in all_steps("adam") if s.codec == "onebit"], chainer.optimizers.Adam)


@on_ranks(2, 4)
def test_kfac():
    link = Link(1e-5, 1e-9, ranks_per_host=2)
    steps = predicted(lambda: list(prediction.kfac_steps(measured(), WORLD.size, link)))
    assert len(steps) == 7
    for step in steps:
        comm = ub.create_communicator(step.codec, exchange=step.exchange, ranks_per_host=2)
        _, fresh, stale = counted(
            comm, ub.optimizers.DistributedKFAC(comm, placement=step.placement), 3
        )
        assert fresh > stale
        assert step.sent_bytes == pytest.approx((fresh + 19 * stale) / 20, rel=1e-12), (
            step,
            fresh,
            stale,
        )
