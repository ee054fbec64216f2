from functools import partial

import chainer
import chainer.functions as F
import numpy

IMAGES = 4, 8, 32, 33
CHANNELS, GATES = (8,), (4, 8, 1, 1)
LABELS = numpy.random.default_rng(0).integers(-1, 8, (4, 32, 33), "int32")
FLAGS = numpy.random.default_rng(0).integers(-1, 2, IMAGES, "int32")


def seeded_dropout(x):
    numpy.random.seed(0)
    return F.dropout(x, 0.3)


def accuracy(x):
    """It has no gradient of its own."""
    with chainer.no_backprop_mode():
        share = F.accuracy(x, LABELS)
    return x * float(share.array.astype("f"))


EXAMPLES = {
    **{
        name: (getattr(F, name), IMAGES)
        for names in (
            ("absolute", "square", "exp", "erf", "erfc", "ndtr", "softmax", "log_softmax"),
            ("relu", "leaky_relu", "hard_sigmoid", "elu", "sigmoid", "tanh", "softplus"),
        )
        for name in names
    },
    "add": (lambda a, b: a + b + 2, IMAGES, IMAGES),
    "sub": (lambda a, b: -(2 - (a - b)), GATES, IMAGES),
    "mul": (lambda a, b: 2 * (a * b), IMAGES, GATES),
    "div": (lambda a, b: a / (2 / F.exp(b)), IMAGES, IMAGES),
    "pow": (lambda x: x**3, IMAGES),
    "sqrt": (lambda x: F.sqrt(abs(x) + 1), IMAGES),
    "log": (lambda x: F.log(abs(x) + 1), IMAGES),
    "clipped_relu": (partial(F.clipped_relu, z=1.0), IMAGES),
    "clip": (lambda x: F.clip(x, -0.5, 1), IMAGES),
    "swish": (F.swish, IMAGES, CHANNELS),
    "prelu": (F.prelu, IMAGES, CHANNELS),
    "sum": (partial(F.sum, axis=(0, 2)), IMAGES),
    "mean": (partial(F.mean, axis=-1), IMAGES),
    "sum_to": (lambda x: F.sum_to(x, (8, 1, 33)), IMAGES),
    "where": (lambda a, b: F.where(FLAGS > 0, a, b), IMAGES, GATES),
    "dropout": (seeded_dropout, IMAGES),
    "softmax_cross_entropy": (lambda x: F.softmax_cross_entropy(x, LABELS), IMAGES),
    "sigmoid_cross_entropy": (lambda x: F.sigmoid_cross_entropy(x, FLAGS), IMAGES),
    "mean_squared_error": (F.mean_squared_error, IMAGES, IMAGES),
    "accuracy": (accuracy, IMAGES),
    "layer_normalization": (F.layer_normalization, (70, 45), (45,), (45,)),
    "group_normalization": (
        lambda x, gamma, beta: F.group_normalization(x, 2, gamma, beta),
        *(IMAGES, CHANNELS, CHANNELS),
    ),
}
