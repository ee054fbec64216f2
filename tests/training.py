"""Small models and data for tests on several ranks."""

import chainer
import chainer.functions as F
import chainer.links as L
import numpy
from mpi4py import MPI

import chainer_ub as ub

WORLD = MPI.COMM_WORLD
LAST = WORLD.rank == WORLD.size - 1
# Several buckets, and coded matrices beside exact biases.
SMALL = {"min_size": 64, "bucket_size": "1k"}


class Net(chainer.Chain):
    """Its call gives the loss. One weight is used twice, once past its link."""

    def __init__(self, seed=0, lazy=False, dropout=0):
        super().__init__()
        numpy.random.seed(seed)
        self.dropout = dropout
        with self.init_scope():
            self.first = L.Linear(None if lazy else 12, 20)
            self.middle = L.Linear(20, 20)
            self.last = L.Linear(20, 4)

    def forward(self, x, t):
        h = F.tanh(self.middle(F.tanh(self.first(x))))
        h = F.linear(F.dropout(h, self.dropout) if self.dropout else h, self.middle.W)
        return F.softmax_cross_entropy(self.last(h), t)


def batch(step, rank=WORLD.rank, dtype="f"):
    x = numpy.random.default_rng([step, rank]).standard_normal((8, 12)).astype(dtype)
    return x, x[:, :4].argmax(axis=1).astype("i")


def joined_batch(step, dtype="f"):
    parts = (batch(step, rank, dtype) for rank in range(WORLD.size))
    return map(numpy.concatenate, zip(*parts, strict=True))


def weights(model):
    return [param.array.copy() for _, param in sorted(model.namedparams(False))]


def momentum():
    return chainer.optimizers.MomentumSGD(0.05)


def trainee(codec, rule=momentum, model=None, communicator=(), **options):
    comm = ub.create_communicator(codec, **{**SMALL, **dict(communicator)})
    return ub.create_multi_node_optimizer(rule(), comm, **options).setup(model or Net())


def train(optimizer, steps, style="lossfun"):
    model = optimizer.target
    for step in steps:
        data = batch(step, dtype=model.last.W.dtype)
        if style == "lossfun":
            optimizer.update(model, *data)
        else:
            model.cleargrads()
            model(*data).backward(loss_scale=optimizer._loss_scale)
            optimizer.update()
    return weights(model)


def assert_equal(actual, expected, tolerance=0):
    for a, e in zip(actual, expected, strict=True):
        numpy.testing.assert_allclose(a, e, rtol=0, atol=tolerance, equal_nan=False)
