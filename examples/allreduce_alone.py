"""Softmax regression on scikit-learn's digits, in plain NumPy, over a quantized exchange.

mpiexec -n 2 python examples/allreduce_alone.py --codec onebit
"""

import argparse

import numpy
from mpi4py import MPI
from sklearn.datasets import load_digits

from chainer_ub.collectives import Allreduce

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--codec", default="int4")
args = parser.parse_args()

world, (pixels, labels) = MPI.COMM_WORLD, load_digits(return_X_y=True)
# Random features, the same on every rank, make the weights large enough to be worth coding.
projection = numpy.random.default_rng(0).normal(0, 0.01, (64, 1024))
features = numpy.tanh((pixels - pixels.mean(axis=0)) @ projection).astype("float32")
x, t = features[world.rank : 1500 : world.size], labels[world.rank : 1500 : world.size]
weight, bias = numpy.zeros((10, 1024), "float32"), numpy.zeros(10, "float32")

allreduce = Allreduce(args.codec)
for _ in range(200):
    scores = x @ weight.T + bias
    error = numpy.exp(scores - scores.max(axis=1, keepdims=True))
    error /= error.sum(axis=1, keepdims=True)
    error[numpy.arange(len(t)), t] -= 1
    gradients = {"weight": error.T @ x / len(t), "bias": error.mean(axis=0)}
    allreduce.mean(gradients)  # In place. Every rank now holds the same bits.
    weight -= 0.1 * gradients["weight"]
    bias -= 0.1 * gradients["bias"]

if world.rank == 0:
    right = (features[1500:] @ weight.T + bias).argmax(axis=1) == labels[1500:]
    print(f"test accuracy {right.mean():.1%}, {allreduce.stats.ratio:.1f} times fewer bytes")
